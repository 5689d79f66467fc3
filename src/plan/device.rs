//! The rule that puts our nodes in a plan.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNode;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::sanity_checker::SanityCheckPlan;
use datafusion::physical_plan::ExecutionPlan;

use super::placement::place_plan;
use super::regroup::regroup_scans;
use super::top::add_cutoffs;
use crate::exec::{GpuCustomExec, OperatorExec};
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
        let is_placed = plan.exists(|node| Ok(node.is::<OperatorExec>()))?;
        let mut placed = Arc::clone(&plan);
        if options.mode != GpuMode::Off && !is_placed {
            placed = regroup_scans(place_plan(add_cutoffs(placed)?, &options)?)?;
        }
        if !Arc::ptr_eq(&placed, &plan) {
            placed = SanityCheckPlan::new().optimize(placed, config)?;
        }
        GpuCustomExec::show_inputs(placed)
    }

    fn name(&self) -> &str {
        Self::NAME
    }

    fn schema_check(&self) -> bool {
        true
    }
}
