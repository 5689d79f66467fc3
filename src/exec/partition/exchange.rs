//! Carries pieces of batches from every input to every output.
//!
//! ```text
//! input 0 ──► task: split ──┬──► queue 0 ──► output 0
//! input 1 ──► task: split ──┴──► queue 1 ──► output 1
//! ```
//!
//! The tasks pull only while an output that is being read has nothing queued. Waiting for the
//! slowest instead would deadlock a reader that wants one output before another. So a queue can
//! grow; all but its first few pieces then go to the host, to give the device its memory back.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::BatchCoalescer;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_plan::SpillManager;
use datafusion::physical_plan::metrics::Count;
use futures::future::{self, BoxFuture};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use crate::array::DeviceBatch;

/// A batch, and which of its rows are for which output.
pub(super) struct Split {
    pub(super) batch: DeviceBatch,
    pub(super) pieces: Vec<(usize, Range<usize>)>,
}

pub(super) type Splits = BoxStream<'static, Result<Split>>;
type HostBatches = BoxStream<'static, Result<RecordBatch>>;

/// Rows for one output.
pub(super) enum Piece {
    OnDevice(DeviceBatch),
    OnHost(HostBatches),
}

/// Brings pieces to the host, and keeps those that must wait in memory or else on disk.
pub(super) struct HostSide {
    pub(super) batch_size: usize,
    pub(super) bytes_to_host: Count,
    pub(super) reservation: MemoryReservation,
    pub(super) spills: SpillManager,
}

impl HostSide {
    pub(super) fn download(&self, piece: DeviceBatch) -> HostBatches {
        let bytes = self.bytes_to_host.clone();
        let batches = piece.download(self.batch_size);
        (batches.inspect_ok(move |batch| bytes.add(batch.get_array_memory_size()))).boxed()
    }

    /// Copies `rows` out of consecutive `batches`. A slice would be charged for all of its batch.
    fn cut(&self, batches: &[RecordBatch], rows: Range<usize>) -> Result<Vec<RecordBatch>> {
        let size = self.batch_size.min(rows.len());
        let (mut copies, mut start) = (
            BatchCoalescer::new(Arc::clone(self.spills.schema()), size),
            0,
        );
        for batch in batches {
            let own = rows.start.max(start)..rows.end.min(start + batch.num_rows());
            if !own.is_empty() {
                copies.push_batch(batch.slice(own.start - start, own.len()))?;
            }
            start += batch.num_rows();
        }
        copies.finish_buffered_batch()?;
        Ok(std::iter::from_fn(|| copies.next_completed_batch()).collect())
    }

    fn keep(&self, batches: Vec<RecordBatch>) -> Result<HostBatches> {
        let reservation = self.reservation.new_empty();
        let bytes = batches.iter().map(RecordBatch::get_array_memory_size);
        if reservation.try_grow(bytes.sum()).is_ok() {
            let release = move |batch: RecordBatch| {
                reservation.shrink(batch.get_array_memory_size());
                Ok(batch)
            };
            return Ok(stream::iter(batches).map(release).boxed());
        }
        let spills = self.spills.clone();
        let file = spills.spill_record_batch_and_finish(&batches, "GpuPartitionExec")?;
        let read = stream::iter(file).map(move |file| spills.read_spill_as_stream(file, None));
        Ok(read.try_flatten().boxed())
    }
}

enum Message {
    Piece(Piece),
    Failure(Arc<DataFusionError>),
    InputEnded,
}

/// What the tasks know of an output.
#[derive(Clone, Copy, Default)]
struct Queue {
    is_being_read: bool,
    pieces: usize,
    pieces_on_device: usize,
}

/// One output's end of the exchange. The tasks stop when all are dropped.
pub(super) struct Outlet {
    index: usize,
    messages: mpsc::UnboundedReceiver<Message>,
    queues: watch::Sender<Vec<Queue>>,
    open_inputs: usize,
    tasks: Arc<Mutex<Tasks>>,
}

struct Tasks {
    unstarted: Vec<BoxFuture<'static, ()>>,
    running: Vec<SpawnedTask<()>>,
}

/// The ends of a new exchange. A task starts for each of `inputs` when the first end is read.
pub(super) fn connect(inputs: Vec<Splits>, outputs: usize, host: &Arc<HostSide>) -> Vec<Outlet> {
    let (senders, receivers): (Vec<_>, Vec<_>) =
        (0..outputs).map(|_| mpsc::unbounded_channel()).unzip();
    let queues = watch::Sender::new(vec![Queue::default(); outputs]);
    let open_inputs = inputs.len();
    let inlet = Arc::new(Inlet {
        senders,
        queues: queues.clone(),
        // All the inputs answer one demand, and a reader may be a little behind.
        most_on_device: open_inputs + 1,
        host: Arc::clone(host),
    });
    let task = |input| Arc::clone(&inlet).run(input).boxed();
    let tasks = Arc::new(Mutex::new(Tasks {
        unstarted: inputs.into_iter().map(task).collect(),
        running: Vec::new(),
    }));
    let outlet = |(index, messages)| Outlet {
        index,
        messages,
        queues: queues.clone(),
        open_inputs,
        tasks: Arc::clone(&tasks),
    };
    receivers.into_iter().enumerate().map(outlet).collect()
}

/// The inputs' end of the exchange.
struct Inlet {
    senders: Vec<mpsc::UnboundedSender<Message>>,
    queues: watch::Sender<Vec<Queue>>,
    most_on_device: usize,
    host: Arc<HostSide>,
}

impl Inlet {
    async fn run(self: Arc<Self>, input: Splits) {
        let failure = self.forward(input).await.err().map(Arc::new);
        for sender in &self.senders {
            // An output that was dropped needs no news.
            let _ = sender.send(
                failure
                    .clone()
                    .map_or(Message::InputEnded, Message::Failure),
            );
        }
    }

    async fn forward(&self, mut input: Splits) -> Result<()> {
        let mut queues = self.queues.subscribe();
        let is_wanted = |all: &Vec<Queue>| all.iter().any(|q| q.is_being_read && q.pieces == 0);
        while queues.wait_for(is_wanted).await.is_ok() {
            match input.try_next().await? {
                Some(split) => self.distribute(split).await?,
                None => break,
            }
        }
        Ok(())
    }

    async fn distribute(&self, Split { batch, mut pieces }: Split) -> Result<()> {
        pieces.retain(|(_, rows)| !rows.is_empty());
        // Each download has a fixed cost, so small pieces cross together.
        let is_small = batch.num_rows() / 2 < pieces.len().saturating_mul(self.host.batch_size);
        pieces.retain(|(output, _)| !self.senders[*output].is_closed());
        if is_small {
            let all: Vec<_> = self.host.download(batch).try_collect().await?;
            for (output, rows) in pieces {
                self.send(
                    output,
                    Piece::OnHost(self.host.keep(self.host.cut(&all, rows)?)?),
                );
            }
            return Ok(());
        }
        let deliver = |(output, rows): (_, Range<_>)| {
            self.deliver(output, batch.slice(rows.start, rows.len()))
        };
        future::try_join_all(pieces.into_iter().map(deliver))
            .await
            .map(drop)
    }

    async fn deliver(&self, output: usize, piece: DeviceBatch) -> Result<()> {
        let has_room = self.queues.borrow()[output].pieces_on_device < self.most_on_device;
        let piece = match has_room {
            true => Piece::OnDevice(piece),
            false => Piece::OnHost(
                self.host
                    .keep(self.host.download(piece).try_collect().await?)?,
            ),
        };
        self.send(output, piece);
        Ok(())
    }

    fn send(&self, output: usize, piece: Piece) {
        self.queues.send_modify(|queues| {
            queues[output].pieces += 1;
            queues[output].pieces_on_device += usize::from(matches!(piece, Piece::OnDevice(_)));
        });
        let _ = self.senders[output].send(Message::Piece(piece));
    }
}

impl Outlet {
    /// The output's pieces, those of each input in order.
    pub(super) fn read(self) -> BoxStream<'static, Result<Piece>> {
        (self.queues).send_modify(|queues| queues[self.index].is_being_read = true);
        {
            let Tasks { unstarted, running } = &mut *self.tasks.lock();
            running.extend(unstarted.drain(..).map(SpawnedTask::spawn));
        }
        let next =
            |mut outlet: Self| async { Ok(outlet.next().await?.map(|piece| (piece, outlet))) };
        stream::try_unfold(self, next).boxed()
    }

    async fn next(&mut self) -> Result<Option<Piece>> {
        while self.open_inputs > 0 {
            let cut_off = || {
                exec_datafusion_err!("A task of GpuPartitionExec stopped before its input's end")
            };
            match self.messages.recv().await.ok_or_else(cut_off)? {
                Message::InputEnded => self.open_inputs -= 1,
                Message::Failure(error) => return Err(DataFusionError::Shared(error)),
                Message::Piece(piece) => {
                    self.queues.send_modify(|queues| {
                        let queue = &mut queues[self.index];
                        queue.pieces -= 1;
                        queue.pieces_on_device -= usize::from(matches!(piece, Piece::OnDevice(_)));
                    });
                    return Ok(Some(piece));
                }
            }
        }
        Ok(None)
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        (self.queues).send_modify(|queues| queues[self.index].is_being_read = false);
    }
}
