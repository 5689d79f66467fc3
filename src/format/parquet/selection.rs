//! The rows and columns of one Parquet file that are to be decoded.

use std::sync::Arc;

use object_store::{ObjectMeta, ObjectStore};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ArrowReaderMetadata;

use super::Parquet;
pub use crate::format::selection::RowGroupSelection;
use crate::format::selection::Selection;

/// Its offset index is loaded whenever a row group is selected in part and the file has one.
pub type ParquetSelection = Selection<Parquet>;

impl ParquetSelection {
    /// Every row and column of a file.
    pub fn all(
        store: Arc<dyn ObjectStore>,
        object: ObjectMeta,
        metadata: ArrowReaderMetadata,
    ) -> Self {
        let groups = 0..metadata.metadata().num_row_groups();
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
}
