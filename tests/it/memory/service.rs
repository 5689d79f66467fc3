//! Many queries and sessions in one process.

use std::sync::Arc;
use std::time::Duration;

use datafusion::common::runtime::JoinSet;
use datafusion_cuda::MemoryUse;
use futures::StreamExt;
use itertools::Itertools;
use rand::prelude::*;

use super::{assert_all_freed, eventually, set_limit};
use crate::gpu;
use crate::operators::Both;
use crate::random::seeded;
use crate::sql::support::*;

mod alone {
    alone!(Any:
        a_thousand_sessions_leak_nothing,
        concurrent_and_cancelled_queries_are_right_and_leave_nothing,
        paused_queries_hold_up_no_other,
    );
}

/// Waits until the idle device has given back all that it kept for reuse.
async fn assert_all_given_back() {
    let is_empty = |memory: &MemoryUse| memory.reserved + memory.pinned + memory.on_host == 0;
    eventually(|| gpu::device().take_memory_use(), is_empty).await;
}

fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"));
    let kilobytes = line.unwrap().split_whitespace().next().unwrap();
    kilobytes.parse::<usize>().unwrap() << 10
}

async fn a_thousand_sessions_leak_nothing() {
    let folder = Folder::of(&batch([("a", integers(0..10))]), defaults());
    let mut resident = Vec::new();
    for number in 0..1000 {
        let ctx = Side::Device.table(&folder).await;
        let sum = answer(&ctx, &format!("select sum(a + {number}) from t")).await;
        assert_eq!(sum, (45 + 10 * number).to_string());
        let runtime = Arc::downgrade(&ctx.runtime_env());
        drop(ctx);
        eventually(|| runtime.strong_count(), |holders| *holders == 0).await;
        if number % 800 == 199 {
            assert_all_given_back().await;
            resident.push(resident_bytes());
        }
    }
    // A session takes several hundred kilobytes.
    assert!(resident[1] < resident[0] + (16 << 20), "{resident:?}");
}

async fn concurrent_and_cancelled_queries_are_right_and_leave_nothing() {
    const LIMIT: usize = 1 << 20;
    let both = Both::new(10, 600).await;
    set_limit(&both.ours, LIMIT).await;
    let mut cases = Vec::new();
    for sql in [
        "select sum(n) from t where k > 0",
        "select id, phrase from t order by phrase, id",
        "select dt, count(*), max(s) from t group by dt",
        "select l.phrase, r.s from t l join m r on l.id = r.id + 1",
    ] {
        cases.push((sql, run(&both.stock, sql).await.rows()));
    }
    let mut clients = JoinSet::new();
    for client in 0..12 {
        let (ctx, cases, mut rng) = (both.ours.clone(), cases.clone(), seeded(client));
        clients.spawn(async move {
            for turn in client..client + 3 {
                let (sql, expected) = cases.choose(&mut rng).unwrap();
                let patience = match turn % 3 {
                    0 => Duration::from_micros(1 << rng.random_range(10..20)),
                    _ => Duration::MAX,
                };
                if let Ok(ran) = tokio::time::timeout(patience, run(&ctx, sql)).await {
                    assert!(
                        ran.rows().iter().sorted().eq(expected.iter().sorted()),
                        "{sql}"
                    );
                }
            }
        });
    }
    clients.join_all().await;
    assert!(gpu::device().take_memory_use().peak <= LIMIT);
    assert_all_freed(&gpu::device(), &both.ours).await;
    assert_all_given_back().await;
}

async fn paused_queries_hold_up_no_other() {
    const LIMIT: usize = 128 << 10;
    let both = Both::new(11, 600).await;
    set_limit(&both.ours, LIMIT).await;
    both.set("set datafusion.execution.batch_size = 16").await;
    let mut paused = Vec::new();
    for _ in 0..4 {
        let frame = both
            .ours
            .sql("select l.phrase, r.s from t l join t r using (id)")
            .await;
        let mut batches = frame.unwrap().execute_stream().await.unwrap();
        batches.next().await.unwrap().unwrap();
        paused.push(batches);
    }
    assert!(gpu::device().take_memory_use().now > LIMIT / 16);
    both.on_device("select k, sum(n) from u group by k order by k")
        .await;
    drop(paused);
    assert_all_freed(&gpu::device(), &both.ours).await;
}
