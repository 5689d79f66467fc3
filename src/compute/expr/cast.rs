//! Writes casts, by Arrow's rules.

use arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue, not_impl_err};

use super::operators::{scaled, ten_to};
use super::writer::{Value, Writer, c_type};
use crate::array::plain_type;

/// Holds any integer or decimal on its way to another type.
const WIDE: DataType = DataType::Decimal128(38, 0);

impl Writer<'_> {
    /// With `is_try`, a value that the new type cannot hold becomes null.
    pub(super) fn cast(&mut self, value: Value, to: &DataType, is_try: bool) -> Result<Value> {
        use DataType::*;
        let (from, to) = (value.data_type.clone(), plain_type(to));
        let code = match (&from, to) {
            _ if from == *to => return Ok(value),
            (Null, _) => return Value::null(to),
            (Utf8 | LargeUtf8 | Utf8View, Utf8 | LargeUtf8 | Utf8View)
            | (Binary | LargeBinary | BinaryView, Binary | LargeBinary | BinaryView)
            | (Date32, Int32 | Int64)
            | (Int32, Date32)
            | (Timestamp(..) | Duration(_), Int64)
            | (Int8 | Int16 | Int32 | Int64 | UInt8 | UInt16 | UInt32, Timestamp(..)) => {
                value.code.clone()
            }
            (Boolean, _) if to.is_integer() => value.code.clone(),
            (_, Boolean) if from.is_integer() => format!("{value} != 0"),
            (_, Float32 | Float64) if from.is_integer() => format!("{}({value})", c_type(to)?),
            (Float32, Float64) => format!("widen({value})"),
            (Float64, Float32) => format!("narrow({value})"),
            (Decimal128(_, scale @ 0..), Float64) => {
                format!("to_f64({value}) / {}", self.float_unit(*scale)?)
            }
            (Date32, Timestamp(..)) | (Timestamp(..), Date32 | Timestamp(..)) => {
                return self.cast_time(&value, to);
            }
            _ => return self.cast_exact(&value, to, is_try),
        };
        self.apply(to, &[&value], code)
    }

    /// A cast to an integer or a decimal.
    fn cast_exact(&mut self, value: &Value, to: &DataType, is_try: bool) -> Result<Value> {
        use DataType::*;
        let from = &value.data_type;
        let wide = match (from, to) {
            _ if from.is_integer() && to.is_integer() => scaled(value, 0)?,
            (Float32 | Float64, _) if to.is_integer() => format!("to_i128({value})"),
            (Decimal128(_, scale @ 0..), _) if to.is_integer() => {
                format!("quotient({value}, {}, fault)", ten_to((*scale).into())?)
            }
            (_, Decimal128(_, scale @ 0..)) if from.is_integer() => scaled(value, (*scale).into())?,
            (Float32 | Float64, Decimal128(_, scale @ 0..)) => {
                format!("to_i128(round({} * {value}))", self.float_unit(*scale)?)
            }
            (Decimal128(_, old), Decimal128(_, new)) => match i32::from(*new) - i32::from(*old) {
                more @ 0.. => scaled(value, more)?,
                fewer => format!("rounded_quotient({value}, {}, fault)", ten_to(-fewer)?),
            },
            _ => return not_impl_err!("a cast from {from} to {to} is not supported"),
        };
        let wide = self.apply(&WIDE, &[value], wide)?;
        let fits = match to {
            Decimal128(digits, _) => format!("magnitude({wide}) < {}", ten_to((*digits).into())?),
            _ => format!("{wide} == {}({wide})", c_type(to)?),
        };
        // Between decimals, Arrow checks the precision only where the types call for it.
        if is_try && !(from.is_decimal() && to.is_decimal()) {
            return self.apply(to, &[&wide.clone().only_if(&fits)], &wide.code);
        }
        self.apply(to, &[&wide], format!("unless(!({fits}), {wide}, fault)"))
    }

    /// What the host takes for ten to the power of `scale`, which is not always the nearest double.
    fn float_unit(&mut self, scale: i8) -> Result<Value> {
        self.literal(&ScalarValue::from(10_f64.powi(scale.into())))
    }
}
