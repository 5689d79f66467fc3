//! What a sort with a limit means for the scan below it.
//!
//! DataFusion prunes by the rows that the sort has seen so far, so every partition reads some, and
//! the device reads far ahead. Often the footers already prove a value that no wanted row is beyond.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::datasource::physical_plan::{FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, IsNullExpr, lit};
use datafusion::physical_expr::{PhysicalExpr, conjunction, split_conjunction};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;

use super::node::Plan;
use crate::scan::{Scan, TopK};

/// What `sort` is to `scan`, if DataFusion has given the scan its dynamic filter.
pub(super) fn top_k(sort: &SortExec, scan: &Scan) -> Option<TopK> {
    let predicate = scan.config().file_source.filter()?;
    let (terms, id) = (
        split_conjunction(&predicate),
        sort.dynamic_expressions_produced().pop()?.expression_id(),
    );
    let filter = terms.iter().find(|term| term.expression_id() == id)?;
    Some(TopK {
        column: filter.children().first()?.downcast_ref::<Column>()?.index(),
        is_descending: sort.expr().first().options.descending,
        has_more_keys: sort.expr().len() > 1,
        rows: sort.fetch()?,
        is_filtered: terms.len() > 1,
    })
}

/// `plan` with each such value in its scan's predicate.
pub(super) fn add_cutoffs(plan: Plan) -> Result<Plan> {
    let cut = plan.transform_up(|node| {
        let sort = node.downcast_ref::<SortExec>();
        match sort.and_then(|sort| with_cutoff(sort.input(), sort)) {
            Some(input) => replace_children_if_necessary(node, vec![input]).map(Transformed::yes),
            None => Ok(Transformed::no(node)),
        }
    });
    cut.data()
}

/// `None` unless every row of a scan reaches `sort`, and some row groups can be left out.
fn with_cutoff(plan: &Plan, sort: &SortExec) -> Option<Plan> {
    if plan.is::<ProjectionExec>() || plan.is::<RepartitionExec>() {
        let input = with_cutoff(plan.children()[0], sort)?;
        return replace_children_if_necessary(Arc::clone(plan), vec![input]).ok();
    }
    let exec = plan.downcast_ref::<DataSourceExec>()?;
    let (config, source) = exec.downcast_to_file_source::<ParquetSource>()?;
    let scan = Scan::new(config).filter(|_| config.limit.is_none())?;
    let top = top_k(sort, &scan).filter(|top| !top.is_filtered)?;
    let cutoff = lit(scan.proven_cutoff(&top)?);

    let name = config.file_schema().field(top.column).name();
    let key: Arc<dyn PhysicalExpr> = Arc::new(Column::new(name, top.column));
    let up_to = match top.is_descending {
        true => Operator::GtEq,
        false => Operator::LtEq,
    };
    let mut is_wanted = BinaryExpr::new(Arc::clone(&key), up_to, cutoff);
    if sort.expr().first().options.nulls_first {
        let is_null = Arc::new(IsNullExpr::new(key));
        is_wanted = BinaryExpr::new(Arc::new(is_wanted), Operator::Or, is_null);
    }
    let predicate = conjunction([Arc::new(is_wanted) as _, config.file_source.filter()?]);
    let source = Arc::new(source.with_predicate(predicate));
    let config = FileScanConfigBuilder::from(config.clone()).with_source(source);
    Some(DataSourceExec::from_data_source(config.build()))
}
