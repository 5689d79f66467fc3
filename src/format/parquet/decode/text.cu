// Finds where the strings of plain pages start. Each is behind its length, so they are a serial
// chain, which is cut by guessing:
//
// 1. A warp stages a text tile, and a lane takes a row of it. The lane guesses that a length is
//    what ends in two zero bytes before one that is not, and walks from there. Lanes walk again
//    until each starts where the one before it left off.
// 2. A warp checks a page's tiles against one another, and redoes those that began wrong. Text
//    seldom has any; binary data rich in zeros has many, and is slower but still right.
// 3. A warp turns a tile's marks into a list of starts.
//
// Positions count from the 16-byte boundary before the page's values. The place where the chain
// ends is marked too. Memory bandwidth bounds the first step.
#include "batch.cuh"
#include "bits.cuh"

constexpr u32 ROW = TEXT_TILE / WARP, ROW_WORDS = ROW / 4;
constexpr u32 NONE = ~0u, PAST_END = ~0u;

struct Text {
  const uint4* origin;
  u32 begin, end;

  DEVICE explicit Text(const Runs& values) {
    begin = reinterpret_cast<u64>(values.bytes) % 16;
    origin = reinterpret_cast<const uint4*>(global(values.bytes) - begin);
    end = begin + values.size;
  }
};

struct Walk {
  u32 entry = NONE, exit = 0;
  u64 marks[2] = {};
};

struct StagedTile {
  Text text;
  u32 start;
  // Each row is followed by the next one's first word, which also keeps lanes on different banks.
  u32 (*rows)[ROW_WORDS + 1];

  DEVICE StagedTile(Text text, u32 start) : text(text), start(start) {
    __shared__ u32 staged[TILE_WARPS][WARP][ROW_WORDS + 1];
    rows = staged[warp_in_block()];
    auto load = [&](u32 chunk) {
      return start + chunk * 16 < text.end ? __ldg(text.origin + start / 16 + chunk) : uint4{};
    };
    uint4 chunks[ROW / 16];
#pragma unroll
    for (u32 i = 0; i < ROW / 16; i++) chunks[i] = load(i * WARP + lane());
    u32 after = load(TEXT_TILE / 16).x;
    __syncwarp();
#pragma unroll
    for (u32 i = 0; i < ROW / 16; i++) {
      u32 word = (i * WARP + lane()) * 4;
      u32* to = &rows[word / ROW_WORDS][word % ROW_WORDS];
      to[0] = chunks[i].x, to[1] = chunks[i].y, to[2] = chunks[i].z, to[3] = chunks[i].w;
    }
    __syncwarp();
    rows[lane()][ROW_WORDS] = lane() + 1 < WARP ? rows[lane() + 1][0] : after;
    __syncwarp();
  }

  DEVICE u32 row_start() const { return start + lane() * ROW; }

  DEVICE u32 length_at(u32 position) const {
    const u32* words = &rows[(position - start) / ROW][position % ROW / 4];
    return __funnelshift_r(words[0], words[1], position * 8);
  }

  DEVICE u32 next(u32 position) const {
    u32 length = length_at(position);
    bool fits = position + 4 <= text.end && length <= text.end - position - 4;
    return fits ? position + 4 + length : PAST_END;
  }

  DEVICE u32 guess() const {
    auto zeros = [](u32 word) { return ~(((word & 0x7F7F7F7F) + 0x7F7F7F7F) | word) & 0x80808080; };
    u32 before = zeros(rows[lane()][0]);
    for (u32 word = 0; word < ROW_WORDS; word++) {
      u32 own = zeros(rows[lane()][word + 1]);
      u32 hits = ~own & __funnelshift_l(before, own, 8) & __funnelshift_l(before, own, 16);
      if (hits) {
        u32 position = row_start() + word * 4 + (__ffs(hits) - 1) / 8;
        return position >= text.begin && next(position) != PAST_END ? position : NONE;
      }
      before = own;
    }
    return NONE;
  }

  DEVICE Walk walk(u32 entry) const {
    Walk walk;
    if (entry == NONE) return walk;
    for (walk.entry = walk.exit = entry; walk.exit < row_start() + ROW;) {
      u64 mark = 1ull << walk.exit % 64;
      bool is_high = walk.exit % ROW >= 64;
      walk.marks[0] |= is_high ? 0 : mark;
      walk.marks[1] |= is_high ? mark : 0;
      walk.exit = next(walk.exit);
    }
    return walk;
  }
};

// Marks the chain that comes in at `entry`, or at a guess if that is not known.
DEVICE TextTile mark_tile(const Batch& batch, u32 page_index, u32 index, bool is_known, u32 entry) {
  const Page& page = batch.pages[page_index];
  StagedTile tile(Text(batch.open_pages[page_index].values),
                  (index - page.first_text_tile) * TEXT_TILE);
  u32 guess = tile.guess();
  if (!tile.start) {
    entry = tile.text.begin;
  } else if (!is_known) {
    // Empty strings give no hint, but those before the first guess are zero words.
    entry = warp_reduce(guess, Min{});
    while (entry != NONE && entry >= tile.start + 4 && !tile.length_at(entry - 4)) entry -= 4;
  }

  Walk walk = tile.walk(guess);
  for (;;) {
    u32 reached = max(from_previous_lane(warp_scan(walk.exit, Max{}), 0u), entry);
    u32 wanted = reached < tile.row_start()         ? guess
                 : reached < tile.row_start() + ROW ? reached
                                                    : NONE;
    if (!ballot(wanted != walk.entry)) break;
    if (wanted != walk.entry) walk = tile.walk(wanted);
  }
  reinterpret_cast<ulonglong2*>(batch.text_marks)[usize(index) * WARP + lane()] = {walk.marks[0],
                                                                                   walk.marks[1]};
  u32 starts = warp_reduce(u32(__popcll(walk.marks[0]) + __popcll(walk.marks[1])));
  return {page_index, starts ? entry : NONE, warp_reduce(walk.exit, Max{}), starts};
}

KERNEL(TILE_THREADS) guess_strings(Batch batch) {
  u32 index = warp_in_grid();
  if (index >= batch.text_tile_count) return;
  TextTile marked = mark_tile(batch, batch.text_tiles[index].page, index, false, 0);
  if (!lane()) batch.text_tiles[index] = marked;
}

KERNEL(TILE_THREADS) stitch_strings(Batch batch) {
  u32 page_index = warp_in_grid();
  if (page_index >= batch.page_count || !batch.pages[page_index].text_tiles) return;
  const Page& page = batch.pages[page_index];
  u32 carried = Text(batch.open_pages[page_index].values).begin, starts = 0;
  for (u32 first = 0; first < page.text_tiles; first += WARP) {
    u32 own = first + lane();
    bool exists = own < page.text_tiles;
    TextTile* stored = batch.text_tiles + page.first_text_tile + own;
    TextTile tile = exists ? *stored : TextTile{};
    for (;;) {
      u32 reached = max(from_previous_lane(warp_scan(tile.exit, Max{}), 0u), carried);
      u32 wrong = ballot(exists && tile.entry != (reached / TEXT_TILE == own ? reached : NONE));
      if (!wrong) break;
      u32 owner = __ffs(wrong) - 1;
      TextTile redone = mark_tile(batch, page_index, page.first_text_tile + first + owner, true,
                                  from_lane(reached, owner));
      if (lane() == owner) tile = redone;
    }
    u32 through = warp_scan(tile.starts);
    if (exists) stored->starts = starts + through - tile.starts;
    starts += from_lane(through, WARP - 1);
    carried = max(carried, warp_reduce(tile.exit, Max{}));
  }
  if (!lane()) batch.open_pages[page_index].available = min(starts - 1, page.entries);
}

KERNEL(TILE_THREADS) list_strings(Batch batch) {
  u32 index = warp_in_grid();
  if (index >= batch.text_tile_count) return;
  const TextTile tile = batch.text_tiles[index];
  const Page& page = batch.pages[tile.page];
  const OpenPage& open = batch.open_pages[tile.page];
  // Gathered here first, since each lane's few would be a store to a sector of their own.
  __shared__ u16 listed[TILE_WARPS][TEXT_TILE / 4];
  u16* own = listed[warp_in_block()];
  uint4 marks = reinterpret_cast<uint4*>(batch.text_marks)[usize(index) * WARP + lane()];
  u32 words[] = {marks.x, marks.y, marks.z, marks.w};
  u32 count = __popc(marks.x) + __popc(marks.y) + __popc(marks.z) + __popc(marks.w);
  u32 through = warp_scan(count), next = through - count;
#pragma unroll
  for (u32 i = 0; i < 4; i++) {
    for (u32 left = words[i]; left; left &= left - 1) {
      own[next++] = lane() * ROW + i * 32 + __ffs(left) - 1;
    }
  }
  __syncwarp();
  u32* starts = global(string_starts(page));
  u32 text = (index - page.first_text_tile) * TEXT_TILE + 4 - Text(open.values).begin;
  u32 end = min(tile.starts + from_lane(through, WARP - 1), open.available + 1);
  for (u32 string = tile.starts + lane(); string < end; string += WARP) {
    starts[string] = text + own[string - tile.starts];
  }
}
