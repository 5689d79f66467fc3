//! The API without SQL, as an engine that embeds us uses it.

mod c_interface;
mod foreign;
mod frames;
mod operators;
mod scans;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use datafusion_cuda::DeviceBatches;
use futures::TryStreamExt;

/// All of `batches` on the host.
async fn download(batches: DeviceBatches) -> RecordBatch {
    let schema = batches.schema();
    let batches = batches.map_ok(|batch| batch.download(8192)).try_flatten();
    concat_batches(&schema, &batches.try_collect::<Vec<_>>().await.unwrap()).unwrap()
}

async fn sorted_rows(batches: DeviceBatches) -> Vec<String> {
    let mut rows = crate::sql::support::rows(&[download(batches).await]);
    rows.sort();
    rows
}
