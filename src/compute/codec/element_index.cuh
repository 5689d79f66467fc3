// Finds where the elements of a Snappy or LZ4 page start, and what output comes before them. The
// chain is serial, but a parse that starts anywhere soon falls into step with it.
//
// A warp takes a window of input, a lane a row. Each lane guesses its entry by parsing the row
// before, walks its own, and walks again until its entry is the exit of the lane before. Windows
// whose own entry was guessed wrongly, about 1 in 100, are repaired side by side. Last, a warp for
// each page checks the chain of windows, so the result is exact. Bound by instruction issue.
//
// A format is made from the job and a page, and has:
//   u32 first_element()          its position, or BROKEN
//   Element parse(at, head)      given the element's first 4 bytes; only `offset` needs more than 1
//   static u32 likely_size(tag)  for guessing: the size of a common element, and 1 for a rare one
#pragma once
#include "elements_tables.cuh"
#include "tiles.cuh"

// A position beyond every page.
constexpr u32 BROKEN = ~0u;

// A literal and then a match. Either may be empty, and together they are below 2^31 bytes.
struct Element {
  u32 literal_at, literal_len, match_len, offset, next;

  DEVICE u32 output_len() const { return literal_len + match_len; }
};

constexpr u32 ROW = WINDOW / WARP;
constexpr u32 ROW_CHUNKS = ROW / CHUNK;
constexpr u32 WINDOW_CHUNKS = WINDOW / CHUNK;

// A chunk's first element: the window's output before it, and its place in the chunk, or CHUNK.
// Only a window's last element can take the output past FAR, and no element starts after it.
struct Checkpoint {
  static constexpr u32 FAR = 1 << 25, PLACES = 2 * CHUNK;
  u32 packed;

  DEVICE static Checkpoint of(u32 output, u32 place) {
    return {min(output, FAR) * PLACES + min(place, CHUNK)};
  }
  DEVICE u32 output() const { return packed / PLACES; }
  DEVICE u32 place() const { return packed % PLACES; }
};

// The row before a window and then its own, each as the aligned pieces that hold it.
constexpr u32 ROW_PIECES = ROW / 16 + 1;
using Rows = uint4[(WARP + 1) * ROW_PIECES];

// Returns the row before the lane's own, which follows ROW_PIECES later.
DEVICE const u8* stage_rows(Rows& rows, const u8* input, u32 input_len, u32 start) {
  u32 misalignment = reinterpret_cast<u64>(input) % 16;
  const uint4* pieces = reinterpret_cast<const uint4*>(input - misalignment);
#pragma unroll
  for (u32 slot = lane(); slot < (WARP + 1) * ROW_PIECES; slot += WARP) {
    u32 piece = start / 16 - ROW / 16 + slot - slot / ROW_PIECES;
    start_copy(rows + slot, pieces + min(piece, input_len / 16 + 1));
  }
  finish_copies();
  __syncwarp();
  return reinterpret_cast<const u8*>(rows + lane() * ROW_PIECES) + misalignment;
}

// How far before its row a lane starts to guess.
constexpr u32 LEAD = 80;

template <class Format>
DEVICE u32 guess_entry(const u8* row_before) {
  u32 at = ROW - LEAD;
  while (at < ROW) at += Format::likely_size(row_before[at]);
  return at - ROW;
}

// One lane's walk through the elements that start in its row.
struct RowWalk {
  u32 entry, exit, output_len;
  Checkpoint checkpoints[ROW_CHUNKS];

  template <class Format>
  DEVICE void walk(const Format& format, const u8* row, u32 row_start, u32 from) {
    entry = exit = from;
    output_len = 0;
#pragma unroll
    for (u32 chunk = 0; chunk < ROW_CHUNKS; chunk++) {
      u32 start = row_start + chunk * CHUNK, end = min(start + CHUNK, format.input_len);
      checkpoints[chunk] = Checkpoint::of(output_len, exit - start);
      while (exit < end) {
        Element element = format.parse(exit, row[exit - row_start]);
        output_len += element.output_len();
        exit = element.next;
      }
    }
  }
};

// Indexes a page's window from `entry`, or from a guess if that is BROKEN.
template <class Format>
DEVICE void index_window(const Elements& job, const Format& format, u32 first_window, u32 window,
                         u32 entry) {
  __shared__ Rows staged[INDEX_THREADS / WARP];
  const u8* row_before =
      stage_rows(staged[warp_in_block()], format.input, format.input_len, window * WINDOW);
  u32 row_start = window * WINDOW + lane() * ROW, row_end = min(row_start + ROW, format.input_len);

  // Rows up to the end of a known first element need no guess.
  u32 from = entry == BROKEN ? 0 : entry;
  if (entry < min(row_start, format.input_len)) {
    from = format.parse(entry, format.input[entry]).next;
  }
  if (from < row_start) from = row_start + guess_entry<Format>(row_before);

  RowWalk row;
  for (bool is_stale = true;;) {
    if (is_stale) row.walk(format, row_before + 16 * ROW_PIECES, row_start, from);
    from = from_previous_lane(row.exit, row.entry);
    u32 wrong = ballot(from != row.entry);
    if (!wrong) break;
    // Only the first wrong lane is sure of its entry, so no other's long jump is believed.
    u32 first_wrong = __ffs(wrong) - 1, sure = from_lane(from, first_wrong);
    bool is_sure = lane() >= first_wrong && (sure >= row_start || sure >= format.input_len);
    if (is_sure) from = sure;
    is_stale = from != row.entry && (is_sure || from < row_end);
  }

  u32 through = warp_scan(row.output_len);
  u32 before = Checkpoint::of(through - row.output_len, 0).packed;
  u32* checkpoints = job.checkpoints + u64(first_window + window) * WINDOW_CHUNKS;
#pragma unroll
  for (u32 chunk = 0; chunk < ROW_CHUNKS; chunk += 4) {
    const Checkpoint* own = row.checkpoints + chunk;
    *reinterpret_cast<uint4*>(checkpoints + lane() * ROW_CHUNKS + chunk) = {
        own[0].packed + before, own[1].packed + before, own[2].packed + before,
        own[3].packed + before};
  }
  entry = from_lane(row.entry, 0);
  if (lane() == WARP - 1) job.windows[first_window + window] = {entry, row.exit, 0, through};
  __syncwarp();
}

template <class Format>
DEVICE void guess_window(const Elements& job) {
  if (warp_in_grid() >= job.guess_count) return;
  auto [page, window] = job.guesses[warp_in_grid()];
  Format format(job, page);
  index_window(job, format, job.first_windows[page], window,
               window ? BROKEN : format.first_element());
}

// Indexes a window again if the one before ends elsewhere in it. That one may be changing too, but
// either of its exits is only a better guess.
template <class Format>
DEVICE void repair_window(const Elements& job) {
  if (warp_in_grid() >= job.guess_count) return;
  auto [page, window] = job.guesses[warp_in_grid()];
  if (window == 0) return;
  const Window* own = job.windows + job.first_windows[page] + window;
  u32 entry = from_lane(own[-1].exit, 0);
  if (entry == from_lane(own->entry, 0) || entry / WINDOW != window) return;
  index_window(job, Format(job, page), job.first_windows[page], window, entry);
}

// Accepts up to 32 windows a round, and indexes again the first whose entry is wrong.
template <class Format>
DEVICE void chain_page(const Elements& job) {
  u32 page = warp_in_grid();
  if (page >= job.batch.page_count) return;
  Format format(job, page);
  u32 first_window = job.first_windows[page], count = div_ceil(format.input_len, WINDOW);
  Window* windows = job.windows + first_window;
  u32 at = format.input_len ? format.first_element() : 0;
  // The executor counts literals from TILE on, in 31 bits.
  if (at == BROKEN || format.input_len + TILE >= 1u << 31)
    return fail(job.batch, page, Fault::WrongSize);
  u64 output = 0;
  for (u32 next = 0; next < count;) {
    u32 window = next + lane();
    bool is_jumped = at >= min((window + 1) * WINDOW, format.input_len);
    Window own = window < count && !is_jumped ? windows[window] : Window{0, at};
    u32 entry = from_previous_lane(own.exit, at);
    bool is_right = window < count && (is_jumped || (own.exit && own.entry == entry));
    u32 accepted = __clz(__brev(ballot(!is_right)));
    if (accepted == 0) {
      index_window(job, format, first_window, next, at);
      continue;
    }
    u64 through = output + warp_scan(u64(own.output_len));
    own.output_start = through - own.output_len;
    if (lane() < accepted) windows[window] = own;
    at = from_lane(own.exit, accepted - 1);
    output = from_lane(through, accepted - 1);
    next += accepted;
  }
  if (at != format.input_len) return fail(job.batch, page, Fault::CutOff);
  if (output != job.batch.pages[page].output_len) fail(job.batch, page, Fault::WrongSize);
}
