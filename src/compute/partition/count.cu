// A block finds the digits of one tile's rows, and counts the rows of each. With few digits that is
// bound by reading the ids, and with many by the votes.
#include "foldhash.cuh"
#include "rank.cuh"

// The ids of a thread's rows from `first`, of which the tile has `rows`. A bad id becomes
// `job.limit`.
DEVICE void find_ids(const Count& job, u32 first, u32 rows, u32 (&ids)[PER_THREAD]) {
  u64 values[PER_THREAD];
  if (job.source == Source::RoundRobin) {
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++) values[i] = job.first_turn + first + own_row(i);
  } else {
    as_integers(job.values.bytes, job.values.width, [&](auto* all) {
      all += first + own_row(0);
#pragma unroll
      for (u32 i = 0; i < PER_THREAD; i++) values[i] = has_row(i, rows) ? all[i * WARP] : 0;
    });
  }
  if (job.source == Source::Hash) {
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++) values[i] = mix(UNSEEDED, values[i]);
  }
  if (job.source == Source::Ids) {
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++) ids[i] = min(values[i], u64(job.limit));
  } else {
    take_remainders(values, job.partitions, ids);
  }
  if (job.validity.bytes) {
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++) {
      if (!has_row(i, rows) || is_set(job.validity, first + own_row(i))) continue;
      ids[i] = job.source == Source::Ids ? job.limit : 0;
    }
  }
}

DEVICE void check_ids(const Count& job, u32 first, const u32 (&ids)[PER_THREAD]) {
  u32 bad = PER_THREAD;
#pragma unroll
  for (u32 i = PER_THREAD; i--;) bad = ids[i] == job.limit ? i : bad;
  if (bad == PER_THREAD) return;
  u32 row = first + own_row(bad);
  report(job.error, row, is_set(job.validity, row) ? BadId::OutOfRange : BadId::Null);
}

KERNEL(MOST_THREADS, 2) count_tiles(Count job) {
  __shared__ Counters counters;
  const Tiles& tiles = job.tiles;
  u32 first = blockIdx.x * tile_rows(), rows = min(tile_rows(), tiles.rows - first);
  u32 ids[PER_THREAD];
  find_ids(job, first, rows, ids);
  if (job.source == Source::Ids) check_ids(job, first, ids);
  if (job.kept_ids) {
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++) {
      if (has_row(i, rows)) job.kept_ids[first + own_row(i)] = ids[i];
    }
  }
  // The rows that fill up the last tile get the highest digit, and so rank behind all others.
  if (rows < tile_rows()) {
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++) ids[i] = has_row(i, rows) ? ids[i] : ~0u;
  }
  // Masking keeps even a bad id's row within the output.
  u32 highest = low_bits(tiles.bits);
  Digits digits = {};
#pragma unroll
  for (u32 i = 0; i < PER_THREAD; i++)
    digits.words[i / 4] |= (ids[i] >> job.shift & highest) << i % 4 * 8;
  digits.store(tiles);

  u32 ranks[PER_THREAD];
  rank_in_warp(digits, tiles.bits, counters, ranks);
  __syncthreads();
  if (threadIdx.x > highest) return;
  u32 filling = threadIdx.x == highest ? tile_rows() - rows : 0;
  u32 count = tile_count(counters) - filling;
  tiles.counts[threadIdx.x * gridDim.x + blockIdx.x] = gridDim.x == 1 ? 0 : count;
  if (gridDim.x == 1) tiles.totals[threadIdx.x] = count;
}

// For a wide pass, a warp is a whole block and takes a tile of its own. Its counters do not fit
// shared memory, so they are the tile counts themselves, and it waits on one for each 32 rows.
KERNEL(WARP) rank_wide(Count job) {
  const Tiles& tiles = job.tiles;
  u32 first = blockIdx.x * tile_rows(), rows = min(tile_rows(), tiles.rows - first);
  u32 ids[PER_THREAD];
  find_ids(job, first, rows, ids);
  if (job.source == Source::Ids) check_ids(job, first, ids);
#pragma unroll
  for (u32 i = 0; i < PER_THREAD; i++) {
    if (i * WARP >= rows) break;
    bool exists = has_row(i, rows);
    u32 digit = ids[i] & low_bits(tiles.bits);
    u32 peers = __match_any_sync(ALL_LANES, exists ? digit : ~0u);
    u32* counter = (gridDim.x == 1 ? tiles.totals : tiles.counts) + digit * gridDim.x + blockIdx.x;
    u32 rank = exists ? *counter + __popc(peers & lanes_below()) : 0;
    __syncwarp();
    if (exists && peers >> lane() == 1) *counter = rank + 1;
    __syncwarp();
    if (exists) tiles.digits[first + own_row(i)] = digit << 16 | rank;
  }
}

// A thread counts one partition's rows among sorted ids, by two binary searches.
KERNEL(RADIX) count_sorted(CountSorted job) {
  u32 partition = blockIdx.x * RADIX + threadIdx.x;
  if (partition >= job.partitions) return;
  auto rows_below = [&](u32 id) {
    return last_at_most(job.rows + 1, id, [&](u32 rows) { return job.ids[rows - 1] + 1u; });
  };
  job.sizes[partition] = rows_below(partition + 1) - rows_below(partition);
}
