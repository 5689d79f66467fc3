//! The plan node around every device operator. An [`Operator`] has only its own work to write.

mod run;

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, assert_eq_or_internal_err, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{Partitioning, PhysicalExpr};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricBuilder, MetricsSet,
};
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use itertools::Itertools;

pub(super) use self::run::{Gate, Run, non_empty};
use super::{DeviceBatchStream, DeviceExec, GpuScanExec, execute_on_device, to_host};
use crate::device::{Device, Module, Share, is_too_large};
use crate::options::{GpuMode, GpuOptions};

/// How an operator's output comes from its inputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    /// Each partition from the same partition of its one input, batch by batch.
    PerPartition,
    /// One partition from all of its inputs', batch by batch.
    Merging,
    /// One partition, and nothing until it holds all of its first input in some form.
    Holding,
}

/// What a plan node does on the device.
pub(crate) trait Operator: Send + Sync + 'static {
    fn name(&self) -> &'static str;

    /// What `EXPLAIN` says of it.
    fn details(&self) -> Vec<(&'static str, String)>;

    fn flow(&self) -> Flow;

    /// Whether it gives the same rows however its input is cut into partitions.
    fn works_row_by_row(&self) -> bool {
        false
    }

    /// The kernels that it usually needs, so that a query's are compiled side by side.
    fn modules(&self) -> Vec<&'static Module>;

    /// One partition of the output.
    fn execute(self: Arc<Self>, run: Run) -> Result<DeviceBatchStream>;
}

/// An [`Operator`] in a plan.
#[derive(Clone)]
pub(crate) struct OperatorExec {
    operator: Arc<dyn Operator>,
    inputs: Vec<Arc<dyn ExecutionPlan>>,
    /// DataFusion's own plan for the same rows.
    original: Arc<dyn ExecutionPlan>,
    properties: Arc<PlanProperties>,
    ordinal: usize,
    metrics: ExecutionPlanMetricsSet,
}

impl OperatorExec {
    pub(crate) fn new(
        operator: Arc<dyn Operator>,
        inputs: Vec<Arc<dyn ExecutionPlan>>,
        original: Arc<dyn ExecutionPlan>,
        properties: Arc<PlanProperties>,
        ordinal: usize,
    ) -> Self {
        Self {
            operator,
            inputs,
            original,
            properties,
            ordinal,
            metrics: ExecutionPlanMetricsSet::new(),
        }
    }

    pub(crate) fn works_row_by_row(&self) -> bool {
        self.operator.works_row_by_row()
    }

    pub(crate) fn flow(&self) -> Flow {
        self.operator.flow()
    }

    /// One partition, for which no scan below starts before `gate` ends.
    fn execute_behind(
        &self,
        gate: Option<Gate>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<DeviceBatchStream> {
        let count = self.properties.partitioning.partition_count();
        if partition >= count {
            return internal_err!("{} has no partition {partition}", self.name());
        }
        let baseline = BaselineMetrics::new(&self.metrics, partition);
        let batches = self
            .clone()
            .start(gate, partition, context)
            .try_flatten_stream();
        let counted = batches.inspect_ok(move |batch| baseline.record_output(batch.num_rows()));
        Ok(counted.boxed())
    }

    async fn start(
        self,
        gate: Option<Gate>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<DeviceBatchStream> {
        let device = Device::get(self.ordinal).await?;
        device.prepare(modules_of(&self)).await?;
        let counter = |name| MetricBuilder::new(&self.metrics).counter(name, partition);
        let run = Run {
            share: Share::of(&device, &context)?,
            ordinal: self.ordinal,
            inputs: self.inputs.clone(),
            schema: self.schema(),
            context: Arc::clone(&context),
            partition,
            partitions: self.properties.partitioning.partition_count(),
            metrics: self.metrics.clone(),
            gate,
            elapsed: MetricBuilder::new(&self.metrics).elapsed_compute(partition),
            on_host: counter("batches_evaluated_on_host"),
        };
        let batches = Arc::clone(&self.operator).execute(run)?;
        if self.flow() != Flow::Holding {
            return Ok(batches);
        }
        let ordinal = self.ordinal;
        let restart = move |plan: Arc<dyn ExecutionPlan>| {
            execute_on_device(plan.as_ref(), 0, context, ordinal)
        };
        self.or_on_host(batches, partition, restart).await
    }

    /// `batches`, unless memory runs out before their first. DataFusion has more, and needs no
    /// kernels, so its plan is then given to `restart`.
    async fn or_on_host<T: Send + 'static>(
        self,
        mut batches: BoxStream<'static, Result<T>>,
        partition: usize,
        restart: impl FnOnce(Arc<dyn ExecutionPlan>) -> Result<BoxStream<'static, Result<T>>>,
    ) -> Result<BoxStream<'static, Result<T>>> {
        match batches.try_next().await {
            Ok(None) => Ok(stream::empty().boxed()),
            Ok(Some(first)) => Ok(stream::iter([Ok(first)]).chain(batches).boxed()),
            Err(error) if is_too_large(&error) => {
                drop(batches);
                log::warn!("{} starts again on the host: {error}", self.name());
                (MetricBuilder::new(&self.metrics).counter("restarts_on_host", partition)).add(1);
                restart(self.on_host("the GPU ran out of memory")?)
            }
            Err(error) => Err(error),
        }
    }

    /// A fresh plan for the same rows, in one partition, that uses no device memory.
    fn on_host(&self, reason: &str) -> Result<Arc<dyn ExecutionPlan>> {
        let plan = reset_plan_states(Arc::clone(&self.original))?;
        let plan = GpuScanExec::all_on_host(plan, reason)?;
        Ok(match plan.output_ordering().cloned() {
            Some(order) => Arc::new(SortPreservingMergeExec::new(order, plan)),
            None => Arc::new(CoalescePartitionsExec::new(plan)),
        })
    }
}

/// The kernels of all the operators in `plan`.
pub(crate) fn modules_of(plan: &dyn ExecutionPlan) -> Vec<&'static Module> {
    let own = plan.downcast_ref::<OperatorExec>();
    let own = own.into_iter().flat_map(|exec| exec.operator.modules());
    let below = plan.children().into_iter();
    let all = own.chain(below.flat_map(|child| modules_of(child.as_ref())));
    all.unique_by(|module| std::ptr::from_ref(*module))
        .collect()
}

impl fmt::Debug for OperatorExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Verbose, f)
    }
}

impl DisplayAs for OperatorExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let details = self.operator.details().into_iter();
        let mut details = details.map(|(key, value)| format!("{key}={}", value.replace('\n', " ")));
        match format {
            DisplayFormatType::TreeRender => writeln!(f, "{}", details.join("\n")),
            _ => write!(f, "{}: {}", self.name(), details.join(", ")),
        }
    }
}

impl DeviceExec for OperatorExec {
    fn output_device(&self) -> Option<usize> {
        Some(self.ordinal)
    }

    fn execute_on_device(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<DeviceBatchStream> {
        self.execute_behind(None, partition, context)
    }
}

impl ExecutionPlan for OperatorExec {
    fn name(&self) -> &str {
        self.operator.name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        self.inputs.iter().collect()
    }

    fn with_new_children(
        self: Arc<Self>,
        inputs: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        assert_eq_or_internal_err!(inputs.len(), self.inputs.len());
        let mut properties = Arc::clone(&self.properties);
        let partitioning = inputs[0].output_partitioning();
        let count = partitioning.partition_count();
        if self.flow() == Flow::PerPartition && count != properties.partitioning.partition_count() {
            let properties = Arc::make_mut(&mut properties);
            properties.partitioning = Partitioning::UnknownPartitioning(count);
        }
        let (operator, original) = (Arc::clone(&self.operator), Arc::clone(&self.original));
        Ok(Arc::new(Self::new(
            operator,
            inputs,
            original,
            properties,
            self.ordinal,
        )))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let mode = GpuOptions::of(context.session_config().options()).mode;
        // Partitions take files from one another, so one of several cannot be run again alone.
        let may_leave =
            mode == GpuMode::Auto && self.properties.partitioning.partition_count() == 1;
        // The card may have been lost since planning.
        if may_leave && let Some(missing) = Device::known_missing(self.ordinal) {
            return self.on_host(&missing)?.execute(partition, context);
        }
        let batches = self.execute_on_device(partition, Arc::clone(&context))?;
        let mut batches = to_host(batches, &context);
        if may_leave {
            let restart =
                move |plan: Arc<dyn ExecutionPlan>| Ok(plan.execute(partition, context)?.boxed());
            let either = self.clone().or_on_host(batches, partition, restart);
            batches = either.try_flatten_stream().boxed();
        }
        Ok(super::output_of(self, batches))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.original.apply_expressions(f)
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false; self.inputs.len()]
    }
}
