//! A bad file gives an error that names it and the cause, and the next query works.

use std::fs;

use datafusion::prelude::SessionContext;
use datafusion_cuda::GpuTableProvider;
use parquet::basic::Compression;
use rand::Rng;

use super::store::{LOCATION, TestStore};
use super::support::*;

on_both_sides!(
    a_bad_footer_is_named_when_the_table_is_made,
    a_file_that_goes_bad_later_is_named,
    a_missing_file_is_named,
    a_store_that_fails_or_cuts_short_is_an_error,
    random_damage_gives_rows_or_a_named_error,
);

fn good_file() -> Vec<u8> {
    let rows = batch([("a", integers((0..1000).map(|i| i % 100)))]);
    encode(&rows, paged(500, 250).set_compression(Compression::SNAPPY))
}

/// Each with a word of its cause.
fn bad_footers() -> Vec<(Vec<u8>, &'static str)> {
    let good = good_file();
    let end = good.len();
    let with = |range: std::ops::Range<usize>, byte| {
        let mut file = good.clone();
        file[range].fill(byte);
        file
    };
    vec![
        (good[..end / 2].to_vec(), "cut off"),
        (b"a,b\n1,2\n3,4\n".to_vec(), "not a Parquet file"),
        (b"PAR".to_vec(), "cut off"),
        (with(end - 8..end - 4, 0x7f), "damaged"),
        (with(end - 400..end - 8, 0xff), "damaged"),
    ]
}

async fn assert_next_query_works(ctx: &SessionContext) {
    let folder = Folder::of(&batch([("a", integers([1, 2]))]), defaults());
    let frame = ctx.read_parquet(folder.path(""), Default::default()).await;
    assert_eq!(rows(&frame.unwrap().collect().await.unwrap()), ["1", "2"]);
}

async fn a_bad_footer_is_named_when_the_table_is_made(side: Side) {
    for (file, cause) in bad_footers() {
        let (ctx, folder) = (side.session(), Folder::new());
        folder.put("good.parquet", good_file());
        folder.put("bad.parquet", file);
        let location = folder.path("");
        let errors = [
            create_table(&ctx, &location).await.err(),
            (ctx.register_parquet("t", &location, Default::default())
                .await)
                .err(),
            GpuTableProvider::try_new(&stock().state(), &location)
                .await
                .err(),
        ];
        for error in errors {
            assert_mentions(&error.unwrap().to_string(), &["bad.parquet", cause]);
        }
        assert_next_query_works(&ctx).await;
    }
}

async fn a_file_that_goes_bad_later_is_named(side: Side) {
    let folder = Folder::new();
    folder.put("good.parquet", good_file());
    let ctx = side.table(&folder).await;
    let mut bad_page = good_file();
    bad_page[4..60].fill(0xff);
    for collect in [true, false] {
        run(
            &ctx,
            &format!("set datafusion.execution.collect_statistics = {collect}"),
        )
        .await;
        for (file, cause) in bad_footers().into_iter().chain([(bad_page.clone(), "")]) {
            let _ = fs::remove_file(folder.path("bad.parquet"));
            assert_eq!(answer(&ctx, "select sum(a) from t").await, "49500");
            folder.put("bad.parquet", file);
            assert_mentions(
                &error(&ctx, "select sum(a) from t").await,
                &["bad.parquet", cause],
            );
        }
    }
}

async fn a_missing_file_is_named(side: Side) {
    let folder = Folder::new();
    let (ctx, path) = (side.session(), folder.path("gone.parquet"));
    let never_there = create_table(&ctx, &path).await.unwrap_err();
    assert_mentions(
        &never_there.to_string(),
        &["gone.parquet", "No files found"],
    );

    folder.put("gone.parquet", good_file());
    create_table(&ctx, &path).await.unwrap();
    folder.put("gone.parquet", "");
    assert_mentions(
        &error(&ctx, "select a from t").await,
        &["gone.parquet", "empty"],
    );
    fs::remove_file(&path).unwrap();
    assert_mentions(
        &error(&ctx, "select a from t").await,
        &["gone.parquet", "missing"],
    );
    assert_next_query_works(&ctx).await;
}

async fn a_store_that_fails_or_cuts_short_is_an_error(side: Side) {
    let ctx = side.session();
    let store = TestStore::register(&ctx);
    store.write("0.parquet", good_file()).await;
    create_table(&ctx, LOCATION).await.unwrap();
    let sql = "select sum(a) from t";
    store.spoil(|_| {
        let source = "out of order".into();
        Err(object_store::Error::Generic {
            store: "test",
            source,
        })
    });
    assert_mentions(&error(&ctx, sql).await, &["0.parquet", "out of order"]);
    store.spoil(|bytes| {
        bytes.pop();
        Ok(())
    });
    assert_mentions(&error(&ctx, sql).await, &["0.parquet"]);
    store.spoil(|_| Ok(()));
    assert_eq!(answer(&ctx, sql).await, "49500");
}

async fn random_damage_gives_rows_or_a_named_error(side: Side) {
    let mut rng = crate::random::seeded(5);
    let ctx = side.session();
    // Two readers need not agree on a damaged file.
    run(&ctx, "set gpu.verify = false").await;
    let (store, good) = (TestStore::register(&ctx), good_file());
    store.write("0.parquet", good.clone()).await;
    create_table(&ctx, LOCATION).await.unwrap();
    let mut errors = 0;
    for _ in 0..150 {
        let mut file = good.clone();
        for _ in 0..3 {
            file[rng.random_range(0..good.len())] = rng.random();
        }
        store.write("0.parquet", file).await;
        if let Err(error) = try_run(&ctx, "select count(a) from t where a > 20").await {
            assert_mentions(&error.to_string(), &["0.parquet"]);
            errors += 1;
        }
    }
    assert!(errors > 30, "only {errors} errors");
    assert_next_query_works(&ctx).await;
}

#[cfg(not(feature = "vortex"))]
#[tokio::test]
async fn vortex_without_its_feature_names_the_feature() {
    let (ctx, folder) = (Side::Host.session(), Folder::new());
    folder.put("0.vortex", "VTXF, and then the end: VTXF");
    for location in [folder.path(""), folder.path("0.vortex")] {
        let sql = format!("create external table v stored as vortex location '{location}'");
        assert_mentions(&error(&ctx, &sql).await, &["`vortex` feature"]);
        let provider = GpuTableProvider::try_new(&ctx.state(), &location).await;
        assert_mentions(&provider.unwrap_err().to_string(), &["`vortex` feature"]);
    }
}
