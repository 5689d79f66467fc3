// A row's range in 32 bits, counted from the start of an anchor row shortly before it. A partition
// moves these with its other columns, which spares the gather two scattered reads of each offset.
#pragma once
#include "column.cuh"

// Every row whose number is a multiple of this is an anchor. No tile of a partition is smaller.
constexpr u32 ANCHOR_ROWS = 4096;
constexpr u32 SIZE_BITS = 10;
// Stands for a range that is too long or too far from its anchor.
constexpr u32 NO_EXTENT = ~0u;

DEVICE u32 anchor_start(const u32* offsets, u32 row) { return offsets[row - row % ANCHOR_ROWS]; }

DEVICE u32 to_extent(const u32* offsets, u32 row) {
  u32 start = offsets[row] - anchor_start(offsets, row), size = offsets[row + 1] - offsets[row];
  return start >> (32 - SIZE_BITS) || size >> SIZE_BITS ? NO_EXTENT : start << SIZE_BITS | size;
}

DEVICE Range from_extent(u32 extent, const u32* offsets, u32 row) {
  return {anchor_start(offsets, row) + (extent >> SIZE_BITS), extent & low_bits(SIZE_BITS)};
}
