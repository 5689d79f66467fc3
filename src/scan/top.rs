//! How far into a sort key's order its first rows can lie, by the row groups' statistics.

use std::cmp::Ordering;
use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::FileGroup;
use itertools::{Itertools, izip};

use super::{KnownFooter, Scan};
use crate::format::parquet::{prune, statistics};

/// A sort with a limit, which lets the scan below it skip what cannot be among its rows.
pub struct TopK {
    /// The first key's place in the table.
    pub column: usize,
    pub is_descending: bool,
    pub has_more_keys: bool,
    pub rows: usize,
    /// Whether a filter comes first, so that a zone's bounds need not be among the rows sorted.
    pub is_filtered: bool,
}

/// A row group whose key is known to have so many `values`, all from `first` to `last`.
struct Span {
    first: ScalarValue,
    last: ScalarValue,
    values: usize,
}

impl TopK {
    /// The first and the last of these bounds, if both are known.
    pub(super) fn in_order(
        &self,
        min: ScalarValue,
        max: ScalarValue,
    ) -> Option<(ScalarValue, ScalarValue)> {
        match self.is_descending {
            _ if min.is_null() || max.is_null() => None,
            true => Some((max, min)),
            false => Some((min, max)),
        }
    }

    pub(super) fn compare(&self, a: &ScalarValue, b: &ScalarValue) -> Ordering {
        let (a, b) = if self.is_descending { (b, a) } else { (a, b) };
        a.try_cmp(b).unwrap_or(Ordering::Equal)
    }
}

impl Scan {
    /// A value up to which the files whose footers are at hand have all the rows that `top` wants, if
    /// some of their row groups begin beyond it.
    pub fn proven_cutoff(&self, top: &TopK) -> Option<ScalarValue> {
        let files = self.config.file_groups.iter().flat_map(FileGroup::iter);
        let spans = files.filter_map(|file| self.spans(file, top)).flatten();
        let spans = spans.sorted_by(|a, b| top.compare(&a.last, &b.last));
        let (spans, mut values) = (spans.collect_vec(), 0_usize);
        let enough = spans.iter().find(|span| {
            values = values.saturating_add(span.values);
            values >= top.rows
        })?;
        let is_beyond = |span: &Span| top.compare(&span.first, &enough.last).is_gt();
        (self.options.pruning && spans.iter().any(is_beyond)).then(|| enough.last.clone())
    }

    fn spans(&self, file: &PartitionedFile, top: &TopK) -> Option<Vec<Span>> {
        let key = self.config.file_schema().fields().get(top.column);
        // Their bounds leave NaN out.
        let key = key.filter(|key| !key.data_type().is_floating())?;
        let KnownFooter { footer, .. } = file.extension()?;
        let metadata = self
            .types
            .pair(Arc::clone(footer), file.arrow_schema.clone());
        let (metadata, requested) = (metadata.ok()?, prune::requested_rows(file, footer).ok()?);
        let whole = requested.iter().filter(|group| group.rows.is_none());
        let groups = whole.map(|group| group.index).collect_vec();
        let bounds = statistics::bounds_of(&metadata, key.name(), &groups)?;
        let nulls = statistics::null_counts_of(&metadata, key.name(), &groups)?;
        let spans = izip!(groups, bounds, &nulls).filter_map(|(group, (min, max), nulls)| {
            let (first, last) = top.in_order(min, max)?;
            let values = (footer.row_group(group).num_rows() as u64).checked_sub(nulls?)? as usize;
            (last.data_type() == *key.data_type()).then_some(Span {
                first,
                last,
                values,
            })
        });
        Some(spans.collect())
    }
}
