// What foldhash 0.2's fast hasher returns under its fixed seeds, for each way that Rust's `Hash`
// feeds it a value, and how a hash picks a partition.
#pragma once
#include "column.cuh"
#include "hash_tables.cuh"

// The state of a hasher seeded with zero. Any other seed is XORed into it.
constexpr u64 UNSEEDED = 0x082efa98ec4e6c89;

DEVICE u64 lane_seed(u32 lane) {
  constexpr u64 SEEDS[] = {0xc0ac29b7c97c50dd, 0x3f84d5b5b5470917, 0x9216d5d98979fb1b,
                           0xd1310ba698dfb5ac, 0x2ffd72dbd01adfb7, 0xb8e1afed6a267e96};
  return SEEDS[lane];
}

DEVICE u64 fold(u64 left, u64 right) {
  u128 product = u128(left) * right;
  return u64(product) ^ u64(product >> 64);
}

// Takes in an integer of up to 128 bits.
DEVICE u64 mix(u64 state, u64 low, u64 high = 0) { return fold(state ^ low, high ^ lane_seed(0)); }

DEVICE u64 rotate_right(u64 value, u32 by) { return value >> by % 64 | value << -by % 64; }

// Takes in at most 16 bytes, given the words that stand for their start and their end.
DEVICE u64 mix_ends(u64 state, u32 size, u64 front, u64 back) {
  return fold(rotate_right(state, size) ^ front, back ^ lane_seed(1));
}

DEVICE void mix_two_lanes(u64* lanes, const u8* lows, const u8* highs) {
  Chunk low = load_chunk(lows), high = load_chunk(highs);
  lanes[0] = mix(lanes[0], low.low, high.low);
  lanes[1] = mix(lanes[1], low.high, high.high);
}

// While more than `leave` bytes remain, gives each of the first `LANES` lanes 16 of them a round.
template <u32 LANES>
DEVICE void mix_rounds(u64* lanes, const u8*& bytes, u64& size, u32 leave) {
  constexpr u32 AHEAD = 1024;
  if (size <= leave) return;
  for (; size > leave; bytes += 16 * LANES, size -= 16 * LANES) {
    if (size > AHEAD) prefetch(bytes + AHEAD);
#pragma unroll
    for (u32 i = 0; i < LANES; i += 2)
      mix_two_lanes(lanes + i, bytes + 8 * i, bytes + 8 * (LANES + i));
  }
  lanes[0] ^= lanes[LANES - 2];
  lanes[1] ^= lanes[LANES - 1];
}

DEVICE u64 mix_few_bytes(u64 state, const u8* bytes, u32 size) {
  Chunk all = load_chunk(bytes, 0, size);
  u64 front = 0, back = 0;
  if (size >= 8) {
    front = all.low;
    back = size == 16 ? all.high : join_words(all.low, all.high, size % 8);
  } else if (size >= 4) {
    front = u32(all.low), back = u32(all.low >> 8 * (size - 4));
  } else if (size > 0) {
    u32 word = all.low;
    front = u8(word), back = u8(word >> 8 * (size - 1)) << 8 | u8(word >> 8 * (size / 2));
  }
  return mix_ends(state, size, front, back);
}

DEVICE u64 mix_bytes(u64 state, const u8* bytes, u64 size) {
  if (size <= 16) return mix_few_bytes(state, bytes, size);
  u64 lanes[6];
#pragma unroll
  for (u32 i = 0; i < 6; i++) lanes[i] = rotate_right(state, size) + (i ? lane_seed(i) : 0);
  mix_rounds<6>(lanes, bytes, size, 256);
  mix_rounds<4>(lanes, bytes, size, 128);
  // The rest is taken from both ends towards the middle.
  for (u32 taken = 0; 2 * taken <= min(u32(size), 96u); taken += 16) {
    mix_two_lanes(lanes, bytes + taken, bytes + size - taken - 16);
  }
  return lanes[0] ^ lanes[1];
}

template <u32 COUNT>
DEVICE void take_remainders(const u64 (&values)[COUNT], Divisor divisor, u32 (&left)[COUNT]) {
  if (!divisor.reciprocal) {
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) left[i] = u32(values[i]) & (divisor.value - 1);
    return;
  }
#pragma unroll
  for (u32 i = 0; i < COUNT; i++) {
    // The quotient is at most one too small.
    left[i] = u32(values[i]) - u32(__umul64hi(values[i], divisor.reciprocal)) * divisor.value;
    left[i] = min(left[i], left[i] - divisor.value);
  }
}
