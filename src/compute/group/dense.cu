// A thread takes a few rows, or a few words of the table, and a warp writes whole words of masks.
// Bound by one scattered read a row, which mostly hits the cache.
#include "block.cuh"
#include "dense_tables.cuh"
#include "values.cuh"

constexpr u64 NOWHERE = ~0ull;

DEVICE u32 row_at(u32 turn) { return (blockIdx.x * PER_THREAD + turn) * ROW_THREADS + threadIdx.x; }

DEVICE void find_own_places(const Space& space, u32 rows, bool nulls_match,
                            u64 (&places)[PER_THREAD]) {
#pragma unroll
  for (u32 turn = 0; turn < PER_THREAD; turn++) places[turn] = row_at(turn) < rows ? 0 : NOWHERE;
#pragma unroll
  for (u32 i = 0; i < MOST_AXES; i++) {
    if (i >= space.axis_count) break;
    const Axis& axis = space.axes[i];
    i64 keys[PER_THREAD];
#pragma unroll
    for (u32 turn = 0; turn < PER_THREAD; turn++)
      keys[turn] = clamped(number_at(axis.values, min(row_at(turn), rows - 1)));
#pragma unroll
    for (u32 turn = 0; turn < PER_THREAD; turn++) {
      if (places[turn] == NOWHERE) continue;
      bool is_valid = is_set(axis.values.validity, row_at(turn));
      u64 offset = is_valid ? u64(keys[turn]) - u64(axis.least) : axis.span;
      bool is_inside = offset < (is_valid || !nulls_match ? axis.span : axis.size);
      places[turn] = is_inside ? places[turn] * axis.size + offset : NOWHERE;
    }
  }
}

DEVICE void load_words(const Space& space, const u64 (&places)[PER_THREAD],
                       uint2 (&words)[PER_THREAD]) {
  const uint2* all = reinterpret_cast<const uint2*>(global(space.words));
#pragma unroll
  for (u32 turn = 0; turn < PER_THREAD; turn++)
    words[turn] = places[turn] == NOWHERE ? uint2{0, 0} : all[places[turn] / 32];
}

DEVICE bool has_place(uint2 word, u64 place) { return word.x >> place % 32 & 1; }
DEVICE u32 rank_of(uint2 word, u64 place) { return word.y + __popc(word.x & low_bits(place % 32)); }

// Looking first, where a stale answer does no harm, spares the atomics of a key that many rows
// have.
KERNEL(ROW_THREADS) mark_places(Fill job) {
  u64 places[PER_THREAD];
  uint2 words[PER_THREAD];
  find_own_places(job.space, job.rows, true, places);
  load_words(job.space, places, words);
#pragma unroll
  for (u32 turn = 0; turn < PER_THREAD; turn++) {
    u64 place = places[turn];
    bool is_new = place != from_previous_lane(place, NOWHERE) && place != NOWHERE;
    u32 bit = 1u << place % 32;
    is_new = is_new && !has_place(words[turn], place) &&
             !(atomicOr(&global(job.space.words)[place / 32].bits, bit) & bit);
    store_bit(job.is_first, row_at(turn), job.rows, is_new);
  }
}

DEVICE u32 first_own_word() { return own_row() * PER_THREAD; }

DEVICE Prefix<u32> count_own_words(const Fill& job) {
  u32 count = 0, end = min(first_own_word() + PER_THREAD, job.word_count);
  for (u32 at = first_own_word(); at < end; at++) count += __popc(job.space.words[at].bits);
  return block_prefix_sum(count);
}

KERNEL(ROW_THREADS) count_places(Fill job) {
  u32 total = count_own_words(job).total;
  if (threadIdx.x == 0) job.counts[blockIdx.x] = total;
}

KERNEL(ROW_THREADS) rank_places(Fill job) {
  u32 before = job.counts[blockIdx.x] + count_own_words(job).before;
  for (u32 at = first_own_word(); at < min(first_own_word() + PER_THREAD, job.word_count); at++) {
    job.space.words[at].before = before;
    before += __popc(job.space.words[at].bits);
  }
}

KERNEL(ROW_THREADS) number_rows(Fill job) {
  u64 places[PER_THREAD];
  uint2 words[PER_THREAD];
  find_own_places(job.space, job.rows, true, places);
  load_words(job.space, places, words);
#pragma unroll
  for (u32 turn = 0; turn < PER_THREAD; turn++) {
    u32 row = row_at(turn), rank = rank_of(words[turn], places[turn]);
    if (row >= job.rows) return;
    global(job.ids)[row] = job.is_unique ? row : rank;
    if (global(job.is_first)[row / 32] >> row % 32 & 1) global(job.space.members)[rank] = row;
  }
}

KERNEL(ROW_THREADS) find_places(Lookup job) {
  const Search& search = job.search;
  u64 places[PER_THREAD];
  uint2 words[PER_THREAD];
  u32 groups[PER_THREAD];
  find_own_places(job.space, search.rows, search.nulls_match, places);
  load_words(job.space, places, words);
#pragma unroll
  for (u32 turn = 0; turn < PER_THREAD; turn++) {
    groups[turn] = rank_of(words[turn], places[turn]);
    if (search.is_unique && has_place(words[turn], places[turn]))
      groups[turn] = global(job.space.members)[groups[turn]];
  }
#pragma unroll
  for (u32 turn = 0; turn < PER_THREAD; turn++) {
    bool is_found = has_place(words[turn], places[turn]);
    if (is_found) global(search.groups)[row_at(turn)] = groups[turn];
    store_bit(search.is_found, row_at(turn), search.rows, is_found);
  }
}
