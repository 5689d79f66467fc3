//! A node of DataFusion's plan beside its counterpart on the device, and the choice between them.
//!
//! A counterpart gives the same rows, but without exchanges, and so in other partitions and perhaps
//! another order. That is nothing to a device parent. For any other, what the node promised is
//! restored, and where that cannot be done the node stays on the host.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_expr::expressions::UnKnownColumn;
use datafusion::physical_expr::{AcrossPartitions, Partitioning, PhysicalExpr};
use datafusion::physical_plan::analyze::AnalyzeExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::{EmissionType, replace_children_if_necessary};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use itertools::izip;

use super::placement::{Above, Policy};
use crate::exec::{Flow, GpuPartitionExec, GpuScanExec, GpuToHostExec, OperatorExec};
use crate::scan::Scan;

pub(super) type Plan = Arc<dyn ExecutionPlan>;

/// Whether `node` is a join, an aggregate or a sort on the device.
pub(super) fn holds_rows(node: &Plan) -> bool {
    (node.downcast_ref::<OperatorExec>()).is_some_and(|it| it.flow() == Flow::Holding)
}

pub(super) struct Node {
    pub(super) original: Plan,
    pub(super) children: Vec<Node>,
    /// Or why there is none.
    pub(super) counterpart: Result<Counterpart, String>,
    /// Whether the query may rely on the order of its rows. The keys need not be among its columns.
    pub(super) has_order: bool,
    /// Whether a table below declares its partitioning, which may then be by any function.
    has_declared_partitions: bool,
}

#[derive(Clone)]
pub(super) struct Counterpart {
    pub(super) plan: Plan,
    pub(super) layout: Layout,
    /// About the most rows that it can give.
    pub(super) rows: Option<usize>,
}

/// How much of the original's arrangement of rows a counterpart keeps.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Layout {
    /// None, though the original has some order.
    Unordered,
    /// Each partition has whatever order the original's have.
    Ordered,
    /// Each partition has the original's rows, in their order.
    Same,
}

pub(super) fn partitions(plan: &Plan) -> usize {
    plan.output_partitioning().partition_count()
}

/// Whether a column is constant within each partition, which is as good as an order.
pub(super) fn has_partition_constants(plan: &Plan) -> bool {
    let constants = plan.equivalence_properties().constants();
    let differs = |across| across == AcrossPartitions::Heterogeneous;
    partitions(plan) > 1 && constants.into_iter().any(|c| differs(c.across_partitions))
}

impl Node {
    /// A node that has no counterpart yet.
    pub(super) fn new(original: Plan, children: Vec<Node>) -> Self {
        let kept = izip!(original.maintains_input_order(), &children);
        let has_hidden_order = match files_of(&original) {
            Some(files) => files.preserve_order || !files.output_ordering.is_empty(),
            None => children.is_empty() || kept.into_iter().any(|(is, c)| is && c.has_order),
        };
        let is_declared = children.is_empty()
            && !matches!(
                original.output_partitioning(),
                Partitioning::UnknownPartitioning(_)
            );
        // Rows from other workers were partitioned by DataFusion's own hash.
        #[cfg(feature = "distributed")]
        let is_declared = is_declared
            && !datafusion_distributed::NetworkBoundaryExt::is_network_boundary(original.as_ref());
        Self {
            // Only a merge, which needs the keys, can make use of the order of several partitions.
            has_order: original.output_ordering().is_some()
                || has_hidden_order && partitions(&original) == 1
                || has_partition_constants(&original),
            has_declared_partitions: is_declared
                || children.iter().any(|child| child.has_declared_partitions),
            counterpart: Err(String::new()),
            original,
            children,
        }
    }

    /// A plan that keeps all the original's promises, on the device as far as can be.
    pub(super) fn finish(&self, policy: &Policy) -> Result<Plan> {
        Ok(self.place(policy, Above::default())?.0)
    }

    /// Also says whether the node itself is on the device.
    fn place(&self, policy: &Policy, above: Above) -> Result<(Plan, bool)> {
        let reason = match &self.counterpart {
            Ok(ours) if !policy.pays(&ours.plan, above) => "the GPU would not be faster",
            Ok(ours) => match self.restore(ours, policy)? {
                Some(plan) => return Ok((plan, true)),
                None => "the GPU would not keep the order or partitions of its rows",
            },
            Err(reason) => reason,
        };
        let original = &self.original;
        // These take only a query's results.
        let is_end = original.is::<ScalarSubqueryExec>() || original.is::<AnalyzeExec>();
        let reason = format!("{}: {reason}", original.name());
        let is_streaming = original.pipeline_behavior() == EmissionType::Incremental;
        let above = Above {
            obstacle: match self.counterpart {
                _ if is_end => None,
                Ok(_) => above.obstacle,
                Err(_) => Some(&reason),
            },
            // A scan's own limit is in its estimate.
            stops_early: is_streaming
                && (above.stops_early || original.is::<FilterExec>() && original.fetch().is_some()),
        };
        let place = |scan: &Scan| Ok(policy.place(scan, above));
        if let Some(scan) = GpuScanExec::try_replace(original, place)? {
            return Ok((Arc::new(scan), false));
        }
        let mut children = Vec::new();
        for child in &self.children {
            children.push(match child.place(policy, above)? {
                (input, true) if !is_end => {
                    let reason = reason.clone();
                    Arc::new(GpuToHostExec { input, reason })
                }
                (input, _) => input,
            });
        }
        Ok((
            replace_children_if_necessary(Arc::clone(original), children)?,
            false,
        ))
    }

    fn restore(&self, ours: &Counterpart, policy: &Policy) -> Result<Option<Plan>> {
        let (plan, wanted) = (Arc::clone(&ours.plan), partitions(&self.original));
        match ours.layout {
            Layout::Same => return Ok(Some(plan)),
            Layout::Unordered => return Ok(None),
            Layout::Ordered if has_partition_constants(&self.original) => return Ok(None),
            Layout::Ordered if self.has_order && partitions(&plan) > 1 => return Ok(None),
            Layout::Ordered => {}
        }
        let is_exchange = self.original.is::<RepartitionExec>();
        let is_lost = |key: &Arc<dyn PhysicalExpr>| {
            TreeNode::exists(key, |expr| Ok(expr.is::<UnKnownColumn>())).unwrap_or(true)
        };
        let partitioning = match self.original.output_partitioning() {
            _ if wanted == 1 && partitions(&plan) == 1 => return Ok(Some(plan)),
            _ if wanted == 1 => return Ok(Some(Arc::new(CoalescePartitionsExec::new(plan)))),
            Partitioning::Hash(..) if self.has_declared_partitions && !is_exchange => {
                return Ok(None);
            }
            hash @ Partitioning::Hash(keys, _) if !keys.iter().any(is_lost) => hash.clone(),
            Partitioning::Hash(..)
            | Partitioning::RoundRobinBatch(_)
            | Partitioning::UnknownPartitioning(_) => {
                if partitions(&plan) == wanted && !is_exchange {
                    return Ok(Some(plan));
                }
                Partitioning::RoundRobinBatch(wanted)
            }
            _ => return Ok(None),
        };
        let exchange = RepartitionExec::try_new(plan, partitioning)?;
        Ok(Some(
            match GpuPartitionExec::try_replace(&exchange, policy.mode()) {
                Some(ours) => Arc::new(ours),
                None => Arc::new(exchange),
            },
        ))
    }
}

/// What `plan` reads, if it is a scan of files.
pub(crate) fn files_of(plan: &Plan) -> Option<&FileScanConfig> {
    match plan.downcast_ref::<GpuScanExec>() {
        Some(ours) => Some(ours.scan().config()),
        None => plan
            .downcast_ref::<DataSourceExec>()?
            .data_source()
            .downcast_ref(),
    }
}
