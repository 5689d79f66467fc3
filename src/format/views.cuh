// Arrow's string views, and the check that their text is UTF-8.
#pragma once
#include "bits.cuh"
#include "warp.cuh"

// A value of 32 bits or more.
template <u32 COUNT>
struct alignas(COUNT < 4 ? COUNT * 4 : 16) Words {
  u32 words[COUNT];
};

using View = Words<4>;

DEVICE View make_view(const u8* text, u32 size, u32 window, u32 offset) {
  const u32* words = word_holding(text);
  u32 shift = bit_in_word(text), second = words[1];
  View view = {{size, __funnelshift_r(words[0], second, shift), window, offset}};
  if (size <= 12) {
    u32 third = words[2], bits = size * 8;
    view.words[1] &= low_bits(bits);
    view.words[2] = __funnelshift_r(second, third, shift) & low_bits(max(bits, 32u) - 32);
    view.words[3] = __funnelshift_r(third, words[3], shift) & low_bits(max(bits, 64u) - 64);
  }
  return view;
}

// Whether a warp finds only ASCII in the 16-byte chunks that hold `size` bytes.
DEVICE bool is_ascii(const u8* text, u32 size) {
  u32 before = reinterpret_cast<u64>(text) % 16, seen = 0;
  const uint4* chunks = reinterpret_cast<const uint4*>(text - before);
#pragma unroll 8
  for (u32 i = lane(); i * 16 < before + size; i += WARP) {
    uint4 chunk = __ldg(chunks + i);
    seen |= chunk.x | chunk.y | chunk.z | chunk.w;
  }
  return !ballot(seen & 0x80808080);
}

// One thread checks one string, 8 bytes at a time. Each mask has the high bit of the bytes it
// names.
DEVICE bool is_utf8(const u8* text, u32 size) {
  constexpr u64 EACH = 0x0101010101010101, HIGH = 0x80 * EACH;
  // Zeros past the end are ASCII, and so cut a character short.
  auto load = [=](u32 at) {
    return at < size ? load_u64(text + at) & ~0ull >> 8 * (8 - min(size - at, 8u)) : 0;
  };
  auto at_least = [](u64 nibbles, u64 least) { return nibbles + (0x80 - least) * EACH; };
  u64 wrong = 0, owed = 0, next = load(0);
#pragma unroll 4
  for (u32 at = 0; at < size; at += 8) {
    u64 word = next;
    next = load(at + 8);
    // The leads of characters of at least so many bytes.
    u64 two = word & word << 1 & HIGH, three = two & word << 2, four = three & word << 3;
    wrong |= (word & HIGH & ~two) ^ (owed | two << 8 | three << 16 | four << 24);
    owed = two >> 56 | three >> 48 | four >> 40;
    wrong |= two & ~three & ~at_least(word & 0x1E * EACH, 1);
    if (!three) continue;
    // The first two bytes tell overlong forms, surrogates and what is past U+10FFFF.
    u64 low = word & 0x0F * EACH, second = word >> 8 | next << 56;
    u64 from_a0 = second << 2, from_90 = from_a0 | second << 3;
    auto is = [=](u64 nibble) { return ~at_least(low ^ nibble * EACH, 1); };
    wrong |= three & ~four & ((is(0) & ~from_a0) | (is(0xD) & from_a0));
    wrong |= four & ((is(0) & ~from_90) | (is(4) & from_90) | at_least(low, 5));
  }
  return !(wrong | owed);
}

// A warp checks one long string, cut between characters into a part for each lane.
DEVICE bool is_long_utf8(const u8* text, u32 size) {
  u32 before = reinterpret_cast<u64>(text) % 16, part = div_ceil(before + size, WARP * 16) * 16;
  u32 end = min((lane() + 1) * part - before, size);
  for (u32 moved = 0; moved < 3 && end < size && (text[end] & 0xC0) == 0x80; moved++) end++;
  u32 start = from_previous_lane(end, 0u);
  return !ballot(!is_utf8(text + start, end - start));
}
