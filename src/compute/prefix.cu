// A block sums one run, in rounds, of which each warp takes a consecutive share. Runs hold one
// value for a tile of rows, so this is short, and bound by the latency of its rounds.
#include "block.cuh"
#include "prefix_tables.cuh"

template <class T>
DEVICE void sum_run(const PrefixSums& job) {
  u32 start = job.bounds ? job.bounds[blockIdx.x] : blockIdx.x * job.len;
  u32 len = job.bounds ? job.bounds[blockIdx.x + 1] - start : job.len;
  T* values = reinterpret_cast<T*>(job.values) + start;
  T total = 0;
  for (u32 round = 0; round < len; round += blockDim.x * PER_THREAD) {
    u32 first = round + warp_in_block() * WARP * PER_THREAD + lane();
    T sums[PER_THREAD], in_warp = 0;
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++)
      sums[i] = first + i * WARP < len ? values[first + i * WARP] : 0;
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++) {
      T through = warp_scan(sums[i]);
      sums[i] = in_warp + through - sums[i];
      in_warp += from_lane(through, WARP - 1);
    }
    Prefix<T> warps = block_prefix_sum(lane() == WARP - 1 ? in_warp : 0);
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++) {
      if (first + i * WARP < len) values[first + i * WARP] = total + warps.before + sums[i];
    }
    total += warps.total;
  }
  if (threadIdx.x == 0) reinterpret_cast<T*>(job.totals)[blockIdx.x] = total;
}

KERNEL(MOST_THREADS) prefix_sums_of_u32(PrefixSums job) { sum_run<u32>(job); }

KERNEL(MOST_THREADS) prefix_sums_of_u64(PrefixSums job) { sum_run<u64>(job); }
