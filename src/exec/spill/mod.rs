//! Keeps an operator's state within its [`Grant`].
//!
//! ```text
//! input ──► State::hold ──► all of it fits ─────────────────────────────► the operator's work
//!                       └─► split by hash ──► shelves ──► part by part ──► the same, in turns
//!                       └─► sorted in runs ─► shelves ──► merged
//! ```

mod shelf;
mod sort;
mod turns;

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::{Result, resources_err};
use futures::{StreamExt, TryStreamExt, stream};

use super::DeviceBatchStream;
use super::operator::Run;
use crate::array::{DeviceArray, DeviceBatch};
use crate::device::{Grant, Stream};

/// What a row takes in a hash table or a sort, beside its columns.
const ROW_OVERHEAD: usize = 32;
/// Shrinking early saves only memory, since the rows that stay are gone through again.
const UNSHRUNK_BATCHES: usize = 32;
/// Kernels number rows in 31 bits.
const MOST_ROWS: usize = 1 << 30;

/// Something that an operator does to a batch.
type Step<T> = Arc<dyn Fn(&Run, &Stream, DeviceBatch) -> Result<T> + Send + Sync>;

/// The rows that an operator must have all of before it can give any.
#[derive(Clone)]
pub(super) struct State {
    run: Run,
    /// For the state's rows, and then for those that stream past them.
    keys: Vec<Step<Vec<DeviceArray>>>,
    shrink: Option<Step<DeviceBatch>>,
}

/// A [`State`] that has read its input, or as much as it has room for.
pub(super) struct Held {
    state: State,
    batches: Vec<DeviceBatch>,
    grant: Grant,
    has_spilled: bool,
    /// The rest of the input, if there is no room for it.
    unread: Option<DeviceBatchStream>,
}

impl State {
    /// One that cannot be split, until it has keys.
    pub(super) fn new(run: &Run) -> Self {
        Self {
            run: run.clone(),
            keys: Vec::new(),
            shrink: None,
        }
    }

    /// Gives the keys by which it may be split or sorted. A second call gives those of the rows
    /// that stream past it.
    pub(super) fn with_keys(
        mut self,
        keys: impl Fn(&Run, &Stream, DeviceBatch) -> Result<Vec<DeviceArray>> + Send + Sync + 'static,
    ) -> Self {
        self.keys.push(Arc::new(keys));
        self
    }

    /// Has `shrink` replace the rows so far with fewer, each time they have doubled or lack room,
    /// and in the end. Each batch of the input must be shrunk already.
    pub(super) fn shrunk_by(
        mut self,
        shrink: impl Fn(&Run, &Stream, DeviceBatch) -> Result<DeviceBatch> + Send + Sync + 'static,
    ) -> Self {
        self.shrink = Some(Arc::new(shrink));
        self
    }

    /// Reads `input`, whose batches should hold on to no memory but their own.
    pub(super) async fn hold(self, input: DeviceBatchStream) -> Result<Held> {
        let (grant, limit) = (
            self.run.share.grant(),
            self.run.share.device().memory_limit(),
        );
        let most_unsplit = self.keys.is_empty().then_some(limit);
        self.hold_within(input, grant, most_unsplit).await
    }

    /// With `most_unsplit`, it holds up to so many bytes, whether or not they are granted.
    async fn hold_within(
        self,
        mut input: DeviceBatchStream,
        mut grant: Grant,
        most_unsplit: Option<usize>,
    ) -> Result<Held> {
        let (mut batches, mut size) = (Vec::new(), Size::default());
        let (mut most_rows, mut has_room) = (UNSHRUNK_BATCHES * self.run.batch_rows(), true);
        while has_room && let Some(batch) = input.try_next().await? {
            size = size.plus(Size::of(&batch));
            batches.push(batch);
            has_room = grant.try_reach(self.peak(size));
            if self.shrink.is_some() && (size.rows > most_rows || !has_room) && batches.len() > 1 {
                batches = self.shrunk(batches).await?;
                size = Size::of(&batches[0]);
                most_rows = most_rows.max(2 * size.rows);
                // Without room to grow, it would be shrunk again at every batch.
                has_room = has_room || grant.try_reach((self.peak(size) / 2).saturating_mul(3));
            }
            if let Some(most) = most_unsplit.filter(|_| !has_room) {
                if size.bytes > most || size.rows > MOST_ROWS {
                    return resources_err!("Rows that cannot be split exceed gpu.memory_limit");
                }
                grant.resize(self.peak(size) * if self.shrink.is_some() { 2 } else { 1 });
                has_room = true;
            }
        }
        Ok(Held {
            state: self,
            batches,
            grant,
            has_spilled: false,
            unread: (!has_room).then_some(input),
        })
    }

    async fn shrunk(&self, batches: Vec<DeviceBatch>) -> Result<Vec<DeviceBatch>> {
        let Some(shrink) = self.shrink.clone().filter(|_| !batches.is_empty()) else {
            return Ok(batches);
        };
        let shrink = move |run: &Run, stream: &Stream, all| shrink(run, stream, all);
        Ok(vec![self.run.merge(batches, shrink).await?])
    }

    /// The most memory that rows of `size` take while they are put together and worked on.
    fn peak(&self, Size { bytes, rows }: Size) -> usize {
        match self.shrink {
            _ if rows > MOST_ROWS => usize::MAX,
            Some(_) => 2 * bytes + rows * ROW_OVERHEAD,
            None => bytes + bytes.max(rows * ROW_OVERHEAD),
        }
    }
}

impl Held {
    /// Whether it has all the rows.
    pub(super) fn is_whole(&self) -> bool {
        self.unread.is_none()
    }

    /// Whether the input had no rows.
    pub(super) fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// The output that `work` makes of the rows. It keeps what they need of the grant to its end.
    async fn work_on<F: Future<Output = Result<DeviceBatchStream>>>(
        self,
        work: impl FnOnce(Vec<DeviceBatch>) -> F,
    ) -> Result<DeviceBatchStream> {
        let (mut grant, mut batches) = (self.grant, self.batches);
        // What comes back from the host is many batches in one.
        if batches.len() > 1 || self.has_spilled {
            batches = self.state.shrunk(batches).await?;
        }
        let size = Size::of_all(&batches);
        let output = work(batches).await?;
        let is_table = self.state.shrink.is_none() && self.state.keys.len() != 1;
        grant.resize(size.bytes + usize::from(is_table) * size.rows * ROW_OVERHEAD);
        Ok(with_grant(output, grant))
    }

    /// All of the input again. The grant ends once the rows that were held have been passed on.
    fn into_input(self) -> DeviceBatchStream {
        let held = with_grant(stream::iter(self.batches).map(Ok).boxed(), self.grant);
        held.chain(stream::iter(self.unread).flatten()).boxed()
    }
}

fn with_grant(batches: DeviceBatchStream, grant: Grant) -> DeviceBatchStream {
    let next = async |(mut batches, grant): (DeviceBatchStream, Grant)| {
        Some((batches.next().await?, (batches, grant)))
    };
    stream::unfold((batches, grant), next).boxed()
}

/// What some rows take on the device.
#[derive(Clone, Copy, Default)]
struct Size {
    bytes: usize,
    rows: usize,
}

impl Size {
    fn of(batch: &DeviceBatch) -> Self {
        Self {
            bytes: DeviceArray::held_bytes(batch.columns()),
            rows: batch.num_rows(),
        }
    }

    fn of_host(batch: &RecordBatch) -> Self {
        let buffers = batch.columns().iter();
        Self {
            bytes: buffers.map(|column| column.get_buffer_memory_size()).sum(),
            rows: batch.num_rows(),
        }
    }

    fn of_all(batches: &[DeviceBatch]) -> Self {
        (batches.iter().map(Self::of)).fold(Self::default(), Self::plus)
    }

    fn plus(self, other: Self) -> Self {
        Self {
            bytes: self.bytes + other.bytes,
            rows: self.rows + other.rows,
        }
    }
}
