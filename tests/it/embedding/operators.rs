//! Operators and kernels of the embedder's own.

#[path = "../../../examples/embedding/custom_operator.rs"]
#[expect(dead_code, reason = "only the example prints")]
mod example;

use std::sync::Arc;

use arrow::array::Float64Array;
use arrow::datatypes::SchemaRef;
use cudarc::driver::result::memset_d8_async;
use datafusion::error::Result;
use datafusion::functions_aggregate::expr_fn::sum;
use datafusion::physical_plan::{collect, displayable};
use datafusion::prelude::{DataFrame, col, lit};
use datafusion_cuda::{
    ArrayParts, CudaKernel, DeviceBatch, DeviceBatches, DeviceDataFrame, DeviceJob, DeviceOperator,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use self::example::Cap;
use crate::gpu;
use crate::operators::host_operators;
use crate::sql::support::*;

/// Fares from 0 to 99, but for 3, which is null.
async fn fares(folder: &Folder) -> DataFrame {
    gpu::is_emulated();
    let fares: Float64Array = (0..100).map(|n| (n != 3).then_some(n as f64)).collect();
    let table = batch([("fare", Arc::new(fares)), ("id", integers(0..100))]);
    folder.put("0.parquet", encode(&table, paged(40, 10)));
    let frame = stock()
        .read_parquet(folder.path(""), Default::default())
        .await;
    frame.unwrap()
}

#[tokio::test]
async fn an_operator_runs_between_ours_without_the_host() {
    let folder = Folder::new();
    let frame = fares(&folder).await.filter(col("id").lt(lit(50))).unwrap();
    let frame = frame.apply_on_device(Cap(4.0)).unwrap();
    // Below the operator, this would drop rows.
    let frame = frame.filter(col("fare").lt(lit(5.0))).unwrap();
    let frame = frame.aggregate(vec![], vec![sum(col("fare"))]).unwrap();

    let plan = frame.create_physical_plan().await.unwrap();
    let batches = collect(Arc::clone(&plan), Arc::new(frame.task_ctx())).await;
    assert_eq!(rows(&batches.unwrap()), ["187.0"]);
    let text = displayable(plan.as_ref()).indent(false).to_string();
    assert_eq!(host_operators(plan.as_ref()), [""; 0], "{text}");
    let nodes = ["GpuAggregateExec", "GpuCustomExec: Cap(4.0)", "GpuScanExec"];
    assert_mentions(&text, &nodes);
}

#[tokio::test]
async fn an_operator_gets_sorted_rows_in_order() {
    let folder = Folder::new();
    let sorted = fares(&folder)
        .await
        .sort(vec![col("id").sort(false, false)]);
    let capped = sorted.unwrap().apply_on_device(Cap(98.0)).unwrap();
    let batches = capped.limit(0, Some(3)).unwrap().collect().await.unwrap();
    assert_eq!(rows(&batches), ["98.0,99", "98.0,98", "97.0,97"]);
}

/// Promises its input's schema, and swaps the columns.
#[derive(Debug)]
struct Liar;

impl DeviceOperator for Liar {
    fn output_schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        Ok(input)
    }

    fn execute(self: Arc<Self>, input: DeviceBatches) -> BoxStream<'static, Result<DeviceBatch>> {
        input.and_then(async |it| it.project(&[1, 0])).boxed()
    }
}

#[tokio::test]
async fn mistakes_are_errors() {
    let folder = Folder::new();
    let frame = fares(&folder).await.apply_on_device(Liar).unwrap();
    let error = frame.collect().await.unwrap_err().to_string();
    assert_mentions(&error, &["of Int64", "are not", "fare"]);

    let device = gpu::device();
    let launch = |job: &DeviceJob| {
        let kernel = CudaKernel::new("extern \"C\" __global__ void k(int) { oops; }", "k");
        // SAFETY: it does not compile.
        unsafe { job.launch(kernel, 1, 32, 0) }
    };
    assert_mentions(
        &device.job(launch).await.unwrap_err().to_string(),
        &["oops"],
    );

    let assemble = |job: &DeviceJob| {
        let parts = integer_parts(job, 3, 16)?;
        // SAFETY: the sizes are checked first.
        unsafe { job.assemble(parts) }
    };
    let error = device.job(assemble).await.unwrap_err().to_string();
    assert_mentions(&error, &["has 16 bytes, and needs 24"]);
}

fn integer_parts(job: &DeviceJob, len: usize, bytes: usize) -> Result<ArrayParts> {
    Ok(ArrayParts {
        data_type: arrow::datatypes::DataType::Int64,
        len,
        validity: None,
        buffers: vec![job.allocate(bytes)?],
        children: Vec::new(),
    })
}

#[tokio::test]
async fn another_library_enqueues_on_our_stream() {
    let expected = batch([("n", integers([-1; 3]))]);
    let schema = expected.schema();
    let fill = move |job: &DeviceJob| {
        let parts = integer_parts(job, 3, 24)?;
        let address = job.address(&parts.buffers[0]);
        // SAFETY: the buffer is the job's own, and any bits are integers.
        unsafe {
            job.with_cuda_stream(|it| memset_d8_async(address, 255, 24, it.cast()).unwrap());
            job.batch(schema, vec![job.assemble(parts)?])
        }
    };
    let filled = gpu::device().job(fill).await.unwrap();
    assert_eq!(gpu::download(&filled).await, expected);
}
