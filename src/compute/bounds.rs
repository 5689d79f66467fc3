//! The least and the greatest value of columns of integers.

use std::ops::RangeInclusive;

use datafusion::common::Result;

use super::column::row_count;
use super::values::{self, Keys, Kind, ROW_THREADS};
use crate::array::DeviceArray;
use crate::device::{Grid, Kernel, Module, Ptr, Stream, shared, source};

shared! {
    TABLES = "bounds_tables.cuh" includes "values_tables.cuh";
    const ROWS_PER_THREAD: u32 = 16;

    struct Bounds {
        columns: Keys,
        /// For each column, the complement of its least value, and its greatest, from `i64::MIN`.
        highest: Ptr<u64>,
        rows: u32,
    }
}

pub(crate) static MODULE: Module = Module {
    source: source!("bounds.cu"),
    headers: &values::headers_with!(TABLES),
};
static FIND_BOUNDS: Kernel = MODULE.kernel("find_bounds");

/// For each of `columns`, which have `rows` rows, the range of the values that are not null. It is
/// empty if there are none, and absent unless they are integers strictly within 64 signed bits.
pub(crate) fn integer_bounds(
    stream: &Stream,
    columns: &[DeviceArray],
    rows: usize,
) -> Result<Vec<Option<RangeInclusive<i64>>>> {
    let is_integer = |column: &&DeviceArray| {
        let kind = Kind::of(&column.data_type);
        column.len == rows && matches!(kind, Ok(Kind::Signed | Kind::Unsigned))
    };
    let integers: Vec<_> = columns.iter().filter(is_integer).cloned().collect();
    if integers.is_empty() {
        return Ok(vec![None; columns.len()]);
    }
    let highest = stream.alloc_zeroed(2 * integers.len() * size_of::<u64>())?;
    let job = Bounds {
        columns: Keys::of(stream, &integers)?,
        highest: stream.ptr(&highest),
        rows: row_count(rows)?,
    };
    let blocks = rows.div_ceil((ROW_THREADS * ROWS_PER_THREAD) as usize) * integers.len();
    // SAFETY: each column has the rows, and two words.
    unsafe { stream.launch(FIND_BOUNDS, Grid::new(blocks, ROW_THREADS), job) }?;
    let highest = stream.read::<i64>(&highest)?;
    let mut ranges = (highest.chunks(2)).map(|pair| !pair[0] ^ i64::MIN..=pair[1] ^ i64::MIN);
    let is_exact = |range: &RangeInclusive<_>| *range.start() > i64::MIN && *range.end() < i64::MAX;
    let bounds = columns.iter().map(|column| {
        let range = is_integer(&column).then(|| ranges.next())?;
        range.filter(is_exact)
    });
    Ok(bounds.collect())
}
