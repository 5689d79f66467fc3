//! Exclusive prefix sums over tile counts.

use datafusion::common::Result;

use crate::device::{Grid, Kernel, Module, Ptr, Stream, shared, source};

shared! {
    TABLES = "prefix_tables.cuh";
    const MOST_THREADS: u32 = 1024;
    const PER_THREAD: u32 = 8;

    struct PrefixSums {
        values: Ptr<u8>,
        totals: Ptr<u8>,
        bounds: Ptr<u32>,
        len: u32,
    }
}

pub(crate) static MODULE: Module = Module {
    source: source!("prefix.cu"),
    headers: &[TABLES],
};
static SUMS_OF_U32: Kernel = MODULE.kernel("prefix_sums_of_u32");
static SUMS_OF_U64: Kernel = MODULE.kernel("prefix_sums_of_u64");

/// Replaces each of `runs` runs of `len` values by its prefix sums, and writes its total.
///
/// # Safety
/// The stream must have given out both addresses, for that many values.
pub(crate) unsafe fn sum_equal_runs(
    stream: &Stream,
    values: Ptr<u32>,
    runs: usize,
    len: u32,
    totals: Ptr<u32>,
) -> Result<()> {
    let arguments = PrefixSums {
        values: values.cast(),
        totals: totals.cast(),
        bounds: Ptr::NULL,
        len,
    };
    // SAFETY: the caller's promise.
    unsafe { stream.launch(SUMS_OF_U32, grid(runs, len), arguments) }
}

/// The same for the runs between ascending `bounds`.
///
/// # Safety
/// As for [`sum_equal_runs`].
pub(crate) unsafe fn sum_runs(
    stream: &Stream,
    values: Ptr<u64>,
    bounds: &[u32],
    totals: Ptr<u64>,
) -> Result<()> {
    let lengths = bounds.windows(2).map(|run| run[1] - run[0]);
    let grid = grid(lengths.len(), lengths.max().unwrap_or(0));
    let arguments = PrefixSums {
        values: values.cast(),
        totals: totals.cast(),
        bounds: stream.table(bounds)?,
        len: 0,
    };
    // SAFETY: the caller's promise.
    unsafe { stream.launch(SUMS_OF_U64, grid, arguments) }
}

fn grid(runs: usize, longest: u32) -> Grid {
    let threads = longest.div_ceil(PER_THREAD).next_multiple_of(32);
    Grid::new(runs, threads.clamp(32, MOST_THREADS))
}
