// The steps around the executor that are the same for every codec.
#include "tiles.cuh"

// A warp copies a tile that lies within one literal. Bound by memory.
KERNEL(COPY_THREADS) copy_tiles(Batch batch) {
  if (warp_in_grid() >= batch.tile_count) return;
  TileCopy copy = batch.copies[warp_in_grid()];
  const u32* words = word_holding(copy.from);
  u32 shift = bit_in_word(copy.from);
#pragma unroll 4
  for (u32 at = lane() * 4; at * 4 < copy.len; at += WARP * 4) {
    u32 a = __ldg(words + at), b = __ldg(words + at + 1), c = __ldg(words + at + 2);
    u32 d = __ldg(words + at + 3), e = __ldg(words + at + 4);
    reinterpret_cast<uint4*>(global(copy.to))[at / 4] = {
        __funnelshift_r(a, b, shift), __funnelshift_r(b, c, shift), __funnelshift_r(c, d, shift),
        __funnelshift_r(d, e, shift)};
  }
}

// Turns the symbols of deferred pages into bytes. A block takes a tile, and a thread follows four
// references at a time. It writes back what it finds, which keeps later chains short; a reader may
// see the old symbol or the new, as both lead to the same byte. Bound by memory.
KERNEL(SETTLE_THREADS) settle_symbols(Batch batch) {
  u32 page = last_at_most(batch.page_count, blockIdx.x,
                          [&](u32 at) { return batch.firsts[at].deferred_tile; });
  if (batch.progress[page].is_faulty) return;
  Extent extent =
      tile_extent(blockIdx.x - batch.firsts[page].deferred_tile, batch.pages[page].output_len);
  u32* symbols = reinterpret_cast<u32*>(global(symbols_of(batch, page)));
  u8* output = global(batch.pages[page].output);
  for (u32 at = extent.begin + 4 * threadIdx.x; at < extent.end; at += 4 * SETTLE_THREADS) {
    uint4& stored = *reinterpret_cast<uint4*>(symbols + at);
    uint4 own = stored;
    if (at + 1 >= extent.end) own.y = 0;
    if (at + 2 >= extent.end) own.z = 0;
    if (at + 3 >= extent.end) own.w = 0;
    auto is_settled = [&] { return (own.x | own.y | own.z | own.w) < REFERENCE; };
    auto follow = [&](u32 symbol) {
      return symbol < REFERENCE ? symbol : symbols[symbol - REFERENCE];
    };
    if (!is_settled()) {
      do {
        own = {follow(own.x), follow(own.y), follow(own.z), follow(own.w)};
      } while (!is_settled());
      stored = own;
    }
    *reinterpret_cast<u32*>(output + at) = own.x | own.y << 8 | own.z << 16 | own.w << 24;
  }
}
