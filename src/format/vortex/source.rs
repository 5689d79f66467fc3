//! What DataFusion's optimizer sees of a Vortex scan that will be ours.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::physical_plan::{FileOpener, FileScanConfig, FileSource};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::{PhysicalExpr, conjunction};
use datafusion::physical_plan::filter_pushdown::{FilterPushdownPropagation, PushedDown};
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::physical_plan::{DisplayFormatType, apply_expression_roots};
use object_store::ObjectStore;
use vortex_datafusion::VortexSource;

use super::SESSION;

/// vortex-datafusion's source takes filters as exact, and hides those that it cannot run. This one
/// leaves them all in the plan, and keeps them to prune by.
#[derive(Clone)]
pub struct PruningVortexSource {
    stock: Arc<dyn FileSource>,
    predicate: Option<Arc<dyn PhysicalExpr>>,
}

impl PruningVortexSource {
    /// A source of all of `schema`, with the options of `stock`.
    pub fn like(stock: &VortexSource, schema: TableSchema) -> Self {
        let fresh = VortexSource::new(schema, SESSION.clone());
        Self {
            stock: Arc::new(fresh.with_options(stock.options().clone())),
            predicate: None,
        }
    }

    /// A source of all of `schema`, as a worker rebuilds it.
    #[cfg(feature = "distributed")]
    pub fn new(schema: TableSchema, predicate: Option<Arc<dyn PhysicalExpr>>) -> Self {
        let stock = Arc::new(VortexSource::new(schema, SESSION.clone()));
        Self { stock, predicate }
    }

    /// The same source, of all the table's columns.
    pub fn without_projection(&self) -> Option<Arc<dyn FileSource>> {
        let whole = Self::like(self.stock.downcast_ref()?, self.table_schema().clone());
        Some(self.with_stock(whole.stock))
    }

    fn with_stock(&self, stock: Arc<dyn FileSource>) -> Arc<dyn FileSource> {
        let predicate = self.predicate.clone();
        Arc::new(Self { stock, predicate })
    }
}

impl FileSource for PruningVortexSource {
    fn create_file_opener(
        &self,
        store: Arc<dyn ObjectStore>,
        config: &FileScanConfig,
        partition: usize,
    ) -> Result<Arc<dyn FileOpener>> {
        self.stock.create_file_opener(store, config, partition)
    }

    fn table_schema(&self) -> &TableSchema {
        self.stock.table_schema()
    }

    fn with_batch_size(&self, batch_size: usize) -> Arc<dyn FileSource> {
        self.with_stock(self.stock.with_batch_size(batch_size))
    }

    fn filter(&self) -> Option<Arc<dyn PhysicalExpr>> {
        self.predicate.clone()
    }

    fn projection(&self) -> Option<&ProjectionExprs> {
        self.stock.projection()
    }

    fn metrics(&self) -> &ExecutionPlanMetricsSet {
        self.stock.metrics()
    }

    fn file_type(&self) -> &str {
        self.stock.file_type()
    }

    fn fmt_extra(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        match (&self.predicate, format) {
            (None, _) => Ok(()),
            (Some(predicate), DisplayFormatType::TreeRender) => {
                writeln!(f, "predicate={predicate}")
            }
            (Some(predicate), _) => write!(f, ", predicate={predicate}"),
        }
    }

    fn try_pushdown_filters(
        &self,
        filters: Vec<Arc<dyn PhysicalExpr>>,
        _: &ConfigOptions,
    ) -> Result<FilterPushdownPropagation<Arc<dyn FileSource>>> {
        let left_in_plan = vec![PushedDown::No; filters.len()];
        let result = FilterPushdownPropagation::with_parent_pushdown_result(left_in_plan);
        if filters.is_empty() {
            return Ok(result);
        }
        let source = Self {
            predicate: Some(conjunction(self.filter().into_iter().chain(filters))),
            ..self.clone()
        };
        Ok(result.with_updated_node(Arc::new(source) as _))
    }

    fn try_pushdown_projection(
        &self,
        projection: &ProjectionExprs,
    ) -> Result<Option<Arc<dyn FileSource>>> {
        let stock = self.stock.try_pushdown_projection(projection)?;
        Ok(stock.map(|stock| self.with_stock(stock)))
    }

    fn apply_expressions(
        &self,
        f: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        let projected = self.projection().into_iter().flat_map(|all| all.iter());
        apply_expression_roots(self.predicate.iter().chain(projected.map(|it| &it.expr)), f)
    }
}
