//! Tells the planner how much of a scan its statistics will leave, from what is in memory already.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::common::pruning::PrunableStatistics;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::FileGroup;
use itertools::{Itertools, izip};
use object_store::ObjectStore;
use parquet::file::metadata::ParquetMetaData;

use super::{Scan, TopK};
use crate::format::parquet::selection::ParquetSelection;
use crate::format::parquet::{prune, statistics};
use crate::format::zones::{ZonePruner, value_type};

/// With more row groups left, their pages would change little, and take long to go through.
const FEW_ROW_GROUPS: usize = 4;

/// The extension by which a listed Parquet file carries its footer to the planner.
pub struct KnownFooter {
    pub store: Arc<dyn ObjectStore>,
    pub footer: Arc<ParquetMetaData>,
}

/// The parts of a scan's bytes, from 0 to 1, that each side would decode.
pub struct Shares {
    pub device: f64,
    pub host: f64,
    /// The most cores that could share the host's part, since none splits a row group.
    pub cores: usize,
}

impl Shares {
    pub const ALL: Self = Self {
        device: 1.0,
        host: 1.0,
        cores: usize::MAX,
    };
}

/// A file that may hold matching rows.
struct Survivor<'a> {
    file: &'a PartitionedFile,
    /// Its part of the scan's bytes.
    share: f64,
    /// Those rows, if its footer is known.
    selection: Option<ParquetSelection>,
}

/// A row group, or a file whose footer is not known.
struct Zone {
    share: f64,
    /// The first and the last value of a top-k's key, in its order.
    bounds: Option<(ScalarValue, ScalarValue)>,
}

impl Scan {
    /// What pruning leaves, but for bloom filters, the filters of joins, and Vortex's zone maps.
    pub fn shares(&self, top: Option<&TopK>) -> Shares {
        let predicate = self.config.file_source.filter();
        let predicate = predicate.filter(|_| self.options.pruning);
        let pruner = predicate.and_then(|it| self.pruner(&it, self.config.file_schema()));
        if pruner.is_none() && top.is_none() {
            return Shares::ALL;
        }
        let files = self.survivors(pruner.as_ref());
        let zones = files.iter().flat_map(|file| self.zones(file, top));
        let zones = zones.collect_vec();
        let device = zones.iter().map(|zone| zone.share).sum();
        let host = top.map_or(device, |top| {
            // Each partition has begun a zone before any is ruled out.
            let begun = self.config.file_groups.len() as f64 / zones.len().max(1) as f64;
            top.share_of(&zones).max(device * begun.min(1.0))
        });
        let cores = match files.iter().all(|file| file.selection.is_some()) {
            true => zones.len(),
            false => usize::MAX,
        };
        Shares {
            device,
            host,
            cores,
        }
    }

    fn survivors(&self, pruner: Option<&ZonePruner>) -> Vec<Survivor<'_>> {
        // A file that is split between partitions is listed once for each.
        let files = self.config.file_groups.iter().flat_map(FileGroup::iter);
        let files = files.unique_by(|file| file.path()).collect_vec();
        let bytes: u64 = files.iter().map(|file| file.object_meta.size).sum();
        let statistics = files.iter().map(|file| file.statistics.clone());
        let may_match = match pruner.zip(statistics.collect::<Option<_>>()) {
            Some((pruner, all)) => {
                let schema = Arc::clone(self.config.file_schema());
                pruner.may_match(&PrunableStatistics::new(all, schema))
            }
            None => vec![true; files.len()],
        };
        let survivors = izip!(files, may_match).filter(|(_, may_match)| *may_match);
        let survivors = survivors.map(|(file, _)| Survivor {
            file,
            share: file.object_meta.size as f64 / bytes.max(1) as f64,
            selection: self.known_rows(file),
        });
        let mut survivors = survivors.collect_vec();
        if let Some(pruner) = pruner {
            let selections = survivors.iter_mut().filter_map(|it| it.selection.as_mut());
            self.prune_known(selections.collect(), pruner);
        }
        survivors
    }

    fn known_rows(&self, file: &PartitionedFile) -> Option<ParquetSelection> {
        let KnownFooter { store, footer } = file.extension()?;
        let metadata = self.types.pair(Arc::clone(footer), None).ok()?;
        let object = file.object_meta.clone();
        Some(ParquetSelection::all(Arc::clone(store), object, metadata))
    }

    fn prune_known(&self, mut selections: Vec<&mut ParquetSelection>, pruner: &ZonePruner) {
        let count = |all: &[&mut ParquetSelection]| -> usize {
            all.iter().map(|it| it.row_groups.len()).sum()
        };
        let before = count(&selections);
        for selection in &mut selections {
            prune::by_statistics(selection, pruner);
        }
        let after = count(&selections);
        if after > FEW_ROW_GROUPS || !self.options.enable_page_index {
            return;
        }
        for selection in selections {
            if selection.metadata.footer().offset_index().is_some() {
                prune::by_page_index(selection, pruner);
            } else if after < before && prune::has_page_statistics(selection, pruner) {
                // The rows are clustered, so few pages may be left. The scan loads the index for
                // the next query.
                selection.row_groups.clear();
            }
        }
    }

    fn zones(&self, file: &Survivor, top: Option<&TopK>) -> Vec<Zone> {
        let fields = self.config.file_schema().fields();
        let key = top.and_then(|top| Some((top, fields.get(top.column)?)));
        let key = key.filter(|(_, field)| !value_type(field.data_type()).is_floating());
        let Some(selection) = &file.selection else {
            let bounds = key.and_then(|(top, _)| {
                let statistics = file.file.statistics.as_ref()?;
                let column = statistics.column_statistics.get(top.column)?;
                let (min, max) = (column.min_value.get_value()?, column.max_value.get_value()?);
                top.in_order(min.clone(), max.clone())
            });
            let share = file.share;
            return vec![Zone { share, bounds }];
        };
        let groups = selection.row_groups.iter().map(|it| it.index).collect_vec();
        let bounds = key
            .and_then(|(_, key)| statistics::bounds_of(&selection.metadata, key.name(), &groups));
        let mut bounds = bounds.into_iter().flatten();
        let rows = selection.group_starts().pop().unwrap_or(0);
        let zone = |group| Zone {
            share: file.share * selection.selected_rows(group) as f64 / rows.max(1) as f64,
            bounds: (bounds.next()).and_then(|(min, max)| top?.in_order(min, max)),
        };
        selection.row_groups.iter().map(zone).collect()
    }
}

impl TopK {
    /// The share of the `zones` that begin before a value by which it has its rows: the earliest end
    /// of a zone or, since each zone's first value is a row, the first value of one far enough on.
    fn share_of(&self, zones: &[Zone]) -> f64 {
        let order = |a: &&ScalarValue, b: &&ScalarValue| self.compare(a, b);
        let bounds = zones.iter().filter_map(|zone| zone.bounds.as_ref());
        let mut firsts = bounds.clone().map(|(first, _)| first).sorted_by(order);
        let far_enough = firsts.nth(self.rows).filter(|_| !self.is_filtered);
        let cutoff = bounds.map(|(_, last)| last).chain(far_enough).min_by(order);
        let is_read = |zone: &&Zone| match zone.bounds.as_ref().zip(cutoff) {
            Some(((first, _), cutoff)) if self.has_more_keys => order(&first, &cutoff).is_le(),
            Some(((first, _), cutoff)) => order(&first, &cutoff).is_lt(),
            None => true,
        };
        zones.iter().filter(is_read).map(|zone| zone.share).sum()
    }
}
