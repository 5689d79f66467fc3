// What a generated kernel is made of. A thread evaluates all the expressions for one row, and a
// warp writes one word of each bitmap. Bound by reading the columns.
//
// Nothing here knows DataFusion's errors. Where the answer is an error, or is not certain, a
// function sets `fault`, and the host has the last word.
#pragma once
#include "dates.cuh"
#include "evaluate_tables.cuh"
#include "numbers.cuh"
#include "regex.cuh"

template <class T>
DEVICE T input(const Evaluate& job, u32 index, u32 row) {
  const Values& values = global(job.inputs)[index].values;
  constexpr bool IS_FLOAT = T(0.5) != 0;
  if (!IS_FLOAT && (sizeof(T) < 16 || values.width < 16)) return T(signed_at(values, row));
  return reinterpret_cast<const T*>(global(values.slots.bytes))[row];
}

template <>
DEVICE bool input(const Evaluate& job, u32 index, u32 row) {
  return is_set(global(job.inputs)[index].values.slots, row);
}

template <>
DEVICE Text input(const Evaluate& job, u32 index, u32 row) {
  const Input& column = global(job.inputs)[index];
  Text text = text_at(column.values, row);
  text.buffer += column.first_buffer;
  return text;
}

DEVICE bool has_input(const Evaluate& job, u32 index, u32 row) {
  return is_set(global(job.inputs)[index].values.validity, row);
}

// A constant string's bytes, or a set's constants.
struct Span {
  u32 start, size;
};

template <class T>
DEVICE T constant(const Evaluate& job, u32 index) {
  return *reinterpret_cast<const T*>(global(job.constants) + 16 * index);
}

template <>
DEVICE Text constant(const Evaluate& job, u32 index) {
  Span span = constant<Span>(job, index);
  return {job.constants + span.start, span.size, 0, span.start};
}

DEVICE const u32* table_at(const Evaluate& job, u32 index) {
  return reinterpret_cast<const u32*>(global(job.constants) + constant<Span>(job, index).start);
}

// Where a list's items are among all those of input `index`.
DEVICE Range items_of(const Evaluate& job, u32 index, u32 row) {
  return range_at(global(job.inputs)[index].values.offsets, 0, row);
}

template <class T>
DEVICE bool has_item(const Evaluate& job, u32 index, Range items, T wanted) {
  for (u32 at = items.start; at < items.start + items.size; at++) {
    if (has_input(job, index, at) && equal(input<T>(job, index, at), wanted)) return true;
  }
  return false;
}

// Positions count from 1, or from -1 at the end. Gives -1 for an item that is missing or null.
DEVICE i64 item_at(const Evaluate& job, u32 index, Range items, i64 position, bool& fault) {
  fault |= position != i32(position);
  u64 at = position < 0 ? items.size + position : position - 1;
  return at < items.size && has_input(job, index, items.start + at) ? items.start + at : -1;
}

// What constant `answers` has for the row's word: 1 for null, 2 for false, 3 for true, or 0 for
// nothing.
DEVICE u32 answer_for(const Evaluate& job, u32 index, u32 answers, u32 row) {
  Span span = constant<Span>(job, answers);
  if (!span.size || !has_input(job, index, row)) return 0;
  return global(job.constants)[span.start + global(global(job.inputs)[index].values.codes)[row]];
}

// Whether `value` is among the ascending constants that constant `index` spans.
template <class T>
DEVICE bool is_in(const Evaluate& job, u32 index, T value) {
  Span set = constant<Span>(job, index);
  u32 low = set.start;
  for (u32 count = set.size; count > 1; count -= count / 2) {
    if (!less(value, constant<T>(job, low + count / 2))) low += count / 2;
  }
  return set.size && equal(value, constant<T>(job, low));
}

template <class T>
DEVICE void store_value(u8* slots, u32 row, u32 rows, T value) {
  if (row < rows) reinterpret_cast<T*>(global(slots))[row] = value;
}

DEVICE void store_value(u8* slots, u32 row, u32 rows, bool value) {
  store_bit(reinterpret_cast<u32*>(slots), row, rows, value);
}

DEVICE void store_value(u8* slots, u32 row, u32 rows, Text value) {
  store_value(slots, row, rows, view_of(value));
}

// All 32 lanes must call it.
template <class T>
DEVICE void output(const Evaluate& job, u32 index, u32 row, T value, bool is_valid) {
  Output to = global(job.outputs)[index];
  store_value(to.slots, row, job.rows, is_valid ? value : T{});
  if (to.validity) store_bit(to.validity, row, job.rows, is_valid);
}
