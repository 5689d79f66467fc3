//! One run of an operator: its inputs, and the ways to drive jobs over them.

use std::future::ready;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::common::runtime::SpawnedTask;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::{Count, Time};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::future::{BoxFuture, Shared};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use itertools::Itertools;

use super::OperatorExec;
use crate::array::{DeviceArray, DeviceBatch};
use crate::compute::concat::concat;
use crate::compute::values::Kind;
use crate::device::{Device, Stream, join};
use crate::exec::{DeviceBatchStream, execute_on_device};

/// A job waits for its counts, so several are needed to keep the card busy.
const JOBS_IN_FLIGHT: usize = 6;
/// A batch that an operator makes is at most this many of the host's: 4M rows by default.
const HOST_BATCHES: usize = 512;
const MOST_COALESCED: usize = 16;

/// Ends when the joins above a scan have told it what to prune by.
pub(crate) type Gate = Shared<BoxFuture<'static, ()>>;

#[derive(Clone)]
pub(crate) struct Run {
    pub(super) device: Arc<Device>,
    pub(super) ordinal: usize,
    pub(super) inputs: Vec<Arc<dyn ExecutionPlan>>,
    pub(super) context: Arc<TaskContext>,
    pub(super) partition: usize,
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
        host_rows.saturating_mul(HOST_BATCHES).min(1 << 24)
    }

    pub(crate) fn input_schema(&self, input: usize) -> SchemaRef {
        self.inputs[input].schema()
    }

    /// A batch of the output.
    pub(crate) fn output(&self, columns: Vec<DeviceArray>, rows: usize) -> Result<DeviceBatch> {
        let (device, schema) = (Arc::clone(&self.device), Arc::clone(&self.schema));
        DeviceBatch::try_new(device, schema, columns, rows)
    }

    /// The first input's partition of the same number as the output's.
    pub(crate) fn own_partition(&self) -> Result<DeviceBatchStream> {
        self.partition(0, self.partition)
    }

    /// All of an input's partitions at once. The rows of each stay in their order.
    pub(crate) fn all_partitions(&self, input: usize) -> Result<DeviceBatchStream> {
        let count = self.inputs[input].output_partitioning().partition_count();
        let partitions = (0..count).map(|index| self.partition(input, index).map(in_background));
        let partitions: Vec<_> = partitions.try_collect()?;
        Ok(stream::select_all(partitions).boxed())
    }

    fn partition(&self, input: usize, index: usize) -> Result<DeviceBatchStream> {
        let (plan, context) = (Arc::clone(&self.inputs[input]), Arc::clone(&self.context));
        let (gate, ordinal) = (self.gate.clone(), self.ordinal);
        let batches = match (plan.downcast_ref::<OperatorExec>(), gate) {
            (Some(operator), gate) => operator.execute_behind(gate, index, context)?,
            (None, None) => execute_on_device(plan.as_ref(), index, context, ordinal)?,
            (None, Some(gate)) => {
                let start = move |()| execute_on_device(plan.as_ref(), index, context, ordinal);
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
        let device = Arc::clone(&self.device);
        let timed = move |stream: &Stream| {
            let _timer = self.elapsed.timer();
            let output = work(&self, stream)?;
            stream.wait().map(|()| output)
        };
        device.run(timed).await
    }

    /// The results of `work` on each batch, in order. Small batches are joined first, since a job's
    /// launches cost the same however few its rows.
    pub(crate) fn map<T: Send + 'static>(
        &self,
        batches: DeviceBatchStream,
        work: impl Fn(&Run, &Stream, DeviceBatch) -> Result<T> + Send + Sync + 'static,
    ) -> BoxStream<'static, Result<T>> {
        let groups = coalesce(batches, self.batch_rows() / MOST_COALESCED);
        let (run, work) = (self.clone(), Arc::new(work));
        let start = move |group: Vec<DeviceBatch>| {
            let work = Arc::clone(&work);
            run.clone().job(move |run, stream| {
                let batch = concat(stream, &group[0].schema(), &group)?;
                work(run, stream, batch)
            })
        };
        // Not `try_buffered`, which would report an input's error ahead of the rows before it.
        let jobs = groups.map(move |group| {
            let job = group.map(&start);
            async { job?.await }
        });
        jobs.buffered(JOBS_IN_FLIGHT).boxed()
    }

    /// Brings all of `parts` together with `merge`, which must take its own results as parts. With
    /// `is_shrinking`, that is also done along the way, each time the rows have doubled.
    pub(crate) async fn merge(
        &self,
        mut parts: DeviceBatchStream,
        is_shrinking: bool,
        merge: impl Fn(&Run, &Stream, DeviceBatch) -> Result<DeviceBatch> + Clone + Send + 'static,
    ) -> Result<Option<DeviceBatch>> {
        let merge_all = async |held: Vec<DeviceBatch>| {
            let merge = merge.clone();
            let job = move |run: &Run, stream: &Stream| {
                let all = stream.scope(move || concat(stream, &held[0].schema(), &held))?;
                merge(run, stream, all)
            };
            self.clone().job(job).await
        };
        let (mut held, mut rows, mut most_rows) = (Vec::new(), 0, 4 * self.batch_rows());
        while let Some(part) = parts.try_next().await? {
            rows += part.num_rows();
            held.push(part);
            if is_shrinking && rows > most_rows && held.len() > 1 {
                held = vec![merge_all(held).await?];
                rows = held[0].num_rows();
                most_rows = most_rows.max(2 * rows);
            }
        }
        match held.len() {
            0 => Ok(None),
            1 if is_shrinking => Ok(held.pop()),
            _ => merge_all(held).await.map(Some),
        }
    }
}

pub(crate) fn non_empty(batches: DeviceBatchStream) -> DeviceBatchStream {
    batches.try_filter(|b| ready(b.num_rows() > 0)).boxed()
}

/// Groups neighbouring batches of flat columns until they have `enough` rows.
fn coalesce(
    batches: DeviceBatchStream,
    enough: usize,
) -> BoxStream<'static, Result<Vec<DeviceBatch>>> {
    let is_small = move |batch: &DeviceBatch| {
        let is_flat = |column: &DeviceArray| Kind::of(column.data_type()).is_ok();
        batch.num_rows() < enough && batch.columns().iter().all(is_flat)
    };
    let mut held: Vec<DeviceBatch> = Vec::new();
    let groups = batches
        .map(Some)
        .chain(stream::iter([None]))
        .flat_map(move |next| {
            let (is_complete, alone) = match next {
                Some(Ok(batch)) if is_small(&batch) => {
                    held.push(batch);
                    let rows: usize = held.iter().map(DeviceBatch::num_rows).sum();
                    (rows >= enough || held.len() == MOST_COALESCED, None)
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
