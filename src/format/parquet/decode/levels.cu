// From repetition and definition levels to the shape of the arrays.
//
// An entry is a slot of the arrays within `depth` lists when it starts an element there and the
// lists around it are not empty. The slot is valid when the definition level reaches the array's
// own, so a null struct hides its fields without a pass for that.
//
// A warp takes a tile and a lane 32 entries, whose tests are bit masks. Instruction issue bounds
// it.
#include "block.cuh"
#include "runs.cuh"

constexpr u32 HIGHEST_LEVEL = 127;

// A lane's 32 levels, a byte each.
struct Levels {
  u32 words[8];

  DEVICE Levels(const Tile& tile, const Runs& runs, Checkpoint checkpoint, u32 throughout) {
    __shared__ uint4 unpacked[TILE_WARPS][TILE / 16];
    uint4* own = unpacked[warp_in_block()];
    uint4 low, high;
    if (runs.bytes) {
      unpack_runs(runs, checkpoint, tile.first_entry(), tile.entries(), HIGHEST_LEVEL,
                  reinterpret_cast<u8*>(own));
      low = own[2 * lane()], high = own[2 * lane() + 1];
      __syncwarp();
    } else {
      u32 four = throughout * 0x01010101;
      low = high = {four, four, four, four};
    }
    words[0] = low.x, words[1] = low.y, words[2] = low.z, words[3] = low.w;
    words[4] = high.x, words[5] = high.y, words[6] = high.z, words[7] = high.w;
  }

  DEVICE u32 at_least(u32 level) const {
    u32 mask = 0;
#pragma unroll
    for (u32 i = 0; i < 8; i++) {
      u32 tops = ((words[i] | 0x80808080) - level * 0x01010101) & 0x80808080;
      mask |= tops * 0x00204081 >> 28 << 4 * i;
    }
    return mask;
  }
};

// The number of set bits in the lower lanes' masks.
DEVICE u32 bits_before(u32 mask) { return warp_scan(u32(__popc(mask))) - __popc(mask); }

struct TileLevels {
  const Tile& tile;
  Levels repetition, definition;
  u32 row_starts, selected;

  DEVICE explicit TileLevels(const Tile& tile)
      : tile(tile),
        repetition(tile, tile.open.repetition, tile.batch.tiles[tile.index].repetition, 0),
        definition(tile, tile.open.definition, tile.batch.tiles[tile.index].definition,
                   tile.leaf.max_definition),
        row_starts(tile.present() & ~repetition.at_least(1)),
        selected(tile.present() & select()) {}

  DEVICE u32 select() const {
    const Page& page = tile.page;
    bool is_flat = !tile.leaf.max_repetition;
    if (!page.bounds || !(is_flat || tile.batch.knows_rows)) return ~0u;
    u32 row = (is_flat ? tile.first_entry() : tile.count_in_page(ROWS)) + bits_before(row_starts);
    u32 passed = last_at_most(page.bound_count + 1, row, [&](u32 i) { return page.bounds[i - 1]; });
    u32 mask = 0;
    for (u32 entry = 0; entry < WARP; entry++) {
      row += row_starts >> entry & 1;
      while (passed < page.bound_count && page.bounds[passed] <= row) passed++;
      mask |= passed % 2 << entry;
    }
    return mask;
  }

  DEVICE u32 slots(u32 depth) const {
    if (!depth) return selected & row_starts;
    return selected & ~repetition.at_least(depth + 1) &
           definition.at_least(tile.leaf.slot_levels[depth]);
  }
};

KERNEL(TILE_THREADS) count_tiles(Batch batch) {
  if (Tile::of_warp(batch) >= batch.end_tile) return;
  Tile tile(batch, Tile::of_warp(batch));
  const Leaf& leaf = tile.leaf;
  if (!tile.open.definition.bytes && !tile.page.bounds && !leaf.max_repetition) {
    if (lane() <= SLOTS) tile.count(lane()) = tile.entries();
    batch.tiles[tile.index].is_full = true;
    return;
  }

  TileLevels levels(tile);
  u32 too_high = levels.repetition.at_least(leaf.max_repetition + 1) |
                 levels.definition.at_least(leaf.max_definition + 1);
  if (too_high & tile.present()) tile.fail(Fault::LevelTooHigh);
  if (tile.page.starts_row && !tile.first_entry() && !lane() && !(levels.row_starts & 1)) {
    tile.fail(Fault::StartsInsideRow);
  }

  auto count = [&](u32 counter, u32 mask) {
    u32 total = warp_reduce(u32(__popc(mask)));
    if (!lane()) tile.count(counter) = total;
    return total;
  };
  u32 stored = levels.definition.at_least(leaf.max_definition) & tile.present(), slots = 0;
  count(STORED, stored);
  bool is_full = count(VALID, stored & levels.selected) == tile.entries();
  // Other warps read the scanned rows meanwhile.
  if (!batch.knows_rows) count(ROWS, levels.row_starts);
  for (u32 depth = 0; depth <= leaf.max_repetition; depth++) {
    count(SLOTS + depth, slots = levels.slots(depth));
  }
  batch.tiles[tile.index].is_full = is_full;
  if (!is_full) batch.masks[usize(tile.index) * WARP + lane()] = {slots, stored};
}

// A block turns one counter of one leaf into its exclusive prefix sums.
KERNEL(SCAN_THREADS) scan_counts(Batch batch) {
  const Leaf& leaf = batch.leaves[blockIdx.x / batch.counters];
  u32 counter = blockIdx.x % batch.counters, total = 0;
  if (counter > SLOTS + leaf.max_repetition || (counter == ROWS && batch.knows_rows)) return;
  u32* counts = batch.counts + usize(counter) * batch.data_tiles + leaf.first_tile;
  for (u32 tile = threadIdx.x; tile - threadIdx.x < leaf.tiles; tile += blockDim.x) {
    Prefix<u32> sum = block_prefix_sum(tile < leaf.tiles ? counts[tile] : 0);
    if (tile < leaf.tiles) counts[tile] = total + sum.before;
    total += sum.total;
  }
  if (!threadIdx.x) batch.totals[blockIdx.x] = total;
}

// Writes the offsets and validity of the lists and structs above a leaf, or holds the leaf against
// what an earlier one wrote.
template <bool IS_CHECK>
DEVICE void visit_parents(const Batch& batch) {
  if (Tile::of_warp(batch) >= batch.end_tile) return;
  Tile tile(batch, Tile::of_warp(batch));
  const Output output = batch.outputs[tile.page.leaf];
  u32 first = IS_CHECK ? 0 : output.shared_parents;
  u32 end = IS_CHECK ? output.checked_parents : output.parent_count;
  if (first == end) return;
  TileLevels levels(tile);
  bool is_last = tile.index + 1 == tile.leaf.first_tile + tile.leaf.tiles, differs = false;

  for (u32 i = first; i < end; i++) {
    const Parent parent = output.parents[i];
    u32 slots = levels.slots(parent.depth);
    u32 first_slot = tile.count(SLOTS + parent.depth) + bits_before(slots);
    u32 valid = extract_bits(levels.definition.at_least(parent.valid_level), slots);
    if (IS_CHECK) {
      const u8* made = reinterpret_cast<const u8*>(parent.validity);
      differs |= valid != ((made ? load_bits(made, first_slot) : ~0u) & low_bits(__popc(slots)));
    } else if (parent.validity) {
      merge_bits(parent.validity, first_slot, valid);
    }
    if (!parent.offsets) continue;

    auto visit = [&](u32 slot, u32 offset) {
      u32* words = reinterpret_cast<u32*>(parent.offsets + usize(slot) * parent.offset_width);
      if (IS_CHECK) {
        differs |= words[0] != offset;
      } else {
        words[0] = offset;
        if (parent.offset_width == 8) words[1] = 0;
      }
    };
    u32 items = levels.slots(parent.depth + 1);
    u32 first_item = tile.count(SLOTS + parent.depth + 1) + bits_before(items);
    for (u32 left = ballot(slots); left; left &= left - 1) {
      u32 owner = __ffs(left) - 1, their_slots = from_lane(slots, owner);
      u32 slot = from_lane(first_slot, owner) + __popc(their_slots & lanes_below());
      u32 item = from_lane(first_item, owner) + __popc(from_lane(items, owner) & lanes_below());
      if (their_slots >> lane() & 1) visit(slot, item);
    }
    if (IS_CHECK && parent.is_fixed) {
      auto offset = [&](usize slot) {
        return load_u32(parent.offsets + slot * parent.offset_width);
      };
      for (; valid; valid &= valid - 1) {
        u32 slot = first_slot + __ffs(valid) - 1;
        if (offset(slot + 1) - offset(slot) != parent.list_size) tile.fail(Fault::ListSize);
      }
    }
    if (is_last && lane() == WARP - 1)
      visit(first_slot + __popc(slots), first_item + __popc(items));
  }
  if (differs) tile.fail(Fault::ParentsDisagree);
}

KERNEL(TILE_THREADS) build_parents(Batch batch) { visit_parents<false>(batch); }
KERNEL(TILE_THREADS) check_parents(Batch batch) { visit_parents<true>(batch); }
