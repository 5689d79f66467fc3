// Decodes the sequences of Zstandard blocks into scratch. A block's states form one serial chain,
// whose latency bounds this: its tables hold shared memory until it ends. So each block has a lane
// in three warps, which first build a table each. Then, meeting after each group of steps, one
// follows the chain and does nothing else, one makes sequences of the group before, and one keeps
// the chain supplied with bits.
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

using StepGroup = Step[SEQUENCE_GROUP][SEQUENCE_BLOCKS];

// The most that a step reads: an offset, two lengths and three states.
constexpr u32 STEP_BITS = 28 + 2 * 16 + 26;
// Past a group's last step, the chain will have run two more before a refill can reach it.
constexpr u32 LEAD_BITS = (2 * SEQUENCE_GROUP + 1) * STEP_BITS;
constexpr u8 INVALID_LOG = 255;

struct SequenceMemory {
  u16 literal_lengths[512][SEQUENCE_BLOCKS], offsets[256][SEQUENCE_BLOCKS],
      match_lengths[512][SEQUENCE_BLOCKS];
  // For each length code of literals, and of matches.
  u32 shortest[2][Distribution::MOST_SYMBOLS];
  u8 extra_bits[2][Distribution::MOST_SYMBOLS];
  SequenceBits::Rings rings;
  // One group is written while the other is read.
  StepGroup steps[2];
  u8 logs[CODES][SEQUENCE_BLOCKS];
  i32 first_positions[SEQUENCE_BLOCKS];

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
    bits.position = memory.first_positions[lane() % SEQUENCE_BLOCKS];
    literal.state = bits.read(1, literal.table.log);
    offset.state = bits.read(1, offset.table.log);
    match.state = bits.read(1, match.table.log);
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
        : table(memory.entries(code), memory.logs[code][lane() % SEQUENCE_BLOCKS] % 16) {}
    DEVICE SequenceTable::Entry entry() const { return table[state]; }
  };

  SequenceMemory& memory;
  SequenceBits bits;
  Machine literal, offset, match;
};

class SequenceWriter {
 public:
  DEVICE SequenceWriter(SequenceMemory& memory, u64* out) : memory(memory), out(out) {}

  // Writes a group, of which `left` steps or all belong to the block.
  DEVICE void write(const StepGroup& steps, u32 left) {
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
  }

  DEVICE bool close(Block& block) const {
    block.output_len = output_end + block.literal_count - literal_end;
    block.recent[0] = recent[0], block.recent[1] = recent[1], block.recent[2] = recent[2];
    return literal_end <= block.literal_count && block.output_len <= LARGEST_BLOCK;
  }

 private:
  SequenceMemory& memory;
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

// Builds one of a block's tables. The match lengths' comes last in it, so with that the stream is
// opened too.
DEVICE bool prepare(const Block& block, const u8* input, u32 code, SequenceMemory& memory,
                    SequenceBits& bits) {
  Distribution distribution;
  u32 at = read_distributions(input, block.tables_at[code], block.end, code, distribution);
  if (!at) return false;
  memory.logs[code][lane()] = distribution.log;
  SequenceTable::build(memory.entries(code), distribution);
  if (code != MatchLength) return true;
  if (block.tables_at[code] != block.modes_at) {
    at = read_distributions(input, block.modes_at, block.end, code, distribution);
  }
  if (!at || !bits.open(input + at, block.end - at)) return false;
  bits.refill(LEAD_BITS);
  memory.first_positions[lane()] = bits.position;
  return true;
}

// Three warps call this, with the same block in the same lane, or null.
DEVICE void decode_sequences(const Batch& batch, Block* block, SequenceMemory& memory) {
  static_assert(DECODE_THREADS == CODES * WARP);
  u32 role = from_lane(warp_in_block(), 0);
  SequenceBits bits(memory.rings);
  if (threadIdx.x < 2) memory.describe_lengths(threadIdx.x);
  if (block && !prepare(*block, global(batch.pages[block->page].input), role, memory, bits)) {
    memory.logs[role][lane()] = INVALID_LOG;
  }
  __syncthreads();
  auto log = [&](u32 code) { return memory.logs[code][lane()]; };
  bool is_sound = block && (log(LiteralLength) | log(Offset) | log(MatchLength)) != INVALID_LOG;
  u32 count = is_sound ? block->sequence_count : 0;
  u32 longest = from_lane(warp_reduce(count, Max{}), 0);
  auto group = [&](u32 step) -> StepGroup& { return memory.steps[step / SEQUENCE_GROUP % 2]; };

  if (role == 0) {
    StateChain chain(memory);
    for (u32 first = 0; first < longest; first += SEQUENCE_GROUP) {
      if (first < count) {
#pragma unroll
        for (u32 i = 0; i < SEQUENCE_GROUP; i++) group(first)[i][lane()] = chain.step();
      }
      __barrier_sync(0);
    }
  } else if (role == 1) {
    SequenceWriter writer(memory, is_sound ? block->sequences : nullptr);
    for (u32 first = 0; first < longest; first += SEQUENCE_GROUP) {
      __barrier_sync(0);
      if (first < count) writer.write(group(first), count - first);
    }
    is_sound = is_sound && writer.close(*block);
  } else {
    for (u32 first = 0; first < longest; first += SEQUENCE_GROUP) {
      __barrier_sync(0);
      if (first < count) {
        bits.position = group(first)[min(count - first, SEQUENCE_GROUP) - 1][lane()].position;
        bits.refill(LEAD_BITS);
      }
    }
    is_sound = is_sound && bits.left() == 0;
  }
  if (block && !is_sound) fail(batch, block->page, Fault::BadSequences);
}
