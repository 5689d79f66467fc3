// Decodes the sequences of Zstandard blocks into scratch, a lane for each block. Bound by the
// latency of one step, which has no branch; the tables' shared memory limits how many run at once.
#pragma once
#include "zstd_frames.cuh"
#include "zstd_fse.cuh"

// A literal and then a match, by where each ends: among the block's literals, and in its output.
struct Sequence {
  u32 literal_end, output_end, offset;

  DEVICE u64 pack() const {
    return u64(offset << 2 | literal_end >> 15) << 32 | (literal_end << 17) + output_end - 1;
  }
  DEVICE static Sequence unpack(u64 packed) {
    return {u32(packed >> 17) % LARGEST_BLOCK, u32(packed) % LARGEST_BLOCK + 1, u32(packed >> 34)};
  }
};

// Sequences are stored this many at a time, which fills a sector.
constexpr u32 SEQUENCE_GROUP = 4;

// A block starts with three recent offsets that are not known until those before it are decoded. So
// it uses stand-ins, which survive the decrements that a block can make.
constexpr u32 INHERITED = 1 << 29;

DEVICE u32 inherited(u32 which) { return INHERITED | which << 16 | 0xffff; }

DEVICE u32 actual_offset(u32 offset, const u32 (&before)[3]) {
  if (offset < INHERITED) return offset;
  u32 which = offset >> 16 & 3;
  return (which == 0 ? before[0] : which == 1 ? before[1] : before[2]) - (~offset & 0xffff);
}

struct CodeFormat {
  u32 most_log, symbols, predefined_log;
  i8 predefined[Distribution::MOST_SYMBOLS];
};

__constant__ const CodeFormat CODE_FORMATS[CODES] = {
    {9, 36, 6, {4, 3, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 1,  1,  2,  2,
                2, 2, 2, 2, 2, 2, 2, 3, 2, 1, 1, 1, 1, 1, -1, -1, -1, -1}},
    {8, 29, 5, {1, 1, 1, 1, 1, 1, 2, 2, 2, 1,  1,  1,  1,  1, 1,
                1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1}},
    {9, 53, 6, {1, 4, 3, 2, 2, 2, 2, 2, 2, 1, 1,  1,  1,  1,  1,  1,  1, 1,
                1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,  1,  1,  1,  1,  1,  1, 1,
                1, 1, 1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1}},
};

// The extra bits of each length code. A code's lengths start where those of the one before end.
__constant__ const u8 EXTRA_BITS[2][Distribution::MOST_SYMBOLS] = {
    {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,  0,  0,  0,  0,  1,  1,
     1, 1, 2, 2, 3, 3, 4, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16},
    {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,  0,  0,  0,  0,  0,  0, 0,
     0, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16},
};

using SequenceBits = BackwardBits<SEQUENCE_BLOCKS>;
using SequenceTable = FseTable<SEQUENCE_BLOCKS>;

struct alignas(8) LengthCode {
  u32 shortest, extra_bits;
};

struct SequenceMemory {
  u16 literal_lengths[512][SEQUENCE_BLOCKS], offsets[256][SEQUENCE_BLOCKS],
      match_lengths[512][SEQUENCE_BLOCKS];
  // For literals, and for matches.
  LengthCode lengths[2][Distribution::MOST_SYMBOLS];
  SequenceBits::Rings rings;
};

// Reads the distributions of the block whose modes are at `modes_at`, up to that of `last`, which
// is left in `distribution`. Returns where they end, or 0 if they are invalid.
__device__ __noinline__ u32 read_distributions(const u8* input, u32 modes_at, u32 end, u32 last,
                                               Distribution& distribution) {
  u32 at = modes_at + 1;
  for (u32 code = 0; code <= last; code++) {
    const CodeFormat& format = CODE_FORMATS[code];
    TableMode mode = table_mode(input[modes_at], code);
    if (mode == TableMode::Described) {
      if (!distribution.read(input, at, end, format.most_log, format.symbols)) return 0;
    } else if (mode == TableMode::Single) {
      if (at >= end || input[at] >= format.symbols) return 0;
      distribution.set_single(input[at++]);
    } else if (mode == TableMode::Predefined && code == last) {
      distribution.log = format.predefined_log;
      distribution.symbols = format.symbols;
      for (u32 i = 0; i < format.symbols; i++) distribution.counts[i] = format.predefined[i];
    }
  }
  return at;
}

class SequenceDecoder {
 public:
  DEVICE SequenceDecoder(SequenceMemory& memory) : memory(memory), bits(memory.rings, lane()) {}

  DEVICE bool open(const Block& block, const u8* input) {
    u16* entries[CODES] = {memory.literal_lengths[0], memory.offsets[0], memory.match_lengths[0]};
    Distribution distribution;
    u32 at = 0;
#pragma unroll
    for (u32 code = 0; code < CODES; code++) {
      at = read_distributions(input, block.tables_at[code], block.end, code, distribution);
      if (!at) return false;
      tables[code].build(entries[code] + lane(), distribution);
    }
    if (block.tables_at[MatchLength] != block.modes_at) {
      at = read_distributions(input, block.modes_at, block.end, MatchLength, distribution);
    }
    if (!at || !bits.open(input + at, block.end - at)) return false;
    bits.refill(STEP_BITS);
#pragma unroll
    for (u32 code = 0; code < CODES; code++) states[code] = bits.read(1, tables[code].log);
    return true;
  }

  DEVICE bool decode(Block& block) {
    u64* out = global(block.sequences);
    u32 left = block.sequence_count;
    for (; left > SEQUENCE_GROUP; left -= SEQUENCE_GROUP, out += SEQUENCE_GROUP) {
      bits.refill(SEQUENCE_GROUP * STEP_BITS);
      reinterpret_cast<ulonglong2*>(out)[0] = {step(false), step(false)};
      reinterpret_cast<ulonglong2*>(out)[1] = {step(false), step(false)};
      // Neither sum can wrap within a group.
      if (output_end > LARGEST_BLOCK) return false;
    }
    bits.refill(SEQUENCE_GROUP * STEP_BITS);
#pragma unroll 1
    for (; left; left--) *out++ = step(left == 1);
    block.output_len = output_end + block.literal_count - literal_end;
    block.recent[0] = recent[0], block.recent[1] = recent[1], block.recent[2] = recent[2];
    return bits.left() == 0 && literal_end <= block.literal_count &&
           block.output_len <= LARGEST_BLOCK;
  }

 private:
  // The most that a step reads: an offset, two lengths and three states.
  static constexpr u32 STEP_BITS = 28 + 2 * 16 + 26;

  SequenceMemory& memory;
  SequenceBits bits;
  SequenceTable tables[CODES];
  u32 states[CODES];
  u32 literal_end = 0, output_end = 0;
  u32 recent[3] = {inherited(0), inherited(1), inherited(2)};

  DEVICE u64 step(bool is_last) {
    auto literal = tables[LiteralLength][states[LiteralLength]];
    auto offset = tables[Offset][states[Offset]];
    auto match = tables[MatchLength][states[MatchLength]];
    LengthCode literal_code = memory.lengths[0][literal.symbol];
    LengthCode match_code = memory.lengths[1][match.symbol];

    // One read of the ring serves the whole step, and does not wait for the tables.
    auto next = bits.window();
    u32 offset_value = __funnelshift_l(next.first, 1, offset.symbol);
    u32 lengths = __funnelshift_l(next.second, next.first, offset.symbol);
    u32 rest = __funnelshift_l(next.third, next.second, offset.symbol);
    u32 length_bits = match_code.extra_bits + literal_code.extra_bits;
    u32 window = __funnelshift_lc(rest, lengths, length_bits);
    u32 match_len = match_code.shortest + shift_in(0, lengths, match_code.extra_bits);
    u32 literal_len = literal_code.shortest + shift_in(0, lengths, literal_code.extra_bits);
    bits.skip(offset.symbol + length_bits);
    if (!is_last) {
      states[LiteralLength] = shift_in(literal.leading, window, literal.missing_bits);
      states[MatchLength] = shift_in(match.leading, window, match.missing_bits);
      states[Offset] = shift_in(offset.leading, window, offset.missing_bits);
      bits.skip(literal.missing_bits + match.missing_bits + offset.missing_bits);
    }
    literal_end += literal_len;
    output_end += literal_len + match_len;
    return Sequence{literal_end, output_end, use_offset(offset_value, literal_len)}.pack();
  }

  // Values up to 3 choose a recent offset, one further along if there is no literal.
  DEVICE u32 use_offset(u32 value, u32 literal_len) {
    u32 choice = value + (literal_len == 0);
    u32 offset = value > 3 ? value - 3 : recent[0] - 1;
    offset = choice == 3 ? recent[2] : offset;
    offset = choice == 2 ? recent[1] : offset;
    offset = choice == 1 ? recent[0] : offset;
    recent[2] = choice > 2 ? recent[1] : recent[2];
    recent[1] = choice > 1 ? recent[0] : recent[1];
    return recent[0] = offset;
  }
};

// The whole warp calls this, with null for the lanes that have no block.
DEVICE void decode_sequences(const Batch& batch, Block* block, SequenceMemory& memory) {
#pragma unroll
  for (u32 kind = 0; kind < 2; kind++) {
    for (u32 symbol = 0, shortest = kind * SHORTEST_MATCH; symbol < Distribution::MOST_SYMBOLS;
         symbol++) {
      if (lane() == 0) memory.lengths[kind][symbol] = {shortest, EXTRA_BITS[kind][symbol]};
      shortest += 1 << EXTRA_BITS[kind][symbol];
    }
  }
  __syncwarp();
  if (!block) return;
  SequenceDecoder decoder(memory);
  if (!decoder.open(*block, global(batch.pages[block->page].input)) || !decoder.decode(*block)) {
    fail(batch, block->page, Fault::BadSequences);
  }
}
