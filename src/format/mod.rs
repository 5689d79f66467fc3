//! File formats: from metadata to the rows worth reading, and from bytes to arrays.

pub mod cache_share;
pub mod errors;
pub mod limits;
pub mod local;
pub mod nulls;
pub mod parquet;
pub mod selection;
pub mod source;
pub mod storage;
pub mod version;
#[cfg(feature = "vortex")]
pub mod vortex;
pub mod zones;

use std::ops::AddAssign;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_plan::metrics::Count;
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt, TryStreamExt};

use self::errors::in_file;
use self::selection::{RowGroupSelection, Selection};
use crate::array::DeviceBatch;
use crate::device::{Header, Stream, source};

const VIEWS_HEADER: Header = source!("views.cuh");

/// What to tell someone whose Vortex files were not taken for what they are.
pub const VORTEX_ADVICE: &str = match cfg!(feature = "vortex") {
    true => "it is in the Vortex format, so name it *.vortex or use STORED AS VORTEX",
    false => "Vortex files need a build of datafusion-cuda with the `vortex` feature",
};

/// Batches in host memory.
pub type HostBatches = BoxStream<'static, Result<RecordBatch>>;

/// How a [`Selection`] of one format's files is decoded, on the host or on the device.
///
/// On the device it goes from `open` through `locate` and `fetch` to [`OnDevice::decode`]. There,
/// an error of `NotImplemented` means that the host can still decode the rows, and one of
/// `ResourcesExhausted` that fewer rows may fit.
pub trait Format: Clone + Send + Sync + 'static {
    /// What is known of a file from its footer.
    type Metadata: Clone + Send + Sync;
    /// Which of its columns are wanted.
    type Leaves: Clone + Send + Sync;
    /// A selection whose bytes the store is ready to hand over.
    type Opened: Send;
    /// The same, once the host has read how they are encoded.
    type Located: Send + Sync;
    /// Those bytes in device memory.
    type Fetched: OnDevice + Send + Sync;

    /// How many row groups the file has.
    fn row_group_count(metadata: &Self::Metadata) -> usize;

    /// How many rows it has in one of them.
    fn stored_rows(metadata: &Self::Metadata, group: usize) -> usize;

    /// The schema of the decoded batches: the file's, cut down to the selected leaves.
    fn schema(selection: &Selection<Self>) -> SchemaRef;

    /// What the selected columns and rows of `group` will cost the device.
    fn size(selection: &Selection<Self>, group: &RowGroupSelection) -> Size;

    /// Reads all the selected bytes, and returns their rows as the format's own crate decodes them.
    /// The pages that it reads are added to `pages`.
    fn read_for_host(
        selection: Selection<Self>,
        batch_size: usize,
        pages: Count,
    ) -> impl Future<Output = Result<HostBatches>> + Send + 'static;

    /// [`Format::read_for_host`], with errors that name the file.
    fn start_on_host(
        selection: Selection<Self>,
        batch_size: usize,
        pages: Count,
    ) -> impl Future<Output = HostBatches> + Send + 'static {
        async move {
            let object = selection.object.clone();
            let read = Self::read_for_host(selection, batch_size, pages).await;
            let batches = futures::future::ready(read).try_flatten_stream();
            batches.map_err(move |e| in_file(&object, e)).boxed()
        }
    }

    /// The same as one stream.
    fn decode_on_host(selection: Selection<Self>, batch_size: usize, pages: Count) -> HostBatches {
        let started = Self::start_on_host(selection, batch_size, pages);
        futures::stream::once(started).flatten().boxed()
    }

    /// Asks the store for the selected bytes.
    fn open(selection: Selection<Self>) -> impl Future<Output = Result<Self::Opened>> + Send;

    /// Reads the headers of the pages of all of `opened`.
    fn locate(stream: &Stream, opened: Vec<Self::Opened>) -> Result<Vec<Arc<Self::Located>>>;

    /// Enqueues the transfer of the pages of `pieces`.
    fn fetch(stream: &Stream, pieces: Vec<Piece<Self>>) -> Result<Self::Fetched>;
}

/// The pages of some pieces, in device memory as they are in the file.
pub trait OnDevice {
    /// The bytes that crossed the link.
    fn bytes(&self) -> usize;

    /// The number of data pages.
    fn pages(&self) -> usize;

    /// A batch for each piece, in about `most_bytes` of device memory.
    fn decode(&self, stream: &Stream, most_bytes: usize) -> Result<Vec<DeviceBatch>>;
}

/// The rows of one output batch.
pub struct Piece<F: Format> {
    /// Where its pages are.
    pub located: Arc<F::Located>,
    /// All that was located, or a part of it.
    pub selection: Selection<F>,
}

impl<F: Format> Clone for Piece<F> {
    fn clone(&self) -> Self {
        Self {
            located: Arc::clone(&self.located),
            selection: self.selection.clone(),
        }
    }
}

/// An estimate, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Size {
    /// What crosses the link.
    pub stored: usize,
    /// The device memory that decoding takes, with its result.
    pub decoded: usize,
}

impl AddAssign for Size {
    fn add_assign(&mut self, other: Self) {
        self.stored = self.stored.saturating_add(other.stored);
        self.decoded = self.decoded.saturating_add(other.decoded);
    }
}
