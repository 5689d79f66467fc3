// Decodes the sequences of Zstandard blocks into scratch. A block's states form one serial chain,
// whose latency bounds this: its tables hold shared memory until it ends. So each block has a lane
// in two warps. One follows the chain and does nothing else. The other keeps it supplied with bits
// and, a group of steps behind, makes sequences of what it found.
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

// What one step of the chain found.
struct alignas(16) Step {
  u32 offset_value;
  // From the top: the extra bits of the match's length, and then of the literal's.
  u32 length_bits;
  // The literal length's code, and 16 bits up the match length's.
  u32 length_codes;
  // In the stream, before the next states.
  i32 position;
};

// The most that a step reads: an offset, two lengths and three states.
constexpr u32 STEP_BITS = 28 + 2 * 16 + 26;

struct SequenceMemory {
  u16 literal_lengths[512][SEQUENCE_BLOCKS], offsets[256][SEQUENCE_BLOCKS],
      match_lengths[512][SEQUENCE_BLOCKS];
  // For each length code of literals, and of matches.
  u32 shortest[2][Distribution::MOST_SYMBOLS];
  u8 extra_bits[2][Distribution::MOST_SYMBOLS];
  SequenceBits::Rings rings;
  // One group is written while the other is read.
  Step steps[2][SEQUENCE_GROUP][SEQUENCE_BLOCKS];
  // The first states, and the position after them. The states are 0 if there is no stream.
  u32 starts[CODES + 1][SEQUENCE_BLOCKS];

  DEVICE u16* entries(u32 code) {
    return (code == LiteralLength ? literal_lengths
            : code == Offset      ? offsets
                                  : match_lengths)[0] +
           lane() % SEQUENCE_BLOCKS;
  }

  DEVICE void describe_lengths(u32 kind) {
    for (u32 code = 0, len = kind * SHORTEST_MATCH; code < Distribution::MOST_SYMBOLS; code++) {
      shortest[kind][code] = len;
      extra_bits[kind][code] = EXTRA_BITS[kind][code];
      len += 1 << EXTRA_BITS[kind][code];
    }
  }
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

class StateChain {
 public:
  DEVICE explicit StateChain(SequenceMemory& memory)
      : memory(memory),
        bits(memory.rings),
        literal(memory, LiteralLength),
        offset(memory, Offset),
        match(memory, MatchLength) {
    bits.position = memory.starts[CODES][lane() % SEQUENCE_BLOCKS];
  }

  // Any bits lead to valid states, so it may run on past the stream's end.
  DEVICE Step step() {
    auto literal_entry = literal.entry(), offset_entry = offset.entry(),
         match_entry = match.entry();
    u32 offset_bits = offset_entry.symbol;
    u32 length_bits =
        memory.extra_bits[0][literal_entry.symbol] + memory.extra_bits[1][match_entry.symbol];
    // One read of the ring serves the whole step, and does not wait for the tables.
    auto next = bits.window();
    u32 lengths = __funnelshift_l(next.second, next.first, offset_bits);
    u32 rest = __funnelshift_l(next.third, next.second, offset_bits);
    u32 states = __funnelshift_lc(rest, lengths, length_bits);
    bits.skip(offset_bits + length_bits);
    Step found = {__funnelshift_l(next.first, 1, offset_bits), lengths,
                  literal_entry.symbol + (match_entry.symbol << 16), bits.position};
    literal.state = shift_in(literal_entry.leading, states, literal_entry.missing_bits);
    match.state = shift_in(match_entry.leading, states, match_entry.missing_bits);
    offset.state = shift_in(offset_entry.leading, states, offset_entry.missing_bits);
    bits.skip(literal_entry.missing_bits + match_entry.missing_bits + offset_entry.missing_bits);
    return found;
  }

 private:
  struct Machine {
    u32 state;
    SequenceTable table;

    DEVICE Machine(SequenceMemory& memory, u32 code)
        : state(memory.starts[code][lane() % SEQUENCE_BLOCKS]),
          table(memory.entries(code), highest_bit(state | 1)) {}
    DEVICE SequenceTable::Entry entry() const { return table[state]; }
  };

  SequenceMemory& memory;
  SequenceBits bits;
  Machine literal, offset, match;
};

class SequenceWriter {
 public:
  DEVICE explicit SequenceWriter(SequenceMemory& memory) : memory(memory), bits(memory.rings) {}

  // Builds the block's tables, and sets the chain's start.
  DEVICE bool open(const Block& block, const u8* input) {
    Distribution distribution;
    u32 at = 0, logs[CODES];
#pragma unroll
    for (u32 code = 0; code < CODES; code++) {
      at = read_distributions(input, block.tables_at[code], block.end, code, distribution);
      if (!at) return false;
      logs[code] = distribution.log;
      SequenceTable::build(memory.entries(code), distribution);
    }
    if (block.tables_at[MatchLength] != block.modes_at) {
      at = read_distributions(input, block.modes_at, block.end, MatchLength, distribution);
    }
    if (!at || !bits.open(input + at, block.end - at)) return false;
    bits.refill(LEAD_BITS);
#pragma unroll
    for (u32 code = 0; code < CODES; code++) memory.starts[code][lane()] = bits.read(1, logs[code]);
    memory.starts[CODES][lane()] = bits.position;
    out = block.sequences;
    return true;
  }

  // Writes a group, of which `left` steps or all belong to the block.
  DEVICE void write(const Step (&steps)[SEQUENCE_GROUP][SEQUENCE_BLOCKS], u32 left) {
    if (left < SEQUENCE_GROUP) {
#pragma unroll 1
      for (u32 i = 0; i < left; i++) global(out)[i] = next(steps[i][lane()]);
      return;
    }
#pragma unroll
    for (u32 i = 0; i < SEQUENCE_GROUP; i += 2, out += 2) {
      *reinterpret_cast<ulonglong2*>(global(out)) = {next(steps[i][lane()]),
                                                     next(steps[i + 1][lane()])};
    }
    // So that the sums cannot wrap.
    output_end = min(output_end, LARGEST_BLOCK + 1);
    bits.refill(LEAD_BITS);
  }

  DEVICE bool close(Block& block) const {
    block.output_len = output_end + block.literal_count - literal_end;
    block.recent[0] = recent[0], block.recent[1] = recent[1], block.recent[2] = recent[2];
    return bits.left() == 0 && literal_end <= block.literal_count &&
           block.output_len <= LARGEST_BLOCK;
  }

 private:
  // The chain is a group ahead, and will have run another before the next refill reaches it.
  static constexpr u32 LEAD_BITS = (2 * SEQUENCE_GROUP + 1) * STEP_BITS;

  SequenceMemory& memory;
  SequenceBits bits;
  u64* out;
  u32 literal_end = 0, output_end = 0;
  u32 recent[3] = {inherited(0), inherited(1), inherited(2)};

  DEVICE u64 next(Step step) {
    auto length = [&](u32 kind, u32 code) {
      return memory.shortest[kind][code] +
             shift_in(0, step.length_bits, memory.extra_bits[kind][code]);
    };
    u32 match_len = length(1, step.length_codes >> 16);
    u32 literal_len = length(0, step.length_codes & 0xffff);
    literal_end += literal_len;
    output_end += literal_len + match_len;
    bits.position = step.position;
    return Sequence{literal_end, output_end, use_offset(step.offset_value, literal_len)}.pack();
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

// Two warps call this, with the same block in the same lane, or null.
DEVICE void decode_sequences(const Batch& batch, Block* block, SequenceMemory& memory) {
  bool is_chain = warp_in_block() == 0;
  SequenceWriter writer(memory);
  if (is_chain) {
    if (lane() < 2) memory.describe_lengths(lane());
  } else if (block && !writer.open(*block, global(batch.pages[block->page].input))) {
    memory.starts[0][lane()] = 0;
    fail(batch, block->page, Fault::BadSequences);
  }
  __syncthreads();
  StateChain chain(memory);
  u32 count = block && memory.starts[0][lane()] ? block->sequence_count : 0;
  u32 groups = div_ceil(warp_reduce(count, Max{}), SEQUENCE_GROUP);
  for (u32 round = 0; round <= groups; round++) {
    // The writer's first round has no group, which wraps around.
    u32 group = round - !is_chain, first = group * SEQUENCE_GROUP;
    if (first < count && is_chain) {
#pragma unroll
      for (u32 i = 0; i < SEQUENCE_GROUP; i++) memory.steps[group % 2][i][lane()] = chain.step();
    } else if (first < count) {
      writer.write(memory.steps[group % 2], count - first);
    }
    __syncthreads();
  }
  if (count && !is_chain && !writer.close(*block)) fail(batch, block->page, Fault::BadSequences);
}
