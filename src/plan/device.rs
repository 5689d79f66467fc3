//! The rule that puts our nodes in a plan.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::sanity_checker::SanityCheckPlan;
use datafusion::physical_plan::ExecutionPlan;

use super::place_scan;
use crate::exec::{GpuPartitionExec, GpuScanExec};
use crate::options::{GpuMode, GpuOptions};

/// Replaces the nodes of a finished plan with their GPU counterparts, as `gpu.mode` allows.
/// It goes after every other physical rule.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct GpuPlanRule;

impl GpuPlanRule {
    pub(crate) const NAME: &str = "gpu_plan";

    /// Creates the rule.
    pub fn new() -> Self {
        Self
    }
}

impl PhysicalOptimizerRule for GpuPlanRule {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let options = GpuOptions::of(config);
        if options.mode == GpuMode::Off {
            return Ok(plan);
        }
        let plan = plan.transform_up(|node| {
            Ok(match counterpart(&node, &options)? {
                Some(ours) => Transformed::yes(ours),
                None => Transformed::no(node),
            })
        })?;
        if !plan.transformed {
            return Ok(plan.data);
        }
        SanityCheckPlan::new().optimize(plan.data, config)
    }

    fn name(&self) -> &str {
        Self::NAME
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Our node for `node`, whose children have already been replaced.
fn counterpart(
    node: &Arc<dyn ExecutionPlan>,
    options: &GpuOptions,
) -> Result<Option<Arc<dyn ExecutionPlan>>> {
    if let Some(scan) = GpuScanExec::try_replace(node, |scan| place_scan(scan, options))? {
        return Ok(Some(Arc::new(scan)));
    }
    if let Some(partition) = GpuPartitionExec::try_replace(node.as_ref(), options.mode) {
        return Ok(Some(Arc::new(partition)));
    }
    Ok(None)
}
