//! Runs the queries on worker processes of this machine, which are this program again.

use std::process::Command;

use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion_cuda::{WithWorkers, serve_worker};
use tokio::net::TcpListener;

use crate::queries::{QUERIES, run};
use crate::workers::{Worker, metrics};

const COUNTS: [&str; 4] = [
    "GpuHashJoinExec",
    "GpuAggregateExec",
    "pages_decoded_on_device",
    "pages_decoded_on_host",
];

pub async fn serve(ctx: &SessionContext) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("Listening on {}", listener.local_addr()?);
    serve_worker(ctx, listener).await
}

/// Runs each query twice on `count` workers, and fails unless that gives the rows of `stock`.
pub async fn compare(count: usize, ours: SessionContext, stock: &SessionContext) -> Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).arg("--serve");
    let workers = (0..count).map(|_| Worker::start(&mut command));
    let workers = workers.collect::<Result<Vec<_>>>()?;
    let ours = ours.with_workers(workers.iter().map(|worker| &worker.address))?;
    // However small a query's tables, all the workers take part.
    let spread = "set distributed.file_scan_config_bytes_per_partition = 1";
    ours.sql(spread).await?;

    println!(
        "query  first ms  second ms  shuffled MB  {}",
        COUNTS.join("  ")
    );
    let (mut total_time, mut total_bytes) = (0, 0);
    for (number, sql) in (1..).zip(QUERIES) {
        let expected = run(stock, sql).await?;
        let (first, second) = (run(&ours, sql).await?, run(&ours, sql).await?);
        if !(first.has_same_rows(&expected) && second.has_same_rows(&expected)) {
            return exec_err!("query {number} does not give stock DataFusion's result");
        }
        let sums = match second.plan {
            Some(plan) => metrics(plan).await?,
            None => Default::default(),
        };
        let sum = |name: &str| sums.get(name).copied().unwrap_or(0);
        let (first, second) = (first.time.as_millis(), second.time.as_millis());
        let bytes = sum("bytes_transferred");
        let counts = COUNTS.map(|name| format!("{:>1$}", sum(name), name.len()));
        println!(
            "{number:>5} {first:>9} {second:>10} {:>12.1}  {}",
            bytes as f64 / 1e6,
            counts.join("  ")
        );
        (total_time, total_bytes) = (total_time + second, total_bytes + bytes);
    }
    println!("  all {total_time:>20} {:>12.1}", total_bytes as f64 / 1e6);
    println!("Every result equals stock DataFusion's.");
    Ok(())
}
