//! Takes aggregate functions apart into reductions, and an expression over their results.
//! They are recognised by their implementation, not by name.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{Result, not_impl_err};
use datafusion::functions_aggregate::average::Avg;
use datafusion::functions_aggregate::bool_and_or::{BoolAnd, BoolOr};
use datafusion::functions_aggregate::count::Count;
use datafusion::functions_aggregate::min_max::{Max, Min};
use datafusion::functions_aggregate::sum::Sum;
use datafusion::logical_expr::{AggregateUDFImpl, Operator};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, CastExpr, Column, Literal, case};

use crate::compute::reduce::Reducer;
use crate::compute::values::Kind;

type Expr = Arc<dyn PhysicalExpr>;

/// The reductions that some functions need, each once.
pub(super) struct Reductions<'a> {
    input: &'a Schema,
    /// Each with its argument, which a count of all rows lacks.
    pub(super) all: Vec<(Reducer, Option<Expr>)>,
    /// The columns that the functions' expressions read: those given, then one for each reduction.
    pub(super) results: Vec<Field>,
}

impl<'a> Reductions<'a> {
    pub(super) fn new(input: &'a Schema, keys: Vec<Field>) -> Self {
        Self {
            input,
            all: Vec::new(),
            results: keys,
        }
    }

    /// The expression for `function` over the rows that pass `filter`.
    pub(super) fn add(
        &mut self,
        function: &AggregateFunctionExpr,
        filter: Option<&Expr>,
    ) -> Result<Expr> {
        let name = function.fun().name();
        let Ok([mut argument]) = <[Expr; 1]>::try_from(function.expressions()) else {
            return not_impl_err!("the aggregate {name} of several values is not supported");
        };
        let data_type = argument.data_type(self.input)?;
        if let Some(filter) = filter {
            argument = case(None, vec![(Arc::clone(filter), argument)], None)?;
        }
        let implementation: &dyn AggregateUDFImpl = function.fun().inner().as_ref();
        let is_least = implementation.is::<Min>() || implementation.is::<BoolAnd>();
        if is_least || implementation.is::<Max>() || implementation.is::<BoolOr>() {
            Kind::of_comparable(&data_type)?;
            return self.reduce(if is_least { Reducer::Min } else { Reducer::Max }, argument);
        }
        if function.is_distinct() {
            return not_impl_err!(
                "{name}(DISTINCT) is supported only where all aggregates share it"
            );
        }
        if implementation.is::<Count>() {
            Kind::of(&data_type)?;
            return self.count(argument);
        }
        let count_type = match &data_type {
            DataType::Float64 if implementation.is::<Sum>() => {
                return self.reduce(Reducer::FloatSum, argument);
            }
            _ if implementation.is::<Sum>() && Reducer::Sum.accepts(&data_type) => {
                return self.reduce(Reducer::Sum, argument);
            }
            DataType::Float64 if implementation.is::<Avg>() => DataType::Float64,
            // Where 128 bits might not hold the sum, DataFusion takes 256.
            DataType::Decimal128(_, 0..)
                if implementation.is::<Avg>() && sums_in_128_bits(function) =>
            {
                DataType::Decimal128(20, 0)
            }
            _ => return not_impl_err!("the aggregate {name}({data_type}) is not supported"),
        };
        let sum = match count_type {
            DataType::Float64 => self.reduce(Reducer::FloatSum, Arc::clone(&argument))?,
            _ => self.reduce(Reducer::Sum, Arc::clone(&argument))?,
        };
        let count = Arc::new(CastExpr::new(self.count(argument)?, count_type, None));
        Ok(Arc::new(BinaryExpr::new(sum, Operator::Divide, count)))
    }

    fn count(&mut self, argument: Expr) -> Result<Expr> {
        let cannot_fail = argument.is::<Column>() || argument.is::<Literal>();
        let is_every_row = cannot_fail && !argument.nullable(self.input)?;
        Ok(self.column(
            Reducer::Count,
            (!is_every_row).then_some(argument),
            DataType::Int64,
        ))
    }

    fn reduce(&mut self, reducer: Reducer, argument: Expr) -> Result<Expr> {
        let data_type = argument.data_type(self.input)?;
        Ok(self.column(reducer, Some(argument), data_type))
    }

    fn column(&mut self, reducer: Reducer, argument: Option<Expr>, of: DataType) -> Expr {
        let (reduction, first) = ((reducer, argument), self.results.len() - self.all.len());
        let index = self.all.iter().position(|known| *known == reduction);
        let index = index.unwrap_or_else(|| {
            self.all.push(reduction);
            self.results
                .push(Field::new("", of, reducer != Reducer::Count));
            self.all.len() - 1
        });
        Arc::new(Column::new("", first + index))
    }
}

fn sums_in_128_bits(average: &AggregateFunctionExpr) -> bool {
    let is_narrow = |field: &Arc<Field>| matches!(field.data_type(), DataType::Decimal128(..));
    average
        .state_fields()
        .is_ok_and(|state| state.iter().any(is_narrow))
}
