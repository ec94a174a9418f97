// CUTLASS's multistage sm_80 GEMM: D = A @ B.T in half precision. The host half only lays out its Params.
#include <cstring>
#include <cutlass/gemm/device/gemm.h>

using Half = cutlass::half_t;
using Gemm = cutlass::gemm::device::Gemm<
    Half, cutlass::layout::RowMajor, Half, cutlass::layout::ColumnMajor, Half, cutlass::layout::RowMajor,
        float,
    cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80>;
using Kernel = Gemm::GemmKernel;

extern "C" __global__ void gemm(const Kernel::Params params) {
  extern __shared__ __align__(128) char storage[];
  Kernel()(params, *reinterpret_cast<Kernel::SharedStorage*>(storage));
}

// Fills in `launch`: the grid, the block's threads, its shared bytes and the size of `out`.
extern "C" void prepare(int m, int n, int k, Half* a, Half* b, Half* d, void*, char* out, int* launch) {
  using Tile = Gemm::ThreadblockShape;
  Gemm::ThreadblockSwizzle swizzle;
  auto tiles = swizzle.get_tiled_shape({m, n, k}, {Tile::kM, Tile::kN, Tile::kK}, 1);
  Kernel::Params params({m, n, k}, tiles, {a, k}, {b, k}, {d, n}, {d, n}, {1.0f, 0.0f});
  dim3 grid = swizzle.get_grid_shape(tiles);
  int sizes[] = {int(grid.x), int(grid.y), int(grid.z), Kernel::kThreadCount,
      sizeof(Kernel::SharedStorage), sizeof params};
  std::memcpy(launch, sizes, sizeof sizes);
  std::memcpy(out, &params, sizeof params);
}
