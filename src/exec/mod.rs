//! Our plan nodes, and how they hand batches to one another without leaving the device.
//!
//! Each node's `execute` gives host batches, so it is a valid plan on its own. A node that wants
//! its input on the device calls [`execute_on_device`] instead of its child's `execute`.

mod aggregate;
mod custom;
mod filter;
mod join;
mod limit;
mod modules;
mod operator;
mod partition;
mod projection;
mod scan;
mod sieve;
mod sort;
mod spill;
mod to_host;
mod union;
mod unnest;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coop::cooperative;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

pub(crate) use self::aggregate::Aggregate;
pub use self::custom::DeviceOperator;
pub(crate) use self::custom::{GpuCustomExec, execute_all_on_device};
pub(crate) use self::filter::Filter;
pub(crate) use self::join::Join;
pub(crate) use self::limit::Limit;
pub use self::modules::MODULES;
pub(crate) use self::operator::{Flow, Operator, OperatorExec, modules_of};
pub use self::partition::GpuPartitionExec;
pub(crate) use self::projection::Projection;
pub use self::scan::{GpuScanExec, Placement};
pub(crate) use self::sort::Sort;
pub(crate) use self::to_host::GpuToHostExec;
pub(crate) use self::union::Union;
pub(crate) use self::unnest::Unnest;
use crate::array::DeviceBatch;
use crate::device::Device;
use crate::format::HostBatches;

/// The host makes its next batches while earlier ones are on their way.
const UPLOADS_IN_FLIGHT: usize = 4;

/// One partition of a node's output, in device memory.
pub type DeviceBatchStream = BoxStream<'static, Result<DeviceBatch>>;

/// A plan node that can leave its output on the device.
pub trait DeviceExec {
    /// The device on which the output is made, or `None` if it is made on the host.
    fn output_device(&self) -> Option<usize>;

    /// One partition, on [`Self::output_device`]. Called only if there is one.
    fn execute_on_device(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<DeviceBatchStream>;
}

/// Every implementer of [`DeviceExec`] has a line here.
fn as_device_exec(plan: &dyn ExecutionPlan) -> Option<&dyn DeviceExec> {
    if let Some(scan) = plan.downcast_ref::<GpuScanExec>() {
        return Some(scan);
    }
    if let Some(operator) = plan.downcast_ref::<OperatorExec>() {
        return Some(operator);
    }
    if let Some(partition) = plan.downcast_ref::<GpuPartitionExec>() {
        return Some(partition);
    }
    if let Some(custom) = plan.downcast_ref::<GpuCustomExec>() {
        return Some(custom);
    }
    None
}

/// The device on which `plan` makes its output, or `None` if it would have to be uploaded.
pub fn output_device(plan: &dyn ExecutionPlan) -> Option<usize> {
    as_device_exec(plan)?.output_device()
}

/// One partition of any `plan` on device `ordinal`: as it is if it is made there, else uploaded.
pub fn execute_on_device(
    plan: &dyn ExecutionPlan,
    partition: usize,
    context: Arc<TaskContext>,
    ordinal: usize,
) -> Result<DeviceBatchStream> {
    if let Some(node) = as_device_exec(plan).filter(|n| n.output_device() == Some(ordinal)) {
        return node.execute_on_device(partition, context);
    }
    let batches = plan.execute(partition, context)?;
    let uploads = batches.map(move |batch| async move {
        DeviceBatch::upload(&Device::get(ordinal).await?, &batch?).await
    });
    Ok(uploads.buffered(UPLOADS_IN_FLIGHT).boxed())
}

/// Brings `batches`, which are `plan`'s output, to the host in batches of the session's size.
pub fn download(
    plan: &dyn ExecutionPlan,
    batches: DeviceBatchStream,
    context: &TaskContext,
) -> SendableRecordBatchStream {
    output_of(plan, to_host(batches, context))
}

fn to_host(batches: DeviceBatchStream, context: &TaskContext) -> HostBatches {
    let batch_size = context.session_config().batch_size();
    let downloaded = batches.map_ok(move |batch| batch.download(batch_size));
    downloaded.try_flatten().boxed()
}

/// `batches` as what `plan`'s `execute` gives. It yields to other tasks, as a leaf's should.
fn output_of(plan: &dyn ExecutionPlan, batches: HostBatches) -> SendableRecordBatchStream {
    let batches = RecordBatchStreamAdapter::new(plan.schema(), batches);
    Box::pin(cooperative(batches))
}
