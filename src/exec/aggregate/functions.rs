//! Takes aggregate functions apart into reductions, and an expression over their results.
//! They are recognised by their implementation, not by name.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{Result, ScalarValue, not_impl_err};
use datafusion::functions::math::sqrt;
use datafusion::functions_aggregate::average::Avg;
use datafusion::functions_aggregate::bool_and_or::{BoolAnd, BoolOr};
use datafusion::functions_aggregate::count::Count;
use datafusion::functions_aggregate::min_max::{Max, Min};
use datafusion::functions_aggregate::stddev::{Stddev, StddevPop};
use datafusion::functions_aggregate::sum::Sum;
use datafusion::functions_aggregate::variance::{VariancePopulation, VarianceSample};
use datafusion::logical_expr::{AggregateUDFImpl, Operator};
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, CastExpr, Column, Literal, case, lit};
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};

use crate::compute::expr::index_in;
use crate::compute::reduce::{Finisher, Reducer};
use crate::compute::values::Kind;

type Expr = Arc<dyn PhysicalExpr>;

/// The most digits of decimals whose sum DataFusion takes to fit 128 bits.
const NARROW_DIGITS: u8 = 25;

/// What a reduction reads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    /// Nothing: it counts the rows.
    Rows,
    /// One of [`Reductions::arguments`].
    All(usize),
    /// One of [`Reductions::distinct`], each value once in a group.
    Distinct(usize),
}

/// A column that the functions' expressions read. Reductions are given by their places.
#[derive(PartialEq, Eq)]
pub(super) enum Outcome {
    Reduced(usize),
    Finished(Finisher, Vec<usize>),
}

/// The reductions that some functions need, each once.
pub(super) struct Reductions<'a> {
    input: &'a Schema,
    keys: usize,
    pub(super) arguments: Vec<Expr>,
    pub(super) distinct: Vec<Expr>,
    pub(super) all: Vec<(Reducer, Source)>,
    pub(super) outcomes: Vec<Outcome>,
    /// The keys, and then the outcomes.
    pub(super) fields: Vec<Field>,
}

/// A function's argument, which is null where its filter does not hold.
struct Argument {
    expr: Expr,
    data_type: DataType,
    is_distinct: bool,
}

impl<'a> Reductions<'a> {
    pub(super) fn new(input: &'a Schema, keys: Vec<Field>) -> Self {
        Self {
            input,
            keys: keys.len(),
            arguments: Vec::new(),
            distinct: Vec::new(),
            all: Vec::new(),
            outcomes: Vec::new(),
            fields: keys,
        }
    }

    /// The expression for `function` over the rows that pass `filter`.
    pub(super) fn add(
        &mut self,
        function: &AggregateFunctionExpr,
        filter: Option<&Expr>,
    ) -> Result<Expr> {
        let (name, of): (_, &dyn AggregateUDFImpl) =
            (function.fun().name(), function.fun().inner().as_ref());
        let Ok([mut expr]) = <[Expr; 1]>::try_from(function.expressions()) else {
            return not_impl_err!("the aggregate {name} of several values is not supported");
        };
        let exact = (of.is::<Avg>()).then(|| self.as_exact(&expr)).flatten();
        let is_exact = exact.is_some();
        expr = exact.unwrap_or(expr);
        let data_type = expr.data_type(self.input)?;
        if let Some(filter) = filter {
            expr = case(None, vec![(Arc::clone(filter), expr)], None)?;
        }
        let is_least = of.is::<Min>() || of.is::<BoolAnd>();
        let is_extreme = is_least || of.is::<Max>() || of.is::<BoolOr>();
        let argument = &Argument {
            expr,
            data_type: data_type.clone(),
            is_distinct: function.is_distinct() && !is_extreme,
        };
        if is_extreme || argument.is_distinct {
            Kind::of_comparable(&data_type)?;
        }
        let is_deviation = of.is::<Stddev>() || of.is::<StddevPop>();
        match (&data_type, function.field().data_type()) {
            _ if is_least => self.reduced(Reducer::Min, argument),
            _ if is_extreme => self.reduced(Reducer::Max, argument),
            _ if of.is::<Count>() && Kind::of(&data_type).is_ok() => {
                self.reduced(Reducer::Count, argument)
            }
            (DataType::Float64, _) if of.is::<Sum>() => self.float_sum(argument),
            _ if of.is::<Sum>() && Reducer::Sum.accepts(&data_type) => {
                self.reduced(Reducer::Sum, argument)
            }
            (of_type, _) if of.is::<Avg>() && (is_exact || *of_type == DataType::Float64) => {
                let as_double = |it| Arc::new(CastExpr::new(it, DataType::Float64, None)) as Expr;
                let count = as_double(self.reduced(Reducer::Count, argument)?);
                let sum = match is_exact {
                    true => as_double(self.reduced(Reducer::Sum, argument)?),
                    false => self.float_sum(argument)?,
                };
                Ok(Arc::new(BinaryExpr::new(sum, Operator::Divide, count)))
            }
            (DataType::Decimal128(digits, 0..), &DataType::Decimal128(precision, scale))
                if of.is::<Avg>() =>
            {
                let mut reducers = vec![Reducer::Sum, Reducer::Count];
                reducers.extend((*digits > NARROW_DIGITS).then_some(Reducer::SumOfHighs));
                self.finished(Finisher::Average { precision, scale }, &reducers, argument)
            }
            (DataType::Float64, _)
                if of.is::<VarianceSample>() || of.is::<VariancePopulation>() =>
            {
                self.variance(argument, of.is::<VarianceSample>())
            }
            // DataFusion refuses a deviation of distinct values.
            (DataType::Float64, _) if is_deviation && !argument.is_distinct => {
                let variance = vec![self.variance(argument, of.is::<Stddev>())?];
                let schema = Schema::new(self.fields.clone());
                let root = ScalarFunctionExpr::try_new(sqrt(), variance, &schema, Arc::default())?;
                Ok(Arc::new(root))
            }
            _ => not_impl_err!("the aggregate {name}({data_type}) is not supported"),
        }
    }

    /// For small integers cast to doubles, the same in a type whose sum is as exact, and smaller.
    fn as_exact(&self, expr: &Expr) -> Option<Expr> {
        use DataType::*;
        let cast = expr.downcast_ref::<CastExpr>()?;
        let wide = match (cast.expr().data_type(self.input).ok()?, cast.cast_type()) {
            (Int8 | Int16 | UInt8 | UInt16, Float64) => Int64,
            (Int32 | UInt32, Float64) => Decimal128(38, 0),
            _ => return None,
        };
        Some(Arc::new(CastExpr::new(Arc::clone(cast.expr()), wide, None)))
    }

    fn float_sum(&mut self, argument: &Argument) -> Result<Expr> {
        self.finished(Finisher::Round, &[Reducer::FloatSum], argument)
    }

    fn variance(&mut self, argument: &Argument, is_sample: bool) -> Result<Expr> {
        use Reducer::{FloatSum, SquareHighs, SquareLows};
        let reducers = [FloatSum, Reducer::Count, SquareHighs, SquareLows];
        let variance = self.finished(Finisher::Variance { is_sample }, &reducers, argument)?;
        let of_one = match is_sample {
            true => None,
            // Only here does DataFusion look at a lone value, which may be infinite.
            false if self.keys > 0 && !argument.is_distinct => return Ok(variance),
            false => Some(0.0),
        };
        let count = self.reduced(Reducer::Count, argument)?;
        let is_one = Arc::new(BinaryExpr::new(count, Operator::Eq, lit(1_i64)));
        let of_one = lit(ScalarValue::Float64(of_one));
        case(None, vec![(is_one, of_one)], Some(variance))
    }

    fn reduced(&mut self, reducer: Reducer, argument: &Argument) -> Result<Expr> {
        let outcome = Outcome::Reduced(self.reduction(reducer, argument)?);
        let data_type = reducer.result_type(&argument.data_type);
        Ok(self.column(outcome, data_type, reducer != Reducer::Count))
    }

    fn finished(&mut self, by: Finisher, reducers: &[Reducer], of: &Argument) -> Result<Expr> {
        let operands = reducers.iter().map(|reducer| self.reduction(*reducer, of));
        let outcome = Outcome::Finished(by, operands.collect::<Result<_>>()?);
        Ok(self.column(outcome, by.result_type(), true))
    }

    fn reduction(&mut self, reducer: Reducer, argument: &Argument) -> Result<usize> {
        let expr = Arc::clone(&argument.expr);
        // A dictionary's values may be null, whatever its column declares.
        let is_plain = (expr.is::<Column>() || expr.is::<Literal>())
            && !matches!(argument.data_type, DataType::Dictionary(..));
        let source = if argument.is_distinct {
            Source::Distinct(index_in(&mut self.distinct, expr))
        } else if reducer == Reducer::Count && is_plain && !expr.nullable(self.input)? {
            Source::Rows
        } else {
            Source::All(index_in(&mut self.arguments, expr))
        };
        Ok(index_in(&mut self.all, (reducer, source)))
    }

    fn column(&mut self, outcome: Outcome, of: DataType, is_nullable: bool) -> Expr {
        let index = self.keys + index_in(&mut self.outcomes, outcome);
        if index == self.fields.len() {
            self.fields.push(Field::new("", of, is_nullable));
        }
        Arc::new(Column::new("", index))
    }
}
