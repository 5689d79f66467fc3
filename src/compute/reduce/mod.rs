//! Counts, sums, minima and maxima of columns by group. Each result can be reduced again with
//! others of its kind, and none depends on the order of the rows.

mod finish;

use arrow::datatypes::DataType;
use datafusion::common::{Result, assert_or_internal_err};
use itertools::{Itertools, izip};

pub(crate) use self::finish::{Finisher, MODULE as FINISH_MODULE};
use super::FLOATS;
use super::column::{bitmap_bytes, row_count};
use super::group::Groups;
use super::select::RowList;
use super::values::{self, Kind, ROW_THREADS, Values, flat_array, slot_bytes};
use crate::array::DeviceArray;
use crate::device::{Arena, Array, Grid, Header, Kernel, Module, Ptr, Stream, shared, source};

shared! {
    TABLES = "reduce_tables.cuh" includes "values_tables.cuh";

    const DIGITS: u32 = 4;

    pub(crate) enum Reducer: u32 {
        /// The rows that are not null.
        Count,
        /// Of integers or decimals. It wraps around in their width, as DataFusion's does.
        Sum,
        /// Of the upper halves of 128-bit decimals, which tell how often their sum wrapped around.
        SumOfHighs,
        /// Of doubles, into a state for a [`Finisher`].
        FloatSum,
        /// Like it, of the upper and the lower bits of the doubles' exact squares.
        SquareHighs,
        SquareLows,
        MergeFloatSums,
        Min,
        Max,
    }

    const SEATS: u32 = 512;

    /// What is summed in shared memory first.
    enum Near: u32 {
        Nothing,
        /// Each thread has all of a task's cells.
        OwnCells,
        /// The block has those of up to `SEATS` groups.
        Seats,
    }

    struct Window {
        lowest_bin: u32,
        specials: u32,
    }

    struct FloatSum {
        digits: Array<u64, 4>,
        window: Window,
    }

    struct Task {
        values: Values,
        cells: Ptr<u64>,
        /// For float sums, each group's.
        windows: Ptr<Window>,
        results: Ptr<u8>,
        validity: Ptr<u32>,
        cell_count: u32,
        /// That of the results.
        width: u32,
        reducer: Reducer,
    }

    struct Reduce {
        tasks: Ptr<Task>,
        ids: Ptr<u32>,
        count: u32,
        rows: u32,
        groups: u32,
        /// A power of two.
        copies: u32,
        /// A multiple of 4.
        rows_per_thread: u32,
        near: Near,
    }
}

const FLOAT_SUMS: Header = source!("float_sum.cuh");

pub(crate) static MODULE: Module = Module {
    source: source!("reduce.cu"),
    headers: &values::headers_with!(TABLES, FLOAT_SUMS, FLOATS),
};
static FIND_WINDOWS: Kernel = MODULE.kernel("find_windows");
static ACCUMULATE: Kernel = MODULE.kernel("accumulate");
static FOLD_COPIES: Kernel = MODULE.kernel("fold_copies");
static WRITE_RESULTS: Kernel = MODULE.kernel("write_results");

/// Groups are copied until they have this many cells, which the cache holds easily.
const SPREAD_CELLS: usize = 1 << 14;
/// A block of threads with so many each takes 48 KB.
const MOST_OWN_CELLS: usize = 24;
const MOST_COPIES: usize = 1 << 10;
const FLOAT_SUM: DataType = DataType::FixedSizeBinary(size_of::<FloatSum>() as i32);

impl Reducer {
    /// What reduces this one's results.
    pub(crate) fn merger(self) -> Self {
        match self {
            Self::Count | Self::SumOfHighs => Self::Sum,
            _ if self.sums_floats() => Self::MergeFloatSums,
            other => other,
        }
    }

    pub(crate) fn result_type(self, input: &DataType) -> DataType {
        match self {
            Self::Count => DataType::Int64,
            _ if self.sums_floats() => FLOAT_SUM,
            _ => input.clone(),
        }
    }

    pub(crate) fn accepts(self, input: &DataType) -> bool {
        match self {
            Self::Count => true,
            Self::Sum => matches!(Kind::of(input), Ok(Kind::Signed | Kind::Unsigned)),
            Self::SumOfHighs => matches!(input, DataType::Decimal128(..)),
            Self::FloatSum | Self::SquareHighs | Self::SquareLows => *input == DataType::Float64,
            Self::MergeFloatSums => *input == FLOAT_SUM,
            Self::Min | Self::Max => Kind::of_comparable(input).is_ok(),
        }
    }

    fn picks_row(self) -> bool {
        matches!(self, Self::Min | Self::Max)
    }

    fn sums_floats(self) -> bool {
        matches!(
            self,
            Self::FloatSum | Self::SquareHighs | Self::SquareLows | Self::MergeFloatSums
        )
    }

    fn is_sum(self) -> bool {
        !matches!(self, Self::Count | Self::Min | Self::Max)
    }

    /// A count, and then the digits that any of `values` can reach in a result of `width` bytes.
    fn cell_count(self, values: &Values, width: usize) -> usize {
        1 + match self {
            Self::Sum if width <= size_of::<u64>() => 1,
            Self::Sum => DIGITS.min(values.width / 4 + 1) as usize,
            _ if self.is_sum() => DIGITS as usize,
            _ => 0,
        }
    }
}

/// Reduces each column over `rows` rows, of which there must be some. A count needs no column.
/// Without `groups`, there is one.
pub(crate) fn reduce(
    stream: &Stream,
    columns: &[(Reducer, Option<&DeviceArray>)],
    rows: usize,
    groups: Option<&Groups>,
) -> Result<Vec<DeviceArray>> {
    let ids = groups.map(|groups| &groups.ids);
    let fits = |(reducer, column): &(Reducer, Option<&DeviceArray>)| match column {
        Some(column) => column.len == rows && reducer.accepts(&column.data_type),
        None => *reducer == Reducer::Count,
    };
    assert_or_internal_err!(
        rows > 0 && columns.iter().all(fits) && ids.is_none_or(|ids| ids.len() == rows),
        "These columns cannot be reduced"
    );
    if columns.is_empty() {
        return Ok(Vec::new());
    }
    let groups = ids.map_or(1, RowList::among);
    let copies = (SPREAD_CELLS.min(rows / 16) / groups).clamp(1, MOST_COPIES);
    let copies = 1 << copies.ilog2();

    let (mut scratch, mut kept, mut places) = (Arena::default(), Arena::default(), Vec::new());
    for &(reducer, column) in columns {
        let data_type = match column {
            _ if reducer.picks_row() => DataType::UInt32,
            Some(column) => reducer.result_type(&column.data_type),
            None => DataType::Int64,
        };
        let values = column.map_or(Ok(Values::NONE), |column| Values::of(stream, column))?;
        let has_nulls = reducer.is_sum() && column.is_some_and(|column| column.validity.is_some());
        let cell_count = reducer.cell_count(&values, slot_bytes(&data_type, 1)?);
        places.push((
            values,
            cell_count as u32,
            scratch.reserve(cell_count * groups * copies * size_of::<u64>()),
            (reducer.sums_floats()).then(|| scratch.reserve(groups * size_of::<Window>())),
            kept.reserve(slot_bytes(&data_type, groups)?),
            has_nulls.then(|| kept.reserve(bitmap_bytes(groups))),
            data_type,
        ));
    }
    let scratch = stream.ptr::<u8>(&stream.alloc_zeroed(scratch.size())?);
    let kept = stream.alloc(kept.size())?;
    let (mut tasks, mut outputs) = (Vec::new(), Vec::new());
    for (&(reducer, _), (values, cell_count, cells, windows, results, validity, data_type)) in
        izip!(columns, places)
    {
        let (results, validity) = (kept.slice(results), validity.map(|at| kept.slice(at)));
        tasks.push(Task {
            values,
            cells: scratch.offset(cells.start).cast(),
            windows: windows.map_or(Ptr::NULL, |at| scratch.offset(at.start).cast()),
            results: stream.ptr(&results),
            validity: validity.as_ref().map_or(Ptr::NULL, |bits| stream.ptr(bits)),
            cell_count,
            width: slot_bytes(&data_type, 1)? as u32,
            reducer,
        });
        outputs.push((data_type, results, validity));
    }

    let cells = tasks.iter().map(|task| task.cell_count as usize).max();
    let (near, shared_cells) = match cells.unwrap_or(0) {
        cells if groups > 1 && cells * groups <= MOST_OWN_CELLS => {
            (Near::OwnCells, cells * groups * ROW_THREADS as usize)
        }
        cells if groups > SEATS as usize && groups < rows => {
            (Near::Seats, (1 + cells) * SEATS as usize)
        }
        _ => (Near::Nothing, 0),
    };
    // Where a thread's sums stay with it, more rows spare atomics, as long as the card is filled.
    let resident = 2048 * stream.device().attributes().multiprocessors;
    let most_rows = if groups == 1 || near == Near::OwnCells {
        64
    } else {
        8
    };
    let job = Reduce {
        rows_per_thread: (rows / resident).clamp(8, most_rows).next_multiple_of(4) as u32,
        near,
        tasks: stream.table(&tasks)?,
        ids: ids.map_or(Ptr::NULL, |ids| ids.ptr(stream)),
        count: tasks.len() as u32,
        rows: row_count(rows)?,
        groups: groups as u32,
        copies: copies as u32,
    };
    let launch_with = |kernel, items: usize, per_block: u32, shared_cells: usize| {
        let blocks = items.div_ceil(per_block as usize) * tasks.len();
        let shared_bytes = shared_cells * size_of::<u64>();
        let grid = Grid::new(blocks, ROW_THREADS).with_shared_memory(shared_bytes);
        // SAFETY: each task's column has the rows and its reducer's type, and its cells and results
        // have room for the groups that the ids are among.
        unsafe { stream.launch(kernel, grid, job) }
    };
    let launch = |kernel, items, per_block| launch_with(kernel, items, per_block, 0);
    let tile_rows = ROW_THREADS * job.rows_per_thread;
    if columns.iter().any(|(reducer, _)| reducer.sums_floats()) {
        launch(FIND_WINDOWS, rows, tile_rows)?;
    }
    launch_with(ACCUMULATE, rows, tile_rows, shared_cells)?;
    if copies > 1 {
        launch(FOLD_COPIES, groups, ROW_THREADS / 32)?;
    }
    launch(WRITE_RESULTS, groups, ROW_THREADS)?;

    let results = izip!(columns, outputs).map(|(column, (data_type, results, validity))| {
        match column {
            (reducer, Some(column)) if reducer.picks_row() => {
                // SAFETY: each group has a row, so one was picked.
                let best = unsafe { RowList::new(results, rows) };
                Ok(best.take_arrays(stream, &[(*column).clone()])?.remove(0))
            }
            _ => flat_array(&data_type, groups, results, validity, &[]),
        }
    });
    results.try_collect()
}
