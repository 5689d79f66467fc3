//! The Vortex kernels, against the vortex crates and against what was written.

mod damage;
pub mod encodings;
mod tables;

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use bytes::Bytes;
use datafusion::error::Result;
use datafusion_cuda::internals::{DeviceDecoder, Format, ScanMetrics, Vortex, VortexSelection};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::memory::InMemory;
use object_store::{ObjectStoreExt, path::Path};
use vortex::VortexSessionDefault;
use vortex::array::ArrayRef;
use vortex::array::serde::SerializedArray;
use vortex::array::stream::ArrayStreamAdapter;
use vortex::arrow::ArrowSessionExt;
use vortex::buffer::ByteBuffer;
use vortex::compressor::BtrBlocksCompressorBuilder;
use vortex::file::{DeserializeStep, Footer, WriteOptionsSessionExt, WriteStrategyBuilder};
use vortex::layout::layouts::chunked::writer::ChunkedLayoutStrategy;
use vortex::layout::layouts::flat::Flat;
use vortex::layout::layouts::flat::writer::FlatLayoutStrategy;
use vortex::layout::layouts::table::TableStrategy;
use vortex::session::VortexSession;

use crate::gpu;

fn session() -> VortexSession {
    <VortexSession as VortexSessionDefault>::default()
}

#[derive(Clone, Copy)]
pub enum Writer {
    Default,
    /// The default, with zones and chunks of this many rows.
    Chunks(usize),
    /// With Pco and Zstandard.
    Compact,
    /// Keeps the encodings that it is given.
    Verbatim,
}

impl Writer {
    pub async fn write(self, batch: &RecordBatch) -> Vec<u8> {
        self.write_arrays(vec![import(batch)]).await
    }

    async fn write_arrays(self, arrays: Vec<ArrayRef>) -> Vec<u8> {
        let session = session();
        let default = WriteStrategyBuilder::from_session(&session);
        let strategy = match self {
            Self::Default => default.build(),
            Self::Chunks(rows) => {
                let small = default.with_row_block_size(rows);
                small.with_data_block_target_bytes(None).build()
            }
            Self::Compact => {
                let compact = BtrBlocksCompressorBuilder::from_session(&session).with_compact();
                default.with_btrblocks_builder(compact).build()
            }
            Self::Verbatim => {
                let chunks = Arc::new(ChunkedLayoutStrategy::new(FlatLayoutStrategy::default()));
                Arc::new(TableStrategy::new(chunks.clone(), chunks))
            }
        };
        let dtype = arrays[0].dtype().clone();
        let arrays = ArrayStreamAdapter::new(dtype, stream::iter(arrays).map(Ok));
        let (mut file, options) = (Vec::new(), session.write_options().with_strategy(strategy));
        options.write(&mut file, arrays).await.unwrap();
        file
    }
}

fn import(batch: &RecordBatch) -> ArrayRef {
    let session = session();
    let array = session
        .arrow()
        .from_arrow_record_batch(batch.clone(), &batch.schema());
    array.unwrap()
}

pub fn footer(file: &[u8]) -> Footer {
    let parser = Footer::deserializer(ByteBuffer::copy_from(file), session());
    match parser.with_size(file.len() as u64).deserialize().unwrap() {
        DeserializeStep::Done(footer) => footer,
        _ => panic!("the whole file is there"),
    }
}

/// The names of the layouts and encodings that hold a file's values.
fn encodings(file: &[u8]) -> BTreeSet<String> {
    let (footer, mut names) = (footer(file), BTreeSet::new());
    let mut layouts = vec![footer.layout().clone()];
    while let Some(layout) = layouts.pop() {
        names.insert(format!("layout {}", layout.encoding_id()));
        let children = layout
            .children()
            .unwrap()
            .into_iter()
            .zip(layout.child_names());
        layouts.extend(children.filter_map(|(it, name)| (&*name != "zones").then_some(it)));
        let Some(flat) = layout.as_opt::<Flat>() else {
            continue;
        };
        let bytes = footer.segment_map()[*flat.segment_id() as usize].byte_range();
        let bytes = ByteBuffer::copy_from(&file[bytes.start as usize..bytes.end as usize]);
        let mut arrays = vec![SerializedArray::try_from(bytes).unwrap()];
        while let Some(array) = arrays.pop() {
            let name = flat.array_ctx().resolve(array.encoding_id()).unwrap();
            names.insert(name.to_string());
            arrays.extend((0..array.nchildren()).map(|index| array.child(index)));
        }
    }
    names
}

async fn select_all(file: impl Into<Bytes>) -> Result<VortexSelection> {
    let (store, path) = (InMemory::new(), Path::from("t.vortex"));
    store.put(&path, file.into().into()).await?;
    let object = store.head(&path).await?;
    VortexSelection::of_file(Arc::new(store), object).await
}

async fn on_host(selection: &VortexSelection) -> Result<RecordBatch> {
    let batches = Vortex::decode_on_host(selection.clone(), 1 << 20, Default::default());
    let batches: Vec<_> = batches.try_collect().await?;
    Ok(concat_batches(&selection.schema(), &batches)?)
}

async fn on_device(
    selections: &[VortexSelection],
    most_bytes: usize,
) -> Result<(RecordBatch, ScanMetrics)> {
    let metrics = ScanMetrics::default();
    let decoder = DeviceDecoder::new(gpu::device(), 1, metrics.clone()).with_most_bytes(most_bytes);
    let files = stream::iter(selections.to_vec()).map(|selection| Ok(((), selection)));
    let batches = decoder.decode(files.boxed());
    let batches = batches.map_ok(|(.., batch)| batch.download(1 << 20));
    let batches: Vec<_> = batches.try_flatten().try_collect().await?;
    Ok((concat_batches(&selections[0].schema(), &batches)?, metrics))
}

const ROOMY: usize = 1 << 28;

/// Holds the kernels' rows against the host's, and returns them.
async fn assert_decodes(selection: &VortexSelection, case: &str) -> RecordBatch {
    let decoded = on_device(std::slice::from_ref(selection), ROOMY).await;
    let (actual, metrics) = decoded.unwrap_or_else(|error| panic!("{case}: {error}"));
    assert_eq!(metrics.pages_decoded_on_host.value(), 0, "{case}");
    assert_eq!(actual.num_rows(), selection.num_rows(), "{case}");
    assert_same(&actual, &on_host(selection).await.unwrap(), case);
    actual
}

#[track_caller]
fn assert_same(actual: &RecordBatch, expected: &RecordBatch, case: &str) {
    assert_eq!(actual.num_rows(), expected.num_rows(), "{case}");
    for (index, field) in expected.schema().fields().iter().enumerate() {
        let (actual, expected) = (actual.column(index), expected.column(index));
        if actual != expected {
            let row = (0..actual.len()).find(|&row| actual.slice(row, 1) != expected.slice(row, 1));
            let [actual, expected] = [actual, expected].map(|it| it.slice(row.unwrap_or(0), 1));
            panic!("{case}: {field} differs in row {row:?}: {actual:?}, not {expected:?}");
        }
    }
}
