//! The partition primitive, against a grouping on the host and against DataFusion's partitioner.

use std::sync::Arc;

use arrow::array::*;
use arrow::compute::{cast, concat_batches, take};
use arrow::datatypes::{DataType, Field, IntervalUnit, UInt32Type};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::metrics::Time;
use datafusion::physical_plan::repartition::BatchPartitioner;
use datafusion_cuda::{DeviceBatch, PartitionBy, Partitioned, internals};
use itertools::Itertools;
use rand::prelude::*;

use crate::gpu;
use crate::random::{self, Shape};

/// The larger of the two tile sizes, and a multiple of the other.
const TILE: usize = 8192;

fn table(columns: impl IntoIterator<Item = ArrayRef>) -> RecordBatch {
    let named = columns.into_iter().enumerate();
    RecordBatch::try_from_iter(named.map(|(index, array)| (format!("c{index}"), array))).unwrap()
}

fn nullable(types: impl IntoIterator<Item = DataType>) -> Vec<Field> {
    let field = |data_type| Field::new("c", data_type, true);
    types.into_iter().map(field).collect()
}

/// Every flat type, and a few nested ones.
fn all_fields(rng: &mut StdRng) -> Vec<Field> {
    use DataType::*;
    let item = Arc::new(Field::new_list_field(Int16, true));
    let rare = [
        Null,
        Interval(IntervalUnit::MonthDayNano),
        FixedSizeBinary(4),
        FixedSizeList(item, 3),
    ];
    let mut fields = nullable(random::flat_types().into_iter().chain(rare));
    fields.extend([1, 1, 1, 2, 2, 3].map(|depth| random::field(rng, "nested", depth)));
    fields
}

/// A column for each way in which rows move.
fn mixed_fields() -> Vec<Field> {
    use DataType::*;
    let list = DataType::new_list(Int8, true);
    nullable([
        Int64,
        Boolean,
        Utf8,
        Decimal128(20, 0),
        FixedSizeBinary(3),
        list,
    ])
}

fn random_ids(rng: &mut StdRng, rows: usize, count: usize, hot_share: f64) -> Vec<u32> {
    let hot = rng.random_range(0..count as u32);
    let id = |_| match rng.random_bool(hot_share) {
        true => hot,
        false => rng.random_range(0..count as u32),
    };
    (0..rows).map(id).collect()
}

async fn by_ids(ids: &[u32], data_type: &DataType) -> PartitionBy {
    let ids = cast(&UInt32Array::from(ids.to_vec()), data_type).unwrap();
    PartitionBy::Ids(gpu::upload(&table([ids])).await)
}

fn assert_same(found: &RecordBatch, expected: &RecordBatch, case: &str) {
    assert_eq!(found.num_rows(), expected.num_rows(), "{case}");
    for (found, expected) in found.columns().iter().zip_eq(expected.columns()) {
        assert!(found == expected, "{case}: {}", expected.data_type());
    }
}

/// Checks both the grouped rows and the scatter map against a stable sort by `ids`.
async fn check(
    host: &RecordBatch,
    device: &DeviceBatch,
    by: PartitionBy,
    ids: &[u32],
    count: usize,
) {
    let case = format!("{} rows, {count} partitions", ids.len());
    let order = (0..ids.len() as u32)
        .sorted_by_key(|row| ids[*row as usize])
        .collect_vec();
    let offsets = (0..=count as u32)
        .map(|id| order.partition_point(|row| ids[*row as usize] < id))
        .collect_vec();

    let grouped = device.partition(by.clone(), count).await.unwrap();
    assert!(grouped.offsets == offsets, "{case}: offsets");
    let found = gpu::download(&grouped.batch).await;
    assert_eq!(found.num_rows(), ids.len(), "{case}");
    let indices = UInt32Array::from(order.clone());
    for (found, source) in found.columns().iter().zip_eq(host.columns()) {
        let expected = take(source, &indices, None).unwrap();
        assert!(found == &expected, "{case}: {}", source.data_type());
    }

    let map = device.scatter_map(by, count).await.unwrap();
    assert!(map.offsets == offsets, "{case}: the map's offsets");
    let places = gpu::download(&map.places).await;
    let places = places.column(0).as_primitive::<UInt32Type>();
    let found = order.iter().map(|row| places.value(*row as usize));
    assert!(found.eq(0..ids.len() as u32), "{case}: the map");
}

async fn check_random_ids(rng: &mut StdRng, host: &RecordBatch, count: usize, hot_share: f64) {
    let ids = random_ids(rng, host.num_rows(), count, hot_share);
    let by = by_ids(&ids, &DataType::Int32).await;
    check(host, &gpu::upload(host).await, by, &ids, count).await;
}

/// Checks each partition against `BatchPartitioner`'s.
async fn check_hash(host: &RecordBatch, device: &DeviceBatch, keys: &[usize], count: usize) {
    let column = |key: &usize| Arc::new(Column::new("key", *key)) as _;
    let mut partitioner = BatchPartitioner::new_hash_partitioner(
        keys.iter().map(column).collect(),
        count,
        Time::new(),
    )
    .unwrap();
    let (mut sizes, mut batches) = (vec![0; count], Vec::new());
    for part in partitioner.partition_iter(host.clone()).unwrap() {
        let (index, batch) = part.unwrap();
        sizes[index] = batch.num_rows();
        batches.push(batch);
    }
    let by = PartitionBy::Hash(device.project(keys).unwrap());
    let grouped = device.partition(by, count).await.unwrap();
    let types = keys.iter().map(|key| host.column(*key).data_type());
    let case = format!("{count} partitions by {}", types.format(", "));
    assert!(
        grouped.partitions().map(|part| part.num_rows()).eq(sizes),
        "{case}"
    );
    let expected = concat_batches(&host.schema(), &batches).unwrap();
    assert_same(&gpu::download(&grouped.batch).await, &expected, &case);
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn small_every_type_moves_sliced_and_nullable() {
    for (seed, count) in [(0, 1), (1, 5), (2, 256), (3, 300), (4, 9000)] {
        let rng = &mut random::seeded(seed);
        let (fields, rows, skipped) = (all_fields(rng), 1100, rng.random_range(1..70));
        let host = random::batch(rng, &fields, skipped + rows + 3, Shape::default());
        let device = gpu::upload(&host).await.slice(skipped, rows);
        let ids = random_ids(rng, rows, count, 0.0);
        let by = by_ids(&ids, &DataType::UInt16).await;
        check(&host.slice(skipped, rows), &device, by, &ids, count).await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn small_tile_edges() {
    let rng = &mut random::seeded(4);
    let host = random::batch(rng, &mixed_fields(), 2 * TILE + 1, Shape::default());
    let edges = [32, 512, 1024, TILE / 2, TILE, 2 * TILE].map(|edge| [edge - 1, edge, edge + 1]);
    let counts = [2, 3, 16, 256, 257, 300, 9000].into_iter().cycle();
    for (rows, count) in [0, 0, 1].into_iter().chain(edges.concat()).zip(counts) {
        check_random_ids(rng, &host.slice(0, rows), count, 0.0).await;
    }
    check_random_ids(rng, &host.slice(0, 0), 1000, 0.0).await;
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn any_count_and_any_skew() {
    let rng = &mut random::seeded(5);
    let host = random::batch(rng, &mixed_fields()[..3], TILE + 77, Shape::default());
    for count in [
        1, 2, 4, 5, 100, 255, 256, 257, 4096, 8192, 8193, 65_535, 65_536,
    ] {
        for hot_share in [0.0, 0.9, 1.0] {
            check_random_ids(rng, &host, count, hot_share).await;
        }
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn around_a_million_rows() {
    let middle = if gpu::is_emulated() {
        30_000
    } else {
        1_000_000
    };
    let rng = &mut random::seeded(6);
    let shape = Shape {
        longest_string: 6,
        ..Shape::default()
    };
    let host = random::batch(rng, &mixed_fields(), middle + 3, shape);
    for (rows, count) in [(middle - 1, 2), (middle, 256), (middle + 3, 4096)] {
        let host = host.slice(0, rows);
        check_random_ids(rng, &host, count, 0.0).await;
        let device = gpu::upload(&host).await;
        check_hash(&host, &device, &[0], count).await;
        check_hash(&host, &device, &[2, 3], count + 1).await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn small_ids_of_every_integer_type() {
    use DataType::*;
    let rng = &mut random::seeded(7);
    let host = random::batch(rng, &nullable([Int32]), 700, Shape::default());
    let device = gpu::upload(&host).await;
    for data_type in [Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64] {
        let ids = random_ids(rng, 700, 128, 0.0);
        for count in [128, 1000] {
            check(&host, &device, by_ids(&ids, &data_type).await, &ids, count).await;
        }
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn small_round_robin_with_and_without_columns() {
    let rng = &mut random::seeded(8);
    for (fields, first, count) in [(0, 0, 4), (2, 5, 7), (0, 1, 300), (3, usize::MAX, 1000)] {
        let host = random::batch(rng, &mixed_fields()[..fields], 9000, Shape::default());
        let ids = (0..9000).map(|row| ((first % count + row) % count) as u32);
        let by = PartitionBy::RoundRobin { first };
        check(
            &host,
            &gpu::upload(&host).await,
            by,
            &ids.collect_vec(),
            count,
        )
        .await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn small_long_tails_of_strings_and_lists() {
    let rng = &mut random::seeded(9);
    let length = |row| match row {
        700 | 701 | 2999 => 450_000,
        800 => 1023,
        801 => 1024,
        1000..2500 => 0,
        _ => rng.random_range(0..40),
    };
    let lengths = (0..3000).map(length).collect_vec();
    let bytes: Vec<u8> = rng.random_iter().take(lengths.iter().sum()).collect();
    let offsets = arrow::buffer::OffsetBuffer::from_lengths(lengths);
    let strings = BinaryArray::new(offsets.clone(), bytes.clone().into(), None);
    let item = Arc::new(Field::new_list_field(DataType::UInt8, false));
    let lists = ListArray::new(item, offsets, Arc::new(UInt8Array::from(bytes)), None);
    let host = table([Arc::new(strings) as ArrayRef, Arc::new(lists)]);
    for count in [2, 5] {
        check_random_ids(rng, &host, count, 0.0).await;
    }

    // Short strings, far from the start of their tile.
    let text = |row: usize| row.to_string().repeat(if row == 5 { 5 << 20 } else { 1 });
    let strings: ArrayRef = Arc::new(StringArray::from_iter_values((0..5000).map(text)));
    check_random_ids(rng, &table([strings]), 5, 0.0).await;
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn every_key_type_hashes_as_in_datafusion_first_and_later() {
    for (seed, nulls) in [(10, 0.0), (11, 0.2)] {
        let rng = &mut random::seeded(seed);
        let shape = Shape {
            nulls,
            ..Shape::default()
        };
        for key in all_fields(rng) {
            let fields = [key, Field::new("other", DataType::Int32, true)];
            let host = random::batch(rng, &fields, 203, shape);
            let (host, device) = (host.slice(3, 200), gpu::upload(&host).await.slice(3, 200));
            check_hash(&host, &device, &[0], [61, 64][seed as usize % 2]).await;
            check_hash(&host, &device, &[1, 0, 0], 13).await;
        }
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn small_strings_of_every_length_and_odd_values_hash_as_in_datafusion() {
    use DataType::*;
    let rng = &mut random::seeded(12);
    let text = |len| {
        (0..len)
            .map(|_| rng.random_range('a'..='z'))
            .collect::<String>()
    };
    let texts = StringArray::from_iter_values((0..600).map(text));
    let odd = [0.0, -0.0, f64::NAN, -f64::NAN, f64::INFINITY, -1.5];
    let floats = Float64Array::from_iter_values(odd.into_iter().cycle().take(600));
    let keys = Int8Array::from_iter((0..600).map(|row| (row % 5 > 0).then_some((row % 3) as i8)));
    let with_a_null = StringArray::from(vec![Some("a"), None, Some("")]);
    let columns = ([Utf8, Binary, Utf8View]
        .map(|to| cast(&texts, &to).unwrap())
        .into_iter())
    .chain([Float16, Float32, Float64].map(|to| cast(&floats, &to).unwrap()))
    .chain([Arc::new(DictionaryArray::new(keys, Arc::new(with_a_null))) as ArrayRef]);
    let host = table(columns);
    let device = gpu::upload(&host).await;
    for key in 0..host.num_columns() {
        check_hash(&host, &device, &[key], 251).await;
        check_hash(&host, &device, &[0, key], 65_521).await;
    }
    check_hash(&host, &device, &(0..19).map(|n| n % 7).collect_vec(), 100).await;
}

async fn partition_by(ids: ArrayRef, count: usize) -> datafusion::error::Result<Partitioned> {
    let rows = random::batch(
        &mut random::seeded(13),
        &mixed_fields(),
        9000,
        Shape::default(),
    );
    let by = PartitionBy::Ids(gpu::upload(&table([ids])).await);
    gpu::upload(&rows).await.partition(by, count).await
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn small_bad_input_is_named() {
    use DataType::*;
    let ids = |bad: Option<i64>, data_type| {
        let id = |row| {
            if row == 8500 || row == 8999 {
                bad
            } else {
                Some(1)
            }
        };
        cast(&Int64Array::from_iter((0..9000).map(id)), &data_type).unwrap()
    };
    let cases = [
        (ids(None, Int32), 4, "row 8500 is null"),
        (ids(None, UInt8), 1000, "row 8500 is null"),
        (ids(Some(3), UInt16), 3, "row 8500 is not within 0..3"),
        (ids(Some(-1), Int8), 256, "row 8500 is not within 0..256"),
        (
            ids(Some(-2), Int16),
            65_536,
            "row 8500 is not within 0..65536",
        ),
        (ids(Some(-1), Int32), 300, "row 8500 is not within 0..300"),
        (ids(Some(1 << 32), UInt64), 2, "row 8500 is not within 0..2"),
        (ids(Some(1), Int64), 1, "row 0 is not within 0..1"),
        (ids(Some(1), Int32), 0, "from 1 to 65536, not 0"),
        (ids(Some(1), Int32), 65_537, "from 1 to 65536, not 65537"),
        (ids(Some(1), Float32), 2, "one integer column"),
        (
            ids(Some(1), Int32).slice(0, 5),
            2,
            "9000 rows cannot be partitioned by columns of 5",
        ),
    ];
    for (ids, count, expected) in cases {
        let error = partition_by(ids, count).await.unwrap_err().to_string();
        assert!(error.contains(expected), "{error} lacks {expected}");
    }
}

fn gather(batch: &DeviceBatch, indices: &[u32]) -> datafusion::error::Result<DeviceBatch> {
    assert!(indices.iter().all(|row| (*row as usize) < batch.num_rows()));
    gpu::device().run_blocking(|stream| {
        let buffer = stream.alloc(size_of_val(indices))?;
        stream.write(&buffer, indices)?;
        // SAFETY: the indices were checked above.
        unsafe { internals::gather(stream, batch, &buffer) }
    })
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn small_gathers_repeat_rows_of_every_type() {
    let rng = &mut random::seeded(14);
    let fields = all_fields(rng);
    let host = random::batch(rng, &fields, 300, Shape::default());
    let device = gpu::upload(&host).await;
    for rows in [0, 1024, 1500] {
        let indices = random_ids(rng, rows, 300, 0.0);
        let found = gpu::download(&gather(&device, &indices).unwrap()).await;
        let expected = arrow::compute::take_record_batch(&host, &UInt32Array::from(indices));
        assert_same(&found, &expected.unwrap(), "gather");
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn small_strings_beyond_their_offsets_are_refused() {
    let long: ArrayRef = Arc::new(StringArray::from(vec!["x".repeat(1 << 20)]));
    let error = gather(&gpu::upload(&table([long])).await, &[0; 2048]).unwrap_err();
    let expected = "2147483648 bytes of strings do not fit 32-bit offsets";
    assert!(error.to_string().contains(expected), "{error}");
}
