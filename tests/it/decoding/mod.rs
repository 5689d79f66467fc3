//! The device's Parquet decoder, held against the parquet crate.

mod damage;
mod layouts;
pub mod random_tables;

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::concat_batches;
use bytes::Bytes;
use datafusion::common::Result;
use datafusion_cuda::internals::{DeviceDecoder, Format, Parquet, ParquetSelection, ScanMetrics};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::Encoding;
use parquet::file::metadata::PageIndexPolicy;
use parquet::file::properties::{WriterProperties, WriterPropertiesBuilder};

use crate::gpu;

fn table(column: ArrayRef) -> RecordBatch {
    RecordBatch::try_from_iter([("c", column)]).unwrap()
}

/// Uncompressed, in `encoding`, with one page for each column chunk.
fn one_page(encoding: Encoding) -> WriterPropertiesBuilder {
    let builder = WriterProperties::builder()
        .set_data_page_row_count_limit(usize::MAX)
        .set_data_page_size_limit(usize::MAX);
    match encoding {
        Encoding::RLE_DICTIONARY => builder,
        _ => builder.set_dictionary_enabled(false).set_encoding(encoding),
    }
}

fn write(batch: &RecordBatch, properties: WriterPropertiesBuilder) -> Vec<u8> {
    let mut writer =
        ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build())).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}

/// All of `file`, which is stored as `f.parquet`.
async fn select_all(file: impl Into<Bytes>) -> Result<ParquetSelection> {
    let (file, store, path) = (file.into(), InMemory::new(), "f.parquet".into());
    let options = ArrowReaderOptions::new().with_offset_index_policy(PageIndexPolicy::Optional);
    let metadata = ArrowReaderMetadata::load(&file, options)?;
    store.put(&path, file.into()).await?;
    let object = store.head(&path).await?;
    Ok(ParquetSelection::all(Arc::new(store), object, metadata))
}

async fn on_host(selection: &ParquetSelection) -> Result<Vec<RecordBatch>> {
    Parquet::decode_on_host(selection.clone(), 1 << 20, Default::default())
        .try_collect()
        .await
}

struct OnDevice {
    /// Each device batch's selection, and its rows as downloaded.
    batches: Vec<(ParquetSelection, Vec<RecordBatch>)>,
    metrics: ScanMetrics,
}

async fn on_device(selections: &[ParquetSelection], most_bytes: usize) -> Result<OnDevice> {
    let metrics = ScanMetrics::default();
    let decoder = DeviceDecoder::new(gpu::device(), 1, metrics.clone()).with_most_bytes(most_bytes);
    let files = stream::iter(selections.to_vec()).map(|selection| Ok(((), selection)));
    let downloaded = decoder
        .decode(files.boxed())
        .and_then(async |((), selection, batch)| {
            Ok((selection, batch.download(8192).try_collect().await?))
        });
    Ok(OnDevice {
        batches: downloaded.try_collect().await?,
        metrics,
    })
}

const ROOMY: usize = 1 << 28;

/// Holds the kernels' rows against the host's, and returns the number of device batches.
async fn assert_decodes(selection: &ParquetSelection, most_bytes: usize, case: &str) -> usize {
    let decoded = on_device(std::slice::from_ref(selection), most_bytes).await;
    let OnDevice { batches, metrics } = decoded.unwrap_or_else(|error| panic!("{case}: {error}"));
    assert_eq!(metrics.pages_decoded_on_host.value(), 0, "{case}");
    let rows = batches.iter().flat_map(|(rows, _)| rows.row_numbers());
    assert!(
        rows.eq(selection.row_numbers()),
        "{case}: the batches claim other rows"
    );

    let (schema, mut done) = (selection.schema(), 0);
    let expected = on_host(selection).await.unwrap();
    let mut expected = expected.iter();
    let mut current = RecordBatch::new_empty(schema.clone());
    for batch in batches.iter().flat_map(|(_, batches)| batches) {
        while current.num_rows() < batch.num_rows() {
            current = concat_batches(&schema, [&current, expected.next().unwrap()]).unwrap();
        }
        for (index, field) in schema.fields().iter().enumerate() {
            let (found, wanted) = (
                batch.column(index),
                current.column(index).slice(0, batch.num_rows()),
            );
            if found != &wanted {
                let row =
                    (0..found.len()).find(|row| *found.slice(*row, 1) != *wanted.slice(*row, 1));
                let [found, wanted] =
                    [found, &wanted].map(|array| array.slice(row.unwrap_or(0), 1));
                panic!("{case}: {field}, row {done} + {row:?}: {found:?} is not {wanted:?}");
            }
        }
        current = current.slice(batch.num_rows(), current.num_rows() - batch.num_rows());
        done += batch.num_rows();
    }
    assert_eq!(done, selection.num_rows(), "{case}");
    batches.len()
}

async fn assert_round_trip(column: ArrayRef, properties: WriterPropertiesBuilder, case: &str) {
    let selection = select_all(write(&table(column), properties)).await.unwrap();
    assert_decodes(&selection, ROOMY, case).await;
}
