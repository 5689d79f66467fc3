//! An operator with a kernel of its own, between a filter and an aggregate on the GPU.

use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::functions_aggregate::expr_fn::sum;
use datafusion::prelude::{SessionContext, col, lit};
use datafusion_cuda::{
    CudaKernel, DeviceBatch, DeviceBatches, DeviceDataFrame, DeviceJob, DeviceOperator,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

const THREADS: usize = 256;
const SOURCE: &str = r#"
    struct Arguments { const double* from; double* to; unsigned long long rows; double most; };
    extern "C" __global__ void cap(Arguments job) {
      unsigned long long row = 1ull * blockIdx.x * blockDim.x + threadIdx.x;
      if (row < job.rows) job.to[row] = job.from[row] < job.most ? job.from[row] : job.most;
    }"#;

#[repr(C)]
#[derive(Clone, Copy)]
struct Arguments {
    from: u64,
    to: u64,
    rows: u64,
    most: f64,
}

/// Lowers the values of the first column to at most this.
#[derive(Clone, Copy, Debug)]
pub struct Cap(pub f64);

impl Cap {
    fn apply(self, job: &DeviceJob, batch: &DeviceBatch) -> Result<DeviceBatch> {
        let mut columns = batch.columns().to_vec();
        let mut parts = job.take_apart(&columns[0])?;
        let capped = job.allocate(parts.len * size_of::<f64>())?;
        let arguments = Arguments {
            from: job.address(&parts.buffers[0]),
            to: job.address(&capped),
            rows: parts.len as u64,
            most: self.0,
        };
        let (kernel, blocks) = (CudaKernel::new(SOURCE, "cap"), parts.len.div_ceil(THREADS));
        parts.buffers[0] = capped;
        // SAFETY: both buffers have a double for each row, and the kernel fills the new one.
        columns[0] = unsafe {
            job.launch(kernel, blocks, THREADS as u32, arguments)?;
            job.assemble(parts)?
        };
        job.batch(batch.schema(), columns)
    }
}

impl DeviceOperator for Cap {
    fn output_schema(&self, input: SchemaRef) -> Result<SchemaRef> {
        match input.fields().first().map(|field| field.data_type()) {
            Some(DataType::Float64) => Ok(input),
            _ => plan_err!("Cap takes a first column of Float64"),
        }
    }

    fn execute(self: Arc<Self>, input: DeviceBatches) -> BoxStream<'static, Result<DeviceBatch>> {
        let cap = *self;
        let capped = input.and_then(move |batch| async move {
            let device = Arc::clone(batch.device());
            device.job(move |job| cap.apply(job, &batch)).await
        });
        capped.boxed()
    }
}

pub async fn run(trips: &str) -> Result<()> {
    let ctx = SessionContext::new();
    let totals = (ctx.read_parquet(trips, Default::default()).await?)
        .filter(col("trip").gt_eq(lit(100)))?
        .select_columns(&["fare", "city"])?
        .apply_on_device(Cap(30.0))?
        .aggregate(vec![col("city")], vec![sum(col("fare"))])?;
    totals.clone().explain(false, false)?.show().await?;
    totals.show().await
}
