// Snappy: the output's length, and then elements that are each a literal or a match. The included
// headers say how the kernels divide the work.
#include "element_tiles.cuh"

struct Snappy {
  // The low two bits of an element's tag. Matches are named for the bytes that hold their offset.
  enum Kind { Literal, Match1, Match2, Match4 };
  // From this value of a literal's tag on, its length follows in 1 to 4 bytes.
  static constexpr u32 LONG_LITERAL = 60;
  // A guess that meets a literal this long is more likely out of step.
  static constexpr u32 RARE_LITERAL = 24;

  const u8* input;
  u32 input_len, output_len;

  DEVICE Snappy(const Elements& job, u32 page)
      : input(global(job.batch.pages[page].input)),
        input_len(job.batch.pages[page].input_len),
        output_len(job.batch.pages[page].output_len) {}

  DEVICE u32 first_element() const {
    u64 stated = 0;
    for (u32 at = 0; at < min(input_len, 5u); at++) {
      stated |= u64(input[at] & 127) << 7 * at;
      if (input[at] < 128) return stated == output_len ? at + 1 : BROKEN;
    }
    return BROKEN;
  }

  DEVICE static u32 likely_size(u32 tag) {
    u32 kind = tag % 4;
    if (kind == Literal) return tag / 4 < RARE_LITERAL ? tag / 4 + 2 : 1;
    return kind == Match4 ? 1 : kind + 1;
  }

  DEVICE Element parse(u32 at, u32 head) const {
    u32 kind = head % 4, field = head / 4 % 64;
    if (kind == Match4 || (kind == Literal && field >= LONG_LITERAL)) {
      u32 operand = load_u32(input + at + 1);
      if (kind == Match4) return {0, 0, field + 1, operand, at + 5};
      u32 bytes = field - LONG_LITERAL + 1, last = operand & low_bits(8 * bytes);
      if (last >= input_len) return {0, 0, 0, 0, BROKEN};
      return {at + 1 + bytes, last + 1, 0, 0, at + 2 + bytes + last};
    }
    u32 len = kind == Match1 ? field % 8 + 4 : field + 1;
    u32 offset = __byte_perm(head, head >> 5 & 7, kind == Match1 ? 0x5541 : 0x5521);
    u32 literal_len = kind == Literal ? len : 0;
    return {at + 1, literal_len, len - literal_len, offset, at + 1 + kind + literal_len};
  }

  DEVICE static void mark(Marks& marks, Element element, u32 start) {
    marks.either(element.match_len, start, element.output_len(), element.literal_at,
                 element.offset);
  }
};

KERNEL(INDEX_THREADS) guess_windows(Elements job) { guess_window<Snappy>(job); }

KERNEL(INDEX_THREADS) repair_windows(Elements job) { repair_window<Snappy>(job); }

KERNEL(INDEX_THREADS) chain_windows(Elements job) { chain_page<Snappy>(job); }

KERNEL(PLAN_THREADS) plan_tiles(Elements job) { plan_element_tile<Snappy>(job); }

KERNEL(EXECUTE_THREADS, EXECUTE_BLOCKS) execute_tiles(Elements job) {
  execute_elements<Snappy>(job);
}
