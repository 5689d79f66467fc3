// Finding one's way in the tables.
#pragma once
#include "parquet_tables.cuh"
#include "ptx.cuh"
#include "warp.cuh"

constexpr u32 TILE_WARPS = TILE_THREADS / WARP;

// The tile of the calling warp.
struct Tile {
  const Batch& batch;
  u32 index, page_index;
  const Page& page;
  const Leaf& leaf;
  const OpenPage& open;

  DEVICE static u32 of_warp(const Batch& batch) { return batch.first_tile + warp_in_grid(); }

  DEVICE Tile(const Batch& batch, u32 index)
      : batch(batch),
        index(index),
        page_index(batch.tiles[index].page),
        page(batch.pages[page_index]),
        leaf(batch.leaves[page.leaf]),
        open(batch.open_pages[page_index]) {}

  DEVICE u32 first_entry() const { return (index - page.first_tile) * TILE; }
  DEVICE u32 entries() const { return min(TILE, page.entries - first_entry()); }
  DEVICE const TileIndex* page_tiles() const { return batch.tiles + page.first_tile; }

  // Which of the lane's 32 entries exist.
  DEVICE u32 present() const {
    return __funnelshift_lc(~0u, 0, u32(max(i32(entries() - lane() * WARP), 0)));
  }

  DEVICE u32& count(u32 counter) const {
    return batch.counts[usize(counter) * batch.data_tiles + index];
  }
  DEVICE u32 count_in_page(u32 counter) const {
    return count(counter) - (&count(counter) - (index - page.first_tile))[0];
  }

  DEVICE void fail(Fault fault) const { report(batch.error, page_index, fault); }
};

// Where each string of a page starts, and one more for the end of the last.
DEVICE u32* string_starts(const Page& page) {
  return page.is_dictionary ? page.dictionary_starts : reinterpret_cast<u32*>(page.scratch);
}

// The scratch of a page of `Encoding::DeltaPrefix`.
struct PrefixScratch {
  u32 *starts, *suffix_starts, *prefixes, *least_prefixes;

  DEVICE explicit PrefixScratch(const Page& page)
      : starts(string_starts(page)),
        suffix_starts(starts + page.entries + 1),
        prefixes(suffix_starts + page.entries + 1),
        least_prefixes(prefixes + page.entries) {}
};
