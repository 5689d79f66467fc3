// A warp writes PACK_BYTES of output. It starts from the tile of strings that holds its first byte,
// and takes 32 strings at a time with one lane for each byte: a lane finds its string by a binary
// search among the others. The link to the host is far slower than this.
#include "strings_tables.cuh"
#include "warp.cuh"

KERNEL(PACK_THREADS) pack_strings(Pack job) {
  u32 done = warp_in_grid() * PACK_BYTES, end = min(done + PACK_BYTES, job.bytes);
  while (done < end) {
    // Searching again for each tile skips those that have nothing to pack.
    u32 tiles = div_ceil(job.count, PACK_TILE);
    u32 tile = last_at_most(tiles, done, [&](u32 other) { return job.tile_starts[other]; });
    u32 reached = job.tile_starts[tile];
    for (u32 row = tile * PACK_TILE + lane(); row < (tile + 1) * PACK_TILE; row += WARP) {
      const uint4* slot = reinterpret_cast<const uint4*>(job.views) + row;
      uint4 view = row < job.count ? *slot : uint4{};
      u32 size = view.x >= job.shortest ? view.x : 0;
      const u8* bytes =
          view.x <= 12 ? reinterpret_cast<const u8*>(slot) + 4 : job.data[view.z] + view.w;
      u32 start = reached + warp_scan(size) - size;
      reached = min(from_lane(start + size, WARP - 1), end);
      u64 origin = reinterpret_cast<u64>(bytes) - start;
      while (done < reached) {
        u32 at = done + lane();
        u32 owner = last_at_most(WARP, at, [&](u32 other) { return from_lane(start, other); });
        const u8* source = reinterpret_cast<const u8*>(from_lane(origin, owner));
        // A string that all lanes are in is copied to its end.
        done = min(max(done + WARP, from_lane(from_lane(start + size, owner), 0)), reached);
        for (; at < done; at += WARP) job.out[at] = source[at];
      }
    }
  }
}
