//! Joins of every type, with and without keys.

use std::sync::Arc;

use datafusion::physical_plan::ExecutionPlan;
use futures::TryStreamExt;

use super::{Both, TINY_BATCHES};
use crate::sql::support::{assert_mentions, run};
use datafusion_cuda::internals::execute_on_device;

const OF_PAIRS: [&str; 4] = ["inner", "left", "right", "full"];

async fn every_type(both: &Both, left: &str, right: &str, on: &str) {
    for kind in OF_PAIRS {
        let sql = format!(
            "select l.id, l.phrase, l.b, r.id, r.s, r.d from {left} l {kind} join {right} r on {on}"
        );
        both.on_device(&sql).await;
    }
    let exists = format!("exists (select 1 from {right} r where {on})");
    for condition in [
        exists.clone(),
        format!("not {exists}"),
        format!("l.b or {exists}"),
    ] {
        both.on_device(&format!("select l.id, l.s from {left} l where {condition}"))
            .await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn every_type_with_either_side_built() {
    let both = Both::new(20, 200).await;
    for on in [
        "l.n = r.n",
        "l.id = r.id",
        "l.s = r.s and l.k = r.k and l.n < r.n",
    ] {
        every_type(&both, "t", "u", on).await;
        every_type(&both, "u", "m", on).await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn every_type_partitioned_and_with_an_empty_side() {
    let both = Both::new(21, 200).await;
    both.set("set datafusion.optimizer.hash_join_single_partition_threshold = 0")
        .await;
    both.set("set datafusion.optimizer.hash_join_single_partition_threshold_rows = 0")
        .await;
    let empty = "(select * from u where id + 1 < 0)";
    for (left, right) in [("t", "u"), ("t", empty), (empty, "t")] {
        every_type(&both, left, right, "l.n = r.n").await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn keys_of_every_kind() {
    let both = Both::new(22, 200).await;
    for on in [
        "l.edge = r.edge",
        "l.n is not distinct from r.n",
        "l.n + 1 = r.k",
        "l.phrase = r.phrase and l.b = r.b",
        "l.d = r.d",
    ] {
        both.on_device(&format!("select l.id, r.id from t l join u r on {on}"))
            .await;
    }
    both.on_device("select k, s from t intersect select k, s from u")
        .await;
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn not_in_knows_that_a_null_may_be_anything() {
    let both = Both::new(23, 200).await;
    for among in ["", "where n is not null", "where id + 1 < 0"] {
        let sql = format!("select id from t where n not in (select n from u {among})");
        assert_mentions(&both.on_device(&sql).await.explain(), &["null_aware"]);
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn joins_without_keys_and_scalar_subqueries() {
    let both = Both::new(24, 80).await;
    every_type(&both, "t", "u", "l.n > r.n + 150").await;
    both.on_device("select l.id, r.s from t l, u r").await;
    for among in ["", "where id + 1 < 0"] {
        both.on_device(&format!(
            "select id from t where x > (select avg(x) from u {among})"
        ))
        .await;
    }
    both.same_error("select id from t where x > (select x from u)")
        .await;
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn output_that_explodes_comes_in_bounded_batches() {
    let both = Both::new(25, 400).await;
    run(&both.ours, TINY_BATCHES).await;
    both.on_device("select l.id, r.id from t l full join u r on l.b = r.b and l.n < r.n")
        .await;
    let ran = both
        .on_device("select l.id, r.id from t l join u r on l.b = r.b")
        .await;
    let mut join: Arc<dyn ExecutionPlan> = ran.plan;
    while join.name() != "GpuHashJoinExec" {
        join = Arc::clone(join.children()[0]);
    }
    let batches = execute_on_device(join.as_ref(), 0, both.ours.task_ctx(), 0).unwrap();
    let sizes: Vec<_> = batches
        .map_ok(|b| b.num_rows())
        .try_collect()
        .await
        .unwrap();
    assert_eq!(sizes.iter().max(), Some(&1024));
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn the_build_side_prunes_the_probe_side() {
    let both = Both::new(26, 6000).await;
    run(&both.ours, "set gpu.cache_size = 0").await;
    let sql = "select t.id, t.s from t join (select id from u where id + 1 < 20) u on t.id = u.id";
    for exact in [false, true] {
        both.set(&format!(
            "set datafusion.execution.parquet.pushdown_filters = {exact}"
        ))
        .await;
        let pruned = both.on_device(sql).await.metric("pages_decoded_on_device");
        both.set("set datafusion.optimizer.enable_join_dynamic_filter_pushdown = false")
            .await;
        assert!(pruned < both.on_device(sql).await.metric("pages_decoded_on_device") / 2);
        both.set("set datafusion.optimizer.enable_join_dynamic_filter_pushdown = true")
            .await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn the_build_side_sifts_the_rows_of_scans_further_down() {
    let both = Both::new(27, 1200).await;
    for (key, few) in [("n", "id % 16 = 0"), ("phrase", "k = 1"), ("d", "true")] {
        let totals = format!("select {key}, count(*) c, sum(id) total from t group by {key}");
        for join in ["join", "left join", "left semi join", "left anti join"] {
            let few = format!("select id, {key} from u where {few}");
            let sql = format!("select * from ({few}) l {join} ({totals}) r on l.{key} = r.{key}");
            let ran = both.on_device(&sql).await;
            if join == "join" {
                assert!(ran.metric("rows_sifted_out") > 600, "{}", ran.explain());
            }
        }
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn no_row_is_sifted_out_that_an_operator_in_between_needs() {
    let both = Both::new(28, 600).await;
    let few = "select n from u where id % 12 = 0";
    for between in [
        "select n, id from t ORDER BY id limit 90",
        "select n, id from t ORDER BY n desc, id limit 400 offset 50",
        "select k as id, max(n) as n from t group by k, tiny",
        "select id as n, n as id from t",
        "select b.n, a.id from t a left join t b on a.id = b.id + 1",
        "select a.n, b.id from t a left join t b on a.n = b.id",
        "select a.n, b.n as id from t a full join t b on a.id = b.id + 7",
        "select coalesce(b.n, 0) n, a.id from t a left join t b on a.id = b.id + 1",
        "select a.n, a.id from t a where not exists (select 1 from t b where b.id = a.id + 1 and b.n < 0)",
        "select n, id from t where id not in (select n from t where n is not null)",
        "select n, (select count(*) from t b where b.k = a.k) id from t a",
    ] {
        for join in ["join", "left join", "left anti join"] {
            let sql = format!("select * from ({few}) l {join} ({between}) r on l.n = r.n");
            both.same_rows(&sql).await;
        }
    }
}
