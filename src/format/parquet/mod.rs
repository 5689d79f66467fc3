//! Parquet.
//!
//! ```text
//! footer ──► statistics ──► prune ──► selection ──┬─► host    (the parquet crate)
//!                 leaves ──┘                      └─► decode  (our kernels)
//! ```

pub mod decode;
pub mod footer;
mod host;
pub mod layout;
pub mod leaves;
pub mod metadata;
mod pages;
pub mod prune;
mod reader;
pub mod selection;
pub mod shape;
pub mod statistics;
mod thrift;
mod zones;

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::physical_plan::metrics::Count;
use parquet::arrow::ProjectionMask;

use self::decode::{Fetched, LocatedSelection, OpenSelection, Piece};
use self::metadata::Metadata;
use self::selection::{ParquetSelection, RowGroupSelection};
use super::{Format, HostBatches, Size};
use crate::device::Stream;

/// The Parquet [`Format`].
#[derive(Clone)]
pub struct Parquet;

impl Format for Parquet {
    type Metadata = Metadata;
    type Leaves = ProjectionMask;
    type Opened = OpenSelection;
    type Located = LocatedSelection;
    type Fetched = Fetched;

    fn row_group_count(metadata: &Metadata) -> usize {
        metadata.footer().num_row_groups()
    }

    fn stored_rows(metadata: &Metadata, group: usize) -> usize {
        metadata.footer().row_group(group).num_rows() as usize
    }

    fn schema(selection: &ParquetSelection) -> SchemaRef {
        let fields = selection.metadata.schema().fields();
        let fields = fields.filter_leaves(|leaf, _| selection.leaves.leaf_included(leaf));
        Arc::new(Schema::new(fields))
    }

    fn size(selection: &ParquetSelection, group: &RowGroupSelection) -> Size {
        decode::size(selection, group)
    }

    fn read_for_host(
        selection: ParquetSelection,
        batch_size: usize,
        pages: Count,
    ) -> impl Future<Output = Result<HostBatches>> + 'static {
        host::read_for_host(selection, batch_size, pages)
    }

    async fn open(selection: ParquetSelection) -> Result<OpenSelection> {
        OpenSelection::open(selection).await
    }

    fn locate(stream: &Stream, opened: Vec<OpenSelection>) -> Result<Vec<Arc<LocatedSelection>>> {
        OpenSelection::locate(stream, opened)
    }

    fn fetch(stream: &Stream, pieces: Vec<Piece>) -> Result<Fetched> {
        Fetched::fetch(stream, pieces)
    }
}
