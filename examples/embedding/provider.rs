//! One table with the GPU scan, in a session that is otherwise left as it is.

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion_cuda::GpuTableProvider;

pub async fn run(trips: &str) -> Result<()> {
    let ctx = SessionContext::new();
    let table = GpuTableProvider::try_new(&ctx.state(), trips).await?;
    ctx.register_table("trips", Arc::new(table))?;
    ctx.sql("select sum(fare) from trips").await?.show().await
}
