//! A partition decoded on the device.

use std::sync::Arc;

use datafusion::common::Result;
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};

use super::cache::{Cache, Found};
use super::chunks::Chunks;
use super::device::DeviceDecoder;
use super::open::{OpenFile, Prune};
use super::output::{HostBatches, take_rows};
use super::verify::verify;
use super::{Decoder, PartitionScan, in_format};
use crate::array::DeviceBatch;
use crate::device::{Device, Share};
use crate::format::selection::Selection;
use crate::options::GpuOptions;

/// A batch from the cache is at most this many of the host's: 16M rows by default.
const HOST_BATCHES: usize = 2048;
/// A guess at a row of them, with the scratch for working on it.
const ROW_BYTES: usize = 64;
/// An operator joins about so many small batches by itself.
const MANY_FILES: usize = 16;

impl PartitionScan {
    /// The partition's output, decoded on `device` and brought to the host.
    pub fn through_device(self: Arc<Self>, device: Arc<Device>) -> HostBatches {
        match Share::of(&device, &self.context) {
            Ok(share) => in_format!(self.through_device_as(share)),
            Err(error) => stream::iter([Err(error)]).boxed(),
        }
    }

    fn through_device_as<F: Prune>(self: Arc<Self>, share: Arc<Share>) -> HostBatches {
        let limit = self.scan.config.limit;
        let found = self.found::<F>(Arc::clone(&share));
        let batches = found.map_ok(move |(file, selection, chunks)| {
            let (this, batch) = (Arc::clone(&self), chunks.into_batch(Arc::clone(&share)));
            let output = batch.map_ok(move |batch| {
                (file.output).apply(&selection, this.download(&selection, batch))
            });
            output.try_flatten_stream()
        });
        take_rows(batches.try_flatten().boxed(), limit)
    }

    /// The output of a [plain](super::Scan::is_plain) scan, left on `device`.
    pub fn on_device(
        self: Arc<Self>,
        device: Arc<Device>,
    ) -> BoxStream<'static, Result<DeviceBatch>> {
        match Share::of(&device, &self.context) {
            Ok(share) => in_format!(self.on_device_as(share)),
            Err(error) => stream::iter([Err(error)]).boxed(),
        }
    }

    fn on_device_as<F: Prune>(
        self: Arc<Self>,
        share: Arc<Share>,
    ) -> BoxStream<'static, Result<DeviceBatch>> {
        let (most_rows, target) = (self.resident_rows(&share), Arc::clone(&share));
        let files = self.scan.config.file_groups[self.index].len();
        let found = self.found::<F>(Arc::clone(&share));
        let chunks = found.map_ok(move |(file, selection, chunks)| {
            if let Some(columns) = file.output.as_columns() {
                let chunks = chunks.project(&columns, Arc::clone(&self.scan.schema));
                return stream::iter([Ok(chunks)]).boxed();
            }
            let (this, batch) = (Arc::clone(&self), chunks.into_batch(Arc::clone(&share)));
            let output = batch.map_ok(move |batch| this.adapt_rows(&file, &selection, batch));
            output.try_flatten_stream().map_ok(Chunks::from).boxed()
        });
        Chunks::into_batches(
            chunks.try_flatten().boxed(),
            target,
            most_rows,
            files > MANY_FILES,
        )
    }

    /// The output for a file that lacks a column, stores it in another type, or has it in its path.
    fn adapt_rows(
        &self,
        file: &OpenFile,
        selection: &Selection<impl Prune>,
        batch: DeviceBatch,
    ) -> BoxStream<'static, Result<DeviceBatch>> {
        if let Some(output) = file.output.on_device(&batch) {
            return stream::once(output).boxed();
        }
        let device = Arc::clone(batch.device());
        let uploaded = self.metrics.bytes_to_device.clone();
        let adapted = (file.output).apply(selection, self.download(selection, batch));
        let adapted = adapted.and_then(move |batch| {
            let device = Arc::clone(&device);
            uploaded.add(batch.get_array_memory_size());
            async move { DeviceBatch::upload(&device, &batch).await }
        });
        adapted.boxed()
    }

    /// The most rows of a batch that is made of cached columns.
    pub(super) fn resident_rows(&self, share: &Share) -> usize {
        let by_memory = share.batch_bytes().div_ceil(ROW_BYTES);
        (self.batch_size.saturating_mul(HOST_BATCHES)).min(by_memory.min(1 << 24))
    }

    fn found<F: Prune>(
        self: &Arc<Self>,
        share: Arc<Share>,
    ) -> BoxStream<'static, Result<Found<F>>> {
        let device = Arc::clone(share.device());
        let files = self.selections(Decoder::Device);
        let partitions = self.scan.config.file_groups.len();
        let decoder = DeviceDecoder::new(Arc::clone(&device), partitions, self.metrics.clone());
        let decoder = decoder.within(Arc::clone(&share), &self.scan.readers);
        let found = match Cache::of(self, &share) {
            Some(cache) => cache.read(files, decoder),
            None => (decoder.decode(files))
                .map_ok(|(file, selection, batch)| (file, selection, batch.into()))
                .boxed(),
        };
        if !GpuOptions::of(self.context.session_config().options()).verify {
            return found;
        }
        let batch_size = self.batch_size;
        let verified = found.and_then(move |(file, selection, chunks)| {
            let batch = chunks.clone().into_batch(Arc::clone(&share));
            async move {
                verify(&selection, &batch.await?, batch_size).await?;
                Ok((file, selection, chunks))
            }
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
