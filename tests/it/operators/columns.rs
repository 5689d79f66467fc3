//! Columns that are not plain stored values: struct fields, dictionaries and partition columns.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, DictionaryArray, Int32Array, RecordBatch, StringArray, StructArray, UInt16Array,
};
use arrow::buffer::NullBuffer;

use super::{Both, assert_on_device};
use crate::sql::support::{Folder, Side, batch, integers, run};

/// Structs of `fields`, every `period`th of which is null.
fn structs<const N: usize>(fields: [(&str, ArrayRef); N], period: usize) -> ArrayRef {
    let (schema, columns, rows) = batch(fields).into_parts();
    let nulls = NullBuffer::from_iter((0..rows).map(|row| row % period != 0));
    Arc::new(StructArray::new(
        schema.fields().clone(),
        columns,
        Some(nulls),
    ))
}

fn nested() -> RecordBatch {
    let words =
        StringArray::from_iter_values((0..60).map(|row| format!("a long word {}", row % 4)));
    let inner = structs([("w", Arc::new(words))], 3);
    let outer = [
        ("a", integers(0..60)),
        ("inner", inner),
        ("unread", integers(0..60)),
    ];
    batch([("id", integers(0..60)), ("s", structs(outer, 5))])
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn struct_fields_are_read_on_the_device() {
    let folder = Folder::new();
    folder.write("0.parquet", &nested());
    let (ours, host) = (
        Side::Device.table(&folder).await,
        Side::Host.table(&folder).await,
    );
    for is_pushed in [false, true] {
        run(
            &ours,
            &format!("set datafusion.execution.parquet.pushdown_filters = {is_pushed}"),
        )
        .await;
        for sql in [
            "select count(s['a']), count(s['inner']['w']), sum(s['a'] + id) from t",
            "select s['inner']['w'], count(*) from t where s['a'] % 2 = 0 group by 1 order by 1",
            "select s, s['inner'], s['a'] * 2 from t where s['inner']['w'] like '%1' and id + 1 = 2",
        ] {
            let ran = run(&ours, sql).await;
            assert_on_device(&ran, sql);
            assert_eq!(ran.rows(), run(&host, sql).await.rows(), "{sql}");
        }
    }
    let counts = "select count(s['a'] + 1), count(s['inner']['w']) from t where id + 1 > 0";
    let ran = run(&ours, counts).await;
    assert_eq!(ran.rows(), ["48,32"]);
    assert_eq!(
        ran.metric("pages_decoded_on_device"),
        3,
        "one for each leaf that is read"
    );
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn dictionaries_are_keys_and_operands() {
    let both = Both::new(50, 30).await;
    let values = StringArray::from(vec![
        Some("a"),
        None,
        Some("thirteen byte"),
        Some("a"),
        Some("z"),
    ]);
    let keys = UInt16Array::from_iter((0..90).map(|row| (row % 7 != 0).then_some(row % 4)));
    let empty = DictionaryArray::new(Int32Array::new_null(90), integers([0; 0]));
    let words = Arc::new(DictionaryArray::new(keys, Arc::new(values)));
    let rows = batch([
        ("id", integers(0..90)),
        ("w", words),
        ("none", Arc::new(empty)),
    ]);
    for ctx in [&both.ours, &both.stock] {
        ctx.register_batch("d", rows.clone()).unwrap();
    }
    for sql in [
        "select w, none, count(*), count(w), max(w), count(distinct w) from d group by 1, 2",
        "select w, w = 'a', w like 't%', w in ('a', 'b', 'c', 'd'), length(w), none + 1, \
         case when id > 9 then w end from d where w is distinct from 'z'",
        "select w, id from d order by w desc, id limit 70",
        "select l.w, r.w, r.id from d l left join d r on l.w = r.w and l.id + 4 = r.id",
        // Stock's cast to views makes a dictionary's null an empty string.
        "select w, t.id from d join t on w = s where s <> ''",
    ] {
        both.on_device(sql).await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn partition_columns_and_adapted_columns_are_made_on_the_device() {
    let (both, folder) = (Both::new(51, 30).await, Folder::new());
    for (index, place) in ["year=2001/city=Oslo", "year=2002/city=Rio de Janeiro"]
        .iter()
        .enumerate()
    {
        let wide = batch([("n", integers(0..50)), ("late", integers(5..55))]);
        let narrow = batch([("n", Arc::new(Int32Array::from_iter_values(0..9)))]);
        folder.write(&format!("{place}/0.parquet"), [&wide, &narrow][index]);
    }
    let path = folder.path("");
    both.set(&format!(
        "create external table typed (n bigint, late bigint, year int, city varchar) \
         stored as parquet partitioned by (year, city) location '{path}'"
    ))
    .await;
    let path = folder.path("year=2001/");
    both.set(&format!(
        "create external table inferred stored as parquet location '{path}'"
    ))
    .await;
    for sql in [
        "select year, city, sum(n), count(late) from typed group by 1, 2 order by 2",
        "select n + year, substr(city, 2) from typed where n * year > 8004",
        "select city, sum(n) from inferred where city > 'O' or n = 1 group by 1 order by 1",
    ] {
        assert_eq!(
            both.on_device(sql).await.metric("bytes_to_host"),
            0,
            "{sql}"
        );
    }
}
