//! SQL over a folder of Parquet files, on the GPU where that pays.

use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion_cuda::WithGpu;

pub async fn run(trips: &str) -> Result<()> {
    let ctx = SessionContext::new().with_gpu()?;
    ctx.register_parquet("trips", trips, Default::default())
        .await?;
    let sql = "select city, avg(fare) from trips group by city order by city";
    ctx.sql(sql).await?.show().await
}
