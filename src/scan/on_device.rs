//! A partition decoded on the device.

use std::sync::Arc;

use datafusion::common::Result;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use super::open::OpenFile;
use super::output::{HostBatches, take_rows};
use super::verify::verify;
use super::{Decoder, PartitionScan, ScanMetrics};
use crate::array::DeviceBatch;
use crate::device::Device;
use crate::format::parquet::host::decode_on_host;
use crate::format::parquet::selection::ParquetSelection;
use crate::options::GpuOptions;

type Decoded = BoxStream<'static, Result<(Arc<OpenFile>, ParquetSelection, DeviceBatch)>>;

impl PartitionScan {
    /// The partition's output, decoded on `device` and brought to the host.
    pub fn through_device(self: Arc<Self>, device: Arc<Device>) -> HostBatches {
        let limit = self.scan.config.limit;
        let batches = self
            .decoded(device)
            .map_ok(move |(file, selection, batch)| {
                file.output.apply(&selection, self.download(batch))
            });
        take_rows(batches.try_flatten().boxed(), limit)
    }

    /// The output of a [plain](super::Scan::is_plain) scan, left on `device`.
    pub fn on_device(
        self: Arc<Self>,
        device: Arc<Device>,
    ) -> BoxStream<'static, Result<DeviceBatch>> {
        let batches = self
            .decoded(device)
            .map_ok(move |(file, selection, batch)| {
                if let Some(columns) = file.output.as_columns() {
                    let batch = batch.project(&columns);
                    let schema = Arc::clone(&self.scan.schema);
                    return stream::iter([batch.and_then(|b| b.with_schema(schema))]).boxed();
                }
                // This file lacks a column or stores it in another type, which the host puts right.
                let device = Arc::clone(batch.device());
                let uploaded = self.metrics.bytes_to_device.clone();
                let adapted = file.output.apply(&selection, self.download(batch));
                let adapted = adapted.and_then(move |batch| {
                    let device = Arc::clone(&device);
                    uploaded.add(batch.get_array_memory_size());
                    async move { DeviceBatch::upload(&device, &batch).await }
                });
                adapted.boxed()
            });
        batches.try_flatten().boxed()
    }

    fn decoded(self: &Arc<Self>, device: Arc<Device>) -> Decoded {
        let files = self.selections(Decoder::Device);
        let decoded = decode_on_device(device, files, self.scan.config.limit, self.metrics.clone());
        if !GpuOptions::of(self.context.session_config().options()).verify {
            return decoded;
        }
        let batch_size = self.batch_size;
        let verified = decoded.and_then(move |(file, selection, batch)| async move {
            verify(&selection, &batch, batch_size).await?;
            Ok((file, selection, batch))
        });
        verified.boxed()
    }

    fn download(&self, batch: DeviceBatch) -> HostBatches {
        let bytes = self.metrics.bytes_to_host.clone();
        let batches = batch.download(self.batch_size);
        let counted = batches.inspect_ok(move |batch| bytes.add(batch.get_array_memory_size()));
        counted.boxed()
    }
}

/// Decodes on the host and uploads, until there are kernels to decode with.
fn decode_on_device(
    device: Arc<Device>,
    files: super::Selections,
    _limit: Option<usize>,
    metrics: ScanMetrics,
) -> Decoded {
    let groups = files.map_ok(|(file, selection)| {
        let groups = selection.row_groups.clone().into_iter();
        stream::iter(groups.map(move |group| {
            Result::<_>::Ok((Arc::clone(&file), selection.with_row_groups(vec![group])))
        }))
    });
    let decoded = groups.try_flatten().and_then(move |(file, selection)| {
        let (device, metrics) = (Arc::clone(&device), metrics.clone());
        async move {
            let batches = decode_on_host(selection.clone(), 8192, metrics.pages_decoded_on_host);
            let batches: Vec<_> = batches.try_collect().await?;
            let batch = arrow::compute::concat_batches(&selection.schema(), &batches)?;
            metrics.bytes_to_device.add(batch.get_array_memory_size());
            Ok((file, selection, DeviceBatch::upload(&device, &batch).await?))
        }
    });
    decoded.boxed()
}
