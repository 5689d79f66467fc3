// A block takes a tile of one column, and a warp shares what it found. Bound by reading the column.
#include "bounds_tables.cuh"
#include "values.cuh"

KERNEL(ROW_THREADS) find_bounds(Bounds job) {
  u32 index = blockIdx.x % job.columns.count, tile = blockIdx.x / job.columns.count;
  Values column = global(job.columns.columns)[index];
  u64 highest[2] = {};
#pragma unroll 4
  for (u32 turn = 0; turn < ROWS_PER_THREAD; turn++) {
    u32 row = min((tile * ROWS_PER_THREAD + turn) * ROW_THREADS + threadIdx.x, job.rows - 1);
    u64 biased = u64(clamped(number_at(column, row))) ^ 1ull << 63;
    if (!is_set(column.validity, row)) continue;
    highest[0] = max(highest[0], ~biased), highest[1] = max(highest[1], biased);
  }
  for (u32 i = 0; i < 2; i++) {
    u64 own = warp_reduce(highest[i], Max{}), *all = job.highest + 2 * index + i;
    if (lane() == 0 && own > *all) atomicMax(all, own);
  }
}
