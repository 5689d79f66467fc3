// In every kernel a thread takes one row, and a warp shares what it found. All are bound by their
// scattered reads of keys.
#include "sort_tables.cuh"
#include "values.cuh"

DEVICE int compare_rows(const Ordering& order, u32 left_row, Keys others, u32 right_row) {
  for (u32 i = 0; i < order.keys.count; i++) {
    const Values &left = global(order.keys.columns)[i], &right = global(others.columns)[i];
    Direction direction = order.directions[i];
    bool has_left = is_set(left.validity, left_row), has_right = is_set(right.validity, right_row);
    if (has_left != has_right) return has_left == direction.nulls_first ? 1 : -1;
    int sign = has_left ? compare_values(left, left_row, right, right_row) : 0;
    if (sign) return direction.descending ? -sign : sign;
  }
  return 0;
}

KERNEL(ROW_THREADS) number_rows(Merge job) {
  if (own_row() < job.rows) job.to[own_row()] = own_row();
}

// Merges sorted runs in pairs: a row counts those of the other run that go before it.
KERNEL(ROW_THREADS) merge_runs(Merge job) {
  u32 at = own_row();
  if (at >= job.rows) return;
  u32 row = job.from[at], other = min((at ^ job.run) & ~(job.run - 1), job.rows);
  u32 low = 0, high = min(job.run, job.rows - other);
  // The earlier run wins ties, so the sort is stable.
  int limit = at & job.run ? 1 : 0;
  while (low < high) {
    u32 middle = (low + high) / 2;
    if (compare_rows(job.order, job.from[other + middle], job.order.keys, row) < limit) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  job.to[(at & ~job.run) + low] = row;
}

KERNEL(ROW_THREADS) mark_earlier(Cutoff job) {
  u32 row = own_row();
  bool is_compared = row < job.rows && job.cutoff.count;
  bool is_earlier = is_compared && compare_rows(job.order, row, job.cutoff, 0) < 0;
  store_bit(job.mask, row, job.rows, is_earlier || (job.stride && row % job.stride == 0));
}

// A word of the key, such that its words in turn, as unsigned numbers, ascend in the wanted order.
DEVICE u64 key_word(const Digits& job, u32 row) {
  bool is_valid = is_set(job.key.validity, row);
  if (job.word == Word::Validity) return is_valid == job.direction.nulls_first;
  u64 word = 0;
  if (is_valid && is_text(job.key)) {
    Text text = text_at(job.key, row);
    word = job.word == Word::Length ? text.size : big_endian(word_at(text, 8 * job.index));
  } else if (is_valid) {
    // Moving the least value to zero leaves the bytes above a narrow type's the same in every row.
    bool is_signed = job.key.kind == Kind::Signed || job.key.kind == Kind::Float;
    u128 bias = is_signed ? u128(1) << (8 * job.key.width - 1) : 0;
    word = (u128(number_at(job.key, row)) + bias) >> 64 * job.index;
  }
  return job.direction.descending ? ~word : word;
}

// Writes each byte of a key's word as a column, and notes the bits that are set and clear anywhere.
KERNEL(ROW_THREADS) split_words(Digits job) {
  u32 at = own_row();
  u64 word = key_word(job, job.order[min(at, job.rows - 1)]);
  for (u32 i = 0; i < 8 && at < job.rows; i++) job.digits[u64(i) * job.stride + at] = word >> 8 * i;
  for (u32 i = 0; i < 2; i++) {
    u64 bits = warp_reduce(i ? ~word : word, [](u64 left, u64 right) { return left | right; });
    u64* seen = job.seen_bits + i;
    if (lane() == 0 && bits & ~*static_cast<volatile u64*>(seen)) atomicOr(seen, bits);
  }
}
