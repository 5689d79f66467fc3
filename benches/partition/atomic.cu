// The usual way to partition. A thread takes one row, and ranks it by an atomic increment of its
// partition's size, whose contention bounds it.
#include "block.cuh"

struct Job {
  const i32* ids;
  u32 *sizes, *starts, *places;
  const u64* from;
  u64* to;
  u32 rows, count;
};

DEVICE u32 own_row() { return blockIdx.x * blockDim.x + threadIdx.x; }

KERNEL(256) rank_rows(Job job) {
  if (own_row() < job.rows) job.places[own_row()] = atomicAdd(job.sizes + job.ids[own_row()], 1);
}

KERNEL(1024) find_starts(Job job) {
  for (u32 id = threadIdx.x, total = 0; id - threadIdx.x < job.count; id += blockDim.x) {
    Prefix<u32> sizes = block_prefix_sum(id < job.count ? job.sizes[id] : 0);
    if (id < job.count) job.starts[id] = total + sizes.before;
    total += sizes.total;
  }
}

KERNEL(256) place_rows(Job job) {
  if (own_row() < job.rows) job.places[own_row()] += job.starts[job.ids[own_row()]];
}

KERNEL(256) scatter_rows(Job job) {
  if (own_row() < job.rows) job.to[job.places[own_row()]] = job.from[own_row()];
}
