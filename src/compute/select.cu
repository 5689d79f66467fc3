// Turns masks into lists of rows, and back. To select, a thread takes 32 rows of the mask and a
// block one tile of them; a warp then writes the rows of one word at a time, so that stores are
// coalesced. Those stores are the bound.
#include "block.cuh"
#include "select_tables.cuh"
#include "values.cuh"

DEVICE u32 word_of(Bits bits, u32 first) {
  return bits.bytes ? load_bits(global(bits.bytes), bits.first + first) : ~0u;
}

DEVICE u32 own_word(const Select& job) {
  u32 first = own_row() * 32;
  if (first >= job.rows) return 0;
  u32 bits = word_of(job.bits, first), present = low_bits(min(job.rows - first, 32u));
  return (job.wanted ? bits : ~bits) & word_of(job.validity, first) & present;
}

KERNEL(ROW_THREADS) count_selected(Select job) {
  u32 total = block_prefix_sum(u32(__popc(own_word(job)))).total;
  if (threadIdx.x == 0) job.counts[blockIdx.x] = total;
}

KERNEL(ROW_THREADS) list_selected(Select job) {
  u32 word = own_word(job);
  u32 start = job.counts[blockIdx.x] + block_prefix_sum(u32(__popc(word))).before;
  for (u32 owners = ballot(word != 0); owners; owners &= owners - 1) {
    u32 owner = __ffs(owners) - 1, bits = from_lane(word, owner);
    u32 at = from_lane(start, owner) + __popc(bits & lanes_below());
    if (bits >> lane() & 1) job.indices[at] = (own_row() - lane() + owner) * 32 + lane();
  }
}

// A thread for each index. Looking first spares the atomics of a row that is listed many times.
KERNEL(ROW_THREADS) mark_rows(Mark job) {
  if (own_row() >= job.count) return;
  u32 row = job.indices[own_row()], bit = 1u << row % 32;
  u32* word = job.bitmap + row / 32;
  if (!(*static_cast<volatile u32*>(word) & bit)) atomicOr(word, bit);
}
