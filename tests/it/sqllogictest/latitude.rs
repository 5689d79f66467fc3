//! When a result other than the expected one is as right. The files expect whatever DataFusion's
//! operators happen to do, also where SQL leaves it open.

use std::sync::Arc;

use datafusion::common::{Result, not_impl_err};
use datafusion::logical_expr::{
    Distinct, Expr, LogicalPlan, LogicalPlanBuilder, SkipType, SortExpr,
};
use datafusion::prelude::{DataFrame, SessionContext};
use datafusion_cuda::{GpuMode, GpuOptions};
use datafusion_sqllogictest::convert_batches;
use itertools::Itertools;

use crate::sql::support::run;

pub type Rows = Vec<Vec<String>>;

/// Whether `actual` differs from `expected` only as the query's outermost `ORDER BY` and `LIMIT`
/// allow: each row is one of those that tie for its place. Without `ORDER BY`, all tie.
pub async fn differs_in_open_order(
    ctx: &SessionContext,
    sql: &str,
    expected: &Rows,
    actual: &Rows,
) -> bool {
    let check = async || {
        let plan = ctx.state().create_logical_plan(sql).await?;
        fits_ties(ctx, plan, expected, actual).await
    };
    check().await.unwrap_or(false)
}

async fn fits_ties(
    ctx: &SessionContext,
    plan: LogicalPlan,
    expected: &Rows,
    actual: &Rows,
) -> Result<bool> {
    let (plan, skip) = match plan {
        _ if expected.len() != actual.len() => return Ok(false),
        LogicalPlan::Limit(limit) => match limit.get_skip_type()? {
            SkipType::Literal(skip) => (Arc::unwrap_or_clone(limit.input), skip),
            SkipType::UnsupportedExpr => return Ok(false),
        },
        _ if !same_in_any_order(expected, actual) => return Ok(false),
        plan if outermost_sort(&plan).is_none() => return Ok(true),
        plan => (plan, 0),
    };
    let width = plan.schema().fields().len();
    let keyed = rows(&stock(ctx), with_keys(plan)?).await?;
    let mut places = std::iter::repeat_n(None, skip).chain(actual.iter().map(Some));
    let fits = keyed.chunk_by(|a, b| a[width..] == b[width..]).all(|ties| {
        let mut left = ties.iter().map(|row| &row[..width]).collect_vec();
        places.by_ref().take(ties.len()).flatten().all(|row| {
            let found = left.iter().position(|tie| tie == row);
            found.map(|at| left.swap_remove(at)).is_some()
        })
    });
    Ok(fits && places.next().is_none())
}

/// Whether DataFusion also gives `actual`, and not its error, if it takes one row at a time. It then
/// evaluates the right side of `AND` and `OR` only where that is needed.
pub async fn fails_on_unused_value(ctx: &SessionContext, sql: &str, actual: &Rows) -> bool {
    let stock = stock(ctx);
    run(&stock, "set datafusion.execution.batch_size = 1").await;
    let check = async || rows(&stock, stock.state().create_logical_plan(sql).await?).await;
    check()
        .await
        .is_ok_and(|rows| same_in_any_order(&rows, actual))
}

fn same_in_any_order(left: &Rows, right: &Rows) -> bool {
    left.iter().sorted().eq(right.iter().sorted())
}

fn outermost_sort(plan: &LogicalPlan) -> Option<&[SortExpr]> {
    match plan {
        LogicalPlan::Sort(sort) => Some(&sort.expr),
        LogicalPlan::Distinct(Distinct::On(distinct)) => distinct.sort_expr.as_deref(),
        LogicalPlan::Projection(_) | LogicalPlan::Limit(_) => outermost_sort(plan.inputs()[0]),
        _ => None,
    }
}

/// `plan`, with the keys of its outermost sort as further columns.
fn with_keys(plan: LogicalPlan) -> Result<LogicalPlan> {
    let Some(keys) = outermost_sort(&plan) else {
        return Ok(plan);
    };
    let keys = keys.iter().enumerate();
    let keys = keys.map(|(index, key)| key.expr.clone().alias(format!("sort key {index}")));
    let (columns, sorted) = match &plan {
        LogicalPlan::Sort(_) => (
            plan.schema()
                .columns()
                .into_iter()
                .map(Expr::Column)
                .collect(),
            &plan,
        ),
        LogicalPlan::Projection(projection) => (projection.expr.clone(), projection.input.as_ref()),
        _ => return not_impl_err!("the keys are out of reach"),
    };
    LogicalPlanBuilder::from(sorted.clone())
        .project(columns.into_iter().chain(keys))?
        .build()
}

/// A session with the tables of `ctx`, in `gpu.mode = off`.
fn stock(ctx: &SessionContext) -> SessionContext {
    let mut state = ctx.state();
    let extensions = &mut state.config_mut().options_mut().extensions;
    extensions.get_mut::<GpuOptions>().unwrap().mode = GpuMode::Off;
    SessionContext::new_with_state(state)
}

async fn rows(ctx: &SessionContext, plan: LogicalPlan) -> Result<Rows> {
    let schema = Arc::clone(plan.schema().inner());
    let batches = DataFrame::new(ctx.state(), plan).collect().await?;
    let schema = batches.first().map_or(schema, |batch| batch.schema());
    convert_batches(&schema, batches, false).or_else(|error| not_impl_err!("{error}"))
}
