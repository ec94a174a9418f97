// CUTLASS's warp-specialised persistent GEMMs in clusters of two: D = A @ B.T. For sm_90a it has TMA multicast.
// For sm_100a both blocks run each tcgen05.mma, and cluster launch control hands out the tiles.
// The host half only lays out its Params, and has the test encode the tensor maps in the driver's place.
#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL
#include <cstring>
#include <cuda.h>
#include <cutlass/cutlass.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

using namespace cute;
using Half = cutlass::half_t;
using Rows = cutlass::layout::RowMajor;
#if ARCH == 90
using Arch = cutlass::arch::Sm90;
using Block = Shape<_128, _128, _64>;
using Loads = cutlass::gemm::KernelTmaWarpSpecializedCooperative;
using Stores = cutlass::epilogue::TmaWarpSpecializedCooperative;
#else
using Arch = cutlass::arch::Sm100;
using Block = Shape<_256, _128, _64>;
using Loads = cutlass::gemm::KernelTmaWarpSpecialized2SmSm100;
using Stores = cutlass::epilogue::TmaWarpSpecialized2Sm;
#endif
using Cluster = Shape<_2, _1, _1>;
using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    Arch, cutlass::arch::OpClassTensorOp, Block, Cluster, cutlass::epilogue::collective::EpilogueTileAuto,
    float, float, Half, Rows, 8, Half, Rows, 8, Stores>::CollectiveOp;
using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    Arch, cutlass::arch::OpClassTensorOp, Half, Rows, 8, Half, cutlass::layout::ColumnMajor, 8,
    float, Block, Cluster, cutlass::gemm::collective::StageCount<3>, Loads>::CollectiveOp;
using Kernel = cutlass::gemm::kernel::GemmUniversal<Shape<int, int, int, int>, Mainloop, Epilogue>;

extern "C" __global__ __launch_bounds__(Kernel::MaxThreadsPerBlock)
void gemm(const __grid_constant__ Kernel::Params params) {
  extern __shared__ __align__(1024) char storage[];
  Kernel()(params, storage);
}

static decltype(&cuTensorMapEncodeTiled) encode;

CUresult cuTensorMapEncodeTiled(
    CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address, const cuuint64_t* dims,
    const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* steps,
    CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
    CUtensorMapFloatOOBfill fill) {
  return encode(map, type, rank, address, dims, strides, box, steps, interleave, swizzle, promotion, fill);
}

// Fills in `launch`: the grid, the block's threads, its shared bytes and the size of `out`.
extern "C" void prepare(
    int m, int n, int k, Half* a, Half* b, Half* d, decltype(encode) encoder, char* out, int* launch) {
  encode = encoder;
  Kernel::Arguments arguments{
      cutlass::gemm::GemmUniversalMode::kGemm,
      {m, n, k, 1},
      {a, {int64_t(k), _1{}, int64_t(0)}, b, {int64_t(k), _1{}, int64_t(0)}},
      {{1.0f, 0.0f}, d, {int64_t(n), _1{}, int64_t(0)}, d, {int64_t(n), _1{}, int64_t(0)}}};
  arguments.hw_info.sm_count = 4;  // so that each block takes several tiles
  Kernel::Params params = Kernel::to_underlying_arguments(arguments, nullptr);
  dim3 grid = Kernel::get_grid_shape(params);
  int sizes[] = {int(grid.x), int(grid.y), int(grid.z), Kernel::MaxThreadsPerBlock,
                 Kernel::SharedStorageSize, sizeof params};
  std::memcpy(launch, sizes, sizeof sizes);
  std::memcpy(out, &params, sizeof params);
}
