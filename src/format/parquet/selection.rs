//! The rows and columns of one file that are to be decoded.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use object_store::{ObjectMeta, ObjectStore};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, RowSelection, RowSelector};

/// What survives pruning in one file, or in one partition's byte range of it.
#[derive(Clone)]
pub struct ParquetSelection {
    /// Where the file is.
    pub store: Arc<dyn ObjectStore>,
    /// The version of the file that `metadata` describes.
    pub object: ObjectMeta,
    /// The footer, and the Arrow schema with every coercion applied. The offset index is loaded
    /// whenever a row group is selected in part and the file has one.
    pub metadata: ArrowReaderMetadata,
    /// The leaf columns to decode.
    pub leaves: ProjectionMask,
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

impl ParquetSelection {
    /// The schema of the decoded batches: the file's, cut down to the selected leaves.
    pub fn schema(&self) -> SchemaRef {
        let fields = self.metadata.schema().fields();
        let fields = fields.filter_leaves(|leaf, _| self.leaves.leaf_included(leaf));
        Arc::new(Schema::new(fields))
    }

    /// The selected leaf columns, in file order.
    pub fn leaf_indices(&self) -> impl Iterator<Item = usize> {
        let leaves = 0..self.metadata.parquet_schema().num_columns();
        leaves.filter(|&leaf| self.leaves.leaf_included(leaf))
    }

    /// How many rows are selected.
    pub fn num_rows(&self) -> usize {
        let groups = self.row_groups.iter();
        groups.map(|group| self.selected_rows(group)).sum()
    }

    /// The same columns of other rows.
    pub fn with_row_groups(&self, row_groups: Vec<RowGroupSelection>) -> Self {
        Self {
            store: Arc::clone(&self.store),
            object: self.object.clone(),
            metadata: self.metadata.clone(),
            leaves: self.leaves.clone(),
            row_groups,
        }
    }

    /// Keeps the first `limit` rows.
    pub fn truncate(&mut self, mut limit: usize) {
        let mut kept = Vec::new();
        for mut group in std::mem::take(&mut self.row_groups) {
            if limit == 0 {
                break;
            }
            let rows = self.selected_rows(&group);
            if rows > limit {
                let first = vec![RowSelector::select(limit), RowSelector::skip(rows - limit)];
                let first = RowSelection::from(first);
                group.rows = Some(match group.rows {
                    Some(selected) => selected.and_then(&first),
                    None => first,
                });
            }
            limit = limit.saturating_sub(rows);
            kept.push(group);
        }
        self.row_groups = kept;
    }

    /// The selected rows in output order, numbered from the file's first.
    pub fn row_numbers(&self) -> impl Iterator<Item = usize> + Send + use<> {
        let mut starts = vec![0];
        for index in 0..self.metadata.metadata().num_row_groups() {
            starts.push(starts[index] + self.stored_rows(index));
        }
        let mut runs: Vec<Range<usize>> = Vec::new();
        for group in &self.row_groups {
            let mut row = starts[group.index];
            let Some(rows) = &group.rows else {
                runs.push(row..starts[group.index + 1]);
                continue;
            };
            for selector in rows.iter() {
                if !selector.skip {
                    runs.push(row..row + selector.row_count);
                }
                row += selector.row_count;
            }
        }
        runs.into_iter().flatten()
    }

    fn selected_rows(&self, group: &RowGroupSelection) -> usize {
        let rows = group.rows.as_ref();
        rows.map_or_else(|| self.stored_rows(group.index), RowSelection::row_count)
    }

    fn stored_rows(&self, index: usize) -> usize {
        self.metadata.metadata().row_group(index).num_rows() as usize
    }
}
