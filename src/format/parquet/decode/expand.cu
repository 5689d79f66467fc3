// Writes a tile's values to their slots in Arrow's layout.
//
// A warp takes a tile, 32 entries at a time, with a lane for each. Popcounts of the tile's masks
// give an entry's slot and the place of its value, so nulls and row selections need no pass of
// their own. A lane loads several values before it stores any. Memory bandwidth bounds it.
//
// Dictionary pages go through the same kernel first, so the pages that index them only gather.
#include "convert.cuh"
#include "runs.cuh"

// The masks of 32 entries, and where their slots and stored values start in the tile's.
struct alignas(16) Group {
  u32 slots, stored, first_slot, first_stored;
};

struct Expansion {
  const Tile& tile;
  const Group* groups;
  Group own;
  u32 first_slot;    // In the output.
  u32 first_stored;  // In the page.
  u32 stored, slot_count;
  u8* out;
  u32* unpacked;

  // Gives each selected entry `load(index among the tile's stored values)`, or zero if it is null.
  // The warp calls `prepare(first, end)` before it loads the values in that range.
  template <class T, class Load, class Prepare>
  DEVICE void write(Load load, Prepare prepare) const {
    constexpr u32 BATCH = sizeof(T) <= 8 ? 4 : 32 / sizeof(T), STEP = 4 * WARP;
    T* slots = reinterpret_cast<T*>(out) + first_slot;
    u32 entries = tile.entries(), bit = 1u << lane();
    bool is_plain = stored == TILE && slot_count == TILE;
    for (u32 first = 0; first < entries; first += BATCH * WARP) {
      if (first % STEP == 0) {
        u32 end = first + STEP < TILE ? groups[(first + STEP) / WARP].first_stored : stored;
        prepare(groups[first / WARP].first_stored, end);
      }
      T values[BATCH];
      if (is_plain) {
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) values[i] = load(first + i * WARP + lane());
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) slots[first + i * WARP + lane()] = values[i];
        continue;
      }
      u32 places[BATCH];
#pragma unroll
      for (u32 i = 0; i < BATCH; i++) {
        Group group = groups[first / WARP + i];
        places[i] = group.slots & bit ? group.first_slot + __popc(group.slots & (bit - 1)) : ~0u;
        u32 index = group.first_stored + __popc(group.stored & (bit - 1));
        values[i] = group.slots & group.stored & bit ? load(index) : T{};
      }
#pragma unroll
      for (u32 i = 0; i < BATCH; i++) {
        if (places[i] != ~0u) slots[places[i]] = values[i];
      }
    }
  }

  template <class T, class Load>
  DEVICE void write(Load load) const {
    write<T>(load, [](u32, u32) {});
  }

  // The same for values of any width, with a lane for each byte. `find` gives a value's address.
  template <class Find>
  DEVICE void write_bytes(u32 width, Find find) const {
    for (u32 i = 0; i * WARP < tile.entries(); i++) {
      Group group = groups[i];
      for (u32 at = lane(); at < WARP * width; at += WARP) {
        u32 bit = 1u << at / width, byte = at % width;
        if (!(group.slots & bit)) continue;
        usize slot = first_slot + group.first_slot + __popc(group.slots & (bit - 1));
        u32 index = group.first_stored + __popc(group.stored & (bit - 1));
        out[slot * width + byte] = group.stored & bit ? __ldg(find(index) + byte) : 0;
      }
    }
  }

  // Calls `use` with a value of the type that is as wide as the output's.
  template <class Use>
  DEVICE void with_type(Use use) const {
    switch (tile.leaf.width) {
      case 1:
        return use(u8{});
      case 2:
        return use(u16{});
      case 4:
        return use(Words<1>{});
      case 8:
        return use(Words<2>{});
      case 16:
        return use(Words<4>{});
      default:
        return use(Words<8>{});
    }
  }

  // For a tile of nulls, whose page may hold nothing that can be read.
  DEVICE void clear() const {
    u32 width = tile.leaf.width, slots = slot_count;
    u8* bytes = out + usize(first_slot) * width;
    if (width % 4) {
      for (u32 at = lane(); at < slots * width; at += WARP) bytes[at] = 0;
    } else {
      for (u32 at = lane(); at < slots * width / 4; at += WARP)
        reinterpret_cast<u32*>(bytes)[at] = 0;
    }
  }

  DEVICE void merge(u32* bitmap, u32 bits) const {
    merge_bits(bitmap, first_slot + own.first_slot, extract_bits(bits, own.slots));
  }

  DEVICE void unpack() const {
    Checkpoint checkpoint = tile.page_tiles()[first_stored / TILE].values;
    unpack_runs(tile.open.values, checkpoint, first_stored, stored, ~0u, unpacked);
  }

  DEVICE void booleans() const {
    u32 bits = 0;
    if (tile.page.encoding == Encoding::Rle) {
      unpack();
      u32 word = 0;
      for (u32 i = 0; i * WARP < stored; i++) {
        u32 packed = ballot(i * WARP + lane() < stored && unpacked[i * WARP + lane()]);
        if (lane() == i) word = packed;
      }
      u32 low = own.first_stored / WARP;
      bits = __funnelshift_r(from_lane(word, low), from_lane(word, low + 1), own.first_stored);
    } else if (own.stored) {
      bits = load_bits(global(tile.open.values.bytes), u64(first_stored) + own.first_stored);
    }
    merge(reinterpret_cast<u32*>(out), deposit_bits(bits, own.stored));
  }

  DEVICE void gather() const {
    unpack();
    u32 size = tile.page.dictionary_entries, highest = 0, width = tile.leaf.width;
    const u8* dictionary = global(tile.page.scratch);
    if (!size) return tile.fail(Fault::DictionaryIndex);
    auto code = [&](u32 index) {
      highest = max(highest, unpacked[index]);
      return min(unpacked[index], size - 1);
    };
    if (tile.leaf.conversion == Conversion::Bytes) {
      write_bytes(width, [&](u32 index) { return dictionary + usize(code(index)) * width; });
    } else {
      with_type([&](auto type) {
        using T = decltype(type);
        write<T>([&](u32 index) { return reinterpret_cast<const T*>(dictionary)[code(index)]; });
      });
    }
    if (highest >= size) tile.fail(Fault::DictionaryIndex);
  }

  DEVICE const u8* plain_values() const {
    switch (tile.page.encoding) {
      case Encoding::Delta:
      case Encoding::StreamSplit:
        return global(tile.page.scratch);
      case Encoding::DeltaPrefix:
        return tile.batch.rebuilt + tile.open.rebuilt_at;
      default:
        return global(tile.open.values.bytes);
    }
  }

  DEVICE void fixed_width() const {
    u32 size = tile.leaf.stored_width, parameter = tile.leaf.parameter;
    const u8* values = plain_values() + usize(first_stored) * size;
    auto at = [=](u32 index) { return values + index * size; };
    switch (tile.leaf.conversion) {
      case Conversion::LittleEndian:
        return with_type([&](auto type) {
          using T = decltype(type);
          write<T>([=](u32 index) { return from_little_endian<T>(at(index) + parameter, size); });
        });
      case Conversion::BigEndian:
        return with_type([&](auto type) {
          using T = decltype(type);
          if constexpr (sizeof(T) >= 4) {
            write<T>([=](u32 index) { return from_big_endian<T>(at(index), size); });
          }
        });
      case Conversion::DaysToMillis:
        return write<Words<2>>(
            [=](u32 index) { return from_u64(i32(load_u32(at(index))) * 86400000ll); });
      case Conversion::Int96:
        return write<Words<2>>(
            [=](u32 index) { return from_u64(from_int96(at(index), parameter)); });
      default:
        return write_bytes(size, at);
    }
  }

  DEVICE void byte_arrays() const {
    const u8* text = plain_values();
    const u32* listed = global(string_starts(tile.page)) + first_stored;
    u32 *starts = unpacked, gap = tile.page.encoding == Encoding::Plain ? 4 : 0;
#pragma unroll 8
    for (u32 i = lane(); i <= stored; i += WARP) starts[i] = listed[i];
    __syncwarp();
    auto size = [=](u32 index) { return starts[index + 1] - starts[index] - gap; };

    if (tile.leaf.conversion == Conversion::BigEndian) {
      for (u32 i = lane(); i < stored; i += WARP) {
        if (size(i) > tile.leaf.width) tile.fail(Fault::DecimalLength);
      }
      return with_type([&](auto type) {
        using T = decltype(type);
        if constexpr (sizeof(T) >= 4) {
          write<T>(
              [=](u32 index) { return from_big_endian<T>(text + starts[index], size(index)); });
        }
      });
    }
    // Checked a few at a time, so that the text is still in the cache when its views are made.
    auto check = [&](u32 begin, u32 end) {
      constexpr u32 LONG = 256;
      if (tile.leaf.conversion != Conversion::TextView || begin == end) return;
      if (is_ascii(text + starts[begin], starts[end] - starts[begin] - gap)) return;
      bool is_valid = true;
      for (u32 first = begin; first < end; first += WARP) {
        u32 own = min(first + lane(), end), own_size = own < end ? size(own) : 0;
        if (own_size < LONG) is_valid &= is_utf8(text + starts[own], own_size);
        for (u32 left = ballot(own_size >= LONG); left; left &= left - 1) {
          u32 string = first + __ffs(left) - 1;
          is_valid &= is_long_utf8(text + starts[string], size(string));
        }
      }
      if (!is_valid) tile.fail(Fault::Utf8);
    };
    // Text that lies in no window is empty.
    u32 window = 0, offset = 0;
    for (u32 i = 0; i < tile.batch.window_count; i++) {
      usize into = text - tile.batch.windows[i].start;
      if (into < min(tile.batch.windows[i].size, WINDOW_STRIDE)) window = i, offset = into;
    }
    write<View>(
        [=](u32 index) {
          return make_view(text + starts[index], size(index), window, offset + starts[index]);
        },
        check);
  }
};

KERNEL(TILE_THREADS, 5) expand_tiles(Batch batch) {
  __shared__ Group groups[TILE_WARPS][WARP];
  __shared__ u32 unpacked[TILE_WARPS][TILE + 1];
  if (Tile::of_warp(batch) >= batch.end_tile) return;
  Tile tile(batch, Tile::of_warp(batch));
  if (tile.leaf.conversion == Conversion::Nothing) return;

  Masks masks = {tile.present(), tile.present()};
  Output output = {tile.page.scratch};
  u32 first_slot = tile.first_entry(), first_stored = first_slot;
  if (!tile.page.is_dictionary) {
    if (!batch.tiles[tile.index].is_full) masks = batch.masks[usize(tile.index) * WARP + lane()];
    output = batch.outputs[tile.page.leaf];
    first_slot = tile.count(SLOTS + tile.leaf.max_repetition);
    first_stored = tile.count_in_page(STORED);
  }
  u32 both = __popc(masks.slots) << 16 | __popc(masks.stored), through = warp_scan(both);
  u32 totals = from_lane(through, WARP - 1), before = through - both, stored = totals & 0xFFFF;
  if (!(totals >> 16)) return;
  if (first_stored + stored > tile.open.available) return tile.fail(Fault::ValuesCutShort);
  Group own = {masks.slots, masks.stored, before >> 16, before & 0xFFFF};
  groups[warp_in_block()][lane()] = own;
  __syncwarp();

  Expansion expansion = {tile,
                         groups[warp_in_block()],
                         own,
                         first_slot,
                         first_stored,
                         stored,
                         totals >> 16,
                         global(output.values),
                         unpacked[warp_in_block()]};
  if (output.validity) expansion.merge(output.validity, masks.stored);
  if (tile.leaf.conversion == Conversion::Bit) {
    if (stored) expansion.booleans();
  } else if (!stored) {
    expansion.clear();
  } else if (tile.page.encoding == Encoding::Dictionary) {
    expansion.gather();
  } else if (tile.leaf.is_byte_array) {
    expansion.byte_arrays();
  } else {
    expansion.fixed_width();
  }
}
