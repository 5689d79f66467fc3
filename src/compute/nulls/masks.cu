// A warp ANDs a few words a lane of all one segment's masks, and adds their nulls to its count.
// Long masks are bound by memory, and short ones by the latency of finding them.
#include "column.cuh"
#include "masks_tables.cuh"
#include "warp.cuh"

KERNEL(THREADS) and_masks(AndMasks job) {
  if (warp_in_grid() >= job.warps) return;
  u32 index = last_at_most(job.segment_count, warp_in_grid(),
                           [&](u32 i) { return job.segments[i].first_warp; });
  Segment segment = job.segments[index];
  u32 first = (warp_in_grid() - segment.first_warp) * WARP * PER_THREAD + lane();
  u32 last = (segment.len - 1) / 32, words[PER_THREAD];
#pragma unroll
  for (u32 i = 0; i < PER_THREAD; i++) words[i] = ~0u;
#pragma unroll 4
  for (u32 next = 0; next < segment.mask_count; next++) {
    Bits mask = job.masks[segment.first_mask + next];
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++) {
      words[i] &= load_bits(global(mask.bytes), mask.first + 32 * min(first + i * WARP, last));
    }
  }
  u32 nulls = 0;
#pragma unroll
  for (u32 i = 0; i < PER_THREAD; i++) {
    u32 word = first + i * WARP;
    if (word > last) break;
    job.out[segment.first_word + word] = words[i];
    nulls += __popc(~words[i] & low_bits(segment.len - 32 * word));
  }
  nulls = warp_reduce(nulls);
  if (lane() == 0 && nulls) atomicAdd(job.null_counts + index, nulls);
}
