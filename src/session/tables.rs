//! The rule that takes over the Parquet and Vortex tables that DataFusion made.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::AnalyzerRule;

use crate::options::{GpuMode, GpuOptions};
use crate::provider::GpuTableProvider;

/// Has each `ListingTable` of Parquet or Vortex files in a query read as a [`GpuTableProvider`].
/// This is how `register_parquet`, `read_parquet` and `CREATE EXTERNAL TABLE` reach the GPU; the
/// catalog keeps the table that it was given.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct GpuTableRule;

impl GpuTableRule {
    /// Creates the rule.
    pub fn new() -> Self {
        Self
    }
}

impl AnalyzerRule for GpuTableRule {
    fn analyze(&self, plan: LogicalPlan, config: &ConfigOptions) -> Result<LogicalPlan> {
        if GpuOptions::of(config).mode == GpuMode::Off {
            return Ok(plan);
        }
        let plan = plan.transform_up_with_subqueries(|node| {
            let LogicalPlan::TableScan(mut scan) = node else {
                return Ok(Transformed::no(node));
            };
            let table = source_as_provider(&scan.source).ok();
            let Some(ours) = table.and_then(GpuTableProvider::over) else {
                return Ok(Transformed::no(LogicalPlan::TableScan(scan)));
            };
            scan.source = provider_as_source(Arc::new(ours));
            Ok(Transformed::yes(LogicalPlan::TableScan(scan)))
        });
        plan.data()
    }

    fn name(&self) -> &str {
        "gpu_tables"
    }
}
