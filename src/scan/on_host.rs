//! A partition decoded on the host.

use std::sync::Arc;

use datafusion::physical_expr::expressions::DynamicFilterTracking;
use futures::{StreamExt, TryStreamExt, stream};

use super::open::{OpenFile, Prune};
use super::output::{HostBatches, take_rows};
use super::{Decoder, PartitionScan, in_format};
use crate::format::selection::Selection;

impl PartitionScan {
    /// The partition's output, without the device.
    pub fn on_host(self: Arc<Self>) -> HostBatches {
        in_format!(self.on_host_as())
    }

    fn on_host_as<F: Prune>(self: Arc<Self>) -> HostBatches {
        let limit = self.scan.config.limit;
        let files = self.selections::<F>(Decoder::Host);
        let batches = files.map_ok(move |(file, selection)| self.file_on_host(file, selection));
        take_rows(batches.try_flatten().boxed(), limit)
    }

    /// Under a dynamic filter, goes a row group at a time and prunes again when it has changed.
    fn file_on_host<F: Prune>(
        self: &Arc<Self>,
        file: Arc<OpenFile>,
        mut rest: Selection<F>,
    ) -> HostBatches {
        let Some(predicate) = file.changing_predicate.clone() else {
            return self.decode(&file, rest);
        };
        let this = Arc::clone(self);
        let mut tracking = DynamicFilterTracking::classify(&predicate);
        let parts = std::iter::from_fn(move || {
            if tracking.watcher().is_some_and(|watcher| watcher.changed()) {
                F::prune_again(&this, &mut rest, &predicate);
            }
            let next = (!rest.row_groups.is_empty()).then(|| rest.row_groups.remove(0))?;
            Some(this.decode(&file, rest.with_row_groups(vec![next])))
        });
        stream::iter(parts).flatten().boxed()
    }

    fn decode<F: Prune>(&self, file: &OpenFile, selection: Selection<F>) -> HostBatches {
        let pages = self.metrics.pages_decoded_on_host.clone();
        let decoded = F::decode_on_host(selection.clone(), self.batch_size, pages);
        file.output.apply(&selection, decoded)
    }
}
