//! Queries whose state is larger than the limit.

use std::path::Path;
use std::sync::Arc;

use arrow::array::{ListArray, StringArray};
use arrow::datatypes::Int64Type;
use datafusion::common::tree_node::TreeNode;
use datafusion::error::DataFusionError;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::{ExecutionPlan, collect};
use datafusion::prelude::SessionContext;
use datafusion_cuda::{GpuOptions, WithGpu};
use rand::Rng;

use super::{assert_all_freed, set_limit};
use crate::gpu;
use crate::operators::{Both, random_queries, total};
use crate::random::seeded;
use crate::sql::support::*;
use crate::sql::tpch::{data, queries};

mod alone {
    alone!(Any:
        tpch_gives_the_same_answers_within_a_tiny_limit,
        joins_of_every_type_go_in_turns,
        aggregates_and_sorts_go_in_turns,
        what_cannot_be_split_still_finishes,
        host_memory_is_counted_and_spills_to_disk,
        a_plan_that_spills_runs_twice_and_inside_a_recursive_query,
        random_queries_under_a_tiny_limit_equal_stock,
        a_limit_binds_other_sessions_until_its_own_drops_it,
    );
}

/// A few hundred rows of [`Both`]'s tables are too many for it.
const TINY_LIMIT: usize = 64 << 10;
/// The driver sets device memory aside in pieces of this size.
const GRANULE: usize = 32 << 20;

async fn limited(seed: u64, rows: usize) -> Both {
    let both = Both::new(seed, rows).await;
    set_limit(&both.ours, TINY_LIMIT).await;
    both
}

async fn assert_in_turns(both: &Both, sql: &str) -> Ran {
    let ran = both.on_device(sql).await;
    let turns = total(ran.plan.as_ref(), "turns");
    assert!(turns > 1, "{turns} turns in {sql}");
    ran
}

async fn tpch_gives_the_same_answers_within_a_tiny_limit() {
    const LIMIT: usize = 512 << 10;
    let folder = Folder::new();
    let path = folder.path("");
    data::generate(Path::new(&path), 0.002).unwrap();
    let (ours, stock, device) = (Side::Device.session(), stock(), gpu::device());
    for ctx in [&ours, &stock] {
        data::register(ctx, Path::new(&path)).await.unwrap();
    }
    run(&ours, "set gpu.verify = false").await;
    run(&ours, "set gpu.cache_size = 'auto'").await;
    set_limit(&ours, LIMIT).await;
    let mut spilled = Vec::new();
    for (number, sql) in (1..).zip(queries::QUERIES) {
        let expected = queries::run(&stock, sql).await.unwrap();
        let outcome = queries::run(&ours, sql).await.unwrap();
        assert!(outcome.has_same_rows(&expected), "query {number}");
        let plan = outcome.plan.unwrap();
        assert_eq!(
            total(plan.as_ref(), "restarts_on_host"),
            0,
            "query {number}"
        );
        spilled.extend((total(plan.as_ref(), "turns") > 1).then_some(number));
    }
    let memory = device.take_memory_use();
    println!("Queries {spilled:?} spilled: {memory:?}");
    assert!(!spilled.is_empty());
    assert!((LIMIT / 4..=LIMIT).contains(&memory.peak));
    assert!(memory.reserved_peak <= if gpu::is_emulated() { LIMIT } else { GRANULE });
}

async fn joins_of_every_type_go_in_turns() {
    let both = limited(1, 1200).await;
    let pairs = "select l.id, l.phrase, r.id, r.s from";
    for sql in [
        format!("{pairs} t l join t r on l.big = r.big and l.id = r.id"),
        format!("{pairs} t l left join m r on l.dt = r.dt and l.k > r.k"),
        format!("{pairs} t l right join t r on l.id = r.id + 100 and l.s = r.s"),
        format!("{pairs} m l full join t r on l.phrase = r.phrase and l.edge = r.edge"),
        format!("{pairs} t l join t r on (l.x is not distinct from r.x) and l.id < r.id"),
        "select id from t l where exists (select 1 from t r where l.d = r.d + 5)".into(),
        "select id from t l where not exists (select 1 from t r where l.x = r.x + 1)".into(),
        "select id from t l where k = 1 or exists (select 1 from t r where l.x = r.x + 1)".into(),
    ] {
        assert_in_turns(&both, &sql).await;
    }

    let lists = (0..2000).map(|row| Some((0..row % 4).map(Some)));
    let lists = Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(lists));
    let rows = batch([("id", integers(0..2000)), ("items", lists)]);
    let folder = Folder::of(&rows, paged(250, 250));
    for ctx in [&both.ours, &both.stock] {
        (ctx.register_parquet("nested", folder.path(""), Default::default())
            .await)
            .unwrap();
    }
    assert_in_turns(&both, "select phrase, items from t join nested using (id)").await;
    assert_all_freed(&gpu::device(), &both.ours).await;
}

async fn aggregates_and_sorts_go_in_turns() {
    let both = limited(2, 1500).await;
    for sql in [
        "select dt, count(*), sum(x), min(phrase), avg(d) from t group by dt",
        "select phrase, edge, max(n), count(distinct k), count(distinct s) from m group by 1, 2",
        "select id, phrase from t order by phrase desc, id",
        "select id, edge from m order by edge nulls first, b desc, id",
        "select k from t order by k",
        "select arrow_cast(phrase, 'Dictionary(Int16, Utf8)') p, id from m order by p, id",
        "select id, s from t order by n + 1, id limit 1100 offset 30",
    ] {
        assert_in_turns(&both, sql).await;
    }
    // Few groups or a small limit keep the state small, however long the input.
    for sql in [
        "select k, sum(n) from t group by k",
        "select id from t order by x, id limit 5",
    ] {
        assert_eq!(total(both.on_device(sql).await.plan.as_ref(), "turns"), 0);
    }
    assert_all_freed(&gpu::device(), &both.ours).await;
}

/// A session whose host memory is `bytes`, with or without a disk.
async fn short_of_host_memory(both: &Both, bytes: usize, disk: DiskManagerMode) -> SessionContext {
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(bytes, 1.0);
    let runtime = runtime.with_disk_manager_builder(DiskManagerBuilder::default().with_mode(disk));
    let options = both
        .ours
        .copied_config()
        .options()
        .extensions
        .get::<GpuOptions>()
        .cloned();
    let config = stock_config().with_option_extension(options.unwrap());
    let ctx = SessionContext::new_with_config_rt(config, runtime.build_arc().unwrap());
    both.register(&ctx).await;
    ctx.with_gpu().unwrap()
}

async fn what_cannot_be_split_still_finishes() {
    let both = limited(3, 1200).await;
    let text = StringArray::from_iter_values((0..3000).map(|row| format!("{row:>30}")));
    let skewed = batch([("n", integers([7; 3000])), ("text", Arc::new(text))]);
    let huge = StringArray::from_iter_values(["a".into(), "b".repeat(3 * TINY_LIMIT)]);
    let huge = batch([("text", Arc::new(huge))]);
    let folders = [(&skewed, 250), (&huge, 1)].map(|(rows, n)| Folder::of(rows, paged(n, n)));
    let register = async |ctx: &SessionContext| {
        for (name, folder) in ["skewed", "huge"].into_iter().zip(&folders) {
            (ctx.register_parquet(name, folder.path(""), Default::default())
                .await)
                .unwrap();
        }
    };
    register(&both.ours).await;
    register(&both.stock).await;
    both.set("set datafusion.optimizer.join_reordering = false")
        .await;

    let one_key = "select text, id from skewed join t using (n)";
    gpu::device().take_memory_use();
    both.on_device(one_key).await;
    assert!(gpu::device().take_memory_use().overflowed > TINY_LIMIT);
    for sql in [
        "select text from huge where text like '%b' or text = 'a'",
        "select count(*) from skewed, u where length(text) > u.n + 120",
        "select id from t where id not in (select n from u where n > 0)",
        "select count(distinct id), count(distinct phrase) from t",
        "select r.id from m l join (select * from t order by id limit 900) r using (id) order by 1",
    ] {
        both.same_rows(sql).await;
    }

    let short = short_of_host_memory(&both, 1 << 10, DiskManagerMode::Disabled).await;
    register(&short).await;
    let failure = try_run(&short, one_key).await.err().unwrap();
    let is_exhausted = matches!(failure.find_root(), DataFusionError::ResourcesExhausted(_));
    assert!(is_exhausted, "{failure}");
    assert_all_freed(&gpu::device(), &short).await;
}

async fn host_memory_is_counted_and_spills_to_disk() {
    const LIMIT: usize = 1 << 20;
    let rows = 12_000;
    let text =
        StringArray::from_iter_values((0..rows).map(|row| format!("{:>40}", row * 7 % rows)));
    let table = batch([("id", integers(0..rows)), ("text", Arc::new(text))]);
    let folder = Folder::of(&table, paged(250, 250));
    let both = Both::new(4, 10).await;
    set_limit(&both.ours, LIMIT).await;
    let ours = short_of_host_memory(&both, 256 << 10, DiskManagerMode::OsTmpDirectory).await;
    for ctx in [&ours, &both.stock] {
        (ctx.register_parquet("w", folder.path(""), Default::default())
            .await)
            .unwrap();
    }
    for sql in [
        "select id, text from w order by text",
        "select text, sum(id) from w group by text",
        "select l.text, r.text from w l join w r on l.id = r.id + 1",
    ] {
        let ran = assert_same_rows(&ours, &both.stock, sql).await;
        let has_spilled = |plan: &Arc<dyn ExecutionPlan>| {
            let ours = plan.name().starts_with("Gpu").then(|| plan.metrics());
            Ok(ours.flatten().and_then(|all| all.spilled_rows()) > Some(0))
        };
        assert!(ran.plan.exists(has_spilled).unwrap(), "{sql}");
        assert_eq!(total(ran.plan.as_ref(), "restarts_on_host"), 0, "{sql}");
    }
    assert_all_freed(&gpu::device(), &ours).await;
}

async fn a_plan_that_spills_runs_twice_and_inside_a_recursive_query() {
    let both = limited(5, 1200).await;
    let sql = "select l.phrase, count(*) from t l join t r using (id) group by 1 order by 1";
    let ran = assert_in_turns(&both, sql).await;
    let again = collect(Arc::clone(&ran.plan), both.ours.task_ctx()).await;
    assert_eq!(rows(&again.unwrap()), ran.rows());
    let recursive = "with recursive r as (select id, 0 as depth from t union all \
        select t.id, depth + 1 from r join t on r.id = t.id + 1 where depth < 2) select * from r";
    gpu::device().take_memory_use();
    let ran = both.same_rows(recursive).await;
    assert_mentions(&ran.explain(), &["GpuHashJoinExec"]);
    assert!(gpu::device().take_memory_use().peak <= TINY_LIMIT);
    drop(ran);
    assert_all_freed(&gpu::device(), &both.ours).await;
}

async fn random_queries_under_a_tiny_limit_equal_stock() {
    let mut spilled = 0;
    for seed in random_queries::seeds() {
        let mut rng = seeded(seed);
        let both = Both::new(seed, rng.random_range(200..500)).await;
        let limit = rng.random_range(TINY_LIMIT / 8..TINY_LIMIT / 2);
        set_limit(&both.ours, limit).await;
        gpu::device().take_memory_use();
        for sql in random_queries::queries(rng).take(8) {
            if try_run(&both.stock, &sql).await.is_ok() {
                let ran = both.same_rows(&sql).await;
                spilled += usize::from(total(ran.plan.as_ref(), "turns") > 1);
            }
        }
        assert!(gpu::device().take_memory_use().peak <= limit);
        assert_all_freed(&gpu::device(), &both.ours).await;
    }
    println!("{spilled} queries spilled");
    assert!(spilled >= random_queries::seeds().count());
}

async fn a_limit_binds_other_sessions_until_its_own_drops_it() {
    let (first, second) = (Both::new(6, 20).await, Both::new(6, 20).await);
    let limit_of = async |both: &Both| {
        both.on_device("select sum(n) from t").await;
        gpu::device().memory_limit()
    };
    let memory = gpu::device().attributes().memory;
    assert!(limit_of(&second).await < memory / 10 * 9);
    set_limit(&first.ours, 8 << 20).await;
    assert_eq!(
        [limit_of(&first).await, limit_of(&second).await],
        [8 << 20; 2]
    );
    run(&first.ours, "set gpu.memory_limit = 'auto'").await;
    assert!(limit_of(&first).await > 64 << 20);
}
