//! Finds the smallest form of flat columns: integers as narrow as their values, and strings as codes
//! if few of them differ.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt8Array};
use arrow::compute::{SortOptions, sort_to_indices, take};
use datafusion::common::Result;
use itertools::{Itertools, izip};

use super::bounds::integer_bounds;
use super::concat::{Target, Text, copy_some};
use super::dictionary::flatten;
use super::group::Groups;
use super::values::Kind;
use crate::array::{DeviceArray, DeviceBatch, Layout, Words, plain_type};
use crate::device::Stream;

/// What one byte tells apart.
const MOST_WORDS: usize = 1 << 8;
/// The words are on the host too.
const MOST_WORD_BYTES: usize = 64 << 10;
/// The first rows, which show that most columns have too many words.
const SAMPLE_ROWS: usize = 16 * MOST_WORDS;

/// `columns` of `rows` rows, each in memory of its own. Strings are coded only with `may_code`, since
/// that takes several waits for each column.
pub(crate) fn compact(
    stream: &Stream,
    columns: &[DeviceArray],
    rows: usize,
    may_code: bool,
) -> Result<Vec<DeviceArray>> {
    let columns = columns.iter().map(|column| flatten(stream, column));
    let columns: &Vec<_> = &columns.try_collect()?;
    let code = |column: &DeviceArray| match Kind::of(&column.data_type)? {
        Kind::Views if may_code => stream.scope(|| coded(stream, column)),
        _ => Ok(None),
    };
    let coded: Vec<_> = columns.iter().map(code).try_collect()?;
    let bounds = integer_bounds(stream, columns, rows)?;
    let targets = izip!(columns, &coded, bounds).map(|(column, coded, bounds)| {
        let target = Target::new(&column.data_type, vec![coded.as_ref().unwrap_or(column)]);
        let is_signed = matches!(Kind::of(&column.data_type), Ok(Kind::Signed));
        let width = bounds.filter(|_| is_signed).map(|range| {
            let size = |value: &i64| (value ^ (value >> 63)) as u64;
            let largest = size(range.start()).max(size(range.end())) * u64::from(!range.is_empty());
            (65 - largest.leading_zeros() as usize)
                .div_ceil(8)
                .next_power_of_two()
        });
        Some(match width {
            Some(width) if Some(width) < column.data_type.primitive_width() => {
                target.narrowed_to(width)
            }
            _ => target,
        })
    });
    let copies = copy_some(stream, targets.collect(), Text::Copied)?;
    Ok(copies.into_iter().flatten().collect())
}

/// `column`'s strings as codes into their sorted words, so that columns with the same words have the same codes.
fn coded(stream: &Stream, column: &DeviceArray) -> Result<Option<DeviceArray>> {
    let strings = &DeviceArray {
        data_type: plain_type(&column.data_type).clone(),
        ..column.clone()
    };
    let few_groups = |rows: usize| {
        let groups = Groups::try_new(stream, &[strings.slice(0, rows)], rows);
        groups.map(|groups| Some(groups).filter(|groups| groups.len() <= MOST_WORDS))
    };
    if strings.len > SAMPLE_ROWS && few_groups(SAMPLE_ROWS)?.is_none() {
        return Ok(None);
    }
    let Some(groups) = few_groups(strings.len)?.filter(|groups| groups.len() > 0) else {
        return Ok(None);
    };
    let found = (groups.first_rows).take_arrays(stream, std::slice::from_ref(strings))?;
    let found =
        DeviceBatch::unnamed(stream, found, groups.len())?.download_on(stream, MOST_WORDS)?;
    let [found] = &found[..] else { return Ok(None) };
    let found = found.column(0);
    let word_count = found.len() - found.null_count();
    if word_count == 0 || found.get_buffer_memory_size() > MOST_WORD_BYTES {
        return Ok(None);
    }
    let nulls_last = SortOptions::default().with_nulls_first(false);
    let order = sort_to_indices(found, Some(nulls_last), Some(word_count))?;
    let mut codes = vec![0; found.len()];
    for (code, group) in order.values().iter().enumerate() {
        codes[*group as usize] = code as u8;
    }
    let upload = |array: ArrayRef| {
        let batch = RecordBatch::try_from_iter([("", array)])?;
        DeviceBatch::upload_on(stream, &batch).map(|batch| batch.columns()[0].clone())
    };
    let on_host = take(found, &order, None)?;
    let words = Arc::new(Words {
        on_device: upload(Arc::clone(&on_host))?,
        on_host,
    });
    let by_group = upload(Arc::new(UInt8Array::from(codes)))?;
    Ok(
        match groups
            .ids
            .take_arrays(stream, &[by_group])?
            .remove(0)
            .layout
        {
            Layout::Fixed { values: codes, .. } => Some(DeviceArray {
                layout: Layout::Coded { codes, words },
                ..column.clone()
            }),
            _ => None,
        },
    )
}
