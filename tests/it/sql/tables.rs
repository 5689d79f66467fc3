//! Tables work as in stock DataFusion, however they are made.

use std::fs;
use std::sync::Arc;

use arrow::array::{
    DurationMillisecondArray, DurationSecondArray, Int32Array, RecordBatch, StringArray,
};
use datafusion::physical_plan::collect;
use datafusion::prelude::SessionContext;
use datafusion_cuda::GpuTableProvider;
use futures::TryStreamExt;
use itertools::Itertools;

use super::store::{LOCATION, TestStore};
use super::support::*;
use crate::random;

on_both_sides!(
    every_way_to_register_gives_our_scan,
    queries_equal_stock,
    random_tables_of_every_type_equal_stock,
    files_may_differ_in_columns_and_types,
    files_stored_alike_may_differ_in_their_arrow_types,
    globs_and_single_files,
    a_declared_order_spares_the_sort,
    a_plan_runs_twice_and_one_partition_alone,
    inserted_rows_are_seen,
    added_and_removed_files_are_seen,
    a_replaced_file_of_the_same_size_and_time_is_seen,
);

/// Sessions that each have `location` as table `t`.
pub async fn every_way_to_register(side: Side, location: &str) -> [SessionContext; 4] {
    let [created, registered, read] = [(); 3].map(|()| side.session());
    create_table(&created, location).await.unwrap();
    (registered
        .register_parquet("t", location, Default::default())
        .await)
        .unwrap();
    let frame = read
        .read_parquet(location, Default::default())
        .await
        .unwrap();
    read.register_table("t", frame.into_view()).unwrap();

    let alone = SessionContext::new_with_config(side.config());
    let provider = GpuTableProvider::try_new(&alone.state(), location).await;
    alone
        .register_table("t", Arc::new(provider.unwrap()))
        .unwrap();
    [created, registered, read, alone]
}

fn numbered(ids: std::ops::Range<i64>) -> RecordBatch {
    let names = ids
        .clone()
        .map(|id| (id % 5 > 0).then(|| format!("name {}", id % 7)));
    batch([
        ("id", integers(ids.clone())),
        ("n", integers(ids.map(|id| (id % 3 > 0).then_some(id % 11)))),
        ("s", Arc::new(StringArray::from_iter(names))),
    ])
}

fn hive_table() -> Folder {
    let folder = Folder::new();
    for (file, part) in (0..).zip(["a", "a", "b", "c", "c"]) {
        let rows = numbered(file * 100..file * 100 + 100);
        folder.put(
            &format!("p={part}/{file}.parquet"),
            encode(&rows, paged(40, 10)),
        );
    }
    folder
}

async fn every_way_to_register_gives_our_scan(side: Side) {
    let folder = hive_table();
    for ctx in every_way_to_register(side, &folder.path("")).await {
        let ran = run(
            &ctx,
            "select sum(id + 1) from t where id between 110 and 119",
        )
        .await;
        assert_eq!(ran.rows(), ["1155"]);
        assert_eq!(ran.metric(side.pages_decoded()), 1, "{}", ran.explain());
        assert_mentions(&ran.explain(), &["predicate="]);
        // Under a device's aggregate, so small a scan has one partition.
        let alone = run(&ctx, "select id from t where id between 110 and 119").await;
        assert_mentions(&alone.explain(), &["3 groups"]);
    }
}

async fn queries_equal_stock(side: Side) {
    let queries = [
        "select * from t",
        "select s, id, id as again, p from t where n > 4",
        "select p, count(*) from t group by p",
        "select id * 2 + n, upper(s) from t where p = 'c' and s like '%3'",
        "select id from t where p = 'none'",
        "select count(*), count(n), min(id), max(s) from t",
        "select count(*) from (select id from t limit 130)",
        "select count(*) from (select id from t where n = 4 limit 7)",
        "select count(*) from (select 1 from t limit 7)",
        "select id, s from t order by id desc limit 5 offset 2",
        "select id, s from t order by n nulls first, id limit 9",
        "select a.id, b.s from t a join t b on a.id = b.n * 40 where b.id < 20",
        "select id from t where id > (select max(id) - 3 from t where n = 1)",
        "select id, file_row_index(), input_file_name() from t where id between 135 and 161",
        "with recursive r(i) as (select 0 union all select id + 1 from r join t on id = i \
         where i < 3) select * from r",
    ];
    let folder = hive_table();
    let (ours, stock) = (side.table(&folder).await, stock());
    let [.., alone] = every_way_to_register(side, &folder.path("")).await;
    create_table(&stock, &folder.path("")).await.unwrap();
    for sql in queries {
        assert_same_rows(&alone, &stock, sql).await;
    }
    let settings = [
        "execution.batch_size = 7",
        "execution.parquet.pushdown_filters = true",
        "execution.collect_statistics = false",
        "optimizer.preserve_file_partitions = 1",
    ];
    for setting in settings {
        run(&ours, &format!("set datafusion.{setting}")).await;
        for sql in queries {
            assert_same_rows(&ours, &stock, sql).await;
        }
    }
}

async fn random_tables_of_every_type_equal_stock(side: Side) {
    for seed in 0..12 {
        let rng = &mut random::seeded(seed);
        let fields = (0..6).map(|i| random::field(rng, &format!("c{i}"), i % 3));
        let fields = fields.collect_vec();
        let rows = random::batch(rng, &fields, 60, random::Shape::default());
        let folder = Folder::of(&rows, paged(40, 10));
        let (ours, stock) = (side.table(&folder).await, stock());
        create_table(&stock, &folder.path("")).await.unwrap();
        assert_same_rows(&ours, &stock, "select * from t").await;
        assert_same_rows(&ours, &stock, "select c5, c1 from t where c0 is not null").await;
    }
}

async fn files_may_differ_in_columns_and_types(side: Side) {
    let folder = Folder::new();
    let narrow = Arc::new(Int32Array::from(vec![3, 4]));
    folder.write(
        "0.parquet",
        &batch([("a", integers([1])), ("b", integers([10]))]),
    );
    folder.write(
        "1.parquet",
        &batch([("b", integers([20])), ("a", integers([2]))]),
    );
    folder.write("2.parquet", &batch([("a", narrow)]));
    folder.write("3.parquet", &batch([("a", integers([0; 0]))]));
    let ctx = side.session();
    let location = folder.path("");
    let create = "create external table t (a bigint, b bigint) stored as parquet location";
    run(&ctx, &format!("{create} '{location}'")).await;
    let cases = [
        ("select * from t order by a", "1,10;2,20;3,NULL;4,NULL"),
        ("select b from t order by b", "10;20;NULL;NULL"),
        ("select sum(a) from t where b is null", "7"),
        ("select min(a), max(a), count(b), min(b) from t", "1,4,2,10"),
        ("select a from t where a > 3", "4"),
    ];
    assert_answers(&ctx, &cases).await;
}

async fn files_stored_alike_may_differ_in_their_arrow_types(side: Side) {
    let (folder, ctx) = (Folder::new(), side.session());
    let seconds = batch([("d", Arc::new(DurationSecondArray::from(vec![1])) as _)]);
    let millis = batch([("d", Arc::new(DurationMillisecondArray::from(vec![1])) as _)]);
    folder.write("0.parquet", &millis);
    run(&ctx, "set datafusion.execution.target_partitions = 1").await;
    create_table(&ctx, &folder.path("")).await.unwrap();
    folder.write("1.parquet", &seconds);
    folder.write("2.parquet", &millis);
    let sum = answer(&ctx, "select sum(cast(d as bigint)) from t").await;
    assert_eq!(sum, "1002");
}

async fn globs_and_single_files(side: Side) {
    let folder = Folder::new();
    for (name, value) in [("a1", 1), ("a2", 2), ("b1", 4), ("it's é", 8)] {
        folder.write(
            &format!("{name}.parquet"),
            &batch([("a", integers([value]))]),
        );
    }
    for (location, sum) in [("a*.parquet", "3"), ("it's é.parquet", "8"), ("", "15")] {
        let ctx = side.session();
        create_table(&ctx, &folder.path(location)).await.unwrap();
        assert_eq!(answer(&ctx, "select sum(a) from t").await, sum);
    }
}

async fn a_declared_order_spares_the_sort(side: Side) {
    let folder = hive_table();
    let ctx = side.session();
    let location = folder.path("");
    let create =
        format!("create external table t stored as parquet with order (id) location '{location}'");
    run(&ctx, &create).await;
    for split in [false, true] {
        let set = format!("set datafusion.execution.split_file_groups_by_statistics = {split}");
        run(&ctx, &set).await;
        let ran = run(&ctx, "select id from t order by id").await;
        assert_eq!(ran.rows(), (0..500).map(|id| id.to_string()).collect_vec());
        assert!(!ran.explain().contains("SortExec"), "{}", ran.explain());
    }
    assert_eq!(
        answer(&ctx, "select id from t order by id limit 2").await,
        "0;1"
    );
}

async fn a_plan_runs_twice_and_one_partition_alone(side: Side) {
    let folder = hive_table();
    let ctx = side.table(&folder).await;
    let ran = run(&ctx, "select id from t").await;
    let again = collect(Arc::clone(&ran.plan), ctx.task_ctx())
        .await
        .unwrap();
    assert_eq!((ran.rows().len(), rows(&again).len()), (500, 500));

    let mut alone = Vec::new();
    for partition in 0..3 {
        let stream = ran.scans()[0].execute(partition, ctx.task_ctx()).unwrap();
        alone.push(rows(&stream.try_collect::<Vec<_>>().await.unwrap()).len());
    }
    assert_eq!(alone.iter().sum::<usize>(), 500, "{alone:?}");
}

async fn inserted_rows_are_seen(side: Side) {
    let folder = Folder::of(&batch([("a", integers([1]))]), defaults());
    let [created, .., alone] = every_way_to_register(side, &folder.path("")).await;
    run(&created, "insert into t select a + 1 from t").await;
    run(&alone, "insert into t values (10)").await;
    assert_eq!(
        answer(&created, "select a from t order by a").await,
        "1;2;10"
    );
}

async fn added_and_removed_files_are_seen(side: Side) {
    let folder = Folder::of(&batch([("a", integers([1]))]), defaults());
    let sessions = every_way_to_register(side, &folder.path("")).await;
    let assert_sum = async |sum| {
        for ctx in &sessions {
            assert_eq!(answer(ctx, "select sum(a) from t").await, sum);
        }
    };
    assert_sum("1").await;
    folder.write("1.parquet", &batch([("a", integers([2]))]));
    assert_sum("3").await;
    fs::remove_file(folder.path("0.parquet")).unwrap();
    assert_sum("2").await;
}

async fn a_replaced_file_of_the_same_size_and_time_is_seen(side: Side) {
    let ctx = side.session();
    let store = TestStore::register(&ctx);
    let file = |name, value| encode(&batch([(name, integers([value, value + 1]))]), defaults());
    assert_eq!(file("a", 1).len(), file("a", 5).len());
    store.write("0.parquet", file("a", 1)).await;
    create_table(&ctx, LOCATION).await.unwrap();
    assert_eq!(answer(&ctx, "select max(a) from t").await, "2");
    let planned = ctx.sql("select a from t").await.unwrap();
    let planned = planned.create_physical_plan().await.unwrap();

    store.write("0.parquet", file("a", 5)).await;
    let stale = collect(planned, ctx.task_ctx()).await.unwrap_err();
    assert_mentions(&stale.to_string(), &["0.parquet", "changed"]);
    let cases = [
        ("select max(a) from t", "6"),
        ("select a from t where a = 5", "5"),
    ];
    assert_answers(&ctx, &cases).await;

    store.write("0.parquet", file("b", 5)).await;
    let frame = ctx
        .read_parquet(LOCATION, Default::default())
        .await
        .unwrap();
    assert_eq!(frame.schema().field(0).name(), "b");
}
