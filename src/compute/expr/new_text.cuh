// Functions that make strings, in the room that room.rs has set aside for each block. Bound by
// writing them a byte at a time.
#pragma once
#include "evaluate_tables.cuh"
#include "text.cuh"

// Measures a string or, given where to, writes it.
struct Pieces {
  u8* to;
  u64 size;
  Text first;

  DEVICE void add_byte(u8 byte) {
    if (to) to[size] = byte;
    size++;
  }

  DEVICE void add(Text text) {
    if (!size) first = text;
    for (u32 at = 0; to && at < text.size; at++) to[size + at] = byte_at(text, at);
    size += text.size;
  }
};

// The pieces that `write` adds. A single one stays where it is. Without room the result is empty,
// and the launch is void.
template <class Write>
DEVICE Text new_text(const Evaluate& job, bool& fault, Write write) {
  const Room& room = job.room;
  Pieces out{};
  Text made{};
#pragma unroll 1
  for (;;) {
    write(out);
    if (out.to) return made;
    if (out.size == out.first.size) return out.first;
    if (out.size > TEXT_WINDOW) return fault = true, made;
    u64 start = atomicAdd(room.needs + blockIdx.x, out.size), end = 0;
    if (room.starts) {
      start += room.starts[blockIdx.x] * room.times;
      end = room.starts[blockIdx.x + 1] * room.times;
    }
    if (start + out.size > end) return *room.is_short = 1, made;
    made = text_within(room.bytes, start, out.size);
    made.buffer += room.first_buffer;
    out = {room.bytes + start};
  }
}

template <class... Texts>
DEVICE Text concatenated(const Evaluate& job, bool& fault, Texts... parts) {
  return new_text(job, fault, [&](Pieces& out) { (out.add(parts), ...); });
}

DEVICE Text replaced(const Evaluate& job, bool& fault, Text text, Text old, Text with) {
  return new_text(job, fault, [&](Pieces& out) {
    Text rest = text;
    for (i64 at; old.size && (at = find_text(rest, old)) >= 0;) {
      out.add(between(rest, 0, at));
      out.add(with);
      rest = between(rest, at + old.size, rest.size);
    }
    out.add(rest);
  });
}

// The 26 letters from `first_letter` change their case. `table` has a count, and then for each
// other character that changes, in ascending order, its bytes and two words of new ones, or of none
// if they depend on its neighbours.
DEVICE Text in_case(const Evaluate& job, bool& fault, Text text, u8 first_letter,
                    const u32* table) {
  return new_text(job, fault, [&](Pieces& out) {
    u32 kept = 0;
    for (u32 at = 0, end; at < text.size; at = end) {
      u32 old = byte_at(text, at);
      u64 bytes = old ^ 0x20;
      end = at + 1;
      if (old < 0x80 && old - first_letter >= 26) continue;
      if (old >= 0x80) {
        end = skip_characters(text, at, 1);
        old = word_at(between(text, at, end), 0);
        auto entry = [&](u32 i) { return table + 1 + 3 * i; };
        const u32* found = entry(last_at_most(table[0], old, [&](u32 i) { return *entry(i); }));
        if (found[0] != old) continue;
        bytes = found[1] | u64(found[2]) << 32;
        fault |= !bytes;
      }
      out.add(between(text, kept, at));
      for (kept = end; bytes; bytes >>= 8) out.add_byte(bytes);
    }
    out.add(between(text, kept, text.size));
  });
}
