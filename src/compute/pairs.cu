// A thread takes one row, group, match or pair, and a block sums a tile of them. A pair finds its
// match by binary search, so a key with millions of rows is spread like any other. Bound by
// scattered reads and, while the members are listed, by one atomic a row.
#include "block.cuh"
#include "pairs_tables.cuh"
#include "values.cuh"

KERNEL(ROW_THREADS) count_members(ListMembers job) {
  u32 row = own_row();
  if (row < job.rows) job.ranks[row] = atomicAdd(job.lists.sizes + job.ids[row], 1u);
}

KERNEL(ROW_THREADS) place_groups(ListMembers job) {
  __shared__ u32 tile_start;
  u32 group = own_row();
  Prefix<u32> sum = block_prefix_sum(group < job.groups ? job.lists.sizes[group] : 0);
  if (threadIdx.x == 0) tile_start = atomicAdd(job.cursor, sum.total);
  __syncthreads();
  if (group < job.groups) job.lists.starts[group] = tile_start + sum.before;
}

KERNEL(ROW_THREADS) list_members(ListMembers job) {
  u32 row = own_row();
  if (row < job.rows) job.lists.members[job.lists.starts[job.ids[row]] + job.ranks[row]] = row;
}

KERNEL(ROW_THREADS) count_pairs(Expand job) {
  u32 match = own_row();
  u64 size = match < job.matches ? job.lists.sizes[job.groups[match]] : 0;
  Prefix<u64> sum = block_prefix_sum(size);
  if (match < job.matches) job.offsets[match] = sum.before;
  if (threadIdx.x == 0) job.tile_offsets[blockIdx.x] = sum.total;
}

KERNEL(ROW_THREADS) list_pairs(Expand job) {
  if (own_row() >= job.pairs) return;
  u64 pair = job.first_pair + own_row();
  u32 tile = last_at_most(div_ceil(job.matches, ROW_THREADS), pair,
                          [&](u32 i) { return job.tile_offsets[i]; });
  pair -= job.tile_offsets[tile];
  u32 first = tile * ROW_THREADS;
  u32 match = first + last_at_most(min(ROW_THREADS, job.matches - first), pair,
                                   [&](u32 i) { return job.offsets[first + i]; });
  u32 member = job.lists.starts[job.groups[match]] + u32(pair - job.offsets[match]);
  job.build_rows[own_row()] = job.lists.members[member];
  job.probe_rows[own_row()] = job.rows[match];
}
