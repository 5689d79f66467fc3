//! Queries on worker processes, which listen on loopback.

#[path = "../../examples/tpch/workers.rs"]
mod processes;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{Float64Array, RecordBatch};
use arrow::datatypes::DataType;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::ParquetRowSelection;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::{Volatility, create_udf};
use datafusion::physical_plan::{ExecutionPlan, collect};
use datafusion::prelude::SessionContext;
use datafusion_cuda::{DeviceDataFrame, DeviceScan, GpuTableProvider, WithWorkers, serve_worker};
use futures::{StreamExt, TryStreamExt};
use parquet::arrow::arrow_reader::RowSelection;
use tokio::net::{TcpListener, TcpSocket};

use self::processes::{Worker, metrics};
use crate::gpu;
use crate::sql::support::*;
use crate::sql::tpch::{data, queries};

const SHELL: &str = env!("CARGO_BIN_EXE_datafusion-cuda");
/// DataFusion does not split a table of less than a batch.
const SPREAD: [&str; 2] = [
    "set distributed.file_scan_config_bytes_per_partition = 1",
    "set datafusion.execution.batch_size = 80",
];

/// Workers, and a coordinator without a GPU that spreads even the smallest table over them.
struct Cluster {
    workers: Vec<Worker>,
    ctx: SessionContext,
}

impl Cluster {
    async fn of(sides: &[Side]) -> Self {
        let start = |side: &Side| {
            let device = if *side == Side::Host {
                ABSENT_DEVICE
            } else {
                0
            };
            let set = format!("set gpu.device = {device}");
            let arguments = ["worker", "-q", "--listen", "127.0.0.1:0", "-c", &set];
            Worker::start(gpu::command(SHELL).args(arguments)).unwrap()
        };
        let workers: Vec<_> = sides.iter().map(start).collect();
        let ctx = coordinator(workers.iter().map(|worker| &worker.address)).await;
        Self { workers, ctx }
    }
}

async fn coordinator(addresses: impl IntoIterator<Item = impl AsRef<str>>) -> SessionContext {
    spreading(Side::Host.session().with_workers(addresses).unwrap()).await
}

async fn spreading(ctx: SessionContext) -> SessionContext {
    for statement in SPREAD {
        run(&ctx, statement).await;
    }
    ctx
}

/// A worker in this process, which serves `ctx`.
async fn serve(ctx: SessionContext) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move { serve_worker(&ctx, listener).await });
    address
}

/// `rows` rows in several row groups, of which `k` repeats, `n` has nulls and `x` has a NaN.
fn table(rows: i64) -> RecordBatch {
    let x = (0..rows).map(|id| if id == 77 { f64::NAN } else { id as f64 });
    batch([
        ("id", integers(0..rows)),
        ("k", integers((0..rows).map(|id| id % 7))),
        (
            "n",
            integers((0..rows).map(|id| (id % 7 > 1).then_some(id % 100))),
        ),
        ("x", Arc::new(Float64Array::from_iter_values(x))),
    ])
}

async fn with_table(ctx: &SessionContext, rows: i64) -> Folder {
    let folder = Folder::of(&table(rows), paged(rows as usize / 10, 1000));
    create_table(ctx, &folder.path("")).await.unwrap();
    folder
}

fn is_spread(plan: &Arc<dyn ExecutionPlan>) -> bool {
    plan.name() == "DistributedExec"
}

#[tokio::test]
async fn tpch_is_right_on_three_workers_that_use_their_devices() {
    let folder = Folder::new();
    let path = folder.path("");
    data::generate(Path::new(&path), 0.002).unwrap();
    let (cluster, stock) = (Cluster::of(&[Side::Device; 3]).await, stock());
    for ctx in [&cluster.ctx, &stock] {
        data::register(ctx, Path::new(&path)).await.unwrap();
    }
    run(&cluster.ctx, "set gpu.verify = true").await;
    for (number, sql) in (1..).zip(queries::QUERIES) {
        let outcome = queries::run(&cluster.ctx, sql).await.unwrap();
        let expected = queries::run(&stock, sql).await.unwrap();
        assert!(outcome.has_same_rows(&expected), "query {number}");

        let metrics = metrics(outcome.plan.unwrap()).await.unwrap();
        let mut used = vec!["bytes_transferred", "GpuScanExec"];
        used.extend((number != 2).then_some("GpuAggregateExec"));
        used.extend((number != 1 && number != 6).then_some("GpuHashJoinExec"));
        for name in used {
            assert!(metrics.get(name) > Some(&0), "query {number} has no {name}");
        }
        // Only those of the tables that the coordinator reads itself.
        assert_eq!(metrics["pages_decoded_on_host"], outcome.pages_on_host);
    }
}

#[tokio::test]
async fn a_large_file_is_spread_under_unions_and_grouping_sets() {
    let (cluster, stock) = (Cluster::of(&[Side::Device; 2]).await, stock());
    let folder = with_table(&cluster.ctx, 80_000).await;
    create_table(&stock, &folder.path("")).await.unwrap();
    // Such a file carries its footer to the planner, which must not keep it from the workers.
    assert!(std::fs::metadata(folder.path("0.parquet")).unwrap().len() > 1 << 20);
    run(&cluster.ctx, "set datafusion.execution.batch_size = 8192").await;
    for sql in [
        "select k, n, count(*) from t where id > 5 group by rollup (k, n)",
        "select k, sum(id) from (select k, id from t union all select n, k from t) group by k",
    ] {
        assert!(is_spread(
            &assert_same_rows(&cluster.ctx, &stock, sql).await.plan
        ));
    }
}

#[tokio::test]
async fn workers_with_and_without_a_gpu_mix() {
    let (cluster, stock) = (Cluster::of(&[Side::Device, Side::Host]).await, stock());
    let folder = with_table(&cluster.ctx, 3000).await;
    create_table(&stock, &folder.path("")).await.unwrap();
    let all = "count(*), count(n), sum(n), avg(n), avg(n / 2.0) filter (where n > 90), min(n), max(id), bool_or(n > 50),
               avg((n - 60)::decimal(9, 2)) a, sum(-n::decimal(30, 3)) s, sum(id) filter (where n < 5)";
    let mut totals = BTreeMap::<_, usize>::new();
    for sql in [
        &format!("select k, {all} from t group by k"),
        &format!("select {all} from t"),
        &format!("select {all} from t where id % 5000 = 4000"),
        &format!("select k, {all} from t where id % 5000 = 4000 group by k"),
        "select k, round(var(n), 3), count(distinct n), median(id) from t group by k",
        "select k, n, count(*) from t group by rollup (k, n)",
        "select a.id, b.id from t a left join t b on a.id = b.n * 40 order by 1, 2",
        "select id from t where id not in (select n from t where n > 3) and id < 200",
        "select a.id from t a join (select n from t where id % 5000 = 4000) b on a.id = b.n",
        "select id from t where id > (select max(id) - 3 from t)",
        "select count(*) from (select id from t limit 15) a join t b on a.id < b.id + 9999",
        "select sum(b.id) from (select id from t order by n, id limit 9) a join t b on a.id = b.n",
        "select k, sum(id) from t group by k union all select n, id from t where id < 9",
        "select id, rank() over (partition by k order by n, id) from t order by 2 desc, 1 limit 9",
    ] {
        let ran = assert_same_rows(&cluster.ctx, &stock, sql).await;
        assert!(is_spread(&ran.plan), "{sql}");
        for (name, sum) in metrics(ran.plan).await.unwrap() {
            *totals.entry(name).or_default() |= sum;
        }
    }
    assert!(totals["pages_decoded_on_device"] > 0 && totals["pages_decoded_on_host"] > 0);

    // Stock DataFusion prunes the NaN away.
    assert_eq!(
        answer(&cluster.ctx, "select id from t where x > 5000").await,
        "77"
    );
    let frame = cluster
        .ctx
        .sql("select k, count(*) from t group by k")
        .await
        .unwrap();
    let explained = rows(
        &frame
            .explain(false, false)
            .unwrap()
            .collect()
            .await
            .unwrap(),
    );
    assert_mentions(&explained.concat(), &["Stage 1", "NetworkShuffleExec"]);
    let analyzed = answer(&cluster.ctx, "explain analyze select sum(id) from t").await;
    assert_mentions(&analyzed, &["GpuAggregateExec", "pages_decoded_on_device"]);

    run(&cluster.ctx, "set gpu.mode = force").await;
    let error = error(&cluster.ctx, "select sum(id) from t").await;
    assert_mentions(
        &error,
        &[&cluster.workers[1].address, "force", "no GPU 1000"],
    );
}

#[tokio::test]
async fn a_worker_that_is_killed_gives_an_error() {
    for (victim, batches_read) in [(0, 1), (1, 20), (2, 0)] {
        let mut cluster = Cluster::of(&[Side::Device, Side::Host, Side::Host]).await;
        let _folder = with_table(&cluster.ctx, 3000).await;
        // Far more rows than the connections buffer.
        let sql = "select unnest(range(id, id + 20000)) from t";
        let frame = cluster.ctx.sql(sql).await.unwrap();
        let mut batches = frame.execute_stream().await.unwrap();
        for _ in 0..batches_read {
            batches.next().await.unwrap().unwrap();
        }
        let victim = &mut cluster.workers[victim];
        victim.process.kill().unwrap();
        victim.process.wait().unwrap();
        let error = batches.try_for_each(async |_| Ok(())).await.unwrap_err();
        assert_mentions(&error.to_string(), &[&victim.address]);
    }
}

#[tokio::test]
async fn a_task_that_panics_gives_an_error() {
    let fail = Arc::new(|_: &[_]| panic!("a bug"));
    let int = DataType::Int64;
    let function = create_udf("f", vec![int.clone()], int, Volatility::Volatile, fail);
    let worker = Side::Host.session();
    worker.register_udf(function.clone());
    let ctx = coordinator([serve(worker.clone()).await, serve(worker).await]).await;
    ctx.register_udf(function);
    let _folder = with_table(&ctx, 100).await;
    assert_mentions(&error(&ctx, "select f(id) from t").await, &["panicked"]);
}

#[tokio::test]
async fn workers_follow_the_coordinators_options_and_the_files_versions() {
    let worker = Side::Device.session();
    let ctx = coordinator([serve(worker.clone()).await, serve(worker).await]).await;
    let folder = with_table(&ctx, 100).await;
    run(&ctx, "set datafusion.execution.time_zone = '+05:00'").await;
    let ran = run(&ctx, "select to_timestamp(k)::text from t where id = 1").await;
    assert!(is_spread(&ran.plan));
    assert_mentions(&ran.rows()[0], &["+05:00"]);

    let frame = ctx.sql("select sum(id) from t").await.unwrap();
    let on_device = frame.clone().collect_on_device().await;
    assert_mentions(&on_device.unwrap_err().to_string(), &["no GPU 1000"]);
    let plan = frame.create_physical_plan().await.unwrap();
    folder.put("new", std::fs::read(folder.path("0.parquet")).unwrap());
    std::fs::rename(folder.path("new"), folder.path("0.parquet")).unwrap();
    let error = collect(plan, ctx.task_ctx()).await.unwrap_err();
    assert_mentions(&error.to_string(), &["0.parquet", "changed"]);
    assert_eq!(answer(&ctx, "select sum(id) from t").await, "4950");
}

#[cfg(feature = "vortex")]
#[tokio::test]
async fn workers_read_vortex() {
    let (worker, folder) = (Side::Device.session(), Folder::new());
    let ctx = coordinator([serve(worker.clone()).await, serve(worker).await]).await;
    for part in 0..4 {
        let path = folder.path(&format!("part={part}/0.vortex"));
        run(
            &ctx,
            &format!("copy (select value as id from range(100)) to '{path}'"),
        )
        .await;
    }
    let table = GpuTableProvider::try_new(&ctx.state(), folder.path("")).await;
    ctx.register_table("t", Arc::new(table.unwrap())).unwrap();
    let ran = run(&ctx, "select sum(id + 1), max(part) from t where id < 10").await;
    assert_eq!(ran.rows(), ["220,3"]);
    assert!(is_spread(&ran.plan));
    assert!(metrics(ran.plan).await.unwrap()["pages_decoded_on_device"] > 0);
}

#[tokio::test]
async fn what_would_be_wrong_on_workers_stays_at_home() {
    // Ports of our own that take no connection.
    let sockets = [(); 2].map(|()| TcpSocket::new_v4().unwrap());
    let closed = sockets.each_ref().map(|socket| {
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        socket.local_addr().unwrap().to_string()
    });
    let ctx = spreading(Side::Device.session().with_workers(&closed).unwrap()).await;
    let folder = with_table(&ctx, 100).await;
    let recursive = "with recursive r as (select 1 as at union all select max(id) from r join t on id = at + 1 where id < 4 having count(*) > 0) select sum(at) from r";
    let cases = [
        ("select sum(file_row_index()) from t", "4950"),
        (recursive, "6"),
        (
            "select id from t where id = (select id from t where id = 3)",
            "3",
        ),
    ];
    assert_answers(&ctx, &cases).await;
    // A small file is one partition, whose order a hash exchange keeps.
    let sorted = format!(
        "create external table sorted (id bigint) stored as parquet with order (id) location '{}'",
        folder.path("")
    );
    run(&ctx, &sorted).await;
    run(
        &ctx,
        "set datafusion.optimizer.repartition_file_min_size = 1000000",
    )
    .await;
    let sql = "select id from sorted group by id order by id limit 3";
    assert_eq!(answer(&ctx, sql).await, "0;1;2");
    let several = error(&ctx, "select id from t where id = (select k from t)").await;
    assert_mentions(&several, &["more than one row"]);

    let rows = RowSelection::from_consecutive_ranges(std::iter::once(5..8), 100);
    let file = PartitionedFile::from_path(folder.path("0.parquet")).unwrap();
    let files = vec![file.with_extension(ParquetRowSelection::new(rows))];
    let store = ObjectStoreUrl::local_filesystem();
    let scan = DeviceScan::of_files(&ctx, store, table(1).schema(), files).unwrap();
    let batches: Vec<_> = scan.execute().await.unwrap().try_collect().await.unwrap();
    assert_eq!(batches.iter().map(|it| it.num_rows()).sum::<usize>(), 3);

    let error = error(&ctx, "select sum(id) from t").await;
    assert_mentions(&error, &["The worker at 127.0.0.1:"]);
}

#[test]
fn bad_addresses_are_refused() {
    for address in [
        "",
        "host",
        "host:port",
        "https://host:1",
        "host:1/path",
        "host:70000",
    ] {
        let error = SessionContext::new().with_workers([address]).err().unwrap();
        assert_mentions(&error.to_string(), &["HOST:PORT"]);
    }
    assert!(SessionContext::new().with_workers([""; 0]).is_err());
    assert!(
        SessionContext::new()
            .with_workers(["a:80", " http://[::1]:7070/"])
            .is_ok()
    );
}

#[tokio::test]
async fn the_shell_coordinates() {
    let cluster = Cluster::of(&[Side::Device, Side::Host]).await;
    let folder = Folder::of(&table(100), paged(10, 10));
    let workers = format!(
        "{},{}",
        cluster.workers[0].address, cluster.workers[1].address
    );
    let sql = format!("select sum(id) from '{}'", folder.path(""));
    let mut shell = gpu::command(SHELL);
    shell
        .args(["-q", "--format", "csv", "--workers", &workers, "-c"])
        .args(SPREAD);
    let output = shell
        .args([&sql, &format!("explain {sql}")])
        .output()
        .unwrap();
    assert_mentions(
        &String::from_utf8_lossy(&output.stdout),
        &["4950", "Stage 1"],
    );

    let taken = ["worker", "--listen", &cluster.workers[0].address];
    let output = gpu::command(SHELL).args(taken).output().unwrap();
    assert_mentions(
        &String::from_utf8_lossy(&output.stderr),
        &["Cannot listen on"],
    );
    assert!(!output.status.success());
}
