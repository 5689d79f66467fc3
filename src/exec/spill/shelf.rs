//! Rows that wait on the host: in memory while DataFusion's pool allows, and then on disk.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryReservation};
use datafusion::execution::spill_file::SpillFile;
use datafusion::physical_plan::SpillManager;
use datafusion::physical_plan::metrics::{Count, MetricBuilder, SpillMetrics};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::{Itertools, izip};

use super::Size;
use crate::array::{DeviceArray, DeviceBatch, plain_type};
use crate::compute::concat::{concat, is_flat};
use crate::compute::dictionary::flatten;
use crate::device::{HostClaim, Stream};
use crate::exec::DeviceBatchStream;
use crate::exec::operator::Run;
use crate::format::HostBatches;

const NAME: &str = "GPU state on the host";
/// Enough for the link's full speed, and little enough that several are on their way.
const MOST_UPLOAD_BYTES: usize = 64 << 20;

/// Appends a batch to a file, or without one, ends and returns the file.
type Writer = Box<dyn FnMut(Option<&RecordBatch>) -> Result<Option<Arc<dyn SpillFile>>> + Send>;

/// Where one operator's shelves are.
#[derive(Clone)]
pub(super) struct Store {
    run: Run,
    reservation: Arc<MemoryReservation>,
    on_disk: SpillMetrics,
    bytes_to_host: Count,
    /// How often rows have come back to be worked on.
    pub(super) turns: Count,
}

/// Batches that come back in the order in which they were put.
pub(super) struct Shelf {
    store: Store,
    in_memory: Vec<(RecordBatch, HostClaim)>,
    on_disk: Option<(SpillManager, Writer)>,
    /// The rows' on the device, once there are any.
    schema: Option<SchemaRef>,
    pub(super) size: Size,
}

impl Store {
    pub(super) fn new(run: &Run) -> Self {
        let consumer = MemoryConsumer::new(NAME).with_can_spill(true);
        let counter = |name| MetricBuilder::new(&run.metrics).global_counter(name);
        Self {
            run: run.clone(),
            reservation: Arc::new(consumer.register(run.context.memory_pool())),
            on_disk: SpillMetrics::new(&run.metrics, 0),
            bytes_to_host: counter("bytes_to_host"),
            turns: counter("turns"),
        }
    }

    pub(super) fn shelf(&self) -> Shelf {
        Shelf {
            store: self.clone(),
            in_memory: Vec::new(),
            on_disk: None,
            schema: None,
            size: Size::default(),
        }
    }

    /// Room in memory, if there is any. Rows that can go to disk take only the first half of the
    /// pool, since they could not make way later for a buffer or an operator that cannot.
    fn claim(&self, bytes: usize) -> Option<HostClaim> {
        let pool = self.run.context.memory_pool();
        match pool.memory_limit() {
            MemoryLimit::Finite(most) if pool.reserved() + bytes > most / 2 && self.has_disk() => {
                None
            }
            _ => HostClaim::for_rows(bytes, &self.reservation).ok(),
        }
    }

    /// Whether what memory has no room for can go to disk.
    pub(super) fn has_disk(&self) -> bool {
        let runtime = self.run.context.runtime_env();
        runtime.disk_manager.tmp_files_enabled()
    }
}

impl Shelf {
    /// Takes rows that had `schema` on the device. It may block on the disk.
    pub(super) fn put(&mut self, batch: RecordBatch, schema: SchemaRef) -> Result<()> {
        self.schema = Some(schema);
        let (store, bytes) = (&self.store, batch.get_array_memory_size());
        self.size = self.size.plus(Size::of_host(&batch));
        store.bytes_to_host.add(bytes);
        let (_, write) = match &mut self.on_disk {
            Some(on_disk) => on_disk,
            none => {
                if let Some(claim) = store.claim(bytes) {
                    self.in_memory.push((batch, claim));
                    return Ok(());
                }
                let (runtime, metrics) = (store.run.context.runtime_env(), store.on_disk.clone());
                let spills = SpillManager::new(runtime, metrics, batch.schema());
                let mut file = spills.create_in_progress_file(NAME)?;
                let write = move |batch: Option<&RecordBatch>| match batch {
                    Some(batch) => file.append_batch(batch).map(|_| None),
                    None => file.finish(),
                };
                none.insert((spills, Box::new(write)))
            }
        };
        write(Some(&batch)).map(drop)
    }

    pub(super) fn read(self) -> HostBatches {
        let in_memory = stream::iter(self.in_memory).map(|(batch, _)| Ok(batch));
        let files = stream::iter(self.on_disk).map(|(spills, mut write)| {
            let read = |file| spills.read_spill_as_stream_unbuffered(file, None);
            write(None).map(|file| stream::iter(file.map(read)).try_flatten())
        });
        in_memory.chain(files.try_flatten()).boxed()
    }
}

/// Brings the rows between `cuts` to the host, and calls `put` with each range's place and rows.
pub(super) fn put_between(
    stream: &Stream,
    batch: &DeviceBatch,
    cuts: &[usize],
    mut put: impl FnMut(usize, RecordBatch) -> Result<()>,
) -> Result<()> {
    let ranges = as_plain(stream, batch)?.download_between(stream, cuts)?;
    for (place, batches) in izip!(0.., ranges) {
        batches.into_iter().try_for_each(|rows| put(place, rows))?;
    }
    Ok(())
}

/// `batch` with values in place of dictionaries, whose keys may be too narrow for so many rows.
pub(super) fn as_plain(stream: &Stream, batch: &DeviceBatch) -> Result<DeviceBatch> {
    let plain = batch.columns().iter().map(|column| {
        let data_type = plain_type(&column.data_type).clone();
        flatten(stream, column).map(|flat| DeviceArray { data_type, ..flat })
    });
    DeviceBatch::unnamed(stream, plain.try_collect()?, batch.num_rows())
}

/// Shelved `pieces` on the device again, under the `schema` that they had there.
pub(super) fn upload(
    stream: &Stream,
    pieces: &[RecordBatch],
    schema: &SchemaRef,
) -> Result<Vec<DeviceBatch>> {
    let restore = |piece: DeviceBatch| {
        let columns = izip!(piece.columns(), schema.fields()).map(|(column, field)| DeviceArray {
            data_type: field.data_type().clone(),
            ..column.clone()
        });
        let (device, schema) = (Arc::clone(stream.device()), Arc::clone(schema));
        DeviceBatch::try_new(device, schema, columns.collect(), piece.num_rows())
    };
    DeviceBatch::upload_all(stream, pieces)?
        .into_iter()
        .map(restore)
        .collect()
}

/// The rows of `shelves` on the device again, in batches of a good size.
pub(super) fn bring_back(run: &Run, shelves: Vec<Shelf>) -> DeviceBatchStream {
    let Some(schema) = shelves.iter().find_map(|shelf| shelf.schema.clone()) else {
        return stream::empty().boxed();
    };
    let enough = run.share.batch_bytes().min(MOST_UPLOAD_BYTES);
    let pieces = stream::iter(shelves).flat_map(Shelf::read).fuse();
    let groups = stream::try_unfold(pieces, move |mut pieces| async move {
        let (mut group, mut bytes) = (Vec::new(), 0);
        while bytes < enough
            && let Some(piece) = pieces.try_next().await?
        {
            bytes += piece.get_array_memory_size();
            group.push(piece);
        }
        Ok((!group.is_empty()).then_some((group, pieces)))
    });
    let uploaded = run.each(groups.boxed(), move |_, stream, group| {
        let pieces = upload(stream, &group, &schema)?;
        match is_flat(&pieces[0]) {
            true => Ok(vec![concat(stream, &schema, &pieces)?]),
            false => Ok(pieces),
        }
    });
    let batches = uploaded.map_ok(|batches| stream::iter(batches).map(Ok));
    batches.try_flatten().boxed()
}
