//! What ten times the rows or columns cost, counted and not timed.

use arrow::array::RecordBatch;
use futures::TryStreamExt;

use super::faults::calls_of;
use super::set_limit;
use crate::gpu;
use crate::sql::support::*;

mod alone {
    alone!(Emulated:
        a_streaming_scan_holds_no_more_of_a_longer_file,
        a_wider_download_takes_no_more_calls_a_column,
    );
}

async fn a_streaming_scan_holds_no_more_of_a_longer_file() {
    let mut peaks = Vec::new();
    for rows in [200_000, 2_000_000] {
        let layout = paged(10_000, 10_000).set_dictionary_enabled(false);
        let folder = Folder::of(&batch([("a", integers(0..rows))]), layout);
        let ctx = Side::Device.table(&folder).await;
        run(&ctx, "set gpu.verify = false").await;
        run(&ctx, "set datafusion.execution.target_partitions = 1").await;
        // The limit sets the size of a round, but has room for the whole file.
        set_limit(&ctx, 24 << 20).await;
        gpu::device().take_memory_use();
        let ran = run(&ctx, "select a from t").await;
        let read: usize = ran.batches.iter().map(RecordBatch::num_rows).sum();
        assert_eq!(read as i64, rows);
        peaks.push(gpu::device().take_memory_use().peak);
    }
    assert!(peaks[1] < 3 * peaks[0] && peaks[1] < 4 << 20, "{peaks:?}");
}

async fn a_wider_download_takes_no_more_calls_a_column() {
    let (column, mut calls) = (integers(0..32_768), Vec::new());
    for width in [50, 500] {
        let columns = (0..width).map(|index| (format!("c{index}"), column.clone()));
        let rows = gpu::upload(&RecordBatch::try_from_iter(columns).unwrap()).await;
        let download = rows.download(8192).try_for_each(async |_| Ok(()));
        calls.push(calls_of(async || download.await.unwrap()).await);
    }
    assert!((50..=10 * calls[0]).contains(&calls[1]), "{calls:?}");
}
