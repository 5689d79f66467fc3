//! DataFrames to and from device batches.

use datafusion::prelude::SessionContext;
use datafusion_cuda::{DeviceBatches, DeviceDataFrame};
use futures::stream;

use super::download;
use crate::gpu;
use crate::sql::support::*;

/// A session without `with_gpu()`, whose table `t` has 20,000 rows.
async fn session(folder: &Folder) -> SessionContext {
    gpu::is_emulated();
    let keys = integers((0..20_000).map(|id| id % 7));
    let table = batch([("id", integers(0..20_000)), ("k", keys)]);
    folder.put("0.parquet", encode(&table, paged(5000, 1000)));
    let ctx = stock();
    create_table(&ctx, &folder.path("")).await.unwrap();
    ctx
}

#[tokio::test]
async fn any_query_gives_its_rows_on_the_device() {
    let folder = Folder::new();
    let ctx = session(&folder).await;
    for sql in [
        "select k, sum(id) from t group by k order by k desc",
        "select id from t order by k, id desc limit 9000",
        "select id, exp(k) from t where id < 50 order by id",
        "select k, rank() over (order by id) from t where id < 9 order by 2",
        "select 1 where false",
        "values (1, 'a')",
    ] {
        let batches = ctx.sql(sql).await.unwrap().execute_on_device().await;
        let actual = rows(&[download(batches.unwrap()).await]);
        assert_eq!(actual, run(&ctx, sql).await.rows(), "{sql}");
    }
}

#[tokio::test]
async fn rows_that_the_device_makes_do_not_pass_through_the_host() {
    let folder = Folder::new();
    let ctx = session(&folder).await;
    let frame = ctx.sql("select id, count(*) from t group by id").await;
    let batches = frame.unwrap().collect_on_device().await.unwrap();
    // The host would have cut them to its batch size.
    let sizes: Vec<_> = batches.iter().map(|batch| batch.num_rows()).collect();
    assert_eq!(sizes, [20_000]);
}

#[tokio::test]
async fn device_batches_are_a_table() {
    let host = batch([("id", integers(0..100)), ("k", integers(100..200))]);
    let batches = [Ok(gpu::upload(&host).await), Ok(gpu::upload(&host).await)];
    let ctx = Side::Device.session();
    let batches = DeviceBatches::new(host.schema(), stream::iter(batches));
    let table = batches.into_data_frame(&ctx).await.unwrap().into_view();
    ctx.register_table("t", table).unwrap();

    let ran = run(
        &ctx,
        "select sum(a.k) from t a join t b using (id) where a.id < 2",
    )
    .await;
    assert_eq!(ran.rows(), ["804"]);
    assert_mentions(
        &ran.explain(),
        &["GpuHashJoinExec", "200 rows in device memory"],
    );
    assert!(
        !ran.explain().contains("GpuToHostExec"),
        "{}",
        ran.explain()
    );
    assert_eq!(answer(&ctx, "select count(*) from t").await, "200");
}

#[tokio::test]
async fn without_a_gpu_it_is_an_error() {
    let frame = Side::Host.session().sql("select 1").await.unwrap();
    let error = frame.collect_on_device().await.unwrap_err();
    assert_mentions(&error.to_string(), &["no GPU 1000"]);
}
