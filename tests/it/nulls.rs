//! Pushing the nulls of structs down into their fields.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::datatypes::{DataType, Field};
use datafusion_cuda::internals::{self, Bitmap, MaskSegment, MaskTable};
use itertools::Itertools;
use rand::prelude::*;

use crate::gpu;
use crate::random::{self, Shape};

/// Asserts that all within `array` is null where `parent` is, and empty where it is null.
fn assert_superimposed(array: &dyn Array, parent: Option<&NullBuffer>) {
    let data_type = array.data_type();
    assert_eq!(
        NullBuffer::union(array.nulls(), parent).map_or(0, |all| all.null_count()),
        array.null_count(),
        "{data_type}"
    );
    let lengths: Vec<usize> = match data_type {
        DataType::Utf8 => array.as_string::<i32>().offsets().lengths().collect(),
        DataType::LargeBinary => array.as_binary::<i64>().offsets().lengths().collect(),
        DataType::Utf8View => array
            .as_string_view()
            .lengths()
            .map(|n| n as usize)
            .collect(),
        DataType::List(_) => array.as_list::<i32>().offsets().lengths().collect(),
        DataType::LargeList(_) => array.as_list::<i64>().offsets().lengths().collect(),
        DataType::Map(..) => array.as_map().offsets().lengths().collect(),
        _ => Vec::new(),
    };
    let is_empty_or_valid = |(row, length)| length == 0 || array.is_valid(row);
    assert!(
        lengths.into_iter().enumerate().all(is_empty_or_valid),
        "{data_type}"
    );
    let inherited = array.as_struct_opt().and_then(|parent| parent.nulls());
    for child in array.to_data().child_data() {
        assert_superimposed(&make_array(child.clone()), inherited);
    }
}

/// Structs nested `depth` deep, each with a number, strings and a list.
fn nested(depth: usize) -> Field {
    use DataType::*;
    let leaves = [
        Int32,
        Utf8,
        LargeBinary,
        Utf8View,
        DataType::new_list(Utf8, true),
    ];
    let leaves = leaves.map(|leaf| Field::new(leaf.to_string(), leaf, true));
    let inner = (depth > 1).then(|| nested(depth - 1));
    Field::new_struct("s", leaves.into_iter().chain(inner).collect_vec(), true)
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn small_fields_of_null_structs_become_null_and_empty() {
    for seed in 0..10 {
        let rng = &mut random::seeded(seed);
        let mut fields = vec![nested(3), Field::new_list("l", nested(2), true)];
        for depth in 0..4 {
            let inner = random::field(rng, "inner", depth);
            fields.push(Field::new_struct("s", vec![inner], true));
        }
        let (rows, skipped) = (
            [0, 1, 4100, 300][seed.min(3) as usize],
            rng.random_range(0..40),
        );
        let shape = Shape {
            longest_list: 2,
            ..Shape::default()
        };
        let host = random::batch(rng, &fields, skipped + rows, shape);
        let device = gpu::upload(&host).await.slice(skipped, rows);
        let found = gpu::download(&device.superimpose_nulls().await.unwrap()).await;
        // Equality does not look under a null, so this shows that no visible value has changed.
        assert!(found == host.slice(skipped, rows), "seed {seed}");
        for column in found.columns() {
            assert_superimposed(column, None);
        }
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn small_null_fields_and_batches_without_nulls_are_left_alone() {
    let fields = [Field::new_struct(
        "s",
        vec![Field::new("n", DataType::Null, true)],
        true,
    )];
    let with_null_type = random::batch(&mut random::seeded(0), &fields, 50, Shape::default());
    let numbers: ArrayRef = Arc::new(Int8Array::from(vec![1, 2]));
    for host in [
        with_null_type,
        RecordBatch::try_from_iter([("n", numbers)]).unwrap(),
    ] {
        let found = gpu::upload(&host).await.superimpose_nulls().await.unwrap();
        assert_eq!(gpu::download(&found).await, host);
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn launches_do_not_grow_with_columns_or_depth() {
    let mut launches = Vec::new();
    for (columns, depth) in [(1, 1), (20, 1), (2, 12)] {
        let fields = vec![nested(depth); columns];
        let host = random::batch(&mut random::seeded(1), &fields, 100, Shape::default());
        let batch = gpu::upload(&host).await;
        let count = |stream: &internals::Stream| {
            internals::superimpose_nulls(stream, &batch).map(|_| stream.launches())
        };
        launches.push(gpu::device().run_blocking(count).unwrap());
    }
    assert!(
        launches[0] > 0 && launches.iter().all_equal(),
        "{launches:?}"
    );
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
fn small_segments_are_anded_and_counted_in_one_launch() {
    let rng = &mut random::seeded(2);
    let bytes: Vec<u8> = (0..4000)
        .map(|_| rng.random::<u8>() | rng.random::<u8>())
        .collect();
    let job = |stream: &internals::Stream| {
        let buffer = stream.alloc(bytes.len())?;
        stream.write(&buffer, &bytes)?;
        let mut segment = |(len, masks)| {
            let mask = |_| Bitmap {
                buffer: buffer.clone(),
                offset: rng.random_range(0..=bytes.len() * 8 - len),
            };
            let masks = (0..masks).map(mask).collect();
            MaskSegment { masks, len }
        };
        let lengths = [0, 1, 31, 32, 33, 0, 4095, 4096, 4097, 32_000, 0];
        let segments = lengths
            .into_iter()
            .cartesian_product([0, 1, 5])
            .map(&mut segment)
            .collect_vec();
        let table = MaskTable::try_new(stream, &segments)?;
        let anded = table.and()?;
        assert_eq!(stream.launches(), 1);
        for (index, MaskSegment { masks, len }) in segments.iter().enumerate() {
            let bits = |mask: &Bitmap| BooleanBuffer::new(bytes.clone().into(), mask.offset, *len);
            let expected = masks
                .iter()
                .fold(BooleanBuffer::new_set(*len), |all, mask| &all & &bits(mask));
            let found = stream.read::<u8>(&anded.mask(index).buffer)?.into_inner();
            assert_eq!(BooleanBuffer::new(found, 0, *len), expected);
            assert_eq!(
                anded.null_counts[index] as usize,
                len - expected.count_set_bits()
            );
        }
        Ok(())
    };
    gpu::device().run_blocking(job).unwrap();
}
