//! Runs the 22 queries of sql/tpch.

#[path = "outcome.rs"]
mod outcome;

use std::sync::Arc;
use std::time::Instant;

use datafusion::error::Result;
use datafusion::physical_plan::collect;
use datafusion::prelude::SessionContext;

pub use self::outcome::Outcome;

macro_rules! queries {
    ($($number:literal)*) => {
        [$(include_str!(concat!("../../sql/tpch/q", $number, ".sql"))),*]
    };
}

/// The queries, from the first.
pub const QUERIES: [&str; 22] = queries!(
    "01" "02" "03" "04" "05" "06" "07" "08" "09" "10" "11"
    "12" "13" "14" "15" "16" "17" "18" "19" "20" "21" "22"
);

pub async fn run(ctx: &SessionContext, sql: &str) -> Result<Outcome> {
    let start = Instant::now();
    let plan = ctx.sql(sql).await?.create_physical_plan().await?;
    let batches = collect(Arc::clone(&plan), ctx.task_ctx()).await?;
    Outcome::try_new(plan, &batches, start.elapsed())
}
