//! Generates TPC-H, runs its 22 queries with and without `with_gpu()`, checks that the results
//! agree, at scale factor 1 also with the official answers, and prints the times.
//!
//! ```text
//! cargo run --release --example tpch -- --scale-factor 1 --mode force --verify
//! ```

mod answers;
mod data;
mod queries;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::{GpuMode, GpuOptions, WithGpu};

use self::queries::{Outcome, QUERIES};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Times the 22 TPC-H queries beside stock DataFusion, and fails unless their results agree.
#[derive(Parser)]
struct Args {
    /// The size of the data: 1 is 6 million line items
    #[arg(short, long, default_value_t = 0.1)]
    scale_factor: f64,
    /// Where to keep the data. Tables already there are used as they are, whatever their scale
    /// [default: a temporary folder]
    #[arg(short, long, value_name = "FOLDER")]
    data: Option<PathBuf>,
    /// The files that with_gpu() reads. Stock DataFusion always reads Parquet
    #[arg(short, long, value_enum, default_value_t = data::Format::Parquet)]
    format: data::Format,
    /// gpu.mode: auto, force or off
    #[arg(short, long, default_value_t = GpuMode::Auto)]
    mode: GpuMode,
    /// Turn gpu.verify on. With --mode force, also fail if any page is decoded on the host
    #[arg(long)]
    verify: bool,
    /// How often to run each query. The median time is shown
    #[arg(short, long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// Leave out stock DataFusion, and the comparison with it
    #[arg(long)]
    alone: bool,
    /// Print each query's plan, with its metrics
    #[arg(long)]
    analyze: bool,
}

#[tokio::main]
async fn main() -> ExitCode {
    let failed = run(Args::parse()).await.map_err(|e| eprintln!("{e}"));
    ExitCode::from(u8::from(failed.is_err()))
}

async fn run(args: Args) -> Result<()> {
    if !args.scale_factor.is_finite() || args.scale_factor < 0.001 {
        return exec_err!("the scale factor is at least 0.001");
    }
    let temporary = tempfile::tempdir()?;
    let folder = args.data.as_deref().unwrap_or(temporary.path());
    println!("Preparing the tables in {}", folder.display());
    match data::generate(folder, args.scale_factor)? {
        0 => println!("Using those already there\n"),
        count => println!("Wrote {count} at scale factor {}\n", args.scale_factor),
    }

    let mut options = GpuOptions::default();
    (options.mode, options.verify) = (args.mode, args.verify);
    let config = SessionConfig::new().with_option_extension(options);
    let ours = SessionContext::new_with_config(config).with_gpu()?;
    let stock = SessionContext::new();
    data::register_as(&ours, folder, args.format).await?;
    data::register(&stock, folder).await?;

    let line_items = queries::run(&stock, "select count(*) from lineitem").await?;
    let has_answers = line_items.rows == [[answers::LINE_ITEMS.into()]];

    println!("query    stock ms   first run ms   with_gpu ms   speed-up   ran on");
    let mut totals = [Duration::ZERO; 3];
    let (mut pages_on_device, mut pages_on_host) = (0, 0);
    let mut reasons = BTreeSet::new();
    for (number, sql) in (1..).zip(QUERIES) {
        let (first, outcome) = median_run(&ours, sql, args.runs).await?;
        let mut times = [Duration::ZERO, first, outcome.time];
        if !args.alone {
            let (_, expected) = median_run(&stock, sql, args.runs).await?;
            if !outcome.has_same_rows(&expected) {
                return exec_err!("query {number} does not give stock DataFusion's result");
            }
            times[0] = expected.time;
        }
        if has_answers && !answers::is_official(number, &outcome.rows) {
            return exec_err!("query {number} does not give the official answer");
        }
        print_row(&number.to_string(), times, &place(&outcome));
        if let Some(plan) = outcome.plan.filter(|_| args.analyze) {
            println!(
                "{}",
                DisplayableExecutionPlan::with_metrics(plan.as_ref()).indent(false)
            );
        }
        totals = std::array::from_fn(|column| totals[column] + times[column]);
        pages_on_device += outcome.pages_on_device;
        pages_on_host += outcome.pages_on_host;
        reasons.extend(outcome.scans_on_host);
        reasons.extend(outcome.operators_on_host);
    }
    print_row("all", totals, "\n");
    if !args.alone {
        println!("Every result equals stock DataFusion's.");
    }
    if has_answers {
        println!("Every result equals the official answer.");
    }
    println!("pages_decoded_on_device={pages_on_device} pages_decoded_on_host={pages_on_host}");
    for reason in reasons {
        println!("On the host: {reason}");
    }
    if args.verify && args.mode == GpuMode::Force && pages_on_host > 0 {
        return exec_err!("{pages_on_host} pages were decoded on the host");
    }
    Ok(())
}

/// The first run's time, and the run of median time, once all of `runs` have given the same rows.
async fn median_run(ctx: &SessionContext, sql: &str, runs: u16) -> Result<(Duration, Outcome)> {
    let mut outcomes = Vec::new();
    for _ in 0..runs {
        outcomes.push(queries::run(ctx, sql).await?);
    }
    if !outcomes.iter().all(|run| run.has_same_rows(&outcomes[0])) {
        return exec_err!("two runs gave different results for\n{sql}");
    }
    let first = outcomes[0].time;
    outcomes.sort_by_key(|outcome| outcome.time);
    Ok((first, outcomes.swap_remove(outcomes.len() / 2)))
}

fn place(outcome: &Outcome) -> String {
    let on_host = outcome.scans_on_host.len() + outcome.operators_on_host.len();
    match (outcome.scans_on_device, on_host) {
        (0, _) => "host".into(),
        (_, 0) => "GPU".into(),
        _ => "GPU and host".into(),
    }
}

fn print_row(name: &str, times: [Duration; 3], place: &str) {
    let [stock, first, ours] = times.map(|time| time.as_secs_f64() * 1e3);
    let (stock, speed_up) = match stock {
        0.0 => ("-".into(), "-".into()),
        _ => (format!("{stock:.1}"), format!("{:.2}x", stock / ours)),
    };
    println!("{name:>5} {stock:>11} {first:>14.1} {ours:>13.1} {speed_up:>10}   {place}");
}
