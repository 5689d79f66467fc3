//! What a footer proves about its whole file, for the planner: counts, bounds and sort order.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{Array, make_comparator};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::stats::Precision;
use datafusion::common::{Result, ScalarValue, Statistics};
use datafusion::datasource::physical_plan::parquet::metadata::DFParquetMetadata;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use itertools::Itertools;
use parquet::arrow::arrow_reader::ArrowReaderMetadata;

use super::zones::ColumnStatistics;
use crate::format::zones::{ColumnZones, value_type};

/// The statistics of the columns of `table_schema` in one file. All that is exact is proven, but
/// for float bounds, which leave NaN out.
pub fn file_statistics(
    metadata: &ArrowReaderMetadata,
    table_schema: &SchemaRef,
) -> Result<Statistics> {
    let footer = metadata.metadata();
    // A nested column has no bounds, and DataFusion is slow to find that out.
    let flat = table_schema
        .fields()
        .iter()
        .map(|field| match field.data_type().is_nested() {
            true => Arc::new(Field::new(field.name(), DataType::Binary, true)),
            false => Arc::clone(field),
        });
    let flat = Arc::new(Schema::new(flat.collect_vec()));
    let mut statistics = DFParquetMetadata::statistics_from_parquet_metadata(footer, &flat)?;
    let groups = filled_row_groups(metadata);
    for (field, column) in (table_schema.fields().iter()).zip(&mut statistics.column_statistics) {
        // Writers estimate it.
        column.distinct_count = column.distinct_count.to_inexact();
        if field.data_type().is_nested() {
            *column = datafusion::common::ColumnStatistics::new_unknown();
            continue;
        }
        if metadata.schema().fields().find(field.name()).is_none() {
            continue;
        }
        let zones = uncast_zones(metadata, field, &groups);
        let nulls = zones.as_ref().and_then(|zones| zones.nulls.iter().sum());
        column.null_count = nulls.map_or(Precision::Absent, |n: u64| Precision::Exact(n as usize));
        let is_bounded = zones.is_some_and(|zones| {
            groups.iter().enumerate().all(|(zone, &group)| {
                let rows = footer.row_group(group).num_rows() as u64;
                has_bounds(&zones, zone)
                    || zones.nulls.is_valid(zone) && zones.nulls.value(zone) == rows
            })
        });
        if !is_bounded {
            column.min_value = Precision::Absent;
            column.max_value = Precision::Absent;
        }
    }
    Ok(statistics)
}

/// The order that the whole file is in. A footer declares one only within each row group, so
/// their bounds must show that they follow one another.
pub fn file_ordering(
    metadata: &ArrowReaderMetadata,
    table_schema: &SchemaRef,
) -> Option<LexOrdering> {
    let groups = filled_row_groups(metadata);
    let declared = (groups.iter()).map(|&i| metadata.metadata().row_group(i).sorting_columns());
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

/// The least value of column `name` in each of the row groups numbered `groups`, where known.
pub fn least_values(
    metadata: &ArrowReaderMetadata,
    name: &str,
    groups: &[usize],
) -> Option<Vec<ScalarValue>> {
    let zones = ColumnStatistics::new(metadata, name)?.of_row_groups(groups);
    let min = zones.ok()?.min?;
    let values = (0..min.len()).map(|zone| ScalarValue::try_from_array(&min, zone).ok());
    values.collect()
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
fn uncast_zones(
    metadata: &ArrowReaderMetadata,
    field: &Field,
    groups: &[usize],
) -> Option<ColumnZones> {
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

fn filled_row_groups(metadata: &ArrowReaderMetadata) -> Vec<usize> {
    let groups = metadata.metadata().row_groups().iter();
    groups.positions(|group| group.num_rows() > 0).collect()
}
