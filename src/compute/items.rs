//! The items of a column of lists, each with the row that it is in.

use std::ops::Range;

use datafusion::common::{Result, internal_err};

use super::column::{bitmap_bytes, row_count};
use super::select::{RowList, mask_array};
use super::values::{self, Values, per_row};
use crate::array::{DeviceArray, Layout};
use crate::device::{Module, Ptr, Stream, shared, source};

shared! {
    TABLES = "items_tables.cuh" includes "values_tables.cuh";

    struct FindLists {
        lists: Values,
        found: Ptr<u32>,
        is_kept: Ptr<u32>,
        first: u64,
        items: u32,
        rows: u32,
    }
}

pub(crate) static MODULE: Module = Module {
    source: source!("items.cu"),
    headers: &values::headers_with!(TABLES),
};

/// Where the items of `lists` are among all those of its child.
pub(crate) fn item_range(stream: &Stream, lists: &DeviceArray) -> Result<Range<usize>> {
    let Layout::List { offsets, .. } = &lists.layout else {
        return internal_err!("A column of type {} has no offsets", lists.data_type);
    };
    Ok(offsets.read(stream, 0)? as usize..offsets.read(stream, lists.len)? as usize)
}

/// The items in a part of the [`item_range`], but for those that a null hides, and their rows.
pub(crate) fn items_with_rows(
    stream: &Stream,
    lists: &DeviceArray,
    range: Range<usize>,
) -> Result<(DeviceArray, RowList)> {
    let (Layout::List { child, .. }, 1..) = (&lists.layout, lists.len) else {
        return internal_err!("There are no lists of type {}", lists.data_type);
    };
    let items = child.slice(range.start, range.len());
    let found = stream.alloc(items.len * size_of::<u32>())?;
    let is_kept = stream.alloc(bitmap_bytes(items.len))?;
    let job = FindLists {
        lists: Values::of_flat_or_list(stream, lists)?,
        found: stream.ptr(&found),
        is_kept: stream.ptr(&is_kept),
        first: range.start as u64,
        items: row_count(items.len)?,
        rows: row_count(lists.len)?,
    };
    // SAFETY: both outputs have room for the items, and the search ends at one of the rows.
    let rows = unsafe {
        stream.launch(MODULE.kernel("find_lists"), per_row(items.len), job)?;
        RowList::new(found, lists.len)
    };
    let kept = RowList::select(stream, &mask_array(is_kept, items.len)?, true)?;
    let items = kept.take_arrays(stream, &[items])?.remove(0);
    Ok((items, kept.take_from(stream, &rows)?))
}
