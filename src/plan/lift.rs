//! Takes the filter and the expressions that DataFusion pushed into a scan back out of it, so that
//! the device can compute them.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Result, not_impl_err};
use datafusion::datasource::physical_plan::{FileScanConfigBuilder, FileSource, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_expr::expressions::{Column, DynamicFilterPhysicalExpr};
use datafusion::physical_expr::projection::{ProjectionExpr, ProjectionExprs};
use datafusion::physical_expr::{PhysicalExpr, conjunction_opt, split_conjunction};
use datafusion::physical_plan::filter::FilterExecBuilder;

use super::node::Plan;
use crate::compute::expr::{Place, index_in};
use crate::scan::Scan;

type Expr = Arc<dyn PhysicalExpr>;

/// A plan for the rows of `scan` over a plain scan, and the projection that is left to compute.
pub(super) fn lift(scan: &Scan) -> Result<(Plan, ProjectionExprs)> {
    let (config, source) = (scan.config(), &scan.config().file_source);
    let (Some(whole), Some(projection)) = (whole_source(source.as_ref()), source.projection())
    else {
        return not_impl_err!("its expressions cannot be taken out of it");
    };
    let filter = scan
        .exact_filter()
        .as_ref()
        .and_then(without_dynamic_filters);

    let mut read = Vec::new();
    let mut over_read = |expr| over_places(expr, source.table_schema().table_schema(), &mut read);
    let projection = projection.clone().try_map_exprs(&mut over_read)?;
    let filter = filter.map(over_read).transpose()?;
    let read = ProjectionExprs::from_iter(read);

    let Some(plain) = whole.try_pushdown_projection(&read)? else {
        return not_impl_err!("its expressions cannot be taken out of it");
    };
    let plain = FileScanConfigBuilder::from(config.clone())
        .with_source(plain)
        .with_limit(config.limit.filter(|_| filter.is_none()))
        .build();
    if !Scan::new(&plain).is_some_and(|scan| scan.is_plain()) {
        return not_impl_err!("a column is not stored in the files");
    }
    let mut rows: Plan = DataSourceExec::from_data_source(plain);
    if let Some(filter) = filter {
        let filter = FilterExecBuilder::new(filter, rows);
        rows = Arc::new(filter.with_fetch(config.limit).build()?);
    }
    Ok((rows, projection))
}

/// `source` with all its columns, and with its predicate only to prune by.
fn whole_source(source: &dyn FileSource) -> Option<Arc<dyn FileSource>> {
    #[cfg(feature = "vortex")]
    if let Some(source) =
        source.downcast_ref::<crate::format::vortex::source::PruningVortexSource>()
    {
        return source.without_projection();
    }
    let source = source.downcast_ref::<ParquetSource>()?;
    let whole = ParquetSource::new(source.table_schema().clone())
        .with_table_parquet_options(source.table_parquet_options().clone())
        .with_pushdown_filters(false);
    Some(Arc::new(match source.filter() {
        Some(predicate) => whole.with_predicate(predicate),
        None => whole,
    }))
}

/// `expr` over the outputs of `read`, which gains the columns and struct fields that it lacks.
fn over_places(expr: Expr, schema: &Schema, read: &mut Vec<ProjectionExpr>) -> Result<Expr> {
    let moved = expr.transform_down(|expr| {
        if Place::of(expr.as_ref(), schema).is_none() {
            return Ok(Transformed::no(expr));
        }
        let name = match expr.downcast_ref::<Column>() {
            Some(column) => column.name().to_owned(),
            None => expr.to_string(),
        };
        let index = index_in(read, ProjectionExpr::new(expr, &name));
        Ok(Transformed::yes(Arc::new(Column::new(&name, index)) as _))
    });
    moved.data()
}

/// The terms of `predicate` that decide its rows. A dynamic filter only spares its owner some.
pub(super) fn without_dynamic_filters(predicate: &Expr) -> Option<Expr> {
    let terms = split_conjunction(predicate).into_iter();
    conjunction_opt(
        terms
            .filter(|term| !term.is::<DynamicFilterPhysicalExpr>())
            .cloned(),
    )
}
