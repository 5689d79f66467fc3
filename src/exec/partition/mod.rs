//! [`GpuPartitionExec`], the exchange at the top of a device subtree.

mod exchange;
mod run;

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, Statistics, internal_err, not_impl_err, plan_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{Partitioning, PhysicalExpr};
use datafusion::physical_plan::execution_plan::CardinalityEffect;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, RecordOutput,
};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties,
    PlanProperties, StatisticsArgs,
};
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use itertools::Itertools;
use parking_lot::Mutex;

use super::{DeviceBatchStream, DeviceExec, output_device};
use crate::array::DeviceArray;
use crate::compute::hash::check_fingerprint;
use crate::compute::partition::MOST_PARTITIONS;
use crate::options::GpuMode;
use run::{Output, Run};

/// The gain over the host shrinks as the pieces of a batch do, and is measured only this far.
const MOST_OUTPUTS_THAT_PAY: usize = 64;

/// Repartitions on the GPU, by hash or round-robin, as `RepartitionExec` does on the host.
///
/// A row goes to the partition that `RepartitionExec` would choose by hash, so the two may feed
/// one join. An input that is not on the device is uploaded.
pub struct GpuPartitionExec {
    /// The node stood in for. It answers the optimizer.
    host: RepartitionExec,
    /// The columns that are hashed, or `None` in round-robin.
    keys: Option<Vec<usize>>,
    metrics: ExecutionPlanMetricsSet,
    /// The latest run's outputs that have not been asked for.
    unclaimed: Mutex<Vec<Option<Output>>>,
}

impl GpuPartitionExec {
    /// Takes `Partitioning::Hash` of columns or `Partitioning::RoundRobinBatch`, into 1 to 65,536
    /// partitions.
    pub fn try_new(input: Arc<dyn ExecutionPlan>, partitioning: Partitioning) -> Result<Self> {
        let (schema, count) = (input.schema(), partitioning.partition_count());
        if !(1..=MOST_PARTITIONS).contains(&count) {
            return plan_err!(
                "GpuPartitionExec makes 1 to {MOST_PARTITIONS} partitions, not {count}"
            );
        }
        if let Some(field) =
            (schema.fields().iter()).find(|f| !DeviceArray::supports(f.data_type()))
        {
            return not_impl_err!("GpuPartitionExec cannot move the column {field}");
        }
        let column = |key: &Arc<dyn PhysicalExpr>| match key.downcast_ref::<Column>() {
            Some(column) => key.data_type(&schema).map(|_| column.index()),
            None => not_impl_err!("GpuPartitionExec hashes only columns; project {key} below it"),
        };
        let keys = match &partitioning {
            Partitioning::Hash(keys, _) => {
                check_fingerprint()?;
                Some(keys.iter().map(column).try_collect()?)
            }
            Partitioning::RoundRobinBatch(_) => None,
            other => return not_impl_err!("GpuPartitionExec cannot partition by {other}"),
        };
        Ok(Self {
            host: RepartitionExec::try_new(input, partitioning)?,
            keys,
            metrics: ExecutionPlanMetricsSet::new(),
            unclaimed: Mutex::default(),
        })
    }

    /// A stand-in for `plan`, if it is a repartition of a device child that `mode` wants moved.
    pub(crate) fn try_replace(plan: &dyn ExecutionPlan, mode: GpuMode) -> Option<Self> {
        let host = plan.downcast_ref::<RepartitionExec>()?;
        output_device(host.input().as_ref())?;
        // Round-robin computes nothing, so the device has nothing to save.
        let pays = matches!(
            host.partitioning(),
            Partitioning::Hash(_, 2..=MOST_OUTPUTS_THAT_PAY)
        );
        if host.preserve_order() || !(pays || mode == GpuMode::Force) {
            return None;
        }
        Self::try_new(Arc::clone(host.input()), host.partitioning().clone()).ok()
    }

    /// An output of the latest run. Asking for a partition a second time starts another run.
    fn claim(&self, partition: usize, context: Arc<TaskContext>) -> Result<Output> {
        let mut unclaimed = self.unclaimed.lock();
        let count = self.host.partitioning().partition_count();
        if partition < count && unclaimed.get(partition).is_none_or(Option::is_none) {
            *unclaimed = Run::outputs(self, context)?.into_iter().map(Some).collect();
        }
        match unclaimed.get_mut(partition).and_then(Option::take) {
            Some(output) => Ok(output),
            None => internal_err!(
                "GpuPartitionExec has {count} partitions, and no partition {partition}"
            ),
        }
    }
}

impl fmt::Debug for GpuPartitionExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple(self.name()).field(&self.host).finish()
    }
}

impl DisplayAs for GpuPartitionExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if format == DisplayFormatType::TreeRender {
            return self.host.fmt_as(format, f);
        }
        let partitioning = self.host.partitioning();
        let inputs = self.host.input().output_partitioning().partition_count();
        write!(
            f,
            "GpuPartitionExec: partitioning={partitioning}, input_partitions={inputs}"
        )
    }
}

impl DeviceExec for GpuPartitionExec {
    fn output_device(&self) -> Option<usize> {
        output_device(self.host.input().as_ref())
    }

    fn execute_on_device(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<DeviceBatchStream> {
        let baseline = BaselineMetrics::new(&self.metrics, partition);
        let batches = self.claim(partition, context)?.on_device();
        let batches = batches.try_flatten_stream();
        Ok((batches.inspect_ok(move |batch| baseline.record_output(batch.num_rows()))).boxed())
    }
}

impl ExecutionPlan for GpuPartitionExec {
    fn name(&self) -> &str {
        "GpuPartitionExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.host.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.host.children()
    }

    fn with_new_children(
        self: Arc<Self>,
        children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let Ok([input]) = <[_; 1]>::try_from(children) else {
            return internal_err!("GpuPartitionExec has one child");
        };
        Ok(Arc::new(Self::try_new(
            input,
            self.host.partitioning().clone(),
        )?))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let baseline = BaselineMetrics::new(&self.metrics, partition);
        let batches = self.claim(partition, context)?.on_host();
        let batches =
            (batches.try_flatten_stream()).map_ok(move |batch| batch.record_output(&baseline));
        Ok(super::output_of(self, batches.boxed()))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.host.apply_expressions(f)
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        self.host.maintains_input_order()
    }

    fn cardinality_effect(&self) -> CardinalityEffect {
        CardinalityEffect::Equal
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        self.host.child_stats_requests(partition)
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        self.host.statistics_from_inputs(inputs, args)
    }
}
