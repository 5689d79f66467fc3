//! Decodes a selection on the host, with the parquet crate.
//!
//! This serves machines without a GPU and scans too small for one, and is what `gpu.verify`
//! holds the device against.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;
use bytes::{Buf, Bytes};
use datafusion::common::{Result, exec_err};
use datafusion::physical_plan::metrics::Count;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use parquet::arrow::arrow_reader::{
    ParquetRecordBatchReader, RowGroups, RowSelection, RowSelector,
};
use parquet::arrow::parquet_to_arrow_field_levels;
use parquet::column::page::{PageIterator, PageReader};
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::{ParquetMetaData, RowGroupMetaData};
use parquet::file::reader::{ChunkReader, Length};

use super::decode::PageClaims;
use super::pages::CheckedPages;
use super::selection::{ParquetSelection, RowGroupSelection};
use crate::format::HostBatches;
use crate::format::errors::catch_damage;
use crate::format::nulls::push_down_struct_nulls;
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

    let (leaves, types) = (&selection.leaves, selection.metadata.schema().fields());
    let levels = parquet_to_arrow_field_levels(file_schema, leaves.clone(), Some(types))?;
    let sets = selection.row_groups.iter().map(|group| {
        let chunks = selection.leaf_indices();
        let extents = chunks.map(|leaf| selection.extents(group, leaf));
        let extents = extents.flatten_ok().map_ok(|extent| extent.bytes);
        extents.collect::<Result<Vec<_>>>()
    });
    let sets = sets.try_collect()?;
    let source = selection.store.read(&selection.object, sets).await?;

    let groups = stream::iter(selection.row_groups.clone()).map(move |group| {
        let remaining = selection.selected_rows(&group);
        let start = || {
            let fetched = FetchedGroup {
                selection: &selection,
                group: &group,
                source: &source,
                pages: &pages,
            };
            let rows = fetched.rows_to_read();
            Ok(ParquetRecordBatchReader::try_new_with_row_groups(
                &levels,
                &fetched,
                batch_size.min(remaining),
                rows,
            )?)
        };
        let has_values = remaining > 0 && !schema.fields().is_empty();
        let mut batches = Batches {
            reader: has_values.then(|| catch_damage(start)).transpose()?,
            schema: Arc::clone(&schema),
            batch_size,
            remaining,
        };
        let batches = std::iter::from_fn(move || catch_damage(|| batches.next()).transpose());
        Result::<_>::Ok(stream::iter(batches.take_while_inclusive(Result::is_ok)))
    });
    Ok(groups.try_flatten().boxed())
}

/// A row group whose selected pages are in memory.
struct FetchedGroup<'a> {
    selection: &'a ParquetSelection,
    group: &'a RowGroupSelection,
    source: &'a Source,
    pages: &'a Count,
}

impl FetchedGroup<'_> {
    /// Where runs are short on average, the parquet crate decodes the gaps too. If those lack pages,
    /// a long gap at the end keeps it from that.
    fn rows_to_read(&self) -> Option<RowSelection> {
        let rows = self.group.rows.as_ref()?;
        let long_gap = RowSelector::skip(usize::MAX / 2);
        let long_gap = (self.selection.skipped_pages(self.group) > 0).then_some(long_gap);
        Some(rows.iter().copied().chain(long_gap).collect())
    }

    fn page_reader(&self, leaf: usize) -> Result<Box<dyn PageReader>> {
        let (index, mut parts, mut claims) = (self.group.index, Vec::new(), PageClaims::default());
        let chunk = self.metadata().row_group(index).column(leaf);
        for extent in self.selection.extents(self.group, leaf)? {
            let bytes = self.source.bytes(&extent.bytes)?;
            claims.add(chunk, &bytes).map_err(|error| {
                let column = chunk.column_path();
                error.context(format!(
                    "A page of column {column} in row group {index} is damaged"
                ))
            })?;
            parts.push((extent.bytes, bytes));
        }
        self.pages.add(claims.data_pages);
        let locations = self.selection.page_locations(index, leaf).map(Vec::from);
        let pages = CheckedPages::try_new(
            Parts(parts),
            chunk,
            self.num_rows(),
            locations,
            claims.sizes,
        );
        Ok(Box::new(pages?))
    }
}

impl RowGroups for FetchedGroup<'_> {
    fn num_rows(&self) -> usize {
        self.metadata().row_group(self.group.index).num_rows() as usize
    }

    fn column_chunks(&self, leaf: usize) -> ParquetResult<Box<dyn PageIterator>> {
        let pages = self.page_reader(leaf);
        let pages = pages.map_err(|error| ParquetError::External(Box::new(error)))?;
        Ok(Box::new(OneChunk(Some(pages))))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(std::iter::once(self.metadata().row_group(self.group.index)))
    }

    fn metadata(&self) -> &ParquetMetaData {
        self.selection.metadata.footer()
    }
}

struct OneChunk(Option<Box<dyn PageReader>>);

impl Iterator for OneChunk {
    type Item = ParquetResult<Box<dyn PageReader>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.take().map(Ok)
    }
}

impl PageIterator for OneChunk {}

/// Ascending ranges of a file, with their bytes.
struct Parts(Vec<(Range<u64>, Bytes)>);

impl Parts {
    /// The bytes from `start` to the end of its part.
    fn after(&self, start: u64) -> ParquetResult<Bytes> {
        match (self.0).get(self.0.partition_point(|(range, _)| range.end <= start)) {
            Some((range, bytes)) if range.start <= start => {
                Ok(bytes.slice((start - range.start) as usize..))
            }
            _ => Err(ParquetError::EOF(format!("no page is at byte {start}"))),
        }
    }
}

impl Length for Parts {
    fn len(&self) -> u64 {
        self.0.last().map_or(0, |(range, _)| range.end)
    }
}

impl ChunkReader for Parts {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> ParquetResult<Self::T> {
        Ok(self.after(start)?.reader())
    }

    fn get_bytes(&self, start: u64, len: usize) -> ParquetResult<Bytes> {
        match len {
            0 => Ok(Bytes::new()),
            _ => Ok(self.after(start)?.slice(..len)),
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
