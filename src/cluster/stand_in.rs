//! A node that looks like one plan and runs another.
//!
//! The coordinator matches a stage's metrics to its own copy node by node, so the stage must keep
//! its shape, although ours has fewer nodes.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, exec_datafusion_err, internal_err, resources_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::metrics::{Count, Metric, MetricValue, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::StreamExt;

use super::Plan;

#[derive(Debug)]
pub(super) struct StandIn {
    shown: Plan,
    running: Plan,
}

impl StandIn {
    /// `running` must give the rows of `shown`, in the same partitions.
    pub(super) fn plan(shown: Plan, running: Plan) -> Plan {
        Arc::new(Self { shown, running })
    }
}

/// Adds a count of one under the name of each node of ours in `plan`, and their own counts.
fn add_device_counts(plan: &Plan, is_top: bool, metrics: &mut MetricsSet) {
    if plan.name().starts_with("Gpu") {
        let (name, count) = (plan.name().to_owned().into(), Count::new());
        count.add(1);
        metrics.push(Arc::new(Metric::new(
            MetricValue::Count { name, count },
            None,
        )));
        let own = plan.metrics().filter(|_| !is_top).unwrap_or_default();
        let counts = own
            .iter()
            .filter(|it| matches!(it.value(), MetricValue::Count { .. }));
        counts.for_each(|count| metrics.push(Arc::clone(count)));
    }
    for child in plan.children() {
        add_device_counts(child, false, metrics);
    }
}

impl DisplayAs for StandIn {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shown.fmt_as(format, f)
    }
}

impl ExecutionPlan for StandIn {
    fn name(&self) -> &str {
        self.shown.name()
    }

    fn downcast_delegate(&self) -> Option<&dyn ExecutionPlan> {
        Some(self.shown.as_ref())
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.shown.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.shown.children()
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        match children.is_empty() {
            true => Ok(self),
            false => internal_err!("A placed stage cannot be changed"),
        }
    }

    /// Asked a second time, another task would end its stream without the rows.
    fn reset_state(self: Arc<Self>) -> Result<Plan> {
        resources_err!("The GPU ran out of memory, and other tasks' rows cannot be read again")
    }

    /// datafusion-distributed would take a panic for the end of the rows.
    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let batches = AssertUnwindSafe(self.running.execute(partition, context)?).catch_unwind();
        let schema = self.schema();
        let batches = batches.map(move |batch| {
            let batch =
                batch.map_err(|_| exec_datafusion_err!("A task panicked; see its log"))??;
            let (_, columns, rows) = batch.into_parts();
            let options = RecordBatchOptions::new().with_row_count(Some(rows));
            Ok(RecordBatch::try_new_with_options(
                Arc::clone(&schema),
                columns,
                &options,
            )?)
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        let mut metrics = self.running.metrics().unwrap_or_default();
        add_device_counts(&self.running, true, &mut metrics);
        Some(metrics)
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.shown.apply_expressions(f)
    }
}
