//! How many requests a scan makes, and how many at once.

use std::time::Duration;

use datafusion::prelude::SessionConfig;
use datafusion_cuda::WithGpu;

use super::*;
use crate::sql::store::{LOCATION, TestStore};

on_both_sides!(
    a_scan_makes_no_more_requests_than_datafusion,
    requests_overlap_within_one_bound_for_all_partitions,
);

async fn a_scan_makes_no_more_requests_than_datafusion(side: Side) {
    let column = |step: i64| integers((0..12_000).map(move |row| row * step));
    let rows = batch([("a", column(1)), ("b", column(3)), ("c", column(7))]);
    let queries = [
        "select sum(a + b + c) from t",
        "select sum(a + c) from t",
        "select sum(c) from t where a < 100 or a between 8000 and 8100",
    ];
    for (files, group_rows) in [(1, 12_000), (1, 1500), (5, 12_000), (5, 6000)] {
        let mut counts = Vec::new();
        for ctx in [stock(), uncached(side.session()).await] {
            let store = TestStore::register(&ctx);
            store.set_latency(Duration::from_millis(30));
            for file in 0..files {
                let bytes = Kind::Parquet.encode(&rows, group_rows).await;
                store.write(&Kind::Parquet.name(file), bytes).await;
            }
            create_table(&ctx, LOCATION).await.unwrap();
            let mut steps = vec![(String::new(), store.take_reads().len())];
            for sql in queries {
                store.take_listings();
                steps.push((answer(&ctx, sql).await, store.take_reads().len()));
                assert!(store.take_listings() <= 1);
            }
            counts.push(steps);
        }
        let case = format!("{files} files in groups of {group_rows}: {counts:?}");
        for (stock, ours) in counts[0].iter().zip(&counts[1]) {
            assert!(
                ours.0 == stock.0 && (1..=stock.1).contains(&ours.1),
                "{case}"
            );
        }
        assert!(
            group_rows == 12_000 || counts[1][1].1 < counts[0][1].1,
            "{case}"
        );
    }
}

async fn requests_overlap_within_one_bound_for_all_partitions(side: Side) {
    const FILES: usize = 200;
    let partitions = match side {
        Side::Host => [(1, 4), (50, 128)],
        Side::Device => [(1, 128), (2, 128)],
    };
    for (partitions, at_once) in partitions {
        let config: SessionConfig = side.config().with_target_partitions(partitions);
        let ctx = SessionContext::new_with_config(config).with_gpu().unwrap();
        let (ctx, file) = (uncached(ctx).await, Kind::Parquet.constant(1, 5).await);
        let store = TestStore::register(&ctx);
        for name in 0..FILES {
            store.write(&Kind::Parquet.name(name), file.clone()).await;
        }
        create_table(&ctx, LOCATION).await.unwrap();
        store.hold(true);
        let query = tokio::spawn(async move { answer(&ctx, "select sum(a) from t").await });
        store.wait_until_unanswered(|count| count >= at_once).await;
        tokio::time::sleep(Duration::from_millis(100)).await;
        store.wait_until_unanswered(|count| count == at_once).await;
        store.hold(false);
        assert_eq!(query.await.unwrap(), (5 * FILES).to_string());
    }
}
