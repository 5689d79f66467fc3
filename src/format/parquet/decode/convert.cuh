// From one stored value to Arrow's.
#pragma once
#include "views.cuh"

template <class T>
DEVICE T from_words(const u32* words) {
  if constexpr (sizeof(T) < 4) {
    return words[0];
  } else {
    T value;
#pragma unroll
    for (u32 i = 0; i < sizeof(T) / 4; i++) value.words[i] = words[i];
    return value;
  }
}

// Cuts the integer of `size` bytes down to T, or extends its sign.
template <class T>
DEVICE T from_little_endian(const u8* bytes, u32 size) {
  u32 words[div_ceil<u32>(sizeof(T), 4)];
  words[0] = load_u32(bytes);
#pragma unroll
  for (u32 i = 1; i < sizeof(words) / 4; i++) {
    words[i] = 4 * i < size ? load_u32(bytes + 4 * i) : i32(words[i - 1]) >> 31;
  }
  return from_words<T>(words);
}

template <class T>
DEVICE T from_big_endian(const u8* bytes, u32 size) {
  u32 words[div_ceil<u32>(sizeof(T), 4)];
  i32 top = size ? swap_bytes(load_u32(bytes)) : 0;
#pragma unroll
  for (u32 i = 0; i < div_ceil<u32>(sizeof(T), 4); i++) {
    i32 from = size - 4 * (i + 1);
    words[i] = from > 0 ? swap_bytes(load_u32(bytes + from)) : top >> min(-8 * from, 31);
  }
  return from_words<T>(words);
}

DEVICE Words<2> from_u64(u64 value) { return {{u32(value), u32(value >> 32)}}; }

// Wraps on overflow, as the host's reader does.
DEVICE u64 from_int96(const u8* bytes, u32 unit_nanos) {
  constexpr i64 JULIAN_EPOCH = 2440588, DAY_NANOS = 86400000000000;
  u64 days = i32(load_u32(bytes + 8)) - JULIAN_EPOCH;
  i64 nanos = load_u64(bytes);
  // Division by a constant is a multiplication.
  auto in = [&](i64 unit) { return days * (DAY_NANOS / unit) + nanos / unit; };
  return unit_nanos == 1000      ? in(1000)
         : unit_nanos == 1       ? in(1)
         : unit_nanos == 1000000 ? in(1000000)
                                 : in(1000000000);
}
