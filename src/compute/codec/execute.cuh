// Executes literals and matches, for every codec. They average a few bytes and form deep chains, so
// the work is divided by output bytes: a block takes a tile, with one shared word for each byte.
//
//   mark     The codec writes, where each literal or match starts, the distance to its source.
//   resolve  A warp goes through its strip of the tile, a lane a byte. It carries the marks forward
//            and follows sources until they leave the strip.
//   gather   The block loads the bytes that come from literals or earlier tiles. Then, strip by
//            strip, the others look theirs up in a finished strip.
//
// Only the gather needs earlier output, so the blocks of a page's team overlap the rest. It is
// bound by instruction issue. Tiles that lie within one literal are copied beforehand, by
// `plan_tile`.
#pragma once
#include "bits.cuh"
#include "execute_tables.cuh"
#include "ptx.cuh"
#include "warp.cuh"

constexpr u32 EXECUTE_BLOCKS = __CUDA_ARCH__ >= 800 ? 6 : 2;
constexpr u32 STRIP = TILE / (EXECUTE_THREADS / WARP);
// The loads that a thread has in flight.
constexpr u32 GATHERS = 16;
// A source is a position in the page's output, or this plus a position among the literals.
constexpr u32 LITERAL = 1u << 31;

DEVICE void fail(const Batch& batch, u32 page, Fault fault) {
  report(batch.error, batch.pages[page].item, fault);
  batch.progress[page].is_faulty = true;
}

// Part of a page's output.
struct Extent {
  u32 begin, end;
};

DEVICE Extent tile_extent(u32 tile, u32 output_len) {
  return {tile * TILE, min((tile + 1) * TILE, output_len)};
}

DEVICE void copy_by_warp(const u8* from, u8* to, u32 len) {
  const u32* words = word_holding(from);
  u32 shift = bit_in_word(from);
#pragma unroll 4
  for (u32 at = lane() * 4; at * 4 < len; at += WARP * 4) {
    u32 a = __ldg(words + at), b = __ldg(words + at + 1), c = __ldg(words + at + 2);
    u32 d = __ldg(words + at + 3), e = __ldg(words + at + 4);
    reinterpret_cast<uint4*>(to)[at / 4] = {
        __funnelshift_r(a, b, shift), __funnelshift_r(b, c, shift), __funnelshift_r(c, d, shift),
        __funnelshift_r(d, e, shift)};
  }
}

// A warp for each tile. `plan(page, tile, extent)` notes what the codec needs to mark the tile, or
// returns the literal bytes that are all of it.
template <class Plan>
DEVICE void plan_tile(const Batch& batch, Plan plan) {
  u32 tile = warp_in_grid();
  if (tile >= batch.tile_count) return;
  u32 page = last_at_most(batch.page_count, tile, [&](u32 at) { return batch.first_tiles[at]; });
  if (batch.progress[page].is_faulty) return;
  Extent extent = tile_extent(tile - batch.first_tiles[page], batch.pages[page].output_len);
  if (const u8* literal = plan(page, tile, extent)) {
    copy_by_warp(literal, global(batch.pages[page].output) + extent.begin,
                 extent.end - extent.begin);
    batch.is_done[tile] = true;
  } else {
    batch.progress[page].has_work = true;
  }
}

// Takes one thread's literals and matches, clipped to the extent. Together, the threads' must cover
// it, and lie within the page's output and literals. Offsets are checked here.
struct Marks {
  u32* distances;
  u32 begin, size;
  // The lowest position that a match reads, which is negative if one is invalid.
  i32 lowest;

  // A match at `offset`, or else a literal from `position`.
  DEVICE void either(bool is_match, u32 start, u32 len, u32 position, u32 offset) {
    i32 from = max(i32(start - begin), 0), to = min(i32(start + len - begin), i32(size));
    if (from >= to) return;
    if (is_match) lowest = min(lowest, offset - 1 < start ? i32(start - offset) : -1);
    u32 distance = is_match ? -offset : LITERAL + position - start;
    distances[from] = distance;
#pragma unroll 1
    for (i32 strip = (from | (STRIP - 1)) + 1; strip < to; strip += STRIP) {
      distances[strip] = distance;
    }
  }

  // A literal from `position`, and then a match at `offset`.
  DEVICE void both(u32 start, u32 literal_len, u32 position, u32 match_len, u32 offset) {
    either(false, start, literal_len, position, 0);
    either(true, start + literal_len, match_len, 0, offset);
  }
};

// Turns the marks of a warp's strip into sources outside it, relative to the extent's start.
DEVICE void resolve_strip(u32* sources, u32 size) {
  u32 strip = warp_in_block() * STRIP, distance = 0;
  if (strip >= size) return;
#pragma unroll 8
  for (u32 done = 0; done < STRIP; done += WARP) {
    u32 row = strip + done, mark = sources[row + lane()];
    // With no mark below it a lane asks the last one, which offers the row before's distance.
    u32 marked = 31 - __clz(ballot(mark != 0) & lanes_below());
    u32 carried = from_lane(lane() == WARP - 1 ? distance : mark, marked);
    distance = mark ? mark : carried;
    u32 source = row + lane() + distance;
    if (source - strip < done) source = sources[source];
    while (__any_sync(ALL_LANES, source - row < lane())) {
      u32 further = from_lane(source, source);
      if (source - row < lane()) source = further;
    }
    sources[row + lane()] = source;
    __syncwarp();
  }
}

template <bool IS_WHOLE>
DEVICE void gather(u32* sources, u32 begin, u32 size, const u8* literals, u8* output) {
  if (IS_WHOLE) size = TILE;
#pragma unroll 1
  for (u32 first = 0; first < size; first += GATHERS * EXECUTE_THREADS) {
    u32* own = sources + first + threadIdx.x;
    u8* out = output + begin + first + threadIdx.x;
    auto exists = [&](u32 at) { return IS_WHOLE || first + threadIdx.x + at < size; };
    // A byte, or the complement of the place in the tile that will hold it.
    i32 bytes[GATHERS];
#pragma unroll
    for (u32 i = 0; i < GATHERS; i++) {
      u32 source = exists(i * EXECUTE_THREADS) ? own[i * EXECUTE_THREADS] : 0;
      u32 position = source + begin;
      bytes[i] = ~source;
      if (source >= size) bytes[i] = (position < LITERAL ? output : literals - LITERAL)[position];
    }
#pragma unroll
    for (u32 i = 0; i < GATHERS; i++) {
      if (exists(i * EXECUTE_THREADS)) {
        if (bytes[i] < 0) bytes[i] = sources[~bytes[i]];
        own[i * EXECUTE_THREADS] = bytes[i];
        out[i * EXECUTE_THREADS] = bytes[i];
      }
      if ((i + 1) * EXECUTE_THREADS % STRIP == 0) __syncthreads();
    }
  }
}

// One block of a page's team. Turns are handed out in order, so a block waits only for running
// ones.
struct Executor {
  const Batch& batch;
  u32 page;
  u8* output;
  u32* is_done;
  // The turn's first tile, and how many of the page's first tiles are known to be written.
  u32 turn, written;

  // Writes an extent of one tile. All threads call `mark(marks)`.
  template <class Mark>
  DEVICE void execute(Extent extent, const u8* literals, Mark mark) {
    __shared__ __align__(16) u32 sources[TILE];
    u32 size = extent.end - extent.begin;
#pragma unroll
    for (u32 at = 0; at < TILE / 4; at += EXECUTE_THREADS) {
      reinterpret_cast<uint4*>(sources)[at + threadIdx.x] = {};
    }
    __syncthreads();
    Marks marks = {sources, extent.begin, size, i32(extent.begin)};
    mark(marks);
    if (__syncthreads_or(marks.lowest < 0)) {
      return report(batch.error, batch.pages[page].item, Fault::BadOffset);
    }
    resolve_strip(sources, size);
    if (__syncthreads_or(marks.lowest < turn * TILE) && written < turn) wait_for_earlier_turns();
    if (size == TILE) {
      gather<true>(sources, extent.begin, size, global(literals), output);
    } else {
      gather<false>(sources, extent.begin, size, global(literals), output);
    }
  }

  DEVICE void wait_for_earlier_turns() {
    for (u32 tile = written + threadIdx.x; tile < turn; tile += EXECUTE_THREADS) {
      while (!load_acquire(is_done + tile)) {
      }
    }
    written = turn;
    __syncthreads();
  }
};

// Takes turns until the block's page has none left. `tile_work(executor, tile, extent)` executes a
// tile, which is numbered within the batch.
template <class TileWork>
DEVICE void execute_page(const Batch& batch, TileWork tile_work) {
  __shared__ u32 next_turn;
  u32 page = batch.teams[blockIdx.x];
  if (!batch.progress[page].has_work) return;
  u32 first_tile = batch.first_tiles[page], output_len = batch.pages[page].output_len;
  u32 tiles = div_ceil(output_len, TILE);
  Executor executor = {batch, page, global(batch.pages[page].output), batch.is_done + first_tile};
  for (;;) {
    if (threadIdx.x == 0) next_turn = atomicAdd(&batch.progress[page].turns, 1u);
    __syncthreads();
    u32 turn = executor.turn = next_turn * batch.turn_tiles;
    if (turn >= tiles) return;
    u32 end = min(turn + batch.turn_tiles, tiles);
    for (u32 tile = turn; tile < end; tile++) {
      if (batch.is_done[first_tile + tile]) continue;
      tile_work(executor, first_tile + tile, tile_extent(tile, output_len));
    }
    __syncthreads();
    if (turn + threadIdx.x < end) store_release(executor.is_done + turn + threadIdx.x, true);
    if (executor.written == turn) executor.written = end;
  }
}
