//! Sorts, top-k and limits.

use super::{Both, TINY_BATCHES};
use crate::sql::support::run;

const ORDERS: [&str; 6] = [
    "k desc, tiny nulls first, b",
    "s desc nulls last, b nulls first",
    "phrase",
    "edge, single desc",
    "wide desc",
    "b, uns, big desc",
];

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn few_rows_are_merged() {
    let both = Both::new(30, 500).await;
    for order in ORDERS.into_iter().chain(["n % 7, dt desc, ts"]) {
        both.on_device(&format!("select * from t order by {order}, id"))
            .await;
        both.on_device(&format!("select s from m order by {order}, id desc"))
            .await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn many_rows_are_partitioned_byte_by_byte() {
    let both = Both::new(31, 150).await;
    run(&both.ours, TINY_BATCHES).await;
    let long = format!(
        "case when b then '{}' else s end desc",
        "thirteen".repeat(20)
    );
    for order in ORDERS.into_iter().chain([long.as_str()]) {
        both.on_device(&format!("select id from t order by {order}, id"))
            .await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn top_rows_and_limits() {
    let both = Both::new(32, 2400).await;
    for order in ["k desc, s, id", "phrase nulls first, id desc", "id desc"] {
        for limit in ["1", "5 offset 3", "700", "5000"] {
            both.on_device(&format!(
                "select id, phrase from t order by {order} limit {limit}"
            ))
            .await;
        }
    }
    both.on_device("select s from t order by id offset 2390")
        .await;
    for rows in [
        "t where n > 0",
        "t join u using (id)",
        "(select distinct n from t)",
    ] {
        both.on_device(&format!(
            "select count(*) from (select * from {rows} limit 17 offset 2)"
        ))
        .await;
    }
}
