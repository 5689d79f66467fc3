//! Takes the filter and the expressions that DataFusion pushed into a scan back out of it, so that
//! the device can compute them.

use std::sync::Arc;

use datafusion::common::{Result, not_impl_err};
use datafusion::datasource::physical_plan::{FileScanConfigBuilder, FileSource, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{conjunction_opt, split_conjunction};
use datafusion::physical_plan::filter::FilterExecBuilder;
use itertools::Itertools;

use super::node::Plan;
use crate::compute::expr::over_columns;
use crate::scan::Scan;

/// A plan for the rows of `scan` over a plain scan, and the projection that is left to compute.
pub(super) fn lift(scan: &Scan) -> Result<(Plan, ProjectionExprs)> {
    let config = scan.config();
    let source = config.file_source.downcast_ref::<ParquetSource>();
    let Some((source, projection)) = source.and_then(|s| Some((s, s.projection()?))) else {
        return not_impl_err!("its expressions cannot be taken out of it");
    };
    let options = source.table_parquet_options();
    let exact = source.filter().filter(|_| options.global.pushdown_filters);
    // A dynamic filter only spares its owner some rows, and the scan still prunes by it.
    let terms = exact.iter().flat_map(split_conjunction);
    let filter = conjunction_opt(
        terms
            .filter(|t| !t.is::<DynamicFilterPhysicalExpr>())
            .cloned(),
    );

    let exprs = projection.expr_iter().chain(filter.clone());
    let columns = exprs.flat_map(|expr| collect_columns(&expr));
    let columns = columns
        .map(|column| column.index())
        .sorted()
        .dedup()
        .collect_vec();
    if columns.last() >= Some(&config.file_schema().fields().len()) {
        return not_impl_err!("a column is not stored in the files");
    }

    let mut plain = ParquetSource::new(source.table_schema().clone())
        .with_table_parquet_options(options.clone())
        .with_pushdown_filters(false);
    if let Some(predicate) = source.filter() {
        plain = plain.with_predicate(predicate);
    }
    let plain = FileScanConfigBuilder::from(config.clone())
        .with_source(Arc::new(plain))
        .with_limit(config.limit.filter(|_| filter.is_none()))
        .with_projection_indices(Some(columns.clone()))?;
    let mut rows: Plan = DataSourceExec::from_data_source(plain.build());
    if let Some(filter) = filter {
        let filter = FilterExecBuilder::new(over_columns(&filter, &columns)?, rows);
        rows = Arc::new(filter.with_fetch(config.limit).build()?);
    }
    let projection = projection
        .clone()
        .try_map_exprs(|expr| over_columns(&expr, &columns))?;
    Ok((rows, projection))
}
