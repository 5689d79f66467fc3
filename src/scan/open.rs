//! Opens one file: adapts the scan's expressions to its schema, and prunes it.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::pruning::PrunableStatistics;
use datafusion::common::{Result, ScalarValue};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::physical_expr::expressions::DynamicFilterTracking;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::{PhysicalExpr, PhysicalExprSimplifier};
use datafusion::physical_expr_adapter::rewrite::rewrite_input_file_name_in_projection;
use datafusion::physical_expr_adapter::{
    DefaultPhysicalExprAdapterFactory, replace_columns_with_literals,
};
use itertools::Itertools;

use super::output::Output;
use super::{Decoder, PartitionScan, Scan};
use crate::format::Format;
use crate::format::selection::Selection;
use crate::format::zones::ZonePruner;

/// How one format's metadata narrows a file down to what a scan needs.
pub(super) trait Prune: Format {
    /// The rows that `file` asks for.
    fn requested(
        partition: &PartitionScan,
        file: &PartitionedFile,
    ) -> impl Future<Output = Result<Selection<Self>>> + Send;

    /// All the file's columns, in the types in which they are decoded.
    fn file_schema(metadata: &Self::Metadata) -> &SchemaRef;

    /// Keeps the leaf columns that `exprs` read.
    fn select_leaves(
        selection: &mut Selection<Self>,
        exprs: &[Arc<dyn PhysicalExpr>],
        decoder: Decoder,
    ) -> Result<()>;

    /// Where each decoded column is among the file's.
    fn column_numbers(selection: &Selection<Self>) -> Vec<usize>;

    /// Keeps the decoded columns that are `wanted`.
    fn keep_columns(selection: &mut Selection<Self>, wanted: &[bool]);

    /// Drops rows that cannot match `predicate`.
    fn prune(
        partition: &PartitionScan,
        selection: &mut Selection<Self>,
        predicate: &Arc<dyn PhysicalExpr>,
    ) -> impl Future<Output = Result<()>> + Send;

    /// Drops more, without a read, by what `predicate`'s dynamic filters have since learnt.
    fn prune_again(
        partition: &PartitionScan,
        selection: &mut Selection<Self>,
        predicate: &Arc<dyn PhysicalExpr>,
    );

    /// Under a top-k, orders row groups so that its filter soon prunes the rest.
    fn put_most_promising_first(
        _: &PartitionScan,
        _: &mut Selection<Self>,
        _predicate: &Arc<dyn PhysicalExpr>,
    ) {
    }

    /// Loads where each page lies, if only some are wanted and the footer does not say.
    fn find_pages(
        _: &PartitionScan,
        _: &mut Selection<Self>,
    ) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// How many pages of the selected columns and row groups hold no selected row.
    fn skipped_pages(selection: &Selection<Self>) -> usize;
}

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
    pub(super) async fn open<F: Prune>(
        &self,
        file: &PartitionedFile,
        decoder: Decoder,
    ) -> Result<Option<(Arc<OpenFile>, Selection<F>)>> {
        let expressions = self.with_path_values(file)?;
        if !self.file_may_match(file, &expressions) {
            self.metrics.files_pruned.add(1);
            return Ok(None);
        }

        let mut selection = F::requested(self, file).await?;
        if selection.row_groups.is_empty() {
            return Ok(None);
        }
        let Expressions {
            projection,
            predicate,
        } = self.adapt(expressions, F::file_schema(&selection.metadata))?;

        let filter = (predicate.clone()).filter(|_| self.scan.options.pushdown_filters);
        let read = projection.expr_iter().chain(filter.clone()).collect_vec();
        F::select_leaves(&mut selection, &read, decoder)?;

        let changing_predicate = predicate.clone().filter(|predicate| {
            DynamicFilterTracking::classify(predicate)
                .watcher()
                .is_some()
        });
        if let Some(predicate) = &predicate {
            let before = selection.row_groups.len();
            F::prune(self, &mut selection, predicate).await?;
            (self.metrics.row_groups_pruned).add(before - selection.row_groups.len());
        }
        if selection.row_groups.is_empty() {
            return Ok(None);
        }
        if let Some(predicate) = &changing_predicate {
            F::put_most_promising_first(self, &mut selection, predicate);
        }
        F::find_pages(self, &mut selection).await?;
        self.metrics.pages_pruned.add(F::skipped_pages(&selection));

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
        self.scan.pruner(predicate, schema).is_none_or(|pruner| {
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
}

impl Scan {
    pub(super) fn pruner(
        &self,
        predicate: &Arc<dyn PhysicalExpr>,
        schema: &SchemaRef,
    ) -> Option<ZonePruner> {
        ZonePruner::new(predicate, schema, self.options.max_in_list_size)
    }
}
