// A thread finishes one group. All is done in integers, and rounded only at the end. Bound by
// reading the states.
#include "finish_tables.cuh"
#include "float_sum.cuh"
#include "values.cuh"

template <class T>
DEVICE const T& operand(const Finish& job, u32 index) {
  return reinterpret_cast<const T*>(global(job.operands.columns[index].slots.bytes))[own_row()];
}

DEVICE bool has_result(const Finish& job) {
  return own_row() < job.count && is_set(job.operands.columns[0].validity, own_row());
}

template <class T>
DEVICE T& result(const Finish& job) {
  return reinterpret_cast<T*>(global(job.results))[own_row()];
}

DEVICE f64 rounded(const FloatSum& sum, u64 invalid) {
  u32 specials = sum.window.specials;
  if (specials & HAS_NAN) return bit_cast<f64>(QUIET_NAN_BITS);
  if (specials & HAS_NEGATIVE_NAN) return bit_cast<f64>(QUIET_NAN_BITS | SIGN_BIT);
  if (specials == HAS_INFINITY) return bit_cast<f64>(INFINITE_BITS);
  if (specials == HAS_NEGATIVE_INFINITY) return bit_cast<f64>(INFINITE_BITS | SIGN_BIT);
  if (specials) return bit_cast<f64>(invalid);

  constexpr i128 BIN = i128(1) << BIN_BITS, PAIR = BIN * BIN;
  i128 low = i64(sum.digits[0]) + i64(sum.digits[1]) * BIN;
  i128 high = i64(sum.digits[2]) + i64(sum.digits[3]) * BIN + (low >> 2 * BIN_BITS);
  low &= PAIR - 1;
  bool fits = bit_length(magnitude(high)) < 127 - 2 * BIN_BITS;
  f64 total = to_f64(fits ? high * PAIR + low : high | (low != 0));
  int exponent = int((sum.window.lowest_bin + (fits ? 0 : 2)) * BIN_BITS) - 1074;
  return total * power_of_two(exponent / 2) * power_of_two(exponent - exponent / 2);
}

KERNEL(ROW_THREADS) round_sums(Finish job) {
  if (has_result(job)) result<f64>(job) = rounded(operand<FloatSum>(job, 0), job.invalid);
}

// From the count times the sum of squares, less the squared sum. These cancel only if the terms are
// close to one another, and then the sums have dropped no bit of them.
DEVICE f64 variance(const Finish& job) {
  const FloatSum& sum = operand<FloatSum>(job, 0);
  if (sum.window.specials) {
    f64 special = rounded(sum, job.invalid);
    return special != special ? special : bit_cast<f64>(job.invalid);
  }
  u64 count = operand<u64>(job, 1);
  u32 lowest = 2 * sum.window.lowest_bin;
  i128 digits[2 * DIGITS] = {};
  for (u32 i = 0; i < DIGITS; i++) {
    for (u32 j = 0; j < DIGITS; j++) digits[i + j] -= i128(i64(sum.digits[i])) * i64(sum.digits[j]);
    for (u32 half = 0; half < 2; half++) {
      const FloatSum& squares = operand<FloatSum>(job, 2 + half);
      digits[squares.window.lowest_bin - lowest + i] += i128(squares.digits[i]) * count;
    }
  }
  u32 place = 2 * DIGITS - 1;
  for (u32 i = 0; i < place; i++) digits[i + 1] += digits[i] >> BIN_BITS;
  i128 leading = digits[place];
  while (place > 0 && bit_length(leading) < 127 - BIN_BITS) {
    leading = leading << BIN_BITS | (digits[--place] & ((1 << BIN_BITS) - 1));
  }
  f64 scaled = to_f64(leading) / (f64(count) * f64(count - job.correction));
  return scalbn(scaled, int((lowest + place) * BIN_BITS) - 2 * 1074);
}

KERNEL(ROW_THREADS) find_variances(Finish job) {
  if (has_result(job)) result<f64>(job) = variance(job);
}

DEVICE u128 ten_to(u32 exponent) {
  u128 power = 1;
  while (exponent--) power *= 10;
  return power;
}

// Truncates. The whole sum is `high << 64 | low`.
KERNEL(ROW_THREADS) average_decimals(Finish job) {
  if (!has_result(job)) return;
  i128 sum = operand<i128>(job, 0), high = sum >> 64;
  u64 count = operand<u64>(job, 1), low = sum;
  if (job.operands.count == 3) {
    i128 highs = operand<i128>(job, 2);
    high = highs + u64(u128(high) - u128(highs));
  }
  bool is_negative = high < 0;
  if (is_negative) high = -high - (low != 0), low = -low;
  u128 factor = ten_to(job.more_places), lower = low * factor,
       upper = high * factor + (lower >> 64);
  u128 whole = upper / count;
  u128 size = whole << 64 | ((upper - whole * count) << 64 | u64(lower)) / count;
  if (job.overflow && (whole >> 64 || size >= ten_to(job.precision))) report(job.overflow, 0, 0);
  result<u128>(job) = is_negative ? -size : size;
}
