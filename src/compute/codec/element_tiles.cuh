// Hands an indexed Snappy or LZ4 page to the executor. A thread marks the elements of one chunk.
#pragma once
#include "element_index.cuh"
#include "execute.cuh"

// A page's part of the index.
struct PageIndex {
  const Window* windows;
  const Checkpoint* checkpoints;

  DEVICE PageIndex(const Elements& job, u32 page)
      : windows(job.windows + job.first_windows[page]),
        checkpoints(reinterpret_cast<const Checkpoint*>(job.checkpoints) +
                    u64(job.first_windows[page]) * WINDOW_CHUNKS) {}

  // The chunk in which the element that writes `position` starts.
  DEVICE u32 chunk_of(u32 position, u32 input_len) const {
    u32 window = last_at_most(div_ceil(input_len, WINDOW), position,
                              [&](u32 at) { return windows[at].output_start; });
    u32 first = window * WINDOW_CHUNKS;
    position = min(position - windows[window].output_start, Checkpoint::FAR - 1);
    return first + last_at_most(WINDOW_CHUNKS, position,
                                [&](u32 at) { return checkpoints[first + at].output(); });
  }

  // Calls `visit(element, its place in the output)` for those that start in a chunk, and returns
  // where the last ends.
  template <class Format, class Visit>
  DEVICE u32 walk(const Format& format, u32 chunk, Visit visit) const {
    const Window& window = windows[chunk / WINDOW_CHUNKS];
    Checkpoint checkpoint = checkpoints[chunk];
    u32 at = chunk * CHUNK + checkpoint.place(), output = window.output_start + checkpoint.output();
    u32 end = window.output_len ? min((chunk + 1) * CHUNK, format.input_len) : 0;
    const u32* words = word_holding(format.input);
    u32 misalignment = bit_in_word(format.input) / 8;
    while (at < end) {
      // As load_u32 does, but in 32 bits.
      u32 byte = at + misalignment;
      const u32* word = words + byte / 4;
      Element element = format.parse(at, __funnelshift_r(word[0], word[1], byte * 8));
      visit(element, output);
      output += element.output_len();
      at = element.next;
    }
    return at;
  }
};

template <class Format>
DEVICE void plan_element_tile(const Elements& job) {
  plan_tile(job.batch, [&](u32 page, u32 tile, Extent extent) {
    Format format(job, page);
    PageIndex index(job, page);
    u32 first = index.chunk_of(extent.begin, format.input_len);
    u32 last = index.chunk_of(extent.end - 1, format.input_len);
    const u8* literal = nullptr;
    u32 exit = index.walk(format, first, [&](Element element, u32 start) {
      if (start <= extent.begin && start + element.literal_len >= extent.end) {
        literal = format.input + element.literal_at + (extent.begin - start);
      }
    });
    job.tiles[tile] = {first, max(exit / CHUNK, first + 1), last};
    return literal;
  });
}

template <class Format>
DEVICE void execute_elements(const Elements& job) {
  u32 page = job.batch.members[blockIdx.x].page;
  Format format(job, page);
  PageIndex index(job, page);
  execute_page(job.batch, job.tiles, [&](Executor& executor, TileChunks chunks, Extent extent) {
    executor.execute(extent, format.input, [&](Marks& marks) {
      u32 stand_in = chunks.second - 1, last = max(chunks.last, stand_in);
      for (u32 chunk = stand_in + threadIdx.x; chunk <= last; chunk += EXECUTE_THREADS) {
        index.walk(format, chunk == stand_in ? chunks.first : chunk,
                   [&](Element element, u32 start) { Format::mark(marks, element, start); });
      }
    });
  });
}
