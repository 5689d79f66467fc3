// A block copies a tile of one piece of one column, with a thread for each of several rows and a
// warp for each word of a bitmap. Bound by memory, except for long strings, which a thread copies
// a word at a time.
#include "block.cuh"
#include "concat_tables.cuh"
#include "values.cuh"

DEVICE Piece own_piece(const Concat& job) {
  return job.pieces[last_at_most(job.count, blockIdx.x,
                                 [&](u32 i) { return job.pieces[i].first_block; })];
}

DEVICE u32 row_in(const Piece& piece, u32 turn) {
  return (blockIdx.x - piece.first_block) * TILE_ROWS + turn * ROW_THREADS + threadIdx.x;
}

// How many of a thread's turns have a row for any thread of the block.
DEVICE u32 turns_in(const Piece& piece) {
  u32 left = piece.rows - (blockIdx.x - piece.first_block) * TILE_ROWS;
  return min(ROWS_PER_THREAD, div_ceil(left, ROW_THREADS));
}

DEVICE Text text_in(const Piece& piece, u32 row) {
  bool has_text = is_text(piece.from) && row < piece.rows && is_set(piece.from.validity, row);
  return has_text ? text_at(piece.from, row) : Text{};
}

// Each string starts on a word.
DEVICE u64 bytes_outside_view(Text text) { return text.size > 12 ? (text.size + 7) & ~7u : 0; }

DEVICE void copy_words(Text text, u64* to, u32 count) {
  constexpr u32 AT_ONCE = 4;
  for (u32 first = 0; first < count; first += AT_ONCE) {
    u64 words[AT_ONCE];
#pragma unroll
    for (u32 i = 0; i < AT_ONCE; i++) words[i] = word_at(text, 8 * (first + i));
#pragma unroll
    for (u32 i = 0; i < AT_ONCE; i++) {
      if (first + i < count) to[first + i] = words[i];
    }
  }
}

KERNEL(ROW_THREADS) measure_text(Concat job) {
  Piece piece = own_piece(job);
  u64 size = 0;
  for (u32 turn = 0; turn < turns_in(piece); turn++)
    size += bytes_outside_view(text_in(piece, row_in(piece, turn)));
  u64 total = block_prefix_sum(size).total;
  if (threadIdx.x == 0) job.text_starts[blockIdx.x] = total;
}

DEVICE void copy_bits(const Piece& piece, Bits from, u32* to) {
  for (u32 turn = 0; turn < turns_in(piece); turn++) {
    u32 row = row_in(piece, turn), word = ballot(row < piece.rows && is_set(from, row));
    if (lane() == 0) merge_bits(to, piece.first_row + row, word);
  }
}

// Passes what `load` gives for each of the thread's rows to `store`, with the row's new place.
template <class Load, class Store>
DEVICE void copy_rows(const Piece& piece, Load load, Store store) {
  decltype(load(0)) loaded[ROWS_PER_THREAD];
#pragma unroll
  for (u32 turn = 0; turn < ROWS_PER_THREAD; turn++)
    loaded[turn] = load(min(row_in(piece, turn), piece.rows - 1));
#pragma unroll
  for (u32 turn = 0; turn < ROWS_PER_THREAD; turn++) {
    if (row_in(piece, turn) < piece.rows)
      store(piece.first_row + row_in(piece, turn), loaded[turn]);
  }
}

DEVICE void copy_views(const Concat& job, const Piece& piece) {
  u64 next = piece.text ? job.text_starts[blockIdx.x] : 0;
  for (u32 turn = 0; turn < turns_in(piece); turn++) {
    u32 row = row_in(piece, turn);
    Text text = text_in(piece, row);
    text.buffer += piece.first_buffer;
    if (piece.text) {
      u64 size = bytes_outside_view(text);
      Prefix<u64> sizes = block_prefix_sum(size);
      u64 start = next + sizes.before;
      next += sizes.total;
      copy_words(text, reinterpret_cast<u64*>(global(piece.text) + start), size / 8);
      Text moved = text_within(piece.text, start, text.size);
      text.buffer = moved.buffer, text.offset = moved.offset;
    }
    if (row < piece.rows)
      reinterpret_cast<uint4*>(global(piece.slots))[piece.first_row + row] = view_of(text);
  }
}

KERNEL(ROW_THREADS) copy_pieces(Concat job) {
  Piece piece = own_piece(job);
  u32 width = piece.from.width;
  if (piece.validity) copy_bits(piece, piece.from.validity, piece.validity);
  if (piece.from.kind == Kind::Bit) {
    copy_bits(piece, piece.from.slots, reinterpret_cast<u32*>(piece.slots));
  } else if (is_text(piece.from)) {
    copy_views(job, piece);
  } else if (width != piece.width) {
    // One of the two is at most 8 bytes wide.
    copy_rows(
        piece, [&](u32 row) { return i64(signed_at(piece.from, row)); },
        [&](u32 row, i64 value) { store_integer(piece.slots, piece.width, row, value); });
  } else if (width) {
    u32 unit = min(width & -width, 16u), units = width / unit;
    as_elements(piece.from.slots.bytes, unit, [&](auto* from) {
      auto* to = reinterpret_cast<decltype(from)>(global(piece.slots));
      for (u32 i = 0; i < units; i++) {
        copy_rows(
            piece, [&](u32 row) { return from[u64(row) * units + i]; },
            [&](u32 row, auto value) { to[u64(row) * units + i] = value; });
      }
    });
  }
}
