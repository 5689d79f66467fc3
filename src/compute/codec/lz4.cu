// An LZ4 block: elements that are each a literal and then a match, which the last one lacks. The
// included headers say how the kernels divide the work.
#include "element_tiles.cuh"

struct Lz4 {
  // A length of this much in the token goes on in bytes that add to it, until one is not 255.
  static constexpr u32 CONTINUED = 15;
  static constexpr u32 SHORTEST_MATCH = 4;

  const u8* input;
  const u32* run_ends;
  u32 input_len;

  DEVICE Lz4(const Elements& job, u32 page)
      : input(global(job.batch.pages[page].input)),
        run_ends(job.run_ends + u64(job.first_windows[page]) * (WINDOW / RUN_STEP)),
        input_len(job.batch.pages[page].input_len) {}

  DEVICE u32 first_element() const { return 0; }

  DEVICE static u32 likely_size(u32 token) {
    return token / 16 == CONTINUED ? 1 : 3 + token / 16 + (token % 16 == CONTINUED);
  }

  // The first position from `at` to `end` that does not hold 255, or `end`.
  DEVICE u32 skip_run(u32 at, u32 end) const {
    for (; at < end; at += 8) {
      if (u64 others = ~load_u64(input + at)) return min(at + (__ffsll(others) - 1) / 8, end);
    }
    return end;
  }

  // Reads the rest of a length, and moves past it. That is beyond the input if it is cut off.
  DEVICE u64 continued_length(u32& at) const {
    if (at >= input_len) return at++, 0;
    u32 start = at;
    if (input[at] == 255) {
      u32 step = at / RUN_STEP + 1;
      at = skip_run(at, min(step * RUN_STEP, input_len));
      if (at == step * RUN_STEP && at < input_len) at = run_ends[step];
    }
    u64 full = at - start;
    return 255 * full + input[at++];
  }

  DEVICE Element parse(u32 at, u32 head) const {
    constexpr Element DAMAGED = {0, 0, 0, 0, BROKEN};
    u32 literal_len = head / 16 % 16, match_len = head % 16, literal_at = at + 1;
    if (literal_len == CONTINUED) {
      u64 len = CONTINUED + continued_length(literal_at);
      if (literal_at + len > input_len) return DAMAGED;
      literal_len = len;
    }
    at = literal_at + literal_len;
    if (at >= input_len) return {literal_at, literal_len, 0, 0, at};
    u32 offset = input[at] | input[at + 1] << 8;
    at += 2;
    if (match_len == CONTINUED) {
      u64 len = CONTINUED + continued_length(at);
      if (literal_len + len + SHORTEST_MATCH >= 1u << 31) return DAMAGED;
      match_len = len;
    }
    return {literal_at, literal_len, match_len + SHORTEST_MATCH, offset, at};
  }

  DEVICE static void mark(Marks& marks, Element element, u32 start) {
    marks.both(start, element.literal_len, element.literal_at, element.match_len, element.offset);
  }
};

// A length takes a byte for every 255, and many threads read it, so the ends of such runs are found
// once. A thread has a step of input; the first in a run follows it for all the others.
KERNEL(INDEX_THREADS) find_run_ends(Elements job) {
  constexpr u32 STEPS = WINDOW / RUN_STEP;
  u32 step = blockIdx.x * INDEX_THREADS + threadIdx.x;
  if (step / STEPS >= job.window_count) return;
  u32 page = last_at_most(job.batch.page_count, step / STEPS,
                          [&](u32 at) { return job.first_windows[at]; });
  Lz4 block(job, page);
  u32 start = (step - job.first_windows[page] * STEPS) * RUN_STEP;
  if (start >= block.input_len || (start && block.skip_run(start - RUN_STEP, start) == start))
    return;
  u32 end = block.skip_run(start, block.input_len);
  for (; start <= end && start < block.input_len; start += RUN_STEP) job.run_ends[step++] = end;
}

KERNEL(INDEX_THREADS) guess_windows(Elements job) { guess_window<Lz4>(job); }

KERNEL(INDEX_THREADS) repair_windows(Elements job) { repair_window<Lz4>(job); }

KERNEL(INDEX_THREADS) chain_windows(Elements job) { chain_page<Lz4>(job); }

KERNEL(PLAN_THREADS) plan_tiles(Elements job) { plan_element_tile<Lz4>(job); }

KERNEL(EXECUTE_THREADS, EXECUTE_BLOCKS) execute_tiles(Elements job) { execute_elements<Lz4>(job); }
