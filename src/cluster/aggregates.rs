//! Lets the device run the halves of an aggregate that is split between two stages.
//!
//! The device runs only whole aggregates, but each half is one: the partial step of `avg` is a
//! `count` and a `sum`, and its final step is two `sum`s and a division. The states in between
//! stay DataFusion's, so either half may run on a worker without a GPU.

use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{Result, not_impl_err};
use datafusion::functions_aggregate::average::Avg;
use datafusion::functions_aggregate::bool_and_or::{BoolAnd, BoolOr};
use datafusion::functions_aggregate::count::{Count, count_udaf};
use datafusion::functions_aggregate::min_max::{Max, Min};
use datafusion::functions_aggregate::sum::{Sum, sum_udaf};
use datafusion::logical_expr::{AggregateUDF, AggregateUDFImpl, Operator};
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};
use datafusion::physical_expr::expressions::{
    BinaryExpr, CastExpr, Column, case, cast, is_not_null, is_null, lit,
};
use datafusion::physical_expr::{Partitioning, PhysicalExpr};
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use datafusion_distributed::NetworkBoundaryExt;
use itertools::{Itertools, izip};

use super::Plan;
use crate::exec::Aggregate;
use crate::plan::only_moves_rows;

type Expr = Arc<dyn PhysicalExpr>;

/// `plan` with a whole aggregate for each lone half that the device can then run. With
/// `has_final_above`, a partial step at its top is not alone.
pub(super) fn with_whole_aggregates(plan: Plan, has_final_above: bool) -> Result<Plan> {
    use AggregateMode::*;
    let mode = plan.downcast_ref::<AggregateExec>().map(|it| *it.mode());
    let is_final = matches!(mode, Some(Final | FinalPartitioned));
    let has_final = is_final || has_final_above && only_moves_rows(&plan);
    let children = plan.children().into_iter().cloned();
    let children = children.map(|child| with_whole_aggregates(child, has_final));
    let plan = replace_children_if_necessary(Arc::clone(&plan), children.try_collect()?)?;

    let half = plan.downcast_ref::<AggregateExec>();
    let whole = match half.filter(|_| plan.output_ordering().is_none()) {
        Some(half) if mode == Some(Partial) && !has_final_above => whole_partial(half),
        Some(half) if is_final && is_from_another_stage(half.input()) => whole_final(half),
        _ => return Ok(plan),
    };
    Ok(whole.unwrap_or(plan))
}

fn is_from_another_stage(plan: &Plan) -> bool {
    plan.is_network_boundary() || only_moves_rows(plan) && is_from_another_stage(plan.children()[0])
}

fn whole_partial(half: &AggregateExec) -> Result<Plan> {
    let mut whole = Whole::new(half);
    for (function, filter) in izip!(half.aggr_expr(), half.filter_expr()) {
        let mut add = |step| whole.add(step, function.expressions(), filter.clone());
        let states = match Kind::of(function)? {
            Kind::Average(_) => {
                let (count, sum) = (add(count_udaf())?, add(sum_udaf())?);
                // DataFusion takes a count that is not null, even 0, for a group that has values.
                let count = case(None, vec![(is_not_null(Arc::clone(&sum))?, count)], None)?;
                vec![count, sum]
            }
            _ => vec![add(Arc::new(function.fun().clone()))?],
        };
        whole.outputs.extend(states);
    }
    let first = whole.step(AggregateMode::Partial)?;
    let (keys, rows) = (
        first.group_expr().as_final(),
        CoalescePartitionsExec::new(first),
    );
    let last = AggregateExec::try_new(
        AggregateMode::Final,
        keys,
        whole.functions.clone(),
        vec![None; whole.functions.len()],
        Arc::new(rows),
        whole.input_schema(),
    )?;
    let count = half.properties().partitioning.partition_count();
    let states = whole.project(Arc::new(last))?;
    Ok(Arc::new(RepartitionExec::try_new(
        states,
        Partitioning::RoundRobinBatch(count),
    )?))
}

fn whole_final(half: &AggregateExec) -> Result<Plan> {
    let mut whole = Whole::new(half);
    for function in half.aggr_expr() {
        let result = match Kind::of(function)? {
            Kind::MergesItself => whole.merge_next_state(Arc::new(function.fun().clone()))?,
            Kind::Count => {
                let count = whole.merge_next_state(sum_udaf())?;
                case(
                    None,
                    vec![(is_null(Arc::clone(&count))?, lit(0i64))],
                    Some(count),
                )?
            }
            Kind::Average(divisor) => {
                let count = whole.merge_next_state(sum_udaf())?;
                let sum = whole.merge_next_state(sum_udaf())?;
                let count = Arc::new(CastExpr::new(count, divisor, None));
                Arc::new(BinaryExpr::new(sum, Operator::Divide, count))
            }
        };
        whole.outputs.push(result);
    }
    whole.project(whole.step(match half.mode() {
        AggregateMode::Final => AggregateMode::Single,
        _ => AggregateMode::SinglePartitioned,
    })?)
}

/// How a function's state relates to its result.
enum Kind {
    /// The state is the result so far, and the function of several states is the result of all.
    MergesItself,
    Count,
    /// The state is a count and a sum, which is divided by the count in this type.
    Average(DataType),
}

impl Kind {
    fn of(function: &AggregateFunctionExpr) -> Result<Self> {
        let of: &dyn AggregateUDFImpl = function.fun().inner().as_ref();
        let is_extreme =
            of.is::<Min>() || of.is::<Max>() || of.is::<BoolAnd>() || of.is::<BoolOr>();
        let states = function.state_fields()?;
        Ok(match states.last().map(|state| state.data_type()) {
            _ if is_extreme => Self::MergesItself,
            _ if function.is_distinct() => return not_impl_err!("its state is a list"),
            _ if of.is::<Sum>() => Self::MergesItself,
            _ if of.is::<Count>() => Self::Count,
            Some(DataType::Float64) if of.is::<Avg>() => Self::Average(DataType::Float64),
            Some(DataType::Decimal128(_, 0..)) if of.is::<Avg>() => {
                Self::Average(DataType::Decimal128(20, 0))
            }
            _ => return not_impl_err!("its state is not known"),
        })
    }
}

/// The whole aggregate that gives the columns of `half`.
struct Whole<'a> {
    half: &'a AggregateExec,
    functions: Vec<Arc<AggregateFunctionExpr>>,
    filters: Vec<Option<Expr>>,
    /// Over the keys and the functions.
    outputs: Vec<Expr>,
}

impl<'a> Whole<'a> {
    fn new(half: &'a AggregateExec) -> Self {
        Self {
            half,
            functions: Vec::new(),
            filters: Vec::new(),
            outputs: half.group_expr().output_exprs(),
        }
    }

    fn input_schema(&self) -> SchemaRef {
        self.half.input().schema()
    }

    fn next_column(&self) -> usize {
        self.half.group_expr().expr().len() + self.functions.len()
    }

    /// Returns the function's column.
    fn add(
        &mut self,
        function: Arc<AggregateUDF>,
        arguments: Vec<Expr>,
        filter: Option<Expr>,
    ) -> Result<Expr> {
        let column = self.next_column();
        let name = format!("{}#{column}", function.name());
        let builder = AggregateExprBuilder::new(function, arguments).schema(self.input_schema());
        self.functions.push(Arc::new(builder.alias(&name).build()?));
        self.filters.push(filter);
        Ok(Arc::new(Column::new(&name, column)))
    }

    /// Each state has one function, so both are in the same column.
    fn merge_next_state(&mut self, function: Arc<AggregateUDF>) -> Result<Expr> {
        let (schema, column) = (self.input_schema(), self.next_column());
        let state = Column::new(schema.field(column).name(), column);
        self.add(function, vec![Arc::new(state)], None)
    }

    /// The step that reads the input. Fails unless the device can run it.
    fn step(&self, mode: AggregateMode) -> Result<Arc<AggregateExec>> {
        let step = AggregateExec::try_new(
            mode,
            self.half.group_expr().clone(),
            self.functions.clone(),
            self.filters.clone(),
            Arc::clone(self.half.input()),
            self.input_schema(),
        )?;
        if step.group_expr().has_grouping_set() {
            return not_impl_err!("it has grouping sets");
        }
        Aggregate::try_new(&step).map(|_| Arc::new(step))
    }

    fn project(&self, aggregate: Plan) -> Result<Plan> {
        let (from, to) = (aggregate.schema(), self.half.schema());
        let outputs = izip!(&self.outputs, to.fields()).map(|(output, field)| {
            let output = cast(Arc::clone(output), &from, field.data_type().clone());
            output.map(|output| (output, field.name().clone()))
        });
        let outputs: Vec<_> = outputs.try_collect()?;
        Ok(Arc::new(ProjectionExec::try_new(outputs, aggregate)?))
    }
}
