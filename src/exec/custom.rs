//! `GpuCustomExec`: an embedder's operator between ours.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, assert_eq_or_internal_err, exec_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExpr};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;

use super::{
    DeviceBatchStream, DeviceExec, GpuPartitionExec, download, execute_on_device, output_device,
};
use crate::array::{DeviceBatch, DeviceBatches};

type Plan = Arc<dyn ExecutionPlan>;

/// An operator of your own, which takes and gives batches in device memory.
/// [`apply_on_device`](crate::DeviceDataFrame::apply_on_device) puts it in a query.
pub trait DeviceOperator: fmt::Debug + Send + Sync + 'static {
    /// The schema of its output, or an error if it cannot take `input`.
    fn output_schema(&self, input: SchemaRef) -> Result<SchemaRef>;

    /// Its output, on the same device. Each run of the query calls this once, with all the rows.
    fn execute(self: Arc<Self>, input: DeviceBatches) -> BoxStream<'static, Result<DeviceBatch>>;
}

/// Its input is planned by itself, and stays hidden while the query above it is optimized.
#[derive(Clone, Debug)]
pub(crate) struct GpuCustomExec {
    operator: Arc<dyn DeviceOperator>,
    input: Plan,
    is_input_shown: bool,
    /// The operator's output, of which the query reads `columns`.
    whole_schema: SchemaRef,
    columns: Vec<usize>,
    ordinal: usize,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl GpuCustomExec {
    pub(crate) fn try_new(
        operator: Arc<dyn DeviceOperator>,
        input: Plan,
        whole_schema: SchemaRef,
        columns: Vec<usize>,
        ordinal: usize,
    ) -> Result<Self> {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Arc::new(whole_schema.project(&columns)?)),
            Partitioning::UnknownPartitioning(1),
            input.pipeline_behavior(),
            input.boundedness(),
        );
        Ok(Self {
            operator,
            input: without_exchanges(input),
            is_input_shown: false,
            whole_schema,
            columns,
            ordinal,
            properties: Arc::new(properties),
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }

    /// `plan` with the inputs of these nodes as their children, for `EXPLAIN` to show.
    pub(crate) fn show_inputs(plan: Plan) -> Result<Plan> {
        let shown = plan.transform_up(|node| {
            Ok(match node.downcast_ref::<Self>() {
                Some(ours) if !ours.is_input_shown => Transformed::yes(Arc::new(Self {
                    is_input_shown: true,
                    ..ours.clone()
                }) as Plan),
                _ => Transformed::no(node),
            })
        });
        shown.data()
    }

    fn with_input(&self, input: Plan) -> Plan {
        Arc::new(Self {
            input,
            metrics: ExecutionPlanMetricsSet::new(),
            ..self.clone()
        })
    }
}

/// All the rows of `plan` on device `ordinal`, in its order if it has one partition.
pub(crate) fn execute_all_on_device(
    plan: Plan,
    context: Arc<TaskContext>,
    ordinal: usize,
) -> Result<DeviceBatches> {
    let mut plan = without_exchanges(plan);
    if output_device(plan.as_ref()).is_none() {
        plan = Arc::new(CoalescePartitionsExec::new(plan));
    }
    let partitions = 0..plan.output_partitioning().partition_count();
    let partitions =
        partitions.map(|at| execute_on_device(plan.as_ref(), at, Arc::clone(&context), ordinal));
    let partitions: Vec<_> = partitions.try_collect()?;
    let batches = stream::select_all(partitions);
    Ok(DeviceBatches::new(plan.schema(), batches))
}

/// `plan` without the exchanges above a device subtree, which only a reader on the host needs.
fn without_exchanges(plan: Plan) -> Plan {
    let mut below = &plan;
    while below.fetch().is_none()
        && (below.is::<CoalescePartitionsExec>()
            || below.is::<RepartitionExec>()
            || below.is::<GpuPartitionExec>())
    {
        below = below.children()[0];
    }
    match output_device(below.as_ref()) {
        Some(_) => Arc::clone(below),
        None => plan,
    }
}

impl DisplayAs for GpuCustomExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match format {
            DisplayFormatType::TreeRender => writeln!(f, "operator={:?}", self.operator),
            _ => write!(f, "GpuCustomExec: {:?}", self.operator),
        }
    }
}

impl DeviceExec for GpuCustomExec {
    fn output_device(&self) -> Option<usize> {
        Some(self.ordinal)
    }

    fn execute_on_device(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<DeviceBatchStream> {
        assert_eq_or_internal_err!(partition, 0, "GpuCustomExec has one partition");
        let input = execute_all_on_device(Arc::clone(&self.input), context, self.ordinal)?;
        let output = Arc::clone(&self.operator).execute(input);
        let (columns, ours) = (self.columns.clone(), self.ordinal);
        let output = DeviceBatches::new(Arc::clone(&self.whole_schema), output).map(move |batch| {
            let batch = batch?;
            match batch.device().ordinal() {
                theirs if theirs == ours => batch.project(&columns),
                theirs => exec_err!("A batch is on GPU {theirs}, and the query on GPU {ours}"),
            }
        });
        let baseline = BaselineMetrics::new(&self.metrics, partition);
        let counted = output.inspect_ok(move |batch| baseline.record_output(batch.num_rows()));
        Ok(counted.boxed())
    }
}

impl ExecutionPlan for GpuCustomExec {
    fn name(&self) -> &str {
        "GpuCustomExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::from_iter(self.is_input_shown.then_some(&self.input))
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(self.with_input(children.pop().unwrap_or_else(|| Arc::clone(&self.input))))
    }

    fn reset_state(self: Arc<Self>) -> Result<Plan> {
        Ok(self.with_input(reset_plan_states(Arc::clone(&self.input))?))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let batches = self.execute_on_device(partition, Arc::clone(&context))?;
        Ok(download(self, batches, &context))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }
}
