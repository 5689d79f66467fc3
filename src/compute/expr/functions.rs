//! Writes calls of scalar functions. They are recognised by their implementation, since an embedder
//! may register another under the same name.

use arrow::datatypes::DataType;
use datafusion::common::{Result, not_impl_err};
use datafusion::functions::core::nullif::NullIfFunc;
use datafusion::functions::datetime::date_part::DatePartFunc;
use datafusion::functions::datetime::date_trunc::DateTruncFunc;
use datafusion::functions::math::abs::AbsFunc;
use datafusion::functions::math::ceil::CeilFunc;
use datafusion::functions::math::floor::FloorFunc;
use datafusion::functions::math::sqrt;
use datafusion::functions::string::contains::ContainsFunc;
use datafusion::functions::string::ends_with::EndsWithFunc;
use datafusion::functions::string::octet_length::OctetLengthFunc;
use datafusion::functions::string::starts_with::StartsWithFunc;
use datafusion::functions::unicode::character_length::CharacterLengthFunc;
use datafusion::functions::unicode::substr::SubstrFunc;
use datafusion::logical_expr::ScalarUDFImpl;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{LikeExpr, Literal};
use itertools::Itertools;

use super::writer::{Expr, Value, Writer};

fn literal_text(expr: &Expr) -> Option<&str> {
    expr.downcast_ref::<Literal>()?.value().try_as_str()?
}

fn is<F: ScalarUDFImpl>(call: &ScalarFunctionExpr) -> bool {
    call.fun().inner().is::<F>()
}

impl Writer<'_> {
    pub(super) fn like(&mut self, like: &LikeExpr) -> Result<Value> {
        let (text, pattern) = (self.value(like.expr())?, self.value(like.pattern())?);
        if !text.data_type.is_string() || text.data_type != pattern.data_type {
            return not_impl_err!("LIKE on {} is not supported", text.data_type);
        }
        let code = match like.case_insensitive() {
            false => format!("matches<false>({text}, {pattern})"),
            true if literal_text(like.pattern()).is_some_and(str::is_ascii) => {
                format!("matches_in_any_case({text}, {pattern}, fault)")
            }
            true => return not_impl_err!("ILIKE is supported only with a literal in ASCII"),
        };
        let code = format!("{code} != {}", like.negated());
        self.apply(&DataType::Boolean, &[&text, &pattern], code)
    }

    pub(super) fn call(&mut self, call: &ScalarFunctionExpr) -> Result<Value> {
        if let [part, time] = call.args()
            && let Some(part) = literal_text(part)
            && (is::<DatePartFunc>(call) || is::<DateTruncFunc>(call))
        {
            let (part, time) = (part.to_lowercase(), self.value(time)?);
            return match is::<DatePartFunc>(call) {
                true => self.date_part(&part, &time),
                false => self.date_trunc(&part, &time),
            };
        }
        let arguments: Vec<_> = call.args().iter().map(|a| self.value(a)).try_collect()?;
        if let [value, other] = &arguments[..]
            && is::<NullIfFunc>(call)
        {
            let same = self.same_bits(value, other)?;
            return Ok(value.clone().only_if(&format!("!{}", same.is(true))));
        }
        let code = of_text(call, &arguments).or_else(|| of_number(call, &arguments));
        match code {
            Some(code) => self.apply(call.return_type(), &arguments.iter().collect_vec(), code),
            None => {
                let types = arguments.iter().map(|value| &value.data_type).join(", ");
                not_impl_err!("the function {}({types}) is not supported", call.name())
            }
        }
    }
}

fn of_text(call: &ScalarFunctionExpr, arguments: &[Value]) -> Option<String> {
    let (text, rest) = arguments.split_first()?;
    let are_integers = rest.iter().all(|value| value.data_type == DataType::Int64);
    let are_text = rest.iter().all(|value| value.data_type.is_string());
    Some(match rest {
        _ if !text.data_type.is_string() => return None,
        [] if is::<CharacterLengthFunc>(call) => format!("count_characters({text})"),
        [] if is::<OctetLengthFunc>(call) => format!("{text}.size"),
        [part] if are_text && is::<StartsWithFunc>(call) => format!("starts_with({text}, {part})"),
        [part] if are_text && is::<EndsWithFunc>(call) => format!("ends_with({text}, {part})"),
        [part] if are_text && is::<ContainsFunc>(call) => format!("contains({text}, {part})"),
        [start] if are_integers && is::<SubstrFunc>(call) => {
            format!("suffix({text}, {start}, fault)")
        }
        [start, count] if are_integers && is::<SubstrFunc>(call) => {
            format!("substring({text}, {start}, {count}, fault)")
        }
        _ => return None,
    })
}

/// Only functions with one right result are here. The device's `exp`, `ln` or `sin` may differ
/// from the host's in the last digit.
fn of_number(call: &ScalarFunctionExpr, arguments: &[Value]) -> Option<String> {
    let [number] = arguments else { return None };
    let data_type = &number.data_type;
    let is_float = data_type.is_floating();
    // In doubles, each of these also rounds a float correctly.
    let of_float = |function: &str| {
        let result = format!("decltype({number} + 0)({function}(f64({number})))");
        format!("with_host_nan({result}, {number}, {number})")
    };
    Some(match () {
        () if data_type != call.return_type() || !data_type.is_numeric() => return None,
        () if is::<AbsFunc>(call) && is_float => format!("absolute({number})"),
        () if is::<AbsFunc>(call) => {
            format!("unless(is_least({number}), absolute({number}), fault)")
        }
        () if is::<FloorFunc>(call) && is_float => of_float("floor"),
        () if is::<CeilFunc>(call) && is_float => of_float("ceil"),
        () if *call.fun() == *sqrt() && is_float => {
            format!("unless({number} < 0, {}, fault)", of_float("sqrt"))
        }
        () => return None,
    })
}
