//! Decodes a selection on the host, with the parquet crate.
//!
//! This serves machines without a GPU and scans too small for one, and is what `gpu.verify`
//! holds the device against.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use datafusion::common::{Result, exec_err};
use datafusion::physical_plan::metrics::Count;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use parquet::DecodeResult;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::arrow::push_decoder::ParquetPushDecoderBuilder;
use parquet::column::page::PageReader;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;

use super::reader::FileReader;
use super::selection::{ParquetSelection, RowGroupSelection};
use crate::format::nulls::push_down_struct_nulls;
use crate::format::read::{catch_damage, catch_damage_async, in_file};

/// The selected rows, in [`ParquetSelection::schema`], a row group at a time. The data pages that
/// are read are added to `pages`.
pub fn decode_on_host(
    selection: ParquetSelection,
    batch_size: usize,
    pages: Count,
) -> BoxStream<'static, Result<RecordBatch>> {
    let schema = selection.schema();
    let object = selection.object.clone();
    let groups = stream::iter(selection.row_groups.clone()).then(move |group| {
        let part = selection.with_row_groups(vec![group.clone()]);
        let (schema, pages) = (Arc::clone(&schema), pages.clone());
        async move {
            let reader = if schema.fields().is_empty() {
                None
            } else {
                catch_damage_async(fetch(&part, &group, batch_size, &pages)).await?
            };
            let mut batches = Batches {
                reader,
                schema,
                batch_size,
                remaining: part.num_rows(),
            };
            let batches = std::iter::from_fn(move || catch_damage(|| batches.next()).transpose());
            Result::<_>::Ok(stream::iter(batches.take_while_inclusive(Result::is_ok)))
        }
    });
    let batches = groups.try_flatten();
    batches.map_err(move |e| in_file(&object, e)).boxed()
}

/// Reads the pages of `group`, and returns their decoder.
async fn fetch(
    selection: &ParquetSelection,
    group: &RowGroupSelection,
    batch_size: usize,
    pages: &Count,
) -> Result<Option<ParquetRecordBatchReader>> {
    let mut builder = ParquetPushDecoderBuilder::new_with_metadata(selection.metadata.clone())
        .with_projection(selection.leaves.clone())
        .with_row_groups(vec![group.index])
        .with_batch_size(batch_size);
    if let Some(rows) = &group.rows {
        builder = builder.with_row_selection(rows.clone());
    }
    let mut decoder = builder.build()?;
    let mut file = FileReader::new(&selection.store, &selection.object);
    loop {
        match decoder.try_next_reader()? {
            DecodeResult::NeedsData(ranges) => {
                let bytes = file.get_byte_ranges(ranges.clone()).await?;
                pages.add(count_pages(selection, group, &ranges, &bytes));
                decoder.push_ranges(ranges, bytes)?;
            }
            DecodeResult::Data(reader) => return Ok(Some(reader)),
            DecodeResult::Finished => return Ok(None),
        }
    }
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

/// How many data pages of `group` the fetched `ranges` hold.
fn count_pages(
    selection: &ParquetSelection,
    group: &RowGroupSelection,
    ranges: &[Range<u64>],
    bytes: &[Bytes],
) -> usize {
    let footer = selection.metadata.metadata();
    if let Some(chunks) = footer.offset_index().and_then(|i| i.get(group.index)) {
        let chunks = selection.leaf_indices().filter_map(|leaf| chunks.get(leaf));
        let counts = chunks.map(|chunk| match &group.rows {
            Some(rows) => rows.scan_ranges(chunk.page_locations()).len(),
            None => chunk.page_locations().len(),
        });
        return counts.sum();
    }
    // Without an offset index, each range is a whole column chunk.
    let chunks = (selection.leaf_indices()).map(|leaf| footer.row_group(group.index).column(leaf));
    let counts = (chunks.zip(ranges).zip(bytes)).filter(|((c, r), _)| c.byte_range().0 == r.start);
    // The decoder reports a damaged header, if the query gets that far.
    let counts = counts.filter_map(|((chunk, _), bytes)| count_page_headers(chunk, bytes).ok());
    counts.sum()
}

fn count_page_headers(chunk: &ColumnChunkMetaData, bytes: &Bytes) -> Result<usize> {
    let from_start = ColumnChunkMetaData::builder(chunk.column_descr_ptr())
        .set_total_compressed_size(bytes.len() as i64)
        .build()?;
    let mut pages = SerializedPageReader::new(Arc::new(bytes.clone()), &from_start, 0, None)?;
    let mut count = 0;
    while let Some(page) = pages.peek_next_page()? {
        count += usize::from(!page.is_dict);
        pages.skip_next_page()?;
    }
    Ok(count)
}
