//! Gives a scan fewer partitions where one operator takes all of them anyway.
//!
//! DataFusion makes one for each core. Each would end in a small batch, whose launches take as long as
//! a full one's, and all threads launch through one lock in the driver.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfigBuilder};
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use itertools::Itertools;

use super::cost::bytes_to_read;
use super::node::Plan;
use crate::exec::{Flow, GpuScanExec, OperatorExec, Placement, output_device};
use crate::format::local::is_stamped;

/// A few rounds of the decoder.
const PARTITION_BYTES: f64 = 256e6;
const PARTITION_FILES: usize = 128;

pub(super) fn regroup_scans(plan: Plan) -> Result<Plan> {
    let regrouped = plan.transform_up(|node| {
        match node.downcast_ref::<OperatorExec>().map(OperatorExec::flow) {
            Some(Flow::Holding) => with_inputs_regrouped(node).map(Transformed::yes),
            _ => Ok(Transformed::no(node)),
        }
    });
    regrouped.data()
}

fn with_inputs_regrouped(plan: Plan) -> Result<Plan> {
    let inputs = plan.children().into_iter().map(regrouped).try_collect()?;
    replace_children_if_necessary(plan, inputs)
}

fn regrouped(plan: &Plan) -> Result<Plan> {
    let operator = plan.downcast_ref::<OperatorExec>();
    if operator.is_some_and(OperatorExec::works_row_by_row) {
        return with_inputs_regrouped(Arc::clone(plan));
    }
    let (Some(scan), Some(ordinal)) = (
        plan.downcast_ref::<GpuScanExec>(),
        output_device(plan.as_ref()),
    ) else {
        return Ok(Arc::clone(plan));
    };
    let config = scan.scan().config();
    let files = config.file_groups.iter().flat_map(FileGroup::iter);
    let files = files.cloned().collect_vec();
    let by_bytes = (bytes_to_read(scan.scan()) / PARTITION_BYTES).ceil() as usize;
    let count = by_bytes.max(files.len().div_ceil(PARTITION_FILES)).max(1);
    // A remote store needs the requests of all the partitions to hide its latency.
    let is_local = files.iter().all(|file| is_stamped(&file.object_meta));
    let is_free = config.limit.is_none() && config.output_partitioning.is_none();
    if count >= config.file_groups.len() || files.is_empty() || !is_local || !is_free {
        return Ok(Arc::clone(plan));
    }
    let groups = files.chunks(files.len().div_ceil(count));
    let config = FileScanConfigBuilder::from(config.clone())
        .with_file_groups(groups.map(|files| files.to_vec().into()).collect())
        .with_output_ordering(Vec::new());
    let source: Plan = DataSourceExec::from_data_source(config.build());
    let scan = GpuScanExec::try_replace(&source, |_| Ok(Placement::Device(ordinal)))?;
    Ok(scan.map_or(Arc::clone(plan), |scan| Arc::new(scan)))
}
