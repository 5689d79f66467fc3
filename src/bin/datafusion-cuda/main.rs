//! The `datafusion-cuda` shell: datafusion-cli's, with the GPU on.

mod cluster;
mod file_tables;
mod stores;

use std::io::{IsTerminal, read_to_string, stdin};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser};
use datafusion::catalog::DynamicFileCatalog;
use datafusion::common::config::ConfigOptions;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::ExplainFormat;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cli::catalog::DynamicObjectStoreCatalog;
use datafusion_cli::exec::{exec_from_commands, exec_from_repl};
use datafusion_cli::functions::ParquetMetadataFunc;
use datafusion_cli::object_storage::StdinCarriesCommands;
use datafusion_cli::print_format::PrintFormat;
use datafusion_cli::print_options::{MaxRows, PrintOptions};
use datafusion_cuda::WithGpu;

use self::cluster::Role;
use self::file_tables::FileTables;
use self::stores::{Shell, Stores};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// How many rows of a table the prompt shows, unless told otherwise.
const PROMPT_ROWS: usize = 40;

/// SQL over Parquet and Vortex files, on an NVIDIA GPU.
///
/// Runs each -c and -f in the order given, and stops at the first error. With neither, runs the
/// SQL on standard input, or prompts for it.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true)]
struct Args {
    /// SQL to run
    #[arg(short, long, global = true, num_args = 1.., value_name = "SQL")]
    command: Vec<String>,
    /// Files of SQL to run
    #[arg(short, long, global = true, num_args = 1..)]
    file: Vec<PathBuf>,
    /// Print results only
    #[arg(short, long, global = true)]
    quiet: bool,
    /// How to print results
    #[arg(long, value_enum, default_value_t = PrintFormat::Table)]
    format: PrintFormat,
    /// The most rows to show in the table format, or "inf" [default: 40 at the prompt, else inf]
    #[arg(long)]
    maxrows: Option<MaxRows>,
    /// The most host memory for DataFusion's operators, such as 10G
    #[arg(short, long, global = true, value_name = "SIZE", value_parser = parse_size)]
    memory_limit: Option<usize>,
    /// Spread large queries over these workers
    #[arg(long, value_name = "HOST:PORT,...", value_delimiter = ',')]
    workers: Vec<String>,
    #[command(subcommand)]
    role: Option<Role>,
}

fn parse_size(size: &str) -> Result<usize> {
    SessionContext::parse_capacity_limit("--memory-limit", &size.to_uppercase())
}

#[tokio::main]
async fn main() -> ExitCode {
    let log = env_logger::Env::default().default_filter_or("datafusion_cuda=warn");
    env_logger::init_from_env(log);
    let failed = match Args::command().try_get_matches() {
        Ok(matches) => run(&matches).await.map_err(|e| eprintln!("{e}")).is_err(),
        Err(usage) => usage.print().is_err() || usage.use_stderr(),
    };
    ExitCode::from(u8::from(failed))
}

async fn run(matches: &ArgMatches) -> Result<()> {
    let mut args = Args::from_arg_matches(matches).map_err(external)?;
    let role = args.role.take();
    let reads_stdin = role.is_none() && args.command.is_empty() && args.file.is_empty();
    let prompts = reads_stdin && stdin().is_terminal();
    let shell = session(&args, reads_stdin).await?;
    let mut print = PrintOptions {
        format: args.format,
        quiet: args.quiet,
        // datafusion-cli would cut every format short, and say so only under a table.
        maxrows: match (args.format, args.maxrows) {
            (PrintFormat::Table | PrintFormat::Automatic, Some(rows)) => rows,
            (PrintFormat::Table | PrintFormat::Automatic, None) if prompts => {
                MaxRows::Limited(PROMPT_ROWS)
            }
            _ => MaxRows::Unlimited,
        },
        color: prompts,
        instrumented_registry: Arc::default(),
    };
    if prompts {
        if !args.quiet {
            println!("datafusion-cuda {}", env!("CARGO_PKG_VERSION"));
        }
        return exec_from_repl(&shell, &mut print).await.map_err(external);
    }
    let scripts = match reads_stdin {
        true => vec![read_to_string(stdin())?],
        false => scripts(args, matches)?,
    };
    exec_from_commands(&shell, scripts, &print).await?;
    match role {
        Some(Role::Worker { listen }) => cluster::serve(&shell.ctx, listen).await,
        None => Ok(()),
    }
}

/// The text of each `-c` and `-f`, in the order of the command line.
fn scripts(args: Args, matches: &ArgMatches) -> Result<Vec<String>> {
    let places = |name| matches.indices_of(name).into_iter().flatten();
    let mut scripts: Vec<_> = places("command").zip(args.command).collect();
    for (place, path) in places("file").zip(args.file) {
        let text = std::fs::read_to_string(&path)
            .map_err(|error| exec_datafusion_err!("Cannot read '{}': {error}", path.display()))?;
        // A `#!` line becomes a comment, which keeps the line numbers in errors right.
        let comment = if text.starts_with("#!") { "--" } else { "" };
        scripts.push((place, format!("{comment}{text}")));
    }
    scripts.sort();
    Ok(scripts.into_iter().map(|(_, text)| text).collect())
}

async fn session(args: &Args, reads_stdin: bool) -> Result<Shell> {
    let mut options = ConfigOptions::from_env()?;
    if std::env::var_os("DATAFUSION_EXPLAIN_FORMAT").is_none() {
        options.explain.format = ExplainFormat::Tree;
    }
    if std::env::var_os("DATAFUSION_FORMAT_NULL").is_none() {
        options.format.null = "NULL".into();
    }
    let mut config = SessionConfig::from(options).with_information_schema(true);
    if reads_stdin {
        config.set_extension(Arc::new(StdinCarriesCommands));
    }
    let stores = Arc::new(Stores::default());
    let mut runtime = RuntimeEnvBuilder::new().with_object_store_registry(stores.clone());
    if let Some(bytes) = args.memory_limit {
        runtime = runtime.with_memory_limit(bytes, 1.0);
    }
    let mut ctx = SessionContext::new_with_config_rt(config, runtime.build_arc()?).with_gpu()?;
    if !args.workers.is_empty() {
        ctx = cluster::coordinate(ctx, &args.workers)?;
    }
    ctx.refresh_catalogs().await?;
    ctx.register_udtf("parquet_metadata", Arc::new(ParquetMetadataFunc {}));

    let catalogs = Arc::clone(ctx.state().catalog_list());
    let tables = FileTables::new(&ctx, Arc::clone(&stores));
    let catalogs = DynamicFileCatalog::new(catalogs, Arc::new(tables));
    let catalogs = DynamicObjectStoreCatalog::new(Arc::new(catalogs), ctx.state_weak_ref());
    ctx.register_catalog_list(Arc::new(catalogs));
    Ok(Shell { ctx, stores })
}

fn external(error: impl std::error::Error + Send + Sync + 'static) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}
