//! What a footer proves about its whole file, for the planner: counts, bounds and sort order.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, UInt64Array, make_comparator};
use arrow::compute::SortOptions;
use arrow::datatypes::{Field, SchemaRef};
use datafusion::common::stats::Precision;
use datafusion::common::{ColumnStatistics as Summary, ScalarValue, Statistics};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use itertools::Itertools;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::statistics::Statistics as ChunkStatistics;

use super::Parquet;
use super::leaves::by_name;
use super::metadata::Metadata;
use super::zones::ColumnStatistics;
use crate::format::Format;
use crate::format::zones::{ColumnZones, value_type};

/// The statistics of the columns of `table_schema` in one file. All that is exact is proven.
pub fn file_statistics(metadata: &Metadata, table_schema: &SchemaRef) -> Statistics {
    let (groups, stored) = (
        filled_row_groups(metadata),
        by_name(metadata.schema().fields()),
    );
    let rows = groups
        .iter()
        .map(|&group| Parquet::stored_rows(metadata, group));
    let rows = rows.fold(0, usize::saturating_add);
    let summarize = |field: &Field| {
        let data_type = field.data_type();
        let mut summary = match stored.get(field.name().as_str()) {
            _ if data_type.is_nested() => return Summary::new_unknown(),
            Some((stored, _)) if stored.data_type().is_nested() => Summary::new_unknown(),
            Some((stored, leaves)) => of_column(metadata, &groups, field, stored, leaves.start),
            None => {
                let null = ScalarValue::try_from(value_type(data_type));
                let bound = null.map_or(Precision::Absent, Precision::Exact);
                (Summary::new_unknown().with_null_count(Precision::Exact(rows)))
                    .with_min_value(bound.clone())
                    .with_max_value(bound)
            }
        };
        if let Some(width) = data_type.primitive_width() {
            summary.byte_size = Precision::Exact(width.saturating_mul(rows));
        }
        summary
    };
    Statistics {
        num_rows: Precision::Exact(rows),
        total_byte_size: Precision::Absent,
        column_statistics: table_schema
            .fields()
            .iter()
            .map(|it| summarize(it))
            .collect(),
    }
}

/// The table's `field`, which the file has as `stored`, in `leaf`.
fn of_column(
    metadata: &Metadata,
    groups: &[usize],
    field: &Field,
    stored: &Field,
    leaf: usize,
) -> Summary {
    let chunk = |&group| metadata.footer().row_group(group).column(leaf);
    let chunks = groups.iter().map(chunk).collect_vec();
    let bytes = chunks.iter().map(|it| it.uncompressed_size() as usize);
    let mut summary = Summary::new_unknown();
    summary.byte_size = Precision::Inexact(bytes.fold(0, usize::saturating_add));
    let distinct = (chunks.iter()).filter_map(|it| it.statistics()?.distinct_count_opt());
    if 4 * distinct.clone().count() >= 3 * chunks.len()
        && let Some(most) = distinct.max()
    {
        summary.distinct_count = Precision::Inexact(most as usize);
    }

    // A cast may change order and nulls.
    let column = ColumnStatistics::of_leaf(metadata, stored, leaf);
    let column = column.filter(|_| stored.data_type() == field.data_type());
    let Some(zones) = column.and_then(|column| column.of_row_groups(groups).ok()) else {
        return summary;
    };
    let nulls = (zones.nulls.iter()).try_fold(0, |sum: u64, nulls| sum.checked_add(nulls?));
    summary.null_count = nulls.map_or(Precision::Absent, |n| Precision::Exact(n as usize));
    let is_bounded = groups.iter().enumerate().all(|(zone, &group)| {
        let rows = Parquet::stored_rows(metadata, group) as u64;
        has_bounds(&zones, zone) || zones.nulls.is_valid(zone) && zones.nulls.value(zone) == rows
    });
    // Float bounds leave NaN out.
    if is_bounded && !value_type(field.data_type()).is_floating() {
        let bound =
            |bounds: &Option<_>, is_greatest| outermost(bounds.as_ref()?, &chunks, is_greatest);
        summary.min_value = bound(&zones.min, false).unwrap_or_default();
        summary.max_value = bound(&zones.max, true).unwrap_or_default();
    }
    summary
}

/// The least or the greatest of the `bounds` of `chunks`. It is exact unless it may be truncated.
fn outermost(
    bounds: &ArrayRef,
    chunks: &[&ColumnChunkMetaData],
    is_greatest: bool,
) -> Option<Precision<ScalarValue>> {
    let compare = make_comparator(bounds, bounds, SortOptions::new(is_greatest, false)).ok()?;
    let is_exact = |zone: usize| {
        chunks[zone].statistics().is_some_and(match is_greatest {
            true => ChunkStatistics::max_is_exact,
            false => ChunkStatistics::min_is_exact,
        })
    };
    let zones = 0..chunks.len();
    let zone = zones.min_by(|&a, &b| compare(a, b).then(is_exact(b).cmp(&is_exact(a))))?;
    let bound = ScalarValue::try_from_array(bounds, zone).ok()?;
    Some(match is_exact(zone) || bound.is_null() {
        true => Precision::Exact(bound),
        false => Precision::Inexact(bound),
    })
}

/// The order that the whole file is in. A footer declares one only within each row group, so
/// their bounds must show that they follow one another.
pub fn file_ordering(metadata: &Metadata, table_schema: &SchemaRef) -> Option<LexOrdering> {
    let groups = filled_row_groups(metadata);
    let declared = (groups.iter()).map(|&i| metadata.footer().row_group(i).sorting_columns());
    let declared = { declared }.all_equal_value().ok()??;
    // Each zone whose place after the one before it the keys so far have left open.
    let mut tied = (1..groups.len()).collect_vec();
    let keys = declared.iter().map_while(|key| {
        let leaves = metadata.parquet_schema().columns();
        let [name] = leaves.get(key.column_idx as usize)?.path().parts() else {
            return None;
        };
        let (index, field) = table_schema.column_with_name(name)?;
        // Writers differ on where NaN goes.
        if value_type(field.data_type()).is_floating() {
            return None;
        }
        let zones = uncast_zones(metadata, field, &groups)?;
        let options = SortOptions::new(key.descending, key.nulls_first);
        tied = still_tied(&zones, &tied, options)?;
        let column = Arc::new(Column::new(name, index));
        Some(PhysicalSortExpr::new(column, options))
    });
    LexOrdering::new(keys.collect_vec())
}

/// The least and the greatest value of column `name` in each of the row groups numbered `groups`.
/// They are null where they are not known.
pub fn bounds_of(
    metadata: &Metadata,
    name: &str,
    groups: &[usize],
) -> Option<Vec<(ScalarValue, ScalarValue)>> {
    let zones = ColumnStatistics::new(metadata, name)?.of_row_groups(groups);
    let ColumnZones { min, max, .. } = zones.ok()?;
    let value =
        |bound: &Option<ArrayRef>, zone| ScalarValue::try_from_array(bound.as_ref()?, zone).ok();
    let zones = 0..groups.len();
    zones
        .map(|at| value(&min, at).zip(value(&max, at)))
        .collect()
}

/// The same column's nulls in each, where that is known.
pub fn null_counts_of(metadata: &Metadata, name: &str, groups: &[usize]) -> Option<UInt64Array> {
    let zones = ColumnStatistics::new(metadata, name)?.of_row_groups(groups);
    Some(zones.ok()?.nulls)
}

/// Those of `tied` that may begin with the value on which the zone before them ends, or `None` if
/// one may begin before that.
fn still_tied(zones: &ColumnZones, tied: &[usize], options: SortOptions) -> Option<Vec<usize>> {
    let (min, max) = (zones.min.as_ref()?, zones.max.as_ref()?);
    let (first, last) = if options.descending {
        (max, min)
    } else {
        (min, max)
    };
    let compare = make_comparator(last, first, options).ok()?;
    let is_known = |zone| {
        has_bounds(zones, zone) && zones.nulls.is_valid(zone) && zones.nulls.value(zone) == 0
    };
    let mut still = Vec::new();
    for &zone in tied {
        match (is_known(zone - 1) && is_known(zone)).then(|| compare(zone - 1, zone))? {
            Ordering::Less => {}
            Ordering::Equal => still.push(zone),
            Ordering::Greater => return None,
        }
    }
    Some(still)
}

/// `field`'s zones, if the file stores it in the table's type: a cast may change order and nulls.
fn uncast_zones(metadata: &Metadata, field: &Field, groups: &[usize]) -> Option<ColumnZones> {
    let (_, stored) = metadata.schema().fields().find(field.name())?;
    if stored.data_type() != field.data_type() {
        return None;
    }
    let statistics = ColumnStatistics::new(metadata, field.name())?;
    statistics.of_row_groups(groups).ok()
}

fn has_bounds(zones: &ColumnZones, zone: usize) -> bool {
    [&zones.min, &zones.max].into_iter().all(|bound| {
        (bound.as_ref()).is_some_and(|bound| !bound.data_type().is_null() && bound.is_valid(zone))
    })
}

fn filled_row_groups(metadata: &Metadata) -> Vec<usize> {
    let groups = metadata.footer().row_groups().iter();
    groups.positions(|group| group.num_rows() > 0).collect()
}
