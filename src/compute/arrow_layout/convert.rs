//! Turns the cheaper layouts that [`crate::array`] lists into Arrow's.

use arrow::array::{RecordBatch, new_null_array};
use arrow::datatypes::DataType;
use datafusion::common::{Result, exec_err};

use crate::array::{DeviceArray, DeviceBatch, Layout, Offsets, fixed_width};
use crate::compute::column::{Integers, row_count};
use crate::compute::concat::widen;
use crate::compute::group::Groups;
use crate::compute::prefix;
use crate::compute::select::RowList;
use crate::compute::values::{self, Kind, ROW_THREADS, Values, per_row};
use crate::device::{DeviceBuffer, Kernel, Module, Ptr, Stream, shared, source};

shared! {
    TABLES = "convert_tables.cuh" includes "values_tables.cuh";

    /// What each integer of a new buffer is.
    enum Formula: u32 { Position, Same, ListSize, FixedListItem }

    struct Derive {
        from: Integers,
        to: Integers,
        count: u32,
        list_size: u32,
        formula: Formula,
    }

    struct JoinStrings {
        from: Values,
        /// Each block's bytes, and then where they start.
        starts: Ptr<u64>,
        offsets: Integers,
        bytes: Ptr<u8>,
        rows: u32,
    }
}

pub(crate) static MODULE: Module = Module {
    source: source!("convert.cu"),
    headers: &values::headers_with!(TABLES),
};
static DERIVE_INTEGERS: Kernel = MODULE.kernel("derive_integers");
static MEASURE_STRINGS: Kernel = MODULE.kernel("measure_strings");
static JOIN_STRINGS: Kernel = MODULE.kernel("join_strings");

/// `array` in the layout of its type. Its children stay as they are, and so does a list view.
pub(super) fn to_arrow_layout(stream: &Stream, array: &DeviceArray) -> Result<DeviceArray> {
    use DataType::*;
    let array = &match array.layout {
        Layout::Narrow { .. } | Layout::Coded { .. } => {
            widen(stream, std::slice::from_ref(array))?.remove(0)
        }
        _ => array.clone(),
    };
    let layout = match (&array.data_type, &array.layout) {
        (Dictionary(..), Layout::Dictionary { .. }) => return Ok(array.clone()),
        (Dictionary(key, value), _) => dictionary(stream, array, key, value)?,
        (Utf8 | Binary, Layout::Views { .. }) => strings(stream, array, size_of::<i32>())?,
        (LargeUtf8 | LargeBinary, Layout::Views { .. }) => {
            strings(stream, array, size_of::<i64>())?
        }
        (FixedSizeList(_, size), Layout::List { offsets, child }) => {
            let size = *size as usize;
            let child = fixed_list_items(stream, offsets, child, array.len, size)?.into();
            Layout::FixedList { size, child }
        }
        _ => return Ok(array.clone()),
    };
    Ok(DeviceArray {
        layout,
        ..array.clone()
    })
}

/// The offsets of a list, or the offsets and sizes of a list view.
pub(super) fn list_buffers(
    stream: &Stream,
    data_type: &DataType,
    offsets: Offsets,
) -> Result<Vec<DeviceBuffer>> {
    let width = match data_type {
        DataType::ListView(_) => size_of::<i32>(),
        DataType::LargeListView(_) => size_of::<i64>(),
        _ => return Ok(vec![offsets.buffer]),
    };
    let rows = offsets.buffer.len() / offsets.width - 1;
    let from = Integers::of_offsets(stream, &offsets);
    // SAFETY: there is one more offset than there are rows.
    let derived = |formula| unsafe { derive(stream, formula, from, rows, width, 0) };
    Ok(vec![derived(Formula::Same)?, derived(Formula::ListSize)?])
}

fn strings(stream: &Stream, array: &DeviceArray, width: usize) -> Result<Layout> {
    // The thread after the last row writes the last offset.
    let (grid, blocks) = (per_row(array.len + 1), array.len / ROW_THREADS as usize + 1);
    let starts = stream.alloc((blocks + 1) * size_of::<u64>())?;
    let total = starts.slice(blocks * size_of::<u64>()..starts.len());
    let buffer = stream.alloc((array.len + 1) * width)?;
    let mut job = JoinStrings {
        from: Values::of(stream, array)?,
        starts: stream.ptr(&starts),
        offsets: Integers::of(stream, &buffer, width),
        bytes: Ptr::NULL,
        rows: row_count(array.len)?,
    };
    // SAFETY: there is a start for each block.
    unsafe {
        stream.launch(MEASURE_STRINGS, grid, job)?;
        prefix::sum_runs(stream, job.starts, &[0, blocks as u32], stream.ptr(&total))?;
    }
    let total = stream.read::<u64>(&total)?[0] as usize;
    if width == size_of::<i32>() && total > i32::MAX as usize {
        let data_type = &array.data_type;
        return exec_err!(
            "{total} bytes do not fit one array of {data_type}; slice it, or use a view type"
        );
    }
    let bytes = stream.alloc(total)?;
    job.bytes = stream.ptr(&bytes);
    // SAFETY: there is an offset for each thread up to the last row's next, and room as measured.
    unsafe { stream.launch(JOIN_STRINGS, grid, job) }?;
    let offsets = Offsets { buffer, width };
    Ok(Layout::Strings { offsets, bytes })
}

/// `size` items for every row, also for the null ones, which as lists have none.
fn fixed_list_items(
    stream: &Stream,
    offsets: &Offsets,
    items: &DeviceArray,
    rows: usize,
    size: usize,
) -> Result<DeviceArray> {
    let count = rows * size;
    if items.is_empty() {
        let nulls = RecordBatch::try_from_iter([("", new_null_array(&items.data_type, count))])?;
        return Ok(DeviceBatch::upload_on(stream, &nulls)?.columns()[0].clone());
    }
    let from = Integers::of_offsets(stream, offsets);
    // SAFETY: there are offsets for all the rows, and each index is an item of its row or the first.
    let indices = unsafe {
        let indices = derive(
            stream,
            Formula::FixedListItem,
            from,
            count,
            size_of::<u32>(),
            size,
        )?;
        RowList::new(indices, items.len)
    };
    take(stream, &indices, items)
}

/// Encodes an array that has a value for each row.
fn dictionary(
    stream: &Stream,
    array: &DeviceArray,
    key_type: &DataType,
    value_type: &DataType,
) -> Result<Layout> {
    let (width, rows) = (fixed_width(key_type)?, array.len);
    let mut values = DeviceArray {
        data_type: value_type.clone(),
        ..array.clone()
    };
    let (formula, from) = match Kind::of_comparable(value_type) {
        Ok(_) => {
            let groups = Groups::try_new(stream, std::slice::from_ref(&values), rows)?;
            values = take(stream, &groups.first_rows, &values)?;
            let (bytes, width) = (groups.ids.ptr(stream).cast(), size_of::<u32>() as u32);
            (Formula::Same, Integers { bytes, width })
        }
        Err(_) => (Formula::Position, Integers::NONE),
    };
    // The keys say which rows are null.
    values.validity = None;
    let key_bits = 8 * width - usize::from(key_type.is_signed_integer());
    if values.len as u128 > 1 << key_bits {
        let (count, data_type) = (values.len, &array.data_type);
        return exec_err!("{count} values do not fit one array of {data_type}; slice it");
    }
    // SAFETY: each row has a group.
    let keys = unsafe { derive(stream, formula, from, rows, width, 0) }?;
    let values = Box::new(values);
    Ok(Layout::Dictionary {
        keys,
        width,
        values,
    })
}

fn take(stream: &Stream, rows: &RowList, array: &DeviceArray) -> Result<DeviceArray> {
    Ok((rows.take_arrays(stream, std::slice::from_ref(array))?).remove(0))
}

/// `count` integers of `width` bytes.
///
/// # Safety
/// `from` must have all that `formula` reads for so many.
unsafe fn derive(
    stream: &Stream,
    formula: Formula,
    from: Integers,
    count: usize,
    width: usize,
    list_size: usize,
) -> Result<DeviceBuffer> {
    let derived = stream.alloc(count * width)?;
    let job = Derive {
        from,
        to: Integers::of(stream, &derived, width),
        count: row_count(count)?,
        list_size: list_size as u32,
        formula,
    };
    // SAFETY: the caller's promise, and the output has room for them all.
    unsafe { stream.launch(DERIVE_INTEGERS, per_row(count), job) }?;
    Ok(derived)
}
