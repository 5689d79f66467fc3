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

// One thread checks one string.
DEVICE bool is_utf8(const u8* text, u32 size) {
  for (u32 at = 0; at < size;) {
    if (reinterpret_cast<u64>(text + at) % 16 == 0) {
      for (; at + 16 <= size; at += 16) {
        uint4 chunk = *reinterpret_cast<const uint4*>(text + at);
        if ((chunk.x | chunk.y | chunk.z | chunk.w) & 0x80808080) break;
      }
    }
    // Zeros past the end are ASCII, and so cut a character short.
    u32 four = load_u32(text + at) & low_bits(min(size - at, 4u) * 8);
    if (!(four & 0x80)) {
      u32 ascii = four & 0x80808080 ? (__ffs(four & 0x80808080) - 1) / 8 : 4;
      at += min(ascii, 4 - bit_in_word(text + at) / 8);
      continue;
    }
    u32 length = __clz(~four << 24);
    if (length < 2 || length > 4) return false;
    u32 tails = low_bits(length * 8) & 0xC0C0C000;
    if ((four & tails) != (tails & 0x80808080)) return false;
    // The first two bytes tell overlong forms, surrogates and what is past U+10FFFF.
    u32 lead = (four & 0xFF) << 8 | (four >> 8 & 0xFF);
    if (lead < 0xC280 || (lead >= 0xE080 && lead < 0xE0A0) || (lead >= 0xEDA0 && lead < 0xEDC0) ||
        (lead >= 0xF080 && lead < 0xF090) || lead >= 0xF490) {
      return false;
    }
    at += length;
  }
  return true;
}

// A warp checks one long string, cut between characters into a part for each lane.
DEVICE bool is_long_utf8(const u8* text, u32 size) {
  u32 before = reinterpret_cast<u64>(text) % 16, part = div_ceil(before + size, WARP * 16) * 16;
  u32 end = min((lane() + 1) * part - before, size);
  for (u32 moved = 0; moved < 3 && end < size && (text[end] & 0xC0) == 0x80; moved++) end++;
  u32 start = from_previous_lane(end, 0u);
  return !ballot(!is_utf8(text + start, end - start));
}
