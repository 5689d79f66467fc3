//! What is pruned is not read, and what matches is never pruned.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::*;
use arrow::compute::concat_batches;
use arrow::datatypes::Int64Type;
use bytes::Bytes;
use datafusion::prelude::SessionContext;
use itertools::Itertools;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader};
use parquet::file::properties::{EnabledStatistics, WriterPropertiesBuilder};
use rand::Rng;
use rand::seq::IndexedRandom;

use super::store::{LOCATION, TestStore};
use super::support::*;

on_both_sides!(
    pruned_files_are_not_read,
    pruned_row_groups_are_not_read,
    bloom_filters_prune_row_groups,
    pruned_pages_are_not_read,
    pages_are_pruned_beside_nested_columns,
    one_field_of_a_struct_reads_only_its_leaves,
    a_limit_reads_only_the_first_pages,
    the_first_rows_in_an_order_are_read_from_the_row_groups_that_must_hold_them,
    floats_prune_where_nan_cannot_match,
    a_join_prunes_its_probe_side,
    a_footer_is_read_once_and_indexes_only_when_of_use,
    random_predicates_equal_the_table_in_memory,
);

const PAGE_ROWS: i64 = 20_000;
const GROUP_ROWS: i64 = 3 * PAGE_ROWS;
const ROWS: i64 = 3 * GROUP_ROWS;

/// Plain pages of 160 KB.
fn large_pages() -> WriterPropertiesBuilder {
    paged(GROUP_ROWS as usize, PAGE_ROWS as usize).set_dictionary_enabled(false)
}

/// A table of one file in a store that counts.
struct Counted {
    ctx: SessionContext,
    store: Arc<TestStore>,
    footer: ParquetMetaData,
}

impl Counted {
    async fn new(side: Side, rows: &RecordBatch, properties: WriterPropertiesBuilder) -> Self {
        let ctx = side.exact_session();
        // The check reads everything a second time.
        run(&ctx, "set gpu.verify = false").await;
        let store = TestStore::register(&ctx);
        let file = encode(rows, properties);
        let reader = ParquetMetaDataReader::new().with_page_index_policy(PageIndexPolicy::Optional);
        let footer = reader.parse_and_finish(&Bytes::from(file.clone())).unwrap();
        store.write("0.parquet", file).await;
        create_table(&ctx, LOCATION).await.unwrap();
        store.take_reads();
        Self { ctx, store, footer }
    }

    async fn of_ids(side: Side) -> Self {
        let rows = batch([("id", integers(0..ROWS)), ("v", integers(1..ROWS + 1))]);
        Self::new(side, &rows, large_pages()).await
    }

    /// The row group, leaf and number of each page of which any byte was read since the last call.
    fn pages_read(&self) -> Vec<(usize, usize, usize)> {
        let reads = self.store.take_reads();
        let was_read = |page: Range<u64>| {
            (reads.iter()).any(|(_, read)| read.start < page.end && page.start < read.end)
        };
        let mut pages = Vec::new();
        for (group, chunks) in self.footer.offset_index().unwrap().iter().enumerate() {
            for (leaf, chunk) in chunks.iter().enumerate() {
                let read = chunk.page_locations().iter().positions(|page| {
                    let start = page.offset as u64;
                    was_read(start..start + page.compressed_page_size as u64)
                });
                pages.extend(read.map(|page| (group, leaf, page)));
            }
        }
        pages
    }
}

/// Checks that `ran` decoded `count` pages of integers, and sent little else to the device.
fn assert_decoded(side: Side, ran: &Ran, count: usize) {
    assert_eq!(ran.metric(side.pages_decoded()), count);
    let bytes = count * PAGE_ROWS as usize * size_of::<i64>();
    let expected = match side {
        Side::Host => 0..1,
        Side::Device => bytes..bytes + bytes / 4,
    };
    let sent = ran.metric("bytes_to_device");
    assert!(expected.contains(&sent), "{sent} bytes, not {expected:?}");
}

async fn pruned_files_are_not_read(side: Side) {
    let table = Counted::of_ids(side).await;
    let other = batch([("id", integers([-1, -2])), ("v", integers([7, 8]))]);
    table
        .store
        .write("1.parquet", encode(&other, defaults()))
        .await;
    let ran = run(&table.ctx, "select sum(v) from t where id < 0").await;
    assert_eq!(ran.rows(), ["15"]);
    assert!(ran.metric("files_pruned") >= 1);
    let reads = table.store.take_reads();
    assert!(reads.iter().all(|(path, _)| path.as_ref() == "t/1.parquet"));
}

async fn the_first_rows_in_an_order_are_read_from_the_row_groups_that_must_hold_them(side: Side) {
    // The first and the last of the three row groups have two values each.
    let is_known = |row: &i64| row / GROUP_ROWS == 1 || row % GROUP_ROWS < 2;
    let sparse = (0..ROWS).map(|row| Some(row).filter(is_known));
    let rows = batch([("id", integers(0..ROWS)), ("v", integers(sparse))]);
    let (folder, stock) = (Folder::of(&rows, large_pages()), stock());
    let ours = side.table(&folder).await;
    create_table(&stock, &folder.path("")).await.unwrap();
    for (rest, bound) in [
        ("order by id desc limit 3", Some("id@0 >= 120000")),
        ("order by id limit 2 offset 59999", Some("id@0 <= 119999")),
        ("order by v limit 2", Some("v@1 <= 1 ")),
        ("order by v limit 3", Some("v@1 <= 119999")),
        (
            "order by v desc, id limit 9",
            Some("v@1 >= 60000 OR v@1 IS NULL"),
        ),
        ("order by v, id limit 60003", None),
        ("where id % 2 = 5 or id = 7 order by id desc limit 3", None),
        ("order by -id limit 3", None),
    ] {
        let sql = format!("select id, v from t {rest}");
        let plan = assert_same_rows(&ours, &stock, &sql).await.explain();
        let predicate = plan.split(" predicate=").last().unwrap();
        let before_filter = predicate.split("DynamicFilter").next().unwrap();
        match bound {
            Some(bound) => assert_mentions(before_filter, &[bound]),
            None => assert!(
                !before_filter.contains("<=") && !before_filter.contains(">="),
                "{plan}"
            ),
        }
    }
}

async fn pruned_row_groups_are_not_read(side: Side) {
    let table = Counted::of_ids(side).await;
    let sql = format!("select count(*) from t where id >= {GROUP_ROWS} and id < 2 * {GROUP_ROWS}");
    let ran = run(&table.ctx, &sql).await;
    assert_eq!(ran.rows(), [GROUP_ROWS.to_string()]);
    assert_eq!(ran.metric("row_groups_pruned"), 2);
    assert_eq!(table.pages_read(), [(1, 0, 0), (1, 0, 1), (1, 0, 2)]);
    assert_decoded(side, &ran, 3);
}

async fn bloom_filters_prune_row_groups(side: Side) {
    // Each row group spans the whole range, so only its filter tells it apart.
    let ids = (0..ROWS).map(|row| row % GROUP_ROWS * 3 + row / GROUP_ROWS);
    let properties = large_pages().set_bloom_filter_fpp(0.001);
    let table = Counted::new(side, &batch([("id", integers(ids))]), properties).await;
    let ran = run(&table.ctx, "select id from t where id in (302, 305)").await;
    assert_eq!(ran.rows(), ["302", "305"]);
    assert_eq!(ran.metric("row_groups_pruned"), 2);
    assert_eq!(table.pages_read(), [(2, 0, 0)]);
    assert_decoded(side, &ran, 1);
}

async fn pruned_pages_are_not_read(side: Side) {
    let table = Counted::of_ids(side).await;
    let ran = run(
        &table.ctx,
        "select v from t where id = 60005 or id = 100005",
    )
    .await;
    assert_eq!(
        ran.rows().iter().sorted().collect_vec(),
        ["100006", "60006"]
    );
    assert_eq!(ran.metric("pages_pruned"), 2);
    assert_eq!(
        table.pages_read(),
        [(1, 0, 0), (1, 0, 2), (1, 1, 0), (1, 1, 2)]
    );
    assert_decoded(side, &ran, 4);
}

fn nested() -> RecordBatch {
    let lists = (0..ROWS).map(|id| Some([Some(id), Some(-id)]));
    let inner = StructArray::from(batch([
        ("c", integers(0..ROWS)),
        ("d", integers(1..ROWS + 1)),
    ]));
    let outer = batch([("a", integers(0..ROWS)), ("b", Arc::new(inner))]);
    batch([
        (
            "l",
            Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(lists)),
        ),
        ("s", Arc::new(StructArray::from(outer))),
        ("id", integers(0..ROWS)),
    ])
}

async fn pages_are_pruned_beside_nested_columns(side: Side) {
    let table = Counted::new(side, &nested(), large_pages()).await;
    let ran = run(&table.ctx, "select l, s from t where id = 25000").await;
    assert_eq!(
        ran.rows(),
        ["[25000, -25000],{a: 25000, b: {c: 25000, d: 25001}}"]
    );
    assert_eq!(
        table.pages_read(),
        (0..5).map(|leaf| (0, leaf, 1)).collect_vec()
    );
    assert_eq!(ran.metric("pages_pruned"), 10);
}

async fn one_field_of_a_struct_reads_only_its_leaves(side: Side) {
    let table = Counted::new(side, &nested(), large_pages()).await;
    let queries = [
        ("select max(s['b']['d']) from t", "180000", vec![3]),
        ("select count(s['b']) from t", "180000", vec![2, 3]),
        (
            "select s['a'] from t where s['b']['d'] = 8",
            "7",
            vec![1, 3],
        ),
    ];
    for (sql, expected, leaves) in queries {
        assert_eq!(answer(&table.ctx, sql).await, expected);
        let read = table.pages_read().into_iter().map(|(_, leaf, _)| leaf);
        assert_eq!(read.sorted().dedup().collect_vec(), leaves, "{sql}");
    }
}

async fn a_limit_reads_only_the_first_pages(side: Side) {
    let table = Counted::of_ids(side).await;
    run(&table.ctx, "set datafusion.execution.target_partitions = 1").await;
    assert_eq!(answer(&table.ctx, "select v from t limit 2").await, "1;2");
    assert_eq!(table.pages_read(), [(0, 1, 0)]);
}

async fn floats_prune_where_nan_cannot_match(side: Side) {
    let x = Float64Array::from_iter_values((0..ROWS).map(|row| row as f64));
    let table = Counted::new(side, &batch([("x", Arc::new(x))]), large_pages()).await;
    let sql = "select count(*) from t where x between 70000 and 70009";
    assert_eq!(answer(&table.ctx, sql).await, "10");
    assert_eq!(table.pages_read(), [(1, 0, 0)]);
}

async fn a_join_prunes_its_probe_side(side: Side) {
    let table = Counted::of_ids(side).await;
    let sql = "select v from (values (130000), (130001)) k(id) join t using (id) order by v";
    assert_eq!(answer(&table.ctx, sql).await, "130001;130002");
    assert_eq!(table.pages_read(), [(2, 0, 0), (2, 1, 0)]);
}

#[tokio::test]
async fn a_top_k_reads_the_best_row_group_first_and_prunes_the_rest() {
    let table = Counted::of_ids(Side::Host).await;
    run(&table.ctx, "set datafusion.execution.target_partitions = 1").await;
    let ran = run(&table.ctx, "select id from t order by id desc limit 1").await;
    assert_eq!(ran.rows(), ["179999"]);
    assert_eq!(ran.metric("row_groups_pruned"), 2);
}

async fn a_footer_is_read_once_and_indexes_only_when_of_use(side: Side) {
    let table = Counted::of_ids(side).await;
    run(
        &table.ctx,
        "set datafusion.execution.collect_statistics = false",
    )
    .await;
    let caches = &table.ctx.runtime_env().cache_manager;
    caches.get_file_metadata_cache().clear();
    let index = table.footer.row_group(0).column(0).column_index_offset();
    let metadata_reads = || {
        let reads = table.store.take_reads().into_iter();
        reads
            .filter(|(_, read)| read.end > index.unwrap() as u64)
            .count()
    };
    run(&table.ctx, "select sum(v) from t where id % 2 = 0").await;
    assert_eq!(metadata_reads(), 1, "the footer, for three partitions");
    run(&table.ctx, "select sum(v) from t where id <> 5").await;
    assert_eq!(metadata_reads(), 1, "the page index");
    run(&table.ctx, "select sum(v) from t where id <> 6").await;
    assert_eq!(metadata_reads(), 0);
}

async fn random_predicates_equal_the_table_in_memory(side: Side) {
    let mut rng = crate::random::seeded(2);
    let (ours, oracle) = (side.session(), stock());
    let folder = Folder::new();
    let mut files = Vec::new();
    let statistics = [
        EnabledStatistics::Page,
        EnabledStatistics::Chunk,
        EnabledStatistics::None,
    ];
    for (file, statistics) in (0..).zip(statistics) {
        // Values drift, so that zones differ, and runs of nulls fill whole pages.
        let mut drift = || {
            let values =
                (0..96).map(|row: i64| (file * 8 + row / 4 - 16 + rng.random_range(0..3), row));
            values
                .map(|(v, row)| (row / 8 % 5 != 3).then_some(v))
                .collect_vec()
        };
        let odd = [f64::NAN, -f64::NAN, -0.0, f64::INFINITY];
        let x = drift().into_iter().enumerate();
        let x = x.map(|(row, v)| {
            v.map(|v| {
                if row % 13 == 0 {
                    odd[row % 4]
                } else {
                    v as f64
                }
            })
        });
        let s = drift().into_iter().map(|v| v.map(|v| format!("{v}")));
        let (x, s) = (Float64Array::from_iter(x), StringViewArray::from_iter(s));
        let rows = batch([
            ("i", integers(drift())),
            ("x", Arc::new(x)),
            ("s", Arc::new(s)),
        ]);
        let properties = paged(32, 8).set_statistics_enabled(statistics);
        let properties = properties
            .set_bloom_filter_max_ndv(100)
            .set_bloom_filter_enabled(true);
        folder.put(&format!("{file}.parquet"), encode(&rows, properties));
        files.push(rows);
    }
    create_table(&ours, &folder.path("")).await.unwrap();
    let all = concat_batches(&files[0].schema(), &files).unwrap();
    oracle.register_batch("t", all).unwrap();

    let mut pruned = 0;
    for _ in 0..60 {
        let mut term = || {
            let (column, value) = (
                *["i", "x", "s"].choose(&mut rng).unwrap(),
                rng.random_range(-18..18),
            );
            let value = match column {
                "s" => format!("'{value}'"),
                _ => value.to_string(),
            };
            let operators = ["=", "<>", "<", ">=", "is null --", "is not distinct from"];
            format!(
                "({column} {} {value}\n)",
                operators.choose(&mut rng).unwrap()
            )
        };
        let (a, b, c) = (term(), term(), term());
        let shapes = [
            format!("{a} and {b}"),
            format!("{a} and ({b} or not {c})"),
            a,
        ];
        let sql = format!("select * from t where {}", shapes.choose(&mut rng).unwrap());
        let ran = assert_same_rows(&ours, &oracle, &sql).await;
        if !ran.scans().is_empty() {
            pruned += ran.metric("row_groups_pruned") + ran.metric("pages_pruned");
        }
    }
    assert!(pruned > 100, "only {pruned} zones were pruned");
}
