// Decodes the literals of Zstandard blocks into scratch. Four lanes take a block, one for each of
// its Huffman streams. Bound by the latency of a table lookup in shared memory, one for each byte.
#pragma once
#include "zstd_frames.cuh"
#include "zstd_fse.cuh"

constexpr u32 LONGEST_CODE = 11;
constexpr u32 STREAMS = WARP / LITERAL_BLOCKS;

using LiteralBits = BackwardBits<WARP>;

struct LiteralMemory {
  // For each value of the next bits: the byte, above the length of its code.
  u16 tables[LITERAL_BLOCKS][1 << LONGEST_CODE];
  LiteralBits::Rings rings;
};

// A Huffman tree as a weight for each byte, whose code takes 2^(weight - 1) entries of the table.
struct Tree {
  u8 weights[256];
  u32 count;

  // Reads a description from `at`, and moves past it. It must end by `end`.
  DEVICE bool read(const u8* input, u32& at, u32 end, LiteralBits& bits) {
    u32 header = input[at], start = at + 1;
    bool is_plain = header >= 128;
    count = is_plain ? header - 127 : 0;
    at = start + (is_plain ? div_ceil(count, 2u) : header);
    if (at > end) return false;
    for (u32 i = 0; i < count; i++) weights[i] = input[start + i / 2] >> (i % 2 ? 0 : 4) & 15;
    return is_plain || decode_weights(input, start, at, bits);
  }

  // Two states take turns, until one needs more bits than there are.
  DEVICE bool decode_weights(const u8* input, u32 at, u32 end, LiteralBits& bits) {
    constexpr u32 MOST_LOG = 6;
    Distribution distribution;
    if (!distribution.read(input, at, end, MOST_LOG, LONGEST_CODE + 1)) return false;
    if (!bits.open(input + at, end - at)) return false;
    u16 entries[1 << MOST_LOG];
    FseTable<1>::build(entries, distribution);
    FseTable<1> table(entries, distribution.log);
    bits.refill(2 * MOST_LOG);
    u32 state = bits.read(1, table.log), other = bits.read(1, table.log);
    do {
      if (count + 2 >= sizeof weights) return false;
      bits.refill(MOST_LOG);
      auto entry = table[state];
      weights[count++] = entry.symbol;
      state = other;
      other = bits.read(entry.leading, entry.missing_bits);
    } while (bits.left() >= 0);
    weights[count++] = table[state].symbol;
    return true;
  }

  // Fills one of the STREAMS shares of a table. Returns the bits that index it, or 0 if invalid.
  DEVICE u32 fill(u16* table, u32 share) {
    u32 starts[16] = {}, total = 0;
    for (u32 byte = 0; byte < count; byte++) {
      u32 entries = 1 << weights[byte] >> 1;
      starts[weights[byte]] += entries;
      total += entries;
    }
    // The last weight is left out: it is the one that completes a power of two.
    u32 log = highest_bit(total) + 1, rest = (1 << log) - total;
    if (total == 0 || log > LONGEST_CODE || __popc(rest) != 1) return 0;
    weights[count] = __ffs(rest);
    starts[__ffs(rest)] += rest;
    for (u32 weight = log, end = 1 << log; weight; weight--) starts[weight] = end -= starts[weight];
    for (u32 byte = 0; byte <= count; byte++) {
      u32 weight = weights[byte], entries = 1 << weight >> 1, start = starts[weight];
      starts[weight] += entries;
      for (u32 i = share; i < entries; i += STREAMS)
        table[start + i] = byte << 8 | log + 1 - weight;
    }
    return log;
  }
};

DEVICE bool decode_stream(LiteralBits& bits, const u16* table, u32 log, u8* out, u32 count) {
  auto four_bytes = [&] {
    auto window = bits.window();
    u32 high = window.first, low = window.second, bytes = 0, lengths = 0;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      u32 entry = table[high >> (32 - log)];
      high = shift_in(high, low, entry);
      lengths += entry;
      bytes = __byte_perm(bytes, entry, 0x5321);
    }
    bits.skip(lengths & 255);
    return bytes;
  };
  auto singly = [&](u32 bytes) {
    bits.refill(16 * LONGEST_CODE);
    for (; bytes; bytes--, count--) {
      u32 entry = table[bits.window().first >> (32 - log)];
      bits.skip(entry & 255);
      *out++ = entry >> 8;
    }
  };
  singly(min(count, u32(-reinterpret_cast<u64>(out) % 16)));
  for (; count >= 16; count -= 16, out += 16) {
    bits.refill(16 * LONGEST_CODE);
    *reinterpret_cast<uint4*>(out) = {four_bytes(), four_bytes(), four_bytes(), four_bytes()};
  }
  singly(count);
  return bits.left() == 0;
}

// Decodes one of the streams that start at `at`.
DEVICE bool decode_share(const Block& block, const u8* input, u32 at, u32 share, LiteralBits& bits,
                         const u16* table, u32 log) {
  u32 end = block.literals_end, first = 0, count = block.literal_count;
  if (block.coding == LiteralCoding::FourStreams) {
    // The sizes of the first three come first.
    u64 sizes = load_u64(input + at);
    at += 6;
    for (u32 earlier = 0; earlier < share; earlier++, sizes >>= 16) at += u16(sizes);
    u32 each = div_ceil(count, STREAMS);
    first = share * each;
    if (share < STREAMS - 1) end = at + u16(sizes);
    if (end > block.literals_end || (STREAMS - 1) * each > count) return false;
    count = min(each, count - first);
  } else if (share) {
    return true;
  }
  return bits.open(input + at, end - at) &&
         decode_stream(bits, table, log, global(block.literals) + first, count);
}

// The whole warp calls this, with null for the lanes that have no block.
DEVICE void decode_literals(const Batch& batch, const Block* block, LiteralMemory& memory) {
  u32 share = lane() % STREAMS, log = 0, at = 0;
  u16* table = memory.tables[lane() / STREAMS];
  LiteralBits bits(memory.rings);
  const u8* input = block ? global(batch.pages[block->page].input) : nullptr;
  bool is_repeated = block && block->coding == LiteralCoding::Repeated;
  if (is_repeated) {
    u32 word = input[block->literals_at] * 0x01010101u;
    for (u32 piece = share; piece * 16 < block->literal_count; piece += STREAMS) {
      reinterpret_cast<uint4*>(block->literals)[piece] = {word, word, word, word};
    }
  } else if (block) {
    Tree tree;
    at = block->tree_at;
    if (tree.read(input, at, block->literals_end, bits)) log = tree.fill(table, share);
    if (block->tree_at != block->literals_at) at = block->literals_at;
  }
  __syncwarp();
  if (!block || is_repeated) return;
  if (!log || !decode_share(*block, input, at, share, bits, table, log)) {
    fail(batch, block->page, Fault::BadLiterals);
  }
}
