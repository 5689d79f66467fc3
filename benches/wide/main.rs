//! Times the queries of sql/wide through each interface, beside stock DataFusion, and checks the
//! rows that reach it. Prints `SET/QUERY/INTERFACE/ENGINE<TAB>ms<TAB>remarks`, for report.py.

#[path = "../../examples/tpch/outcome.rs"]
#[allow(dead_code, reason = "the counts of pages are not shown")]
mod outcome;
mod queries;
#[path = "../support/mod.rs"]
mod support;
mod tables;
mod values;

use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use datafusion::common::{Result, exec_err};
use datafusion::physical_plan::display::DisplayableExecutionPlan;
use datafusion::physical_plan::execute_stream;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::{Device, DeviceDataFrame, GpuMode, GpuOptions, WithGpu};
use futures::TryStreamExt;
use itertools::Itertools;

use self::outcome::Outcome;
use self::queries::Query;
use self::support::{Cases, print_case};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A larger result is compared by its number of rows.
const MOST_KEPT_ROWS: usize = 20_000;
/// Short queries are run more often, until they have taken this long.
const LEAST_TIME: Duration = Duration::from_millis(200);

#[derive(Parser)]
struct Arguments {
    /// Only the queries with one of these in their names; `*` matches anything.
    queries: Vec<String>,
    /// Where the tables are kept. Those already there are used, whatever their size.
    #[arg(long, default_value = "target/wide")]
    folder: PathBuf,
    /// The rows of the largest tables [default: 100,000,000 with a GPU, 2,000,000 without]
    #[arg(long)]
    rows: Option<usize>,
    /// How often at least each case is timed, after a warm-up.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// A case that has taken so long is not run again. Stock DataFusion's first run counts.
    #[arg(long, default_value_t = 10.0)]
    seconds: f64,
    /// Also prints each plan, with its metrics.
    #[arg(long)]
    analyze: bool,
    /// Leaves out stock DataFusion, and so the check of the rows.
    #[arg(long)]
    alone: bool,
    /// Times `gpu.mode = force` in the place of `auto`, which shows where that chooses badly.
    #[arg(long)]
    force: bool,
    #[arg(long, value_enum, value_delimiter = ',', default_value = "sql")]
    through: Vec<Interface>,
    /// Cargo adds this.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Interface {
    /// Registered tables, to the last row on the host
    Sql,
    /// The same, but each run opens its tables with `read_parquet`
    Frame,
    /// `execute_on_device`, to the last row on the device
    Device,
    /// A new process of the shell, from its start to its end
    Shell,
    /// The same with no kernel cached on disk
    Cold,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Engine {
    /// DataFusion alone or, in the shell, `gpu.mode = off`.
    Stock,
    /// `auto`, with the device cache off.
    Files,
    Resident,
}

/// One query through one interface of one engine.
struct Case<'a> {
    arguments: &'a Arguments,
    query: &'a Query,
    interface: Interface,
    engine: Engine,
    mode: GpuMode,
    ctx: SessionContext,
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let arguments = Arguments::parse();
    let has_gpu = Device::probe(0).is_ok();
    let rows = if has_gpu { 100_000_000 } else { 2_000_000 };
    tables::generate(&arguments.folder, arguments.rows.unwrap_or(rows))?;
    let wanted = Cases::new(arguments.queries.clone());
    let mut code = ExitCode::SUCCESS;
    for query in Query::all().filter(|query| wanted.wants(&query.name)) {
        if let Err(error) = time_query(&arguments, &query, has_gpu).await {
            eprintln!("{}: {error}", query.name);
            code = ExitCode::FAILURE;
        }
        if has_gpu {
            Device::get(0).await?.clear_cache();
        }
    }
    Ok(code)
}

async fn time_query(arguments: &Arguments, query: &Query, has_gpu: bool) -> Result<()> {
    let mut expected = None;
    for &interface in &arguments.through {
        let engines: &[_] = match interface {
            Interface::Device if !has_gpu => continue,
            Interface::Shell | Interface::Cold if query.gives_whole_table() => continue,
            // These are compared with stock DataFusion through `sql` and `shell`.
            Interface::Device => &[Engine::Files, Engine::Resident],
            Interface::Cold => &[Engine::Files],
            Interface::Sql | Interface::Frame if has_gpu => {
                &[Engine::Stock, Engine::Files, Engine::Resident]
            }
            _ => &[Engine::Stock, Engine::Files],
        };
        let mut timings = Vec::new();
        for &engine in engines {
            if engine != Engine::Stock || !arguments.alone {
                let case = Case::try_new(arguments, query, interface, engine).await?;
                timings.push(case.warm_up(&mut expected).await?);
            }
        }
        // Engines take turns, so that a busy moment of the machine slows them alike.
        while timings.iter().any(Timing::wants_run) {
            for timing in timings.iter_mut().filter(|it| it.wants_run()) {
                timing.times.push(timing.case.run().await?.1.time);
            }
        }
        timings.into_iter().for_each(Timing::print);
    }
    Ok(())
}

struct Timing<'a> {
    case: Case<'a>,
    remarks: Vec<String>,
    times: Vec<Duration>,
}

impl Timing<'_> {
    fn wants_run(&self) -> bool {
        let (arguments, taken) = (self.case.arguments, self.times.iter().sum::<Duration>());
        taken.as_secs_f64() < arguments.seconds
            && (self.times.len() < arguments.runs.into() || taken < LEAST_TIME)
    }

    fn print(mut self) {
        self.times.sort();
        let ms = self.times[self.times.len() / 2].as_secs_f64() * 1e3;
        self.remarks.insert(0, format!("{} runs", self.times.len()));
        print_case(&self.case.name(), ms, self.remarks.join("; "));
    }
}

impl<'a> Case<'a> {
    async fn try_new(
        arguments: &'a Arguments,
        query: &'a Query,
        interface: Interface,
        engine: Engine,
    ) -> Result<Self> {
        let mut options = GpuOptions::default();
        options.cache_size = (engine == Engine::Files).then_some(0);
        options.mode = match engine {
            Engine::Stock => GpuMode::Off,
            _ if arguments.force => GpuMode::Force,
            _ => GpuMode::Auto,
        };
        let mode = options.mode;
        let config = SessionConfig::new().with_option_extension(options);
        let ctx = match engine {
            Engine::Stock => SessionContext::new(),
            _ => SessionContext::new_with_config(config).with_gpu()?,
        };
        let case = Self {
            arguments,
            query,
            interface,
            engine,
            mode,
            ctx,
        };
        for statement in case.table_statements() {
            case.ctx.sql(&statement).await?;
        }
        Ok(case)
    }

    fn name(&self) -> String {
        format!("{}/{:?}/{:?}", self.query.name, self.interface, self.engine).to_lowercase()
    }

    fn path(&self, table: &str) -> String {
        let path = tables::path(&self.arguments.folder, table);
        path.display().to_string()
    }

    fn table_statements(&self) -> impl Iterator<Item = String> {
        self.query.tables().map(|table| {
            let path = self.path(table).replace('\'', "''");
            format!("create external table {table} stored as parquet location '{path}'")
        })
    }

    /// Waits for what `auto` does in the background, and says where the query ran. Its rows must
    /// be the `expected` ones, which are those of the first case.
    async fn warm_up(self, expected: &mut Option<(usize, Outcome)>) -> Result<Timing<'a>> {
        let (mut rows, mut last) = self.run().await?;
        let mut remarks = vec![format!("first {:.1} ms", last.time.as_secs_f64() * 1e3)];
        let mut times = Vec::new();
        if self.engine == Engine::Stock {
            times.extend(Some(last.time).filter(|it| it.as_secs_f64() > self.arguments.seconds));
        } else if last.plan.is_some() {
            last.wait_until_warm(async || Ok(self.run().await?.1))
                .await?;
            (rows, last) = self.run().await?;
            let reasons = last.scans_on_host.iter().chain(&last.operators_on_host);
            remarks.push(last.place().into());
            remarks.extend(reasons.unique().map(|it| it.replace('\n', " ")));
        }
        if let Some(plan) = &last.plan {
            if self.arguments.analyze && self.engine != Engine::Stock {
                let plan = DisplayableExecutionPlan::with_metrics(plan.as_ref());
                eprintln!("{}\n{}", self.name(), plan.indent(false));
            }
            match expected {
                None => *expected = Some((rows, last)),
                Some((count, first))
                    if rows == *count
                        && (!self.query.is_determined() || last.has_same_rows(first)) => {}
                Some(_) => return exec_err!("{} gives other rows", self.name()),
            }
        }
        Ok(Timing {
            case: self,
            remarks,
            times,
        })
    }

    /// The number of rows, and the rest of what is known of one run.
    async fn run(&self) -> Result<(usize, Outcome)> {
        let start = Instant::now();
        match (self.interface, self.engine) {
            (Interface::Shell | Interface::Cold, _) => self.in_shell()?,
            (Interface::Device, Engine::Files | Engine::Resident) => {
                let batches = self.ctx.sql(self.query.sql).await?.execute_on_device();
                batches.await?.try_for_each(async |_| Ok(())).await?;
            }
            _ => return self.to_host().await,
        }
        let time = start.elapsed();
        Ok((
            0,
            Outcome {
                time,
                ..Outcome::default()
            },
        ))
    }

    async fn to_host(&self) -> Result<(usize, Outcome)> {
        let (ctx, start) = (&self.ctx, Instant::now());
        if self.interface == Interface::Frame {
            for table in self.query.tables() {
                let frame = ctx
                    .read_parquet(self.path(table), Default::default())
                    .await?;
                ctx.deregister_table(table)?;
                ctx.register_table(table, frame.into_view())?;
            }
        }
        let plan = ctx
            .sql(self.query.sql)
            .await?
            .create_physical_plan()
            .await?;
        let mut batches = execute_stream(Arc::clone(&plan), ctx.task_ctx())?;
        let (mut rows, mut kept) = (0, Vec::new());
        while let Some(batch) = batches.try_next().await? {
            rows += batch.num_rows();
            kept.push(batch);
            if rows > MOST_KEPT_ROWS {
                kept.clear();
            }
        }
        Ok((rows, Outcome::try_new(plan, &kept, start.elapsed())?))
    }

    fn in_shell(&self) -> Result<()> {
        let mut shell = Command::new(env!("CARGO_BIN_EXE_datafusion-cuda"));
        let empty = tempfile::tempdir()?;
        if self.interface == Interface::Cold {
            shell.env("XDG_CACHE_HOME", empty.path());
        }
        let shell = shell
            .args([
                "-q",
                "--format",
                "nd-json",
                "-c",
                &format!("set gpu.mode = {}", self.mode),
            ])
            .args(self.table_statements())
            .arg(self.query.sql);
        match shell.stdout(Stdio::null()).status()?.success() {
            true => Ok(()),
            false => exec_err!("{} failed", self.name()),
        }
    }
}
