//! Scans files into device memory and partitions them there, without SQL.

use datafusion::error::Result;
use datafusion::prelude::{SessionContext, col, lit};
use datafusion_cuda::{DeviceScan, PartitionBy};
use futures::TryStreamExt;

pub async fn run(trips: &str) -> Result<()> {
    let scan = DeviceScan::open(&SessionContext::new(), trips).await?;
    let scan = scan.with_columns(["city", "trip"]);
    let mut batches = scan
        .with_predicate(col("fare").gt(lit(40)))
        .execute()
        .await?;
    while let Some(batch) = batches.try_next().await? {
        let by_city = PartitionBy::Hash(batch.project(&[0])?);
        for (index, partition) in batch.partition(by_city, 2).await?.partitions().enumerate() {
            let on_host: Vec<_> = partition.download(8192).try_collect().await?;
            let rows: usize = on_host.iter().map(|batch| batch.num_rows()).sum();
            println!("Partition {index} has {rows} rows");
        }
    }
    Ok(())
}
