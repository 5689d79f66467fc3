//! Any bytes, taken for a file, give an error or valid arrays on the host and on the device.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::config::ParquetOptions;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion_cuda::Device;
use datafusion_cuda::internals::{
    DeviceDecoder, Footers, Format, PageClaims, ParquetSelection, Selection, TableTypes,
    catch_damage, parse_footer,
};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use object_store::memory::InMemory;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use tokio::runtime::Runtime;

/// A few bytes can rightly hold more rows than there is time for.
const MOST_ROWS: usize = 20_000;
const DEVICE_BYTES: usize = 16 << 20;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// libfuzzer-sys aborts at any panic, but we make errors of those in the formats' crates. One that
/// reaches the target still aborts.
#[allow(dead_code, reason = "the tests have no such hook")]
pub fn allow_caught_panics() {
    drop(std::panic::take_hook());
}

/// A Parquet footer, and the same bytes as the pages of its first column. It needs no device.
pub fn parquet_footer(input: &[u8]) -> bool {
    let Ok(footer) = parse_footer(input) else {
        return false;
    };
    let groups = footer.row_groups().iter();
    if let Some(chunk) = groups.flat_map(|group| group.columns()).next() {
        (0..input.len().min(64))
            .for_each(|start| drop(PageClaims::default().add(chunk, &input[start..])));
    }
    catch_damage(|| any_types().pair(Arc::new(footer), None)).is_ok()
}

fn any_types() -> TableTypes {
    TableTypes::new(Arc::new(Schema::empty()), ParquetOptions::default())
}

/// A Parquet file.
pub fn parquet(input: &[u8]) -> bool {
    decode(input, async |store, object| {
        let (runtime, options) = (RuntimeEnv::default(), ParquetOptions::default());
        let footers = Footers::new(store.clone().into(), &runtime, &options, Arc::default(), 1);
        let footer = footers.footer(&object).await?;
        let metadata = catch_damage(|| any_types().pair(footer, None))?;
        let metadata = footers.with_page_index(&object, metadata).await?;
        Ok(ParquetSelection::all(store, object, metadata))
    })
}

/// A Vortex file.
#[cfg(feature = "vortex")]
pub fn vortex(input: &[u8]) -> bool {
    decode(input, datafusion_cuda::internals::VortexSelection::of_file)
}

fn decode<F: Format>(
    input: &[u8],
    open: impl AsyncFnOnce(Arc<dyn ObjectStore>, ObjectMeta) -> Result<Selection<F>>,
) -> bool {
    let device = Device::get_blocking(0).unwrap();
    RUNTIME.block_on(async {
        let (store, path) = (InMemory::new(), "input".into());
        store.put(&path, input.to_vec().into()).await.unwrap();
        let object = store.head(&path).await.unwrap();
        let Ok(all) = open(Arc::new(store), object).await else {
            return false;
        };
        // A part of the rows takes other paths.
        let rows = all.slice(usize::from(input[0] % 2) * 9, MOST_ROWS);
        let on_host = F::decode_on_host(rows.clone(), 1024, Default::default());
        let decoder = DeviceDecoder::new(device, 1, Default::default());
        let files = stream::iter([Ok(((), rows.clone()))]).boxed();
        let on_device = decoder.with_most_bytes(DEVICE_BYTES).decode(files);
        let on_device = on_device.map_ok(|(.., batch)| batch.download(1024));
        let rows = rows.num_rows();
        is_valid(on_host, rows).await & is_valid(on_device.try_flatten(), rows).await
    })
}

async fn is_valid(batches: impl Stream<Item = Result<RecordBatch>>, rows: usize) -> bool {
    let batches: Vec<_> = match batches.try_collect().await {
        Ok(batches) => batches,
        Err(error) => {
            assert!(
                !matches!(error.find_root(), DataFusionError::Internal(_)),
                "{error}"
            );
            return false;
        }
    };
    for column in batches.iter().flat_map(RecordBatch::columns) {
        column.to_data().validate_full().unwrap();
    }
    assert_eq!(
        batches.iter().map(RecordBatch::num_rows).sum::<usize>(),
        rows
    );
    true
}
