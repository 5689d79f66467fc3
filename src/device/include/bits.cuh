// Unaligned loads and bit fields. Loads touch whole aligned words, and so read up to 7 bytes past
// what they return; every allocation is padded for that.
#pragma once
#include "base.cuh"

// A word with its low `count` bits set, for counts of up to 32.
DEVICE u32 low_bits(u32 count) { return __funnelshift_lc(~0u, 0, count); }

DEVICE const u32* word_holding(const u8* byte) {
  return reinterpret_cast<const u32*>(byte - (reinterpret_cast<u64>(byte) & 3));
}

DEVICE u32 bit_in_word(const u8* byte) { return (u32(reinterpret_cast<u64>(byte)) & 3) * 8; }

DEVICE u32 load_u32(const u8* bytes) {
  const u32* words = word_holding(bytes);
  return __funnelshift_r(words[0], words[1], bit_in_word(bytes));
}

DEVICE u64 load_u64(const u8* bytes) {
  const u32* words = word_holding(bytes);
  u32 shift = bit_in_word(bytes), middle = words[1];
  return __funnelshift_r(words[0], middle, shift) | u64(__funnelshift_r(middle, words[2], shift))
                                                        << 32;
}

// The 32 bits that start `bit` bits into `bytes`, least significant first.
template <class Index>
DEVICE u32 load_bits(const u8* bytes, Index bit) {
  bit += bit_in_word(bytes);
  const u32* words = word_holding(bytes) + bit / 32;
  return __funnelshift_r(words[0], words[1], u32(bit));
}

template <class Index>
DEVICE bool test_bit(const u8* bytes, Index bit) {
  return bytes[bit / 8] >> (bit % 8) & 1;
}

// Adds `bits` to a zeroed bitmap at any position; other threads may share its words.
DEVICE void merge_bits(u32* bitmap, u64 position, u32 bits) {
  u64 shifted = u64(bits) << position % 32;
  if (u32(shifted)) atomicOr(bitmap + position / 32, u32(shifted));
  if (shifted >> 32) atomicOr(bitmap + position / 32 + 1, u32(shifted >> 32));
}

// The bits of `value` under `mask`, moved together at the low end.
DEVICE u32 extract_bits(u32 value, u32 mask) {
  u32 span = low_bits(32 - __clz(mask));
  value &= mask;
  for (u32 gaps = ~mask & span; gaps;) {
    u32 below = low_bits(31 - __clz(gaps));
    value = (value & below) | (value >> 1 & ~below);
    gaps &= below;
  }
  return value;
}

// The low bits of `value`, spread over the positions of `mask`.
DEVICE u32 deposit_bits(u32 value, u32 mask) {
  for (u32 gaps = ~mask & low_bits(32 - __clz(mask)); gaps; gaps &= gaps - 1) {
    u32 below = low_bits(__ffs(gaps) - 1);
    value = (value & below) | (value & ~below) << 1;
  }
  return value & mask;
}

DEVICE u32 swap_bytes(u32 value) { return __byte_perm(value, 0, 0x0123); }
