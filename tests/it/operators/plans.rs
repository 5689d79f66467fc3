//! What the rule puts on the device, and what it keeps of the plan's promises.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use arrow::datatypes::DataType;
use datafusion::common::resources_err;
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use datafusion::physical_plan::collect;

use super::{Both, total};
use crate::sql::support::{Folder, answer, assert_mentions, batch, integers, rows, run};

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn explain_says_why_a_node_is_on_the_host() {
    let both = Both::new(40, 200).await;
    for (sql, reason) in [
        (
            "select id from t where reverse(s) = 'A'",
            "FilterExec: the function reverse(Utf8View)",
        ),
        (
            "select id from t where exp(x) > 2",
            "FilterExec: the function exp(Float64)",
        ),
        (
            "select id from t where extract(hour from ts at time zone 'Europe/Oslo') = 2",
            "the time zone Europe/Oslo has no fixed offset",
        ),
        (
            "select k, median(n) from t group by k",
            "AggregateExec: the aggregate median(",
        ),
        (
            "select count(*) from t group by cube (k, b, n, s, x, d)",
            "over 32 grouping sets are not supported",
        ),
        (
            "select rank() over (ORDER BY id) from t",
            "WindowAggExec: it has no GPU counterpart",
        ),
    ] {
        both.same_rows(sql).await;
        let verbose = answer(&both.ours, &format!("explain format indent {sql}")).await;
        assert_mentions(&verbose, &["GpuToHostExec", reason]);
        let tree = answer(&both.ours, &format!("explain format tree {sql}")).await;
        assert_mentions(&tree, &["GpuToHostExec", "reason"]);
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn a_host_parent_gets_the_partitions_and_order_that_it_needs() {
    let both = Both::new(41, 300).await;
    both.set("set datafusion.optimizer.hash_join_single_partition_threshold = 0")
        .await;
    both.set("set datafusion.optimizer.hash_join_single_partition_threshold_rows = 0")
        .await;
    let counts = "(select n, count(*) as c from t group by n)";
    // Only an `order by` in lower case makes the rows' order count.
    for sql in [
        format!("select * from {counts} l join u r on l.n = r.n and reverse(r.s) > cast(l.c as text)"),
        format!("select n, median(c) from {counts} group by n"),
        format!("select n, sum(c) over (partition by n), rank() over (ORDER BY c, n) from {counts}"),
        format!("select n, sum(c) from (select * from {counts} union all select * from {counts}) group by n"),
        "select l.id, rank() over (partition by r.n ORDER BY l.id, r.id) from t l join u r on l.n = r.n".into(),
        "select * from (select 1 as z, id from t union all select 0, id from u) order by z, id".into(),
    ] {
        let ran = both.same_rows(&sql).await;
        assert_mentions(&ran.explain(), &["Gpu"]);
    }
    both.set("set datafusion.optimizer.prefer_hash_join = false")
        .await;
    let ran = both
        .same_rows(&format!(
            "select l.c, r.id from {counts} l join u r on l.n = r.n"
        ))
        .await;
    assert_mentions(
        &ran.explain(),
        &["SortMergeJoin", "GpuAggregateExec", "GpuSortExec"],
    );
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn an_order_that_no_sort_makes_is_kept() {
    let both = Both::new(42, 200).await;
    let folder = Folder::new();
    for file in 0..2 {
        let ids = (0..300).map(|row| 2 * row + file);
        let rows = batch([
            ("id", integers(ids.clone())),
            ("n", integers(ids.map(|id| id * 37 % 90))),
        ]);
        folder.write(&format!("{file}.parquet"), &rows);
    }
    for (name, path) in [("one", "0.parquet"), ("two", "")] {
        let path = folder.path(path);
        both.set(&format!(
            "create external table {name} (id bigint, n bigint) stored as parquet with order (id) location '{path}'"
        ))
        .await;
    }
    let few = "(select distinct n from u)";
    for partitions in [1, 3] {
        both.set(&format!(
            "set datafusion.execution.target_partitions = {partitions}"
        ))
        .await;
        for table in ["one", "two"] {
            for sql in [
                format!("select n + 1 from {table} where n > 5 order by id"),
                format!("select n from {table} where n > 5 order by id limit 9 offset 4"),
                format!("select id, sum(n) from {table} group by id order by id"),
                format!("select r.n from {few} l join {table} r on l.n = r.n order by r.id"),
                format!("select l.n from {few} l right join {table} r on l.n = r.n order by r.id"),
                format!(
                    "select l.n from {few} l right join {table} r on l.n = r.n order by r.id limit 20"
                ),
            ] {
                both.same_rows(&sql).await;
            }
        }
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn expressions_are_lifted_out_of_the_scan() {
    let both = Both::new(43, 300).await;
    both.set("set datafusion.execution.parquet.pushdown_filters = true")
        .await;
    let ran = both.on_device("select n + 1, s from t where k > 0").await;
    assert_mentions(&ran.explain(), &["GpuProjectionExec", "GpuFilterExec"]);
    both.on_device("select count(*) from (select n from t where k > 0 limit 7)")
        .await;
    both.same_rows("select reverse(s) from t where k > 0").await;
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn a_dynamic_filter_below_a_sort_does_not_reach_the_host() {
    let both = Both::new(46, 300).await;
    let sql = "select id, s from t where n in (select n from u where id < 9) order by id";
    let stock = run(&both.stock, sql).await.explain();
    assert_mentions(&stock, &["FilterExec: DynamicFilter"]);
    both.on_device(sql).await;
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn a_plan_runs_twice_and_inside_a_recursive_query() {
    let both = Both::new(44, 200).await;
    let ran = both
        .on_device("select t.k, count(*) from t join u using (n) group by 1 order by 1")
        .await;
    let again = collect(Arc::clone(&ran.plan), both.ours.task_ctx())
        .await
        .unwrap();
    assert_eq!(rows(&again), ran.rows());
    let recursive = "with recursive r as (select min(id) as id from u \
        union all select t.id + 40 from r join t using (id)) select * from r";
    assert_mentions(
        &both.same_rows(recursive).await.explain(),
        &["GpuHashJoinExec"],
    );
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn an_operator_that_runs_out_of_memory_starts_again_on_the_host() {
    let both = Both::new(45, 300).await;
    let fails = Arc::new(AtomicBool::new(false));
    for ctx in [&both.ours, &both.stock] {
        let fails = Arc::clone(&fails);
        let same = Arc::new(
            move |arguments: &[ColumnarValue]| match fails.swap(false, Relaxed) {
                true => resources_err!("out of memory"),
                false => Ok(arguments[0].clone()),
            },
        );
        let types = vec![DataType::Int64];
        ctx.register_udf(create_udf(
            "same",
            types,
            DataType::Int64,
            Volatility::Volatile,
            same,
        ));
    }
    let input = "(select * from t where same(n) > 0)";
    for sql in [
        format!("select k, count(*) from {input} group by k"),
        format!("select id from {input} order by s, id limit 9"),
        format!("select l.id, r.id from {input} l join u r on l.n = r.n"),
    ] {
        fails.store(true, Relaxed);
        let ran = both.same_rows(&sql).await;
        assert_eq!(total(ran.plan.as_ref(), "restarts_on_host"), 1, "{sql}");
    }
}
