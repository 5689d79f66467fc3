// Reads the headers of a page's frames, blocks and sections, in one thread. It notes which block
// describes each table, so that blocks which reuse one can be decoded on their own.
#pragma once
#include "tiles.cuh"
#include "zstd_tables.cuh"

constexpr u32 LARGEST_BLOCK = 128 << 10;
constexpr u32 SHORTEST_MATCH = 3;

// A sequence's three codes, in the order of their tables.
enum Code { LiteralLength, Offset, MatchLength, CODES };
enum class TableMode { Predefined, Single, Described, Reused };

DEVICE TableMode table_mode(u32 modes, u32 code) { return TableMode(modes >> (6 - 2 * code) & 3); }

class BlockWalk {
 public:
  Fault fault = Fault::BadHeader;

  DEVICE BlockWalk(const Batch& batch, u32 page)
      : input(global(batch.pages[page].input)),
        input_len(batch.pages[page].input_len),
        output_left(batch.pages[page].output_len) {
    block.page = page;
  }

  // Calls `visit(block)` for each block that writes something, or returns false and sets `fault`.
  // The blocks' literals and sequences would fit the page's output.
  template <class Visit>
  DEVICE bool run(Visit visit) {
    constexpr u32 MAGIC = 0xFD2FB528, SKIPPABLE = 0x184D2A50;
    while (at < input_len) {
      u32 magic = load_u32(input + at), next = load_u32(input + at + 4);
      if ((magic & ~15u) == SKIPPABLE) {
        if (!skip(8ull + next)) return false;
      } else if (magic != MAGIC || !frame(next & 255, visit)) {
        return false;
      }
    }
    return true;
  }

 private:
  enum BlockType { RawBlock, RepeatedBlock, CompressedBlock };
  enum LiteralType { RawLiterals, RepeatedLiterals, WithTree, Treeless };

  u8* input;
  u32 input_len, output_left, at = 0;
  Block block = {};

  DEVICE bool refuse(Fault why) { return fault = why, false; }

  DEVICE bool skip(u64 bytes) {
    if (bytes > input_len - at) return refuse(Fault::CutOff);
    return at += bytes, true;
  }

  template <class Visit>
  DEVICE bool frame(u32 descriptor, Visit visit) {
    bool is_one_segment = descriptor & 32, is_reserved = descriptor & 8;
    u32 id_bytes = 1 << descriptor % 4 >> 1, checksum_bytes = descriptor & 4;
    u32 size_bytes = descriptor >> 6 ? 1 << (descriptor >> 6) : is_one_segment;
    if (is_reserved || !skip(5 + !is_one_segment)) return false;
    if (load_u32(input + at) & low_bits(8 * id_bytes)) return refuse(Fault::NeedsDictionary);
    if (!skip(id_bytes + size_bytes)) return false;
    block.starts_frame = true;
    block.tree_at = block.tables_at[0] = block.tables_at[1] = block.tables_at[2] = 0;
    for (bool is_last = false; !is_last;) {
      u32 header = load_u32(input + at) & 0xffffff;
      is_last = header & 1;
      if (!skip(3) || !read_block(header >> 1 & 3, header >> 3)) return false;
      u32 least = block.literal_count + SHORTEST_MATCH * block.sequence_count;
      if (least > LARGEST_BLOCK) return false;
      if (least > output_left) return refuse(Fault::WrongSize);
      if (least == 0) continue;
      output_left -= least;
      visit(block);
      block.starts_frame = false;
    }
    return skip(checksum_bytes);
  }

  DEVICE bool read_block(u32 type, u32 size) {
    u32 start = at;
    if (type > CompressedBlock || size > LARGEST_BLOCK) return false;
    if (!skip(type == RepeatedBlock ? 1 : size)) return false;
    block.end = at;
    block.literals_at = start;
    block.literal_count = size;
    block.sequence_count = 0;
    block.coding = type == RawBlock ? LiteralCoding::Raw : LiteralCoding::Repeated;
    if (type == CompressedBlock && !(literals_header(start) && sequences_header())) return false;
    block.literals = input + block.literals_at;
    block.output_len = block.literal_count;
    return true;
  }

  DEVICE bool literals_header(u32 start) {
    u64 header = load_u64(input + start);
    u32 type = header & 3, format = header >> 2 & 3, header_bytes, stored;
    if (type < WithTree) {
      header_bytes = format % 2 ? 2 + format / 2 : 1;
      block.literal_count = (header & low_bits(8 * header_bytes)) >> (3 + format % 2);
      block.coding = type == RawLiterals ? LiteralCoding::Raw : LiteralCoding::Repeated;
      stored = type == RawLiterals ? block.literal_count : 1;
    } else {
      header_bytes = 2 + max(format, 1u);
      u32 size_bits = 4 * header_bytes - 2;
      block.literal_count = header >> 4 & low_bits(size_bits);
      block.coding = format ? LiteralCoding::FourStreams : LiteralCoding::OneStream;
      stored = header >> (4 + size_bits) & low_bits(size_bits);
      if (type == WithTree) block.tree_at = start + header_bytes;
      if (!block.tree_at) return false;
    }
    block.literals_at = start + header_bytes;
    block.literals_end = block.literals_at + stored;
    return block.literals_end < block.end;
  }

  DEVICE bool sequences_header() {
    u32 header = load_u32(input + block.literals_end), first = header & 255;
    u32 count_bytes = first < 128 ? 1 : first < 255 ? 2 : 3;
    block.sequence_count = first < 128   ? first
                           : first < 255 ? (first - 128) * 256 + (header >> 8 & 255)
                                         : 0x7F00 + (header >> 8 & 0xffff);
    block.modes_at = block.literals_end + count_bytes;
    if (block.sequence_count == 0) return block.modes_at == block.end;
    u32 modes = header >> 8 * count_bytes;
#pragma unroll
    for (u32 code = 0; code < CODES; code++) {
      if (table_mode(modes, code) != TableMode::Reused) block.tables_at[code] = block.modes_at;
      if (!block.tables_at[code]) return false;
    }
    return block.modes_at < block.end && modes % 4 == 0;
  }
};
