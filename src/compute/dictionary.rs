//! Gives each row of a dictionary array its own value, which is how the operators read it.

use datafusion::common::Result;

use super::column::{Bits, Integers, bitmap_bytes, row_count};
use super::select::RowList;
use super::values::{self, null_array, per_row};
use crate::array::{Bitmap, DeviceArray, Layout, plain_type};
use crate::device::{Kernel, Module, Ptr, Stream, shared, source};

shared! {
    TABLES = "dictionary_tables.cuh" includes "column_tables.cuh";

    struct Lookup {
        keys: Integers,
        has_key: Bits,
        has_value: Bits,
        indices: Ptr<u32>,
        validity: Ptr<u32>,
        rows: u32,
    }
}

pub(crate) static MODULE: Module = Module {
    source: source!("dictionary.cu"),
    headers: &values::headers_with!(TABLES),
};
static LIST_KEYS: Kernel = MODULE.kernel("list_keys");

/// `array` in the layout of its [`plain_type`], if it has one. Its own type stays.
pub(crate) fn flatten(stream: &Stream, array: &DeviceArray) -> Result<DeviceArray> {
    let Layout::Dictionary {
        keys,
        width,
        values,
    } = &array.layout
    else {
        return Ok(array.clone());
    };
    if *plain_type(&array.data_type) != values.data_type {
        return Ok(array.clone());
    }
    if values.is_empty() {
        return null_array(stream, &array.data_type, array.len);
    }
    row_count(values.len)?;
    let indices = stream.alloc(array.len * size_of::<u32>())?;
    let validity = stream.alloc(bitmap_bytes(array.len))?;
    let job = Lookup {
        keys: Integers::of(stream, keys, *width),
        has_key: Bits::of(stream, array.validity.as_ref()),
        has_value: Bits::of(stream, values.validity.as_ref()),
        indices: stream.ptr(&indices),
        validity: stream.ptr(&validity),
        rows: row_count(array.len)?,
    };
    // SAFETY: the outputs have the keys' rows. Keys that are not null are among the values, and the
    // others become the first.
    let rows = unsafe {
        stream.launch(LIST_KEYS, per_row(array.len), job)?;
        RowList::new(indices, values.len)
    };
    let has_nulls = array.validity.is_some() || values.validity.is_some();
    Ok(DeviceArray {
        data_type: array.data_type.clone(),
        validity: has_nulls.then(|| Bitmap::new(validity)),
        ..rows
            .take_arrays(stream, std::slice::from_ref(values))?
            .remove(0)
    })
}
