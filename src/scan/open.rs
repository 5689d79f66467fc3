//! Opens one file: adapts the scan's expressions to its schema, and prunes it.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::pruning::PrunableStatistics;
use datafusion::common::stats::Precision;
use datafusion::common::{Result, ScalarValue, Statistics};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::physical_expr::expressions::DynamicFilterTracking;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExpr, PhysicalExprSimplifier};
use datafusion::physical_expr_adapter::rewrite::rewrite_input_file_name_in_projection;
use datafusion::physical_expr_adapter::{
    DefaultPhysicalExprAdapterFactory, replace_columns_with_literals,
};
use itertools::Itertools;
use parquet::arrow::ProjectionMask;

use super::output::Output;
use super::{Decoder, PartitionScan};
use crate::format::parquet::footer::{Footers, reader_metadata};
use crate::format::parquet::leaves::leaves_read;
use crate::format::parquet::selection::ParquetSelection;
use crate::format::parquet::{prune, statistics};
use crate::format::zones::ZonePruner;

/// What is needed of a file once its selection is made.
pub struct OpenFile {
    /// Turns its decoded columns into the scan's.
    pub output: Output,
    /// The scan's predicate in the file's terms, if a dynamic filter in it may yet tighten.
    pub changing_predicate: Option<Arc<dyn PhysicalExpr>>,
}

/// The scan's expressions, for one file.
struct Expressions {
    projection: ProjectionExprs,
    predicate: Option<Arc<dyn PhysicalExpr>>,
}

impl Expressions {
    fn try_map(
        self,
        rewrite: impl Fn(Arc<dyn PhysicalExpr>) -> Result<Arc<dyn PhysicalExpr>>,
    ) -> Result<Self> {
        Ok(Self {
            projection: self.projection.try_map_exprs(&rewrite)?,
            predicate: self.predicate.map(&rewrite).transpose()?,
        })
    }
}

impl PartitionScan {
    /// `None` if no row of `file` is wanted.
    pub(super) async fn open(
        &self,
        file: &PartitionedFile,
        decoder: Decoder,
    ) -> Result<Option<(Arc<OpenFile>, ParquetSelection)>> {
        let expressions = self.with_path_values(file)?;
        if !self.file_may_match(file, &expressions) {
            self.metrics.files_pruned.add(1);
            return Ok(None);
        }

        let (config, options) = (&self.scan.config, &self.scan.options);
        let footer = self.footers.footer(&file.object_meta).await?;
        let declared = file.arrow_schema.clone();
        let metadata = reader_metadata(footer, declared, config.file_schema(), options)?;
        let row_groups = prune::requested_rows(file, metadata.metadata())?;
        if row_groups.is_empty() {
            return Ok(None);
        }
        let Expressions {
            projection,
            predicate,
        } = self.adapt(expressions, metadata.schema())?;

        let filter = predicate.clone().filter(|_| options.pushdown_filters);
        let read = projection.iter().map(|output| &output.expr).chain(&filter);
        let mut leaves = leaves_read(read, metadata.schema().fields())?;
        if leaves.is_empty() && decoder == Decoder::Device {
            // The device counts rows by decoding them.
            let chunks = metadata.metadata().row_group(row_groups[0].index).columns();
            leaves.extend(chunks.iter().position_min_by_key(|c| c.uncompressed_size()));
        }
        let mut selection = ParquetSelection {
            store: Arc::clone(self.footers.store()),
            object: file.object_meta.clone(),
            leaves: ProjectionMask::leaves(metadata.parquet_schema(), leaves),
            metadata,
            row_groups,
        };

        let changing_predicate = predicate.clone().filter(|predicate| {
            DynamicFilterTracking::classify(predicate)
                .watcher()
                .is_some()
        });
        if let Some(predicate) = &predicate {
            self.prune(&mut selection, predicate).await?;
        }
        if selection.row_groups.is_empty() {
            return Ok(None);
        }
        if let Some(predicate) = &changing_predicate {
            self.put_most_promising_first(&mut selection, predicate);
        }
        load_offset_index(&self.footers, &mut selection).await?;
        self.metrics
            .pages_pruned
            .add(prune::skipped_pages(&selection));

        let decoded = self.with_virtual_columns(&selection.schema());
        let output = Output::try_new(projection, filter, decoded, Arc::clone(&self.scan.schema))?;
        let file = OpenFile {
            output,
            changing_predicate,
        };
        Ok(Some((Arc::new(file), selection)))
    }

    /// The scan's expressions, with what the file's path says (its name, hive columns) filled in.
    fn with_path_values(&self, file: &PartitionedFile) -> Result<Expressions> {
        let config = &self.scan.config;
        let projection = self.scan.projection.clone();
        let expressions = Expressions {
            projection: rewrite_input_file_name_in_projection(projection, file.path().as_ref())?,
            predicate: config.file_source.filter(),
        };
        let names = config.table_partition_cols().iter();
        let names = names.map(|field| field.name().as_str());
        let values: HashMap<&str, &ScalarValue> = names.zip(&file.partition_values).collect();
        if values.is_empty() {
            return Ok(expressions);
        }
        expressions.try_map(|expr| replace_columns_with_literals(expr, &values))
    }

    fn file_may_match(&self, file: &PartitionedFile, expressions: &Expressions) -> bool {
        let schema = self.scan.config.file_schema();
        let statistics = file
            .statistics
            .as_ref()
            .filter(|_| self.scan.options.pruning);
        let (Some(predicate), Some(statistics)) = (&expressions.predicate, statistics) else {
            return true;
        };
        self.pruner(predicate, schema).is_none_or(|pruner| {
            let zones = PrunableStatistics::new(vec![Arc::clone(statistics)], Arc::clone(schema));
            pruner.may_match(&zones) != [false]
        })
    }

    /// Rewrites `expressions` over the table's schema into ones over `file_schema`.
    fn adapt(&self, expressions: Expressions, file_schema: &SchemaRef) -> Result<Expressions> {
        let config = &self.scan.config;
        if expressions.predicate.is_none() && config.file_schema() == file_schema {
            return Ok(expressions);
        }
        let stored = self.with_virtual_columns(file_schema);
        let factory = config.expr_adapter_factory.as_deref();
        let adapter = factory
            .unwrap_or(&DefaultPhysicalExprAdapterFactory)
            .create(
                self.with_virtual_columns(config.file_schema()),
                Arc::clone(&stored),
            )?;
        let simplifier = PhysicalExprSimplifier::new(&stored);
        expressions.try_map(|expr| simplifier.simplify(adapter.rewrite(expr)?))
    }

    fn with_virtual_columns(&self, schema: &SchemaRef) -> SchemaRef {
        let extra = self
            .scan
            .config
            .file_source
            .table_schema()
            .virtual_columns();
        if extra.is_empty() {
            return Arc::clone(schema);
        }
        let fields = schema.fields().iter().chain(extra).cloned();
        Arc::new(Schema::new(fields.collect_vec()))
    }

    fn pruner(&self, predicate: &Arc<dyn PhysicalExpr>, schema: &SchemaRef) -> Option<ZonePruner> {
        ZonePruner::new(predicate, schema, self.scan.options.max_in_list_size)
    }

    /// Each step reads more metadata than the one before, and only for what that left.
    async fn prune(
        &self,
        selection: &mut ParquetSelection,
        predicate: &Arc<dyn PhysicalExpr>,
    ) -> Result<()> {
        let Some(pruner) = self.pruner(predicate, selection.metadata.schema()) else {
            return Ok(());
        };
        let options = &self.scan.options;
        let before = selection.row_groups.len();
        if options.pruning {
            prune::by_statistics(selection, &pruner);
        }
        if options.bloom_filter_on_read {
            prune::by_bloom_filters(selection, &pruner).await;
        }
        if options.enable_page_index && prune::has_page_statistics(selection, &pruner) {
            load_page_index(&self.footers, selection).await?;
            prune::by_page_index(selection, &pruner);
        }
        (self.metrics.row_groups_pruned).add(before - selection.row_groups.len());
        Ok(())
    }

    /// Prunes row groups again, by what `predicate`'s dynamic filters have since learnt.
    pub(super) fn prune_again(
        &self,
        selection: &mut ParquetSelection,
        predicate: &Arc<dyn PhysicalExpr>,
    ) {
        let pruner = self.pruner(predicate, selection.metadata.schema());
        if let Some(pruner) = pruner.filter(|_| self.scan.options.pruning) {
            let before = selection.row_groups.len();
            prune::by_statistics(selection, &pruner);
            (self.metrics.row_groups_pruned).add(before - selection.row_groups.len());
        }
    }

    /// Under a top-k, orders row groups so that its filter soon prunes the rest. The source keeps
    /// the wanted order to itself but will sort files by it, so row groups pose as files.
    fn put_most_promising_first(
        &self,
        selection: &mut ParquetSelection,
        predicate: &Arc<dyn PhysicalExpr>,
    ) {
        let source = &self.scan.config.file_source;
        let schema = source.table_schema().table_schema();
        let groups = selection.row_groups.iter().map(|g| g.index).collect_vec();
        let mut zones = vec![Statistics::new_unknown(schema); groups.len()];
        for column in collect_columns(predicate) {
            let least = statistics::least_values(&selection.metadata, column.name(), &groups);
            if let (Ok(index), Some(least)) = (schema.index_of(column.name()), least) {
                for (zone, value) in zones.iter_mut().zip(least) {
                    zone.column_statistics[index].min_value = Precision::Inexact(value);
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
}

/// Loads where each page lies, if only some of a row group's are wanted.
pub async fn load_offset_index(footers: &Footers, selection: &mut ParquetSelection) -> Result<()> {
    let is_partial = selection.row_groups.iter().any(|g| g.rows.is_some());
    if is_partial && selection.leaf_indices().next().is_some() {
        load_page_index(footers, selection).await?;
    }
    Ok(())
}

async fn load_page_index(footers: &Footers, selection: &mut ParquetSelection) -> Result<()> {
    let metadata = selection.metadata.clone();
    selection.metadata = footers.with_page_index(&selection.object, metadata).await?;
    Ok(())
}
