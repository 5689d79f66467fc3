//! Narrows a selection by row group statistics, bloom filters and the page index.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::UInt64Array;
use arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue, exec_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::{
    BloomFilterStatistics, ParquetAccessPlan, ParquetRowSelection, RowGroupAccess,
};
use futures::{StreamExt, stream};
use itertools::Itertools;
use parquet::arrow::ParquetRecordBatchStreamBuilder;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, RowSelection, RowSelector};
use parquet::file::metadata::{ParquetMetaData, RowGroupMetaData};
use parquet::file::page_index::column_index::ColumnIndexMetaData;

use super::reader::FileReader;
use super::selection::{ParquetSelection, RowGroupSelection, chunk_start};
use super::zones::ColumnStatistics;
use crate::format::zones::{ZonePruner, Zones, value_type};

/// How many row groups' bloom filters are fetched at once.
const BLOOM_FILTER_CONCURRENCY: usize = 16;

/// The rows that `file` asks for: those of its access plan or row selection, in the row groups
/// that begin in its byte range.
pub fn requested_rows(
    file: &PartitionedFile,
    footer: &ParquetMetaData,
) -> Result<Vec<RowGroupSelection>> {
    let groups = footer.row_groups();
    let plan = match (
        file.extension::<ParquetAccessPlan>(),
        file.extension::<ParquetRowSelection>(),
    ) {
        (None, None) => ParquetAccessPlan::new_all(groups.len()),
        (Some(plan), None) if plan.len() == groups.len() => plan.clone(),
        (None, Some(rows)) => {
            ParquetAccessPlan::try_new_from_overall_row_selection(rows.selection().clone(), groups)?
        }
        (Some(plan), None) => {
            let (planned, stored) = (plan.len(), groups.len());
            return exec_err!("its access plan has {planned} row groups, but it has {stored}");
        }
        (Some(_), Some(_)) => return exec_err!("it has both an access plan and a row selection"),
    };
    let mut requested = Vec::new();
    for (index, (access, group)) in plan.into_inner().into_iter().zip(groups).enumerate() {
        let stored = group.num_rows() as usize;
        let rows = match access {
            RowGroupAccess::Skip => continue,
            RowGroupAccess::Scan => None,
            RowGroupAccess::Selection(rows) => {
                let planned = rows.row_count() + rows.skipped_row_count();
                if planned != stored {
                    return exec_err!(
                        "its access plan has {planned} rows in row group {index}, not {stored}"
                    );
                }
                Some(rows)
            }
        };
        let is_filled = rows.as_ref().map_or(stored > 0, RowSelection::selects_any);
        if is_filled && begins_in_range(group, file) {
            requested.push(RowGroupSelection { index, rows });
        }
    }
    Ok(requested)
}

fn begins_in_range(group: &RowGroupMetaData, file: &PartitionedFile) -> bool {
    let start = group.columns().first().map_or(0, chunk_start).max(0) as u64;
    // A damaged offset must land in some range, so that reading it gives the error.
    let start = start.min(file.object_meta.size.saturating_sub(1));
    (file.range.as_ref()).is_none_or(|range| range.contains(start as i64))
}

/// Drops the row groups whose statistics rule a match out.
pub fn by_statistics(selection: &mut ParquetSelection, pruner: &ZonePruner) {
    let groups = selection.row_groups.iter().map(|g| g.index).collect_vec();
    let footer = selection.metadata.footer();
    let rows = (groups.iter()).map(|&index| footer.row_group(index).num_rows() as u64);
    let columns = pruner.columns().iter().filter_map(|name| {
        let zones = ColumnStatistics::new(&selection.metadata, name)?.of_row_groups(&groups);
        Some((name.as_str(), zones.ok()?))
    });
    let keep = pruner.may_match(&Zones {
        rows: UInt64Array::from_iter_values(rows),
        columns: columns.collect(),
    });
    retain(selection, keep);
}

/// Drops the row groups whose bloom filters lack every value looked for.
pub async fn by_bloom_filters(selection: &mut ParquetSelection, pruner: &ZonePruner) {
    let columns = pruner.lookups().filter_map(|lookup| {
        let name = lookup.column.name();
        let leaf = ColumnStatistics::new(&selection.metadata, name)?.leaf;
        lookup
            .literals
            .iter()
            .all(is_hashed)
            .then_some((name, leaf))
    });
    let columns = columns.unique().collect_vec();
    let footer = selection.metadata.footer();
    let has_filters =
        (selection.row_groups.iter().cartesian_product(&columns)).any(|(group, (_, leaf))| {
            let chunk = footer.row_group(group.index).column(*leaf);
            chunk.bloom_filter_offset().is_some()
        });
    let for_reader = || ArrowReaderMetadata::try_new(Arc::clone(footer), Default::default());
    let Some(Ok(metadata)) = has_filters.then(for_reader) else {
        return;
    };
    let groups = selection.row_groups.iter();
    let checks =
        groups.map(|group| bloom_filters_pass(selection, &metadata, group.index, &columns, pruner));
    let checks = stream::iter(checks.collect_vec()).buffered(BLOOM_FILTER_CONCURRENCY);
    let keep = checks.collect().await;
    retain(selection, keep);
}

/// Whether a filter that lacks `value` proves that no row equals it, and DataFusion can hash it.
fn is_hashed(value: &ScalarValue) -> bool {
    use DataType::{Decimal128, FixedSizeBinary, Int32, Int64, UInt32, UInt64};
    match value {
        // Filters hash bits, and tell apart zeros and NaNs that SQL does not.
        ScalarValue::Float32(Some(v)) => *v != 0.0 && !v.is_nan(),
        ScalarValue::Float64(Some(v)) => *v != 0.0 && !v.is_nan(),
        _ => match value_type(&value.data_type()) {
            Int32 | Int64 | UInt32 | UInt64 | Decimal128(..) | FixedSizeBinary(_) => true,
            other => other.is_string() || other.is_binary(),
        },
    }
}

async fn bloom_filters_pass(
    selection: &ParquetSelection,
    metadata: &ArrowReaderMetadata,
    group: usize,
    columns: &[(&str, usize)],
    pruner: &ZonePruner,
) -> bool {
    let file = FileReader::new(&selection.store, &selection.object);
    let mut reader = ParquetRecordBatchStreamBuilder::new_with_metadata(file, metadata.clone());
    for &(name, leaf) in columns {
        // A filter that cannot be read proves nothing, and the rows may still be readable.
        if let Ok(Some(filter)) = reader.get_row_group_column_bloom_filter(group, leaf).await {
            let column = selection.metadata.parquet_schema().column(leaf);
            let mut filters = BloomFilterStatistics::new();
            filters.insert(name, filter, column.physical_type(), column.type_length());
            if pruner.may_match(&filters) == [false] {
                return false;
            }
        }
    }
    true
}

/// Whether the file has page statistics that `pruner` could use.
pub fn has_page_statistics(selection: &ParquetSelection, pruner: &ZonePruner) -> bool {
    let footer = selection.metadata.footer();
    let columns = pruner.columns().iter();
    let mut columns = columns.filter_map(|name| ColumnStatistics::new(&selection.metadata, name));
    columns.any(|column| {
        selection.row_groups.iter().any(|group| {
            let chunk = footer.row_group(group.index).column(column.leaf);
            chunk.column_index_offset().is_some()
        })
    })
}

/// Drops the rows of the pages whose statistics rule a match out. Pages of different columns
/// begin at different rows, so each column is judged with the others unknown.
pub fn by_page_index(selection: &mut ParquetSelection, pruner: &ZonePruner) {
    let metadata = selection.metadata.clone();
    let footer = Arc::clone(metadata.footer());
    for name in pruner.columns() {
        let Some(column) = ColumnStatistics::new(&metadata, name) else {
            continue;
        };
        let indexed = selection.row_groups.iter_mut().filter_map(|group| {
            let pages = page_row_counts(&footer, group.index, column.leaf)?;
            Some((group, pages))
        });
        let indexed = indexed.collect_vec();
        let groups = indexed.iter().map(|(group, _)| group.index).collect_vec();
        let Some(zones) = column.of_pages(&groups) else {
            continue;
        };
        let rows = indexed.iter().flat_map(|(_, pages)| pages);
        let keep = pruner.may_match(&Zones {
            rows: UInt64Array::from_iter_values(rows.map(|&rows| rows as u64)),
            columns: HashMap::from([(name.as_str(), zones)]),
        });
        let mut keep = keep.into_iter();
        for (group, pages) in indexed {
            let pages = pages.into_iter().zip(&mut keep);
            let kept = RowSelection::from_iter(pages.map(|(row_count, keep)| RowSelector {
                row_count,
                skip: !keep,
            }));
            group.narrow(kept);
        }
    }
    selection.drop_empty_row_groups();
}

/// The rows in each page of a column chunk, if its two indexes are there and agree.
fn page_row_counts(footer: &ParquetMetaData, group: usize, leaf: usize) -> Option<Vec<usize>> {
    let index = footer.column_index()?.get(group)?.get(leaf)?;
    let pages = footer.offset_index()?.get(group)?.get(leaf)?;
    let pages = pages.page_locations();
    if matches!(index, ColumnIndexMetaData::NONE)
        || index.num_pages() != pages.len() as u64
        || pages.first()?.first_row_index != 0
    {
        return None;
    }
    let starts = pages.iter().map(|page| page.first_row_index);
    let bounds = starts.chain([footer.row_group(group).num_rows()]);
    let rows = bounds.tuple_windows();
    rows.map(|(start, end): (i64, i64)| usize::try_from(end.checked_sub(start)?).ok())
        .collect()
}

fn retain(selection: &mut ParquetSelection, keep: Vec<bool>) {
    let mut keep = keep.into_iter();
    selection.row_groups.retain(|_| keep.next() != Some(false));
}
