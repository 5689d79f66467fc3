// Ranks a tile's rows among those of the same digit, by warp votes. A warp owns consecutive rows,
// and its lane `l` has rows `l`, `l + 32` and so on.
#pragma once
#include "bits.cuh"
#include "partition_tables.cuh"
#include "warp.cuh"

DEVICE u32 tile_rows() { return blockDim.x * PER_THREAD; }

// The place of a thread's `i`th row in its tile.
DEVICE u32 own_row(u32 i) { return warp_in_block() * WARP * PER_THREAD + i * WARP + lane(); }

// Whether that row is among the tile's first `rows`.
DEVICE bool has_row(u32 i, u32 rows) { return i32(i * WARP) < i32(rows - own_row(0)); }

// The digits of a thread's rows, a byte each.
struct Digits {
  u32 words[PER_THREAD / 4];

  DEVICE u32 operator[](u32 i) const { return words[i / 4] >> i % 4 * 8 & 0xff; }

  // They pass from one kernel to the next as they are, or in one word if they are narrow enough.
  DEVICE void store(const Tiles& tiles) const {
    u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    if (tiles.bits <= NARROW_BITS) {
      tiles.digits[thread] = words[0] | words[1] << 2 | words[2] << 4 | words[3] << 6;
    } else {
      reinterpret_cast<uint4*>(tiles.digits)[thread] = {words[0], words[1], words[2], words[3]};
    }
  }

  static DEVICE Digits load(const Tiles& tiles) {
    u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    if (tiles.bits <= NARROW_BITS) {
      u32 all = tiles.digits[thread], mask = 0x03030303;
      return {{all & mask, all >> 2 & mask, all >> 4 & mask, all >> 6 & mask}};
    }
    uint4 all = reinterpret_cast<const uint4*>(tiles.digits)[thread];
    return {{all.x, all.y, all.z, all.w}};
  }
};

// For each warp, its rows of each digit.
using Counters = u16[MOST_THREADS / WARP][RADIX];

// For each of a thread's rows, the lanes whose row in that place has the same digit.
template <class HasBit>
DEVICE void find_peers(u32 bits, HasBit has_bit, u32 (&peers)[PER_THREAD]) {
#pragma unroll
  for (u32 i = 0; i < PER_THREAD; i++) peers[i] = ALL_LANES;
#pragma unroll 1
  for (u32 bit = 0; bit < bits; bit++) {
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++) {
      bool is_set = has_bit(i, bit);
      u32 votes = ballot(is_set);
      peers[i] &= is_set ? votes : ~votes;
    }
  }
}

// Ranks a warp's rows behind those that `counters` has, and adds them there.
template <class OwnDigits>
DEVICE void rank_among_peers(const OwnDigits& digits, const u32 (&peers)[PER_THREAD], u16* counters,
                             u32 (&ranks)[PER_THREAD]) {
#pragma unroll
  for (u32 i = 0; i < PER_THREAD; i++) {
    __syncwarp();
    ranks[i] = counters[digits[i]] + __popc(peers[i] & lanes_below());
    __syncwarp();
    if (peers[i] >> lane() == 1) counters[digits[i]] = ranks[i] + 1;
  }
}

// Gives each row the number of its warp's earlier rows of the same digit, and leaves the warp's
// totals in `counters`.
DEVICE void rank_in_warp(const Digits& digits, u32 bits, Counters& counters,
                         u32 (&ranks)[PER_THREAD]) {
  u16* own = counters[warp_in_block()];
  for (u32 digit = lane(); digit < 1u << bits; digit += WARP) own[digit] = 0;
  u32 peers[PER_THREAD];
  auto has_bit = [&](u32 i, u32 bit) { return digits.words[i / 4] >> bit & 1u << i % 4 * 8; };
  find_peers(bits, has_bit, peers);
  rank_among_peers(digits, peers, own, ranks);
}

// The tile's rows of the digit that is this thread's number.
DEVICE u32 tile_count(const Counters& counters) {
  u32 count = 0;
  for (u32 warp = 0; warp < blockDim.x / WARP; warp++) count += counters[warp][threadIdx.x];
  return count;
}
