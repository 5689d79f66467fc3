//! Zstandard (RFC 8878). Its blocks are entropy-decoded side by side into literals and sequences,
//! which the executor then runs.
//!
//! Checksums are skipped, as is a frame's stated size: the page's own is what counts. Frames that
//! need a dictionary, or that match further back than 512 MiB, are reported as faults.

use datafusion::common::Result;

use super::execute::{Batch, EXECUTE, EXECUTE_TABLES, Execution, Reach, TILES, scratch};
use super::{CODEC_TABLES, Compressed};
use crate::device::{Array, Grid, Module, Ptr, Stream, shared, source};

shared! {
    TABLES = "zstd_tables.cuh" includes "execute_tables.cuh";
    const PAGE_THREADS: u32 = 32;
    const DECODE_THREADS: u32 = 96;
    /// The blocks whose sequences, and those whose literals, are decoded together.
    const SEQUENCE_BLOCKS: u32 = 16;
    const LITERAL_BLOCKS: u32 = 8;
    /// Blocks are queued by the logarithm of their length, so that a warp's end together.
    const LENGTH_CLASSES: usize = 18;

    /// A count, or a place, in each of the scratch arrays.
    struct Room {
        blocks: u64,
        literals: u64,
        sequences: u64,
    }

    struct PageRoom {
        start: Room,
        block_count: u32,
    }

    enum LiteralCoding: u8 {
        Raw,
        Repeated,
        OneStream,
        FourStreams,
    }

    /// A block that writes something. Positions are within the page's input.
    struct Block {
        /// In the input if they are raw, and otherwise in scratch.
        literals: Ptr<u8>,
        sequences: Ptr<u64>,
        page: u32,
        literal_count: u32,
        sequence_count: u32,
        /// Where the literals start, after their header, and end.
        literals_at: u32,
        literals_end: u32,
        /// Where the Huffman tree in force is described, here or in an earlier block.
        tree_at: u32,
        /// Where the byte that gives the sequences' three modes is.
        modes_at: u32,
        /// For each of the three codes, `modes_at` of the block that describes its table.
        tables_at: Array<u32, 3>,
        end: u32,
        output_start: u32,
        output_len: u32,
        /// The recent offsets after the block; once blocks are linked, those before it.
        recent: Array<u32, 3>,
        coding: LiteralCoding,
        starts_frame: bool,
    }

    /// A tile begins at sequence `first` of `block`, and ends at `last` of that or a later block.
    struct TileSequences {
        block: u32,
        first: u32,
        last: u32,
    }

    struct Zstd {
        batch: Batch,
        total: Ptr<Room>,
        /// For each class of sequences and then of literals: first its count, then its place.
        classes: Ptr<u64>,
        rooms: Ptr<PageRoom>,
        blocks: Ptr<Block>,
        literals: Ptr<u8>,
        sequences: Ptr<u64>,
        /// The blocks with sequences to decode, and then those with literals; longest first.
        queue: Ptr<u32>,
        tiles: Ptr<TileSequences>,
        /// Starts as zero.
        groups_taken: Ptr<u64>,
        sequence_jobs: u32,
        literal_jobs: u32,
    }
}

pub(crate) static ZSTD_MODULE: Module = Module {
    source: source!("zstd.cu"),
    headers: &[
        CODEC_TABLES,
        EXECUTE_TABLES,
        TABLES,
        TILES,
        EXECUTE,
        source!("zstd_frames.cuh"),
        source!("zstd_fse.cuh"),
        source!("zstd_literals.cuh"),
        source!("zstd_sequences.cuh"),
    ],
};

/// Waits once, for the sizes in the blocks' headers. Scratch is a byte for each coded literal and 8
/// for each sequence, which is at most 8/3 of the output, and about 150 for each block.
///
/// # Safety
/// As for [`decompress`](super::decompress).
pub(super) unsafe fn zstd(stream: &Stream, pages: &[Compressed], error: Ptr<u64>) -> Result<()> {
    let launch = |kernel, grid, job: Zstd| {
        // SAFETY: each kernel takes this job. Its scratch is sized by the walk that then fills it,
        // and the caller answers for the pages.
        unsafe { stream.launch(ZSTD_MODULE.kernel(kernel), grid, job) }
    };
    let execution = Execution::try_new(stream, pages, Reach::Page, error)?;
    let counts = stream.alloc_zeroed(size_of::<Room>() + 2 * LENGTH_CLASSES * size_of::<u64>())?;
    let total: Ptr<Room> = stream.ptr(&counts);
    let mut job = Zstd {
        batch: execution.batch,
        total,
        classes: total.offset(1).cast(),
        rooms: scratch(stream, pages.len())?,
        blocks: Ptr::NULL,
        literals: Ptr::NULL,
        sequences: Ptr::NULL,
        queue: Ptr::NULL,
        tiles: execution.plans(stream)?,
        groups_taken: stream.ptr(&stream.alloc_zeroed(size_of::<u64>())?),
        sequence_jobs: 0,
        literal_jobs: 0,
    };
    let each_page = Grid::new(pages.len().div_ceil(PAGE_THREADS as usize), PAGE_THREADS);
    launch("measure_pages", each_page, job)?;

    let counts = stream.read::<u64>(&counts)?;
    let (total, classes) = counts.split_at(size_of::<Room>() / size_of::<u64>());
    let mut places = vec![0];
    for count in classes {
        places.push(places[places.len() - 1] + count);
    }
    let (sequence_jobs, jobs) = (places[LENGTH_CLASSES], places[2 * LENGTH_CLASSES]);
    job.blocks = scratch(stream, total[0] as usize)?;
    job.literals = scratch(stream, total[1] as usize)?;
    job.sequences = scratch(stream, total[2] as usize)?;
    job.queue = scratch(stream, jobs as usize)?;
    job.classes = stream.table(&places)?;
    job.sequence_jobs = sequence_jobs as u32;
    job.literal_jobs = (jobs - sequence_jobs) as u32;
    let groups =
        job.sequence_jobs.div_ceil(SEQUENCE_BLOCKS) + job.literal_jobs.div_ceil(LITERAL_BLOCKS);

    let decoders = (groups as usize).min(2 * stream.device().attributes().multiprocessors);

    launch("list_blocks", each_page, job)?;
    launch("decode_blocks", Grid::new(decoders, DECODE_THREADS), job)?;
    launch("link_blocks", each_page, job)?;
    // SAFETY: as for the launches above.
    unsafe { execution.launch(stream, &ZSTD_MODULE, job) }
}
