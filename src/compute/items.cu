// A thread takes one item and finds its list by binary search, so that a long list is spread like
// any other. Bound by those reads, which neighbours share.
#include "items_tables.cuh"
#include "values.cuh"

KERNEL(ROW_THREADS) find_lists(FindLists job) {
  u32 item = own_row();
  u32 row = last_at_most(job.rows, job.first + item,
                         [&](u32 i) { return integer_at(job.lists.offsets, i); });
  if (item < job.items) job.found[item] = row;
  store_bit(job.is_kept, item, job.items, is_set(job.lists.validity, row));
}
