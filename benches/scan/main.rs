//! Times Parquet and Vortex scans, and prints `case<TAB>ms<TAB>remarks`.
//!
//! - `scan/F`: from a file in the page cache, with its footer unread, to its columns on the device.
//! - `frame/F`: the same through a DataFrame, with DataFusion's planning and partitions.
//! - `decode/F`: the same from pages that are already on the device.
//! - `wait/F`: the longest that a tiny kernel on another stream takes while F is scanned.
//! - `cpu/F`: stock DataFusion's scan of a DataFrame, to its columns on the host.
//!
//! The file `F.vortex` is the case `F-vortex`, and is also shown beside `F.parquet`. Both are read
//! from the page cache, and on the host in batches of the same size.

#[cfg(feature = "vortex")]
mod formats;
mod generate;
#[path = "../support/mod.rs"]
mod support;

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use clap::Parser;
use datafusion::catalog::TableProvider;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use datafusion::prelude::{ParquetReadOptions, SessionConfig, SessionContext};
use datafusion_cuda::internals::{
    DeviceDecoder, Format, FormatPiece, OnDevice, ParquetSelection, Selection, Stream,
    execute_on_device,
};
use datafusion_cuda::{
    Device, DeviceBatch, GpuMode, GpuOptions, GpuScanExec, GpuTableProvider, WithGpu,
};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use object_store::local::LocalFileSystem;
use parquet::arrow::arrow_reader::ArrowReaderMetadata;
use rayon::prelude::*;
use tokio::runtime::Runtime;

use self::support::{Cases, print_case, try_median_ms};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// As many rounds as a scan has in flight.
const DECODING_THREADS: usize = 6;

#[derive(Parser)]
struct Arguments {
    /// Only the cases with one of these in their names; `*` matches anything.
    cases: Vec<String>,
    /// Each Parquet or Vortex file, and each folder, in this folder is a case.
    #[arg(long, default_value = "target/scan-files")]
    folder: PathBuf,
    /// First writes these files to the folder. Without any files there, it writes `types`.
    #[arg(long)]
    generate: Vec<generate::Set>,
    /// First puts this Parquet file in the folder, and the same table as Vortex.
    #[cfg(feature = "vortex")]
    #[arg(long, value_name = "FILE")]
    convert: Vec<PathBuf>,
    /// The TPC-H scale factor of `layouts` and `formats`; `types` has 512 MiB a file at 10.
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// An SQL predicate for `frame/` and `cpu/` to prune by.
    #[arg(long)]
    filter: Option<String>,
    /// Also holds each file's columns against the CPU reader's.
    #[arg(long)]
    verify: bool,
    /// Cargo adds this.
    #[arg(long, hide = true)]
    bench: bool,
}

struct Bench {
    arguments: Arguments,
    cases: Cases,
    runtime: Runtime,
}

#[derive(Clone, Copy)]
enum Through {
    Provider,
    DataFrame,
}

impl Through {
    /// A new session, which has read no footer.
    fn session(self, verify: bool) -> Result<SessionContext> {
        let mut options = GpuOptions::default();
        (options.mode, options.verify) = (GpuMode::Force, verify);
        options.cache_size = Some(0);
        let ctx =
            SessionContext::new_with_config(SessionConfig::new().with_option_extension(options));
        match self {
            Self::Provider => Ok(ctx),
            Self::DataFrame => ctx.with_gpu(),
        }
    }
}

fn main() -> Result<ExitCode> {
    let mut arguments = Arguments::parse();
    std::fs::create_dir_all(&arguments.folder)?;
    #[cfg(feature = "vortex")]
    for file in &arguments.convert {
        formats::convert(file, &arguments.folder)?;
    }
    if arguments.generate.is_empty() && tables(&arguments.folder)?.is_empty() {
        arguments.generate.push(generate::Set::Types);
    }
    for set in &arguments.generate {
        set.write(&arguments.folder, arguments.scale)?;
    }
    let cases = Cases::new(arguments.cases.clone());
    let bench = Bench {
        arguments,
        cases,
        runtime: Runtime::new()?,
    };
    let mut status = ExitCode::SUCCESS;
    let (tables, mut times) = (tables(&bench.arguments.folder)?, HashMap::new());
    for path in &tables {
        if let Err(error) = bench.time(path, &mut times) {
            eprintln!("{} failed: {error}", path.display());
            status = ExitCode::FAILURE;
        }
    }
    #[cfg(feature = "vortex")]
    formats::print_comparison(&tables, &times)?;
    Ok(status)
}

/// With the GPU off, a `GpuTableProvider` gives vortex-datafusion's own scan.
fn stock_session() -> SessionContext {
    let mut options = GpuOptions::default();
    options.mode = GpuMode::Off;
    SessionContext::new_with_config(SessionConfig::new().with_option_extension(options))
}

fn is_vortex(path: &Path) -> bool {
    cfg!(feature = "vortex") && path.extension().is_some_and(|end| end == "vortex")
}

fn case_name(path: &Path) -> String {
    let suffix = if is_vortex(path) { "-vortex" } else { "" };
    format!("{}{suffix}", path.file_stem().unwrap_or_default().display())
}

fn tables(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        paths.push(entry?.path());
    }
    paths.retain(|path| {
        path.is_dir() || is_vortex(path) || path.extension().is_some_and(|end| end == "parquet")
    });
    paths.sort();
    Ok(paths)
}

impl Bench {
    fn time(&self, path: &Path, times: &mut HashMap<String, f64>) -> Result<()> {
        let name = case_name(path);
        let [scan, frame, decode, wait, cpu] =
            ["scan", "frame", "decode", "wait", "cpu"].map(|kind| format!("{kind}/{name}"));
        if self.cases.wants(&scan) {
            let ms = self.time_scan(&scan, path, Through::Provider)?;
            times.insert(scan, ms);
        }
        if self.cases.wants(&frame) {
            self.time_scan(&frame, path, Through::DataFrame)?;
        }
        if self.cases.wants(&decode) && path.is_file() {
            self.time_decode(&decode, path)?;
        }
        if self.cases.wants(&wait) {
            self.time_wait(&wait, path)?;
        }
        if self.cases.wants(&cpu) {
            let session = || Ok(stock_session());
            let ms = try_median_ms(session, |ctx| {
                self.runtime.block_on(self.scan_on_host(ctx, path))
            })?;
            print_case(&cpu, ms, "");
            times.insert(cpu, ms);
        }
        Ok(())
    }

    fn time_scan(&self, case: &str, path: &Path, through: Through) -> Result<f64> {
        let device = Device::get_blocking(0)?;
        let scan = |ctx| {
            self.runtime
                .block_on(self.scan_on_device(ctx, path, through))
        };
        let (_, plan, _) = scan(through.session(self.arguments.verify)?)?;
        let count = |name| {
            plan.metrics()
                .and_then(|set| set.sum_by_name(name))
                .map_or(0, |sum| sum.as_usize())
        };
        device.take_memory_use();
        let ms = try_median_ms(|| through.session(false), scan)?;
        let sent = count("bytes_to_device") as f64 / 1e6;
        let remark = format!(
            "{sent:.0} MB sent at {:.1} GB/s, {} pages on the device and {} on the host, peak {} MB{}",
            sent / ms,
            count("pages_decoded_on_device"),
            count("pages_decoded_on_host"),
            device.take_memory_use().peak / 1_000_000,
            if self.arguments.verify {
                ", verified"
            } else {
                ""
            },
        );
        print_case(case, ms, remark);
        Ok(ms)
    }

    fn time_decode(&self, case: &str, path: &Path) -> Result<()> {
        let store = Arc::new(LocalFileSystem::new());
        let location = object_store::path::Path::from_filesystem_path(path)?;
        let object = self.runtime.block_on(store.head(&location))?;
        #[cfg(feature = "vortex")]
        if is_vortex(path) {
            let all = datafusion_cuda::internals::VortexSelection::of_file(store, object);
            return self.time_selection(case, self.runtime.block_on(all)?);
        }
        let metadata = ArrowReaderMetadata::load(&File::open(path)?, Default::default())?;
        self.time_selection(case, ParquetSelection::all(store, object, metadata))
    }

    fn time_selection<F: Format>(&self, case: &str, selection: Selection<F>) -> Result<()> {
        let device = Device::get_blocking(0)?;
        let rounds = self.runtime.block_on(Self::fetch(&device, selection))?;
        let threads = rayon::ThreadPoolBuilder::new()
            .num_threads(DECODING_THREADS)
            .build();
        let threads = threads.map_err(|error| exec_datafusion_err!("{error}"))?;
        let decode_round =
            |round: &F::Fetched| device.run_blocking(|s| round.decode(s, usize::MAX));
        let decode = |()| match &rounds[..] {
            [only] => Ok(vec![decode_round(only)?]),
            _ => threads.install(|| {
                rounds
                    .par_iter()
                    .with_max_len(1)
                    .map(decode_round)
                    .collect()
            }),
        };
        let batches: Vec<Vec<DeviceBatch>> = decode(())?;
        let sizes = batches
            .iter()
            .flatten()
            .map(|batch| self.runtime.block_on(arrow_bytes(batch)));
        let decoded = sizes.sum::<Result<f64>>()? / 1e6;
        drop(batches);
        device.take_memory_use();
        let ms = try_median_ms(|| Ok(()), decode)?;
        let peak = device.take_memory_use().peak / 1_000_000;
        print_case(
            case,
            ms,
            format!(
                "{decoded:.0} MB decoded at {:.0} GB/s, peak {peak} MB",
                decoded / ms
            ),
        );
        Ok(())
    }

    fn time_wait(&self, case: &str, path: &Path) -> Result<()> {
        let device = Device::get_blocking(0)?;
        let scan = || {
            self.runtime.block_on(self.scan_on_device(
                Through::Provider.session(false)?,
                path,
                Through::Provider,
            ))
        };
        let word = device.run_blocking(|stream| stream.alloc_zeroed(4))?;
        scan()?;
        let mut waits = std::thread::scope(|scope| {
            let (scanning, mut waits) = (scope.spawn(scan), Vec::new());
            while waits.is_empty() || !scanning.is_finished() {
                let start = Instant::now();
                device.run_blocking(|stream| stream.read::<u32>(&word))?;
                waits.push(start.elapsed().as_secs_f64() * 1e3);
            }
            scanning.join().expect("no panic").map(|_| waits)
        })?;
        waits.sort_by(f64::total_cmp);
        let [median, most] = [waits.len() / 2, waits.len() * 99 / 100].map(|rank| waits[rank]);
        let remark = format!(
            "of {}: median {median:.3} ms, 99% within {most:.3} ms",
            waits.len()
        );
        print_case(case, waits[waits.len() - 1], remark);
        Ok(())
    }

    /// The leaf of the plan that reads `path`.
    async fn plan(&self, ctx: &SessionContext, path: &Path) -> Result<Arc<dyn ExecutionPlan>> {
        let location = path.to_string_lossy();
        let mut frame = if is_vortex(path) {
            ctx.read_table(Arc::new(
                GpuTableProvider::try_new(&ctx.state(), location).await?,
            ))?
        } else {
            (ctx.read_parquet(location.as_ref(), ParquetReadOptions::default())).await?
        };
        if let Some(filter) = &self.arguments.filter {
            let predicate = frame.parse_sql_expr(filter)?;
            frame = frame.filter(predicate)?;
        }
        let mut plan = frame.create_physical_plan().await?;
        while let [child] = plan.children()[..] {
            plan = Arc::clone(child);
        }
        Ok(plan)
    }

    async fn scan_on_device(
        &self,
        ctx: SessionContext,
        path: &Path,
        through: Through,
    ) -> Result<(
        Vec<Vec<DeviceBatch>>,
        Arc<dyn ExecutionPlan>,
        SessionContext,
    )> {
        let plan = match through {
            Through::DataFrame => self.plan(&ctx, path).await?,
            Through::Provider => {
                let state = ctx.state();
                let table = GpuTableProvider::try_new(&state, &path.to_string_lossy()).await?;
                table.scan(&state, None, &[], None).await?
            }
        };
        let (true, context) = (plan.is::<GpuScanExec>(), ctx.task_ctx()) else {
            return Err(exec_datafusion_err!("the scan is not on the device"));
        };
        let start = |partition| execute_on_device(plan.as_ref(), partition, context.clone(), 0);
        let batches = in_tasks(&plan, |partition| Ok(start(partition)?.try_collect())).await?;
        Ok((batches, plan, ctx))
    }

    async fn scan_on_host(&self, ctx: SessionContext, path: &Path) -> Result<Vec<()>> {
        let plan = self.plan(&ctx, path).await?;
        let start = |partition| plan.execute(partition, ctx.task_ctx());
        in_tasks(&plan, |partition| {
            Ok(start(partition)?.try_for_each(async |_| Ok(())))
        })
        .await
    }

    /// The file's pages on the device, in the rounds that a scan would make.
    async fn fetch<F: Format>(
        device: &Arc<Device>,
        selection: Selection<F>,
    ) -> Result<Vec<F::Fetched>> {
        let decoder = DeviceDecoder::new(Arc::clone(device), 1, Default::default());
        let rounds = decoder.rounds(stream::iter([Ok(((), selection))]).boxed());
        let fetched = rounds.and_then(async |mut round| {
            let selection = round.remove(0).1;
            let opened = F::open(selection.clone()).await?;
            let fetch = move |stream: &Stream| {
                let located = F::locate(stream, vec![opened])?.remove(0);
                F::fetch(stream, vec![FormatPiece { located, selection }])
            };
            device.run(fetch).await
        });
        fetched.try_collect().await
    }
}

/// What `batch` takes in the file's own Arrow types, judged by its first rows.
async fn arrow_bytes(batch: &DeviceBatch) -> Result<f64> {
    let rows = batch.num_rows().min(8192);
    let sample: Vec<_> = batch.slice(0, rows).download(rows).try_collect().await?;
    let columns = sample.iter().flat_map(|sample| sample.columns());
    let bytes = columns.map(|column| column.to_data().get_slice_memory_size());
    Ok(bytes.sum::<Result<usize, _>>()? as f64 * batch.num_rows() as f64 / rows as f64)
}

/// Runs each of `plan`'s partitions as a task.
async fn in_tasks<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
    plan: &Arc<dyn ExecutionPlan>,
    start: impl Fn(usize) -> Result<F>,
) -> Result<Vec<T>> {
    let partitions = 0..plan.output_partitioning().partition_count();
    let tasks = partitions.map(|partition| Ok(SpawnedTask::spawn(start(partition)?)));
    let tasks: Vec<_> = tasks.collect::<Result<_>>()?;
    let outputs = try_join_all(tasks.into_iter().map(SpawnedTask::join_unwind)).await;
    outputs
        .map_err(|error| exec_datafusion_err!("{error}"))?
        .into_iter()
        .collect()
}
