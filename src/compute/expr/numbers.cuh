// Arithmetic, comparison and conversion of numbers, as Arrow's kernels do them.
#pragma once
#include "evaluate_tables.cuh"
#include "floats.cuh"
#include "values.cuh"

template <class T>
DEVICE bool equal(T left, T right) {
  return left == right;
}

template <class T>
DEVICE bool less(T left, T right) {
  return left < right;
}

// Floats compare in total order, but with the two zeros the same.
DEVICE i64 rank(f64 value) { return value == 0 ? 0 : total_order(bit_cast<i64>(value), 8); }
DEVICE i64 rank(f32 value) { return value == 0 ? 0 : total_order(bit_cast<i32>(value), 4); }
DEVICE bool equal(f64 left, f64 right) { return rank(left) == rank(right); }
DEVICE bool equal(f32 left, f32 right) { return rank(left) == rank(right); }
DEVICE bool less(f64 left, f64 right) { return rank(left) < rank(right); }
DEVICE bool less(f32 left, f32 right) { return rank(left) < rank(right); }

// Total order, in which the zeros differ.
template <class T>
DEVICE bool precedes(T left, T right) {
  return less(left, right);
}

DEVICE bool precedes(f64 left, f64 right) {
  return total_order(bit_cast<i64>(left), 8) < total_order(bit_cast<i64>(right), 8);
}

DEVICE bool precedes(f32 left, f32 right) {
  return total_order(bit_cast<i32>(left), 4) < total_order(bit_cast<i32>(right), 4);
}

// A NaN's sign decides where it sorts, and the device's instructions do not keep it.
DEVICE f64 widen(f32 value) {
  u64 bits = bit_cast<u32>(value);
  return value == value ? value
                        : bit_cast<f64>(bits >> 31 << 63 | QUIET_NAN_BITS | bits << 41 >> 12);
}

DEVICE f64 widen(f64 value) { return value; }

DEVICE f32 narrow(f64 value) {
  u64 bits = bit_cast<u64>(value);
  u32 nan = u32(bits >> 63 << 31 | bits << 12 >> 41) | 0x7fc00000u;
  return value == value ? f32(value) : bit_cast<f32>(nan);
}

DEVICE f64 with_host_nan(f64 result, f64 left, f64 right) {
  if (result == result) return result;
  u64 bits = left != left ? bit_cast<u64>(left) : right != right ? bit_cast<u64>(right) : INVALID;
  return bit_cast<f64>(bits | QUIET_NAN_BITS);
}

DEVICE f32 with_host_nan(f32 result, f32 left, f32 right) {
  return result == result ? result : narrow(with_host_nan(f64(result), widen(left), widen(right)));
}

DEVICE f64 negated(f64 value) { return bit_cast<f64>(bit_cast<u64>(value) ^ SIGN_BIT); }
DEVICE f32 negated(f32 value) { return bit_cast<f32>(bit_cast<u32>(value) ^ 1u << 31); }
DEVICE f64 absolute(f64 value) { return bit_cast<f64>(bit_cast<u64>(value) << 1 >> 1); }
DEVICE f32 absolute(f32 value) { return bit_cast<f32>(bit_cast<u32>(value) << 1 >> 1); }

DEVICE f64 signum(f64 value) {
  return value != value ? bit_cast<f64>(QUIET_NAN_BITS) : (value > 0) - (value < 0);
}

DEVICE f32 signum(f32 value) { return narrow(signum(f64(value))); }

template <class T>
DEVICE T negated(T value) {
  return T(-u128(value));
}

template <class T>
DEVICE bool is_least(T value) {
  return value < 0 && negated(value) < 0;
}

template <class T>
DEVICE T absolute(T value) {
  return value < 0 ? negated(value) : value;
}

template <class T>
DEVICE T unless(bool is_fault, T value, bool& fault) {
  fault |= is_fault;
  return value;
}

template <class T>
DEVICE T quotient(T left, T right, bool& fault) {
  bool is_fault = right == 0 || (is_least(left) && right == T(-1));
  return unless(is_fault, is_fault ? T(0) : T(left / right), fault);
}

template <class T>
DEVICE T modulo(T left, T right, bool& fault) {
  return T(u128(left) - u128(quotient(left, right, fault)) * u128(right));
}

// Out of line, since it is long and slow to compile.
inline __device__ __noinline__ i128 wide_quotient(i128 left, i128 right) { return left / right; }

DEVICE i128 quotient(i128 left, i128 right, bool& fault) {
  if (right == 0 || is_least(left)) return unless(true, 0, fault);
  if (magnitude(left) >> 63 || magnitude(right) >> 63) return wide_quotient(left, right);
  return i64(left) / i64(right);
}

DEVICE i128 modulo(i128 left, i128 right, bool& fault) {
  return u128(left) - u128(quotient(left, right, fault)) * u128(right);
}

DEVICE i128 sum(i128 left, i128 right, bool& fault) {
  i128 result = u128(left) + u128(right);
  return unless(((left ^ result) & (right ^ result)) < 0, result, fault);
}

DEVICE i128 difference(i128 left, i128 right, bool& fault) {
  i128 result = u128(left) - u128(right);
  return unless(((left ^ right) & (left ^ result)) < 0, result, fault);
}

DEVICE i128 product(i128 left, i128 right, bool& fault) {
  if (left == i64(left) && right == i64(right)) return i128(i64(left)) * i64(right);
  bool may_overflow = bit_length(magnitude(left)) + bit_length(magnitude(right)) > 127;
  return unless(may_overflow, u128(left) * u128(right), fault);
}

template <u32 exponent>
constexpr i128 TEN_TO = 10 * TEN_TO<exponent - 1>;
template <>
constexpr i128 TEN_TO<0> = 1;

// Halves round away from zero.
DEVICE i128 rounded_quotient(i128 value, i128 divisor, bool& fault) {
  i128 whole = quotient(value, divisor, fault), rest = value - whole * divisor;
  return whole + (magnitude(rest) < u128(divisor / 2) ? 0 : value < 0 ? -1 : 1);
}

// Truncates. What is too large, or NaN, becomes a number that no integer or decimal holds.
DEVICE i128 to_i128(f64 value) {
  if (absolute(value) < power_of_two(63)) return i64(value);
  if (!(absolute(value) < power_of_two(127))) return ~u128(0) >> 1;
  u64 bits = bit_cast<u64>(value);
  i128 size = i128(bits << 12 >> 12 | 1ull << 52) << ((bits >> 52 & 0x7ff) - 1075);
  return value < 0 ? -size : size;
}
