// Each block sums its tiles of 128 numbers, through libcu++'s and cooperative groups' synchronisation.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda/barrier>
#include <cuda/pipeline>
#pragma nv_diag_suppress static_var_with_dynamic_init

namespace cg = cooperative_groups;
constexpr int TILE = 128;
__device__ auto tile_bytes() { return cuda::aligned_size_t<16>(TILE * sizeof(int)); }

__device__ void add_up(int value, int* total) {
  auto group = cg::tiled_partition<8>(cg::this_thread_block());
  value = cg::reduce(group, value, cg::plus<int>());
  if (group.thread_rank() == 0) atomicAdd(total, value);
}

extern "C" __global__ void with_barrier(const int* in, int* out, int tiles) {
  __shared__ alignas(16) int stage[TILE];
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  auto block = cg::this_thread_block();
  if (threadIdx.x == 0) init(&barrier, TILE);
  block.sync();
  int sum = 0;
  for (int i = 0; i < tiles; ++i) {
    cuda::memcpy_async(block, stage, in + (blockIdx.x * tiles + i) * TILE, tile_bytes(), barrier);
    barrier.arrive_and_wait();
    sum += stage[TILE - 1 - threadIdx.x];
    barrier.arrive_and_wait();
  }
  add_up(sum, out + blockIdx.x);
}

extern "C" __global__ void with_pipeline(const int* in, int* out, int tiles) {
  __shared__ alignas(16) int stages[2][TILE];
  __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
  auto block = cg::this_thread_block();
  auto pipeline = cuda::make_pipeline(block, &state);
  int sum = 0;
  for (int i = 0, fetched = 0; i < tiles; ++i) {
    for (; fetched < tiles && fetched < i + 2; ++fetched) {
      pipeline.producer_acquire();
      const int* tile = in + (blockIdx.x * tiles + fetched) * TILE;
      cuda::memcpy_async(block, stages[fetched % 2], tile, tile_bytes(), pipeline);
      pipeline.producer_commit();
    }
    pipeline.consumer_wait();
    sum += stages[i % 2][TILE - 1 - threadIdx.x];
    pipeline.consumer_release();
  }
  add_up(sum, out + blockIdx.x);
}

#if __CUDA_ARCH__ >= 900
// Here a block's sum goes to the other block of its pair.
extern "C" __global__ __cluster_dims__(2) void with_cluster(const int* in, int* out, int tiles) {
  __shared__ int total;
  auto cluster = cg::this_cluster();
  int sum = total = 0;
  cluster.sync();
  for (int i = 0; i < tiles; ++i) sum += in[(blockIdx.x * tiles + i) * TILE + threadIdx.x];
  add_up(sum, cluster.map_shared_rank(&total, cluster.block_rank() ^ 1));
  cluster.sync();
  out[blockIdx.x] = total;
}
#endif
