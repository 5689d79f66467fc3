// Reads, compares and hashes what values.rs describes. A column's kind is the same for a whole
// launch, so branching on it costs little.
#pragma once
#include "column.cuh"
#include "values_tables.cuh"
#include "warp.cuh"

DEVICE u32 own_row() { return blockIdx.x * ROW_THREADS + threadIdx.x; }

// Writes a warp's word of a bitmap. All 32 lanes must call it.
DEVICE void store_bit(u32* bitmap, u32 row, u32 rows, bool bit) {
  u32 word = ballot(bit && row < rows);
  if (lane() == 0 && row < rows) global(bitmap)[row / 32] = word;
}

// A string, and where a view would say that it is.
struct Text {
  const u8* bytes;
  u32 size, buffer, offset;
};

DEVICE Text text_within(const u8* bytes, u64 start, u32 size) {
  return {bytes + start, size, u32(start / TEXT_WINDOW), u32(start % TEXT_WINDOW)};
}

DEVICE bool is_text(const Values& values) {
  return values.kind == Kind::Views || values.kind == Kind::Strings;
}

DEVICE Text text_at(const Values& values, u32 row) {
  if (values.codes) row = global(values.codes)[row];
  if (values.kind == Kind::Strings) {
    Range range = range_at(values.offsets, 0, row);
    return text_within(values.bytes, range.start, range.size);
  }
  const uint4* slot = reinterpret_cast<const uint4*>(global(values.slots.bytes)) + row;
  uint4 view = *slot;
  if (view.x <= 12) return {reinterpret_cast<const u8*>(slot) + 4, view.x, 0, 0};
  return {(view.z ? values.buffers[view.z] : values.bytes) + view.w, view.x, view.z, view.w};
}

// The 8 bytes from `at`, with zeros past the end.
DEVICE u64 word_at(Text text, u32 at) {
  if (at >= text.size) return 0;
  u64 word = load_u64(global(text.bytes) + at);
  return text.size - at >= 8 ? word : word & ((1ull << 8 * (text.size - at)) - 1);
}

DEVICE u64 big_endian(u64 word) { return u64(swap_bytes(word)) << 32 | swap_bytes(word >> 32); }

DEVICE uint4 view_of(Text text) {
  u64 head = word_at(text, 0);
  if (text.size > 12) return {text.size, u32(head), text.buffer, text.offset};
  return {text.size, u32(head), u32(head >> 32), u32(word_at(text, 8))};
}

// Negative, zero or positive, as `left` is before, the same as or after `right`.
DEVICE int compare_text(Text left, Text right) {
  for (u32 at = 0; at < min(left.size, right.size); at += 8) {
    u64 ours = word_at(left, at), theirs = word_at(right, at);
    if (ours != theirs) return big_endian(ours) < big_endian(theirs) ? -1 : 1;
  }
  return left.size < right.size ? -1 : left.size > right.size;
}

DEVICE bool same_text(Text left, Text right) {
  return left.size == right.size && compare_text(left, right) == 0;
}

// A float's sign-extended bits, as an integer that ascends in IEEE 754's total order.
DEVICE i64 total_order(i64 bits, u32 width) {
  return bits < 0 ? bits ^ i64(~0ull >> (65 - 8 * width)) : bits;
}

// A slot, sign-extended or cut to 64 bits. It takes no branch, so that several loads go out
// together.
DEVICE i64 signed_at(const Values& values, u32 row) {
  const u8* slot = global(values.slots.bytes) + u64(row) * values.width;
  u32 skew = u32(reinterpret_cast<u64>(slot)) & 7, spare = 64 - 8 * min(values.width, 8u);
  return i64(*reinterpret_cast<const u64*>(slot - skew) << (spare - 8 * skew)) >> spare;
}

// Any value but a string, as an integer in the same order.
DEVICE i128 number_at(const Values& values, u32 row) {
  if (values.kind == Kind::Bit) return is_set(values.slots, row);
  if (values.width == 16) return reinterpret_cast<const i128*>(global(values.slots.bytes))[row];
  i64 extended = signed_at(values, row);
  if (values.kind == Kind::Unsigned) return extended & ~0ull >> (64 - 8 * values.width);
  return values.kind == Kind::Float ? total_order(extended, values.width) : extended;
}

// The nearest number that 64 signed bits hold.
DEVICE i64 clamped(i128 number) {
  return number == i64(number) ? i64(number) : i64(number >> 127) ^ i64(~0ull >> 1);
}

DEVICE void store_integer(u8* slots, u32 width, u32 row, i128 value) {
  if (width == 16) reinterpret_cast<i128*>(global(slots))[row] = value;
  if (width < 16) as_integers(slots, width, [&](auto* all) { all[row] = value; });
}

// Compares two values of one type, neither of them null.
DEVICE int compare_values(const Values& left, u32 left_row, const Values& right, u32 right_row) {
  if (is_text(left)) return compare_text(text_at(left, left_row), text_at(right, right_row));
  i128 ours = number_at(left, left_row), theirs = number_at(right, right_row);
  return ours < theirs ? -1 : ours > theirs;
}
