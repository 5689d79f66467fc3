//! The rows and columns of one file that are to be decoded.

use std::ops::Range;

use arrow::datatypes::SchemaRef;
use object_store::ObjectMeta;
use parquet::arrow::arrow_reader::{RowSelection, RowSelector};

use super::Format;
use super::storage::Storage;

/// What survives pruning in one file, or in one partition's byte range of it.
#[derive(Clone)]
pub struct Selection<F: Format> {
    /// Where the file is.
    pub store: Storage,
    /// The version of the file that `metadata` describes.
    pub object: ObjectMeta,
    /// The footer, and the Arrow types in which to decode.
    pub metadata: F::Metadata,
    /// The leaf columns to decode.
    pub leaves: F::Leaves,
    /// In output order.
    pub row_groups: Vec<RowGroupSelection>,
}

/// The rows of one row group that are to be decoded.
#[derive(Debug, Clone, PartialEq)]
pub struct RowGroupSelection {
    /// The row group's place in the file.
    pub index: usize,
    /// `None` for every row.
    pub rows: Option<RowSelection>,
}

impl RowGroupSelection {
    /// Keeps only the rows that `kept` also selects.
    pub fn narrow(&mut self, kept: RowSelection) {
        if kept.skipped_row_count() > 0 {
            self.rows = Some(match &self.rows {
                Some(rows) => rows.intersection(&kept),
                None => kept,
            });
        }
    }
}

impl<F: Format> Selection<F> {
    /// The schema of the decoded batches.
    pub fn schema(&self) -> SchemaRef {
        F::schema(self)
    }

    /// How many rows are selected.
    pub fn num_rows(&self) -> usize {
        let groups = self.row_groups.iter();
        groups.map(|group| self.selected_rows(group)).sum()
    }

    /// Leaves out the row groups of which no row is selected.
    pub fn drop_empty_row_groups(&mut self) {
        let groups = &mut self.row_groups;
        groups.retain(|group| group.rows.as_ref().is_none_or(RowSelection::selects_any));
    }

    /// The same columns of other rows.
    pub fn with_row_groups(&self, row_groups: Vec<RowGroupSelection>) -> Self {
        Self {
            store: self.store.clone(),
            object: self.object.clone(),
            metadata: self.metadata.clone(),
            leaves: self.leaves.clone(),
            row_groups,
        }
    }

    /// At most `len` of the selected rows, after the first `offset`.
    pub fn slice(&self, mut offset: usize, mut len: usize) -> Self {
        let mut kept = Vec::new();
        for group in &self.row_groups {
            let selected = self.selected_rows(group);
            let skipped = offset.min(selected);
            let taken = len.min(selected - skipped);
            (offset, len) = (offset - skipped, len - taken);
            if taken == 0 {
                continue;
            }
            let part = std::iter::once(skipped..skipped + taken);
            let part = RowSelection::from_consecutive_ranges(part, selected);
            let rows = match &group.rows {
                rows if taken == selected => rows.clone(),
                Some(rows) => Some(rows.and_then(&part)),
                None => Some(part),
            };
            kept.push(RowGroupSelection {
                index: group.index,
                rows,
            });
        }
        self.with_row_groups(kept)
    }

    /// The number of each row group's first row in the file.
    pub fn group_starts(&self) -> Vec<usize> {
        let mut starts = vec![0];
        for index in 0..F::row_group_count(&self.metadata) {
            starts.push(starts[index] + self.stored_rows(index));
        }
        starts
    }

    /// The selected rows in output order, numbered from the file's first.
    pub fn row_numbers(&self) -> impl Iterator<Item = usize> + Send + use<F> {
        let starts = self.group_starts();
        let runs = self.row_groups.iter().flat_map(|group| {
            let start = starts[group.index];
            let ranges = self.row_ranges(group).into_iter();
            ranges.map(move |rows| start + rows.start..start + rows.end)
        });
        runs.collect::<Vec<_>>().into_iter().flatten()
    }

    /// The selected rows of `group`, numbered from its first.
    pub fn row_ranges(&self, group: &RowGroupSelection) -> Vec<Range<usize>> {
        let all = [RowSelector::select(self.stored_rows(group.index))];
        let selectors = group.rows.iter().flat_map(RowSelection::iter);
        let mut end = 0;
        let ranges = selectors
            .chain(all.iter().filter(|_| group.rows.is_none()))
            .map(|selector| {
                end += selector.row_count;
                (!selector.skip).then_some(end - selector.row_count..end)
            });
        ranges.flatten().collect()
    }

    /// How many rows of `group` are selected.
    pub fn selected_rows(&self, group: &RowGroupSelection) -> usize {
        let rows = group.rows.as_ref();
        rows.map_or_else(|| self.stored_rows(group.index), RowSelection::row_count)
    }

    fn stored_rows(&self, index: usize) -> usize {
        F::stored_rows(&self.metadata, index)
    }
}
