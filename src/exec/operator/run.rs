//! One run of an operator: its inputs, and the ways to drive jobs over them.

use std::future::ready;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::common::runtime::SpawnedTask;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet, Time};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::future::{BoxFuture, Shared};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use itertools::Itertools;

use super::OperatorExec;
use crate::array::{DeviceArray, DeviceBatch};
use crate::compute::concat::{concat, is_flat};
use crate::device::{Share, Stream, join};
use crate::exec::sieve::{Sieve, sift};
use crate::exec::{DeviceBatchStream, GpuScanExec, execute_on_device};

/// A job waits for its counts, so several are needed to keep the card busy.
const JOBS_IN_FLIGHT: usize = 6;
/// A batch is not cut below so many rows, however small the limit.
const LEAST_BATCH_ROWS: usize = 256;
/// A guess at a string's view and bytes, and at the scratch for a row.
const VARYING_BYTES: usize = 32;
/// A batch that an operator makes is at most this many of the host's: 4M rows by default.
const HOST_BATCHES: usize = 512;
const MOST_COALESCED: usize = 16;

/// Ends when the joins above a scan have told it what to prune by, with what it may sift by.
pub(crate) type Gate = Shared<BoxFuture<'static, Vec<Sieve>>>;

#[derive(Clone)]
pub(crate) struct Run {
    pub(in crate::exec) share: Arc<Share>,
    pub(super) ordinal: usize,
    pub(super) inputs: Vec<Arc<dyn ExecutionPlan>>,
    pub(in crate::exec) context: Arc<TaskContext>,
    pub(super) partition: usize,
    /// How many the output has, each with a run of its own.
    pub(super) partitions: usize,
    pub(in crate::exec) metrics: ExecutionPlanMetricsSet,
    /// What the scans below wait for.
    pub(crate) gate: Option<Gate>,
    /// The time that its jobs take.
    pub(super) elapsed: Time,
    /// The output's.
    pub(crate) schema: SchemaRef,
    /// The batches whose expressions the host had to evaluate.
    pub(crate) on_host: Count,
}

impl Run {
    /// The rows of a full batch.
    pub(crate) fn batch_rows(&self) -> usize {
        let host_rows = self.context.session_config().batch_size();
        let most = host_rows.saturating_mul(HOST_BATCHES).min(1 << 24);
        most.min(self.rows_within_share(&self.schema))
    }

    /// The most rows of `schema` that one job should take or make.
    fn rows_within_share(&self, schema: &Schema) -> usize {
        let widths = schema.fields().iter();
        let widths = widths.map(|f| f.data_type().primitive_width().unwrap_or(VARYING_BYTES));
        let row_bytes = VARYING_BYTES + widths.sum::<usize>();
        (self.share.batch_bytes() / row_bytes).max(LEAST_BATCH_ROWS)
    }

    pub(crate) fn input_schema(&self, input: usize) -> SchemaRef {
        self.inputs[input].schema()
    }

    pub(crate) fn is_scan(&self, input: usize) -> bool {
        self.inputs[input].is::<GpuScanExec>()
    }

    /// A batch of the output.
    pub(crate) fn output(&self, columns: Vec<DeviceArray>, rows: usize) -> Result<DeviceBatch> {
        let (device, schema) = (Arc::clone(self.share.device()), Arc::clone(&self.schema));
        DeviceBatch::try_new(device, schema, columns, rows)
    }

    /// The first input's partition of the same number as the output's.
    pub(crate) fn own_partition(&self) -> Result<DeviceBatchStream> {
        self.partition(0, self.partition)
    }

    /// All of an input's partitions side by side. The rows of each stay in their order. They start
    /// at once, unless what they read ahead might crowd the query's share.
    pub(crate) fn all_partitions(&self, input: usize) -> Result<DeviceBatchStream> {
        let plan = self.inputs[input].as_ref();
        let count = plan.output_partitioning().partition_count();
        let partitions: Vec<_> = (0..count)
            .map(|index| self.partition(input, index))
            .try_collect()?;
        if file_bytes(plan) <= self.share.bytes() / 4 {
            return Ok(stream::select_all(partitions.into_iter().map(in_background)).boxed());
        }
        let started = stream::iter(partitions).map(in_background);
        Ok(started.flatten_unordered(self.share.lanes()).boxed())
    }

    fn partition(&self, input: usize, index: usize) -> Result<DeviceBatchStream> {
        let (plan, context) = (Arc::clone(&self.inputs[input]), Arc::clone(&self.context));
        let (gate, ordinal) = (self.gate.clone(), self.ordinal);
        let batches = match (plan.downcast_ref::<OperatorExec>(), gate) {
            (Some(operator), gate) => operator.execute_behind(gate, index, context)?,
            (None, None) => execute_on_device(plan.as_ref(), index, context, ordinal)?,
            (None, Some(gate)) => {
                let partitions = plan.output_partitioning().partition_count();

                let run = Self {
                    partitions,
                    ..self.clone()
                };
                let start = move |sieves: Vec<Sieve>| {
                    let batches = execute_on_device(plan.as_ref(), index, context, ordinal);
                    batches.map(|batches| sift(&run, plan.as_ref(), batches, &sieves))
                };
                gate.map(start).try_flatten_stream().boxed()
            }
        };
        Ok(non_empty(batches))
    }

    /// Runs `work` on the device.
    pub(crate) async fn job<T: Send + 'static>(
        self,
        work: impl FnOnce(&Run, &Stream) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let share = Arc::clone(&self.share);
        let timed = move |stream: &Stream| {
            let _timer = self.elapsed.timer();
            let output = work(&self, stream)?;
            stream.wait().map(|()| output)
        };
        share.run(timed).await
    }

    /// The results of `work` on each batch, in order. Small batches are joined first, since a job's
    /// launches cost the same however few its rows, and those too large for the share are cut.
    pub(crate) fn map<T: Send + 'static>(
        &self,
        batches: DeviceBatchStream,
        work: impl Fn(&Run, &Stream, DeviceBatch) -> Result<T> + Send + Sync + 'static,
    ) -> BoxStream<'static, Result<T>> {
        let run = self.clone();
        let pieces = batches.map_ok(move |batch| {
            let rows = batch.num_rows();
            let count = rows.div_ceil(2 * run.rows_within_share(&batch.schema()));
            let each = rows.div_ceil(count.max(1)).max(1);
            let starts = (0..rows).step_by(each);
            stream::iter(starts.map(move |at| Ok(batch.slice(at, each.min(rows - at)))))
        });
        // A filtered batch may hold on to all the pages that its strings were decoded in.
        let most = (self.share.lanes() + 1).min(MOST_COALESCED);
        let enough = self.batch_rows() / 4;
        let groups = coalesce(pieces.try_flatten().boxed(), enough, most);
        self.each(groups, move |run, stream, group| {
            let batch = concat(stream, &group[0].schema(), &group)?;
            drop(group);
            work(run, stream, batch)
        })
    }

    /// The results of a job for each of `items`, in order.
    pub(crate) fn each<I: Send + 'static, T: Send + 'static>(
        &self,
        items: BoxStream<'static, Result<I>>,
        work: impl Fn(&Run, &Stream, I) -> Result<T> + Send + Sync + 'static,
    ) -> BoxStream<'static, Result<T>> {
        let (run, work) = (self.clone(), Arc::new(work));
        let start = move |item: I| {
            let work = Arc::clone(&work);
            run.clone().job(move |run, stream| work(run, stream, item))
        };
        // Not `try_buffered`, which would report an input's error ahead of the rows before it.
        let jobs = items.map(move |item| {
            let job = item.map(&start);
            async { job?.await }
        });
        let lanes = self.share.lanes();
        let at_once = if self.partitions == 1 {
            lanes + 1
        } else {
            lanes.div_ceil(4)
        };
        jobs.buffered(at_once.min(JOBS_IN_FLIGHT)).boxed()
    }

    /// What `work` makes of `batches`, of which there must be some, as one.
    pub(crate) async fn merge<T: Send + 'static>(
        &self,
        batches: Vec<DeviceBatch>,
        work: impl FnOnce(&Run, &Stream, DeviceBatch) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let job = move |run: &Run, stream: &Stream| {
            let all = stream.scope(move || concat(stream, &batches[0].schema(), &batches))?;
            work(run, stream, all)
        };
        self.clone().job(job).await
    }
}

/// The size of the files that `plan` reads. What a query decodes of them is about as large.
fn file_bytes(plan: &dyn ExecutionPlan) -> usize {
    let Some(scan) = plan.downcast_ref::<GpuScanExec>() else {
        let below = plan.children().into_iter();
        return below.map(|child| file_bytes(child.as_ref())).sum();
    };
    let files = scan
        .scan()
        .config()
        .file_groups
        .iter()
        .flat_map(|group| group.iter());
    files.map(|file| file.effective_size() as usize).sum()
}

pub(crate) fn non_empty(batches: DeviceBatchStream) -> DeviceBatchStream {
    batches.try_filter(|b| ready(b.num_rows() > 0)).boxed()
}

/// Groups neighbouring batches of flat columns until they have `enough` rows, or are `most`.
fn coalesce(
    batches: DeviceBatchStream,
    enough: usize,
    most: usize,
) -> BoxStream<'static, Result<Vec<DeviceBatch>>> {
    let is_small = move |batch: &DeviceBatch| batch.num_rows() < enough && is_flat(batch);
    let mut held: Vec<DeviceBatch> = Vec::new();
    let groups = batches
        .map(Some)
        .chain(stream::iter([None]))
        .flat_map(move |next| {
            let (is_complete, alone) = match next {
                Some(Ok(batch)) if is_small(&batch) => {
                    held.push(batch);
                    let rows: usize = held.iter().map(DeviceBatch::num_rows).sum();
                    (rows >= enough || held.len() == most, None)
                }
                other => (true, other.map(|next| next.map(|batch| vec![batch]))),
            };
            let group = (is_complete && !held.is_empty()).then(|| Ok(std::mem::take(&mut held)));
            stream::iter(group.into_iter().chain(alone))
        });
    groups.boxed()
}

/// `batches`, with the next one always being made by a task of its own.
fn in_background(batches: DeviceBatchStream) -> DeviceBatchStream {
    let fetch = |batches: DeviceBatchStream| SpawnedTask::spawn(batches.into_future());
    let fetched = stream::try_unfold(fetch(batches), move |task| async move {
        let (next, rest) = join(task).await?;
        Ok(next.transpose()?.map(|batch| (batch, fetch(rest))))
    });
    fetched.boxed()
}
