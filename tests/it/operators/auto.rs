//! Where `auto` puts queries, over tables that are only planned and so can be of any size.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::stats::Precision;
use datafusion::common::{Result, Statistics};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionContext;

use crate::gpu;
use crate::sql::support::{
    Folder, Side, answer, assert_mentions, batch, create_table, encode, integers, paged, run,
};

/// One file of two integer columns, which does not exist.
#[derive(Debug)]
struct Imaginary {
    rows: usize,
    bytes: u64,
}

#[async_trait]
impl TableProvider for Imaginary {
    fn schema(&self) -> SchemaRef {
        let fields = ["a", "b"].map(|name| Field::new(name, DataType::Int64, false));
        Arc::new(Schema::new(fields.to_vec()))
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let statistics = Statistics::new_unknown(&self.schema());
        let source = Arc::new(ParquetSource::new(self.schema()));
        let config = FileScanConfigBuilder::new(ObjectStoreUrl::local_filesystem(), source)
            .with_file(PartitionedFile::new("absent.parquet", self.bytes))
            .with_statistics(statistics.with_num_rows(Precision::Exact(self.rows)))
            .with_projection_indices(projection.cloned())?;
        Ok(DataSourceExec::from_data_source(config.build()))
    }
}

async fn session() -> SessionContext {
    gpu::device();
    let ctx = Side::Device.session();
    for (name, rows, bytes) in [
        ("tiny", 10, 1_000),
        ("little", 10_000_000, 800_000),
        ("modest", 1_000_000, 10_000_000),
        ("large", 10_000_000, 1_000_000_000),
        ("huge", 10_000_000_000, 100_000_000_000),
    ] {
        (ctx.register_table(name, Arc::new(Imaginary { rows, bytes }))).unwrap();
    }
    run(&ctx, "set gpu.mode = auto").await;
    ctx
}

async fn plan(ctx: &SessionContext, sql: &str) -> String {
    answer(ctx, &format!("explain format indent {sql}")).await
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn a_small_table_goes_where_its_query_does() {
    let ctx = session().await;
    let alone = plan(&ctx, "select a, sum(b) from tiny group by a").await;
    assert_mentions(&alone, &["decode=host (too little is read for"]);
    let joined = plan(&ctx, "select sum(large.b) from tiny join large using (a)").await;
    assert_mentions(&joined, &["GpuAggregateExec", "GpuHashJoinExec"]);
    assert_eq!(joined.matches("decode=device").count(), 2);
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn a_filter_is_reason_enough_for_the_device() {
    let plan = plan(&session().await, "select b from large where a = 7").await;
    assert_mentions(&plan, &["GpuFilterExec"]);
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn rows_for_the_host_are_decoded_on_the_device_unless_few_may_be_wanted() {
    let ctx = session().await;
    assert_mentions(&plan(&ctx, "select * from large").await, &["decode=device"]);
    let first = plan(&ctx, "select * from large where a = 7 limit 3").await;
    assert_mentions(&first, &["decode=host", "as soon as it has enough"]);
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn a_scan_on_the_host_names_what_keeps_it_there() {
    let ctx = session().await;
    run(&ctx, "set datafusion.execution.target_partitions = 1").await;
    let plan = plan(&ctx, "select median(a) from little").await;
    assert_mentions(
        &plan,
        &["decode=host (decoding alone", "the aggregate median("],
    );
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn state_of_any_size_goes_to_a_device_that_has_some_memory() {
    let ctx = session().await;
    let cases = [
        ("select a, sum(b) from huge group by a", "GpuAggregateExec"),
        (
            "select * from huge l join huge r using (a)",
            "GpuHashJoinExec",
        ),
        ("select * from huge order by a", "GpuSortExec"),
    ];
    for (sql, node) in cases {
        assert_mentions(&plan(&ctx, sql).await, &[node]);
    }
    // No query runs with it, so the other tests' limit stays as it is.
    run(&ctx, "set gpu.memory_limit = '100M'").await;
    for (sql, _) in cases {
        assert_mentions(&plan(&ctx, sql).await, &["too little of the GPU's memory"]);
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn a_repeated_query_moves_to_the_device_once_its_kernels_are_compiled() {
    let ctx = session().await;
    let sql = "select max(a % b % a % b) from modest";
    assert_mentions(&plan(&ctx, sql).await, &["to pay for compiling"]);
    for _ in 0..6000 {
        if plan(&ctx, sql).await.contains("GpuAggregateExec") {
            return;
        }
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
    panic!("the kernels were never compiled");
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn a_query_that_statistics_cut_short_stays_on_the_host() {
    const ROWS: i64 = 1_000_000;
    let shuffled = (0..ROWS).map(|row| row * 7919 % ROWS);
    let rows = batch([("id", integers(0..ROWS)), ("n", integers(shuffled))]);
    let layout = paged(250_000, 2000).set_dictionary_enabled(false);
    let (folder, ctx) = (Folder::of(&rows, layout), session().await);
    run(&ctx, "set datafusion.execution.target_partitions = 1").await;
    create_table(&ctx, &folder.path("")).await.unwrap();
    for (sql, is_cut_short) in [
        ("select sum(n) from t where id = 300000", true),
        (
            "select sum(n) from t where id between 249000 and 251000",
            true,
        ),
        ("select sum(n) from t where id > 1000", false),
        (
            "select sum(id) from t where n between 400000 and 600000",
            false,
        ),
    ] {
        let plan = plan(&ctx, sql).await;
        assert_eq!(
            plan.contains("GPU to be faster"),
            is_cut_short,
            "{sql}\n{plan}"
        );
    }

    let layout = paged(5000, 5000).set_dictionary_enabled(false);
    folder.put("0.parquet", encode(&rows, layout));
    for (sql, is_cut_short) in [
        ("select * from t order by id desc limit 5", true),
        ("select * from t where n % 2 = 0 order by id limit 5", true),
        ("select * from t where id % 2 = 0 order by n limit 5", false),
        ("select * from t order by id + n limit 5", false),
    ] {
        let plan = plan(&ctx, sql).await;
        assert_eq!(
            plan.contains("GPU to be faster"),
            is_cut_short,
            "{sql}\n{plan}"
        );
    }
}

#[cfg(all(feature = "cli", target_os = "linux"))]
#[test]
fn a_new_process_weighs_compiling_every_kernel() {
    use std::os::unix::fs::FileExt;

    use crate::sql::shell::{binary, outcome};
    use crate::sql::support::defaults;

    // A second of one core's work by its size, which is a hole between its pages and its footer.
    let (folder, bytes) = (
        Folder::new(),
        encode(&batch([("a", integers([1]))]), defaults()),
    );
    folder.put("t.parquet", &bytes);
    let file = std::fs::File::options()
        .write(true)
        .open(folder.path("t.parquet"));
    file.unwrap().write_all_at(&bytes, 150_000_000).unwrap();
    let sql = format!(
        "explain format indent select sum(a) from '{}'",
        folder.path("t.parquet")
    );
    let plan = || {
        let cache = format!("XDG_CACHE_HOME={}", folder.path(""));
        let one_core = "DATAFUSION_EXECUTION_TARGET_PARTITIONS=1";
        outcome(gpu::command("env"), &[&cache, one_core, &binary()], &sql).1
    };
    assert_mentions(&plan(), &["to pay for starting"]);
    folder.put("datafusion-cuda/any.cubin", "");
    assert_mentions(&plan(), &["GpuAggregateExec"]);
}
