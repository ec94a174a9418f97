// CUB's block-wide algorithms, each in every variant that has code of its own.
#include <cub/block/block_load.cuh>
#include <cub/block/block_merge_sort.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>

constexpr int ITEMS = 4;

template <int THREADS, cub::BlockReduceAlgorithm ALGORITHM, class T>
__device__ void reduce(const T* in, T* out, int valid) {
  using Reduce = cub::BlockReduce<T, THREADS, ALGORITHM>;
  __shared__ typename Reduce::TempStorage storage;
  T total = Reduce(storage).Sum(in[blockIdx.x * THREADS + threadIdx.x], valid);
  if (threadIdx.x == 0) out[blockIdx.x] = total;
}

template <int THREADS, cub::BlockScanAlgorithm ALGORITHM, class T>
__device__ void scan(const T* in, T* out) {
  using Load = cub::BlockLoad<T, THREADS, ITEMS, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
  using Scan = cub::BlockScan<T, THREADS, ALGORITHM>;
  using Store = cub::BlockStore<T, THREADS, ITEMS, cub::BLOCK_STORE_TRANSPOSE>;
  __shared__ union {
    typename Load::TempStorage load;
    typename Scan::TempStorage scan;
    typename Store::TempStorage store;
  } storage;
  T items[ITEMS];
  Load(storage.load).Load(in + blockIdx.x * THREADS * ITEMS, items);
  __syncthreads();
  Scan(storage.scan).InclusiveSum(items, items);
  __syncthreads();
  Store(storage.store).Store(out + blockIdx.x * THREADS * ITEMS, items);
}

struct Less {
  template <class T>
  __device__ bool operator()(T a, T b) const { return a < b; }
};

template <class Sort, int THREADS, class T, class... Comparison>
__device__ void sort(const T* in, T* out, Comparison... less) {
  __shared__ typename Sort::TempStorage storage;
  T items[ITEMS];
  cub::LoadDirectBlocked(threadIdx.x, in + blockIdx.x * THREADS * ITEMS, items);
  Sort(storage).Sort(items, less...);
  cub::StoreDirectBlocked(threadIdx.x, out + blockIdx.x * THREADS * ITEMS, items);
}

#define KERNEL extern "C" __global__ void
KERNEL reduce_warps(const float* in, float* out, int n) {
  reduce<256, cub::BLOCK_REDUCE_WARP_REDUCTIONS>(in, out, n);
}
KERNEL reduce_raking(const float* in, float* out, int n) {
  reduce<256, cub::BLOCK_REDUCE_RAKING>(in, out, n);
}
KERNEL reduce_ragged(const int* in, int* out, int n) {
  reduce<200, cub::BLOCK_REDUCE_WARP_REDUCTIONS>(in, out, n);
}
KERNEL scan_warps(const int* in, int* out) { scan<128, cub::BLOCK_SCAN_WARP_SCANS>(in, out); }
KERNEL scan_raking(const double* in, double* out) { scan<128, cub::BLOCK_SCAN_RAKING>(in, out); }
KERNEL sort_radix(const int* in, int* out) { sort<cub::BlockRadixSort<int, 128, ITEMS>, 128>(in, out); }
KERNEL sort_floats(const float* in, float* out) {
  sort<cub::BlockRadixSort<float, 128, ITEMS>, 128>(in, out);
}
KERNEL sort_merge(const int* in, int* out) {
  sort<cub::BlockMergeSort<int, 128, ITEMS>, 128>(in, out, Less());
}
