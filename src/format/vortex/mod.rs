//! Vortex.
//!
//! ```text
//! footer ──► columns ──► zone maps ──► selection ──┬─► host    (the vortex crates)
//!                                                  └─► decode  (our kernels)
//! ```
//!
//! A Vortex file has no row groups, and its columns are cut at different rows. We cut it into
//! groups of equal length, and take a segment for a page.

mod columns;
pub mod decode;
pub mod footer;
mod host;
pub mod selection;
pub mod source;
pub mod statistics;
pub mod table;
pub mod zones;

use std::sync::{Arc, LazyLock};

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::physical_plan::metrics::Count;
use itertools::Itertools;
use vortex::VortexSessionDefault;
use vortex::error::VortexError;
use vortex::io::runtime::tokio::TokioRuntime;
use vortex::io::session::RuntimeSessionExt;
use vortex::session::VortexSession;

use self::decode::{Fetched, LocatedSelection, OpenSelection};
use self::selection::{VortexMetadata, VortexSelection};
use super::selection::RowGroupSelection;
use super::{Format, HostBatches, Piece, Size};
use crate::device::Stream;

/// The default encodings, on whichever Tokio runtime calls.
static SESSION: LazyLock<VortexSession> = LazyLock::new(|| {
    <VortexSession as VortexSessionDefault>::default().with_handle(TokioRuntime::current())
});

fn from_vortex(error: VortexError) -> DataFusionError {
    // The rest is a backtrace.
    let text = error.to_string();
    exec_datafusion_err!("{}", text.split("\nBacktrace").next().unwrap_or(&text))
}

/// The Vortex [`Format`].
#[derive(Clone)]
pub struct Vortex;

impl Format for Vortex {
    type Metadata = VortexMetadata;
    /// Top-level columns, ascending.
    type Leaves = Arc<[usize]>;
    type Opened = OpenSelection;
    type Located = LocatedSelection;
    type Fetched = Fetched;

    fn row_group_count(metadata: &VortexMetadata) -> usize {
        metadata.footer.row_group_count()
    }

    fn stored_rows(metadata: &VortexMetadata, group: usize) -> usize {
        metadata.footer.row_group(group).len()
    }

    fn schema(selection: &VortexSelection) -> SchemaRef {
        let fields = selection.metadata.schema.fields();
        let fields = selection.leaves.iter().map(|&i| Arc::clone(&fields[i]));
        Arc::new(Schema::new(fields.collect_vec()))
    }

    fn size(selection: &VortexSelection, group: &RowGroupSelection) -> Size {
        selection.size(group)
    }

    fn read_for_host(
        selection: VortexSelection,
        batch_size: usize,
        pages: Count,
    ) -> impl Future<Output = Result<HostBatches>> + 'static {
        host::read_for_host(selection, batch_size, pages)
    }

    async fn open(selection: VortexSelection) -> Result<OpenSelection> {
        OpenSelection::open(selection).await
    }

    fn locate(stream: &Stream, opened: Vec<OpenSelection>) -> Result<Vec<Arc<LocatedSelection>>> {
        OpenSelection::locate(stream, opened)
    }

    fn fetch(stream: &Stream, pieces: Vec<Piece<Self>>) -> Result<Fetched> {
        Fetched::fetch(stream, pieces)
    }
}
