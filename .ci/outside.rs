//! A project outside the checkout, which has this crate as a dependency.

use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion_cuda::WithGpu;

#[tokio::main]
async fn main() -> Result<()> {
    let ctx = SessionContext::new().with_gpu()?.enable_url_table();
    for sql in std::env::args().skip(1) {
        ctx.sql(&sql).await?.show().await?;
    }
    Ok(())
}
