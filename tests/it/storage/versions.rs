//! A file that is replaced gives an error or one version's rows, and then the new version's.

use std::fs::{self, File};
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use datafusion::physical_plan::collect;
use datafusion_cuda::GpuTableProvider;
use object_store::limit::LimitStore;
use object_store::local::LocalFileSystem;

use super::*;
use crate::sql::store::{LOCATION, Tags, TestStore};

on_both_sides!(
    the_next_query_sees_a_local_file_with_the_same_size_and_time,
    the_next_query_sees_an_object_with_the_same_size_and_time,
    a_local_file_that_changes_after_planning_is_an_error,
    an_object_that_changes_after_planning_is_an_error,
    a_writer_beside_queries_never_causes_a_mixture,
);

/// From the statistics, and from the pages.
const SQL: [&str; 2] = ["select max(a) from t", "select max(a + 0 * a) from t"];

/// Writes over `path` in place, and puts its time back.
fn overwrite(path: &str, bytes: &[u8]) {
    let mut file = File::options().write(true).open(path).unwrap();
    let before = file.metadata().unwrap();
    assert_eq!(before.len(), bytes.len() as u64);
    file.write_all(bytes).unwrap();
    file.set_modified(before.modified().unwrap()).unwrap();
}

async fn assert_holds(ctx: &SessionContext, value: i64) {
    for sql in SQL {
        assert_eq!(answer(ctx, sql).await, value.to_string(), "{sql}");
    }
}

async fn the_next_query_sees_a_local_file_with_the_same_size_and_time(side: Side) {
    for kind in KINDS {
        let (folder, name) = (Folder::new(), kind.name(0));
        folder.put(&name, kind.constant(1, 100).await);
        let sessions = [
            side.session(),
            side.session(),
            SessionContext::new_with_config(side.config()),
        ];
        kind.create(&sessions[0], &folder.path("")).await;
        kind.create(&sessions[1], &folder.path(&name)).await;
        let alone = GpuTableProvider::try_new(&sessions[2].state(), folder.path("")).await;
        sessions[2]
            .register_table("t", Arc::new(alone.unwrap()))
            .unwrap();
        for value in 2..5 {
            overwrite(&folder.path(&name), &kind.constant(value, 100).await);
            for ctx in &sessions {
                assert_holds(ctx, value).await;
            }
        }
    }
}

async fn the_next_query_sees_an_object_with_the_same_size_and_time(side: Side) {
    for (kind, tags) in itertools::iproduct!(KINDS, [Tags::Strong, Tags::Weak, Tags::None]) {
        let ctx = side.session();
        let store = TestStore::register(&ctx);
        store.set_tags(tags);
        store
            .write(&kind.name(0), kind.constant(1, 100).await)
            .await;
        kind.create(&ctx, LOCATION).await;
        for value in 2..4 {
            store
                .write(&kind.name(0), kind.constant(value, 100).await)
                .await;
            assert_holds(&ctx, value).await;
        }
    }
}

async fn assert_fails_after(ctx: &SessionContext, cause: &str, change: impl Future<Output = ()>) {
    let plan = ctx.sql(SQL[1]).await.unwrap().create_physical_plan().await;
    change.await;
    let error = collect(plan.unwrap(), ctx.task_ctx()).await.unwrap_err();
    assert_mentions(&error.to_string(), &["/0.", cause]);
}

async fn a_local_file_that_changes_after_planning_is_an_error(side: Side) {
    // A small file is read whole, and a large one from a descriptor that stays open.
    for (kind, rows) in itertools::iproduct!(KINDS, [100, 140_000]) {
        let (ctx, folder) = (side.session(), Folder::new());
        let (name, changed) = (kind.name(0), "changed during the query");
        let (path, new) = (folder.path(&name), kind.constant(2, rows).await);
        folder.put(&name, kind.constant(1, rows).await);
        kind.create(&ctx, &folder.path("")).await;
        assert_fails_after(&ctx, changed, async { overwrite(&path, &new) }).await;
        assert_fails_after(&ctx, changed, async {
            overwrite(&path, &vec![0xff; new.len()])
        })
        .await;
        folder.put(&name, &new);
        assert_fails_after(&ctx, changed, async { folder.put(&name, "") }).await;
        folder.put(&name, &new);
        folder.put("_next", &new);
        let rename = async { fs::rename(folder.path("_next"), &path).unwrap() };
        assert_fails_after(&ctx, changed, rename).await;
        assert_fails_after(&ctx, "removed", async { fs::remove_file(&path).unwrap() }).await;
    }
}

async fn an_object_that_changes_after_planning_is_an_error(side: Side) {
    let cases = [
        (Tags::Strong, 100),
        (Tags::Unheeded, 100),
        (Tags::None, 200),
    ];
    for (kind, (tags, rows)) in itertools::iproduct!(KINDS, cases) {
        let ctx = side.session();
        let (store, name) = (TestStore::register(&ctx), kind.name(0));
        store.set_tags(tags);
        store.write(&name, kind.constant(1, 100).await).await;
        kind.create(&ctx, LOCATION).await;
        let replace = store.write(&name, kind.constant(2, rows).await);
        assert_fails_after(&ctx, "changed during the query", replace).await;
        assert_holds(&ctx, 2).await;
    }
}

async fn a_writer_beside_queries_never_causes_a_mixture(side: Side) {
    const ROWS: usize = 140_000;
    for (kind, is_wrapped) in itertools::iproduct!(KINDS, [false, true]) {
        let (ctx, folder) = (uncached(side.session()).await, Folder::new());
        if is_wrapped {
            let store = Arc::new(LimitStore::new(LocalFileSystem::new(), 100));
            ctx.register_object_store(&"file://".parse().unwrap(), store);
        }
        let versions = [kind.constant(1, ROWS).await, kind.constant(2, ROWS).await];
        let path = folder.path(&kind.name(0));
        folder.put(&kind.name(0), &versions[0]);
        kind.create(&ctx, &folder.path("")).await;
        let sql = "select min(a + 0 * a) = max(a + 0 * a), count(a + 1) from t";
        let started = std::time::Instant::now();
        assert_eq!(answer(&ctx, sql).await, format!("true,{ROWS}"));
        let usual = started.elapsed();
        // The write lands at another point of each query.
        for turn in 1..6 {
            let plan = ctx.sql(sql).await.unwrap().create_physical_plan().await;
            let (path, bytes) = (path.clone(), versions[turn as usize % 2].clone());
            let has_ended = Arc::new(AtomicBool::new(false));
            let ended = Arc::clone(&has_ended);
            let writer = std::thread::spawn(move || {
                let due = std::time::Instant::now() + usual / (1 << turn);
                while std::time::Instant::now() < due && !ended.load(Ordering::Relaxed) {
                    std::thread::sleep(std::time::Duration::from_micros(200));
                }
                let mut file = File::options().write(true).open(path).unwrap();
                file.write_all(&bytes).unwrap();
            });
            match collect(plan.unwrap(), ctx.task_ctx()).await {
                Ok(batches) => assert_eq!(rows(&batches), [format!("true,{ROWS}")]),
                Err(error) => assert_mentions(&error.to_string(), &["changed during the query"]),
            }
            has_ended.store(true, Ordering::Relaxed);
            writer.join().unwrap();
        }
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn a_file_that_changes_while_it_is_open_is_an_error() {
    use datafusion_cuda::internals::{Format, FormatPiece, Parquet, ParquetSelection};
    use object_store::ObjectStoreExt;
    use parquet::arrow::arrow_reader::ArrowReaderMetadata;

    let (folder, store) = (Folder::new(), Arc::new(LocalFileSystem::new()));
    folder.put("0.parquet", Kind::Parquet.constant(1, 140_000).await);
    let path = folder.path("0.parquet");
    let footer = ArrowReaderMetadata::load(&File::open(&path).unwrap(), Default::default());
    let object = store.head(&path.as_str().into()).await.unwrap();
    let selection = ParquetSelection::all(store, object, footer.unwrap());
    let opened = Parquet::open(selection.clone()).await.unwrap();
    let new = Kind::Parquet.constant(2, 140_000).await;
    let fetched = crate::gpu::device().run_blocking(|stream| {
        let located = Parquet::locate(stream, vec![opened])?.remove(0);
        overwrite(&path, &new);
        Parquet::fetch(stream, vec![FormatPiece { located, selection }]).map(drop)
    });
    let error = fetched.unwrap_err().to_string();
    assert_mentions(&error, &["0.parquet", "changed during the query"]);
}
