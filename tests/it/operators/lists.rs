//! Functions of lists, `unnest`, and the first rows of tables that have lists.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::Field;

use super::{Both, TINY_BATCHES};
use crate::sql::support::{Folder, batch, integers, run};

/// Of 0 to 4 items, but for a long one. Every seventh is null, and may still hide items.
fn lists(items: &ArrayRef) -> ArrayRef {
    let lengths = (0..700).map(|row| if row == 3 { 1100 } else { row % 5 });
    let nulls = NullBuffer::from_iter((0..700).map(|row| row % 7 != 0));
    let field = Arc::new(Field::new_list_field(items.data_type().clone(), true));
    let offsets = OffsetBuffer::from_lengths(lengths);
    Arc::new(ListArray::new(
        field,
        offsets,
        Arc::clone(items),
        Some(nulls),
    ))
}

/// Has the same lists in Parquet, as `stored`, and in memory, as `held`.
async fn with_lists() -> (Both, Folder) {
    let (both, folder) = (Both::new(51, 2500).await, Folder::new());
    let items = both.stock.sql("select k, s from m order by id").await;
    let items = items.unwrap().collect().await.unwrap().remove(0);
    let rows = batch([
        ("id", integers(0..700)),
        ("numbers", lists(items.column(0))),
        ("words", lists(items.column(1))),
        (
            "s",
            Arc::new(items.column(1).as_string::<i32>().slice(5, 700)),
        ),
    ]);
    folder.write("0.parquet", &rows);
    let path = folder.path("");
    both.set(&format!(
        "create external table stored stored as parquet location '{path}'"
    ))
    .await;
    for ctx in [&both.ours, &both.stock] {
        ctx.register_batch("held", rows.slice(2, 690)).unwrap();
    }
    (both, folder)
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn functions_of_lists_equal_stock() {
    let (both, _folder) = with_lists().await;
    for table in ["stored", "held"] {
        both.on_device(&format!(
            "select id, array_length(numbers), array_has(numbers, cast(id % 4 as int)),
                    array_has(words, s), array_has(words, 'é'), numbers[id % 9 - 4], words[1],
                    words[-2] || s
             from {table}"
        ))
        .await;
    }
    both.same_error("select numbers[id + 5000000000] from stored where id = 1")
        .await;
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn unnest_gives_a_row_for_each_item() {
    let (both, _folder) = with_lists().await;
    for setting in ["set gpu.verify = false", TINY_BATCHES] {
        run(&both.ours, setting).await;
        for table in ["stored", "(select * from held where id <> 9)"] {
            both.on_device(&format!("select id, unnest(numbers), s from {table}"))
                .await;
            both.on_device(&format!(
                "select word, count(*), sum(numbers[1])
                 from (select unnest(words) as word, numbers from {table}) group by 1"
            ))
            .await;
        }
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn the_first_rows_may_have_nested_columns() {
    let (both, _folder) = with_lists().await;
    for table in [
        "stored",
        "held",
        "(select * from stored union all select * from stored)",
    ] {
        for limit in [3, 500] {
            both.on_device(&format!(
                "select * from {table} order by s desc, id limit {limit}"
            ))
            .await;
        }
    }
}
