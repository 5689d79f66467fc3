// In each kernel a block takes one tile of one column's output. All are bound by their scattered
// reads, of which memory delivers whole sectors.
#include "block.cuh"
#include "extent.cuh"
#include "gather_tables.cuh"

template <class Task>
DEVICE Task own_task(Tasks job) {
  const Task* tasks = reinterpret_cast<const Task*>(job.tasks);
  return tasks[last_at_most(job.count, blockIdx.x,
                            [&](u32 i) { return tasks[i].rows.first_block; })];
}

DEVICE u32 own_tile(const Rows& rows) {
  u32 block = blockIdx.x - rows.first_block;
  return rows.order ? global(rows.order)[block] : block;
}

// One block sorts the tiles, roughly, by their first source row: a thread for each region of the
// source. The order within a region varies from run to run, and decides nothing but speed.
KERNEL(REGIONS) order_tiles(OrderTiles job) {
  __shared__ u32 counts[REGIONS];
  u32 *order = job.rows.order, *ranks = order + job.rows.tiles;
  counts[threadIdx.x] = 0;
  __syncthreads();
  for (u32 tile = threadIdx.x; tile < job.rows.tiles; tile += REGIONS) {
    u32 region = tile * TILE < job.rows.count ? job.rows.indices[tile * TILE] / job.region_rows : 0;
    ranks[tile] = atomicAdd(counts + region, 1) * REGIONS + region;
  }
  __syncthreads();
  counts[threadIdx.x] = block_prefix_sum(counts[threadIdx.x]).before;
  __syncthreads();
  for (u32 tile = threadIdx.x; tile < job.rows.tiles; tile += REGIONS) {
    order[counts[ranks[tile] % REGIONS] + ranks[tile] / REGIONS] = tile;
  }
}

DEVICE u32 source_row(const Rows& rows, u32 row) {
  return rows.indices ? global(rows.indices)[row] : row;
}

// A warp makes a word at a time.
DEVICE void gather_bits(const SlotTask& task, u32 first) {
  bool bits[PER_THREAD];
#pragma unroll
  for (u32 i = 0; i < PER_THREAD; i++) {
    u32 row = first + i * THREADS + threadIdx.x;
    bits[i] = row < task.rows.count && is_set(task.from, source_row(task.rows, row));
  }
#pragma unroll
  for (u32 i = 0; i < PER_THREAD; i++) {
    u32 row = first + i * THREADS + threadIdx.x, word = ballot(bits[i]);
    if (lane() == 0 && row < task.rows.count) reinterpret_cast<u32*>(task.to)[row / 32] = word;
  }
}

// A thread copies one piece of a value at a time.
template <class T>
DEVICE void gather_values(const SlotTask& task, const T* from, u32 first) {
  T* to = reinterpret_cast<T*>(global(task.to)) + u64(first) * task.units;
  u64 count = u64(min(TILE, task.rows.count - first)) * task.units;
  for (u64 round = threadIdx.x; round < count; round += TILE) {
    T pieces[PER_THREAD];
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++) {
      u64 at = min(round + i * THREADS, count - 1);
      u32 row = task.units == 1 ? at : at / task.units, source = source_row(task.rows, first + row);
      pieces[i] = is_set(task.validity, source) ? from[(u64(source) - row) * task.units + at] : T{};
    }
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++) {
      if (round + i * THREADS < count) to[round + i * THREADS] = pieces[i];
    }
  }
}

KERNEL(THREADS) gather_slots(Tasks job) {
  SlotTask task = own_task<SlotTask>(job);
  u32 tile = own_tile(task.rows);
  if (task.unit == 0) return gather_bits(task, tile * TILE);
  as_elements(task.from.bytes, task.unit,
              [&](auto* from) { gather_values(task, from, tile * TILE); });
}

// Something of each of a thread's consecutive rows, which moves in one access.
template <class T>
struct alignas(16) OwnRows {
  T of[PER_THREAD];
};

// The entries for the rows from `first`, or their numbers if there are none. Past the end, zeros.
DEVICE OwnRows<u32> load_own(const Rows& rows, const u32* entries, u32 first) {
  OwnRows<u32> own = {{first, first + 1, first + 2, first + 3}};
  if (entries && first < rows.count) {
    const u32* at = global(entries) + first;
    // A list of rows may be a slice of another.
    bool is_aligned = reinterpret_cast<u64>(at) % sizeof own == 0;
    own = is_aligned ? *reinterpret_cast<const OwnRows<u32>*>(at)
                     : OwnRows<u32>{{at[0], at[1], at[2], at[3]}};
  }
#pragma unroll
  for (u32 i = 0; i < PER_THREAD; i++) own.of[i] = first + i < rows.count ? own.of[i] : 0;
  return own;
}

// Loads the ranges of a thread's consecutive rows, and returns their total size.
DEVICE u64 load_ranges(const RangeTask& task, u32 tile, Range (&ranges)[PER_THREAD]) {
  u32 first = tile * TILE + threadIdx.x * PER_THREAD;
  OwnRows<u32> extents = load_own(task.rows, task.extents, first);
  bool has_extents = task.extents;
#pragma unroll
  for (u32 i = 0; i < PER_THREAD; i++) has_extents &= extents.of[i] != NO_EXTENT;
  // Each branch loads the indices for itself, since measuring by extents needs none.
  if (has_extents) {
    OwnRows<u32> sources = load_own(task.rows, task.rows.indices, first);
    const u32* offsets = reinterpret_cast<const u32*>(global(task.offsets.bytes));
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++)
      ranges[i] = from_extent(extents.of[i], offsets, sources.of[i]);
  } else {
    OwnRows<u32> sources = load_own(task.rows, task.rows.indices, first);
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++)
      ranges[i] = range_at(task.offsets, task.size, sources.of[i]);
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++) {
      if (first + i >= task.rows.count || !is_set(task.validity, sources.of[i])) ranges[i].size = 0;
    }
  }
  u64 total = 0;
#pragma unroll
  for (u32 i = 0; i < PER_THREAD; i++) total += ranges[i].size;
  return total;
}

KERNEL(THREADS) measure_ranges(Tasks job) {
  RangeTask task = own_task<RangeTask>(job);
  u32 tile = own_tile(task.rows);
  Range ranges[PER_THREAD];
  u64 total = block_prefix_sum(load_ranges(task, tile, ranges)).total;
  if (threadIdx.x == 0) task.sums[tile] = total;
}

// A tile's rows within the stretch of output that one block fills.
struct Stretch {
  // Where each row starts, and the last one ends, counted from an aligned place.
  u32 starts[TILE + 1];
  // What to add to such a position for that of its source.
  i64 origins[TILE];

  DEVICE u32 row_at(u32 position) const {
    return last_at_most(TILE, position, [&](u32 row) { return starts[row]; });
  }
};

// `next` with its first `count` bytes from `kept`.
DEVICE Chunk splice(Chunk kept, Chunk next, u32 count) {
  u64 below = (u64(1) << count % 8 * 8) - 1;
  u64 low = count < 8 ? below : ~u64(0), high = count < 8 ? 0 : below;
  return {(kept.low & low) | (next.low & ~low), (kept.high & high) | (next.high & ~high)};
}

// Fills `to` from `begin` to `end`, a thread for each 16 aligned bytes. `build` takes their
// position, and the first and the end of those that are wanted.
template <class Build>
DEVICE void write_chunks(u8* to, u32 begin, u32 end, Build build) {
  for (u32 chunk = threadIdx.x * 16; chunk < end; chunk += THREADS * 16) {
    u32 first = max(chunk, begin) - chunk, last = min(16u, end - chunk);
    Chunk bytes = build(chunk, first, last);
    if (last - first == 16) {
      *reinterpret_cast<Chunk*>(to + chunk) = bytes;
    } else {
      for (u32 i = first; i < last; i++) to[chunk + i] = bytes[i];
    }
  }
}

// A chunk is built from the strings that meet it, so their lengths do not matter.
DEVICE void copy_strings(const Stretch& stretch, const u8* from, u8* to) {
  write_chunks(to, stretch.starts[0], stretch.starts[TILE], [&](u32 chunk, u32 done, u32 last) {
    Chunk bytes = {};
    for (u32 row = stretch.row_at(chunk + done); done < last; row++) {
      u32 next = min(stretch.starts[row + 1] - chunk, last);
      if (next == done) continue;
      bytes = splice(bytes, load_chunk(from + stretch.origins[row] + chunk, done, next), done);
      done = next;
    }
    return bytes;
  });
}

// When none is longer than a chunk, it is quicker for each thread to fetch its own strings at once
// and lay them end to end in shared memory.
DEVICE void lay_short_strings(const Range (&ranges)[PER_THREAD], const u8* from, u8* to) {
  Chunk strings[PER_THREAD] = {};
#pragma unroll
  for (u32 i = 0; i < PER_THREAD; i++) {
    if (ranges[i].size) strings[i] = load_chunk(from + ranges[i].start, 0, ranges[i].size);
  }
#pragma unroll
  for (u32 i = 0; i < PER_THREAD; i++) {
    u32 size = ranges[i].size;
#pragma unroll
    for (u32 at = 0; at < 16; at++) {
      if (at == 8 && size <= 8) break;
      if (at < size) to[at] = strings[i][at];
    }
    to += size;
  }
}

DEVICE void list_items(const Stretch& stretch, u32* to) {
  for (u32 at = stretch.starts[0] + threadIdx.x; at < stretch.starts[TILE]; at += THREADS) {
    to[at] = stretch.origins[stretch.row_at(at)] + at;
  }
}

// Writes a thread's offsets in one store. Those past the last fall in the buffer's padding.
template <class T>
DEVICE void write_offsets(const Range (&ranges)[PER_THREAD], u64 start, u8* to, u32 first) {
  OwnRows<T> offsets;
#pragma unroll
  for (u32 i = 0; i < PER_THREAD; i++) offsets.of[i] = start, start += ranges[i].size;
  reinterpret_cast<OwnRows<T>*>(global(to))[first / PER_THREAD] = offsets;
}

// A tile's block writes its offsets, and its items up to the second window boundary. Each window
// also has a block, which works only if such a tile reaches into it.
KERNEL(THREADS, SM_THREADS / THREADS) gather_ranges(Tasks job) {
  __shared__ union {
    Stretch stretch;
    Chunk chunks[TILE + 1];
  } shared;
  RangeTask task = own_task<RangeTask>(job);
  u32 block = blockIdx.x - task.rows.first_block;
  bool owns_tile = block < task.rows.tiles;
  u64 window = (block - task.rows.tiles) * WINDOW;
  u32 tile = owns_tile ? own_tile(task.rows)
                       : last_at_most(task.rows.tiles, window, [&](u32 t) { return task.sums[t]; });
  u64 tile_start = task.sums[tile], handover = (tile_start / WINDOW + 2) * WINDOW;
  if (!owns_tile && window < handover) return;
  // The tile's own block overwrites them.
  if (!owns_tile) task.extents = nullptr;
  u64 begin = owns_tile ? tile_start : window, end = owns_tile ? handover : window + WINDOW;
  u64 aligned = begin & ~u64(15);

  Range ranges[PER_THREAD];
  Prefix<u64> sizes = block_prefix_sum(load_ranges(task, tile, ranges));
  u64 start = tile_start + sizes.before;
  u32 own = threadIdx.x * PER_THREAD, first = tile * TILE + own;
  if (owns_tile && first <= task.rows.count) {
    if (task.offsets.width == 4) write_offsets<u32>(ranges, start, task.new_offsets, first);
    if (task.offsets.width == 8) write_offsets<u64>(ranges, start, task.new_offsets, first);
  }

  bool is_short = task.bytes && owns_tile;
#pragma unroll
  for (u32 i = 0; i < PER_THREAD; i++) is_short &= ranges[i].size <= 16;
  if (__syncthreads_and(is_short)) {
    lay_short_strings(ranges, task.bytes, reinterpret_cast<u8*>(shared.chunks) + (start - aligned));
    __syncthreads();
    write_chunks(global(task.to) + aligned, begin - aligned, begin - aligned + sizes.total,
                 [&](u32 chunk, u32, u32) { return shared.chunks[chunk / 16]; });
    return;
  }

  Stretch& stretch = shared.stretch;
  auto position = [&] { return u32(min(max(start, begin), end) - aligned); };
#pragma unroll
  for (u32 i = 0; i < PER_THREAD; i++) {
    stretch.starts[own + i] = position();
    stretch.origins[own + i] = ranges[i].start - start + aligned;
    start += ranges[i].size;
  }
  if (threadIdx.x == THREADS - 1) stretch.starts[TILE] = position();
  __syncthreads();
  if (task.bytes) return copy_strings(stretch, task.bytes, global(task.to) + aligned);
  list_items(stretch, reinterpret_cast<u32*>(global(task.to)) + aligned);
}
