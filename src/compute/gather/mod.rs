//! Takes rows of any type by their indices. Null strings and lists come out empty.
//!
//! All columns go together, so launches grow only with how deep lists are within lists:
//!
//! ```text
//! indices ──► bitmaps and fixed-width values
//!         ──► sizes by tile ──► prefix sums ──► offsets ──► string bytes
//!                                                       ──► indices of list items ──► again
//! ```

mod parts;
mod ranges;

use std::sync::Arc;

use datafusion::common::Result;
use itertools::{Either, Itertools, izip};

pub(crate) use parts::{Extents, Part, Slots};

use super::column::{self, Bits, Integers, row_count};
use super::prefix;
use crate::array::DeviceBatch;
use crate::device::{
    Arena, DeviceBuffer, Grid, Header, Kernel, Module, Ptr, Stream, shared, source,
};

shared! {
    TABLES = "gather_tables.cuh" includes "column_tables.cuh";
    const THREADS: u32 = 256;
    const PER_THREAD: u32 = 4;
    const TILE: u32 = THREADS * PER_THREAD;
    /// A tile's own block copies less than two windows of bytes or items, and leaves each further
    /// window to a block of its own.
    const WINDOW: u64 = 131072;
    const REGIONS: u32 = 1024;

    /// A [`Selection`], and where its blocks start in a launch.
    struct Rows {
        indices: Ptr<u32>,
        order: Ptr<u32>,
        count: u32,
        tiles: u32,
        first_block: u32,
    }

    struct OrderTiles {
        rows: Rows,
        region_rows: u32,
    }

    struct SlotTask {
        rows: Rows,
        from: Bits,
        to: Ptr<u8>,
        /// Rows without a bit here become zeros.
        validity: Bits,
        /// A value is copied as `units` pieces of `unit` bytes. Bits have a `unit` of zero.
        unit: u32,
        units: u32,
    }

    struct RangeTask {
        rows: Rows,
        validity: Bits,
        offsets: Integers,
        /// The selected rows' ranges, if the caller has put them in `new_offsets`.
        extents: Ptr<u32>,
        /// Absent for lists, whose output is the indices of their items.
        bytes: Ptr<u8>,
        /// Each tile's size, and then where it starts.
        sums: Ptr<u64>,
        new_offsets: Ptr<u8>,
        to: Ptr<u8>,
        size: u32,
    }

    struct Tasks {
        tasks: Ptr<u8>,
        count: u32,
    }
}

pub(crate) const EXTENT: Header = source!("extent.cuh");
pub(crate) static MODULE: Module = Module {
    source: source!("gather.cu"),
    headers: &[TABLES, EXTENT, column::TABLES, column::READERS],
};
static ORDER_TILES: Kernel = MODULE.kernel("order_tiles");
static GATHER_SLOTS: Kernel = MODULE.kernel("gather_slots");

/// The rows to take.
#[derive(Clone)]
pub(crate) struct Selection {
    /// 32 bits each, from a 16-byte boundary. Without them, the first `count` rows are taken in order.
    indices: Option<DeviceBuffer>,
    count: usize,
    /// The order in which to work on the output's tiles, if not their own.
    order: Option<DeviceBuffer>,
}

impl Selection {
    /// The rows at `indices`.
    pub(crate) fn at(indices: DeviceBuffer) -> Self {
        Self {
            count: indices.len() / size_of::<u32>(),
            indices: Some(indices),
            order: None,
        }
    }

    /// The first `count` rows.
    pub(crate) fn first(count: usize) -> Self {
        Self {
            indices: None,
            count,
            order: None,
        }
    }

    /// The rows at `indices`, which are ascending runs. The runs are gathered side by side, so that
    /// what one brings into the cache serves the others.
    ///
    /// # Safety
    /// The indices must be a permutation.
    pub(crate) unsafe fn of_runs(stream: &Stream, indices: DeviceBuffer) -> Result<Self> {
        let mut selection = Self::at(indices);
        let tiles = selection.rows(stream, &mut 0)?.tiles as usize;
        // So few tiles run all at once anyway.
        if tiles <= 8 * stream.device().attributes().multiprocessors {
            return Ok(selection);
        }
        // The second half is the kernel's scratch.
        selection.order = Some(stream.alloc(2 * tiles * size_of::<u32>())?);
        let rows = selection.rows(stream, &mut 0)?;
        let arguments = OrderTiles {
            rows,
            region_rows: rows.count.div_ceil(REGIONS),
        };
        // SAFETY: every index is below the count, and so in one of the regions.
        unsafe { stream.launch(ORDER_TILES, Grid::new(1, REGIONS), arguments) }?;
        Ok(selection)
    }

    /// Pairs each of `parts` with this.
    pub(crate) fn of<'a>(&self, parts: Vec<Part<'a>>) -> Vec<(Part<'a>, Self)> {
        parts.into_iter().map(|part| (part, self.clone())).collect()
    }

    /// Describes it to kernels, with its blocks from `next_block`, which moves past them.
    fn rows(&self, stream: &Stream, next_block: &mut u32) -> Result<Rows> {
        let address = |buffer: &Option<_>| buffer.as_ref().map_or(Ptr::NULL, |b| stream.ptr(b));
        let count = row_count(self.count)?;
        // There is one offset more than rows.
        let tiles = count / TILE + 1;
        *next_block += tiles;
        Ok(Rows {
            indices: address(&self.indices),
            order: address(&self.order),
            count,
            tiles,
            first_block: *next_block - tiles,
        })
    }
}

/// The rows of `batch` at the 32-bit `indices`.
///
/// # Safety
/// The indices must start on a 16-byte boundary, and each be below the batch's row count.
pub unsafe fn gather(
    stream: &Stream,
    batch: &DeviceBatch,
    indices: &DeviceBuffer,
) -> Result<DeviceBatch> {
    let selection = Selection::at(indices.clone());
    let count = selection.count;
    let mut columns = batch.columns().to_vec();
    // SAFETY: the caller's promise.
    unsafe { gather_parts(stream, selection.of(Part::all(&mut columns, count))) }?;
    DeviceBatch::try_new(Arc::clone(batch.device()), batch.schema(), columns, count)
}

/// Replaces each part by its selected rows.
///
/// # Safety
/// Each selection must be within the rows that its part had, and expected extents must be written.
pub(crate) unsafe fn gather_parts(
    stream: &Stream,
    mut parts: Vec<(Part, Selection)>,
) -> Result<()> {
    while !parts.is_empty() {
        stream.device().load_modules(&[&MODULE, &prefix::MODULE])?;
        let (slots, ranges): (Vec<_>, Vec<_>) =
            parts
                .into_iter()
                .partition_map(|(part, selection)| match part {
                    Part::Slots(slots) => Either::Left((slots, selection)),
                    Part::Ranges(ranges) => Either::Right((ranges, selection)),
                });
        // SAFETY: the caller's promise, and for list items their valid offsets.
        unsafe {
            gather_slots(stream, slots)?;
            parts = ranges::gather(stream, ranges)?;
        }
    }
    Ok(())
}

/// # Safety
/// As for [`gather_parts`].
unsafe fn gather_slots(stream: &Stream, parts: Vec<(Slots, Selection)>) -> Result<()> {
    if parts.is_empty() {
        return Ok(());
    }
    let mut arena = Arena::default();
    let places = (parts.iter())
        .map(|(slots, selection)| arena.reserve(slots.bytes(selection.count)))
        .collect_vec();
    let memory = stream.alloc(arena.size())?;
    let (mut tasks, mut blocks) = (Vec::new(), 0);
    for ((slots, selection), place) in izip!(parts, places) {
        let (unit, units) = slots.width().map_or((0, 0), |width| {
            let unit = 1 << width.trailing_zeros().min(4);
            (unit, width as u32 / unit)
        });
        let validity = match &slots {
            Slots::Values { validity, .. } => Bits::of(stream, validity.as_ref()),
            Slots::Bits(_) => Bits::ALL,
        };
        let (from, to) = slots.replace(stream, memory.slice(place));
        tasks.push(SlotTask {
            rows: selection.rows(stream, &mut blocks)?,
            from,
            to,
            validity,
            unit,
            units,
        });
    }
    // SAFETY: the caller's promise, and each output has room for its selection.
    unsafe { launch(stream, GATHER_SLOTS, &tasks, blocks) }
}

/// # Safety
/// `tasks` must be what `kernel` takes, over `blocks` blocks, and lead only to the stream's memory.
unsafe fn launch<T: Copy>(stream: &Stream, kernel: Kernel, tasks: &[T], blocks: u32) -> Result<()> {
    let arguments = Tasks {
        tasks: stream.table(tasks)?.cast(),
        count: tasks.len() as u32,
    };
    // SAFETY: the caller's promise.
    unsafe { stream.launch(kernel, Grid::new(blocks as usize, THREADS), arguments) }
}
