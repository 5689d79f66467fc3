// Executes literals and matches, for every codec. They average a few bytes and form deep chains, so
// the work is divided by output bytes: a block takes a tile, with one shared word for each byte.
//
//   mark     The codec writes, where each literal or match starts, the distance to its source.
//   resolve  A warp goes through its strip of the tile, a lane a byte. It carries the marks forward
//            and follows sources until they leave the strip.
//   gather   The block loads the bytes that come from literals or earlier tiles. Then, strip by
//            strip, the others look theirs up in a finished strip.
//
// Only the gather needs earlier output, so the blocks of a page's team overlap the rest. In a
// deferred page they do not wait at all: a byte from an earlier turn is written as a reference, for
// `settle_symbols` to follow. Bound by instruction issue and by shared memory's bandwidth alike.
#pragma once
#include "tiles.cuh"

constexpr u32 EXECUTE_BLOCKS = __CUDA_ARCH__ >= 800 ? 6 : 2;
constexpr i32 STRIP = TILE / (EXECUTE_THREADS / WARP);
// The loads that a thread has in flight.
constexpr i32 GATHERS = 16;

// A barrier. The second vote tells the compiler that warps stay together on the result; otherwise
// it guards every later warp operation.
DEVICE bool any_in_block(bool vote) { return __any_sync(ALL_LANES, __syncthreads_or(vote)); }

// Takes one thread's literals and matches, clipped to the extent. Together, the threads' must cover
// it, and lie within the page's output and literals. Offsets are checked here.
//
// A source is counted from the extent's start. Literals are taken to lie from TILE on.
struct Marks {
  i32* distances;
  i32 begin, size;
  // The lowest position that a match reads, which is negative if one is invalid.
  i32 lowest;

  // A match at `offset`, or else a literal from `position`.
  DEVICE void either(bool is_match, u32 start, u32 len, u32 position, u32 offset) {
    i32 at = start - begin, from = max(at, 0), to = min(at + i32(len), size);
    if (from >= to) return;
    lowest = min(lowest, is_match ? i32(start - 1 - min(offset - 1, ~0u / 2)) : lowest);
    i32 distance = is_match ? -offset : TILE + position - at;
    distances[from] = distance;
#pragma unroll 1
    for (from |= STRIP - 1; from + 1 < to; from += STRIP) distances[from + 1] = distance;
  }

  // A literal from `position`, and then a match at `offset`.
  DEVICE void both(u32 start, u32 literal_len, u32 position, u32 match_len, u32 offset) {
    either(false, start, literal_len, position, 0);
    either(true, start + literal_len, match_len, 0, offset);
  }
};

// Turns a strip's marks into sources outside it, counted from the strip's own start.
DEVICE void resolve_strip(i32* strip, i32 size) {
  constexpr i32 ROWS = 8;
  i32 distance = 0;
#pragma unroll
  for (i32 first = 0; first < STRIP; first += ROWS * WARP) {
    if (first >= size) break;
    u32 sources[ROWS];
#pragma unroll
    for (i32 row = 0; row < ROWS; row++) {
      i32 at = first + row * WARP + lane(), mark = strip[at];
      // With no mark below it a lane asks the last one, which offers the row before's distance.
      u32 marked = highest_bit(ballot(mark) & lanes_below());
      i32 carried = from_lane(lane() == WARP - 1 ? distance : mark, marked);
      distance = mark ? mark : carried;
      sources[row] = at + distance;
    }
#pragma unroll
    for (i32 row = 0; row < ROWS; row++) {
      u32 done = first + row * WARP, source = sources[row];
      if (source < done) source = strip[source];
      while (__any_sync(ALL_LANES, source < STRIP)) {
        u32 further = from_lane(source, source);
        if (source < STRIP) source = further;
      }
      strip[done + lane()] = source;
      __syncwarp();
    }
  }
}

// Where an extent's bytes go, and where those before it are.
struct DirectOutput {
  u8* bytes;

  DEVICE i32 load(const u8* literals, i32 source, i32 strip) const {
    return global((source < 0 ? bytes : literals - TILE) + source)[strip];
  }
  DEVICE void store(i32 at, i32 byte) const { bytes[at] = byte; }
};

// The same for a deferred page, whose output is a symbol for each byte.
struct DeferredOutput {
  i32* symbols;
  // Where the extent and its turn start in the page.
  i32 begin, turn;

  DEVICE i32 load(const u8* literals, i32 source, i32 strip) const {
    i32 at = source + strip, symbol = REFERENCE + begin + at;
    if (source >= 0) symbol = global(literals)[at - i32(TILE)];
    if (source < 0 && at >= turn - begin) symbol = global(symbols)[at];
    return symbol;
  }
  DEVICE void store(i32 at, i32 symbol) const { symbols[at] = symbol; }
};

template <bool IS_WHOLE, class Output>
DEVICE void gather(i32* sources, i32 size, const u8* literals, Output output) {
  constexpr i32 STEP = EXECUTE_THREADS;
  i32 thread = threadIdx.x;
#pragma unroll IS_WHOLE ? TILE / STEP / GATHERS : 1
  for (i32 first = 0; first < (IS_WHOLE ? i32(TILE) : size); first += GATHERS * STEP) {
    // A byte, or while negative the source in the tile that will hold it.
    i32 bytes[GATHERS];
#pragma unroll
    for (i32 i = 0; i < GATHERS; i++) {
      i32 at = first + i * STEP + thread, strip = first + i * STEP / STRIP * STRIP;
      bytes[i] = sources[at];
      if ((IS_WHOLE || at < size) && (bytes[i] >= 0 || bytes[i] < -strip)) {
        bytes[i] = output.load(literals, bytes[i], strip);
      }
    }
#pragma unroll
    for (i32 i = 0; i < GATHERS; i++) {
      i32 at = first + i * STEP + thread, strip = first + i * STEP / STRIP * STRIP;
      if (IS_WHOLE || at < size) {
        if (bytes[i] < 0) bytes[i] = sources[strip + bytes[i]];
        sources[at] = bytes[i];
        output.store(at, bytes[i]);
      }
      if ((i + 1) * STEP % STRIP == 0) __syncthreads();
    }
  }
}

// One block of a page's team. Turns are handed out in order, so it waits only for running blocks.
struct Executor {
  const Batch& batch;
  u32 page;
  // The turn's first tile, and how many of the page's first tiles are known to be written.
  u32 turn, written;
  // After a fault it writes nothing, since later tiles would read symbols that were never made.
  bool has_failed;

  // Writes an extent of one tile. All threads call `mark(marks)`.
  template <class Mark>
  DEVICE void execute(Extent extent, const u8* literals, Mark mark) {
    __shared__ __align__(16) i32 sources[TILE];
    i32 begin = extent.begin, size = extent.end - extent.begin, turn_begin = turn * TILE;
#pragma unroll
    for (u32 at = 0; at < TILE / 4; at += EXECUTE_THREADS) {
      reinterpret_cast<uint4*>(sources)[at + threadIdx.x] = {};
    }
    __syncthreads();
    Marks marks = {sources, begin, size, begin};
    mark(marks);
    has_failed = any_in_block(marks.lowest < 0 || has_failed);
    if (has_failed) return fail(batch, page, Fault::BadOffset);
    i32* symbols = symbols_of(batch, page);
    u8* output = global(batch.pages[page].output);
    // Through a shuffle, so that the compiler knows that the warp stays together.
    i32 strip = from_lane(warp_in_block(), 0) * STRIP;
    resolve_strip(sources + strip, size - strip);
    bool needs_earlier_turns = any_in_block(marks.lowest < turn_begin);
    literals = global(literals);
    if (symbols) {
      return gather<false>(sources, size, literals,
                           DeferredOutput{symbols + begin, begin, turn_begin});
    }
    if (needs_earlier_turns && written < turn) wait_for_earlier_turns();
    if (size == TILE) return gather<true>(sources, size, literals, DirectOutput{output + begin});
    gather<false>(sources, size, literals, DirectOutput{output + begin});
  }

  DEVICE void wait_for_earlier_turns() {
    u32* is_done = batch.is_done + batch.firsts[page].tile;
    for (u32 tile = written + threadIdx.x; tile < turn; tile += EXECUTE_THREADS) {
      await_flag(is_done + tile);
    }
    written = turn;
    __syncthreads();
  }
};

// Takes turns until the block's page has none left. `tile_work(executor, plan, extent)` executes a
// tile, given its entry in `plans`.
template <class Plan, class TileWork>
DEVICE void execute_page(const Batch& batch, const Plan* plans, TileWork tile_work) {
  __shared__ u32 next_turn;
  u32 page = batch.members[blockIdx.x].page, turn_tiles = batch.members[blockIdx.x].turn_tiles;
  if (!batch.progress[page].has_work) return;
  u32 first_tile = batch.firsts[page].tile, output_len = batch.pages[page].output_len;
  u32 tiles = div_ceil(output_len, TILE);

  Executor executor = {batch, page};
  for (;;) {
    if (threadIdx.x == 0) next_turn = atomicAdd(&batch.progress[page].turns, 1u);
    __syncthreads();
    u32 turn = executor.turn = next_turn * turn_tiles;
    if (turn >= tiles) return;
    u32 end = min(turn + turn_tiles, tiles);
    for (u32 tile = turn; tile < end; tile++) {
      Plan plan = plans[first_tile + tile];
      if (!batch.is_done[first_tile + tile])
        tile_work(executor, plan, tile_extent(tile, output_len));
    }
    __syncthreads();
    if (turn + threadIdx.x < end) raise_flag(batch.is_done + first_tile + turn + threadIdx.x);
    if (executor.written == turn) executor.written = end;
  }
}
