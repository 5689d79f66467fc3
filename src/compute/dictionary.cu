// A thread takes one key, and a warp writes one word of the validity. Bound by the stores.
#include "dictionary_tables.cuh"
#include "values.cuh"

KERNEL(ROW_THREADS) list_keys(Lookup job) {
  u32 row = own_row();
  bool has_key = row < job.rows && is_set(job.has_key, row);
  u32 key = has_key ? integer_at(job.keys, row) : 0;
  if (row < job.rows) job.indices[row] = key;
  store_bit(job.validity, row, job.rows, has_key && is_set(job.has_value, key));
}
