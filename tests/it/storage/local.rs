//! Local files: their listing, many small ones, and `gpu.direct_io`.

use futures::TryStreamExt;
use itertools::Itertools;
use object_store::local::LocalFileSystem;
use object_store::{ObjectMeta, ObjectStore};

use super::*;

on_both_sides!(
    #[cfg(target_os = "linux")]
    direct_reads_leave_the_page_cache_alone,
);

async fn listed(store: &dyn ObjectStore, folder: &str) -> object_store::Result<Vec<ObjectMeta>> {
    let files: Vec<_> = store.list(Some(&folder.into())).try_collect().await?;
    let files = files.into_iter().map(|it| ObjectMeta {
        version: None,
        ..it
    });
    Ok(files.sorted_by_key(|it| it.location.clone()).collect())
}

#[cfg(unix)]
#[tokio::test]
async fn folders_are_listed_as_object_store_lists_them() {
    use std::os::unix::fs::symlink;

    let folder = Folder::new();
    for name in [
        "t/a b%20é.csv",
        "t/x=1/y/0.csv",
        "t/0.csv#1",
        "t/0#x",
        "t/1#",
        "u/2.csv",
    ] {
        folder.put(name, name);
    }
    (0..4200).for_each(|name| folder.put(&format!("many/{name}"), ""));
    for (target, link) in [
        ("u", "t/folder"),
        ("u/2.csv", "t/file"),
        ("gone", "t/broken"),
    ] {
        symlink(folder.path(target), folder.path(link)).unwrap();
    }
    let url = datafusion::execution::object_store::ObjectStoreUrl::local_filesystem();
    let ours = Side::Host
        .session()
        .runtime_env()
        .object_store(url)
        .unwrap();
    for (name, count) in [
        ("t", 6),
        ("t/folder", 1),
        ("many", 4200),
        ("gone", 0),
        ("u/2.csv", 0),
    ] {
        let files = listed(&ours, &folder.path(name)).await.unwrap();
        let expected = listed(&LocalFileSystem::new(), &folder.path(name)).await;
        assert_eq!((files.len(), files), (count, expected.unwrap()), "{name}");
    }
    symlink(folder.path("t"), folder.path("t/loop")).unwrap();
    let error = listed(&ours, &folder.path("t")).await.unwrap_err();
    assert_mentions(&error.to_string(), &["loop"]);
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn small_files_are_decoded_in_as_few_launches_as_one() {
    use datafusion_cuda::internals::{
        DeviceDecoder, Format, FormatPiece, Parquet, ParquetSelection,
    };
    use futures::StreamExt;
    use object_store::ObjectStoreExt;
    use parquet::arrow::arrow_reader::ArrowReaderMetadata;

    let (device, store) = (crate::gpu::device(), object_store::memory::InMemory::new());
    let file = bytes::Bytes::from(Kind::Parquet.constant(1, 10).await);
    let footer = ArrowReaderMetadata::load(&file, Default::default()).unwrap();
    store.put(&"0".into(), file.into()).await.unwrap();
    let object = store.head(&"0".into()).await.unwrap();
    let selection = ParquetSelection::all(std::sync::Arc::new(store), object, footer);

    let decoder = DeviceDecoder::new(device.clone(), 16, Default::default());
    let files = futures::stream::repeat(selection.clone()).take(1000);
    let rounds = decoder.rounds(files.map(|file| Ok(((), file))).boxed());
    let rounds: Vec<_> = rounds.map_ok(|it| it.len()).try_collect().await.unwrap();
    assert!(rounds.len() <= 8, "{rounds:?}");

    let mut launches = Vec::new();
    for count in [1, rounds[0]] {
        let opened = (0..count).map(|_| Parquet::open(selection.clone()));
        let opened = futures::future::try_join_all(opened).await.unwrap();
        let job = device.run_blocking(|stream| {
            let pieces = Parquet::locate(stream, opened)?.into_iter().map(|located| {
                let selection = selection.clone();
                FormatPiece { located, selection }
            });
            let batches = Parquet::fetch(stream, pieces.collect())?.decode(stream, usize::MAX)?;
            assert_eq!(batches.len(), count);
            Ok(stream.launches())
        });
        launches.push(job.unwrap());
    }
    assert_eq!(launches[0], launches[1]);
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn small_files_reach_an_operator_in_few_batches() {
    use datafusion_cuda::internals::execute_on_device;

    let folder = Folder::new();
    for file in 0..90 {
        let values = || (0..file + 1).map(move |row| (row % 7 != 3).then_some(row * file));
        let texts =
            values().map(|value| value.map(|it| format!("{it:>width$}", width = it as usize % 20)));
        let texts = std::sync::Arc::new(arrow::array::StringArray::from_iter(texts));
        folder.write(
            &format!("{file}.parquet"),
            &batch([("a", integers(values())), ("s", texts)]),
        );
    }
    let (ours, stock) = (Side::Device.table(&folder).await, stock());
    create_table(&stock, &folder.path("")).await.unwrap();
    run(&ours, "set gpu.verify = false").await;
    let sql = "select s, count(*), sum(a) from t group by s";
    // While the cache is filled, from it, and without it.
    assert_same_rows(&ours, &stock, sql).await;
    assert_same_rows(&ours, &stock, sql).await;
    let ours = uncached(ours).await;
    let scan = assert_same_rows(&ours, &stock, sql).await.scans().remove(0);
    let batches = execute_on_device(scan.as_ref(), 0, ours.task_ctx(), 0).unwrap();
    let batches: Vec<_> = batches.try_collect().await.unwrap();
    assert!(
        (1..=3).contains(&batches.len()),
        "{} for 30 files",
        batches.len()
    );
}

#[cfg(target_os = "linux")]
async fn direct_reads_leave_the_page_cache_alone(side: Side) {
    use std::fs::File;
    use std::os::fd::AsRawFd;

    fn cached_pages(file: &File) -> usize {
        let (len, descriptor) = (file.metadata().unwrap().len() as usize, file.as_raw_fd());
        let mut pages = vec![0; len.div_ceil(4096)];
        // SAFETY: the mapping is never touched, and `pages` has a byte for each of its pages.
        unsafe {
            let anywhere = std::ptr::null_mut();
            let map = libc::mmap(
                anywhere,
                len,
                libc::PROT_READ,
                libc::MAP_SHARED,
                descriptor,
                0,
            );
            assert_eq!(libc::mincore(map, len, pages.as_mut_ptr()), 0);
            libc::munmap(map, len);
        }
        pages.iter().filter(|page| *page & 1 == 1).count()
    }

    // The temporary folder may be in memory.
    std::fs::create_dir_all(env!("CARGO_TARGET_TMPDIR")).unwrap();
    for (kind, rows) in itertools::iproduct!(KINDS, [1001, 140_001]) {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let (path, ctx) = (folder.path().join(kind.name(0)), side.session());
        let table = batch([("a", integers(0..rows))]);
        std::fs::write(&path, kind.encode(&table, 50_000).await).unwrap();
        let (ctx, file) = (uncached(ctx).await, File::open(&path).unwrap());
        kind.create(&ctx, path.to_str().unwrap()).await;
        file.sync_all().unwrap();
        // SAFETY: it is only advice.
        unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
        for is_direct in [true, false] {
            run(&ctx, &format!("set gpu.direct_io = {is_direct}")).await;
            let sum = answer(&ctx, "select sum(a) from t").await;
            assert_eq!(sum, (0..rows).sum::<i64>().to_string());
            assert_eq!(cached_pages(&file) == 0, is_direct);
        }
    }
}
