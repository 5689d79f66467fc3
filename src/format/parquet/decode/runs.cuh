// Reads the hybrid of repeated and bit-packed runs, which holds levels, dictionary indices and
// booleans.
#pragma once
#include "batch.cuh"
#include "bits.cuh"

constexpr u32 MOST_VALUES = 1u << 31;

struct Run {
  u32 header;
  u32 data, end;  // Offsets in the stream.
  u32 values;
  bool is_packed;
};

// The run at `offset`, which is within the stream. It counts only the values that are there: some
// writers leave out the padding of the last run. A zero header is padding, and ends the stream.
DEVICE Run parse_run(const Runs& runs, u32 offset) {
  u32 header = ~0u, data = offset;
  if (runs.has_headers) {
    const u8* bytes = global(runs.bytes);
    u32 byte = bytes[data++];
    header = byte & 127;
    for (u32 shift = 7; byte & 128 && shift < 32; shift += 7) {
      byte = bytes[data++];
      header |= (byte & 127) << shift;
    }
  }
  bool is_packed = header & 1;
  u32 count = header >> 1, left = runs.size - min(data, runs.size);
  u64 size = is_packed ? u64(count) * runs.width : (runs.width + 7) / 8;
  u64 values = is_packed ? u64(count) * 8 : count;
  if (size > left || data > runs.size || !header) {
    values = is_packed && runs.width ? u64(left) * 8 / runs.width : 0;
    size = left;
  }
  return {header, data, data + u32(size), u32(min(values, u64(MOST_VALUES))), is_packed};
}

DEVICE u32 repeated_value(const Runs& runs, const Run& run) {
  return load_u32(global(runs.bytes) + run.data) & low_bits((runs.width + 7) & ~7u);
}

// A warp writes `count` values from the `first` on, which the stream is known to hold, saturated to
// `most`. It takes the runs in turn from `checkpoint`, with a lane for each value.
template <class T>
DEVICE void unpack_runs(const Runs runs, Checkpoint checkpoint, u32 first, u32 count, u32 most,
                        T* out) {
  const u8* bytes = global(runs.bytes);
  // Headers are a chain of dependent loads, so have them all in the cache.
  u32 ahead = lane() * 128;
  if (checkpoint.offset + ahead < runs.size && ahead < (first % TILE + count) * runs.width / 8) {
    prefetch(bytes + checkpoint.offset + ahead);
  }
  u32 mask = low_bits(runs.width), offset = checkpoint.offset;
  for (u32 at = checkpoint.first_value, done = 0; done < count;) {
    Run run = parse_run(runs, offset);
    u32 skipped = min(first + done - at, run.values);
    u32 taken = min(run.values - skipped, count - done);
    if (run.is_packed) {
      u64 bit = u64(skipped) * runs.width;
      const u8* data = bytes + run.data + bit / 8;
#pragma unroll 4
      for (u32 i = lane(); i < taken; i += WARP) {
        out[done + i] = load_bits(data, u32(bit % 8) + i * runs.width) & mask;
      }
    } else {
      T value = min(repeated_value(runs, run), most);
      for (u32 i = lane(); i < taken; i += WARP) out[done + i] = value;
    }
    done += taken;
    at += run.values;
    offset = run.end;
  }
  __syncwarp();
}
