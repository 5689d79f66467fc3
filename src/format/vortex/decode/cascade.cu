// Runs the cascades of encodings of many chunks. A warp takes a tile of one chunk, 128 rows at a
// time. Each lane keeps 4 of those in registers, 32 apart so that loads and stores coalesce, and
// takes them through the chunk's steps. Warps share nothing. The bound is writing the output.
#include "bits.cuh"
#include "places.cuh"
#include "warp.cuh"

constexpr u32 PER_LANE = 4;
constexpr u32 ALL_VALID = (1u << PER_LANE) - 1;

template <class Work>
DEVICE void for_each_row(Work work) {
#pragma unroll
  for (u32 k = 0; k < PER_LANE; k++) work(k);
}

template <class To, class From>
DEVICE To same_bits(From from) {
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

// Calls `work` with a zero of the unsigned type of 1, 2, 4 or 8 bytes.
template <class Work>
DEVICE void with_integer(u32 width, Work work) {
  switch (width) {
    case 1:
      return work(u8());
    case 2:
      return work(u16());
    case 4:
      return work(u32());
    default:
      return work(u64());
  }
}

// A warp counts the ascending `entries` that are at most `value`.
DEVICE u32 count_at_most(const u32* entries, u32 low, u32 high, u32 value) {
  while (low < high) {
    u32 stride = div_ceil(high - low, WARP), probe = low + (lane() + 1) * stride - 1;
    low += __popc(ballot(probe < high && entries[probe] <= value)) * stride;
    high = min(high, low + stride - 1);
  }
  return low;
}

// A lane's rows on their way through the steps.
struct Registers {
  u8* const* spaces;
  u32 first, last;
  u64 values[PER_LANE];
  u32 valid;

  // Lanes past the end repeat the last row, so that no load needs a test.
  DEVICE u32 position(const Step& step, u32 k) const {
    return min(first + k * WARP + lane(), last) + step.offset;
  }

  DEVICE bool is_valid(u32 k) const { return valid >> k & 1; }

  // Takes entry `at(k)` of `table` for the rows in `wanted`.
  template <class At>
  DEVICE void read(const Table& table, u32 wanted, At at) {
    const u8* bytes = address<u8>(spaces, table.values);
    auto set = [&](auto entry) {
      for_each_row([&](u32 k) {
        if (wanted >> k & 1) values[k] = entry(at(k));
      });
    };
    u32 width = table.width;
    if (width == 0) return set([&](u32 i) { return test_bit(bytes, i); });
    if (width > 8) return set([&](u32 i) { return reinterpret_cast<u64>(bytes) + u64(i) * width; });
    with_integer(width, [&](auto zero) {
      set([&](u32 i) { return reinterpret_cast<const decltype(zero)*>(bytes)[i]; });
    });
  }

  // Makes the rows in `wanted` null where bit `at(k)` of `bitmap` is clear.
  template <class At>
  DEVICE void mask(Place bitmap, u32 wanted, At at) {
    if (!exists(bitmap)) return;
    const u8* bits = address<u8>(spaces, bitmap);
    for_each_row([&](u32 k) {
      if (wanted >> k & 1 && !test_bit(bits, at(k))) valid &= ~(1u << k);
    });
  }

  // A block's 1,024 values lie in columns of one word's width, in an order made for SIMD.
  template <class Word>
  DEVICE void unpack(const Step& step) {
    constexpr u32 WORD_BITS = sizeof(Word) * 8, COLUMNS = BLOCK_VALUES / WORD_BITS;
    const Word* words = address<Word>(spaces, step.table.values);
    u32 bits = step.bits;
    Word keep = Word(~u64(0) >> (64 - bits));
    for_each_row([&](u32 k) {
      u32 at = position(step, k);
      u32 depth = __brev(at & 127 & ~(COLUMNS - 1)) >> 25 << 3 | (at >> 7 & 7);
      u32 bit = depth * bits, shift = bit % WORD_BITS;
      const Word* word =
          words + ((at / BLOCK_VALUES * bits + bit / WORD_BITS) * COLUMNS + at % COLUMNS);
      Word low = word[0], high = shift + bits > WORD_BITS ? word[COLUMNS] : 0;
      if constexpr (sizeof(Word) == 8) {
        values[k] = (low >> shift | high << 1 << (63 - shift)) & keep;
      } else {
        values[k] = u32((u64(high) << WORD_BITS | low) >> shift) & keep;
      }
    });
  }

  // For each row, how many entries of the step's index are at most its position.
  DEVICE void search(const Step& step, u32 (&found)[PER_LANE]) const {
    const u32* entries = address<u32>(spaces, step.index.values);
    u32 count = step.index.count, low = count_at_most(entries, 0, count, first + step.offset);
    u32 high = count_at_most(entries, low, count, last + step.offset);
    for_each_row([&](u32 k) { found[k] = low; });
    for (u32 left = high - low + 1; left > 1; left -= left / 2) {
      for_each_row([&](u32 k) {
        if (entries[found[k] + left / 2 - 1] <= position(step, k)) found[k] += left / 2;
      });
    }
  }

  DEVICE void patch(const Step& step) {
    u32 found[PER_LANE], hits = 0;
    search(step, found);
    const u32* entries = address<u32>(spaces, step.index.values);
    for_each_row(
        [&](u32 k) { hits |= u32(found[k] && entries[found[k] - 1] == position(step, k)) << k; });
    if (!hits) return;
    auto entry = [&](u32 k) { return found[k] - 1; };
    read(step.table, hits, entry);
    if (step.action != Action::Replace) return;
    valid |= hits;
    mask(step.table.validity, hits, entry);
  }

  // These two make a faulty row null, and return whether there was none.
  DEVICE bool look_up(const Step& step) {
    u32 before = valid, count = step.table.count;
    for_each_row([&](u32 k) { valid &= ~(u32(values[k] >= count) << k); });
    bool is_within = valid == before;
    auto entry = [&](u32 k) { return u32(values[k]); };
    mask(step.table.validity, valid, entry);
    read(step.table, valid, entry);
    return is_within;
  }

  DEVICE bool span(const Step& step) {
    const u32* offsets = address<u32>(spaces, step.index.values);
    for_each_row([&](u32 k) {
      u32 at = position(step, k);
      u64 start = offsets[at];
      u64 end = exists(step.table.values) ? start + address<u32>(spaces, step.table.values)[at]
                                          : offsets[at + 1];
      if (start > end || end > step.a) valid &= ~(1u << k);
      values[k] = (start + step.b) | (end + step.b) << 32;
    });
    return valid == ALL_VALID;
  }

  template <class Float, class Integer, class Bits>
  DEVICE void alp(const Step& step) {
    Float up = same_bits<Float>(Bits(step.a)), down = same_bits<Float>(Bits(step.b));
    for_each_row(
        [&](u32 k) { values[k] = same_bits<Bits>(Float(Integer(values[k])) * up * down); });
  }

  // Lane k writes the k-th 32 rows.
  template <class Bit>
  DEVICE void store_bits(Place bitmap, u32 to, Bit bit) const {
    u32 own = 0;
    for_each_row([&](u32 k) {
      u32 word = ballot(first + k * WARP + lane() <= last && bit(k));
      if (lane() == k) own = word;
    });
    merge_bits(address<u32>(spaces, bitmap), to + lane() * WARP, own);
  }

  // Null rows are written as zeros.
  DEVICE void store(const CascadeTask& task, u32 to) const {
    if (exists(task.to.validity))
      store_bits(task.to.validity, to, [&](u32 k) { return is_valid(k); });
    if (!exists(task.to.values)) return;
    u32 width = task.to.width, addressed = task.addressed_width;
    if (width == 0) {
      return store_bits(task.to.values, to, [&](u32 k) { return is_valid(k) && values[k] & 1; });
    }
    u8* out = address<u8>(spaces, task.to.values) + u64(to + lane()) * width;
    auto put = [&](auto* slots, u32 stride, auto value) {
      for_each_row([&](u32 k) {
        auto slot = is_valid(k) ? value(k) : decltype(value(k)){};
        if (first + k * WARP + lane() <= last) slots[k * WARP * stride] = slot;
      });
    };
    if (width <= 8) {
      return with_integer(width, [&](auto zero) {
        using Integer = decltype(zero);
        put(reinterpret_cast<Integer*>(out), 1, [&](u32 k) { return Integer(values[k]); });
      });
    }
    auto stored = [&](u32 k) { return global(reinterpret_cast<const ulonglong2*>(values[k])); };
    auto sign = [](u64 value) { return u64(i64(value) >> 63); };
    auto* halves = reinterpret_cast<ulonglong2*>(out);
    if (addressed) {
      put(halves, width / 16, [&](u32 k) { return *stored(k); });
    } else {
      put(halves, width / 16, [&](u32 k) { return ulonglong2{values[k], sign(values[k])}; });
    }
    if (width == 16) return;
    put(halves + 1, 2, [&](u32 k) {
      if (addressed == 32) return stored(k)[1];
      u64 fill = sign(addressed ? stored(k)->y : values[k]);
      return ulonglong2{fill, fill};
    });
  }
};

KERNEL(THREADS, 5) run_cascades(Cascades job) {
  // Few cascades set values aside, so those do not take registers from the rest.
  __shared__ u64 held[PER_LANE][THREADS];
  const CascadeTask& task = task_of(job.tasks, job.count, warp_in_grid());
  Rows rows = task.rows;
  u32 tile = (warp_in_grid() - rows.first_worker) * CASCADE_TILE;
  u32 end = min(tile + CASCADE_TILE, rows.count);
  for (u32 done = tile; done < end; done += PER_LANE * WARP) {
    Registers own = {job.spaces, rows.first + done,
                     rows.first + min(done + PER_LANE * WARP, end) - 1};
    u64(&values)[PER_LANE] = own.values;
    u32 held_valid = 0;
    own.valid = ALL_VALID;
    for (u32 i = 0; i < task.steps; i++) {
      const Step& step = job.steps[task.first_step + i];
      auto position = [&](u32 k) { return own.position(step, k); };
      auto map = [&](auto change) { for_each_row([&](u32 k) { values[k] = change(values[k]); }); };
      switch (step.action) {
        case Action::Load:
          own.read(step.table, ALL_VALID, position);
          own.mask(step.table.validity, ALL_VALID, position);
          break;
        case Action::Unpack:
          with_integer(step.table.width, [&](auto zero) { own.unpack<decltype(zero)>(step); });
          break;
        case Action::Sequence:
          for_each_row([&](u32 k) { values[k] = step.a + position(k) * step.b; });
          break;
        case Action::FindRun: {
          u32 found[PER_LANE];
          own.search(step, found);
          for_each_row([&](u32 k) { values[k] = found[k]; });
          break;
        }
        case Action::Span:
          if (!own.span(step)) report(&job.status->error, rows.item, Fault::ListBounds);
          break;
        case Action::Add:
          map([&](u64 value) { return value + step.a; });
          break;
        case Action::ZeroExtend:
          map([&](u64 value) { return value & ~u64(0) >> step.bits; });
          break;
        case Action::SignExtend:
          map([&](u64 value) { return i64(value << step.bits) >> step.bits; });
          break;
        case Action::ZigZag:
          map([](u64 value) { return value >> 1 ^ -(value & 1); });
          break;
        case Action::Alp32:
          own.alp<f32, i32, u32>(step);
          break;
        case Action::Alp64:
          own.alp<f64, i64, u64>(step);
          break;
        case Action::AddBlockStart: {
          const u32* starts = address<u32>(job.spaces, step.index.values);
          for_each_row([&](u32 k) { values[k] += starts[position(k) / BLOCK_VALUES] - starts[0]; });
          break;
        }
        case Action::LookUp:
          if (!own.look_up(step)) report(&job.status->error, rows.item, Fault::Index);
          break;
        case Action::Patch:
        case Action::Replace:
          own.patch(step);
          break;
        case Action::Mask:
          own.mask(step.table.values, ALL_VALID, position);
          break;
        case Action::MakeNull:
          own.valid = 0;
          break;
        case Action::Hold:
          for_each_row([&](u32 k) { held[k][threadIdx.x] = values[k]; });
          held_valid = own.valid;
          own.valid = ALL_VALID;
          break;
        case Action::AddHeld:
          for_each_row([&](u32 k) { values[k] += held[k][threadIdx.x] * step.a; });
          own.valid &= held_valid;
          break;
      }
    }
    own.store(task, rows.first_output + done);
  }
}
