//! A query on two workers of this machine. They are tasks here, and processes in a real cluster.
//!
//! ```text
//! cargo run --features distributed --example cluster
//! ```

use datafusion::error::Result;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::{WithWorkers, serve_worker};
use tokio::net::TcpListener;

#[tokio::main]
async fn main() -> Result<()> {
    let mut addresses = Vec::new();
    for _ in 0..2 {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        addresses.push(listener.local_addr()?.to_string());
        tokio::spawn(async { serve_worker(&SessionContext::new(), listener).await });
    }
    let config = SessionConfig::new().with_target_partitions(2);
    let ctx = SessionContext::new_with_config(config).with_workers(addresses)?;
    // By default, so small a table would be read by the coordinator alone.
    ctx.sql("set distributed.file_scan_config_bytes_per_partition = 1")
        .await?;

    let folder = tempfile::tempdir()?;
    let trips = format!("{}/", folder.path().display());
    let rows = ctx
        .sql("select value % 3 as city, value as fare from range(100000)")
        .await?;
    rows.write_parquet(&trips, Default::default(), None).await?;
    ctx.register_parquet("trips", &trips, Default::default())
        .await?;

    let fares = ctx
        .sql("select city, avg(fare) from trips group by city order by city")
        .await?;
    fares.clone().explain(false, false)?.show().await?;
    fares.show().await
}
