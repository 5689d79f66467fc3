//! Snappy and LZ4: formats that are one chain of byte-aligned elements, each of which says where
//! the next starts.

use datafusion::common::Result;

use super::execute::{Batch, EXECUTE, EXECUTE_TABLES, Execution, Reach, TILES, scratch};
use super::{CODEC_TABLES, Compressed};
use crate::device::{Grid, Header, Module, Ptr, Stream, shared, source};

shared! {
    TABLES = "elements_tables.cuh" includes "execute_tables.cuh";
    /// The bytes of input that a warp indexes at once.
    const WINDOW: u32 = 4096;
    /// The bytes of input for each checkpoint, from which one thread reads elements.
    const CHUNK: u32 = 16;
    const INDEX_THREADS: u32 = 128;
    /// The bytes of LZ4 input for each of `run_ends`.
    const RUN_STEP: u32 = 256;

    /// What the elements that start in a window come to. Positions are within the page.
    struct Window {
        /// Where the first starts.
        entry: u32,
        /// Where the last ends. Zero until the window is indexed.
        exit: u32,
        output_start: u32,
        /// Its checkpoints mean nothing if this is zero.
        output_len: u32,
    }

    struct PageWindow {
        page: u32,
        window: u32,
    }

    /// The chunks whose elements make up a tile: `first`, and `second` to `last`. A long literal may
    /// lie between the first two.
    struct TileChunks {
        first: u32,
        second: u32,
        last: u32,
    }

    struct Elements {
        batch: Batch,
        /// For each page, the number of windows before it.
        first_windows: Ptr<u32>,
        /// The windows to index from a guess.
        guesses: Ptr<PageWindow>,
        windows: Ptr<Window>,
        checkpoints: Ptr<u32>,
        tiles: Ptr<TileChunks>,
        /// For LZ4, at each step of input, where the first byte other than 255 is.
        run_ends: Ptr<u32>,
        guess_count: u32,
        window_count: u32,
    }
}

const HEADERS: &[Header] = &[
    CODEC_TABLES,
    EXECUTE_TABLES,
    TABLES,
    TILES,
    EXECUTE,
    source!("element_index.cuh"),
    source!("element_tiles.cuh"),
];

pub(crate) static SNAPPY_MODULE: Module = Module {
    source: source!("snappy.cu"),
    headers: HEADERS,
};

pub(crate) static LZ4_MODULE: Module = Module {
    source: source!("lz4.cu"),
    headers: HEADERS,
};

/// # Safety
/// As for [`decompress`](super::decompress).
pub(super) unsafe fn snappy(stream: &Stream, pages: &[Compressed], error: Ptr<u64>) -> Result<()> {
    let execution = Execution::try_new(stream, pages, Reach::Span, error)?;
    let job = Elements::try_new(stream, pages, &execution)?;
    // SAFETY: the job's scratch is sized for the pages, for which the caller answers.
    unsafe { job.launch(stream, &SNAPPY_MODULE, &execution) }
}

/// # Safety
/// As for [`decompress`](super::decompress).
pub(super) unsafe fn lz4(stream: &Stream, pages: &[Compressed], error: Ptr<u64>) -> Result<()> {
    let execution = Execution::try_new(stream, pages, Reach::Page, error)?;
    let mut job = Elements::try_new(stream, pages, &execution)?;
    let steps = job.window_count as usize * (WINDOW / RUN_STEP) as usize;
    job.run_ends = scratch(stream, steps)?;
    let grid = Grid::new(steps.div_ceil(INDEX_THREADS as usize), INDEX_THREADS);
    // SAFETY: the job's scratch is sized for the pages, for which the caller answers.
    unsafe {
        stream.launch(LZ4_MODULE.kernel("find_run_ends"), grid, job)?;
        job.launch(stream, &LZ4_MODULE, &execution)
    }
}

impl Elements {
    fn try_new(stream: &Stream, pages: &[Compressed], execution: &Execution) -> Result<Self> {
        let mut first_windows = Vec::with_capacity(pages.len());
        let mut guesses = Vec::new();
        let mut window_count = 0;
        for (page, sizes) in (0..).zip(pages) {
            let windows = sizes.input_len.div_ceil(WINDOW);
            first_windows.push(window_count);
            window_count += windows;
            // A page that did not shrink is a few long literals, where guesses are all wrong.
            if windows > 1 && sizes.input_len < sizes.output_len {
                guesses.extend((0..windows).map(|window| PageWindow { page, window }));
            }
        }
        let windows = window_count as usize;
        Ok(Self {
            batch: execution.batch,
            first_windows: stream.table(&first_windows)?,
            guesses: stream.table(&guesses)?,
            windows: stream.ptr(&stream.alloc_zeroed(windows * size_of::<Window>())?),
            checkpoints: scratch(stream, windows * (WINDOW / CHUNK) as usize)?,
            tiles: execution.plans(stream)?,
            run_ends: Ptr::NULL,
            guess_count: guesses.len() as u32,
            window_count,
        })
    }

    /// # Safety
    /// The stream must hold all that the job points at.
    unsafe fn launch(
        self,
        stream: &Stream,
        module: &'static Module,
        execution: &Execution,
    ) -> Result<()> {
        let warps = |count: u32| Grid::warps(count as usize, INDEX_THREADS);
        let (guesses, pages) = (warps(self.guess_count), warps(self.batch.page_count));
        // SAFETY: each takes this job, and checks what it reads against the pages' lengths.
        unsafe {
            stream.launch(module.kernel("guess_windows"), guesses, self)?;
            stream.launch(module.kernel("repair_windows"), guesses, self)?;
            stream.launch(module.kernel("chain_windows"), pages, self)?;
            execution.launch(stream, module, self)
        }
    }
}
