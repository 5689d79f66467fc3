//! Pushes the nulls of structs down into their fields.
//!
//! Arrow lets a field of a null struct hold anything. One launch gives every array of a batch the
//! AND of the validity masks on its path from the outermost struct. One gather then empties the
//! null strings and lists.

mod masks;

use std::sync::Arc;

use datafusion::common::Result;

pub(crate) use masks::MODULE;
pub use masks::{AndedMasks, MaskSegment, MaskTable};

use super::gather::{Part, Selection, gather_parts};
use crate::array::{Bitmap, DeviceArray, DeviceBatch, Layout};
use crate::device::Stream;

impl DeviceBatch {
    /// The same rows, with each field null wherever a struct that holds it is, and with all null
    /// strings and lists empty. A field can then be used without its parents.
    pub async fn superimpose_nulls(&self) -> Result<Self> {
        let batch = self.clone();
        (self.device())
            .run(move |stream| superimpose_nulls(stream, &batch))
            .await
    }
}

/// [`DeviceBatch::superimpose_nulls`] as part of a job.
pub fn superimpose_nulls(stream: &Stream, batch: &DeviceBatch) -> Result<DeviceBatch> {
    let mut columns = batch.columns().to_vec();
    let (mut segments, mut validities) = (Vec::new(), Vec::new());
    for column in &mut columns {
        find_paths(column, &[], &mut segments, &mut validities);
    }
    let table = MaskTable::try_new(stream, &segments)?;
    let anded = table.and()?;
    for (index, validity) in validities.into_iter().enumerate() {
        *validity = (anded.null_counts[index] > 0).then(|| anded.mask(index));
    }

    let to_empty = columns.iter_mut().flat_map(parts_to_empty).collect();
    // SAFETY: each part's selection is all its own rows.
    unsafe { gather_parts(stream, to_empty) }?;
    DeviceBatch::try_new(
        Arc::clone(batch.device()),
        batch.schema(),
        columns,
        batch.num_rows(),
    )
}

/// Adds a segment for each array in `array` that has masks on its path, and the validity it is for.
fn find_paths<'a>(
    array: &'a mut DeviceArray,
    parents: &[Bitmap],
    segments: &mut Vec<MaskSegment>,
    validities: &mut Vec<&'a mut Option<Bitmap>>,
) {
    let masks: Vec<_> = parents.iter().chain(&array.validity).cloned().collect();
    match &mut array.layout {
        Layout::Null => return,
        Layout::Struct(fields) => {
            for field in fields {
                find_paths(field, &masks, segments, validities);
            }
        }
        // Items are rows of their own, so a path starts anew.
        Layout::List { child, .. }
        | Layout::FixedList { child, .. }
        | Layout::Dictionary { values: child, .. } => find_paths(child, &[], segments, validities),
        _ => {}
    }
    if !masks.is_empty() {
        segments.push(MaskSegment {
            masks,
            len: array.len,
        });
        validities.push(&mut array.validity);
    }
}

/// The outermost strings and lists in `array` that have nulls. A gather empties those within them.
fn parts_to_empty(array: &mut DeviceArray) -> Vec<(Part<'_>, Selection)> {
    let has_lengths = matches!(
        array.layout,
        Layout::Strings { .. } | Layout::Views { .. } | Layout::List { .. }
    );
    if has_lengths && array.validity.is_some() {
        let all = Selection::first(array.len);
        return all.of(Part::of_values(
            &mut array.layout,
            array.validity.clone(),
            array.len,
        ));
    }
    match &mut array.layout {
        Layout::Struct(fields) => fields.iter_mut().flat_map(parts_to_empty).collect(),
        Layout::List { child, .. }
        | Layout::FixedList { child, .. }
        | Layout::Dictionary { values: child, .. } => parts_to_empty(child),
        _ => Vec::new(),
    }
}
