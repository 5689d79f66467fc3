//! Decodes a selection on the host, with the parquet crate.
//!
//! This serves machines without a GPU and scans too small for one, and is what `gpu.verify`
//! holds the device against.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use datafusion::common::{Result, exec_err, internal_err};
use datafusion::physical_plan::metrics::Count;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::{Itertools, izip};
use parquet::DecodeResult;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use parquet::arrow::push_decoder::{ParquetPushDecoder, ParquetPushDecoderBuilder};

use super::decode::check_pages;
use super::selection::{ParquetSelection, RowGroupSelection};
use crate::format::HostBatches;
use crate::format::nulls::push_down_struct_nulls;
use crate::format::read::catch_damage;
use crate::format::source::Source;

/// A null takes a fixed-width value's room, so a batch's rows are limited by this.
const MOST_FIXED_BYTES: usize = 1 << 30;

/// Reads the selected pages, and returns their rows in [`ParquetSelection::schema`]. The data pages
/// that are decoded are added to `pages`.
pub async fn read_for_host(
    selection: ParquetSelection,
    batch_size: usize,
    pages: Count,
) -> Result<HostBatches> {
    let (schema, file_schema) = (selection.schema(), selection.metadata.parquet_schema());
    let widths = (selection.leaf_indices()).map(|leaf| file_schema.column(leaf).type_length());
    let width: usize = widths.map(|width| width.max(0) as usize).sum();
    let batch_size = batch_size.min((MOST_FIXED_BYTES / width.max(1)).max(1));

    let start = |group| match schema.fields().is_empty() {
        true => Ok((None, Vec::new())),
        false => catch_damage(|| start_decoder(&selection, group, batch_size)),
    };
    let started: Result<(Vec<_>, Vec<_>)> = selection.row_groups.iter().map(start).collect();
    let (decoders, sets) = started?;
    let source = (selection.store.read(&selection.object, sets.clone())).await?;

    let groups = izip!(selection.row_groups.clone(), decoders, sets);
    let groups = stream::iter(groups).map(move |(group, decoder, ranges)| {
        let finish = |mut decoder: ParquetPushDecoder| {
            let bytes = checked_bytes(&selection, group.index, &source, &ranges, &pages)?;
            decoder.push_ranges(ranges, bytes)?;
            match decoder.try_next_reader()? {
                DecodeResult::Data(reader) => Ok(Some(reader)),
                DecodeResult::Finished => Ok(None),
                DecodeResult::NeedsData(_) => internal_err!("the decoder asks for bytes twice"),
            }
        };
        let mut batches = Batches {
            reader: decoder.map_or(Ok(None), |decoder| catch_damage(|| finish(decoder)))?,
            schema: Arc::clone(&schema),
            batch_size,
            remaining: selection.selected_rows(&group),
        };
        let batches = std::iter::from_fn(move || catch_damage(|| batches.next()).transpose());
        Result::<_>::Ok(stream::iter(batches.take_while_inclusive(Result::is_ok)))
    });
    Ok(groups.try_flatten().boxed())
}

/// A decoder for `group` unless it has no rows, and the bytes that it needs.
fn start_decoder(
    selection: &ParquetSelection,
    group: &RowGroupSelection,
    batch_size: usize,
) -> Result<(Option<ParquetPushDecoder>, Vec<Range<u64>>)> {
    let mut builder = ParquetPushDecoderBuilder::new_with_metadata(selection.metadata.clone())
        .with_projection(selection.leaves.clone())
        .with_row_groups(vec![group.index])
        .with_batch_size(batch_size);
    if let Some(rows) = &group.rows {
        builder = builder.with_row_selection(rows.clone());
    }
    let mut decoder = builder.build()?;
    Ok(match decoder.try_next_reader()? {
        DecodeResult::NeedsData(ranges) => (Some(decoder), ranges),
        _ => (None, Vec::new()),
    })
}

/// The bytes of `ranges`, each of which is whole pages of one of `group`'s column chunks.
fn checked_bytes(
    selection: &ParquetSelection,
    group: usize,
    source: &Source,
    ranges: &[Range<u64>],
    pages: &Count,
) -> Result<Vec<Bytes>> {
    let stored = selection.metadata.metadata().row_group(group);
    let chunks = selection.leaf_indices().map(|leaf| stored.column(leaf));
    let chunks = chunks.sorted_by_key(|it| it.byte_range().0).collect_vec();
    let check = |range: &Range<u64>| {
        let bytes = source.bytes(range)?;
        let after = chunks.partition_point(|chunk| chunk.byte_range().0 <= range.start);
        let chunk = chunks[after.saturating_sub(1)];
        pages.add(check_pages(chunk, &bytes).map_err(|error| {
            let column = chunk.column_path();
            error.context(format!(
                "A page of column {column} in row group {group} is damaged"
            ))
        })?);
        Ok(bytes)
    };
    ranges.iter().map(check).collect()
}

/// The batches of one row group.
struct Batches {
    /// Not needed when no column is selected.
    reader: Option<ParquetRecordBatchReader>,
    schema: SchemaRef,
    batch_size: usize,
    remaining: usize,
}

impl Batches {
    fn next(&mut self) -> Result<Option<RecordBatch>> {
        let decoded = self.reader.as_mut().and_then(Iterator::next).transpose()?;
        let (columns, rows) = match &decoded {
            Some(batch) => (batch.columns(), batch.num_rows()),
            None if self.remaining == 0 => return Ok(None),
            None if self.schema.fields().is_empty() => {
                (&[][..], self.remaining.min(self.batch_size))
            }
            None => return exec_err!("the file is damaged: a row group has too few rows"),
        };
        let Some(remaining) = self.remaining.checked_sub(rows) else {
            return exec_err!("the file is damaged: a row group has too many rows");
        };
        self.remaining = remaining;
        let columns = columns.iter().map(push_down_struct_nulls).try_collect()?;
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let batch = RecordBatch::try_new_with_options(Arc::clone(&self.schema), columns, &options);
        Ok(Some(batch?))
    }
}
