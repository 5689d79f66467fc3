//! [`GpuScanExec`], the leaf that reads Parquet and Vortex files.

use std::fmt;
use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, Statistics, internal_datafusion_err, internal_err};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{PhysicalExpr, PhysicalSortExpr};
use datafusion::physical_plan::filter_pushdown::{
    ChildPushdownResult, FilterPushdownPhase, FilterPushdownPropagation,
};
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, RecordOutput,
};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SortOrderPushdownResult,
    StatisticsArgs,
};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};

use super::{DeviceBatchStream, DeviceExec};
use crate::device::Device;
use crate::options::{GpuMode, GpuOptions};
use crate::scan::{PartitionScan, Scan};

/// Where a scan is decoded.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Placement {
    /// On the device of this ordinal.
    Device(usize),
    /// On the host, for this reason.
    Host(String),
}

/// Reads Parquet or Vortex files: prunes them on the host, and decodes what is left on the GPU or,
/// where there is none or it would not pay, on the host. `EXPLAIN` says which, and why.
///
/// It stands in for a `DataSourceExec` and keeps that node's projection, filter, limit, order
/// and partitioning.
#[derive(Clone)]
pub struct GpuScanExec {
    /// The node stood in for. It answers the optimizer, and is never run.
    source: Arc<dyn ExecutionPlan>,
    scan: Arc<Scan>,
    placement: Placement,
    metrics: ExecutionPlanMetricsSet,
}

impl GpuScanExec {
    /// A stand-in for `plan`, decoded where `place` says. `None` if it is not a scan that we read.
    pub(crate) fn try_replace(
        plan: &Arc<dyn ExecutionPlan>,
        place: impl FnOnce(&Scan) -> Result<Placement>,
    ) -> Result<Option<Self>> {
        let source = plan
            .downcast_ref::<Self>()
            .map_or(plan, |ours| &ours.source);
        let config = source.downcast_ref::<DataSourceExec>();
        let config = config.and_then(|exec| exec.data_source().downcast_ref::<FileScanConfig>());
        let Some(scan) = config.and_then(Scan::new) else {
            return Ok(None);
        };
        Ok(Some(Self {
            source: Arc::clone(source),
            placement: place(&scan)?,
            scan: Arc::new(scan),
            metrics: ExecutionPlanMetricsSet::new(),
        }))
    }

    /// `plan` with a stand-in for each scan that we read, decoded on the host for `reason`.
    pub(crate) fn all_on_host(
        plan: Arc<dyn ExecutionPlan>,
        reason: &str,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let replaced = plan.transform_up(|node| {
            Ok(
                match Self::try_replace(&node, |_| Ok(Placement::Host(reason.into())))? {
                    Some(scan) => Transformed::yes(Arc::new(scan) as _),
                    None => Transformed::no(node),
                },
            )
        });
        replaced.data()
    }

    pub(crate) fn scan(&self) -> &Scan {
        &self.scan
    }

    pub(super) fn metrics_set(&self) -> &ExecutionPlanMetricsSet {
        &self.metrics
    }

    /// Why the files are decoded on the host, or `None` if they are decoded on the GPU.
    pub fn host_reason(&self) -> Option<&str> {
        match &self.placement {
            Placement::Device(_) => None,
            Placement::Host(reason) => Some(reason),
        }
    }

    /// A stand-in for what the optimizer made of our source.
    fn with_source(&self, source: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
        let replaced = Self::try_replace(&source, |_| Ok(self.placement.clone()))?;
        let replaced = replaced.ok_or_else(|| internal_datafusion_err!("not a scan of ours"))?;
        Ok(Arc::new(replaced))
    }

    fn partition(&self, index: usize, context: &Arc<TaskContext>) -> Result<Arc<PartitionScan>> {
        let count = self.scan.config().file_groups.len();
        if index >= count {
            return internal_err!("GpuScanExec has {count} partitions, and no partition {index}");
        }
        self.scan.partition(index, context, &self.metrics)
    }
}

impl fmt::Debug for GpuScanExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Verbose, f)
    }
}

impl DisplayAs for GpuScanExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (format, &self.placement) {
            (DisplayFormatType::TreeRender, Placement::Device(ordinal)) => {
                writeln!(f, "decode=device {ordinal}")?;
            }
            (DisplayFormatType::TreeRender, Placement::Host(reason)) => {
                writeln!(f, "decode=host\nreason={}", reason.replace('\n', " "))?;
            }
            (_, Placement::Device(ordinal)) => write!(f, "GpuScanExec: decode=device {ordinal}, ")?,
            (_, Placement::Host(reason)) => write!(f, "GpuScanExec: decode=host ({reason}), ")?,
        }
        DataSource::fmt_as(self.scan.config(), format, f)
    }
}

impl DeviceExec for GpuScanExec {
    fn output_device(&self) -> Option<usize> {
        match self.placement {
            Placement::Device(ordinal) if self.scan.is_plain() => Some(ordinal),
            _ => None,
        }
    }

    fn execute_on_device(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<DeviceBatchStream> {
        let Some(ordinal) = self.output_device() else {
            return internal_err!("this GpuScanExec makes its output on the host");
        };
        let scan = self.partition(partition, &context)?;
        let baseline = BaselineMetrics::new(&self.metrics, partition);
        let batches = stream::once(Device::get(ordinal))
            .map_ok(move |device| Arc::clone(&scan).on_device(device))
            .try_flatten()
            .inspect_ok(move |batch| baseline.record_output(batch.num_rows()));
        Ok(batches.boxed())
    }
}

impl ExecutionPlan for GpuScanExec {
    fn name(&self) -> &str {
        "GpuScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.source.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn with_new_children(
        self: Arc<Self>,
        _: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let scan = self.partition(partition, &context)?;
        let batches = match self.placement {
            Placement::Host(_) => scan.on_host(),
            Placement::Device(ordinal) => {
                let mode = GpuOptions::of(context.session_config().options()).mode;
                let started = Device::get(ordinal).map(move |device| match device {
                    Ok(device) => Ok(scan.through_device(device)),
                    // Planning saw a usable card, but another program may hold all of it.
                    Err(error) if mode == GpuMode::Auto => {
                        log::warn!("Decoding on the host: {error}");
                        Ok(scan.on_host())
                    }
                    Err(error) => Err(error),
                });
                started.try_flatten_stream().boxed()
            }
        };
        let baseline = BaselineMetrics::new(&self.metrics, partition);
        let batches = batches.map_ok(move |batch| batch.record_output(&baseline));
        Ok(super::output_of(self, batches.boxed()))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn reset_state(self: Arc<Self>) -> Result<Arc<dyn ExecutionPlan>> {
        let mut fresh = Arc::unwrap_or_clone(self);
        fresh.scan = Scan::new(fresh.scan.config()).map_or(fresh.scan, Arc::new);
        Ok(Arc::new(fresh))
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.source.apply_expressions(f)
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        self.source.statistics_from_inputs(inputs, args)
    }

    fn fetch(&self) -> Option<usize> {
        self.source.fetch()
    }

    fn with_fetch(&self, limit: Option<usize>) -> Option<Arc<dyn ExecutionPlan>> {
        self.with_source(self.source.with_fetch(limit)?).ok()
    }

    fn with_preserve_order(&self, preserve: bool) -> Option<Arc<dyn ExecutionPlan>> {
        let source = self.source.with_preserve_order(preserve)?;
        self.with_source(source).ok()
    }

    fn repartitioned(
        &self,
        partitions: usize,
        config: &ConfigOptions,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let source = self.source.repartitioned(partitions, config)?;
        source.map(|source| self.with_source(source)).transpose()
    }

    fn try_swapping_with_projection(
        &self,
        projection: &ProjectionExec,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let source = self.source.try_swapping_with_projection(projection)?;
        source.map(|source| self.with_source(source)).transpose()
    }

    fn handle_child_pushdown_result(
        &self,
        phase: FilterPushdownPhase,
        pushed: ChildPushdownResult,
        config: &ConfigOptions,
    ) -> Result<FilterPushdownPropagation<Arc<dyn ExecutionPlan>>> {
        let mut result = (self.source).handle_child_pushdown_result(phase, pushed, config)?;
        let source = result.updated_node.take();
        result.updated_node = source.map(|source| self.with_source(source)).transpose()?;
        Ok(result)
    }

    fn try_pushdown_sort(
        &self,
        order: &[PhysicalSortExpr],
    ) -> Result<SortOrderPushdownResult<Arc<dyn ExecutionPlan>>> {
        let result = self.source.try_pushdown_sort(order)?;
        result.try_map(|source| self.with_source(source))
    }
}
