//! Writes calls of scalar functions. They are recognised by their implementation, since an embedder
//! may register another under the same name.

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
use datafusion::functions::regex::regexpreplace::RegexpReplaceFunc;
use datafusion::functions::string::concat::ConcatFunc;
use datafusion::logical_expr::ScalarUDFImpl;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::Literal;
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
        if is::<RegexpReplaceFunc>(call) {
            return self.regex_replace(call.args(), call.return_type());
        }
        if let Some(value) = self.of_list(call)? {
            return Ok(value);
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
            parts if is::<ConcatFunc>(call) => {
                let code = self.concatenated(&parts.iter().collect_vec())?;
                return self.apply(call.return_type(), &[], code);
            }
            [text, rest @ ..] if text.data_type.is_string() => self.of_text(call, text, rest)?,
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
