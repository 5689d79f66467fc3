//! Writes comparisons and arithmetic, by Arrow's rules.

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType};
use datafusion::common::{Result, not_impl_err};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Literal};

use super::writer::{Expr, Value, Writer, c_type};
use crate::compute::values::Kind;

/// Source for a power of ten that 128 bits hold.
pub(super) fn ten_to(exponent: i32) -> Result<String> {
    match (0..=i32::from(DECIMAL128_MAX_PRECISION)).contains(&exponent) {
        true => Ok(format!("TEN_TO<{exponent}>")),
        false => not_impl_err!("scaling a decimal by {exponent} digits is not supported"),
    }
}

/// Source for `value` with `digits` more decimal places.
pub(super) fn scaled(value: &Value, digits: i32) -> Result<String> {
    Ok(match digits {
        0 => format!("i128({value})"),
        _ => format!("product({value}, {}, fault)", ten_to(digits)?),
    })
}

impl Writer<'_> {
    pub(super) fn binary(&mut self, binary: &BinaryExpr, result: &DataType) -> Result<Value> {
        use Operator::*;
        let (op, left) = (*binary.op(), self.value(binary.left())?);
        if matches!(op, And | Or) {
            return self.connect(&left, op == Or, |this| this.value(binary.right()));
        }
        if matches!(
            op,
            RegexMatch | RegexIMatch | RegexNotMatch | RegexNotIMatch
        ) {
            return self.regex_match(&left, op, binary.right());
        }
        let literal = binary.right().downcast_ref::<Literal>();
        if let (Plus | Minus, Some(literal)) = (op, literal)
            && let DataType::Interval(_) = literal.value().data_type()
        {
            return self.shift(&left, literal.value(), op == Minus);
        }
        let right = self.value(binary.right())?;
        match op {
            Eq | NotEq | Lt | LtEq | Gt | GtEq => self.compare(op, &left, &right),
            IsDistinctFrom | IsNotDistinctFrom => {
                let equal = self.compare(Eq, &left, &right)?.is(true);
                let same = format!("({equal} || !({} || {}))", left.is_valid, right.is_valid);
                Ok(Value::condition(format!(
                    "{same} == {}",
                    op == IsNotDistinctFrom
                )))
            }
            StringConcat => {
                let code = self.concatenated(&[&left, &right])?;
                self.apply(result, &[&left, &right], code)
            }
            // Whether it checks for overflow can only be found by comparing.
            _ if *binary != binary.clone().with_fail_on_overflow(false) => {
                not_impl_err!("checked arithmetic is not supported")
            }
            _ => match arithmetic(op, &left, &right, result)? {
                Some(code) => self.apply(result, &[&left, &right], code),
                None => unsupported(op, &left, &right),
            },
        }
    }

    pub(super) fn compare(&mut self, op: Operator, left: &Value, right: &Value) -> Result<Value> {
        if left.data_type.is_null() || right.data_type.is_null() {
            return Value::null(&DataType::Boolean);
        }
        let is_text = |value: &Value| matches!(Kind::of(&value.data_type), Ok(Kind::Views));
        if left.data_type != right.data_type && !(is_text(left) && is_text(right)) {
            return unsupported(op, left, right);
        }
        let code = match op {
            Operator::Eq => format!("equal({left}, {right})"),
            Operator::NotEq => format!("!equal({left}, {right})"),
            Operator::Lt => format!("less({left}, {right})"),
            Operator::GtEq => format!("!less({left}, {right})"),
            Operator::Gt => format!("less({right}, {left})"),
            Operator::LtEq => format!("!less({right}, {left})"),
            _ => return unsupported(op, left, right),
        };
        self.apply(&DataType::Boolean, &[left, right], code)
    }

    pub(super) fn negative(&mut self, operand: &Expr) -> Result<Value> {
        let value = self.value(operand)?;
        let code = match &value.data_type {
            float if float.is_floating() => format!("negated({value})"),
            // Whether the least value wraps depends on the type, and on being a scalar.
            exact if exact.is_signed_integer() || exact.is_decimal() => {
                format!("unless(is_least({value}), negated({value}), fault)")
            }
            other => return not_impl_err!("negating {other} is not supported"),
        };
        self.apply(&value.data_type, &[&value], code)
    }
}

fn unsupported(op: Operator, left: &Value, right: &Value) -> Result<Value> {
    not_impl_err!(
        "{} {op} {} is not supported",
        left.data_type,
        right.data_type
    )
}

fn arithmetic(op: Operator, left: &Value, right: &Value, to: &DataType) -> Result<Option<String>> {
    use DataType::{Date32, Decimal128, Duration, Int64, Timestamp};
    use Operator::*;
    let is_uniform = left.data_type == *to && right.data_type == *to;
    Ok(Some(match (&left.data_type, op, &right.data_type, to) {
        (_, Plus | Minus | Multiply, ..) if is_uniform && to.is_integer() => {
            format!("{}(u64({left}) {op} u64({right}))", c_type(to)?)
        }
        (_, Divide, ..) if is_uniform && to.is_integer() => {
            format!("quotient({left}, {right}, fault)")
        }
        (_, Modulo, ..) if is_uniform && to.is_integer() => {
            format!("modulo({left}, {right}, fault)")
        }
        (_, BitwiseAnd, ..) if is_uniform && to.is_integer() => format!("{left} & {right}"),
        (_, BitwiseOr, ..) if is_uniform && to.is_integer() => format!("{left} | {right}"),
        (_, BitwiseXor, ..) if is_uniform && to.is_integer() => format!("{left} ^ {right}"),
        (_, Plus | Minus | Multiply | Divide, ..) if is_uniform && to.is_floating() => {
            format!("with_host_nan({left} {op} {right}, {left}, {right})")
        }
        (_, Modulo, ..) if is_uniform && to.is_floating() => {
            let rest = format!("{}(fmod(f64({left}), f64({right})))", c_type(to)?);
            format!("with_host_nan({rest}, {left}, {right})")
        }
        (Timestamp(ours, _), Minus, Timestamp(theirs, _), Duration(unit))
            if ours == unit && theirs == unit =>
        {
            format!("as_time(i128({left}) - {right}, fault)")
        }
        (Date32, Minus, Date32, Int64) => format!("i64({left}) - {right}"),
        (Decimal128(_, ours), _, Decimal128(_, theirs), Decimal128(_, scale)) => {
            let [ours, theirs, scale] = [ours, theirs, scale].map(|scale| i32::from(*scale));
            let (function, left_digits, right_digits) = match op {
                Plus => ("sum", scale - ours, scale - theirs),
                Minus => ("difference", scale - ours, scale - theirs),
                Modulo => ("modulo", scale - ours, scale - theirs),
                Multiply if scale == ours + theirs => ("product", 0, 0),
                Divide => ("quotient", scale - ours + theirs, 0),
                _ => return Ok(None),
            };
            let (left, right) = (scaled(left, left_digits)?, scaled(right, right_digits)?);
            format!("{function}({left}, {right}, fault)")
        }
        _ => return Ok(None),
    }))
}
