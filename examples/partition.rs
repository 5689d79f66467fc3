//! Partitions a batch on the GPU without SQL, and then shows `GpuPartitionExec` in a query's plan.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use arrow::util::pretty::print_batches;
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion_cuda::{Device, DeviceBatch, PartitionBy, WithGpu};
use futures::TryStreamExt;

#[tokio::main]
async fn main() -> Result<()> {
    let cities = ["Oslo", "Lima", "Pune", "Lima", "Oslo", "Kobe"];
    let cities: ArrayRef = Arc::new(StringArray::from(cities.to_vec()));
    let trips: ArrayRef = Arc::new(Int64Array::from_iter_values(0..6));
    let host = RecordBatch::try_from_iter([("city", cities), ("trip", trips)])?;

    let batch = DeviceBatch::upload(&Device::get(0).await?, &host).await?;
    let by_city = PartitionBy::Hash(batch.project(&[0])?);
    let grouped = batch.partition(by_city, 2).await?;
    for (index, partition) in grouped.partitions().enumerate() {
        println!("Partition {index}");
        print_batches(&partition.download(8192).try_collect::<Vec<_>>().await?)?;
    }

    let folder = tempfile::tempdir()?;
    std::env::set_current_dir(&folder)?;
    let ctx = SessionContext::new().with_gpu()?.enable_url_table();
    let script = include_str!("../sql/partitioned_join.sql").trim_end();
    let mut output = Vec::new();
    for statement in script.split_terminator(';') {
        output = ctx.sql(statement).await?.collect().await?;
    }
    Ok(print_batches(&output)?)
}
