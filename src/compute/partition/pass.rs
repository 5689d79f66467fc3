//! One stable pass that groups rows by up to 8 bits of their ids.
//!
//! ```text
//! ids ──► count_tiles ──► counts[digit][tile] ──► prefix sums ──► move_tiles ──► columns
//!                     └─► digits ───────────────────────────────►
//! ```
//!
//! Few rows are bound by launches, not by memory. A *wide* pass takes them by up to 13 bits at once:
//! the same steps, with smaller tiles and no staging.

use std::ops::Range;

use datafusion::common::Result;
use itertools::{Itertools, izip};

use crate::compute::column::{self, Bits, Integers};
use crate::compute::gather::{self, Extents, Slots};
use crate::compute::hash::{self, Divisor};
use crate::compute::prefix;
use crate::device::{
    Arena, Array, DeviceBuffer, Grid, Header, Kernel, Module, Ptr, Stream, shared, source,
};

shared! {
    TABLES = "partition_tables.cuh" includes "column_tables.cuh", "hash_tables.cuh";
    pub(super) const RADIX: u32 = 256;
    /// A block has at least a thread for each digit.
    const MOST_THREADS: u32 = 512;
    const PER_THREAD: u32 = 16;
    const NARROW_BITS: u32 = 2;
    const WIDE_RADIX: u32 = 8192;
    const WIDE_TILE: u32 = 256 * PER_THREAD;
    const WIDE_THREADS: u32 = 1024;
    /// Wider values fit shared memory only half a tile at a time.
    const STAGED_WIDTH: u32 = 8;
    /// Columns travel in the launch's arguments, which spares small inputs a transfer.
    const COLUMNS_PER_LAUNCH: usize = 32;

    pub(super) enum Source: u8 {
        Ids,
        /// The hash of one integer key, which is quicker to compute than to store.
        Hash,
        RoundRobin,
    }

    pub(super) enum BadId: u32 { Null, OutOfRange }

    struct Tiles {
        /// In a wide pass, each row's digit above its rank.
        digits: Ptr<u32>,
        /// By digit and then tile: its rows, and after the prefix sums those of earlier tiles.
        /// A wide pass has them by tile and then digit.
        counts: Ptr<u32>,
        totals: Ptr<u32>,
        rows: u32,
        bits: u32,
    }

    struct Count {
        tiles: Tiles,
        values: Integers,
        validity: Bits,
        partitions: Divisor,
        kept_ids: Ptr<u16>,
        error: Ptr<u64>,
        limit: u32,
        first_turn: u32,
        shift: u32,
        source: Source,
    }

    struct CountSorted {
        ids: Ptr<u16>,
        sizes: Ptr<u32>,
        rows: u32,
        partitions: u32,
    }

    pub(super) enum Kind: u8 {
        /// Their output starts zeroed.
        Bits,
        Values,
        RowNumbers,
        /// Made from 32-bit offsets in `values` and the validity in `bits`.
        Extents,
    }

    pub(super) struct Column {
        bits: Bits,
        values: Ptr<u8>,
        to: Ptr<u8>,
        kind: Kind,
        /// Zero for bits.
        width: u8,
        /// Which half of each tile, for wide values.
        half: u8,
    }

    struct Move {
        tiles: Tiles,
        scatter_map: Ptr<u32>,
        column_count: u32,
        columns: Array<Column, COLUMNS_PER_LAUNCH>,
    }
}

const HEADERS: &[Header] = &[
    TABLES,
    source!("rank.cuh"),
    gather::EXTENT,
    column::TABLES,
    column::READERS,
    hash::TABLES,
    hash::FOLDHASH,
];
pub(crate) static COUNT_MODULE: Module = Module {
    source: source!("count.cu"),
    headers: HEADERS,
};
pub(crate) static MOVE_MODULE: Module = Module {
    source: source!("move.cu"),
    headers: HEADERS,
};
static COUNT_TILES: Kernel = COUNT_MODULE.kernel("count_tiles");
static RANK_WIDE: Kernel = COUNT_MODULE.kernel("rank_wide");
static SUM_WIDE: Kernel = COUNT_MODULE.kernel("sum_wide");
static MOVE_WIDE: Kernel = MOVE_MODULE.kernel("move_wide");
static COUNT_SORTED: Kernel = COUNT_MODULE.kernel("count_sorted");
static MOVE_TILES: Kernel = MOVE_MODULE.kernel("move_tiles");

/// Where each row's id comes from.
#[derive(Clone, Copy)]
pub(super) struct Ids {
    pub(super) source: Source,
    pub(super) values: Integers,
    pub(super) validity: Bits,
    pub(super) partitions: Divisor,
    /// The lowest bad id, read as unsigned.
    pub(super) limit: u32,
    /// The partition of row 0, in round-robin.
    pub(super) first_turn: u32,
    pub(super) rows: u32,
    /// Where a bad id is reported.
    pub(super) error: Ptr<u64>,
    pub(super) is_wide: bool,
}

/// Rows that are counted by digit, and can be moved.
pub(super) struct Pass<'a> {
    stream: &'a Stream<'a>,
    tiles: Tiles,
    threads: u32,
    is_wide: bool,
}

impl Column {
    /// Whether a pass moves `slots` itself. Anything else is gathered by the rows' numbers.
    pub(super) fn can_move(slots: &Slots) -> bool {
        matches!(slots.width(), None | Some(1 | 2 | 4 | 8 | 16))
    }

    /// Columns that move `parts`, of `rows` rows, into one new allocation, which takes their place.
    pub(super) fn of_parts(
        stream: &Stream,
        mut parts: Vec<Slots>,
        rows: usize,
    ) -> Result<Vec<Self>> {
        if parts.is_empty() {
            return Ok(Vec::new());
        }
        // Bitmaps go first, so that one call zeroes them all.
        parts.sort_by_key(Slots::width);
        let mut arena = Arena::default();
        let places = parts
            .iter()
            .map(|part| arena.reserve(part.bytes(rows)))
            .collect_vec();
        let memory = stream.alloc(arena.size())?;
        let bitmaps = izip!(&parts, &places).take_while(|(part, _)| part.width().is_none());
        let zeroed = bitmaps.last().map_or(0, |(_, place)| place.end);
        stream.set(&memory.slice(0..zeroed), 0)?;

        let columns = izip!(parts, places).flat_map(|(part, place)| {
            let (kind, width) =
                (part.width()).map_or((Kind::Bits, 0), |width| (Kind::Values, width as u8));
            let (bits, to) = part.replace(stream, memory.slice(place));
            let halves = 0..width.div_ceil(STAGED_WIDTH as u8).max(1);
            halves.map(move |half| Self {
                bits,
                values: bits.bytes,
                to,
                kind,
                width,
                half,
            })
        });
        Ok(columns.collect())
    }

    /// Writes where each row came from, in 32 bits.
    pub(super) fn row_numbers(to: Ptr<u8>) -> Self {
        Self {
            bits: Bits::ALL,
            values: Ptr::NULL,
            to,
            kind: Kind::RowNumbers,
            width: size_of::<u32>() as u8,
            half: 0,
        }
    }

    pub(super) fn extents(extents: Extents) -> Self {
        Self {
            bits: extents.validity,
            values: extents.offsets,
            kind: Kind::Extents,
            ..Self::row_numbers(extents.to)
        }
    }
}

impl<'a> Pass<'a> {
    /// Counts the rows by the `bits` of their ids. Each digit's total goes to `totals`, and the
    /// whole ids to `kept_ids` unless that is null.
    ///
    /// # Safety
    /// The stream must have given out all the addresses, for that many rows and digits.
    pub(super) unsafe fn count(
        stream: &'a Stream<'a>,
        ids: Ids,
        bits: Range<u32>,
        totals: Ptr<u32>,
        kept_ids: Ptr<u16>,
    ) -> Result<Self> {
        let radix = 1 << bits.len();
        let is_wide = ids.is_wide;
        let threads = if is_wide {
            WIDE_TILE / PER_THREAD
        } else {
            threads(stream)
        };
        let tile_count = ids.rows.div_ceil(threads * PER_THREAD);
        let digit_words = match bits.len() as u32 {
            _ if is_wide => PER_THREAD,
            ..=NARROW_BITS => 1,
            _ => PER_THREAD / 4,
        };
        let digit_words = (tile_count * threads * digit_words) as usize;
        let counts = radix * tile_count as usize;
        let digits = stream.ptr(&stream.alloc((digit_words + counts) * size_of::<u32>())?);
        let tiles = Tiles {
            digits,
            counts: digits.offset(digit_words),
            totals,
            rows: ids.rows,
            bits: bits.len() as u32,
        };
        let arguments = Count {
            tiles,
            values: ids.values,
            validity: ids.validity,
            partitions: ids.partitions,
            kept_ids,
            error: ids.error,
            limit: ids.limit,
            first_turn: ids.first_turn,
            shift: bits.start,
            source: ids.source,
        };
        let pass = Self {
            stream,
            tiles,
            threads,
            is_wide,
        };
        // SAFETY: the caller's promise, and the scratch is sized for this grid.
        unsafe {
            let kernel = if is_wide { RANK_WIDE } else { COUNT_TILES };
            stream.launch(kernel, pass.grid(), arguments)?;
            // A lone tile's counts are the totals, and the kernels put them there.
            if tile_count > 1 && is_wide {
                stream.launch(SUM_WIDE, Grid::new(radix / 32, WIDE_THREADS), tiles)?;
            } else if tile_count > 1 {
                prefix::sum_equal_runs(stream, tiles.counts, radix, tile_count, totals)?;
            }
        }
        Ok(pass)
    }

    /// Each row's new place, in 32 bits.
    pub(super) fn scatter_map(&self) -> Result<DeviceBuffer> {
        let map = self
            .stream
            .alloc(self.tiles.rows as usize * size_of::<u32>())?;
        // SAFETY: the map has an entry for each row.
        unsafe { self.launch_move(self.stream.ptr(&map), &[]) }?;
        Ok(map)
    }

    /// Writes the columns' rows in their new order.
    ///
    /// # Safety
    /// The columns must have the rows that were counted, and parts must pass [`Column::can_move`].
    pub(super) unsafe fn move_rows(&self, mut columns: &[Column]) -> Result<()> {
        while !columns.is_empty() {
            let now;
            (now, columns) = columns.split_at(self.columns_in_launch(columns));
            // SAFETY: the caller's promise, and each output is as long as its input.
            unsafe { self.launch_move(Ptr::NULL, now) }?;
        }
        Ok(())
    }

    /// How many of `columns` to move together. Neighbouring tiles share sectors of the output, and
    /// drift apart over several wide columns, which then costs more than ranking again for each.
    fn columns_in_launch(&self, columns: &[Column]) -> usize {
        const MOST_BYTES: u8 = 12;
        let resident = 2 * self.stream.device().attributes().multiprocessors as u32;
        // With few digits, runs are long and share few sectors.
        let drifts = self.tiles.bits > 4 && self.tile_count() > resident;
        let mut bytes = 0;
        let fits = |column: &&Column| {
            bytes += column.width.min(STAGED_WIDTH as u8) * (1 - column.half);
            bytes <= MOST_BYTES
        };
        let fitting = match drifts {
            true => columns.iter().take_while(fits).count(),
            false => columns.len(),
        };
        fitting.min(COLUMNS_PER_LAUNCH)
    }

    /// # Safety
    /// The map, unless it is null, and the columns must have the rows that were counted.
    unsafe fn launch_move(&self, scatter_map: Ptr<u32>, columns: &[Column]) -> Result<()> {
        let mut arguments = Move {
            tiles: self.tiles,
            scatter_map,
            column_count: columns.len() as u32,
            columns: [Column::row_numbers(Ptr::NULL); COLUMNS_PER_LAUNCH],
        };
        arguments.columns[..columns.len()].copy_from_slice(columns);
        let (kernel, grid) = match self.is_wide {
            true => (
                MOVE_WIDE,
                Grid::new(
                    self.tiles.rows.div_ceil(WIDE_THREADS) as usize,
                    WIDE_THREADS,
                ),
            ),
            false => (
                MOVE_TILES,
                self.grid().with_shared_memory(tile_bytes(self.threads)),
            ),
        };
        // SAFETY: the caller's promise. The places are a permutation, whatever the ids were.
        unsafe { self.stream.launch(kernel, grid, arguments) }
    }

    fn tile_count(&self) -> u32 {
        self.tiles.rows.div_ceil(self.threads * PER_THREAD)
    }

    fn grid(&self) -> Grid {
        Grid::new(self.tile_count() as usize, self.threads)
    }
}

/// Whether a wide pass is the way to take these rows, and to move `bytes` of them.
pub(super) fn is_wide(rows: u32, partitions: u32, bytes: usize) -> bool {
    // Its scattered writes are quick only within the cache.
    let is_few = rows <= 1 << 18 || rows <= 1 << 22 && bytes <= 16 << 20;
    partitions <= WIDE_RADIX && (rows <= WIDE_TILE || partitions > RADIX && is_few)
}

/// The shared memory for a tile's order and one of its columns, which may start anywhere.
fn tile_bytes(threads: u32) -> usize {
    (threads * PER_THREAD * (size_of::<u32>() as u32 + STAGED_WIDTH) + 16) as usize
}

/// Large tiles give long runs of output, but one block must compute while another waits for memory.
fn threads(stream: &Stream) -> u32 {
    match stream.device().attributes().shared_memory >= 2 * tile_bytes(MOST_THREADS) {
        true => MOST_THREADS,
        false => RADIX,
    }
}

/// Writes the number of rows in each partition to `sizes`, given the ids in ascending order.
///
/// # Safety
/// The stream must have given out `sizes`, for that many partitions.
pub(super) unsafe fn count_sorted(
    stream: &Stream,
    ids: &DeviceBuffer,
    partitions: u32,
    sizes: Ptr<u32>,
) -> Result<()> {
    let arguments = CountSorted {
        ids: stream.ptr(ids),
        sizes,
        rows: (ids.len() / size_of::<u16>()) as u32,
        partitions,
    };
    let grid = Grid::new(partitions.div_ceil(RADIX) as usize, RADIX);
    // SAFETY: the caller's promise. The searches stay within the ids, sorted or not.
    unsafe { stream.launch(COUNT_SORTED, grid, arguments) }
}
