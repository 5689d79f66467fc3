//! Worker processes on this machine, and what a query did on them.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use datafusion::common::exec_datafusion_err;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::physical_plan::ExecutionPlan;
use datafusion_distributed::{DistributedMetricsFormat, rewrite_distributed_plan_with_metrics};

/// A process that is killed when this is dropped.
pub struct Worker {
    pub process: Child,
    pub address: String,
}

impl Worker {
    /// Runs `command`, whose first line must end in the address that it listens on.
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut process = command.stdout(Stdio::piped()).spawn()?;
        let first = process
            .stdout
            .as_mut()
            .and_then(|it| BufReader::new(it).lines().next());
        let line = first.ok_or_else(|| exec_datafusion_err!("the worker did not start"))??;
        let address = line.rsplit(' ').take(1).collect();
        Ok(Self { process, address })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Each metric's sum over all the tasks of a `plan` that has been run.
pub async fn metrics(plan: Arc<dyn ExecutionPlan>) -> Result<BTreeMap<String, usize>> {
    let plan = rewrite_distributed_plan_with_metrics(plan, DistributedMetricsFormat::Aggregated);
    let mut sums = BTreeMap::new();
    plan.await?.apply(|node| {
        for metric in node.metrics().unwrap_or_default().iter() {
            let sum: &mut usize = sums.entry(metric.value().name().to_owned()).or_default();
            *sum = sum.saturating_add(metric.value().as_usize());
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(sums)
}
