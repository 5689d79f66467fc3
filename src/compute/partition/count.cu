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

// For a wide pass, shared memory holds only one set of counters, so the warps take turns at them.
KERNEL(WIDE_TILE / PER_THREAD) rank_wide(Count job) {
  __shared__ u16 counters[WIDE_RADIX];
  const Tiles& tiles = job.tiles;
  u32 first = blockIdx.x * WIDE_TILE, rows = min(WIDE_TILE, tiles.rows - first);
  u32 highest = low_bits(tiles.bits), warps = div_ceil(rows, WARP * PER_THREAD);
  u32 digits[PER_THREAD], peers[PER_THREAD], ranks[PER_THREAD];
  find_ids(job, first, rows, digits);
  for (u32 digit = threadIdx.x; digit <= highest; digit += blockDim.x) counters[digit] = 0;
  if (job.source == Source::Ids) check_ids(job, first, digits);
#pragma unroll
  for (u32 i = 0; i < PER_THREAD; i++) digits[i] = has_row(i, rows) ? digits[i] & highest : highest;
  auto has_bit = [&](u32 i, u32 bit) { return digits[i] >> bit & 1; };
  find_peers(warp_in_block() < warps ? tiles.bits : 0, has_bit, peers);
  for (u32 warp = 0; warp < warps; warp++) {
    __syncthreads();
    if (warp == warp_in_block()) rank_among_peers(digits, peers, counters, ranks);
  }
#pragma unroll
  for (u32 i = 0; i < PER_THREAD; i++) {
    if (has_row(i, rows)) tiles.digits[first + own_row(i)] = digits[i] << 16 | ranks[i];
  }
  __syncthreads();
  u32* counts = global(gridDim.x == 1 ? tiles.totals : tiles.counts + (blockIdx.x << tiles.bits));
  u32 filling = warps * WARP * PER_THREAD - rows;
  for (u32 digit = threadIdx.x; digit <= highest; digit += blockDim.x)
    counts[digit] = counters[digit] - (digit == highest ? filling : 0);
}

// The prefix sums of a wide pass, whose counts are by tile and then digit. A lane takes a digit,
// and a warp a share of the tiles.
KERNEL(WIDE_THREADS) sum_wide(Tiles tiles) {
  constexpr u32 WARPS = WIDE_THREADS / WARP;
  __shared__ u32 shares[WARPS][WARP];
  u32 tile_count = div_ceil(tiles.rows, WIDE_TILE), each = div_ceil(tile_count, WARPS);
  u32 begin = warp_in_block() * each, end = min(begin + each, tile_count);
  u32 digit = blockIdx.x * WARP + lane(), *counts = global(tiles.counts) + digit, sum = 0;
  for (u32 tile = begin; tile < end; tile++) sum += counts[tile << tiles.bits];
  shares[warp_in_block()][lane()] = sum;
  __syncthreads();
  for (u32 warp = 0; warp < warp_in_block(); warp++) sum += shares[warp][lane()];
  if (warp_in_block() == WARPS - 1) tiles.totals[digit] = sum;
  for (u32 tile = end; tile-- > begin;)
    counts[tile << tiles.bits] = sum -= counts[tile << tiles.bits];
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
