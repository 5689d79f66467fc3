// A hash table with linear probing. In every kernel a thread takes one row, and a warp writes one
// word of a mask. Keys are never written, so no thread waits for another. Bound by scattered reads:
// one of a slot, and one of each key where the hash agrees.
#include "hashed_tables.cuh"
#include "values.cuh"

constexpr u64 EMPTY = ~0ull;

DEVICE u64 mix(u64 hash, u64 word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15ull;
  hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93ull;
  return hash ^ hash >> 29;
}

DEVICE u64 hash_row(Keys keys, u32 row, bool& has_null) {
  u64 hash = 1;
  for (u32 i = 0; i < keys.count; i++) {
    const Values& key = global(keys.columns)[i];
    if (!is_set(key.validity, row)) {
      has_null = true;
      hash = mix(hash, 0x5851f42d4c957f2dull);
    } else if (is_text(key)) {
      Text text = text_at(key, row);
      hash += text.size;
      for (u32 at = 0; at == 0 || at < text.size; at += 8) hash = mix(hash, word_at(text, at));
    } else {
      i128 number = number_at(key, row);
      hash = mix(hash, u64(number));
      // Not by the width, which differs between the batches of one column.
      if (number != i64(number)) hash = mix(hash, u64(number >> 64));
    }
  }
  return hash;
}

// Whether the slot's `entry` has the key at `row` of `keys`.
DEVICE bool holds(const Table& table, u64 entry, u64 hash, Keys keys, u32 row) {
  if (u32(entry >> 32) != u32(hash)) return false;
  for (u32 i = 0; i < keys.count; i++) {
    const Values &ours = global(keys.columns)[i], &theirs = global(table.keys.columns)[i];
    bool is_valid = is_set(ours.validity, row);
    if (is_valid != is_set(theirs.validity, u32(entry))) return false;
    if (is_valid && compare_values(ours, row, theirs, u32(entry))) return false;
  }
  return true;
}

DEVICE u32 first_slot(const Table& table, u64 hash) { return __umulhi(hash >> 32, table.capacity); }
DEVICE u32 next_slot(const Table& table, u32 slot) {
  return slot + 1 < table.capacity ? slot + 1 : 0;
}

// A slot, once taken, only ever changes to an earlier row with the same key. So a stale
// read does no harm, and the rows of a few groups are served by their own SM's cache.
KERNEL(ROW_THREADS) insert_rows(Build job) {
  const Table& table = job.table;
  u32 row = own_row();
  if (row >= table.rows) return;
  bool has_null;
  u64 hash = hash_row(table.keys, row, has_null), own = hash << 32 | row;
  u32 slot = first_slot(table, hash);
  for (;; slot = next_slot(table, slot)) {
    u64 entry = table.slots[slot];
    if (entry == EMPTY) entry = atomicCAS(table.slots + slot, EMPTY, own);
    if (entry == EMPTY) break;
    if (!holds(table, entry, hash, table.keys, row)) continue;
    if (own < entry) atomicMin(table.slots + slot, own);
    break;
  }
  table.ids[row] = slot;
}

KERNEL(ROW_THREADS) find_first_rows(Build job) {
  const Table& table = job.table;
  u32 row = own_row(), first = 0;
  if (row < table.rows) table.ids[row] = first = u32(table.slots[table.ids[row]]);
  store_bit(job.is_first, row, table.rows, first == row);
}

KERNEL(ROW_THREADS) number_first_rows(Build job) {
  if (own_row() < job.groups) job.table.ids[job.first_rows[own_row()]] = own_row();
}

KERNEL(ROW_THREADS) number_other_rows(Build job) {
  u32 row = own_row(), *ids = job.table.ids;
  if (row < job.table.rows && !(job.is_first[row / 32] >> row % 32 & 1)) ids[row] = ids[ids[row]];
}

DEVICE u64 find_entry(const Find& job, u32 row) {
  bool has_null = false;
  u64 hash = hash_row(job.keys, row, has_null);
  if (has_null && !job.search.nulls_match) return EMPTY;
  for (u32 slot = first_slot(job.table, hash);; slot = next_slot(job.table, slot)) {
    u64 entry = job.table.slots[slot];
    if (entry == EMPTY || holds(job.table, entry, hash, job.keys, row)) return entry;
  }
}

KERNEL(ROW_THREADS) find_groups(Find job) {
  u32 row = own_row();
  const Search& search = job.search;
  u64 entry = row < search.rows ? find_entry(job, row) : EMPTY;
  if (entry != EMPTY)
    search.groups[row] = search.is_unique ? u32(entry) : job.table.ids[u32(entry)];
  store_bit(search.is_found, row, search.rows, entry != EMPTY);
}
