// A block sorts one tile by digit, as a list of its rows in shared memory. It then fetches each
// column's tile whole and writes it in that order, a thread for each slot, so that a warp's stores
// are consecutive but for where a partition ends. Wide columns are bound by memory, and narrow
// ones by the votes that rank the rows.
#include "block.cuh"
#include "extent.cuh"
#include "rank.cuh"

struct SortedTile {
  u32 first, rows;
  // For each slot, its row in the tile, and above that its digit.
  u32* entries;
  // For each digit, what to add to a slot for its place in the output.
  u32* shifts;

  DEVICE u32 row(u32 slot) const { return u16(entries[slot]); }
  DEVICE u32 place(u32 slot) const { return slot + shifts[entries[slot] >> 16]; }
};

// The rows of a tile that are staged together: all, or one half's if they are wide.
struct StagedRows {
  u32 skipped, count;

  DEVICE StagedRows(const Column& column, const SortedTile& tile) {
    u32 most = column.width > STAGED_WIDTH ? tile_rows() / 2 : tile_rows();
    skipped = min(column.half * most, tile.rows);
    count = min(most, tile.rows - skipped);
  }
};

// Starts fetching a column's rows into `stage`, and returns where their first byte will be.
DEVICE u8* fetch(const Column& column, const SortedTile& tile, uint4* stage) {
  StagedRows staged(column, tile);
  u32 rows = staged.count + (column.kind == Kind::Extents);
  if (column.kind == Kind::RowNumbers) rows = 0;
  bool is_bits = column.kind == Kind::Bits;
  u8* from = is_bits ? column.bits.bytes + tile.first / 8
                     : column.values + u64(tile.first + staged.skipped) * column.width;
  u32 bytes = is_bits ? div_ceil(column.bits.first + rows, 8u) : rows * column.width;
  u32 skew = u32(reinterpret_cast<u64>(from)) % 16;
  for (u32 at = threadIdx.x; at < div_ceil(skew + bytes, 16u); at += blockDim.x) {
    start_copy(stage + at, reinterpret_cast<const uint4*>(from - skew) + at);
  }
  return reinterpret_cast<u8*>(stage) + skew;
}

// Writes `value_of` each staged row, which is counted from the first that is staged.
template <class T, class Read>
DEVICE void write_values(const Column& column, const SortedTile& tile, T* to, Read value_of) {
  constexpr u32 AT_ONCE = 4;
  StagedRows staged(column, tile);
#pragma unroll 1
  for (u32 round = 0; round < PER_THREAD; round += AT_ONCE) {
    T values[AT_ONCE];
    u32 places[AT_ONCE];
    bool is_due[AT_ONCE];
#pragma unroll
    for (u32 i = 0; i < AT_ONCE; i++) {
      u32 slot = (round + i) * blockDim.x + threadIdx.x, row = tile.row(slot) - staged.skipped;
      is_due[i] = row < staged.count;
      values[i] = value_of(is_due[i] ? row : 0);
      places[i] = tile.place(slot);
    }
#pragma unroll
    for (u32 i = 0; i < AT_ONCE; i++) {
      if (is_due[i]) to[places[i]] = values[i];
    }
  }
}

// The first lane of each run of consecutive places writes the run's bits.
DEVICE void write_bits(const SortedTile& tile, u32* to, const u8* bits, u32 first_bit) {
  for (u32 slot = threadIdx.x; slot - lane() < tile.rows; slot += blockDim.x) {
    u32 place = tile.place(slot);
    u32 set = ballot(slot < tile.rows && test_bit(bits, first_bit + tile.row(slot)));
    u32 heads = ballot(from_previous_lane(place, place) + 1 != place) >> lane();
    u32 later_heads = heads & ~1u, run = (later_heads & -later_heads) - 1;
    if (heads & 1) merge_bits(to, place, set >> lane() & run);
  }
}

DEVICE void write(const Column& column, const SortedTile& tile, u8* staged) {
  u32* words = reinterpret_cast<u32*>(global(column.to));
  switch (column.kind) {
    case Kind::Bits:
      return write_bits(tile, words, staged, column.bits.first);
    case Kind::RowNumbers:
      return write_values(column, tile, words, [&](u32 row) { return tile.first + row; });
    case Kind::Extents:
      return write_values(column, tile, words, [&](u32 row) {
        return is_set(column.bits, tile.first + row)
                   ? to_extent(reinterpret_cast<u32*>(staged), row)
                   : 0;
      });
    case Kind::Values:
      return as_elements(column.to, column.width, [&](auto* to) {
        write_values(column, tile, to,
                     [&](u32 row) { return reinterpret_cast<decltype(to)>(staged)[row]; });
      });
  }
}

KERNEL(MOST_THREADS, 2) move_tiles(Move job) {
  __shared__ Counters counters;
  __shared__ u32 shifts[RADIX];
  const Tiles& tiles = job.tiles;
  u32 first = blockIdx.x * tile_rows();
  SortedTile tile = {first, min(tile_rows(), tiles.rows - first), dynamic_shared<u32>(), shifts};
  uint4* stage = reinterpret_cast<uint4*>(tile.entries + tile_rows());

  Digits digits = Digits::load(tiles);
  bool has_digit = threadIdx.x < 1u << tiles.bits;
  u32 in_earlier_tiles = has_digit ? tiles.counts[threadIdx.x * gridDim.x + blockIdx.x] : 0;
  u32 in_all_tiles = has_digit ? tiles.totals[threadIdx.x] : 0;
  u8* staged = job.column_count ? fetch(job.columns[0], tile, stage) : nullptr;

  u32 ranks[PER_THREAD];
  rank_in_warp(digits, tiles.bits, counters, ranks);
  __syncthreads();
  // One scan gives a digit both its first slot and where its partition starts.
  u64 starts =
      block_prefix_sum(u64(in_all_tiles) << 32 | (has_digit ? tile_count(counters) : 0)).before;
  if (has_digit) {
    u32 slot = u32(starts);
    shifts[threadIdx.x] = u32(starts >> 32) + in_earlier_tiles - slot;
    for (u32 warp = 0; warp < blockDim.x / WARP; warp++) {
      u32 count = counters[warp][threadIdx.x];
      counters[warp][threadIdx.x] = slot;
      slot += count;
    }
  }
  __syncthreads();
#pragma unroll
  for (u32 i = 0; i < PER_THREAD; i++) ranks[i] += counters[warp_in_block()][digits[i]];
  if (job.scatter_map) {
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++) {
      if (has_row(i, tile.rows)) job.scatter_map[first + own_row(i)] = shifts[digits[i]] + ranks[i];
    }
  }
  if (!job.column_count) return;
#pragma unroll
  for (u32 i = 0; i < PER_THREAD; i++) tile.entries[ranks[i]] = digits[i] << 16 | own_row(i);

  for (u32 index = 0;;) {
    finish_copies();
    __syncthreads();
    write(job.columns[index], tile, staged);
    if (++index == job.column_count) break;
    __syncthreads();
    staged = fetch(job.columns[index], tile, stage);
  }
}

// For a wide pass, a thread moves one row straight to its place. The rows are few enough to stay in
// the cache, and the launch takes longer than they do.
KERNEL(WIDE_THREADS) move_wide(Move job) {
  constexpr u32 MOST_EACH = WIDE_RADIX / WIDE_THREADS;
  __shared__ u32 starts[WIDE_RADIX];
  const Tiles& tiles = job.tiles;
  u32 row = blockIdx.x * WIDE_THREADS + threadIdx.x;
  u32 entry = global(tiles.digits)[min(row, tiles.rows - 1)], digit = entry >> 16;
  u32 radix = 1u << tiles.bits, each = div_ceil(radix, WIDE_THREADS), first = threadIdx.x * each;
  u32 sizes[MOST_EACH], sum = 0;
#pragma unroll
  for (u32 i = 0; i < MOST_EACH; i++)
    sum += sizes[i] = i < each && first + i < radix ? global(tiles.totals)[first + i] : 0;
  u32 place = u16(entry);
  if (tiles.rows > WIDE_TILE)
    place += global(tiles.counts)[(row / WIDE_TILE << tiles.bits) + digit];
  u32 start = block_prefix_sum(sum).before;
#pragma unroll
  for (u32 i = 0; i < MOST_EACH; i++) {
    if (i < each) starts[first + i] = start;
    start += sizes[i];
  }
  __syncthreads();

  if (row >= tiles.rows) return;
  place += starts[digit];
  if (job.scatter_map) job.scatter_map[row] = place;
  for (u32 index = 0; index < job.column_count; index++) {
    const Column& column = job.columns[index];
    u32* words = reinterpret_cast<u32*>(column.to);
    if (column.kind == Kind::Bits) {
      merge_bits(words, place, is_set(column.bits, row));
    } else if (column.kind == Kind::RowNumbers) {
      words[place] = row;
    } else if (!column.half) {
      as_elements(column.to, column.width, [&](auto* to) {
        to[place] = reinterpret_cast<decltype(to)>(column.values)[row];
      });
    }
  }
}
