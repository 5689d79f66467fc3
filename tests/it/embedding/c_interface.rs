//! The Arrow C Device interfaces.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{Buffer, NullBuffer};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Int32Type};
use arrow::ffi::{FFI_ArrowArray, FFI_ArrowSchema};
use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion_cuda::{
    ArrowDeviceArray, ArrowDeviceArrayStream, DeviceBatch, DeviceBatches, DeviceScan, PartitionBy,
};
use futures::{StreamExt, TryStreamExt, stream};
use rand::Rng;
use tokio::runtime::Handle;

use super::foreign::{Producer, consume, consume_array};
use super::sorted_rows;
use crate::gpu;
use crate::random::{self, Shape};
use crate::sql::support::*;

const ROOMY: Producer = Producer {
    bytes_before: 0,
    bytes_after: 64,
    view_sizes_on_device: false,
};

fn every_type(seed: u64, rows: usize) -> RecordBatch {
    let rng = &mut random::seeded(seed);
    let flat = random::flat_types().into_iter().chain([DataType::Null]);
    let mut fields: Vec<_> = flat.map(|flat| Field::new("flat", flat, true)).collect();
    fields.extend((1..4).map(|depth| random::field(rng, "nested", depth)));
    random::batch(rng, &fields, rows, Shape::default())
}

async fn import(array: ArrowDeviceArray, schema: &FFI_ArrowSchema) -> Result<DeviceBatch> {
    // SAFETY: the tests' arrays follow the specification, or break it in ways that are checked.
    unsafe { DeviceBatch::import(&gpu::device(), array, schema) }.await
}

async fn import_stream(stream: ArrowDeviceArrayStream) -> Result<DeviceBatches> {
    // SAFETY: the tests' streams are our own, or released.
    unsafe { DeviceBatches::import(&gpu::device(), stream).await }
}

#[test]
fn the_structs_have_the_sizes_of_c() {
    assert_eq!(size_of::<ArrowDeviceArray>(), 128);
    assert_eq!(size_of::<ArrowDeviceArrayStream>(), 48);
}

#[tokio::test]
async fn slices_of_every_type_are_exported() {
    for (seed, (start, rows)) in (0..).zip([(0, 0), (0, 300), (5, 290), (32, 1), (8, 100)]) {
        let host = every_type(seed, 300);
        let exported = gpu::upload(&host).await.slice(start, rows).export().await;
        let consumed = consume(&exported.unwrap(), &host);
        assert_eq!(consumed, host.slice(start, rows), "seed {seed}");
    }
}

#[tokio::test]
async fn what_a_scan_decodes_is_exported_in_arrows_layout() {
    use DataType::*;
    let item = Arc::new(Field::new("item", Utf8, true));
    let dictionary = |key, value| Dictionary(Box::new(key), Box::new(value));
    let types = [Utf8, LargeUtf8, Binary, Utf8View, List(Arc::clone(&item))];
    let types = types.into_iter().chain([
        FixedSizeList(Arc::clone(&item), 2),
        dictionary(Int8, Utf8),
        dictionary(UInt16, Int64),
        dictionary(Int32, Utf8),
        Decimal128(5, 1),
        Struct([Arc::clone(&item)].into()),
    ]);
    let fields = types.enumerate();
    let fields: Vec<_> = (fields.map(|(at, of)| Field::new(format!("c{at}"), of, true))).collect();
    for (rows, nulls) in [(600, 0.2), (256, 0.0), (40, 1.0)] {
        let shape = Shape {
            nulls,
            longest_string: 60,
            distinct: Some(100),
            ..Shape::default()
        };
        let host = random::batch(&mut random::seeded(1), &fields, rows, shape);
        let folder = Folder::of(&host, defaults());
        let mut config = stock_config();
        config
            .options_mut()
            .execution
            .parquet
            .schema_force_view_types = false;
        let ctx = SessionContext::new_with_config(config);
        gpu::is_emulated();
        let scan = DeviceScan::open(&ctx, folder.path("")).await.unwrap();
        // Flat columns come from the cache in the end, in its compact forms.
        let flat = [0, 1, 2, 3, 8, 9];
        for columns in [&[0, 1, 2, 3, 4, 5, 6, 7, 8, 9][..], &flat, &flat, &flat] {
            let some = scan
                .clone()
                .with_columns(columns.iter().map(|at| format!("c{at}")));
            let batches: Vec<_> = some.execute().await.unwrap().try_collect().await.unwrap();
            let expected = host.project(columns).unwrap();
            let consumed = consume(&batches[0].export().await.unwrap(), &expected);
            assert_eq!(consumed.columns(), expected.columns());
        }
    }
}

#[tokio::test]
async fn list_views_are_exported() {
    let lists = [
        Some(vec![Some(1), None]),
        None,
        Some(vec![]),
        Some(vec![Some(4)]),
    ];
    let lists = ListArray::from_iter_primitive::<Int32Type, _, _>(lists);
    let item = Arc::new(Field::new_list_field(DataType::Int32, true));
    let small = cast(&lists, &DataType::ListView(Arc::clone(&item))).unwrap();
    let large = cast(&lists, &DataType::LargeListView(item)).unwrap();
    let host = batch([("small", small), ("large", large)]);
    let exported = gpu::upload(&host).await.slice(1, 3).export().await.unwrap();
    assert_eq!(
        rows(&[consume(&exported, &host)]),
        rows(&[host.slice(1, 3)])
    );
}

#[tokio::test]
async fn a_child_outlives_its_released_parent() {
    let host = batch([("n", integers([Some(1), None, Some(3)]))]);
    let exported = gpu::upload(&host).await.export().await.unwrap();
    // SAFETY: the specification lets a consumer move a child, and then release the parent.
    let child = unsafe { FFI_ArrowArray::from_raw(*exported.array.children) };
    drop(exported);
    assert_eq!(
        consume_array(&child, &DataType::Int64),
        host.column(0).to_data()
    );
}

#[tokio::test]
async fn every_type_is_imported_however_it_is_aligned_and_padded() {
    let tight = Producer::default();
    let skewed = Producer {
        bytes_before: 1,
        view_sizes_on_device: true,
        ..ROOMY
    };
    for (seed, producer) in (0..).zip([ROOMY, tight, skewed, ROOMY, tight]) {
        let rows = if seed == 3 { 0 } else { 256 };
        let (host, alive) = (every_type(seed, rows), Arc::new(()));
        let start = random::seeded(seed).random_range(0..=rows / 2);
        let (mut array, schema) = producer.produce(&StructArray::from(host.clone()).into(), &alive);
        (array.array.offset, array.array.length) = (start as i64, (rows - start) as i64);

        let imported = import(array, &schema).await.unwrap();
        // This takes every buffer through kernels.
        let moved = imported
            .partition(PartitionBy::Hash(imported.clone()), 1)
            .await;
        let actual = gpu::download(&moved.unwrap().batch).await;
        assert_eq!(actual, host.slice(start, rows - start), "seed {seed}");
        drop(imported);
        assert_eq!(Arc::strong_count(&alive), 1);
    }
}

#[tokio::test]
async fn buffers_cross_both_ways_without_a_copy() {
    let (words, alive) = (StringArray::from(vec![Some("a"), None]), Arc::new(()));
    let (array, schema) = ROOMY.produce(&words.to_data(), &alive);
    let addresses = |array: &FFI_ArrowArray| [0, 1, 2].map(|index| array.buffer(index));
    let theirs = addresses(&array.array);

    let exported = import(array, &schema)
        .await
        .unwrap()
        .export()
        .await
        .unwrap();
    assert_eq!(addresses(exported.array.child(0)), theirs);
    assert_eq!(Arc::strong_count(&alive), 2);
    drop(exported);
    assert_eq!(Arc::strong_count(&alive), 1);
}

#[tokio::test]
async fn the_view_of_a_null_row_may_hold_anything() {
    let views = Buffer::from_vec(vec![u128::MAX >> 1, 1 | (b'a' as u128) << 32]);
    let data = (ArrayData::builder(DataType::Utf8View)
        .len(2)
        .add_buffer(views))
    .nulls(Some(NullBuffer::from(vec![false, true])));
    // SAFETY: only the producer reads it.
    let (array, schema) = ROOMY.produce(&unsafe { data.build_unchecked() }, &Arc::new(()));
    let imported = import(array, &schema).await.unwrap();
    assert_eq!(rows(&[gpu::download(&imported).await]), ["NULL", "a"]);
}

#[tokio::test]
async fn bad_arrays_are_errors_and_are_released() {
    type Damage = fn(&mut ArrowDeviceArray, &mut FFI_ArrowSchema);
    fn schema(of: DataType) -> FFI_ArrowSchema {
        FFI_ArrowSchema::try_from(of).unwrap()
    }
    fn item() -> Arc<Field> {
        Arc::new(Field::new("item", DataType::Int64, false))
    }
    static ON_HOST: [i64; 3] = [1, 2, 3];
    let cases: [(Damage, &str); 11] = [
        (|it, _| it.device_id = 1, "on GPU 1, not on GPU 0"),
        (|it, _| it.device_type = 1, "in host memory"),
        (|it, _| it.device_type = 10, "device of type 10"),
        (
            |it, _| *it = ArrowDeviceArray::empty(),
            "it is already released",
        ),
        (
            |_, of| *of = FFI_ArrowSchema::empty(),
            "schema is already released",
        ),
        (|it, _| it.array.length = -1, "negative length"),
        (|it, _| it.array.length = 1 << 40, "at most 2147483647 rows"),
        (
            |_, of| *of = schema(DataType::Utf8),
            "2 buffers, and needs 3",
        ),
        (
            |_, of| *of = schema(DataType::List(item())),
            "0 child arrays",
        ),
        (
            |_, of| *of = schema(DataType::RunEndEncoded(item(), item())),
            "RunEndEncoded",
        ),
        (
            // SAFETY: the array has two buffers.
            |it, _| unsafe { *it.array.buffers.add(1) = ON_HOST.as_ptr().cast() },
            "not in a GPU's",
        ),
    ];
    for (damage, expected) in cases {
        let alive = Arc::new(());
        let (mut array, mut schema) = ROOMY.produce(&integers(0..3).to_data(), &alive);
        damage(&mut array, &mut schema);
        let error = import(array, &schema).await.unwrap_err().to_string();
        assert_mentions(&error, &["Cannot import the array", expected]);
        assert_eq!(Arc::strong_count(&alive), 1, "{expected}");
    }

    let nulls = Some(NullBuffer::from(vec![true, false]));
    let rows = StructArray::new([item()].into(), vec![integers(0..2)], nulls);
    let (array, schema) = ROOMY.produce(&rows.into(), &Arc::new(()));
    let error = import(array, &schema).await.unwrap_err();
    assert_mentions(&error.to_string(), &["null rows"]);
    let error = import_stream(ArrowDeviceArrayStream::empty())
        .await
        .unwrap_err();
    assert_mentions(&error.to_string(), &["already released"]);
}

#[tokio::test]
async fn a_stream_goes_out_and_in() {
    let host = batch([("n", integers(0..4))]);
    let whole = gpu::upload(&host).await;
    let halves = stream::iter([Ok(whole.slice(0, 1)), Ok(whole.slice(1, 3))]);
    let exported = DeviceBatches::new(host.schema(), halves).export(Handle::current());
    let imported = import_stream(exported).await.unwrap();
    assert_eq!(imported.schema(), host.schema());
    assert_eq!(sorted_rows(imported).await, ["0", "1", "2", "3"]);
}

#[tokio::test]
async fn a_stream_passes_on_errors_and_panics_and_is_released() {
    let host = batch([("n", integers(0..4))]);
    type Failure = fn() -> Result<DeviceBatch>;
    let failures: [(Failure, _); 2] = [
        (|| exec_err!("no more"), "no more"),
        (|| panic!("a bug"), "a bug"),
    ];
    for (fail, expected) in failures {
        let alive = Arc::new(());
        let held = Arc::clone(&alive);
        let first = stream::iter([Ok(gpu::upload(&host).await)]);
        let batches = first.chain(stream::repeat(held).map(move |_| fail()));
        let exported = DeviceBatches::new(host.schema(), batches).export(Handle::current());

        let mut imported = import_stream(exported).await.unwrap();
        let first = imported.try_next().await.unwrap().unwrap();
        let error = imported.try_next().await.unwrap_err().to_string();
        assert_mentions(&error, &["code 5", expected]);
        drop(imported);
        assert_eq!(Arc::strong_count(&alive), 1);
        assert_eq!(gpu::download(&first).await, host);
    }
}
