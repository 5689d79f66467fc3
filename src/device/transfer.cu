// Copies between device memory and pinned host memory, 16 bytes a thread. The link's latency
// bounds it.
#include "transfer_tables.cuh"

KERNEL(TRANSFER_THREADS) transfer(Transfer job) {
  u32 start = (blockIdx.x * TRANSFER_THREADS + threadIdx.x) * 16;
  bool is_aligned = (reinterpret_cast<u64>(job.from) | reinterpret_cast<u64>(job.to)) % 16 == 0;
  if (is_aligned && start + 16 <= job.len) {
    *reinterpret_cast<uint4*>(job.to + start) = *reinterpret_cast<const uint4*>(job.from + start);
  } else {
    for (u32 at = start; at < min(start + 16, job.len); at++) job.to[at] = job.from[at];
  }
}
