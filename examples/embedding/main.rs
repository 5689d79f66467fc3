//! Four ways to embed the GPU in a program, one to a file. All but the first two need a GPU.
//!
//! ```text
//! cargo run --example embedding
//! ```

mod custom_operator;
mod provider;
mod scan_and_partition;
mod sql_over_folder;

use datafusion::error::Result;
use datafusion::prelude::SessionContext;

const TRIPS: &str = "
    select value as trip, ['Oslo', 'Lima', 'Pune'][value % 3 + 1] as city, value % 50 + 0.5 as fare
    from range(1000)";

#[tokio::main]
async fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let trips = &format!("{}/", folder.path().display());
    let rows = SessionContext::new().sql(TRIPS).await?;
    rows.write_parquet(trips, Default::default(), None).await?;

    sql_over_folder::run(trips).await?;
    provider::run(trips).await?;
    scan_and_partition::run(trips).await?;
    custom_operator::run(trips).await
}
