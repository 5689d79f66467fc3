//! The device cache when it is full.

use super::set_limit;
use crate::gpu;
use crate::sql::support::*;

mod alone {
    alone!(Any:
        a_table_larger_than_the_cache_keeps_one_part_there,
        the_cache_gives_way_to_a_query,
    );
}

const ROWS: i64 = 40_000;

/// Tables `t` and `u`, each with a column of 320 KB that cannot be made narrower.
async fn session() -> (datafusion::prelude::SessionContext, Folder) {
    let (ctx, folder) = (Side::Device.session(), Folder::new());
    run(&ctx, "set gpu.verify = false").await;
    for name in ["t", "u"] {
        for file in 0..10 {
            let rows = (file * ROWS / 10..(file + 1) * ROWS / 10).map(|row| (row + 1) << 32);
            folder.write(
                &format!("{name}/{file}.parquet"),
                &batch([("n", integers(rows))]),
            );
        }
        let options = Default::default();
        (ctx.register_parquet(name, folder.path(name), options).await).unwrap();
    }
    (ctx, folder)
}

async fn a_table_larger_than_the_cache_keeps_one_part_there() {
    let (ctx, _folder) = session().await;
    run(&ctx, "set gpu.cache_size = '100K'").await;
    let served = async |table: &str| {
        let ran = run(
            &ctx,
            &format!("select max(n + 0) from {table} where n % 2 = 0"),
        )
        .await;
        assert_eq!(ran.rows(), [(ROWS << 32).to_string()]);
        assert!(gpu::device().cached_bytes() <= 100 << 10);
        ran.metric("values_from_cache")
    };
    for table in ["t", "u"] {
        assert_eq!(served(table).await, 0);
        for _ in 0..3 {
            assert_eq!(served(table).await, 12_000);
        }
    }
    // It has been read before, so it has to show that it is wanted again.
    assert_eq!(served("t").await + served("t").await, 0);
    assert_eq!(served("t").await, 12_000);
}

async fn the_cache_gives_way_to_a_query() {
    let (ctx, folder) = session().await;
    set_limit(&ctx, 400 << 10).await;
    run(&ctx, "set gpu.cache_size = '400K'").await;
    let device = gpu::device();
    run(&ctx, "select sum(n) from t").await;
    let filled = device.cached_bytes();
    assert!(filled > 0);
    device.take_memory_use();
    let other = Side::Device.session();
    create_table(&other, &folder.path("u")).await.unwrap();
    let sql = "select count(*) from t l join t r using (n)";
    assert_eq!(answer(&other, sql).await, ROWS.to_string());
    assert!(device.cached_bytes() < filled);
    assert!(device.take_memory_use().peak <= 400 << 10);
}
