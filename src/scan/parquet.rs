//! Narrows a Parquet file down to what a scan needs.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::stats::Precision;
use datafusion::common::{Result, Statistics};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::utils::collect_columns;
use itertools::Itertools;
use parquet::arrow::ProjectionMask;

use super::open::Prune;
use super::{Decoder, PartitionScan};
use crate::format::parquet::footer::Footers;
use crate::format::parquet::leaves::leaves_read;
use crate::format::parquet::metadata::Metadata;
use crate::format::parquet::selection::ParquetSelection;
use crate::format::parquet::{Parquet, prune, statistics};

impl Prune for Parquet {
    async fn requested(
        partition: &PartitionScan,
        file: &PartitionedFile,
    ) -> Result<ParquetSelection> {
        let footer = partition.footers.footer(&file.object_meta).await?;
        let metadata = (partition.scan.types).pair(footer, file.arrow_schema.clone())?;
        Ok(ParquetSelection {
            store: partition.footers.store().clone(),
            object: file.object_meta.clone(),
            leaves: ProjectionMask::all(),
            row_groups: prune::requested_rows(file, metadata.footer())?,
            metadata,
        })
    }

    fn file_schema(metadata: &Metadata) -> &SchemaRef {
        metadata.schema()
    }

    fn select_leaves(
        selection: &mut ParquetSelection,
        exprs: &[Arc<dyn PhysicalExpr>],
        decoder: Decoder,
    ) -> Result<()> {
        let metadata = &selection.metadata;
        let mut leaves = leaves_read(exprs, metadata.schema().fields())?;
        if leaves.is_empty() && decoder == Decoder::Device {
            // The device counts rows by decoding them.
            let group = metadata.footer().row_group(selection.row_groups[0].index);
            let chunks = group.columns().iter();
            leaves.extend(chunks.position_min_by_key(|c| c.uncompressed_size()));
        }
        selection.leaves = ProjectionMask::leaves(metadata.parquet_schema(), leaves);
        Ok(())
    }

    fn column_numbers(selection: &ParquetSelection) -> Vec<usize> {
        let schema = selection.metadata.parquet_schema();
        let leaves = selection.leaf_indices();
        let roots = leaves.map(|leaf| schema.get_column_root_idx(leaf));
        roots.dedup().collect()
    }

    fn keep_columns(selection: &mut ParquetSelection, wanted: &[bool]) {
        let roots = Self::column_numbers(selection).into_iter().zip(wanted);
        let roots = roots.filter_map(|(root, is_wanted)| is_wanted.then_some(root));
        let kept = ProjectionMask::roots(selection.metadata.parquet_schema(), roots);
        selection.leaves.intersect(&kept);
    }

    /// Each step reads more metadata than the one before, and only for what that left.
    async fn prune(
        partition: &PartitionScan,
        selection: &mut ParquetSelection,
        predicate: &Arc<dyn PhysicalExpr>,
    ) -> Result<()> {
        let Some(pruner) = partition
            .scan
            .pruner(predicate, selection.metadata.schema())
        else {
            return Ok(());
        };
        let options = &partition.scan.options;
        if options.pruning {
            prune::by_statistics(selection, &pruner);
        }
        if options.bloom_filter_on_read {
            prune::by_bloom_filters(selection, &pruner).await;
        }
        if options.enable_page_index && prune::has_page_statistics(selection, &pruner) {
            load_page_index(&partition.footers, selection).await?;
            prune::by_page_index(selection, &pruner);
        }
        Ok(())
    }

    fn prune_again(
        partition: &PartitionScan,
        selection: &mut ParquetSelection,
        predicate: &Arc<dyn PhysicalExpr>,
    ) {
        let pruner = partition
            .scan
            .pruner(predicate, selection.metadata.schema());
        if let Some(pruner) = pruner.filter(|_| partition.scan.options.pruning) {
            let before = selection.row_groups.len();
            prune::by_statistics(selection, &pruner);
            (partition.metrics.row_groups_pruned).add(before - selection.row_groups.len());
        }
    }

    /// The source keeps the wanted order to itself but will sort files by it, so row groups pose
    /// as files.
    fn put_most_promising_first(
        partition: &PartitionScan,
        selection: &mut ParquetSelection,
        predicate: &Arc<dyn PhysicalExpr>,
    ) {
        let source = &partition.scan.config.file_source;
        let schema = source.table_schema().table_schema();
        let groups = selection.row_groups.iter().map(|g| g.index).collect_vec();
        let mut zones = vec![Statistics::new_unknown(schema); groups.len()];
        for column in collect_columns(predicate) {
            let bounds = statistics::bounds_of(&selection.metadata, column.name(), &groups);
            if let (Ok(index), Some(bounds)) = (schema.index_of(column.name()), bounds) {
                for (zone, (least, _)) in zones.iter_mut().zip(bounds) {
                    zone.column_statistics[index].min_value = Precision::Inexact(least);
                }
            }
        }
        let posing = selection.row_groups.iter().zip(zones).map(|(group, zone)| {
            let file = PartitionedFile::new("", 0).with_statistics(Arc::new(zone));
            file.with_extension(group.clone())
        });
        let sorted = source.reorder_files(posing.collect());
        let sorted = sorted.iter().filter_map(|file| file.extension().cloned());
        selection.row_groups = sorted.collect();
    }

    async fn find_pages(partition: &PartitionScan, selection: &mut ParquetSelection) -> Result<()> {
        let is_partial = selection.row_groups.iter().any(|g| g.rows.is_some());
        if is_partial && selection.leaf_indices().next().is_some() {
            load_page_index(&partition.footers, selection).await?;
        }
        Ok(())
    }

    fn skipped_pages(selection: &ParquetSelection) -> usize {
        let groups = selection.row_groups.iter();
        groups.map(|group| selection.skipped_pages(group)).sum()
    }
}

async fn load_page_index(footers: &Footers, selection: &mut ParquetSelection) -> Result<()> {
    let metadata = selection.metadata.clone();
    selection.metadata = footers.with_page_index(&selection.object, metadata).await?;
    Ok(())
}
