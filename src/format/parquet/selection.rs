//! The rows and columns of one Parquet file that are to be decoded.

use std::ops::Range;
use std::sync::Arc;

use datafusion::common::{Result, exec_err};
use object_store::{ObjectMeta, ObjectStore};
use parquet::arrow::ProjectionMask;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::page_index::offset_index::PageLocation;

use super::Parquet;
use super::metadata::Metadata;
pub use crate::format::selection::RowGroupSelection;
use crate::format::selection::Selection;

/// Its offset index is loaded whenever a row group is selected in part and the file has one.
pub type ParquetSelection = Selection<Parquet>;

/// Whole pages of a column chunk.
pub(super) struct Extent {
    pub(super) bytes: Range<u64>,
    pub(super) first_page: usize,
}

impl ParquetSelection {
    /// Every row and column of a file.
    pub fn all(
        store: Arc<dyn ObjectStore>,
        object: ObjectMeta,
        metadata: impl Into<Metadata>,
    ) -> Self {
        let metadata = metadata.into();
        let groups = 0..metadata.footer().num_row_groups();
        let row_groups = groups
            .map(|index| RowGroupSelection { index, rows: None })
            .collect();
        Self {
            store: store.into(),
            object,
            metadata,
            leaves: ProjectionMask::all(),
            row_groups,
        }
    }

    /// The selected leaf columns, in file order.
    pub fn leaf_indices(&self) -> impl Iterator<Item = usize> {
        let leaves = 0..self.metadata.parquet_schema().num_columns();
        leaves.filter(|&leaf| self.leaves.leaf_included(leaf))
    }

    /// How many data pages of the selected columns hold no selected row of `group`.
    pub fn skipped_pages(&self, group: &RowGroupSelection) -> usize {
        let Some(rows) = &group.rows else {
            return 0;
        };
        let chunks =
            (self.leaf_indices()).filter_map(|leaf| self.page_locations(group.index, leaf));
        let skipped = chunks.map(|pages| pages.len() - rows.scan_ranges(pages).len());
        skipped.sum()
    }

    /// A column chunk's data pages, if the offset index is loaded.
    pub(super) fn page_locations(&self, group: usize, leaf: usize) -> Option<&[PageLocation]> {
        let chunks = self.metadata.footer().offset_index()?.get(group)?;
        Some(chunks.get(leaf)?.page_locations().as_slice()).filter(|pages| !pages.is_empty())
    }

    /// What to read of a column chunk: all of it, or its dictionary and each page with selected rows.
    pub(super) fn extents(&self, group: &RowGroupSelection, leaf: usize) -> Result<Vec<Extent>> {
        let stored = self.metadata.footer().row_group(group.index);
        let chunk = stored.column(leaf);
        let start = chunk_start(chunk);
        let pages = self.page_locations(group.index, leaf);
        let Some(pages) = pages.filter(|_| group.rows.is_some()) else {
            return Ok(vec![Extent::try_new(start, chunk.compressed_size(), 0)?]);
        };
        let selected = self.row_ranges(group);
        let dictionary = pages[0].offset.saturating_sub(start).max(0);
        let mut extents = vec![Extent::try_new(start, dictionary, 0)?];
        for (number, page) in pages.iter().enumerate() {
            let Some(own) = indexed_rows(pages, number, stored.num_rows() as usize) else {
                return exec_err!(
                    "the file is damaged: the rows of its offset index do not ascend"
                );
            };
            if overlaps(&selected, &own) {
                let len = page.compressed_page_size.into();
                extents.push(Extent::try_new(page.offset, len, number)?);
            }
        }
        Ok(extents)
    }
}

impl Extent {
    fn try_new(start: i64, len: i64, first_page: usize) -> Result<Self> {
        match (u64::try_from(start), u64::try_from(len)) {
            (Ok(start), Ok(len)) => Ok(Self {
                bytes: start..start + len,
                first_page,
            }),
            _ => exec_err!("the file is damaged: it has a negative offset or size"),
        }
    }
}

/// Where `chunk` claims to start, which in a damaged file may be negative.
pub(super) fn chunk_start(chunk: &ColumnChunkMetaData) -> i64 {
    (chunk.dictionary_page_offset()).unwrap_or(chunk.data_page_offset())
}

/// Whether any of the ascending `ranges` meets `rows`.
pub(super) fn overlaps(ranges: &[Range<usize>], rows: &Range<usize>) -> bool {
    let next = ranges.partition_point(|range| range.end <= rows.start);
    !rows.is_empty() && ranges.get(next).is_some_and(|range| range.start < rows.end)
}

/// The rows of page `number`, if the index is sound there.
pub(super) fn indexed_rows(
    pages: &[PageLocation],
    number: usize,
    group_rows: usize,
) -> Option<Range<usize>> {
    let start = pages.get(number)?.first_row_index as usize;
    let end = pages
        .get(number + 1)
        .map_or(group_rows, |next| next.first_row_index as usize);
    (start <= end && end <= group_rows && (number > 0 || start == 0)).then_some(start..end)
}
