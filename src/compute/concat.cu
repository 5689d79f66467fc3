// A block copies a tile of one column of one batch, with a thread for each row and a warp for each
// word of a bitmap. Bound by memory, except for long strings, which a thread copies byte by byte.
#include "block.cuh"
#include "concat_tables.cuh"
#include "values.cuh"

DEVICE const Piece& own_piece(const Concat& job) {
  return job.pieces[last_at_most(job.count, blockIdx.x,
                                 [&](u32 i) { return job.pieces[i].first_block; })];
}

DEVICE u32 row_in(const Piece& piece) { return own_row() - piece.first_block * ROW_THREADS; }

DEVICE Text own_text(const Piece& piece) {
  u32 row = row_in(piece);
  bool has_text = is_text(piece.from) && row < piece.rows && is_set(piece.from.validity, row);
  return has_text ? text_at(piece.from, row) : Text{};
}

DEVICE u64 bytes_outside_view(Text text) { return text.size > 12 ? text.size : 0; }

KERNEL(ROW_THREADS) measure_text(Concat job) {
  u64 total = block_prefix_sum(bytes_outside_view(own_text(own_piece(job)))).total;
  if (threadIdx.x == 0) job.text_starts[blockIdx.x] = total;
}

DEVICE void copy_bits(const Piece& piece, Bits from, u32* to) {
  u32 row = row_in(piece), word = ballot(row < piece.rows && is_set(from, row));
  if (lane() == 0) merge_bits(to, piece.first_row + row, word);
}

KERNEL(ROW_THREADS) copy_pieces(Concat job) {
  Piece piece = own_piece(job);
  u32 row = row_in(piece), width = piece.from.width;
  u64 place = piece.first_row + row;
  if (piece.validity) copy_bits(piece, piece.from.validity, piece.validity);
  if (piece.from.kind == Kind::Bit) {
    copy_bits(piece, piece.from.slots, reinterpret_cast<u32*>(piece.slots));
  } else if (is_text(piece.from)) {
    Text text = own_text(piece);
    u64 size = bytes_outside_view(text);
    u64 start = job.text_starts[blockIdx.x] + block_prefix_sum(size).before;
    for (u32 at = 0; at < size; at++) job.text[start + at] = text.bytes[at];
    Text moved = text_within(job.text, start, text.size);
    moved.bytes = text.bytes;
    if (row < piece.rows) reinterpret_cast<uint4*>(piece.slots)[place] = view_of(moved);
  } else if (row < piece.rows && width) {
    u32 unit = min(width & -width, 16u), units = width / unit;
    as_elements(piece.from.slots.bytes, unit, [&](auto* from) {
      auto* to = reinterpret_cast<decltype(from)>(piece.slots);
      for (u32 i = 0; i < units; i++) to[place * units + i] = from[u64(row) * units + i];
    });
  }
}
