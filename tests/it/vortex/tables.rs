//! Whole tables: random ones, public ones, and parts of them.

use std::sync::Arc;

use arrow::array::{FixedSizeBinaryArray, Int64Array, StringViewArray, StructArray};
use arrow::datatypes::{DataType, Field, Schema};
use datafusion_cuda::internals::OnDevice;
use parquet::arrow::arrow_reader::{RowSelection, RowSelector};
use rand::prelude::*;

use super::encodings::shaped_table;
use super::*;
use crate::random::{self, Shape};

/// A random field of a type that Vortex can hold.
fn field(rng: &mut StdRng, name: &str, depth: usize) -> Field {
    let mut fields = std::iter::repeat_with(|| random::field(rng, name, depth));
    // Its writer panics on times that are out of range.
    let is_held = |field: &Field| {
        let name = field.data_type().to_string();
        !name.contains("Time")
            && !name.contains("Date")
            && session().arrow().from_arrow_field(field).is_ok()
    };
    fields.find(is_held).unwrap()
}

/// Runs of rows that are in turn selected and skipped.
fn with_random_rows(rng: &mut StdRng, mut selection: VortexSelection) -> VortexSelection {
    for index in 0..selection.row_groups.len() {
        let mut left = selection.selected_rows(&selection.row_groups[index]);
        let runs = [false, true].into_iter().cycle().map_while(|skip| {
            let row_count = rng.random_range(1..700).min(left);
            left -= row_count;
            (row_count > 0).then_some(RowSelector { row_count, skip })
        });
        selection.row_groups[index].rows = Some(RowSelection::from_iter(runs));
    }
    selection
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn random_tables_decode_whole_and_in_part() {
    for seed in 0..24 {
        let rng = &mut random::seeded(seed);
        let fields = (0..6).map(|index| field(rng, &format!("c{index}"), index / 2 % 3));
        let fields: Vec<_> = fields.collect();
        let shape = Shape {
            nulls: *[0.0, 0.2, 0.97, 1.0].choose(rng).unwrap(),
            distinct: *[None, Some(1), Some(5), Some(100)].choose(rng).unwrap(),
            longest_list: 3,
            ..Shape::default()
        };
        let rows = *[1, 33, 1024, 1500].choose(rng).unwrap();
        let writer = *[Writer::Default, Writer::Chunks(500)].choose(rng).unwrap();
        let file = writer
            .write(&random::batch(rng, &fields, rows, shape))
            .await;
        let (all, case) = (select_all(file).await.unwrap(), format!("seed {seed}"));
        assert_decodes(&all, &case).await;
        assert_decodes(&with_random_rows(rng, all), &case).await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn every_encoding_decodes_in_part_and_from_two_files_at_once() {
    let rng = &mut random::seeded(1);
    let file = Writer::Chunks(2048).write(&shaped_table(5000)).await;
    let all = select_all(file).await.unwrap();
    let parts = [with_random_rows(rng, all.clone()), all.slice(2047, 1027)];
    let mut expected = Vec::new();
    for part in &parts {
        expected.push(on_host(part).await.unwrap());
    }
    let (actual, metrics) = on_device(&parts, ROOMY).await.unwrap();
    assert_same(
        &actual,
        &concat_batches(&all.schema(), &expected).unwrap(),
        "parts",
    );
    assert_eq!(metrics.pages_decoded_on_host.value(), 0);
}

#[tokio::test]
#[ignore = "needs VORTEX_CORPUS, a folder of Vortex files by other writers"]
async fn public_tables_decode() {
    let folder = std::env::var("VORTEX_CORPUS").expect("VORTEX_CORPUS names a folder");
    let files = glob::glob(&format!("{}/*.vortex", glob::Pattern::escape(&folder))).unwrap();
    let files: Vec<_> = files.map(Result::unwrap).collect();
    assert!(!files.is_empty());
    for path in files {
        let all = select_all(std::fs::read(&path).unwrap()).await.unwrap();
        assert_decodes(&all, &path.to_string_lossy()).await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn uuids_and_columns_of_no_type_decode() {
    let uuids =
        (0..300u128).map(|n| (n % 7 > 0).then(|| n.wrapping_mul(1 << 100 | 77).to_le_bytes()));
    let uuids = FixedSizeBinaryArray::try_from_sparse_iter_with_size(uuids, 16).unwrap();
    let tag = [("ARROW:extension:name".to_owned(), "arrow.uuid".to_owned())];
    let schema = Schema::new(vec![
        Field::new("id", DataType::FixedSizeBinary(16), true).with_metadata(tag.into()),
        Field::new("nothing", DataType::Null, true),
    ]);
    let columns = vec![
        Arc::new(uuids) as _,
        arrow::array::new_null_array(&DataType::Null, 300),
    ];
    let table = RecordBatch::try_new(schema.into(), columns).unwrap();
    let all = select_all(Writer::Default.write(&table).await)
        .await
        .unwrap();
    assert_same(&assert_decodes(&all, "uuid").await, &table, "uuid");
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn fields_of_null_structs_are_null() {
    let numbers = Arc::new(Int64Array::from_iter_values(0..100));
    let field = Arc::new(Field::new("a", DataType::Int64, true));
    let validity = (0..100).map(|row| row % 4 > 0).collect();
    let structs = StructArray::new([field].into(), vec![numbers], Some(validity));
    let table = RecordBatch::try_from_iter([("s", Arc::new(structs) as _)]).unwrap();
    let all = select_all(Writer::Default.write(&table).await)
        .await
        .unwrap();
    let decoded = assert_decodes(&all, "struct").await;
    let structs: &StructArray = decoded.column(0).as_any().downcast_ref().unwrap();
    assert_eq!(structs.column(0).null_count(), 25);
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn compact_files_go_through_the_host_and_say_so() {
    let file = Writer::Compact.write(&shaped_table(3000)).await;
    assert!(encodings(&file).contains("vortex.pco"));
    let all = select_all(file).await.unwrap();
    let (actual, metrics) = on_device(std::slice::from_ref(&all), ROOMY).await.unwrap();
    assert_same(&actual, &on_host(&all).await.unwrap(), "compact");
    assert!(metrics.pages_decoded_on_host.value() > 0);
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn rows_that_do_not_fit_come_in_several_batches() {
    let texts = (0..4000).map(|row| format!("{row} {}", "again and ".repeat(20)));
    let texts = Arc::new(StringViewArray::from_iter_values(texts));
    let table = RecordBatch::try_from_iter([("text", texts as _)]).unwrap();
    let all = select_all(Writer::Default.write(&table).await)
        .await
        .unwrap();
    let (actual, metrics) = on_device(&[all], 250_000).await.unwrap();
    assert_same(&actual, &table, "cut");
    assert!(metrics.pages_decoded_on_device.value() > 2);
    assert_eq!(metrics.pages_decoded_on_host.value(), 0);
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn launches_do_not_grow_with_chunks_or_columns() {
    let table = shaped_table(4096);
    for writer in [Writer::Default, Writer::Chunks(256)] {
        let selection = select_all(writer.write(&table).await).await.unwrap();
        let opened = Vortex::open(selection.clone()).await.unwrap();
        let launches = gpu::device().run_blocking(|stream| {
            let located = Vortex::locate(stream, vec![opened])?.remove(0);
            let piece = datafusion_cuda::internals::FormatPiece { located, selection };
            Vortex::fetch(stream, vec![piece])?.decode(stream, ROOMY)?;
            Ok(stream.launches())
        });
        // One for each level of tables within tables, and two for strings.
        assert!(*launches.as_ref().unwrap() <= 10, "{launches:?}");
    }
}
