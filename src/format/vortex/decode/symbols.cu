// Makes views of strings, and first expands those that are stored as symbols (FSST and OnPair).
//
// A block takes rows of one chunk, and a warp a tile of them. A tile's codes are one stream, so a
// lane takes two codes and not a string: long strings cost no more than short. Bytes gather in
// shared memory and leave 16 to a lane. Then a lane makes a view. The bound is the L1 cache.
#include "places.cuh"
#include "views.cuh"

constexpr u32 WARPS = THREADS / WARP;
constexpr u32 FLUSHED = WARP * sizeof(uint4);
constexpr u32 ESCAPE = 255;

// One warp's rows.
struct Tile {
  const Texts& job;
  const TextTask& task;
  u32 skipped, first, end;

  DEVICE Tile(const Texts& job) : job(job), task(task_of(job.tasks, job.count, blockIdx.x)) {
    skipped = ((blockIdx.x - task.rows.first_worker) * WARPS + warp_in_block()) * TEXT_TILE;
    first = task.rows.first + skipped;
    end = task.rows.first + min(skipped + TEXT_TILE, task.rows.count);
  }

  template <class T>
  DEVICE const T* values(const Table& table) const {
    return address<T>(job.spaces, table.values);
  }

  DEVICE void fail(Fault fault) const { report(&job.status->error, task.rows.item, fault); }

  DEVICE bool is_valid(u32 row) const {
    return !exists(task.validity) || test_bit(address<u8>(job.spaces, task.validity), row);
  }

  DEVICE void put(u32 row, View view) const {
    address<View>(job.spaces, task.views)[task.rows.first_output + skipped + row - first] = view;
  }

  DEVICE u64 expanded_size() const {
    u64 sum = 0;
    for (u32 row = first + lane(); row < end; row += WARP) sum += values<u32>(task.lengths)[row];
    return warp_reduce(sum);
  }
};

template <u32 WORDS>
struct Symbol {
  u32 words[WORDS];
  u32 size;
};

struct FsstTable {
  uint2 bytes[ESCAPE + 1];
  u8 sizes[ESCAPE + 1];
};

// Codes of one byte for symbols of up to 8. The byte after an escape stands for itself.
struct Fsst {
  using Code = u8;
  const FsstTable& table;
  bool is_escaped = false;

  DEVICE Symbol<2> symbol(u32 code, bool is_present) {
    uint2 bytes = table.bytes[code];
    Symbol<2> symbol = {{bytes.x, bytes.y}, table.sizes[code]};
    u32 escapes = ballot(code == ESCAPE);
    if (escapes || is_escaped) {
      // An escape can itself be escaped, so it is an odd run of them that counts.
      auto follows_escape = [&](u32 at) {
        u32 run = __clz(~__funnelshift_lc(0, escapes, WARP - at));
        return (run + (run == at && is_escaped)) % 2;
      };
      if (follows_escape(lane())) symbol = {{code, 0}, 1};
      is_escaped = follows_escape(WARP);
    }
    if (!is_present) symbol.size = 0;
    return symbol;
  }
};

// Codes of two bytes for symbols of up to 16. A bad one is empty, and so shows in the size.
struct OnPair {
  using Code = u16;
  const u8* bytes;
  const u32* starts;
  u32 byte_count, start_count;

  DEVICE Symbol<4> symbol(u32 code, bool is_present) const {
    if (!is_present || code + 1 >= start_count) return {};
    u32 start = starts[code], end = starts[code + 1];
    if (end < start || end > byte_count || end - start > 16) return {};
    u64 low = load_u64(bytes + start), high = load_u64(bytes + start + 8);
    return {{u32(low), u32(low >> 32), u32(high), u32(high >> 32)}, end - start};
  }
};

template <class Symbols>
DEVICE void expand(const Tile& tile, Symbols symbols) {
  __shared__ uint4 staging[WARPS][3 * WARP];
  uint4* staged = staging[warp_in_block()];
  const auto* codes = tile.values<typename Symbols::Code>(tile.task.codes);
  const u32* offsets = tile.values<u32>(tile.task.offsets);
  u32 start = tile.job.starts[warp_in_grid()], size = u32(tile.expanded_size());
  u8* text = global(tile.job.expanded) + start;
  uint4* out = reinterpret_cast<uint4*>(text) + lane();

  u32 at = offsets[tile.first] + lane(), stop = offsets[tile.end], done = 0, held = 0, seen = 0;
  auto code_at = [&](u32 index) { return index < stop ? u32(codes[index]) : 0; };
  auto stage = [&](const auto& symbol, u32 through) {
    u8* to = reinterpret_cast<u8*>(staged) + held + through - symbol.size;
#pragma unroll
    for (u32 i = 0; i < sizeof symbol.words; i++) {
      if (i < symbol.size) to[i] = symbol.words[i / 4] >> i % 4 * 8;
    }
    for (u32 word : symbol.words) seen |= word;
  };
  // Two codes a lane share one scan, in the halves of a word.
  for (u32 first = code_at(at), second = code_at(at + WARP); at - lane() < stop;) {
    auto low = symbols.symbol(first, at < stop), high = symbols.symbol(second, at + WARP < stop);
    at += 2 * WARP;
    first = code_at(at), second = code_at(at + WARP);
    u32 through = warp_scan(low.size | high.size << 16), total = from_lane(through, WARP - 1);
    stage(low, through & 0xffff);
    held += total & 0xffff;
    stage(high, through >> 16);
    held += total >> 16;
    for (; held >= FLUSHED; done += FLUSHED, held -= FLUSHED) {
      if (size - done < FLUSHED) return tile.fail(Fault::StringSize);
      __syncwarp();
      out[done / 16] = staged[lane()];
      staged[lane()] = staged[WARP + lane()];
      if (held > 2 * FLUSHED) staged[WARP + lane()] = staged[2 * WARP + lane()];
      __syncwarp();
    }
  }
  if (done + held != size) return tile.fail(Fault::StringSize);
  __syncwarp();
  if (lane() * 16 < held) out[done / 16] = staged[lane()];
  __syncwarp();

  bool must_check = tile.task.is_utf8 && ballot(seen & 0x80808080);
  for (u32 row = tile.first + lane(), before = 0; row - lane() < tile.end; row += WARP) {
    u32 length = row < tile.end ? tile.values<u32>(tile.task.lengths)[row] : 0;
    u32 through = before + warp_scan(length), own = through - length;
    before = from_lane(through, WARP - 1);
    if (row >= tile.end) continue;
    if (!tile.is_valid(row)) length = 0;
    if (must_check && !is_utf8(text + own, length)) tile.fail(Fault::Utf8);
    tile.put(row, make_view(text + own, length, EXPANDED_BUFFER, start + own));
  }
}

// Views of strings that lie whole in the input.
DEVICE void point_at_input(const Tile& tile) {
  const TextTask& task = tile.task;
  const u8* input = address<u8>(tile.job.spaces, {Space::Input, 0});
  for (u32 row = tile.first + lane(); row < tile.end; row += WARP) {
    u32 start = 0, size = 0;
    bool is_within = true;
    if (!tile.is_valid(row)) {
    } else if (task.kind == TextKind::Offsets) {
      const u32* offsets = tile.values<u32>(task.offsets) + row;
      is_within = offsets[0] <= offsets[1] && offsets[1] <= task.bytes.count;
      start = task.bytes.values.offset + offsets[0], size = offsets[1] - offsets[0];
    } else {
      uint4 view = tile.values<uint4>(task.codes)[row];
      start = task.codes.values.offset + row * sizeof view + 4, size = view.x;
      if (size > 12) {
        uint2 buffer =
            view.z < task.extents.count ? tile.values<uint2>(task.extents)[view.z] : uint2{};
        is_within = u64(view.w) + size <= buffer.y;
        start = buffer.x + view.w;
      }
    }
    if (!is_within) return tile.fail(Fault::StringBounds);
    if (task.is_utf8 && !is_utf8(input + start, size)) tile.fail(Fault::Utf8);
    tile.put(row, make_view(input + start, size, INPUT_BUFFER, start));
  }
}

// A warp claims room for its tile's strings. Views hide the order in which the claims come.
KERNEL(THREADS) measure_strings(Texts job) {
  Tile tile(job);
  const TextTask& task = tile.task;
  if (tile.first >= tile.end || !exists(task.lengths.values)) return;
  u64 size = tile.expanded_size();
  if (lane()) return;
  u32 first = tile.values<u32>(task.offsets)[tile.first],
      end = tile.values<u32>(task.offsets)[tile.end];
  if (first > end || end > task.codes.count) return tile.fail(Fault::StringBounds);
  if (size > u64(end - first) * 16) return tile.fail(Fault::StringSize);
  job.starts[warp_in_grid()] = atomicAdd(&job.status->expanded_bytes, div_ceil(size, u64(16)) * 16);
}

KERNEL(THREADS) make_views(Texts job) {
  __shared__ FsstTable table;
  Tile tile(job);
  const TextTask& task = tile.task;
  if (task.kind == TextKind::Fsst) {
    static_assert(THREADS == ESCAPE + 1);
    u32 code = threadIdx.x;
    bool is_symbol = code < task.extents.count;
    table.bytes[code] = is_symbol ? tile.values<uint2>(task.bytes)[code] : uint2{};
    table.sizes[code] = is_symbol ? min(u32(tile.values<u8>(task.extents)[code]), 8u) : 0;
    __syncthreads();
  }
  if (tile.first >= tile.end) return;
  switch (task.kind) {
    case TextKind::Fsst:
      return expand(tile, Fsst{table});
    case TextKind::OnPair:
      return expand(tile, OnPair{tile.values<u8>(task.bytes), tile.values<u32>(task.extents),
                                 task.bytes.count, task.extents.count});
    default:
      return point_at_input(tile);
  }
}
