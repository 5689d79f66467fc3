//! SQL over Vortex files.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Float64Array, RecordBatch, StringArray, TimestampSecondArray};
use datafusion::prelude::SessionContext;
use datafusion_cuda::{GpuScanExec, GpuTableProvider};
use itertools::Itertools;

use super::store::{LOCATION, TestStore};
use super::support::*;
use crate::vortex::{Writer, footer};

on_both_sides!(
    copy_writes_what_tables_and_providers_read,
    zone_maps_stay_on_the_host_and_pruned_segments_are_never_read,
    zones_prune_only_what_they_prove,
    files_may_differ_in_columns_and_types,
    partitions_share_a_file_and_limits_cut_it,
    bad_files_are_named,
    public_cases_give_their_right_values,
    tpch_equals_stock_over_parquet,
);

async fn create(ctx: &SessionContext, location: &str) {
    run(
        ctx,
        &format!("create external table t stored as vortex location '{location}'"),
    )
    .await;
}

/// Ascending in `id`, `at` and `name`, with a NaN in the middle of the ascending `x`.
fn ascending(rows: i64) -> RecordBatch {
    let x = (0..rows).map(|row| {
        if row == rows / 2 {
            f64::NAN
        } else {
            row as f64
        }
    });
    let names = (0..rows).map(|row| format!("{row:06}{}", ".".repeat(row as usize % 2 * 70)));
    batch([
        ("id", integers(0..rows)),
        (
            "noise",
            integers((0..rows).map(|row| row.wrapping_mul(row << 40 | 0x9e37_79b9))),
        ),
        ("x", Arc::new(Float64Array::from_iter_values(x))),
        ("name", Arc::new(StringArray::from_iter_values(names))),
        (
            "at",
            Arc::new(TimestampSecondArray::from_iter_values(0..rows)),
        ),
        (
            "late",
            integers((0..rows).map(|row| (row >= rows - 10).then_some(row))),
        ),
    ])
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn expressions_are_lifted_out_of_the_scan() {
    let (ctx, folder) = (Side::Device.session(), Folder::new());
    let rows = "select named_struct('n', value, 'm', 1) as s, value % 2 as k from range(4)";
    let hive = folder.path("hive/");
    run(
        &ctx,
        &format!("copy ({rows}) to '{hive}' stored as vortex partitioned by (k)"),
    )
    .await;
    create(&ctx, &hive).await;
    let ran = run(&ctx, "select s['n'] * 2 as twice, k from t order by twice").await;
    assert_eq!(ran.rows(), ["0,0", "2,1", "4,0", "6,1"]);
    assert_eq!(ran.metric("bytes_to_host"), 0, "{}", ran.explain());
}

async fn copy_writes_what_tables_and_providers_read(side: Side) {
    let (ctx, folder) = (side.session(), Folder::new());
    let rows = "select value as n, 'row ' || value as s, value % 2 as k from range(100)";
    let (file, hive) = (folder.path("one.vortex"), folder.path("hive/"));
    run(&ctx, &format!("copy ({rows}) to '{file}'")).await;
    run(
        &ctx,
        &format!("copy ({rows}) to '{hive}' stored as vortex partitioned by (k)"),
    )
    .await;
    folder.put("hive/k=0/_SUCCESS", "");
    folder.put("hive/k=0/.hidden.vortex", "not data");
    create(&ctx, &hive).await;
    let sql = "select sum(n), max(s) from t where k = '1'";
    assert_eq!(answer(&ctx, sql).await, "2500,row 99");
    run(&ctx, "insert into t values (1000, 'z', '1')").await;
    assert_eq!(answer(&ctx, sql).await, "3500,z");
    run(&ctx, "set gpu.mode = off").await;
    assert!(
        run(&ctx, "select sum(n) from t where k = '1'")
            .await
            .scans()
            .is_empty()
    );

    for (location, sum) in [(file, "4950"), (hive, "5950")] {
        let plain = SessionContext::new_with_config(side.config());
        let table = GpuTableProvider::try_new(&plain.state(), location).await;
        plain.register_table("t", Arc::new(table.unwrap())).unwrap();
        let ran = run(&plain, "select sum(n) from t").await;
        assert_eq!(ran.rows(), [sum]);
        assert!(ran.metric(side.pages_decoded()) > 0);
    }
}

async fn zone_maps_stay_on_the_host_and_pruned_segments_are_never_read(side: Side) {
    let ctx = side.exact_session();
    let store = TestStore::register(&ctx);
    let file = Writer::Chunks(1000).write(&ascending(20_000)).await;
    let footer = footer(&file);
    store.write("0.vortex", file).await;
    create(&ctx, LOCATION).await;
    run(&ctx, "set gpu.verify = false").await;
    store.take_reads();

    // The bytes under a path of layouts: a column, then its data or its zones, then a chunk.
    let bytes = |path: &[usize]| {
        let root = footer.layout().clone();
        let flat = path
            .iter()
            .fold(root, |it, at| it.children().unwrap().remove(*at));
        footer.segment_map()[*flat.segment_ids()[0] as usize].byte_range()
    };
    let data = [[0, 0, 7], [1, 0, 7]].map(|path| bytes(&path));
    let sorted = |ranges: Vec<Range<u64>>| {
        ranges
            .into_iter()
            .sorted_by_key(|it| it.start)
            .collect_vec()
    };
    let reads = || sorted(store.take_reads().into_iter().map(|(_, it)| it).collect());

    let sql = "select count(noise + 1) from t where id between 7100 and 7199";
    let ran = run(&ctx, sql).await;
    assert_eq!(ran.rows(), ["100"]);
    assert_eq!(reads(), sorted([&data[..], &[bytes(&[0, 1])]].concat()));
    assert_eq!(ran.metric(side.pages_decoded()), 2);
    assert_eq!(ran.metric("pages_pruned"), 38);
    // Each segment starts on a boundary of 128 bytes.
    let sent = data
        .iter()
        .map(|it| (it.end - it.start).next_multiple_of(128));
    let sent = if side == Side::Device {
        sent.sum::<u64>()
    } else {
        0
    };
    assert_eq!(ran.metric("bytes_to_device") as u64, sent);

    // The zone map is now kept with the footer.
    run(&ctx, sql).await;
    assert_eq!(reads(), data);
    let ran = run(&ctx, "select noise from t where id = 50 and name > '019'").await;
    assert_eq!(reads(), [bytes(&[3, 1])]);
    assert_eq!(ran.metric("row_groups_pruned"), 1);
    assert_eq!(
        ran.metric("bytes_to_device") + ran.metric("bytes_to_host"),
        0
    );
}

async fn zones_prune_only_what_they_prove(side: Side) {
    let (ctx, folder) = (side.session(), Folder::new());
    folder.put(
        "0.vortex",
        Writer::Chunks(500).write(&ascending(4000)).await,
    );
    create(&ctx, &folder.path("")).await;
    let cases = [
        ("x > 3990", "10", false),
        ("x = 700", "1", true),
        ("name >= '003999.'", "1", true),
        ("name like '0012%'", "100", true),
        ("\"at\" < timestamp '1970-01-01 00:01:00'", "60", true),
        ("late is not null", "10", true),
        ("late is null", "3990", false),
        ("id < 5 or late > 3997", "7", true),
        ("cast(id as varchar) > '998'", "1", false),
    ];
    for (filter, count, prunes) in cases {
        let ran = run(&ctx, &format!("select count(*) from t where {filter}")).await;
        assert_eq!(ran.rows(), [count], "{filter}");
        assert_eq!(ran.metric("pages_pruned") > 0, prunes, "{filter}");
    }
    let longest = format!("003999{}", ".".repeat(70));
    let cases = [
        (
            "select max(x), min(id), max(id), count(late) from t",
            "NaN,0,3999,10",
        ),
        (
            "select min(id), max(\"at\"), count(*) from t",
            "0,1970-01-01T01:06:39,4000",
        ),
        ("select max(name) from t", &longest),
        ("select id from t order by id desc limit 2", "3999;3998"),
    ];
    assert_answers(&ctx, &cases).await;
}

async fn files_may_differ_in_columns_and_types(side: Side) {
    let (ctx, folder) = (side.session(), Folder::new());
    let both = batch([
        ("a", integers([1, 2])),
        ("b", Arc::new(StringArray::from(vec!["x", "y"]))),
    ]);
    folder.put("0.vortex", Writer::Default.write(&both).await);
    folder.put(
        "1.vortex",
        Writer::Default.write(&batch([("a", integers([3]))])).await,
    );
    folder.put("2.vortex", Writer::Default.write(&both.slice(0, 0)).await);
    let location = folder.path("");
    create(&ctx, &location).await;
    run(
        &ctx,
        "set datafusion.sql_parser.map_string_types_to_utf8view = false",
    )
    .await;
    run(
        &ctx,
        &format!(
            "create external table u (b varchar, a int) stored as vortex location '{location}'"
        ),
    )
    .await;
    let cases = [
        ("select a, b from t order by a", "1,x;2,y;3,NULL"),
        ("select b from t order by b", "x;y;NULL"),
        (
            "select a, arrow_typeof(b), b from u where a > 1 order by a",
            "2,Utf8,y;3,Utf8,NULL",
        ),
    ];
    assert_answers(&ctx, &cases).await;
}

async fn partitions_share_a_file_and_limits_cut_it(side: Side) {
    let (ctx, folder) = (side.session(), Folder::new());
    let rows = 1_200_000;
    folder.put(
        "0.vortex",
        Writer::Verbatim
            .write(&batch([("n", integers(0..rows))]))
            .await,
    );
    create(&ctx, &folder.path("")).await;
    let ran = run(&ctx, "select count(n + 1), sum(n) from t").await;
    assert_eq!(ran.rows(), [format!("{rows},{}", rows * (rows - 1) / 2)]);
    let ran = run(&ctx, "select n from t where n % 500000 = 0").await;
    assert_eq!(ran.rows().len(), 3);
    let scan = ran.scans().remove(0);
    assert_eq!(scan.properties().partitioning.partition_count(), 3);
    let on_host = scan.downcast_ref::<GpuScanExec>().unwrap().host_reason();
    assert_eq!(on_host.is_some(), side == Side::Host);
    assert_eq!(run(&ctx, "select n from t limit 3").await.rows().len(), 3);
}

async fn bad_files_are_named(side: Side) {
    let (ctx, folder) = (side.session(), Folder::new());
    let file = Writer::Default.write(&ascending(100)).await;
    let cases: [(&str, &[u8], &str); 4] = [
        ("cut.vortex", &file[..file.len() - 9], "no Vortex footer"),
        ("headless.vortex", &file[file.len() - 100..], "footer"),
        ("magic.vortex", b"VTXF", "footer"),
        ("misnamed.parquet", &file, "STORED AS VORTEX"),
    ];
    for (name, bytes, cause) in cases {
        folder.put(name, bytes);
        let table = GpuTableProvider::try_new(&ctx.state(), folder.path(name)).await;
        assert_mentions(&table.unwrap_err().to_string(), &[name, cause]);
    }
}

async fn public_cases_give_their_right_values(side: Side) {
    let Some(cases) = shared("cases") else { return };
    let files = glob::glob(cases.join("*/t/0.vortex").to_str().unwrap()).unwrap();
    let mut count = 0;
    for file in files.map(Result::unwrap) {
        let ctx = side.session();
        create(&ctx, file.parent().unwrap().to_str().unwrap()).await;
        let queries = file.parent().unwrap().with_file_name("cases.tsv");
        for line in std::fs::read_to_string(queries).unwrap().lines() {
            let (sql, expected) = line.split_once('\t').unwrap();
            assert_eq!(answer(&ctx, sql).await, expected, "{file:?}: {sql}");
            count += 1;
        }
        let all = run(&ctx, "select * from t").await;
        assert_eq!(all.metric("pages_decoded_on_host") > 0, side == Side::Host);
        let first_zone = run(&ctx, "select * from t where id < 10 or id is null").await;
        let rows = |ran: &Ran| ran.scans()[0].metrics().unwrap().output_rows();
        assert_eq!(
            (rows(&first_zone), rows(&all)),
            (Some(8192), Some(20_001)),
            "{file:?}"
        );
    }
    assert!(count > 0);
}

async fn tpch_equals_stock_over_parquet(side: Side) {
    super::tpch::assert_queries_equal_stock(side, super::tpch::data::Format::Vortex).await;
}
