//! A partition decoded on the device.

use std::sync::Arc;

use datafusion::common::Result;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};

use super::device::{Decoded, DeviceDecoder};
use super::open::{OpenFile, Prune};
use super::output::{HostBatches, take_rows};
use super::verify::verify;
use super::{Decoder, PartitionScan, in_format};
use crate::array::DeviceBatch;
use crate::device::{Device, Share};
use crate::format::selection::Selection;
use crate::options::GpuOptions;

impl PartitionScan {
    /// The partition's output, decoded on `device` and brought to the host.
    pub fn through_device(self: Arc<Self>, device: Arc<Device>) -> HostBatches {
        in_format!(self.through_device_as(device))
    }

    fn through_device_as<F: Prune>(self: Arc<Self>, device: Arc<Device>) -> HostBatches {
        let limit = self.scan.config.limit;
        let batches = self
            .decoded::<F>(device)
            .map_ok(move |(file, selection, batch)| {
                file.output
                    .apply(&selection, self.download(&selection, batch))
            });
        take_rows(batches.try_flatten().boxed(), limit)
    }

    /// The output of a [plain](super::Scan::is_plain) scan, left on `device`.
    pub fn on_device(
        self: Arc<Self>,
        device: Arc<Device>,
    ) -> BoxStream<'static, Result<DeviceBatch>> {
        in_format!(self.on_device_as(device))
    }

    fn on_device_as<F: Prune>(
        self: Arc<Self>,
        device: Arc<Device>,
    ) -> BoxStream<'static, Result<DeviceBatch>> {
        let batches = self
            .decoded::<F>(device)
            .map_ok(move |(file, selection, batch)| {
                if let Some(columns) = file.output.as_columns() {
                    let batch = batch.project(&columns);
                    let schema = Arc::clone(&self.scan.schema);
                    return stream::iter([batch.and_then(|b| b.with_schema(schema))]).boxed();
                }
                if let Some(output) = file.output.on_device(&batch) {
                    return stream::once(output).boxed();
                }
                // This file lacks a column or stores it in another type, in a way that only the host
                // puts right.
                let device = Arc::clone(batch.device());
                let uploaded = self.metrics.bytes_to_device.clone();
                let adapted = file
                    .output
                    .apply(&selection, self.download(&selection, batch));
                let adapted = adapted.and_then(move |batch| {
                    let device = Arc::clone(&device);
                    uploaded.add(batch.get_array_memory_size());
                    async move { DeviceBatch::upload(&device, &batch).await }
                });
                adapted.boxed()
            });
        batches.try_flatten().boxed()
    }

    fn decoded<F: Prune>(self: &Arc<Self>, device: Arc<Device>) -> Decoded<Arc<OpenFile>, F> {
        let files = self.selections(Decoder::Device);
        let partitions = self.scan.config.file_groups.len();
        let share = match Share::of(&device, &self.context) {
            Ok(share) => share,
            Err(error) => return stream::iter([Err(error)]).boxed(),
        };
        let decoder = DeviceDecoder::new(device, partitions, self.metrics.clone());
        let decoded = decoder.within(share).decode(files);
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

    fn download(&self, selection: &Selection<impl Prune>, batch: DeviceBatch) -> HostBatches {
        // DataFusion's batches end with their row group, and writers make those small for huge rows.
        let groups = selection
            .row_groups
            .iter()
            .map(|group| selection.selected_rows(group));
        let batch_size = self.batch_size.min(groups.max().unwrap_or(1));
        let bytes = self.metrics.bytes_to_host.clone();
        let batches = batch.download(batch_size);
        let counted = batches.inspect_ok(move |batch| bytes.add(batch.get_array_memory_size()));
        counted.boxed()
    }
}
