// Functions of one string, which is UTF-8 wherever characters matter.
#pragma once
#include "values.cuh"

DEVICE bool equal(Text left, Text right) { return same_text(left, right); }
DEVICE bool less(Text left, Text right) { return compare_text(left, right) < 0; }

DEVICE u8 byte_at(Text text, u32 at) { return global(text.bytes)[at]; }
DEVICE bool continues_character(u8 byte) { return (byte & 0xc0) == 0x80; }

DEVICE Text between(Text text, u32 start, u32 end) {
  return {text.bytes + start, end - start, text.buffer, text.offset + start};
}

// Where the character `count` further on starts, or the end.
DEVICE u32 skip_characters(Text text, u32 at, i64 count) {
  for (; count > 0 && at < text.size; count--) {
    do at++;
    while (at < text.size && continues_character(byte_at(text, at)));
  }
  return at;
}

// The same for the character `count` before the end, or 0.
DEVICE u32 skip_back(Text text, u64 count) {
  u32 at = text.size;
  for (; count && at; count--) {
    do at--;
    while (at && continues_character(byte_at(text, at)));
  }
  return at;
}

DEVICE u32 count_characters(Text text) {
  u32 count = text.size;
  for (u32 at = 0; at < text.size; at += 8) {
    u64 word = word_at(text, at);
    count -= __popcll(word & ~(word << 1) & 0x8080808080808080);
  }
  return count;
}

// A negative count is of the characters that are left out.
DEVICE Text left_of(Text text, i64 count) {
  return between(text, 0,
                 count < 0 ? skip_back(text, -u64(count)) : skip_characters(text, 0, count));
}

DEVICE Text right_of(Text text, i64 count) {
  u32 start =
      count < 0 ? skip_characters(text, 0, -max(count, -i64(text.size))) : skip_back(text, count);
  return between(text, start, text.size);
}

// Positions count from 1, and may lie outside the string.
DEVICE Text suffix(Text text, i64 position, bool& fault) {
  fault |= u64(position) == 1ull << 63;
  return between(text, skip_characters(text, 0, max(position, i64(1)) - 1), text.size);
}

DEVICE Text substring(Text text, i64 position, i64 count, bool& fault) {
  fault |= count < 0;
  Text rest = suffix(text, position, fault);
  if (fault) return rest;
  return between(rest, 0, skip_characters(rest, 0, position < 1 ? count + (position - 1) : count));
}

DEVICE bool has_at(Text text, u32 at, Text part) {
  return same_text(between(text, at, at + part.size), part);
}

DEVICE bool starts_with(Text text, Text part) {
  return part.size <= text.size && has_at(text, 0, part);
}

DEVICE bool ends_with(Text text, Text part) {
  return part.size <= text.size && has_at(text, text.size - part.size, part);
}

// The byte at which `part` first starts, or -1. Eight places at a time are tried on its first
// bytes.
DEVICE i64 find_text(Text text, Text part) {
  u32 head = word_at(part, 0), mask = low_bits(8 * min(part.size, 4u));
  u64 next = word_at(text, 0);
  for (u32 first = 0; first + part.size <= text.size; first += 8) {
    u64 word = next;
    next = word_at(text, first + 8);
    u32 hits = 0;
#pragma unroll
    for (u32 i = 0; i < 8; i++) hits |= u32((u32(join_words(word, next, i)) & mask) == head) << i;
    for (; hits; hits &= hits - 1) {
      u32 at = first + __ffs(hits) - 1;
      if (at + part.size <= text.size && has_at(text, at, part)) return at;
    }
  }
  return -1;
}

DEVICE i64 find_last(Text text, Text part) {
  i64 at = i64(text.size) - part.size;
  while (at >= 0 && !has_at(text, at, part)) at--;
  return at;
}

DEVICE bool contains(Text text, Text part) { return find_text(text, part) >= 0; }

DEVICE u32 position_of(Text text, Text part) {
  i64 at = find_text(text, part);
  return at < 0 ? 0 : count_characters(between(text, 0, at)) + 1;
}

// Parts count from 1, or from -1 at the end.
DEVICE Text split_part(Text text, Text mark, i64 position, bool& fault) {
  fault |= !position;
  for (i64 step = position < 0 ? -1 : 1; position; position -= step) {
    i64 at = !mark.size ? -1 : step > 0 ? find_text(text, mark) : find_last(text, mark);
    if (at < 0) return position == step ? text : Text{};
    bool is_before = (position == step) == (step > 0);
    text = is_before ? between(text, 0, at) : between(text, at + mark.size, text.size);
  }
  return text;
}

template <bool at_start, bool at_end>
DEVICE Text trimmed(Text text, Text characters) {
  while (at_start && text.size && contains(characters, left_of(text, 1))) text = right_of(text, -1);
  while (at_end && text.size && contains(characters, right_of(text, 1))) text = left_of(text, -1);
  return text;
}

DEVICE bool precedes(Text left, Text right) { return less(left, right); }

// The start of `pattern` that stands for itself.
DEVICE Text plain_start(Text pattern) {
  u32 end = 0;
  for (u8 byte; end < pattern.size; end++) {
    if (byte = byte_at(pattern, end); byte == '%' || byte == '_' || byte == '\\') break;
  }
  return between(pattern, 0, end);
}

// After a mismatch it is enough to let the latest `%` take more characters.
template <bool folds_case>
DEVICE bool matches(Text text, Text pattern) {
  auto fold = [](u8 byte) { return folds_case && u8(byte - 'A') < 26 ? u8(byte | 0x20) : byte; };
  u32 at = 0, next = 0, retry_at = 0, retry_next = 0;
  while (at < text.size) {
    bool is_done = next == pattern.size;
    u8 wanted = is_done ? 0 : byte_at(pattern, next++);
    if (wanted == '_') {
      at = skip_characters(text, at, 1);
      continue;
    }
    if (wanted == '%') {
      if (next == pattern.size) return true;
      retry_at = at, retry_next = next;
    } else {
      if (wanted == '\\' && next < pattern.size) wanted = byte_at(pattern, next++);
      if (!is_done && fold(wanted) == fold(byte_at(text, at++))) continue;
      if (!retry_next) return false;
      retry_at = skip_characters(text, retry_at, 1);
    }
    Text plain = folds_case ? Text{} : plain_start(between(pattern, retry_next, pattern.size));
    i64 skipped = plain.size ? find_text(between(text, retry_at, text.size), plain) : 0;
    if (skipped < 0) return false;
    retry_at += skipped;
    at = retry_at + plain.size, next = retry_next + plain.size;
  }
  while (next < pattern.size && byte_at(pattern, next) == '%') next++;
  return next == pattern.size;
}

// Only ASCII is folded here. Two other characters fold into it: the long s and the Kelvin sign.
DEVICE bool matches_in_any_case(Text text, Text pattern, bool& fault) {
  for (u32 at = 0; at < pattern.size; at++) fault |= byte_at(pattern, at) >= 0x80;
  u32 recent = 0;
  for (u32 at = 0; at < text.size; at++) {
    recent = recent << 8 | byte_at(text, at);
    fault |= (recent & 0xffff) == 0xc5bf || (recent & 0xffffff) == 0xe284aa;
  }
  return matches<true>(text, pattern);
}
