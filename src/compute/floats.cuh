// Floats as bits, and conversions that round as the host's do.
#pragma once
#include "base.cuh"

template <class To, class From>
DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "");
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

constexpr u64 SIGN_BIT = 1ull << 63;
constexpr u64 INFINITE_BITS = 0x7ffull << 52;
constexpr u64 QUIET_NAN_BITS = 0xfffull << 51;

DEVICE u128 magnitude(i128 value) { return value < 0 ? -u128(value) : u128(value); }

DEVICE u32 bit_length(u128 value) {
  u64 high = value >> 64;
  return high ? 128 - __clzll(high) : 64 - __clzll(u64(value));
}

// For exponents of normal numbers.
DEVICE f64 power_of_two(int exponent) { return bit_cast<f64>(u64(exponent + 1023) << 52); }

// The nearest double. Bits that do not fit 64 only matter in whether any is set.
DEVICE f64 to_f64(i128 value) {
  u128 size = magnitude(value);
  u32 dropped = max(bit_length(size), 64u) - 64;
  u64 kept = u64(size >> dropped) | (size >> dropped << dropped != size);
  f64 rounded = f64(kept) * power_of_two(dropped);
  return value < 0 ? -rounded : rounded;
}
