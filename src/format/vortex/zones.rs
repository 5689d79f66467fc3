//! Reads zone maps into host memory, and narrows a selection by them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt64Array};
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::{DataType, UInt64Type};
use datafusion::common::Result;
use datafusion::physical_plan::metrics::Count;
use futures::TryStreamExt;
use futures::future::try_join_all;
use itertools::Itertools;
use parquet::arrow::arrow_reader::{RowSelection, RowSelector};
use vortex::aggregate_fn::fns::bounded_max::BOUNDED_MAX_BOUND;
use vortex::arrow::ArrowSessionExt;

use super::columns::ZoneMap;
use super::host::{Segments, read_table};
use super::selection::VortexSelection;
use super::{SESSION, from_vortex};
use crate::format::zones::{ColumnZones, ZonePruner, Zones};

/// Loads the zone maps of the columns of these `names`. They then stay with the footer.
pub async fn load(selection: &VortexSelection, names: &[String]) -> Result<()> {
    let mut loads = Vec::new();
    for name in names {
        if let Some((map, data_type)) = zone_map(selection, name)? {
            loads.push(
                map.loaded
                    .get_or_try_init(|| read(selection, map, data_type)),
            );
        }
    }
    try_join_all(loads).await.map(drop)
}

/// Drops the rows of the zones whose loaded statistics rule a match out.
pub fn prune(selection: &mut VortexSelection, pruner: &ZonePruner) {
    let (file, footer) = (
        selection.with_row_groups(Vec::new()),
        &Arc::clone(&selection.metadata.footer),
    );
    // Columns are judged together where their zones are the same, as they nearly always are.
    let mut by_zone_rows = BTreeMap::<usize, HashMap<&str, ColumnZones>>::new();
    for name in pruner.columns() {
        if let Ok(Some((map, _))) = zone_map(&file, name)
            && let Some(zones) = map.loaded.get()
        {
            let columns = by_zone_rows.entry(map.zone_rows).or_default();
            columns.insert(name, zones.clone());
        }
    }
    for (zone_rows, columns) in by_zone_rows {
        let starts = (0..footer.rows()).step_by(zone_rows);
        let rows = starts.map(|start| zone_rows.min(footer.rows() - start) as u64);
        let rows = UInt64Array::from_iter_values(rows);
        let keep = pruner.may_match(&Zones { rows, columns });
        for group in &mut selection.row_groups {
            let rows = footer.row_group(group.index);
            let zones = rows.start / zone_rows..rows.end.div_ceil(zone_rows);
            let kept = RowSelection::from_iter(zones.map(|zone| RowSelector {
                row_count: rows.end.min((zone + 1) * zone_rows) - rows.start.max(zone * zone_rows),
                skip: !keep[zone],
            }));
            group.narrow(kept);
        }
    }
    selection.drop_empty_row_groups();
}

fn zone_map<'a>(
    selection: &'a VortexSelection,
    name: &str,
) -> Result<Option<(&'a ZoneMap, &'a DataType)>> {
    let field = selection.metadata.schema.fields().find(name);
    let Some((index, _)) = field.filter(|(_, field)| !field.data_type().is_nested()) else {
        return Ok(None);
    };
    let footer = &selection.metadata.footer;
    let map = footer.column(index)?.zone_map.as_ref();
    Ok(map.map(|map| (map, footer.schema.field(index).data_type())))
}

async fn read(file: &VortexSelection, map: &ZoneMap, data_type: &DataType) -> Result<ColumnZones> {
    let all = SESSION.arrow().to_arrow_schema(map.layout.dtype());
    let all = all.map_err(from_vortex)?;
    let is_used = |name| matches!(statistic(name), "min" | "max" | "null_count");
    let used = all.fields().iter().positions(|field| is_used(field.name()));
    let schema = Arc::new(all.project(&used.collect_vec())?);

    let zones = map.layout.row_count() as usize;
    let segments = Segments::on_demand(file.with_row_groups(Vec::new()), Count::new());
    let all_zones = std::iter::once(0..zones).collect();
    let batches = read_table(&map.layout, segments, Arc::clone(&schema), all_zones);
    let batches: Vec<_> = batches.try_collect().await?;
    let table = concat_batches(&schema, &batches)?;
    let nulls = column(&table, "null_count", &DataType::UInt64);
    Ok(ColumnZones {
        min: column(&table, "min", data_type),
        max: column(&table, "max", data_type),
        nulls: nulls.map_or_else(
            || UInt64Array::new_null(zones),
            |nulls| nulls.as_primitive::<UInt64Type>().clone(),
        ),
    })
}

/// `max` for the column that files name `max`, `vortex.max()` or `vortex.bounded_max(64)`. A bounded
/// value is cut short, but is still a bound.
fn statistic(name: &str) -> &str {
    let name = name.split('(').next().unwrap_or(name);
    let name = name.strip_prefix("vortex.").unwrap_or(name);
    name.strip_prefix("bounded_").unwrap_or(name)
}

fn column(table: &RecordBatch, wanted: &str, data_type: &DataType) -> Option<ArrayRef> {
    let mut fields = table.schema_ref().fields().iter();
    let column = table.column(fields.position(|field| statistic(field.name()) == wanted)?);
    let values = match column.as_struct_opt() {
        Some(bounded) => bounded.column_by_name(BOUNDED_MAX_BOUND)?,
        None => column,
    };
    // Older files keep the bounds of dates and times as their integers.
    let is_comparable = values.data_type() == data_type || values.data_type().is_integer();
    cast(values, data_type).ok().filter(|_| is_comparable)
}
