//! Makes the fields of a null struct null, on the host.
//!
//! Readers leave arbitrary values there, and DataFusion's `s['a']` returns them.

use arrow::array::{Array, ArrayData, ArrayRef, BooleanArray, make_array};
use arrow::buffer::NullBuffer;
use arrow::compute::nullif;
use arrow::datatypes::DataType;
use datafusion::common::Result;

/// `array`, with the nulls of each struct in it, at any depth, also set in that struct's fields.
pub fn push_down_struct_nulls(array: &ArrayRef) -> Result<ArrayRef> {
    if !array.data_type().is_nested() {
        return Ok(ArrayRef::clone(array));
    }
    let pushed = push_down(&array.to_data())?;
    Ok(pushed.map_or_else(|| ArrayRef::clone(array), make_array))
}

/// `None` if `data` is right as it is.
fn push_down(data: &ArrayData) -> Result<Option<ArrayData>> {
    let is_struct = matches!(data.data_type(), DataType::Struct(_));
    let parent = data.nulls().filter(|_| is_struct);
    let mut changed = false;
    let mut children = Vec::with_capacity(data.child_data().len());
    for child in data.child_data() {
        let hidden = parent.map_or(Ok(None), |parent| hide(child, parent))?;
        let pushed = push_down(hidden.as_ref().unwrap_or(child))?.or(hidden);
        changed |= pushed.is_some();
        children.push(pushed.unwrap_or_else(|| child.clone()));
    }
    if !changed {
        return Ok(None);
    }
    Ok(Some(
        data.clone().into_builder().child_data(children).build()?,
    ))
}

/// `child` with `parent`'s nulls added, or `None` if it has them all.
fn hide(child: &ArrayData, parent: &NullBuffer) -> Result<Option<ArrayData>> {
    let has_them = parent.null_count() == 0
        || child.data_type().is_null()
        || child.nulls().is_some_and(|nulls| nulls.contains(parent));
    if has_them {
        return Ok(None);
    }
    let is_null = BooleanArray::new(!parent.inner(), None);
    Ok(Some(
        nullif(&make_array(child.clone()), &is_null)?.to_data(),
    ))
}
