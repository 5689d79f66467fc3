// A thread takes one row, and a whole warp copies each long string. All are bound by memory.
#include "block.cuh"
#include "convert_tables.cuh"
#include "values.cuh"

DEVICE void store_integer(Integers integers, u32 row, u64 value) {
  as_integers(integers.bytes, integers.width, [&](auto* all) { all[row] = value; });
}

DEVICE u64 derive(const Derive& job, u32 at) {
  if (job.formula == Formula::Position) return at;
  if (job.formula == Formula::Same) return integer_at(job.from, at);
  if (job.formula == Formula::ListSize) return range_at(job.from, 0, at).size;
  Range list = range_at(job.from, 0, at / job.list_size);
  return at % job.list_size < list.size ? list.start + at % job.list_size : 0;
}

KERNEL(ROW_THREADS) derive_integers(Derive job) {
  if (own_row() < job.count) store_integer(job.to, own_row(), derive(job, own_row()));
}

DEVICE Text own_text(const JoinStrings& job) {
  bool has_text = own_row() < job.rows && is_set(job.from.validity, own_row());
  return has_text ? text_at(job.from, own_row()) : Text{};
}

KERNEL(ROW_THREADS) measure_strings(JoinStrings job) {
  u64 total = block_prefix_sum(u64(own_text(job).size)).total;
  if (threadIdx.x == 0) job.starts[blockIdx.x] = total;
}

KERNEL(ROW_THREADS) join_strings(JoinStrings job) {
  Text text = own_text(job);
  u64 start = job.starts[blockIdx.x] + block_prefix_sum(u64(text.size)).before;
  if (own_row() <= job.rows) store_integer(job.offsets, own_row(), start);
  bool is_long = text.size > WARP;
  for (u32 at = 0; !is_long && at < text.size; at++) job.bytes[start + at] = text.bytes[at];
  for (u32 owners = ballot(is_long); owners; owners &= owners - 1) {
    u32 owner = __ffs(owners) - 1, size = from_lane(text.size, owner);
    auto* from = reinterpret_cast<const u8*>(from_lane(reinterpret_cast<u64>(text.bytes), owner));
    u8* to = job.bytes + from_lane(start, owner);
    for (u32 at = lane(); at < size; at += WARP) to[at] = from[at];
  }
}
