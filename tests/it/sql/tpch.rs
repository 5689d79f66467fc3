//! The TPC-H example's data and queries, at a tiny scale.

#[path = "../../../examples/tpch/data.rs"]
pub mod data;
#[path = "../../../examples/tpch/queries.rs"]
#[expect(dead_code, reason = "only the example reports times")]
pub mod queries;

use std::path::Path;

use itertools::Itertools;

use super::support::{Folder, Side, run, stock};
use crate::operators::host_operators;

on_both_sides!(every_query_equals_stock);

async fn every_query_equals_stock(side: Side) {
    assert_queries_equal_stock(side, data::Format::Parquet).await;
}

#[tokio::test(flavor = "multi_thread")]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn query_15_over_doubles_always_finds_its_row() {
    let (scale, runs) = if crate::gpu::is_emulated() {
        (0.002, 3)
    } else {
        (0.02, 100)
    };
    let (folder, ctx) = (Folder::new(), Side::Device.session());
    let path = folder.path("");
    data::generate(Path::new(&path), scale).unwrap();
    data::register(&ctx, Path::new(&path)).await.unwrap();
    let doubles = ["l_extendedprice", "l_discount"].map(|name| format!("{name}::double as {name}"));
    let (doubles, copy) = (doubles.iter().join(", "), folder.path("doubles/"));
    for statement in [
        "set gpu.verify = false".to_owned(),
        format!(
            "copy (select l_suppkey, l_shipdate, {doubles} from lineitem) to '{copy}' stored as parquet"
        ),
        "drop table lineitem".to_owned(),
        format!("create external table lineitem stored as parquet location '{copy}'"),
    ] {
        run(&ctx, &statement).await;
    }
    for _ in 0..runs {
        let ran = run(&ctx, queries::QUERIES[14]).await;
        assert_eq!(host_operators(ran.plan.as_ref()), [""; 0]);
        assert_eq!(ran.rows().len(), 1);
    }
}

pub async fn assert_queries_equal_stock(side: Side, format: data::Format) {
    let folder = Folder::new();
    let path = folder.path("");
    let path = Path::new(&path);
    assert_eq!(data::generate(path, 0.002).unwrap(), 8);
    assert_eq!(data::generate(path, 0.002).unwrap(), 0);
    let (ours, stock) = (side.session(), stock());
    data::register_as(&ours, path, format).await.unwrap();
    data::register(&stock, path).await.unwrap();
    for (number, sql) in (1..).zip(queries::QUERIES) {
        let expected = queries::run(&stock, sql).await.unwrap();
        let outcome = queries::run(&ours, sql).await.unwrap();
        assert!(outcome.has_same_rows(&expected), "query {number}");
        if side == Side::Device {
            let plan = ours.sql(sql).await.unwrap().create_physical_plan().await;
            let plan = plan.unwrap();
            assert_eq!(host_operators(plan.as_ref()), [""; 0], "query {number}");
        }
        let used = (outcome.pages_on_host > 0, outcome.pages_on_device > 0);
        assert_eq!(
            used,
            (side == Side::Host, side == Side::Device),
            "query {number}"
        );
    }
}
