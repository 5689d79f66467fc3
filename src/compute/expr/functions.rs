//! Writes calls of scalar functions. They are recognised by their implementation, since an embedder
//! may register another under the same name.

use arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue, not_impl_err};
use datafusion::functions::core::greatest::GreatestFunc;
use datafusion::functions::core::least::LeastFunc;
use datafusion::functions::core::nullif::NullIfFunc;
use datafusion::functions::datetime::date_bin::DateBinFunc;
use datafusion::functions::datetime::date_part::DatePartFunc;
use datafusion::functions::datetime::date_trunc::DateTruncFunc;
use datafusion::functions::datetime::from_unixtime::FromUnixtimeFunc;
use datafusion::functions::datetime::to_timestamp::{
    ToTimestampMicrosFunc, ToTimestampMillisFunc, ToTimestampNanosFunc, ToTimestampSecondsFunc,
};
use datafusion::functions::string::contains::ContainsFunc;
use datafusion::functions::string::ends_with::EndsWithFunc;
use datafusion::functions::string::octet_length::OctetLengthFunc;
use datafusion::functions::string::starts_with::StartsWithFunc;
use datafusion::functions::unicode::character_length::CharacterLengthFunc;
use datafusion::functions::unicode::strpos::StrposFunc;
use datafusion::functions::unicode::substr::SubstrFunc;
use datafusion::logical_expr::ScalarUDFImpl;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{LikeExpr, Literal};
use itertools::Itertools;

use super::writer::{Expr, Value, Writer};

/// The value of a literal, outside any dictionary.
pub(super) fn literal(expr: &Expr) -> Option<&ScalarValue> {
    Some(match expr.downcast_ref::<Literal>()?.value() {
        ScalarValue::Dictionary(_, value) => value,
        value => value,
    })
}

pub(super) fn literal_text(expr: &Expr) -> Option<&str> {
    literal(expr)?.try_as_str()?
}

pub(super) fn is<F: ScalarUDFImpl>(call: &ScalarFunctionExpr) -> bool {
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
                true => self.date_part(&part, &time, call.return_type()),
                false => self.date_trunc(&part, &time),
            };
        }
        if let [stride, time, origin @ ..] = call.args()
            && is::<DateBinFunc>(call)
        {
            let time = self.value(time)?;
            return self.date_bin(literal(stride), &time, origin.first().map(literal));
        }
        let arguments: Vec<_> = call.args().iter().map(|a| self.value(a)).try_collect()?;
        if let [value, other] = &arguments[..]
            && is::<NullIfFunc>(call)
        {
            let same = self.same_bits(value, other)?;
            return Ok(value.clone().only_if(&format!("!{}", same.is(true))));
        }
        let code = match &arguments[..] {
            [] => None,
            all if (is::<GreatestFunc>(call) || is::<LeastFunc>(call))
                && all.iter().map(|value| &value.data_type).all_equal() =>
            {
                return self.extreme(all, is::<LeastFunc>(call));
            }
            [count] if count.data_type.is_integer() && counts_from_epoch(call) => {
                return self.cast(count.clone(), call.return_type(), false);
            }
            [text, rest @ ..] if text.data_type.is_string() => of_text(call, text, rest),
            [number, ..] => self.of_number(call, number)?,
        };
        match code {
            Some(code) => self.apply(call.return_type(), &arguments.iter().collect_vec(), code),
            None => {
                let types = arguments.iter().map(|value| &value.data_type).join(", ");
                not_impl_err!("the function {}({types}) is not supported", call.name())
            }
        }
    }
}

fn counts_from_epoch(call: &ScalarFunctionExpr) -> bool {
    is::<FromUnixtimeFunc>(call)
        || is::<ToTimestampSecondsFunc>(call)
        || is::<ToTimestampMillisFunc>(call)
        || is::<ToTimestampMicrosFunc>(call)
        || is::<ToTimestampNanosFunc>(call)
}

fn of_text(call: &ScalarFunctionExpr, text: &Value, rest: &[Value]) -> Option<String> {
    let are_integers = rest.iter().all(|value| value.data_type == DataType::Int64);
    let are_text = rest.iter().all(|value| value.data_type.is_string());
    Some(match rest {
        [] if is::<CharacterLengthFunc>(call) => format!("count_characters({text})"),
        [] if is::<OctetLengthFunc>(call) => format!("{text}.size"),
        [part] if are_text && is::<StartsWithFunc>(call) => format!("starts_with({text}, {part})"),
        [part] if are_text && is::<EndsWithFunc>(call) => format!("ends_with({text}, {part})"),
        [part] if are_text && is::<ContainsFunc>(call) => format!("contains({text}, {part})"),
        [part] if are_text && is::<StrposFunc>(call) => format!("position_of({text}, {part})"),
        [start] if are_integers && is::<SubstrFunc>(call) => {
            format!("suffix({text}, {start}, fault)")
        }
        [start, count] if are_integers && is::<SubstrFunc>(call) => {
            format!("substring({text}, {start}, {count}, fault)")
        }
        _ => return None,
    })
}
