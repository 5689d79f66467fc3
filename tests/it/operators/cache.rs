//! The device cache: what it saves, and that no history of queries or of files shows in a result.

use std::sync::Arc;

use arrow::array::{ArrayRef, Decimal128Array, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::prelude::{ParquetReadOptions, SessionContext};
use itertools::Itertools;
use object_store::memory::InMemory;
use object_store::{ObjectStoreExt, path::Path};
use rand::prelude::*;

use super::{Both, TINY_BATCHES, assert_on_device};
use crate::random::seeded;
use crate::sql::support::{
    Folder, Side, answer, assert_same_rows, batch, create_table, defaults, encode, integers, paged,
    run, stock,
};

/// Verifies what the cache serves, and codes the strings of even small blocks.
async fn caching_session() -> SessionContext {
    let ctx = Side::Device.session();
    run(&ctx, "set gpu.cache_size = 'auto'").await;
    run(&ctx, "set datafusion.execution.batch_size = 4").await;
    ctx
}

/// Ascending `id`s from `first`, beside columns whose widths and words differ from file to file.
fn rows(rng: &mut StdRng, first: i64, count: usize) -> RecordBatch {
    let (shift, words) = (rng.random_range(0..64), *[1, 3, 300].choose(rng).unwrap());
    let mut some = |value: &dyn Fn(i64) -> i64| {
        let values = (0..count).map(|_| rng.random_bool(0.9).then(|| value(rng.random())));
        values.collect_vec()
    };
    let numbers = some(&|any| any >> shift);
    let cents = some(&|any| any >> shift).into_iter();
    let cents = Decimal128Array::from_iter(cents.map(|it| it.map(i128::from)));
    let strings = some(&|any| any.rem_euclid(words)).into_iter();
    let strings = strings.map(|it| it.map(|it| format!("{it:>0$}", it as usize % 3 * 9)));
    batch([
        ("id", integers(first..first + count as i64)),
        ("n", integers(numbers)),
        (
            "d",
            Arc::new(cents.with_precision_and_scale(22, 2).unwrap()),
        ),
        ("s", Arc::new(StringArray::from_iter(strings))),
    ])
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn only_the_columns_and_rows_that_are_missing_cross_the_link() {
    let folder = Folder::of(&rows(&mut seeded(1), 0, 1000), paged(100, 100));
    let ctx = caching_session().await;
    create_table(&ctx, &folder.path("")).await.unwrap();
    for (sql, pages, values) in [
        ("select sum(id) from t where id between 300 and 499", 2, 0),
        ("select sum(id) from t", 8, 200),
        ("select sum(id) from t", 0, 1000),
        ("select s, sum(id) from t group by s", 10, 1000),
        ("select id, s from t where id >= 900", 0, 200),
        ("select s from t limit 5", 0, 5),
    ] {
        let ran = run(&ctx, sql).await;
        assert_eq!(ran.metric("pages_decoded_on_device"), pages, "{sql}");
        assert_eq!(ran.metric("bytes_to_device") == 0, pages == 0, "{sql}");
        assert!(ran.metric("values_from_cache") >= values, "{sql}");
    }

    let other = caching_session().await;
    create_table(&other, &folder.path("")).await.unwrap();
    let sql = "select sum(id) from t";
    assert_eq!(run(&other, sql).await.metric("bytes_to_device"), 0);
    // Only the session that put them there takes them out.
    for (session, is_kept) in [(&other, true), (&ctx, false)] {
        run(session, "set gpu.cache_size = 0").await;
        assert_eq!(run(session, sql).await.metric("values_from_cache"), 0);
        run(session, "set gpu.cache_size = 'auto'").await;
        assert_eq!(
            run(session, sql).await.metric("values_from_cache") > 0,
            is_kept
        );
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn any_sequence_of_reads_and_writes_equals_a_fresh_session() {
    let mut served = 0;
    for seed in 0..if crate::gpu::is_emulated() { 2 } else { 12 } {
        let (rng, folder) = (&mut seeded(seed), Folder::new());
        let write = |rng: &mut StdRng, file: i64| {
            let (count, group) = (rng.random_range(1..400), rng.random_range(40..200));
            let bytes = encode(&rows(rng, file * 400, count), paged(group, 20));
            folder.put(&format!("{file}.parquet"), bytes);
        };
        (0..3).for_each(|file| write(rng, file));
        let ctx = caching_session().await;
        create_table(&ctx, &folder.path("")).await.unwrap();
        for _ in 0..40 {
            let file = rng.random_range(1..5);
            match rng.random_range(0..12) {
                0 | 1 => write(rng, file),
                2 => drop(std::fs::remove_file(
                    folder.path(&format!("{file}.parquet")),
                )),
                3 => drop(run(&ctx, &format!("select * from t limit {}", file * 33)).await),
                _ => {}
            }
            let (low, len) = (rng.random_range(0..1600), rng.random_range(0..700));
            let filters = [
                "true".into(),
                format!("id between {low} and {}", low + len),
                format!("id < {len} or id > {low}"),
                "s like '%1'".into(),
            ];
            let queries = [
                "select * from t where ?",
                "select id, d from t where ? order by id desc limit 7",
                "select s, count(*), sum(d), min(n) from t where ? group by s",
                "select n, reverse(s) from t where ?",
                "select count(*), sum(u.d) from (select n from t where ?) v join t u using (n)",
            ];
            let sql = (queries.choose(rng).unwrap()).replace('?', filters.choose(rng).unwrap());
            let fresh = stock();
            create_table(&fresh, &folder.path("")).await.unwrap();
            let ran = assert_same_rows(&ctx, &fresh, &sql).await;
            served += usize::from(!ran.scans().is_empty() && ran.metric("values_from_cache") > 0);
        }
    }
    assert!(served > 40, "only {served} queries used the cache");
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn one_path_in_two_stores_is_two_files() {
    let url = "memory://bucket".parse().unwrap();
    let ctx = caching_session().await;
    let mut stores = Vec::new();
    for value in [1, 2, 3] {
        let (store, file) = (Arc::new(InMemory::new()), batch([("n", integers([value]))]));
        let path = Path::from("t/0.parquet");
        (store.put(&path, encode(&file, defaults()).into()).await).unwrap();
        stores.push(store);
    }
    for (turn, (store, value)) in stores.iter().zip(1..).cycle().take(6).enumerate() {
        ctx.register_object_store(&url, store.clone());
        run(&ctx, "drop table if exists t").await;
        create_table(&ctx, "memory://bucket/t/").await.unwrap();
        let ran = run(&ctx, "select sum(n) from t").await;
        assert_eq!(ran.rows(), [value.to_string()]);
        assert_eq!(ran.metric("values_from_cache"), turn / 3);
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn one_file_under_two_schemas_is_read_as_each() {
    let words: ArrayRef = Arc::new(StringArray::from(vec!["a"; 50]));
    let file = batch([
        ("a", integers(0..50)),
        ("b", integers(50..100)),
        ("s", words),
    ]);
    let folder = Folder::of(&file, defaults());
    let ctx = caching_session().await;
    let schemas = [
        [("a", DataType::Int64), ("s", DataType::Utf8View)],
        [("b", DataType::Int64), ("s", DataType::Utf8)],
        [("a", DataType::Float64), ("s", DataType::LargeUtf8)],
    ];
    let expected = ["1225,Utf8View", "3725,Utf8", "1225.0,LargeUtf8"];
    for (columns, expected) in schemas.iter().zip(expected).cycle().take(6) {
        let fields = columns.clone().map(|(name, of)| Field::new(name, of, true));
        let schema = Schema::new(fields.to_vec());
        let options = ParquetReadOptions::default().schema(&schema);
        ctx.deregister_table("t").unwrap();
        (ctx.register_parquet("t", folder.path(""), options).await).unwrap();
        let sql = format!(
            "select sum({}), arrow_typeof(s) from t group by s",
            columns[0].0
        );
        assert_eq!(answer(&ctx, &sql).await, expected);
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn operators_take_coded_strings_and_narrow_integers() {
    let both = Both::new(50, 900).await;
    both.set(TINY_BATCHES).await;
    for sql in [
        "select s, k, b, count(*), sum(d), max(s), min(dt) from t group by s, k, b",
        "select id, substr(s, 2), coalesce(s, phrase) from t where s like '%e%' or s < 'a'",
        "select id from t where s in ('a', 'é') or s is null or length(s) > 12",
        "select id from t where (s = 'ab') is not true and not starts_with(s, 'the')",
        "select t.id, u.s, u.d from t join u on t.s = u.s and t.n = u.n",
        "select t.id, m.s from t join m on t.d = m.d and t.k = m.k",
        "select s, d, id from t order by s desc, d, id",
        "select id, row_number() over (partition by s, n ORDER BY id) from t",
        "select id, row_number() over (partition by d ORDER BY id) from t",
    ] {
        both.same_rows(sql).await;
        let ran = both.same_rows(sql).await;
        assert_eq!(ran.metric("pages_decoded_on_device"), 0, "{sql}");
        if !sql.contains(" over ") {
            assert_on_device(&ran, sql);
        }
    }
}
