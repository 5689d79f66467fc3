//! Writes the functions of numbers that have one right result. The device's `exp`, `ln`, `power` or
//! `sin` may differ from the host's in the last digit.

use arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue};
use datafusion::functions::math::abs::AbsFunc;
use datafusion::functions::math::ceil::CeilFunc;
use datafusion::functions::math::floor::FloorFunc;
use datafusion::functions::math::iszero::IsZeroFunc;
use datafusion::functions::math::nans::IsNanFunc;
use datafusion::functions::math::round::RoundFunc;
use datafusion::functions::math::signum::SignumFunc;
use datafusion::functions::math::sqrt;
use datafusion::functions::math::trunc::TruncFunc;
use datafusion::physical_expr::ScalarFunctionExpr;

use super::functions::{is, literal};
use super::operators::ten_to;
use super::writer::{Value, Writer, c_type};

/// A `Float32` holds ten to this power, and to its negative.
const MOST_PLACES: u64 = 37;

impl Writer<'_> {
    /// Source for `call`, if it is such a function of `number`.
    pub(super) fn of_number(
        &mut self,
        call: &ScalarFunctionExpr,
        number: &Value,
    ) -> Result<Option<String>> {
        let data_type = &number.data_type;
        let is_float = data_type.is_floating();
        Ok(Some(match () {
            () if !data_type.is_numeric() => return Ok(None),
            () if is::<RoundFunc>(call) || is::<TruncFunc>(call) => {
                return self.rounded(call, number);
            }
            () if call.args().len() != 1 => return Ok(None),
            () if is::<IsNanFunc>(call) => format!("{number} != {number}"),
            () if is::<IsZeroFunc>(call) => format!("{number} == 0"),
            () if data_type != call.return_type() => return Ok(None),
            () if is::<AbsFunc>(call) && is_float => format!("absolute({number})"),
            () if is::<AbsFunc>(call) => {
                format!("unless(is_least({number}), absolute({number}), fault)")
            }
            () if !is_float => return Ok(None),
            () if is::<SignumFunc>(call) => format!("signum({number})"),
            () if is::<FloorFunc>(call) => of_float("floor", number)?,
            () if is::<CeilFunc>(call) => of_float("ceil", number)?,
            () if *call.fun() == *sqrt() => {
                format!("unless({number} < 0, {}, fault)", of_float("sqrt", number)?)
            }
            () => return Ok(None),
        }))
    }

    /// `round` or `trunc`, to a literal number of decimal places.
    fn rounded(&mut self, call: &ScalarFunctionExpr, number: &Value) -> Result<Option<String>> {
        let is_round = is::<RoundFunc>(call);
        let places = match call.args().get(1).map(literal) {
            None if !is_round && number.data_type.is_floating() => {
                let whole = of_float("trunc", number)?;
                return Ok(Some(format!("{number} == 0 ? 0 : {whole}")));
            }
            None => 0,
            Some(Some(ScalarValue::Int32(Some(places)))) => i64::from(*places),
            Some(Some(ScalarValue::Int64(Some(places)))) => *places,
            Some(_) => return Ok(None),
        };
        if places.unsigned_abs() > MOST_PLACES {
            return Ok(None);
        }
        let places = places as i32;
        let factor = match number.data_type {
            DataType::Float64 => ScalarValue::from(10_f64.powi(places)),
            DataType::Float32 if is_round => ScalarValue::from(10_f64.powi(places) as f32),
            DataType::Float32 => ScalarValue::from(10_f32.powi(places)),
            DataType::Decimal128(_, scale @ 0..) if places >= 0 => {
                let unit = ten_to((i32::from(scale) - places).max(0))?;
                return Ok(Some(match is_round {
                    _ if places >= scale.into() => number.code.clone(),
                    true => format!("rounded_quotient({number}, {unit}, fault)"),
                    false => format!("quotient({number}, {unit}, fault) * {unit}"),
                }));
            }
            _ => {
                let is_whole = number.data_type.is_integer() && places >= 0;
                return Ok(is_whole.then(|| number.code.clone()));
            }
        };
        let (factor, c_type) = (self.literal(&factor)?, c_type(&number.data_type)?);
        let function = if is_round { "round" } else { "trunc" };
        let result = format!("{c_type}({function}(f64({number} * {factor}))) / {factor}");
        Ok(Some(format!("with_host_nan({result}, {number}, {number})")))
    }
}

/// In doubles, `function` must also round a float correctly.
fn of_float(function: &str, number: &Value) -> Result<String> {
    let result = format!("{}({function}(f64({number})))", c_type(&number.data_type)?);
    Ok(format!("with_host_nan({result}, {number}, {number})"))
}
