// A thread hashes one row, key after key. Fixed-width keys are bound by memory, and strings by
// the latency of their loads: a string's hash is serial, so a warp waits for its longest.
#include "foldhash.cuh"

DEVICE u64 combine(u64 left, u64 right) { return (17 * 37 + left) * 37 + right; }

DEVICE u64 hash_string(const Key& key, u32 row, u64 state) {
  const u8* bytes;
  u64 size;
  if (key.views) {
    const uint4* slot = reinterpret_cast<const uint4*>(global(key.views)) + row;
    uint4 view = *slot;
    size = view.x;
    if (size <= 12 && key.rule == Rule::View) {
      return mix(state, view.x | u64(view.y) << 32, view.z | u64(view.w) << 32);
    }
    bytes = size <= 12 ? reinterpret_cast<const u8*>(slot) + 4 : key.buffers[view.z] + view.w;
  } else {
    Range range = range_at(key.integers, key.size, row);
    bytes = key.bytes + range.start, size = range.size;
  }
  // Text is closed by a byte that it cannot hold, and other bytes by their count.
  return mix(mix_bytes(state, global(bytes), size), key.rule == Rule::Text ? 0xff : size);
}

// The hash of a key's value, continuing from `seed`.
DEVICE u64 hash_value(const Key& key, u32 row, u64 seed) {
  u64 state = UNSEEDED ^ seed;
  switch (key.rule) {
    case Rule::Null:
      return mix(state, 1);
    case Rule::Boolean:
      return mix(state, is_set(key.bits, row));
    case Rule::Integer:
      return mix(state, integer_at(key.integers, row));
    case Rule::WideInteger:
      for (u32 at = 0; at < key.size; at += 16) {
        Chunk half = *reinterpret_cast<const Chunk*>(global(key.bytes) + u64(row) * key.size + at);
        state = mix(state, half.low, half.high);
      }
      return state;
    case Rule::Float:
    case Rule::LaterFloat: {
      u32 size = key.integers.width;
      u64 bits = integer_at(key.integers, row);
      if (bits == u64(1) << (8 * size - 1)) bits = 0;
      if (key.rule == Rule::Float) return mix(state, bits);
      if (size == 2) return mix_ends(state, size, u8(bits), (bits >> 8) * 0x101);
      return mix_ends(state, size, bits, bits);
    }
    case Rule::Dictionary:
      return key.hashes[integer_at(key.integers, row)];
    case Rule::Items: {
      Range items = range_at(key.integers, key.size, row);
      for (u64 i = 0; i < items.size; i++) seed = combine(seed, key.hashes[items.start + i]);
      return seed;
    }
    default:
      return hash_string(key, row, state);
  }
}

KERNEL(HASH_THREADS, SM_THREADS / HASH_THREADS) hash_rows(HashRows job) {
  u32 row = blockIdx.x * HASH_THREADS + threadIdx.x;
  if (row >= job.rows) return;
  u64 hash = job.earlier ? job.earlier[row] : 0;
  for (u32 index = 0; index < job.key_count; index++) {
    const Key& key = job.keys[index];
    if (!is_set(key.validity, row)) continue;
    if (key.rule == Rule::Dictionary && !is_set(key.bits, integer_at(key.integers, row))) continue;
    u64 own = hash_value(key, row, key.is_combined ? 0 : hash);
    hash = key.is_combined ? combine(own, hash) : own;
  }
  if (job.ids) {
    u32 id[1];
    take_remainders({hash}, job.partitions, id);
    job.ids[row] = id[0];
  } else {
    job.hashes[row] = hash;
  }
}
