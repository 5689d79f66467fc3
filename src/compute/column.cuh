// Reads what column.rs describes, and strings.
#pragma once
#include "bits.cuh"
#include "column_tables.cuh"
#include "ptx.cuh"

// The threads that an SM is sure to hold. A kernel that waits on scattered
// loads asks for them all, and gives up registers for it.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr u32 SM_THREADS = 2048;
#else
constexpr u32 SM_THREADS = 1024;
#endif

DEVICE bool is_set(Bits bits, u32 row) {
  return !bits.bytes || test_bit(global(bits.bytes), bits.first + row);
}

// Calls `work` with `bytes` as a pointer to elements of `width` bytes: 1, 2, 4 or 8.
template <class Work>
DEVICE auto as_integers(u8* bytes, u32 width, Work work) {
  bytes = global(bytes);
  if (width == 8) return work(reinterpret_cast<u64*>(bytes));
  if (width == 4) return work(reinterpret_cast<u32*>(bytes));
  if (width == 2) return work(reinterpret_cast<u16*>(bytes));
  return work(bytes);
}

// The same, where `width` may also be 16.
template <class Work>
DEVICE void as_elements(u8* bytes, u32 width, Work work) {
  if (width == 16) return work(reinterpret_cast<uint4*>(global(bytes)));
  as_integers(bytes, width, work);
}

DEVICE u64 integer_at(Integers integers, u32 row) {
  return as_integers(integers.bytes, integers.width, [&](auto* all) { return u64(all[row]); });
}

struct Range {
  u64 start, size;
};

// Where a row's bytes or items are: between two offsets, or `size` to a row if there are none.
DEVICE Range range_at(Integers offsets, u32 size, u32 row) {
  auto between = [&](auto* all) {
    return Range{global(all)[row], global(all)[row + 1] - global(all)[row]};
  };
  if (offsets.width == 4) return between(reinterpret_cast<const u32*>(offsets.bytes));
  if (offsets.width == 8) return between(reinterpret_cast<const u64*>(offsets.bytes));
  return {u64(row) * size, size};
}

struct alignas(16) Chunk {
  u64 low, high;

  DEVICE u8 operator[](u32 i) const { return (i < 8 ? low : high) >> i % 8 * 8; }
};

// The 8 bytes that start `skew` bytes into `low`, where `skew` is below 8.
DEVICE u64 join_words(u64 low, u64 high, u32 skew) {
  bool is_late = skew >= 4;
  u32 first = is_late ? low >> 32 : low, second = is_late ? high : low >> 32,
      third = is_late ? high >> 32 : high;
  return __funnelshift_r(first, second, 8 * skew) | u64(__funnelshift_r(second, third, 8 * skew))
                                                        << 32;
}

// The 16 bytes at `bytes`, of which only those from `from` to `to` need exist and are meaningful.
DEVICE Chunk load_chunk(const u8* bytes, u32 from = 0, u32 to = 16) {
  u32 skew = u32(reinterpret_cast<u64>(bytes)) & 7;
  const u64* words = global(reinterpret_cast<const u64*>(bytes - skew));
  from += skew, to += skew;
  u64 first = from < 8 ? words[0] : 0;
  u64 second = from < 16 && to > 8 ? words[1] : 0;
  u64 third = to > 16 ? words[2] : 0;
  return {join_words(first, second, skew), join_words(second, third, skew)};
}
