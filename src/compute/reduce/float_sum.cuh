// Sums of doubles that do not depend on the order of their terms.
//
// The range of doubles is cut into fixed bins of 28 bits. A sum keeps an integer total for the
// highest bin that any term reaches and for the three below, and ignores the rest. Integer addition
// is exact, and a bin that a partial sum left out is also left out of the whole, so any order and
// any grouping give the same totals. At least 85 bits below the largest term count, and a total has
// room for 2^35 terms.
#pragma once
#include "floats.cuh"
#include "reduce_tables.cuh"

constexpr u32 BIN_BITS = 28;

enum : u32 { HAS_INFINITY = 1, HAS_NEGATIVE_INFINITY = 2, HAS_NAN = 4, HAS_NEGATIVE_NAN = 8 };

// A double as `mantissa << position`, in units of the least double.
struct Term {
  u64 mantissa;
  u32 position, specials;
  bool is_negative;
};

DEVICE Term term_of(u64 bits) {
  bool is_negative = bits & SIGN_BIT;
  u32 exponent = bits >> 52 & 0x7ff;
  u64 fraction = bits & ((1ull << 52) - 1);
  if (exponent == 0x7ff)
    return {0, 0, u32(fraction ? HAS_NAN : HAS_INFINITY) << is_negative, false};
  if (exponent == 0) return {fraction, 0, 0, is_negative};
  return {fraction | 1ull << 52, exponent - 1, 0, is_negative};
}

// The upper or lower 53 bits of the square of `term`, in units of the least double's square.
DEVICE Term half_of_square(Term term, bool is_high) {
  u128 square = u128(term.mantissa) * term.mantissa;
  if (is_high) return {u64(square >> 53), 2 * term.position + 53, 0, false};
  return {u64(square) << 11 >> 11, 2 * term.position, 0, false};
}

// The lowest bin that a sum with `term` in it keeps.
DEVICE u32 lowest_bin(Term term) {
  return max((term.position + 52) / BIN_BITS, DIGITS - 1) - (DIGITS - 1);
}

DEVICE void add_term(u64 (&digits)[DIGITS], u32 lowest, Term term) {
  int shift = int(term.position) - int(lowest * BIN_BITS);
  u128 aligned = shift >= 0 ? u128(term.mantissa) << shift : term.mantissa >> min(-shift, 63);
#pragma unroll
  for (u32 i = 0; i < DIGITS; i++) {
    u64 digit = u64(aligned >> i * BIN_BITS) & ((1u << BIN_BITS) - 1);
    digits[i] += term.is_negative ? -digit : digit;
  }
}

DEVICE void add_sum(u64 (&digits)[DIGITS], u32 lowest, const FloatSum& sum) {
#pragma unroll
  for (u32 i = 0; i < DIGITS; i++) {
    u32 theirs = i + lowest - sum.window.lowest_bin;
    if (theirs < DIGITS) digits[i] += sum.digits[theirs];
  }
}
