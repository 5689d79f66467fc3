//! A partition decoded on the host.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_expr::expressions::DynamicFilterTracking;
use futures::future::{BoxFuture, ready};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use super::open::{OpenFile, Prune};
use super::output::{HostBatches, take_rows};
use super::{Decoder, PartitionScan, in_format};
use crate::device::in_task;
use crate::format::selection::Selection;
use crate::format::storage::REQUEST_BYTES;

/// How a partition reads ahead of its decoder.
#[derive(Clone, Copy)]
struct Pace {
    /// Row groups are read together up to this size.
    bytes: usize,
    /// So many reads of that size are under way. A larger one takes more places.
    places: usize,
}

impl Pace {
    const ONE_GROUP: Self = Self {
        bytes: 0,
        places: 1,
    };
    const LOCAL: Self = Self {
        bytes: 1 << 20,
        places: 1,
    };
    const REMOTE: Self = Self {
        bytes: REQUEST_BYTES,
        places: 4,
    };
}

type Read = BoxFuture<'static, Result<HostBatches>>;

impl PartitionScan {
    /// The partition's output, without the device.
    pub fn on_host(self: Arc<Self>) -> HostBatches {
        in_format!(self.on_host_as())
    }

    fn on_host_as<F: Prune>(self: Arc<Self>) -> HostBatches {
        let limit = self.scan.config.limit;
        let files = self.selections::<F>(Decoder::Host);
        let url = &self.scan.config.object_store_url;
        let pace = match limit {
            Some(_) => Pace::ONE_GROUP,
            None if url.as_str().starts_with("file:") => Pace::LOCAL,
            None => Pace::REMOTE,
        };
        let reads = files.map_ok(move |(file, selection)| {
            stream::iter(self.reads(file, selection, pace)).map(Result::<_>::Ok)
        });
        // Not `try_buffered`, which would report a later file's error ahead of the rows before it.
        let reads = reads.try_flatten().map(async |read| read?.await);
        take_rows(reads.buffered(pace.places).try_flatten().boxed(), limit)
    }

    /// The reads of one file. Each is followed by empty ones for the further places that it takes.
    ///
    /// Under a dynamic filter, goes a row group at a time and prunes again when it has changed.
    fn reads<F: Prune>(
        self: &Arc<Self>,
        file: Arc<OpenFile>,
        mut rest: Selection<F>,
        pace: Pace,
    ) -> impl Iterator<Item = Read> + use<F> {
        let this = Arc::clone(self);
        let predicate = file.changing_predicate.clone();
        let mut changing = predicate.map(|it| (DynamicFilterTracking::classify(&it), it));
        let reads = std::iter::from_fn(move || {
            if let Some((tracking, predicate)) = &mut changing
                && tracking.watcher().is_some_and(|watcher| watcher.changed())
            {
                F::prune_again(&this, &mut rest, predicate);
            }
            let most_bytes = changing.as_ref().map_or(pace.bytes, |_| 0);
            let (part, bytes) = split_off(&mut rest, most_bytes)?;
            let is_ahead = changing.is_none() && pace.places > 1;
            let places = match is_ahead {
                true => bytes.div_ceil(pace.bytes).min(pace.places - 1),
                false => pace.places,
            };
            let read = this.read(Arc::clone(&file), part, is_ahead);
            let empty = |_| ready(Ok(stream::empty().boxed())).boxed();
            Some(std::iter::once(read).chain((1..places).map(empty)))
        });
        reads.flatten()
    }

    fn read<F: Prune>(&self, file: Arc<OpenFile>, part: Selection<F>, is_ahead: bool) -> Read {
        let pages = self.metrics.pages_decoded_on_host.clone();
        let started = F::start_on_host(part.clone(), self.batch_size, pages);
        let read = started.map(move |decoded| Ok(file.output.apply(&part, decoded)));
        match is_ahead {
            // As a task, it goes on while an earlier part is decoded.
            true => in_task(read).boxed(),
            false => read.boxed(),
        }
    }
}

/// Takes the first row groups of `rest`, at least one and otherwise up to `most_bytes` of the file.
fn split_off<F: Prune>(
    rest: &mut Selection<F>,
    most_bytes: usize,
) -> Option<(Selection<F>, usize)> {
    let mut sizes = (rest.row_groups.iter()).map(|group| F::size(rest, group).stored);
    let (mut count, mut bytes) = (1, sizes.next()?);
    while bytes < most_bytes
        && let Some(size) = sizes.next().filter(|size| *size <= most_bytes - bytes)
    {
        (count, bytes) = (count + 1, bytes + size);
    }
    let groups = rest.row_groups.drain(..count).collect();
    Some((rest.with_row_groups(groups), bytes))
}
