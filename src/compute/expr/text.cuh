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

DEVICE u32 count_characters(Text text) {
  u32 count = 0;
  for (u32 at = 0; at < text.size; at++) count += !continues_character(byte_at(text, at));
  return count;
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

// The byte at which `part` first starts, or -1.
DEVICE i64 find_text(Text text, Text part) {
  for (u32 at = 0; at + part.size <= text.size; at++) {
    if (has_at(text, at, part)) return at;
  }
  return -1;
}

DEVICE bool contains(Text text, Text part) { return find_text(text, part) >= 0; }

DEVICE u32 position_of(Text text, Text part) {
  i64 at = find_text(text, part);
  return at < 0 ? 0 : count_characters(between(text, 0, at)) + 1;
}

DEVICE bool precedes(Text left, Text right) { return less(left, right); }

// After a mismatch it is enough to let the latest `%` take one more character.
template <bool folds_case>
DEVICE bool matches(Text text, Text pattern) {
  auto fold = [](u8 byte) { return folds_case && u8(byte - 'A') < 26 ? u8(byte | 0x20) : byte; };
  u32 at = 0, next = 0, retry_at = 0, retry_next = 0;
  while (at < text.size) {
    if (next < pattern.size) {
      u8 wanted = byte_at(pattern, next++);
      if (wanted == '%') {
        if (next == pattern.size) return true;
        retry_at = at, retry_next = next;
        continue;
      }
      if (wanted == '_') {
        at = skip_characters(text, at, 1);
        continue;
      }
      if (wanted == '\\' && next < pattern.size) wanted = byte_at(pattern, next++);
      if (fold(wanted) == fold(byte_at(text, at++))) continue;
    }
    if (!retry_next) return false;
    at = retry_at = skip_characters(text, retry_at, 1), next = retry_next;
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
