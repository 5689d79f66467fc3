// A block opens a page: it finds the levels and the values, and notes which run holds the first
// value of each tile, so that later passes can start anywhere in the page.
//
// Run headers are a serial chain, and the block follows it in two ways. Where one header recurs, as
// it does among packed indices, thread t looks t runs ahead. Where runs are short and irregular, a
// thread takes 32 bytes and works out, for every byte, where a chain that entered there would
// leave. Both are bound by latency, a few microseconds a step, which the batch's other pages hide.
#include "block.cuh"
#include "runs.cuh"

constexpr u32 ROW = 32, WINDOW = OPEN_THREADS * ROW;
constexpr u16 OUTSIDE = 0xFFFF;

struct Indexer {
  Runs runs;
  TileIndex* tiles;
  Checkpoint TileIndex::*stream;
  u32 limit;
  u32 offset = 0, found = 0;

  DEVICE bool is_done() const { return offset >= runs.size || found >= limit; }

  DEVICE void note(u32 run_offset, u64 first, u32 values) const {
    u64 end = min(first + values, u64(limit));
    for (u64 tile = div_ceil<u64>(first, TILE); tile * TILE < end; tile++) {
      tiles[tile].*stream = {run_offset, u32(first)};
    }
  }

  DEVICE void advance(u32 to, u64 values) {
    offset = to;
    found = min(found + values, u64(limit));
  }

  // Takes the next run and all the like ones that follow it.
  DEVICE void take_alike() {
    __shared__ u32 differing[OPEN_THREADS / WARP];
    Run first = parse_run(runs, offset);
    u32 size = first.end - offset, alike = 1;
    u64 own = offset + u64(threadIdx.x) * size;
    if (first.end < runs.size) {
      bool same = own + size <= runs.size;
      if (same) {
        Run run = parse_run(runs, own);
        same = run.header == first.header && run.end == own + size && run.values == first.values;
      }
      u32 differs = ballot(!same);
      if (!lane()) differing[warp_in_block()] = differs ? threadIdx.x + __ffs(differs) - 1 : ~0u;
      __syncthreads();
      alike = OPEN_THREADS;
      for (u32 thread : differing) alike = min(alike, thread);
      __syncthreads();
    }
    if (threadIdx.x < alike) note(own, found + u64(threadIdx.x) * first.values, first.values);
    advance(offset + alike * size, u64(alike) * first.values);
  }

  // Whether a window takes the run at `at`. It stops at long headers, which are rare.
  DEVICE bool is_short(u32 at) const {
    return at < runs.size && (load_u32(runs.bytes + at) & 0x8080) != 0x8080;
  }

  // Takes the runs that start in the next WINDOW bytes.
  DEVICE void take_window() {
    // Rows are padded, so that a warp's threads use different banks.
    __shared__ u16 exits[OPEN_THREADS][ROW + 2];
    __shared__ u16 entries[OPEN_THREADS];
    __shared__ u32 end;
    u32 row = threadIdx.x * ROW;
    entries[threadIdx.x] = OUTSIDE;
    if (offset + row < runs.size) {
      u32 words[ROW / 4 + 1];
#pragma unroll
      for (u32 i = 0; i <= ROW / 4; i++) words[i] = load_u32(runs.bytes + offset + row + 4 * i);
#pragma unroll
      for (i32 at = ROW - 1; at >= 0; at--) {
        u32 pair = __funnelshift_r(words[at / 4], words[at / 4 + 1], at % 4 * 8);
        bool is_long = pair & 128;
        u32 header = (pair & 127) | (is_long ? pair >> 1 & 0x7F80 : 0);
        u32 next = at + 1 + is_long + (header & 1 ? header / 2 * runs.width : (runs.width + 7) / 8);
        bool leaves = !header || header >> 14 || row + next >= min(WINDOW, runs.size - offset);
        exits[threadIdx.x][at] = leaves       ? OUTSIDE
                                 : next < ROW ? exits[threadIdx.x][next]
                                              : u16(row + next);
      }
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      end = offset;
      for (u32 at = 0; at != OUTSIDE; at = exits[at / ROW][at % ROW]) entries[at / ROW] = at;
    }
    __syncthreads();

    auto walk = [&](auto visit) {
      if (entries[threadIdx.x] == OUTSIDE) return 0u;
      u32 at = offset + entries[threadIdx.x];
      while (at < offset + row + ROW && is_short(at)) {
        Run run = parse_run(runs, at);
        visit(at, run.values);
        at = run.end;
      }
      return at;
    };
    u32 values = 0;
    if (u32 exit = walk([&](u32, u32 count) { values += count; })) atomicMax(&end, exit);
    Prefix<u32> sum = block_prefix_sum(values);
    u64 first = u64(found) + sum.before;
    if (div_ceil<u64>(first, TILE) * TILE < first + values) {
      walk([&](u32 at, u32 count) { note(at, first, count), first += count; });
    }
    advance(end, sum.total);
    __syncthreads();
  }

  // The number of values in the stream, up to the limit.
  DEVICE u32 index() {
    // A window costs as much as several steps, so long runs are better taken one by one.
    for (u32 short_steps = 0; !is_done();) {
      u32 before = offset;
      take_alike();
      short_steps = offset - before < WINDOW / 8 ? short_steps + 1 : 0;
      if (short_steps >= 2 && !is_done()) take_window();
    }
    return found;
  }
};

// Takes a stream of levels off the front of the values, or of a version 2 page's levels. Its size
// is zero if it does not fit.
DEVICE Runs take_levels(const Page& page, LevelFormat format, const u8* apart, u32 apart_size,
                        u32 max_level, Runs& values) {
  u8 width = 32 - __clz(max_level);
  if (!width) return {};
  if (format == LevelFormat::Apart) return {const_cast<u8*>(apart), apart_size, width, true};
  bool has_headers = format == LevelFormat::Prefixed;
  u32 prefix = has_headers ? 4 : 0;
  u64 size = has_headers ? load_u32(values.bytes) : div_ceil<u64>(u64(page.entries) * width, 8);
  if (prefix + size > values.size) return {values.bytes, 0, width, true};
  Runs levels = {values.bytes + prefix, u32(size), width, has_headers};
  values.bytes += prefix + size;
  values.size -= prefix + size;
  return levels;
}

DEVICE bool is_one_run_of(const Runs& runs, u32 level, u32 count) {
  if (!runs.size) return false;
  Run run = parse_run(runs, 0);
  return !run.is_packed && run.values >= count && repeated_value(runs, run) == level;
}

KERNEL(OPEN_THREADS) open_pages(Batch batch) {
  const Page page = batch.pages[blockIdx.x];
  const Leaf leaf = batch.leaves[page.leaf];
  TileIndex* tiles = batch.tiles + page.first_tile;
  for (u32 tile = threadIdx.x; tile < div_ceil(page.entries, TILE); tile += OPEN_THREADS) {
    tiles[tile].page = blockIdx.x;
  }
  for (u32 tile = threadIdx.x; tile < page.text_tiles; tile += OPEN_THREADS) {
    batch.text_tiles[page.first_text_tile + tile].page = blockIdx.x;
  }

  OpenPage open = {};
  Runs& values = open.values = {page.data, page.size, 0, true};
  if (!page.is_dictionary) {
    open.repetition = take_levels(page, page.repetition_format, page.levels, page.repetition_size,
                                  leaf.max_repetition, values);
    open.definition = take_levels(page, page.definition_format, page.levels + page.repetition_size,
                                  page.definition_size, leaf.max_definition, values);
    if (is_one_run_of(open.definition, leaf.max_definition, page.entries)) open.definition = {};
  }

  // A page of nulls may have no values at all, not even their header.
  Runs value_runs = {};
  if (page.encoding == Encoding::Dictionary && values.size) {
    value_runs = values = {values.bytes + 1, values.size - 1, values.bytes[0], true};
  } else if (page.encoding == Encoding::Rle && values.size >= 4) {
    value_runs = values = {values.bytes + 4, min(load_u32(values.bytes), values.size - 4), 1, true};
  } else if (page.encoding == Encoding::Plain || page.encoding == Encoding::StreamSplit) {
    u64 stored = leaf.stored_width ? values.size / leaf.stored_width : u64(values.size) * 8;
    open.available = min(stored, u64(page.entries));
  }
  if (value_runs.width > 32) {
    report(batch.error, blockIdx.x, Fault::BitWidth);
    value_runs = {};
  }

#pragma unroll 1
  for (u32 which = 0; which < 3; which++) {
    Runs runs = which == 0 ? open.repetition : which == 1 ? open.definition : value_runs;
    if (!runs.bytes) continue;
    auto stream = which == 0   ? &TileIndex::repetition
                  : which == 1 ? &TileIndex::definition
                               : &TileIndex::values;
    u32 found = Indexer{runs, tiles, stream, page.entries}.index();
    if (which == 2) {
      open.available = found;
    } else if (found < page.entries) {
      // The counting pass runs before the host hears of this, and must find nothing to read.
      report(batch.error, blockIdx.x, Fault::LevelsCutShort);
      open.repetition = open.definition = {};
    }
  }
  if (threadIdx.x == 0) batch.open_pages[blockIdx.x] = open;
}
