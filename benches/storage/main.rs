//! Times queries over slow stores and over tables of growing size, and prints
//! `TABLE/QUERY/ENGINE<TAB>ms<TAB>remarks`. Arguments choose cases by a part of their names.
//!
//! A time runs from SQL text to the last row, in a session that has run the query before, with
//! `gpu.cache_size = 0`. The engine `auto` has the default options otherwise, `host` is the same
//! without a GPU, and `stock` is DataFusion alone.

#[allow(dead_code, reason = "only its latency and its counts are used")]
#[path = "../../tests/it/sql/store.rs"]
mod store;
#[path = "../support/mod.rs"]
mod support;
mod tables;

use std::cell::LazyCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use datafusion::common::Result;
use datafusion::physical_plan::{displayable, execute_stream};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::{Device, GpuMode, GpuOptions, WithGpu};
use futures::TryStreamExt;
use itertools::{Itertools, iproduct};
use tokio::runtime::Runtime;

use self::Engine::*;
use self::store::{LOCATION, TestStore};
use self::support::{Cases, print_case, try_median_ms};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const LATENCY: Duration = Duration::from_millis(30);
/// A file of 112 KB.
const SMALL_ROWS: usize = 2150;
/// A row group of 35 MB.
const GROUP_ROWS: usize = 1_000_000;

type Query = (&'static str, &'static str);

const ALL: Query = (
    "all-columns",
    "select sum(l_orderkey + l_partkey + l_suppkey + l_linenumber),
            sum(l_quantity + l_extendedprice + l_discount + l_tax),
            sum(octet_length(l_returnflag) + octet_length(l_linestatus) + octet_length(l_comment)
                + octet_length(l_shipinstruct) + octet_length(l_shipmode)),
            count(*) filter (where l_shipdate < l_commitdate and l_commitdate < l_receiptdate)
     from t",
);
const THREE: Query = (
    "three-columns",
    "select sum(l_orderkey), sum(l_tax), sum(octet_length(l_shipmode)) from t",
);
const ROWS: Query = ("rows-to-host", "select * from t");

#[derive(Clone, Copy, Debug, PartialEq)]
enum Engine {
    Stock,
    Auto,
    Host,
    Force,
    /// Forced, in two partitions, so that even a small file fills the pipeline.
    Streaming,
    /// Forced, with `gpu.direct_io`.
    Direct,
}

impl Engine {
    fn session(self) -> Result<SessionContext> {
        let (mut config, mut options) = (SessionConfig::new(), GpuOptions::default());
        (options.cache_size, options.direct_io) = (Some(0), self == Direct);
        match self {
            Stock => return Ok(SessionContext::new()),
            Auto => {}
            Host => options.device = 1000,
            Force | Streaming | Direct => options.mode = GpuMode::Force,
        }
        if self == Streaming {
            config = config.with_target_partitions(2);
        }
        SessionContext::new_with_config(config.with_option_extension(options)).with_gpu()
    }
}

/// So many files, each with a row group so many times.
struct Table<'a> {
    name: String,
    group: &'a dyn Fn() -> Result<Bytes>,
    files: usize,
    groups: usize,
    is_remote: bool,
}

struct Bench {
    cases: Cases,
    runtime: Runtime,
}

fn main() -> Result<()> {
    let bench = Bench {
        cases: Cases::from_arguments(),
        runtime: Runtime::new()?,
    };
    let large = LazyCell::new(|| tables::lineitem(GROUP_ROWS).expect("it is in memory"));
    let (large, small) = (&|| Ok(large.clone()), &|| tables::lineitem(SMALL_ROWS));
    let table = |name: String, group, files, groups| Table {
        is_remote: name.starts_with("remote"),
        name,
        group,
        files,
        groups,
    };
    for files in [1000, 10_000] {
        let table = table(format!("{files}-files"), small, files, 1);
        bench.time(&table, &[ALL, ROWS], &[Stock, Auto, Host])?;
    }
    for table in [
        table("remote-large".into(), large, 16, 4),
        table("remote-small".into(), small, 200, 1),
    ] {
        bench.time(&table, &[ALL, THREE], &[Stock, Auto, Host])?;
    }
    for (groups, engines) in [(12, &[Streaming, Direct][..]), (120, &[Streaming])] {
        let table = table(format!("{groups}M-rows"), large, 1, groups);
        bench.time(&table, &[ALL], engines)?;
    }
    let wide = [100, 1000].map(|columns| (columns, move || tables::wide(columns, 20_000)));
    for (columns, group) in &wide {
        let table = table(format!("{columns}-columns"), group, 1, 10);
        bench.time(&table, &[ROWS], &[Stock, Force])?;
    }
    Ok(())
}

impl Bench {
    fn time(&self, table: &Table, queries: &[Query], engines: &[Engine]) -> Result<()> {
        let cases = iproduct!(queries, engines).map(|((query, sql), engine)| {
            let engine_name = format!("{engine:?}").to_lowercase();
            (format!("{}/{query}/{engine_name}", table.name), sql, engine)
        });
        let cases = cases.filter(|case| self.cases.wants(&case.0)).collect_vec();
        if cases.is_empty() {
            return Ok(());
        }
        let (group, store) = ((table.group)()?, Arc::new(TestStore::default()));
        std::fs::create_dir_all("target")?;
        let folder = tempfile::tempdir_in("target")?;
        let mut location = format!("{}/", folder.path().display());
        if table.is_remote {
            let file = Bytes::from(tables::repeat(&group, table.groups, Vec::new())?);
            for name in (0..table.files).map(|index| format!("{index}.parquet")) {
                self.runtime.block_on(store.write(&name, file.clone()));
            }
            store.set_latency(LATENCY);
            location = LOCATION.into();
        } else {
            tables::write(folder.path(), &group, table.files, table.groups)?;
        }
        let megabytes = group.len() * table.files * table.groups / 1_000_000;
        for (case, sql, engine) in cases {
            let ctx = engine.session()?;
            ctx.register_object_store(&LOCATION.parse().expect("a URL"), store.clone());
            let create = format!("create external table t stored as parquet location '{location}'");
            self.runtime.block_on(ctx.sql(&create))?;
            let (ms, mut remark) = self.time_query(&ctx, sql, *engine, &store)?;
            if table.is_remote {
                let (reads, listings) = (store.take_reads().len(), store.take_listings());
                remark += &format!(", {reads} reads and {listings} listings");
            }
            print_case(&case, ms, format!("{megabytes} MB, {remark}"));
        }
        Ok(())
    }

    /// Leaves `store` with the counts of one run.
    fn time_query(
        &self,
        ctx: &SessionContext,
        sql: &str,
        engine: Engine,
        store: &TestStore,
    ) -> Result<(f64, String)> {
        let device = (!matches!(engine, Stock | Host)).then(|| Device::get_blocking(0));
        let (device, mut last) = (device.transpose()?, None);
        let run = async |ctx: &SessionContext| {
            let started = Instant::now();
            let plan = ctx.sql(sql).await?.create_physical_plan().await?;
            let planning = started.elapsed();
            let batches = execute_stream(Arc::clone(&plan), ctx.task_ctx())?;
            batches.try_for_each(async |_| Ok(())).await?;
            Result::<_>::Ok((plan, planning))
        };
        if engine == Auto {
            // `auto` would compile the query's kernels in the background.
            self.runtime.block_on(async {
                ctx.sql("set gpu.mode = force").await?;
                run(ctx).await?;
                ctx.sql("set gpu.mode = auto").await
            })?;
        }
        let reset = || {
            let _ = (store.take_reads(), store.take_listings());
            Ok(device.as_ref().map(|device| device.take_memory_use()))
        };
        let ms = try_median_ms(reset, |_| {
            Result::<_>::Ok(last.replace(self.runtime.block_on(run(ctx))?))
        })?;
        let (plan, planning) = last.expect("it has run");
        let mut remark = format!("planned in {:.1} ms", planning.as_secs_f64() * 1e3);
        let text = displayable(plan.as_ref()).indent(false).to_string();
        if let Some(device) = device.filter(|_| text.contains("decode=device")) {
            let peak = device.take_memory_use().peak / 1_000_000;
            remark += &format!(", peak {peak} MB on the device");
        }
        Ok((ms, remark))
    }
}
