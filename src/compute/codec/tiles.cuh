// A batch's pages as tiles of output, and the step that plans each.
#pragma once
#include "bits.cuh"
#include "execute_tables.cuh"
#include "ptx.cuh"
#include "warp.cuh"

// A symbol is a byte, or this plus the position of an earlier symbol in its page.
constexpr i32 REFERENCE = 256;

DEVICE u32 highest_bit(u32 value) { return 31 - __clz(value); }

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

// Null unless the page is deferred.
DEVICE i32* symbols_of(const Batch& batch, u32 page) {
  u32 first = batch.firsts[page].deferred_tile;
  return first == batch.firsts[page + 1].deferred_tile ? nullptr : batch.symbols + first * TILE;
}

// A thread for each tile, bound by the latency of its searches. `plan(page, tile, extent)` notes
// what the codec needs to mark the tile. It returns the literal bytes that are all of it, or null.
template <class Plan>
DEVICE void plan_tile(const Batch& batch, Plan plan) {
  u32 tile = blockIdx.x * PLAN_THREADS + threadIdx.x;
  if (tile >= batch.tile_count) return;
  batch.copies[tile].len = 0;
  u32 page = last_at_most(batch.page_count, tile, [&](u32 at) { return batch.firsts[at].tile; });
  if (batch.progress[page].is_faulty) return;
  Extent extent = tile_extent(tile - batch.firsts[page].tile, batch.pages[page].output_len);
  const u8* literal = plan(page, tile, extent);
  if (literal && !symbols_of(batch, page)) {
    batch.copies[tile] = {const_cast<u8*>(literal), batch.pages[page].output + extent.begin,
                          extent.end - extent.begin};
    batch.is_done[tile] = true;
  } else {
    batch.progress[page].has_work = true;
  }
}
