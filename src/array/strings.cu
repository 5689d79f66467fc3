// A warp packs a tile of strings, 32 at a time, with one lane for each byte of output: a lane finds
// its string by a binary search among the others. The link to the host is far slower than this.
#include "strings_tables.cuh"
#include "warp.cuh"

KERNEL(PACK_THREADS) pack_strings(Pack job) {
  u32 first = warp_in_grid() * PACK_TILE;
  if (first >= job.count) return;
  u8* out = job.out + job.tile_starts[warp_in_grid()];
  for (u32 group = first; group < min(first + PACK_TILE, job.count); group += WARP) {
    const uint4* slot = reinterpret_cast<const uint4*>(job.views) + group + lane();
    uint4 view = group + lane() < job.count ? *slot : uint4{};
    u32 size = view.x >= job.shortest ? view.x : 0;
    const u8* bytes =
        view.x <= 12 ? reinterpret_cast<const u8*>(slot) + 4 : job.data[view.z] + view.w;
    u32 start = warp_scan(size) - size;
    u32 total = from_lane(start + size, WARP - 1);
    u64 origin = reinterpret_cast<u64>(bytes) - start;
    for (u32 round = 0; round < total; round += WARP) {
      u32 at = round + lane();
      u32 owner = last_at_most(WARP, at, [&](u32 other) { return from_lane(start, other); });
      u64 source = from_lane(origin, owner) + at;
      if (at < total) out[at] = *reinterpret_cast<const u8*>(source);
    }
    out += total;
  }
}
