//! Generates TPC-H and runs its 22 queries: in stock DataFusion, on the GPU from the files, and on
//! the GPU with the columns resident. It checks that the results agree, at scale factor 1 also with
//! the official answers, and prints the times.
//!
//! ```text
//! cargo run --release --example tpch -- --scale-factor 1 --mode force --verify
//! ```

mod answers;
#[cfg(feature = "distributed")]
mod cluster;
mod data;
mod memory;
mod queries;
mod report;
mod timing;
#[cfg(feature = "distributed")]
mod workers;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::{Device, GpuMode, GpuOptions, WithGpu};

use self::report::Report;
use self::timing::time_all;

#[global_allocator]
static ALLOCATOR: memory::Allocator = memory::Allocator;

/// Times the 22 TPC-H queries beside stock DataFusion, and fails unless their results agree.
#[derive(Parser)]
struct Args {
    /// The size of the data: 1 is 6 million line items, in 360 MB [default: 10 with a GPU, 0.1 without]
    #[arg(short, long)]
    scale_factor: Option<f64>,
    /// Where to keep the data. Tables already there are used as they are, whatever their scale
    /// [default: a temporary folder]
    #[arg(short, long, value_name = "FOLDER")]
    data: Option<PathBuf>,
    /// The files that the GPU reads. gpu.mode = off always reads Parquet
    #[arg(short, long, value_enum, default_value_t = data::Format::Parquet)]
    format: data::Format,
    /// gpu.mode: auto, force or off
    #[arg(short, long, default_value_t = GpuMode::Auto)]
    mode: GpuMode,
    /// Turn gpu.verify on. With --mode force, also fail if any page is decoded on the host
    #[arg(long)]
    verify: bool,
    /// Set any option for the GPU's runs, as in --set gpu.memory_limit=8G
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// How often to run each query after its first run. The median time is shown
    #[arg(short, long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// Run only these, as in 1,6,9
    #[arg(short, long, value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..=22))]
    queries: Vec<u16>,
    /// Leave out these runs
    #[arg(long, value_enum, value_delimiter = ',')]
    skip: Vec<Pass>,
    /// Print each query's plan, with its metrics
    #[arg(long)]
    analyze: bool,
    /// Write the sums to this file, as benches/report.py reads them
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// Run the queries on so many worker processes instead, each with the options of --set
    #[cfg(feature = "distributed")]
    #[arg(long)]
    workers: Option<usize>,
    /// Be one of those
    #[cfg(feature = "distributed")]
    #[arg(long, hide = true)]
    serve: bool,
    /// Instead, run each query without a limit and with this gpu.memory_limit, and check the
    /// driver's count
    #[arg(long, value_name = "SIZE")]
    within: Option<String>,
    /// Instead, have so many clients run random queries and cancel a third, and check that all memory
    /// is given back
    #[arg(long, conflicts_with = "within")]
    clients: Option<usize>,
    /// How long the clients run
    #[arg(long, default_value_t = 120, requires = "clients")]
    seconds: u64,
}

/// One way of running all the queries.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Pass {
    /// With gpu.mode = off, which gives stock DataFusion's plans
    Off,
    /// With the device cache off
    Files,
    /// With the device cache warm
    Resident,
}

#[tokio::main]
async fn main() -> ExitCode {
    let failed = run(Args::parse()).await.map_err(|e| eprintln!("{e}"));
    ExitCode::from(u8::from(failed.is_err()))
}

async fn run(args: Args) -> Result<()> {
    #[cfg(feature = "distributed")]
    if args.serve {
        return cluster::serve(&args.empty_session(Pass::Resident)?).await;
    }
    let default_scale = || Device::probe(0).map_or(0.1, |()| 10.0);
    let scale = args.scale_factor.unwrap_or_else(default_scale);
    if !scale.is_finite() || scale < 0.001 {
        return exec_err!("the scale factor is at least 0.001");
    }
    let temporary = tempfile::tempdir()?;
    let folder = args.data.as_deref().unwrap_or(temporary.path());
    println!("Preparing the tables in {}", folder.display());
    match data::generate(folder, scale)? {
        0 => println!("Using those already there\n"),
        count => println!("Wrote {count} at scale factor {scale}\n"),
    }

    let stock = args.session(Pass::Off, folder).await?;
    #[cfg(feature = "distributed")]
    if let Some(count) = args.workers {
        return cluster::compare(count, args.session(Pass::Resident, folder).await?, &stock).await;
    }
    let line_items = queries::run(&stock, "select count(*) from lineitem").await?;
    let numbers = (1..=22).filter(|n| args.queries.is_empty() || args.queries.contains(n));
    let mut report = Report {
        numbers: numbers.map(usize::from).collect(),
        has_answers: line_items.rows == [[answers::LINE_ITEMS.into()]],
        passes: Vec::new(),
    };
    let session = |pass| args.session(pass, folder);
    if let Some(limit) = &args.within {
        let sessions = [session(Pass::Files).await?, session(Pass::Resident).await?];
        return memory::within(sessions, limit, &report.numbers).await;
    }
    if let Some(clients) = args.clients {
        let sessions = [stock, session(Pass::Resident).await?];
        let time = Duration::from_secs(args.seconds);
        return memory::stress(sessions, clients, time, &report.numbers).await;
    }
    for pass in [Pass::Off, Pass::Files, Pass::Resident] {
        if !args.skip.contains(&pass) {
            let ctx = args.session(pass, folder).await?;
            let timings = time_all(&ctx, pass, &report.numbers, args.runs).await?;
            report.add(pass, timings)?;
        }
    }
    if args.analyze {
        report.print_plans();
    }
    report.print();
    if let Some(file) = &args.record {
        let suppliers = stock.table("supplier").await?.count().await?;
        std::fs::write(file, report.sums(suppliers as f64 / 10_000.0))?;
    }
    match report.pages_on_host() {
        pages @ 1.. if args.verify && args.mode == GpuMode::Force => {
            exec_err!("{pages} pages were decoded on the host")
        }
        _ => Ok(()),
    }
}

impl Args {
    /// A session with the tables of `folder`.
    async fn session(&self, pass: Pass, folder: &Path) -> Result<SessionContext> {
        let format = if pass == Pass::Off {
            data::Format::Parquet
        } else {
            self.format
        };
        let ctx = self.empty_session(pass)?;
        data::register_as(&ctx, folder, format).await?;
        Ok(ctx)
    }

    fn empty_session(&self, pass: Pass) -> Result<SessionContext> {
        let mut options = GpuOptions::default();
        let (mode, settings) = match pass {
            Pass::Off => (GpuMode::Off, &[][..]),
            _ => (self.mode, &self.set[..]),
        };
        (options.mode, options.verify) = (mode, self.verify);
        let mut config = SessionConfig::new().with_option_extension(options);
        for setting in settings {
            let malformed = || exec_datafusion_err!("--set takes KEY=VALUE, not '{setting}'");
            let (key, value) = setting.split_once('=').ok_or_else(malformed)?;
            config.options_mut().set(key, value)?;
        }
        if pass == Pass::Files {
            config.options_mut().set("gpu.cache_size", "0")?;
        }
        SessionContext::new_with_config(config).with_gpu()
    }
}
