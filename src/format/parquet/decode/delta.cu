// Turns the delta encodings and byte-stream-split into what plain pages have: fixed-width values
// end to end, or text and a list of starts.
#include "batch.cuh"
#include "bits.cuh"
#include "block.cuh"

constexpr u32 PER_THREAD = 8, STEP = DELTA_THREADS * PER_THREAD;
// Far above what writers choose. They bound a thread's loops.
constexpr u32 MOST_MINIBLOCKS = 1 << 12, LARGEST_BLOCK = 1 << 20;

struct Cursor {
  const u8* bytes;
  u32 size, at;

  // Leaves `at` past `size` if the number is cut short.
  DEVICE u64 varint() {
    u64 value = 0;
    for (u32 shift = 0; shift < 70 && at < size; shift += 7) {
      u64 byte = bytes[at++];
      value |= (byte & 127) << shift;
      if (byte < 128) return value;
    }
    at = size + 1;
    return 0;
  }

  DEVICE u64 zigzag() {
    u64 value = varint();
    return value >> 1 ^ -(value & 1);
  }
};

constexpr u32 INVALID = ~0u;

// A block decodes one stream of DELTA_BINARY_PACKED, calls `store(index, value)`, and returns the
// number of values or INVALID. One thread follows the chain of block headers, whose latency bounds
// this; then a thread unpacks eight deltas, and a prefix sum makes them values.
template <class Store>
DEVICE u32 decode_deltas(Cursor& cursor, u32 most, Store store) {
  constexpr u32 AHEAD = 64;
  __shared__ u64 least_deltas[AHEAD];
  __shared__ u32 widths_at[AHEAD], next_block;
  u64 block_size = cursor.varint(), miniblocks = cursor.varint(), claimed = cursor.varint();
  u64 last = cursor.zigzag();
  if (cursor.at > cursor.size || claimed > most || block_size - 1 >= LARGEST_BLOCK ||
      miniblocks - 1 >= MOST_MINIBLOCKS || block_size % (miniblocks * 32)) {
    return INVALID;
  }
  u32 count = claimed, per_block = block_size, per_miniblock = per_block / u32(miniblocks);
  if (count && !threadIdx.x) store(0, last);

  for (u32 first = 1; first < count; first += AHEAD * per_block) {
    u32 deltas = min(count - first, AHEAD * per_block);
    if (cursor.at + threadIdx.x * 128 < cursor.size) {
      prefetch(cursor.bytes + cursor.at + threadIdx.x * 128);
    }
    __syncthreads();
    if (!threadIdx.x) {
      for (u32 block = 0; block * per_block < deltas && cursor.at <= cursor.size; block++) {
        least_deltas[block] = cursor.zigzag();
        widths_at[block] = cursor.at;
        u32 left = deltas - block * per_block, bits = 0;
        u64 end = cursor.at + miniblocks;
        // Miniblocks past the last value have no bytes, whatever their widths say.
        for (u32 i = 0; i < miniblocks && i * per_miniblock < left && end <= cursor.size; i++) {
          bits += cursor.bytes[cursor.at + i];
        }
        // The last miniblock may lack its padding, so each read is checked below.
        u64 padded = min(end + u64(bits) * (per_miniblock / 8), u64(cursor.size));
        cursor.at = end > cursor.size ? cursor.size + 1 : padded;
      }
      next_block = cursor.at;
    }
    __syncthreads();
    cursor.at = next_block;
    if (cursor.at > cursor.size) return INVALID;

    bool is_damaged = false;
    for (u32 own = threadIdx.x * PER_THREAD; own - threadIdx.x * PER_THREAD < deltas; own += STEP) {
      u64 sums[PER_THREAD] = {};
      u32 taken = own < deltas ? min(deltas - own, PER_THREAD) : 0;
      if (taken) {
        u32 block = own / per_block, in_block = own % per_block;
        const u8* widths = cursor.bytes + widths_at[block];
        u32 miniblock = in_block / per_miniblock, width = widths[miniblock], before = 0;
        for (u32 i = 0; i < miniblock; i++) before += widths[i];
        u32 offset =
            u32(miniblocks) + before * (per_miniblock / 8) + in_block % per_miniblock / 8 * width;
        if (width > 64 || widths_at[block] + offset + div_ceil(taken * width, 8u) > cursor.size) {
          is_damaged = true;
          taken = 0;
        }
        u64 sum = 0;
#pragma unroll
        for (u32 i = 0; i < PER_THREAD; i++) {
          if (i < taken) {
            u64 delta = load_bits(widths + offset, i * width) & low_bits(width);
            if (width > 32) {
              delta |= u64(load_bits(widths + offset, i * width + 32) & low_bits(width - 32)) << 32;
            }
            sum += least_deltas[block] + delta;
          }
          sums[i] = sum;
        }
      }
      Prefix<u64> prefix = block_prefix_sum(sums[PER_THREAD - 1]);
#pragma unroll
      for (u32 i = 0; i < PER_THREAD; i++) {
        if (i < taken) store(first + own + i, last + prefix.before + sums[i]);
      }
      last += prefix.total;
    }
    if (__syncthreads_or(is_damaged)) return INVALID;
  }
  __syncthreads();
  return count;
}

// A block writes the running sums of `length(i)` to starts[0..=count], and returns the last.
// `length(i)` may read starts[i + 1].
template <class Length>
DEVICE u64 sum_lengths(u32* starts, u32 count, Length length) {
  u64 total = 0;
  if (!threadIdx.x) starts[0] = 0;
  for (u32 own = threadIdx.x * PER_THREAD; own - threadIdx.x * PER_THREAD < count; own += STEP) {
    u64 sums[PER_THREAD], sum = 0;
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++) sums[i] = sum += own + i < count ? length(own + i) : 0;
    Prefix<u64> prefix = block_prefix_sum(sum);
#pragma unroll
    for (u32 i = 0; i < PER_THREAD; i++) {
      if (own + i < count) starts[own + i + 1] = total + prefix.before + sums[i];
    }
    total += prefix.total;
  }
  __syncthreads();
  return total;
}

// A block takes a page.
KERNEL(DELTA_THREADS) undo_deltas(Batch batch) {
  const Page page = batch.pages[blockIdx.x];
  const Leaf& leaf = batch.leaves[page.leaf];
  OpenPage& open = batch.open_pages[blockIdx.x];
  bool has_prefixes = page.encoding == Encoding::DeltaPrefix;
  bool has_text = has_prefixes || page.encoding == Encoding::DeltaLength;
  if (!(has_text || page.encoding == Encoding::Delta) || !open.values.size) return;
  auto fail = [&](Fault fault) { report(batch.error, blockIdx.x, fault); };
  Cursor cursor = {global(open.values.bytes), open.values.size, 0};
  PrefixScratch scratch(page);
  u32* suffix_starts = has_prefixes ? scratch.suffix_starts : scratch.starts;

  u32 count = 0;
#pragma unroll 1
  for (u32 stream = 0; stream <= has_prefixes; stream++) {
    u32* out = !has_text               ? scratch.starts
               : stream < has_prefixes ? scratch.prefixes
                                       : suffix_starts + 1;
    bool is_wide = !has_text && leaf.stored_width == 8;
    u32 decoded = decode_deltas(cursor, page.entries, [=](u32 index, u64 value) {
      if (is_wide) {
        reinterpret_cast<u64*>(out)[index] = value;
      } else {
        out[index] = value;
      }
    });
    if (decoded == INVALID || (stream && decoded != count)) return fail(Fault::DeltaHeader);
    count = decoded;
  }

  if (has_text) {
    u64 text = sum_lengths(suffix_starts, count, [&](u32 i) { return suffix_starts[i + 1]; });
    if (text > cursor.size - cursor.at) return fail(Fault::StringLength);
  }
  if (has_prefixes) {
    auto length = [&](u32 i) {
      return u64(scratch.prefixes[i]) + suffix_starts[i + 1] - suffix_starts[i];
    };
    bool is_damaged = false;
    for (u32 tile = warp_in_block(); tile * TILE < count; tile += DELTA_THREADS / WARP) {
      u32 least = ~0u;
      for (u32 i = tile * TILE + lane(); i < min(count, (tile + 1) * TILE); i += WARP) {
        least = min(least, scratch.prefixes[i]);
        is_damaged |= scratch.prefixes[i] > (i ? length(i - 1) : 0);
        is_damaged |= !leaf.is_byte_array && length(i) != leaf.stored_width;
      }
      least = warp_reduce(least, Min{});
      if (!lane()) scratch.least_prefixes[tile] = least;
    }
    if (__syncthreads_or(is_damaged)) return fail(Fault::StringLength);
    u64 text = sum_lengths(scratch.starts, count, length);
    if (text > WINDOW_STRIDE) return fail(Fault::TooMuchText);
    if (!threadIdx.x) open.rebuilt_at = atomicAdd(batch.rebuilt_size, text);
  }
  if (!threadIdx.x) {
    open.values.bytes += cursor.at;
    open.available = count;
  }
}

// Byte `column` of a string is in the suffix of the last string up to it whose prefix is at most
// that long. A warp finds that byte, for the 32 columns from `first_column`, for the string before
// `string`: it looks back through ever shorter prefixes, and skips tiles that have none.
DEVICE u8 inherited_byte(const PrefixScratch& page, const u8* suffixes, u32 string,
                         u32 first_column) {
  u32 column = first_column + lane(), unknown = min(page.prefixes[string], first_column + WARP);
  u8 byte = 0;
  while (unknown > first_column) {
    if (page.least_prefixes[(string - 1) / TILE] >= unknown) {
      string = (string - 1) / TILE * TILE;
      continue;
    }
    u32 own = string - 1 - lane();
    u32 shorter = ballot(lane() < string && page.prefixes[own] < unknown);
    string -= shorter ? __ffs(shorter) : WARP;
    if (!shorter) continue;
    u32 prefix = page.prefixes[string];
    if (column >= prefix && column < unknown) {
      byte = suffixes[page.suffix_starts[string] + column - prefix];
    }
    unknown = prefix;
  }
  return byte;
}

// A block takes a tile of strings and a warp an eighth of it, 32 columns at a time. A lane keeps
// its column's byte in a register from string to string, so no load waits for a store.
KERNEL(TILE_THREADS) rebuild_strings(Batch batch) {
  Tile tile(batch, blockIdx.x);
  u32 first = tile.first_entry() + warp_in_block() * (TILE / TILE_WARPS);
  u32 end = min(first + TILE / TILE_WARPS, tile.open.available);
  if (tile.page.encoding != Encoding::DeltaPrefix || first >= end) return;
  PrefixScratch page(tile.page);
  const u8* suffixes = global(tile.open.values.bytes);
  u8* out = batch.rebuilt + tile.open.rebuilt_at;

  for (u32 first_column = 0, longest = 1; first_column < longest; first_column += WARP) {
    u32 column = first_column + lane();
    u8 byte = inherited_byte(page, suffixes, first, first_column);
    for (u32 group = first; group < end; group += WARP) {
      u32 own = min(group + lane(), end - 1);
      u32 start = page.starts[own], prefix = page.prefixes[own];
      u32 length = page.starts[own + 1] - start, suffix = page.suffix_starts[own] - prefix;
      u32 most = warp_reduce(length, Max{});
      longest = max(longest, most);
      if (most <= first_column) continue;
#pragma unroll 8
      for (u32 string = 0; string < WARP; string++) {
        bool is_within = column < from_lane(length, string);
        bool is_new = column >= from_lane(prefix, string);
        u32 from = from_lane(suffix, string) + column, to = from_lane(start, string) + column;
        if (is_within && is_new) byte = __ldg(suffixes + from);
        if (is_within) out[to] = byte;
      }
    }
  }
}

// A warp takes a tile of values and a lane one value, a word at a time where the width allows.
KERNEL(TILE_THREADS) join_streams(Batch batch) {
  if (Tile::of_warp(batch) >= batch.end_tile) return;
  Tile tile(batch, Tile::of_warp(batch));
  if (tile.page.encoding != Encoding::StreamSplit) return;
  u32 width = tile.leaf.stored_width, stride = tile.open.values.size / width;
  u32 end = min(tile.first_entry() + TILE, tile.open.available);
  const u8* streams = global(tile.open.values.bytes);
  u8* out = global(tile.page.scratch);
#pragma unroll 4
  for (u32 value = tile.first_entry() + lane(); value < end; value += WARP) {
    auto byte = [&](u32 index) { return u32(__ldg(streams + index * stride + value)); };
    if (width % 4) {
      for (u32 i = 0; i < width; i++) out[value * width + i] = byte(i);
      continue;
    }
    for (u32 i = 0; i < width; i += 4) {
      *reinterpret_cast<u32*>(out + value * width + i) =
          byte(i) | byte(i + 1) << 8 | byte(i + 2) << 16 | byte(i + 3) << 24;
    }
  }
}
