//! Narrows a Vortex file down to what a scan needs.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::DynamicFilterTracking;
use datafusion::physical_expr::utils::collect_columns;
use itertools::Itertools;

use super::open::Prune;
use super::{Decoder, PartitionScan};
use crate::format::vortex::footer::VortexFooter;
use crate::format::vortex::selection::{VortexMetadata, VortexSelection};
use crate::format::vortex::{Vortex, zones};

impl Prune for Vortex {
    async fn requested(
        partition: &PartitionScan,
        file: &PartitionedFile,
    ) -> Result<VortexSelection> {
        let (store, object) = (partition.footers.store().clone(), file.object_meta.clone());
        let runtime = partition.context.runtime_env();
        let footer = VortexFooter::load(&store, &runtime, &object).await?;
        let metadata = VortexMetadata::new(footer, partition.scan.config.file_schema());
        Ok(VortexSelection::of_bytes(
            store,
            object,
            metadata,
            file.range.as_ref(),
        ))
    }

    fn file_schema(metadata: &VortexMetadata) -> &SchemaRef {
        &metadata.schema
    }

    fn select_leaves(
        selection: &mut VortexSelection,
        exprs: &[Arc<dyn PhysicalExpr>],
        _: Decoder,
    ) -> Result<()> {
        let columns = exprs.iter().flat_map(collect_columns).map(|it| it.index());
        selection.select_columns(columns.sorted().dedup().collect())
    }

    fn column_numbers(selection: &VortexSelection) -> Vec<usize> {
        selection.leaves.to_vec()
    }

    fn keep_columns(selection: &mut VortexSelection, wanted: &[bool]) {
        let columns = selection.leaves.iter().zip(wanted);
        let kept = columns.filter_map(|(column, is_wanted)| is_wanted.then_some(*column));
        selection.leaves = kept.collect();
    }

    async fn prune(
        partition: &PartitionScan,
        selection: &mut VortexSelection,
        predicate: &Arc<dyn PhysicalExpr>,
    ) -> Result<()> {
        // A dynamic filter may rule nothing out yet, but soon will.
        let may_change = DynamicFilterTracking::classify(predicate)
            .watcher()
            .is_some();
        let pruner = partition.scan.pruner(predicate, &selection.metadata.schema);
        if pruner.is_some() || may_change {
            let columns = collect_columns(predicate).into_iter();
            let names = columns.map(|it| it.name().to_owned()).collect_vec();
            zones::load(selection, &names).await?;
        }
        if let Some(pruner) = pruner {
            zones::prune(selection, &pruner);
        }
        Ok(())
    }

    fn prune_again(
        partition: &PartitionScan,
        selection: &mut VortexSelection,
        predicate: &Arc<dyn PhysicalExpr>,
    ) {
        if let Some(pruner) = partition.scan.pruner(predicate, &selection.metadata.schema) {
            let before = selection.row_groups.len();
            zones::prune(selection, &pruner);
            (partition.metrics.row_groups_pruned).add(before - selection.row_groups.len());
        }
    }

    fn skipped_pages(selection: &VortexSelection) -> usize {
        selection.skipped_segments().unwrap_or(0)
    }
}
