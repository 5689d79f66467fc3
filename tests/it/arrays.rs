//! Arrays on their way to the device and back.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringViewArray, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::Field;
use futures::TryStreamExt;
use rand::Rng;

use crate::gpu;
use crate::random::{self, Shape};

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn every_type_comes_back_sliced_and_in_batches() {
    for seed in 0..12 {
        let rng = &mut random::seeded(seed);
        let flat = random::flat_types()
            .into_iter()
            .map(|flat| Field::new("flat", flat, true));
        let fields: Vec<_> = flat
            .chain((1..4).map(|d| random::field(rng, "nested", d)))
            .collect();
        let rows = [0, 1, 700][seed.min(2) as usize];
        let host = random::batch(rng, &fields, rows + 9, Shape::default()).slice(5, rows);
        let start = rng.random_range(0..=rows / 2);
        let batch_size = rng.random_range(20..400);

        let sliced = gpu::upload(&host).await.slice(start, rows - start);
        let batches: Vec<_> = sliced.download(batch_size).try_collect().await.unwrap();
        let expected: Vec<_> = (start..rows)
            .step_by(batch_size)
            .map(|at| host.slice(at, batch_size.min(rows - at)))
            .collect();
        assert_eq!(batches, expected, "seed {seed}");
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn a_large_batch_crosses_in_pieces_and_each_batch_owns_its_memory() {
    let numbers: ArrayRef = Arc::new(UInt32Array::from_iter_values(0..5_000_000));
    let host = RecordBatch::try_from_iter([("n", numbers)]).unwrap();
    let batches: Vec<_> = gpu::upload(&host)
        .await
        .download(8192)
        .try_collect()
        .await
        .unwrap();
    assert_eq!(
        arrow::compute::concat_batches(&host.schema(), &batches).unwrap(),
        host
    );
    assert!(
        batches
            .iter()
            .all(|batch| batch.column(0).get_buffer_memory_size() <= 8192 * 4)
    );
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn downloaded_views_hold_only_their_own_bytes() {
    let words = StringViewArray::from_iter_values((0..1000).map(|n| format!("{n:020}")));
    let picked = take(
        &words,
        &UInt32Array::from_iter_values((0..1000).rev()),
        None,
    )
    .unwrap();
    let host = RecordBatch::try_from_iter([("s", picked)]).unwrap();
    let batches: Vec<_> = gpu::upload(&host)
        .await
        .download(100)
        .try_collect()
        .await
        .unwrap();
    for batch in batches {
        assert_eq!(
            batch.column(0).as_string_view().data_buffers()[0].len(),
            100 * 20
        );
    }
}
