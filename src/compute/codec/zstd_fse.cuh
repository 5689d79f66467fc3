// Zstandard's backward bit streams and finite state entropy (FSE) tables. All of it is one thread's
// work: a stream is serial, so lanes each take their own.
#pragma once
#include "tiles.cuh"

// `high`, followed by the first `count` % 32 bits of `window`, which loses them.
DEVICE u32 shift_in(u32 high, u32& window, u32 count) {
  high = __funnelshift_l(window, high, count);
  window = __funnelshift_l(0, window, count);
  return high;
}

// Reads a stream from its end, through a ring in shared memory that is refilled 16 bytes at a time.
// With direct loads, some lane would miss the cache at every step and stall the whole warp. Reading
// past the stream's start gives arbitrary bits.
template <u32 LANES>
class BackwardBits {
  static constexpr i32 WORDS = 32, PIECE_BITS = 128, PIECES = WORDS / 4;

 public:
  // A lane's words are in one bank. The first three are repeated at the end.
  using Rings = u32[WORDS + 3][LANES];

  // Where the next bit ends. A reader on another's ring needs only this.
  i32 position;

  DEVICE explicit BackwardBits(Rings& rings) : ring(&rings[0][lane() % LANES]) {}

  // Fails unless the stream ends in the marker that says where its bits do.
  DEVICE bool open(const u8* bytes, i32 len) {
    if (len <= 0 || bytes[len - 1] == 0) return false;
    i32 misalignment = reinterpret_cast<u64>(bytes) % 16;
    pieces = reinterpret_cast<const uint4*>(bytes - misalignment);
    start = 8 * misalignment;
    position = start + 8 * (len - 1) + highest_bit(bytes[len - 1]);
    lowest = position / PIECE_BITS + 1;
    ahead = __ldg(pieces + lowest - 1);
    return true;
  }

  // Makes sure of the next `bits` bits, which are at most 800.
  DEVICE void refill(i32 bits) {
    if (position < (lowest + PIECES - 1) * PIECE_BITS) advance();
#pragma unroll 1
    while (position - bits < lowest * PIECE_BITS) advance();
  }

  // The next 96 bits, in words that each have their first at the top.
  struct Window {
    u32 first, second, third;
  };

  DEVICE Window window() const {
    u32 low = position - 96;
    const u32* words = ring + low / 32 % WORDS * LANES;
    u32 a = words[0], b = words[LANES], c = words[2 * LANES], d = words[3 * LANES];
    return {__funnelshift_r(c, d, low), __funnelshift_r(b, c, low), __funnelshift_r(a, b, low)};
  }

  DEVICE void skip(u32 bits) { position -= bits; }

  // `high`, followed by the next `count` bits, which are fewer than 32.
  DEVICE u32 read(u32 high, u32 count) {
    u32 bits = window().first;
    skip(count);
    return shift_in(high, bits, count);
  }

  DEVICE i32 left() const { return position - start; }

 private:
  u32* ring;
  const uint4* pieces;
  i32 start;
  // The lowest piece in the ring, and the one below it on its way from memory.
  i32 lowest;
  uint4 ahead;

  DEVICE void advance() {
    u32 slot = u32(--lowest) % PIECES;
    u32* words = ring + slot * 4 * LANES;
    words[0] = ahead.x, words[LANES] = ahead.y;
    words[2 * LANES] = ahead.z, words[3 * LANES] = ahead.w;
    if (slot == 0) {
      ring[WORDS * LANES] = ahead.x, ring[(WORDS + 1) * LANES] = ahead.y;
      ring[(WORDS + 2) * LANES] = ahead.z;
    }
    ahead = __ldg(pieces + max(lowest - 1, 0));
    prefetch(pieces + max(lowest - 2 * PIECES, 0));
  }
};

// How many of a table's 2^log states each symbol has. A count of -1 is one state, at the end.
struct Distribution {
  static constexpr u32 MOST_SYMBOLS = 53;
  u32 log, symbols;
  i16 counts[MOST_SYMBOLS];

  // Reads a description from `at`, and moves past it. It must end by `end`.
  DEVICE bool read(const u8* input, u32& at, u32 end, u32 most_log, u32 most_symbols) {
    if (at >= end) return false;
    const u8* bytes = input + at;
    u32 bit = 4, limit = 8 * min(end - at, 1024u);
    log = 5 + bytes[0] % 16;
    if (log > most_log) return false;
    symbols = 0;
    for (u32 left = 1 << log; left;) {
      if (symbols >= most_symbols || bit >= limit) return false;
      // Of the values from 0 to left + 1, the lowest take one bit less.
      u32 width = highest_bit(left + 1), short_values = (2 << width) - (left + 2);
      u32 bits = load_bits(bytes, bit), value = bits & low_bits(width);
      bit += width;
      if (value >= short_values) {
        value += bits >> width & 1 ? (1 << width) - short_values : 0;
        bit++;
      }
      counts[symbols++] = value - 1;
      left -= value ? value - 1 : 1;
      for (u32 zeros = 3; value == 1 && zeros == 3; bit += 2) {
        zeros = load_bits(bytes, bit) % 4;
        if (symbols + zeros > most_symbols) return false;
        for (u32 i = 0; i < zeros; i++) counts[symbols++] = 0;
      }
    }
    at += div_ceil(bit, 8u);
    return bit <= limit;
  }

  DEVICE void set_single(u32 symbol) {
    log = 0;
    for (symbols = 0; symbols <= symbol; symbols++) counts[symbols] = symbols == symbol;
  }
};

// A state runs from 2^log up. Its entry holds a symbol and the next state's leading bits, to which
// the stream adds the rest. At 16 bits an entry, twice as many streams fit an SM as at the
// usual 32.
template <u32 STRIDE>
struct FseTable {
  static constexpr u32 SYMBOL_BITS = 6;
  // The entry of state 0, were there one.
  u16* origin;
  u32 log;

  DEVICE FseTable(u16* entries, u32 log) : origin(entries - (STRIDE << log)), log(log) {}

  // Uses up the distribution.
  DEVICE static void build(u16* entries, Distribution& distribution) {
    u32 size = 1 << distribution.log, step = size / 2 + size / 8 + 3, spread = size, state = 0;
    i16* counts = distribution.counts;
    for (u32 symbol = 0; symbol < distribution.symbols; symbol++) {
      if (counts[symbol] < 0) entries[--spread * STRIDE] = symbol;
    }
    // One flat loop, since lanes would not stay together through a loop for each symbol.
    for (i32 symbol = -1, left = 0, done = 0; done < size; done++) {
      if (state < spread) {
        while (left <= 0) left = counts[++symbol];
        entries[state * STRIDE] = symbol;
        left--;
      }
      state = (state + step) & (size - 1);
    }
    for (state = 0; state < size; state++) {
      u32 symbol = entries[state * STRIDE], leading = max(counts[symbol], 1);
      counts[symbol] = leading + 1;
      entries[state * STRIDE] = leading << SYMBOL_BITS | symbol;
    }
  }

  struct Entry {
    u32 symbol, leading, missing_bits;
  };

  DEVICE Entry operator[](u32 state) const {
    u32 entry = origin[state * STRIDE];
    return {entry % (1 << SYMBOL_BITS), entry >> SYMBOL_BITS,
            log + SYMBOL_BITS - highest_bit(entry)};
  }
};
