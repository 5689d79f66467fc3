//! `GpuPartitionExec`, put in plans by hand and by the device rule.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use arrow::array::{AsArray, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Int64Type, SchemaRef};
use datafusion::common::exec_err;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::{col, lit};
use datafusion::physical_expr::{Partitioning, PhysicalSortExpr, RangePartitioning, SplitPoint};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::common::collect as read_all;
use datafusion::physical_plan::projection::{ProjectionExec, ProjectionExpr};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::{ExecutionPlan, collect, collect_partitioned};
use datafusion::prelude::SessionContext;
use datafusion_cuda::internals::execute_on_device;
use datafusion_cuda::{GpuPartitionExec, GpuPlanRule, WithGpu};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::support::*;
use crate::gpu;
use crate::random::{self, Shape};

type Plan = Arc<dyn ExecutionPlan>;
const BATCH_ROWS: i64 = 100;
/// Under this batch size, the pieces of a batch are large enough to be downloaded apart.
const SMALL_BATCH: usize = 10;

/// How a [`Counter`] goes on after its batches.
#[derive(Clone, Copy, Debug)]
enum Ending {
    Ends,
    Fails,
    Panics,
}

/// Batches of ascending numbers `n`, which counts how many were pulled.
#[derive(Debug)]
struct Counter {
    schema: SchemaRef,
    batches: i64,
    ending: Ending,
    pulled: Arc<AtomicUsize>,
}

impl PartitionStream for Counter {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (pulled, ending) = (Arc::clone(&self.pulled), self.ending);
        let batches = stream::iter(0..self.batches).map(move |index| {
            pulled.fetch_add(1, SeqCst);
            Ok(batch([(
                "n",
                integers(index * BATCH_ROWS..(index + 1) * BATCH_ROWS),
            )]))
        });
        let end = stream::iter([ending]).filter_map(async |ending| match ending {
            Ending::Ends => None,
            Ending::Fails => Some(exec_err!("the disk is on fire")),
            Ending::Panics => panic!("an input panics, as this test means it to"),
        });
        Box::pin(RecordBatchStreamAdapter::new(
            Arc::clone(&self.schema),
            batches.chain(end),
        ))
    }
}

/// An input with one partition for each of `endings`, and the batches pulled from them all.
fn counters(batches: i64, endings: &[Ending]) -> (Plan, Arc<AtomicUsize>) {
    let (schema, pulled) = (batch([("n", integers([0]))]).schema(), Arc::default());
    let counter = |ending: &Ending| {
        let (schema, pulled) = (Arc::clone(&schema), Arc::clone(&pulled));
        Arc::new(Counter {
            schema,
            batches,
            ending: *ending,
            pulled,
        }) as _
    };
    let partitions = endings.iter().map(counter).collect();
    let input = StreamingTableExec::try_new(schema, partitions, None, [], false, None);
    (Arc::new(input.unwrap()), pulled)
}

fn by_hash(input: &Plan, keys: &[&str], count: usize) -> Partitioning {
    let key = |name: &&str| col(name, &input.schema()).unwrap();
    Partitioning::Hash(keys.iter().map(key).collect(), count)
}

fn hashed(input: Plan, count: usize) -> Plan {
    let partitioning = by_hash(&input, &["n"], count);
    Arc::new(GpuPartitionExec::try_new(input, partitioning).unwrap())
}

fn context() -> Arc<TaskContext> {
    SessionContext::new_with_config(Side::Device.config().with_batch_size(SMALL_BATCH)).task_ctx()
}

fn outputs<const N: usize>(plan: &Plan) -> [SendableRecordBatchStream; N] {
    std::array::from_fn(|index| plan.execute(index, context()).unwrap())
}

fn numbers(batches: &[RecordBatch]) -> Vec<i64> {
    let of_batch = |batch: &RecordBatch| {
        batch
            .column(0)
            .as_primitive::<Int64Type>()
            .values()
            .to_vec()
    };
    batches.iter().flat_map(of_batch).collect()
}

/// Each output's rows, sorted.
async fn partitions(plan: Plan, context: Arc<TaskContext>) -> Vec<Vec<String>> {
    let outputs = collect_partitioned(plan, context).await.unwrap();
    (outputs
        .iter()
        .map(|batches| rows(batches).into_iter().sorted().collect()))
    .collect()
}

async fn assert_as_on_host(input: &Plan, keys: &[&str], context: impl Fn() -> Arc<TaskContext>) {
    let partitioning = by_hash(input, keys, 5);
    let fresh = || Arc::clone(input).reset_state().unwrap();
    let ours = GpuPartitionExec::try_new(fresh(), partitioning.clone()).unwrap();
    let stock = RepartitionExec::try_new(fresh(), partitioning).unwrap();
    let expected = partitions(Arc::new(stock), context()).await;
    assert!(
        partitions(Arc::new(ours), context()).await == expected,
        "by {keys:?}"
    );
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn scanned_keys_of_every_layout_go_where_the_host_sends_them() {
    use DataType::*;
    let rng = &mut random::seeded(0);
    let dictionary = |values| Dictionary(Box::new(Int32), Box::new(values));
    let types = [
        Int64,
        Utf8,
        LargeBinary,
        Utf8View,
        dictionary(Utf8),
        dictionary(Float64),
        Decimal128(9, 2),
        DataType::new_fixed_size_list(Int32, 2, true),
        DataType::new_list(Utf8, true),
        Struct(
            vec![
                Field::new("a", dictionary(Int64), true),
                Field::new("b", Binary, true),
            ]
            .into(),
        ),
    ];
    let field = |(index, data_type)| Field::new(format!("c{index}"), data_type, true);
    let fields = types.into_iter().enumerate().map(field).collect_vec();
    let folder = Folder::of(
        &random::batch(rng, &fields, 300, Shape::default()),
        paged(100, 50),
    );
    let ctx = Side::Device.session();
    run(
        &ctx,
        "set datafusion.execution.parquet.schema_force_view_types = false",
    )
    .await;
    create_table(&ctx, &folder.path("")).await.unwrap();
    let scan = run(&ctx, "select * from t").await.scans().remove(0);
    for field in &fields {
        assert_as_on_host(&scan, &[field.name()], || ctx.task_ctx()).await;
        assert_as_on_host(&scan, &["c0", field.name()], context).await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn auto_repartitions_on_the_host_when_the_device_does_not_start() {
    let (input, _) = counters(3, &[Ending::Ends; 2]);
    assert_as_on_host(&input, &["n"], || Side::Host.session().task_ctx()).await;
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn round_robin_deals_every_row_once_and_a_plan_runs_twice() {
    let (input, _) = counters(6, &[Ending::Ends]);
    let plan: Plan =
        Arc::new(GpuPartitionExec::try_new(input, Partitioning::RoundRobinBatch(4)).unwrap());
    for _ in 0..2 {
        let outputs = collect_partitioned(Arc::clone(&plan), context())
            .await
            .unwrap();
        let outputs = outputs.iter().map(|output| numbers(output)).collect_vec();
        assert!(
            outputs
                .iter()
                .all(|output| output.len() == 150 && output.is_sorted())
        );
        assert!(outputs.concat().into_iter().sorted().eq(0..600));
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn rows_without_columns_are_dealt_too() {
    let no_columns =
        ProjectionExec::try_new(Vec::<ProjectionExpr>::new(), counters(3, &[Ending::Ends]).0);
    let plan = GpuPartitionExec::try_new(
        Arc::new(no_columns.unwrap()),
        Partitioning::RoundRobinBatch(2),
    );
    let outputs = partitions(Arc::new(plan.unwrap()), Side::Device.session().task_ctx()).await;
    assert_eq!(outputs.iter().map(Vec::len).collect_vec(), [200, 100]);
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn late_outputs_wait_on_the_host_or_on_disk_and_keep_their_order() {
    let limits = [(usize::MAX, false), (2000, true)];
    for ((memory, spills), batch_size) in limits.into_iter().cartesian_product([SMALL_BATCH, 60]) {
        let runtime = RuntimeEnvBuilder::new()
            .with_memory_limit(memory, 1.0)
            .build_arc()
            .unwrap();
        let config = Side::Device.config().with_batch_size(batch_size);
        let context = SessionContext::new_with_config_rt(config, runtime).task_ctx();
        let plan = hashed(counters(20, &[Ending::Ends]).0, 3);
        let mut all = Vec::new();
        for index in 0..2 {
            let output = plan.execute(index, Arc::clone(&context)).unwrap();
            all.push(numbers(&read_all(output).await.unwrap()));
            assert!(context.memory_pool().reserved() > 0);
        }
        let on_device = execute_on_device(plan.as_ref(), 2, Arc::clone(&context), 0).unwrap();
        let last: Vec<_> = on_device
            .and_then(async |b| Ok(gpu::download(&b).await))
            .try_collect()
            .await
            .unwrap();
        all.push(numbers(&last));
        assert!(all.iter().all(|output| output.is_sorted()));
        assert!(all.concat().into_iter().sorted().eq(0..20 * BATCH_ROWS));
        assert_eq!(plan.metrics().unwrap().spill_count().unwrap() > 0, spills);
        assert_eq!(context.memory_pool().reserved(), 0);
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn inputs_are_pulled_on_demand_and_let_go_with_the_last_output() {
    let (input, pulled) = counters(i64::MAX, &[Ending::Ends; 2]);
    let handles = Arc::strong_count(&pulled);
    let [mut fast, mut slow, dropped] = outputs(&hashed(Arc::clone(&input), 3));
    drop(dropped);
    let rest = || tokio::time::sleep(Duration::from_millis(100));
    rest().await;
    assert_eq!(pulled.load(SeqCst), 0);

    slow.next().await.unwrap().unwrap();
    for _ in 0..10 {
        fast.next().await.unwrap().unwrap();
    }
    rest().await;
    // A piece comes as about four batches, one more is fetched ahead, and both inputs answer. Each
    // also has three more uploads under way.
    assert!((3..=8 + 2 * 3).contains(&pulled.load(SeqCst)), "{pulled:?}");
    drop(fast);
    for _ in 0..50 {
        slow.next().await.unwrap().unwrap();
    }
    drop(slow);
    while Arc::strong_count(&pulled) > handles {
        tokio::task::yield_now().await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn a_failed_input_fails_every_output() {
    for (ending, expected) in [
        (Ending::Fails, "on fire"),
        (Ending::Panics, "stopped before"),
    ] {
        for output in outputs::<3>(&hashed(counters(2, &[Ending::Ends, ending]).0, 3)) {
            assert_mentions(
                &read_all(output).await.unwrap_err().to_string(),
                &[expected],
            );
        }
    }
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
fn what_it_cannot_do_is_refused() {
    let (input, _) = counters(0, &[Ending::Ends]);
    for (partitioning, expected) in [
        (by_hash(&input, &["n"], 0), "1 to 65536 partitions, not 0"),
        (Partitioning::Hash(vec![lit(1)], 2), "hashes only columns"),
        (Partitioning::UnknownPartitioning(2), "cannot partition by"),
    ] {
        let error = GpuPartitionExec::try_new(Arc::clone(&input), partitioning).unwrap_err();
        assert_mentions(&error.to_string(), &[expected]);
    }
}

/// A session that joins by partitions, with each file of `t` sorted by `n`.
async fn joining(folder: &Folder) -> SessionContext {
    for file in 0..3 {
        let numbers = (file..3000).step_by(3);
        let texts = numbers
            .clone()
            .map(|n| format!("{n:0width$}", width = n as usize % 20));
        let texts = Arc::new(StringArray::from_iter_values(texts));
        folder.write(
            &format!("{file}.parquet"),
            &batch([("n", integers(numbers)), ("s", texts)]),
        );
    }
    let mut config = Side::Device.config();
    let optimizer = &mut config.options_mut().optimizer;
    optimizer.hash_join_single_partition_threshold = 0;
    optimizer.hash_join_single_partition_threshold_rows = 0;
    optimizer.enable_join_dynamic_filter_pushdown = true;
    let ctx = SessionContext::new_with_config(config).with_gpu().unwrap();
    let sql = format!(
        "create external table t stored as parquet with order (n) location '{}'",
        folder.path("")
    );
    run(&ctx, &sql).await;
    ctx
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn a_join_with_either_side_partitioned_on_the_host_loses_no_row() {
    let folder = Folder::new();
    let ctx = joining(&folder).await;
    for (keys, on_host) in ["a.n = b.n", "a.s = b.s", "a.s = b.s and a.n = b.n"]
        .into_iter()
        .cartesian_product(0..2)
    {
        // The device has no `gcd`, so the join is DataFusion's.
        let sql = format!("select a.n, b.n from t a join t b on {keys} and gcd(a.n, b.n) >= 0");
        let plan = ctx
            .sql(&sql)
            .await
            .unwrap()
            .create_physical_plan()
            .await
            .unwrap();
        let mut sides = 0..;
        let put_back = plan.transform_down(|node| {
            if !node.is::<GpuPartitionExec>() || sides.next() != Some(on_host) {
                return Ok(Transformed::no(node));
            }
            let (input, partitioning) = (
                Arc::clone(node.children()[0]),
                node.properties().partitioning.clone(),
            );
            Ok(Transformed::yes(Arc::new(RepartitionExec::try_new(
                input,
                partitioning,
            )?)))
        });
        let plan = put_back.unwrap().data;
        let batches = collect(Arc::clone(&plan), ctx.task_ctx()).await.unwrap();
        let ran = Ran { plan, batches };
        let nodes = [
            "mode=Partitioned",
            "GpuPartitionExec",
            "RepartitionExec",
            "DynamicFilter [ CASE hash_repartition",
        ];
        assert_mentions(&ran.explain(), &nodes);
        assert!(
            numbers(&ran.batches).into_iter().sorted().eq(0..3000),
            "{sql}"
        );
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn the_rule_leaves_what_keeps_order_splits_ranges_or_has_a_host_child() -> Result<()> {
    let folder = Folder::new();
    let ctx = joining(&folder).await;
    let scan = run(&ctx, "select * from t").await.scans().remove(0);
    let repartition =
        |input: &Plan, partitioning| RepartitionExec::try_new(Arc::clone(input), partitioning);
    let is_replaced = |node: RepartitionExec| -> Result<bool> {
        let config = ctx.copied_config();
        Ok(GpuPlanRule::new()
            .optimize(Arc::new(node), config.options())?
            .is::<GpuPartitionExec>())
    };
    assert!(is_replaced(repartition(&scan, by_hash(&scan, &["n"], 4))?)?);
    assert!(is_replaced(repartition(
        &scan,
        Partitioning::RoundRobinBatch(4)
    )?)?);

    let ordered = repartition(&scan, by_hash(&scan, &["n"], 4))?.with_preserve_order();
    assert!(ordered.preserve_order() && !is_replaced(ordered)?);
    let by_n = [PhysicalSortExpr::new_default(col("n", &scan.schema())?)].into();
    let split = SplitPoint::new(vec![1000_i64.into()]);
    let ranges = RangePartitioning::try_new(by_n, vec![split])?;
    assert!(!is_replaced(repartition(
        &scan,
        Partitioning::Range(ranges)
    )?)?);
    let (host, _) = counters(0, &[Ending::Ends]);
    assert!(!is_replaced(repartition(
        &host,
        by_hash(&host, &["n"], 4)
    )?)?);
    Ok(())
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn the_sample_query_prunes_scans_and_partitions() {
    let (folder, ctx) = (Folder::new(), Side::Device.session().enable_url_table());
    let script = ["sales.parquet", "returns.parquet"].iter().fold(
        include_str!("../../../sql/partitioned_join.sql").to_owned(),
        |script, file| script.replace(file, &folder.path(file)),
    );
    let mut plan = String::new();
    for statement in script.trim_end().split_terminator(';') {
        plan = answer(&ctx, statement).await;
    }
    let lines = plan.lines().collect_vec();
    let scan_of = |file| lines.iter().position(|line| line.contains(file)).unwrap();
    let (sales, returns) = (scan_of("sales.parquet"), scan_of("returns.parquet"));
    assert_mentions(
        lines[returns],
        &["GpuScanExec: decode=device", "row_groups_pruned=8"],
    );
    assert_mentions(
        lines[sales],
        &["GpuScanExec: decode=device", "bytes_to_host=0"],
    );
    assert_mentions(
        lines[sales - 1],
        &["GpuPartitionExec: partitioning=Hash", "output_rows=50.00 K"],
    );
}
