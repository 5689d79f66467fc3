//! Times each query of one pass, behind a progress bar.

use std::time::Duration;

use clap::ValueEnum;
use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::Pass;
use crate::queries::{Outcome, QUERIES, run};

pub struct Timing {
    pub first: Duration,
    /// The later run of median time.
    pub median: Outcome,
}

pub async fn time_all(
    ctx: &SessionContext,
    pass: Pass,
    numbers: &[usize],
    runs: u16,
) -> Result<Vec<Timing>> {
    let style = ProgressStyle::with_template("{prefix:>8} {bar:44} {msg}");
    let name = pass.to_possible_value().map(|it| it.get_name().to_owned());
    let progress = ProgressBar::new(numbers.len() as u64)
        .with_style(style.unwrap_or(ProgressStyle::default_bar()))
        .with_prefix(name.unwrap_or_default())
        .with_finish(ProgressFinish::AndClear);
    let suppliers = ctx.table("supplier").await?.count().await?;
    let mut timings = Vec::new();
    for number in progress.wrap_iter(numbers.iter()) {
        progress.set_message(format!("query {number}"));
        // Query 11's fraction shrinks with the scale factor.
        let fraction = format!("{:.10}", 1.0 / suppliers as f64);
        let sql = QUERIES[number - 1].replace("0.0001", fraction.trim_end_matches('0'));
        timings.push(time(ctx, &sql, runs).await?);
    }
    Ok(timings)
}

/// Fails unless all the runs give the same rows.
async fn time(ctx: &SessionContext, sql: &str, runs: u16) -> Result<Timing> {
    let first = run(ctx, sql).await?;
    first.wait_until_warm(async || run(ctx, sql).await).await?;
    let mut later = Vec::new();
    for _ in 0..runs {
        later.push(run(ctx, sql).await?);
    }
    if !later.iter().all(|run| run.has_same_rows(&first)) {
        return exec_err!("two runs gave different results for\n{sql}");
    }
    later.sort_by_key(|run| run.time);
    Ok(Timing {
        first: first.time,
        median: later.swap_remove(later.len() / 2),
    })
}
