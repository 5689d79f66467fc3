//! One execution of a [`GpuPartitionExec`]: its inputs, split on the device, and its outputs.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::physical_plan::metrics::{MetricBuilder, SpillMetrics, Time};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, SpillManager};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio::sync::OnceCell;

use super::GpuPartitionExec;
use super::exchange::{self, HostSide, Outlet, Piece, Split, Splits};
use crate::array::DeviceBatch;
use crate::compute::partition::{self, PartitionBy, Partitioned};
use crate::device::{Device, Stream};
use crate::exec::{DeviceBatchStream, DeviceExec, execute_on_device};
use crate::options::{GpuMode, GpuOptions};

pub(super) struct Run {
    host: Arc<HostSide>,
    context: Arc<TaskContext>,
    ordinal: usize,
    /// In `auto`, this runs instead if the card that planning saw cannot be started.
    fallback: Option<RepartitionExec>,
    has_device: OnceCell<bool>,
}

/// One of a run's outputs.
pub(super) struct Output {
    run: Arc<Run>,
    index: usize,
    outlet: Outlet,
}

impl Run {
    /// The outputs of a new run. Nothing is read until one of them is.
    pub(super) fn outputs(
        plan: &GpuPartitionExec,
        context: Arc<TaskContext>,
    ) -> Result<Vec<Output>> {
        let (input, partitioning) = (plan.host.input(), plan.host.partitioning());
        let options = GpuOptions::of(context.session_config().options());
        let ordinal = plan.output_device().unwrap_or(options.device);
        let (inputs, outputs) = (
            input.output_partitioning().partition_count(),
            partitioning.partition_count(),
        );
        let batch_size = context.session_config().batch_size();
        let splits = (0..inputs).map(|index| {
            let (input, context) = (Arc::clone(input), Arc::clone(&context));
            let open = async move { execute_on_device(input.as_ref(), index, context, ordinal) };
            let batches = stream::once(open).try_flatten().boxed();
            match &plan.keys {
                Some(keys) => {
                    let time =
                        MetricBuilder::new(&plan.metrics).subset_time("repartition_time", index);
                    by_hash(batches, keys.as_slice().into(), outputs, time)
                }
                None => in_turns(batches, index * outputs / inputs, outputs, batch_size),
            }
        });
        let consumer = MemoryConsumer::new(plan.name()).with_can_spill(true);
        let host = Arc::new(HostSide {
            batch_size,
            bytes_to_host: MetricBuilder::new(&plan.metrics).global_counter("bytes_to_host"),
            reservation: consumer.register(context.memory_pool()),
            spills: SpillManager::new(
                context.runtime_env(),
                SpillMetrics::new(&plan.metrics, 0),
                plan.schema(),
            ),
        });
        let outlets = exchange::connect(splits.collect(), outputs, &host);
        let run = Arc::new(Self {
            host,
            context,
            ordinal,
            fallback: (options.mode == GpuMode::Auto)
                .then(|| RepartitionExec::try_new(Arc::clone(input), partitioning.clone()))
                .transpose()?,
            has_device: OnceCell::new(),
        });
        let output = |(index, outlet)| Output {
            run: Arc::clone(&run),
            index,
            outlet,
        };
        Ok(outlets.into_iter().enumerate().map(output).collect())
    }

    /// The node that runs in our place. All the outputs get the same answer.
    async fn fallback(&self) -> Option<&RepartitionExec> {
        let fallback = self.fallback.as_ref()?;
        let start = || async {
            let device = Device::get(self.ordinal).await;
            device
                .inspect_err(|error| log::warn!("Repartitioning on the host: {error}"))
                .is_ok()
        };
        (!self.has_device.get_or_init(start).await).then_some(fallback)
    }
}

impl Output {
    pub(super) async fn on_host(self) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let Self { run, index, outlet } = self;
        if let Some(fallback) = run.fallback().await {
            return Ok(fallback.execute(index, Arc::clone(&run.context))?.boxed());
        }
        let pieces = outlet.read().map_ok(move |piece| match piece {
            Piece::OnDevice(batch) => run.host.download(batch),
            Piece::OnHost(batches) => batches,
        });
        Ok(pieces.try_flatten().boxed())
    }

    pub(super) async fn on_device(self) -> Result<DeviceBatchStream> {
        let device = Device::get(self.run.ordinal).await?;
        let upload = move |batch| {
            let device = Arc::clone(&device);
            async move { DeviceBatch::upload(&device, &batch).await }
        };
        let pieces = self.outlet.read().map_ok(move |piece| match piece {
            Piece::OnDevice(batch) => stream::iter([Ok(batch)]).boxed(),
            Piece::OnHost(batches) => batches.and_then(upload.clone()).boxed(),
        });
        Ok(pieces.try_flatten().boxed())
    }
}

fn by_hash(batches: DeviceBatchStream, keys: Arc<[usize]>, outputs: usize, time: Time) -> Splits {
    let split = move |batch: DeviceBatch| {
        let (device, keys, time) = (Arc::clone(batch.device()), Arc::clone(&keys), time.clone());
        let job = move |stream: &Stream| {
            let _timer = time.timer();
            let by = PartitionBy::Hash(batch.project(&keys)?);
            let Partitioned { batch, offsets } =
                partition::partition(stream, &batch, &by, outputs)?;
            let pieces = offsets
                .windows(2)
                .map(|bounds| bounds[0]..bounds[1])
                .enumerate()
                .collect();
            Ok(Split { batch, pieces })
        };
        async move { device.run(job).await }
    };
    batches.and_then(split).boxed()
}

/// Deals out slices of at least `least` rows, starting with output `first`. No row has to move.
fn in_turns(batches: DeviceBatchStream, first: usize, outputs: usize, least: usize) -> Splits {
    let mut turns = (0..outputs).cycle().skip(first);
    let deal = move |batch: DeviceBatch| {
        let rows = batch.num_rows();
        let size = rows.div_ceil(outputs).max(least);
        let deal = |(start, output)| (output, start..rows.min(start + size));
        let pieces = (0..rows).step_by(size).zip(&mut turns).map(deal).collect();
        Split { batch, pieces }
    };
    batches.map_ok(deal).boxed()
}
