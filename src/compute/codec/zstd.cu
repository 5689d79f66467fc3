// Zstandard's kernels, in the order in which they run. Those with a thread for each page are bound
// by the latency of memory, a few loads for each block. The included headers describe the others.
#include "execute.cuh"
#include "zstd_literals.cuh"
#include "zstd_sequences.cuh"

DEVICE u32 page_of_thread() { return blockIdx.x * PAGE_THREADS + threadIdx.x; }

DEVICE u32 coded_literals(const Block& block) {
  return block.coding == LiteralCoding::Raw ? 0 : block.literal_count;
}

DEVICE void add_block(Room& room, const Block& block) {
  room.blocks++;
  room.literals += div_ceil(coded_literals(block), 16u) * 16;
  room.sequences += div_ceil(block.sequence_count, SEQUENCE_GROUP) * SEQUENCE_GROUP;
}

// Calls `enter(class)` for each part of a block that needs decoding.
template <class Enter>
DEVICE void classify(const Block& block, Enter enter) {
  if (block.sequence_count) enter(LENGTH_CLASSES - 1 - highest_bit(block.sequence_count));
  if (coded_literals(block)) enter(2 * LENGTH_CLASSES - 1 - highest_bit(block.literal_count));
}

// Claims a page's scratch. A page that fails here keeps its earlier blocks, so that the counts of
// the classes stay true.
KERNEL(PAGE_THREADS) measure_pages(Zstd job) {
  u32 page = page_of_thread();
  if (page >= job.batch.page_count) return;
  Room room = {};
  BlockWalk walk(job.batch, page);
  bool is_sound = walk.run([&](const Block& block) {
    add_block(room, block);
    classify(block, [&](u32 length_class) { atomicAdd(job.classes + length_class, 1ull); });
  });
  if (!is_sound) fail(job.batch, page, walk.fault);
  job.rooms[page] = {
      {atomicAdd(&job.total->blocks, room.blocks), atomicAdd(&job.total->literals, room.literals),
       atomicAdd(&job.total->sequences, room.sequences)},
      u32(room.blocks)};
}

KERNEL(PAGE_THREADS) list_blocks(Zstd job) {
  u32 page = page_of_thread();
  if (page >= job.batch.page_count) return;
  Room room = job.rooms[page].start;
  BlockWalk(job.batch, page).run([&](Block block) {
    if (coded_literals(block)) block.literals = job.literals + room.literals;
    block.sequences = job.sequences + room.sequences;
    job.blocks[room.blocks] = block;
    classify(block, [&](u32 length_class) {
      job.queue[atomicAdd(job.classes + length_class, 1ull)] = room.blocks;
    });
    add_block(room, block);
  });
}

// Sequences and literals share a launch, since each alone leaves most of the card idle. A few
// blocks take groups from the queue in turn: the launch lasts as long as its longest group, which
// more blocks would only slow.
KERNEL(DECODE_THREADS) decode_blocks(Zstd job) {
  __shared__ union {
    SequenceMemory sequences;
    LiteralMemory literals;
  } memory;
  __shared__ u32 next_group;
  u32 sequence_groups = div_ceil(job.sequence_jobs, SEQUENCE_BLOCKS);
  u32 groups = sequence_groups + div_ceil(job.literal_jobs, LITERAL_BLOCKS);
  for (;;) {
    if (threadIdx.x == 0) next_group = atomicAdd(job.groups_taken, 1ull);
    __syncthreads();
    u32 group = next_group;
    if (group >= groups) return;
    if (group < sequence_groups) {
      u32 place = group * SEQUENCE_BLOCKS + lane();
      bool has_job = lane() < SEQUENCE_BLOCKS && place < job.sequence_jobs;
      decode_sequences(job.batch, has_job ? job.blocks + job.queue[place] : nullptr,
                       memory.sequences);
    } else if (warp_in_block() == 0) {
      u32 place = (group - sequence_groups) * LITERAL_BLOCKS + lane() / STREAMS;
      const u32* queue = job.queue + job.sequence_jobs;
      decode_literals(job.batch, place < job.literal_jobs ? job.blocks + queue[place] : nullptr,
                      memory.literals);
    }
    __syncthreads();
  }
}

// Gives each block its place in the output, and the recent offsets that it inherits.
KERNEL(PAGE_THREADS) link_blocks(Zstd job) {
  u32 page = page_of_thread();
  if (page >= job.batch.page_count || job.batch.progress[page].is_faulty) return;
  PageRoom room = job.rooms[page];
  u64 output = 0;
  u32 recent[3] = {};
  for (u32 i = 0; i < room.block_count; i++) {
    Block& stored = job.blocks[room.start.blocks + i];
    Block block = stored;
    if (block.starts_frame) recent[0] = 1, recent[1] = 4, recent[2] = 8;
    u32 before[3] = {recent[0], recent[1], recent[2]};
    for (u32 which = 0; which < 3; which++) {
      stored.recent[which] = before[which];
      if (block.sequence_count) recent[which] = actual_offset(block.recent[which], before);
    }
    stored.output_start = output;
    output += block.output_len;
  }
  if (output != job.batch.pages[page].output_len) fail(job.batch, page, Fault::WrongSize);
}

// A block's sequences, followed by one for its last literals.
struct Sequences {
  const u64* packed;
  u32 count, literal_count, output_len;

  DEVICE explicit Sequences(const Block& block)
      : packed(global(block.sequences)),
        count(block.sequence_count),
        literal_count(block.literal_count),
        output_len(block.output_len) {}

  DEVICE Sequence operator[](u32 index) const {
    return index < count ? Sequence::unpack(packed[index]) : Sequence{literal_count, output_len, 0};
  }

  DEVICE Sequence before(u32 index) const {
    return index ? Sequence::unpack(packed[index - 1]) : Sequence{};
  }
};

// The sequence that writes a position of a page, and how far into that sequence's output it is.
struct Place {
  u32 block, sequence, skipped;

  DEVICE Place(const Zstd& job, u32 page, u32 position) : block(job.rooms[page].start.blocks) {
    block += last_at_most(job.rooms[page].block_count, position,
                          [&](u32 at) { return job.blocks[block + at].output_start; });
    Sequences sequences(job.blocks[block]);
    position -= job.blocks[block].output_start;
    sequence = last_at_most(sequences.count + 1, position,
                            [&](u32 at) { return sequences.before(at).output_end; });
    skipped = position - sequences.before(sequence).output_end;
  }
};

KERNEL(PLAN_THREADS) plan_tiles(Zstd job) {
  plan_tile(job.batch, [&](u32 page, u32 tile, Extent extent) {
    Place first(job, page, extent.begin), last(job, page, extent.end - 1);
    job.tiles[tile] = {first.block, first.sequence, last.sequence};
    Sequences sequences(job.blocks[first.block]);
    u32 literal = sequences.before(first.sequence).literal_end + first.skipped;
    bool is_all = literal + (extent.end - extent.begin) <= sequences[first.sequence].literal_end;
    return is_all ? job.blocks[first.block].literals + literal : nullptr;
  });
}

// A thread marks one sequence at a time. A tile that spans blocks is executed a part for each.
KERNEL(EXECUTE_THREADS, EXECUTE_BLOCKS) execute_tiles(Zstd job) {
  execute_page(job.batch, job.tiles, [&](Executor& executor, TileSequences plan, Extent extent) {
    for (; extent.begin < extent.end; plan.block++, plan.first = 0) {
      const Block& block = job.blocks[plan.block];
      Sequences sequences(block);
      u32 start = block.output_start, end = min(start + block.output_len, extent.end);
      u32 last = end == extent.end ? plan.last : sequences.count;
      u32 recent[3] = {block.recent[0], block.recent[1], block.recent[2]};
      executor.execute({extent.begin, end}, block.literals, [&](Marks& marks) {
        for (u32 index = plan.first + threadIdx.x; index <= last; index += EXECUTE_THREADS) {
          Sequence before = sequences.before(index), own = sequences[index];
          u32 literal_len = own.literal_end - before.literal_end;
          marks.both(start + before.output_end, literal_len, before.literal_end,
                     own.output_end - before.output_end - literal_len,
                     actual_offset(own.offset, recent));
        }
      });
      extent.begin = end;
    }
  });
}
