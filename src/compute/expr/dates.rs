//! Writes the functions of dates, and of timestamps that have no time zone.

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::{Result, ScalarValue, not_impl_err};

use super::writer::{Value, Writer};

const DAY_SECONDS: i64 = 86_400;
const SECOND_NANOS: i64 = 1_000_000_000;

/// A date's or timestamp's units in a day.
fn units_a_day(data_type: &DataType) -> Result<i64> {
    Ok(match data_type {
        DataType::Date32 => 1,
        DataType::Timestamp(TimeUnit::Second, None) => DAY_SECONDS,
        DataType::Timestamp(TimeUnit::Millisecond, None) => DAY_SECONDS * 1_000,
        DataType::Timestamp(TimeUnit::Microsecond, None) => DAY_SECONDS * 1_000_000,
        DataType::Timestamp(TimeUnit::Nanosecond, None) => DAY_SECONDS * SECOND_NANOS,
        other => return not_impl_err!("calendar functions of {other} are not supported"),
    })
}

impl Writer<'_> {
    /// The day that `time` is in, and source for the units since its start.
    fn split(&mut self, time: &Value) -> Result<(Value, String)> {
        let units = units_a_day(&time.data_type)?;
        let day = format!("known_day(floor_div<i64>({time}, {units}), fault)");
        let day = self.apply(&DataType::Date32, &[time], day)?;
        Ok((day, format!("floor_mod<i64>({time}, {units})")))
    }

    /// The value of type `to` that the 128-bit `code` gives.
    fn time(&mut self, to: &DataType, operand: &Value, code: String) -> Result<Value> {
        let wide = self.apply(&DataType::Decimal128(38, 0), &[operand], code)?;
        let code = format!("unless({wide} != i64({wide}), {wide}, fault)");
        self.apply(to, &[&wide], code)
    }

    pub(super) fn cast_time(&mut self, time: &Value, to: &DataType) -> Result<Value> {
        let (old, new) = (units_a_day(&time.data_type)?, units_a_day(to)?);
        match to {
            DataType::Date32 => Ok(self.split(time)?.0),
            _ if new > old => self.time(to, time, format!("i128({time}) * {}", new / old)),
            _ => self.apply(to, &[time], format!("{time} / {}", old / new)),
        }
    }

    pub(super) fn date_part(&mut self, part: &str, time: &Value) -> Result<Value> {
        let (day, within) = self.split(time)?;
        let units = units_a_day(&time.data_type)?;
        let code = match part {
            "year" => format!("floor_div(date_of({day}).month, 12)"),
            "quarter" => format!("floor_mod(date_of({day}).month, 12) / 3 + 1"),
            "month" => format!("floor_mod(date_of({day}).month, 12) + 1"),
            "day" => format!("date_of({day}).day + 1"),
            "doy" => format!("{day} - start_of_period({day}, 12) + 1"),
            "dow" => format!("(days_since_monday({day}) + 1) % 7"),
            "hour" => format!("{within} * 24 / {units}"),
            "minute" => format!("{within} * 1440 / {units} % 60"),
            _ => return not_impl_err!("the date part '{part}' is not supported"),
        };
        self.apply(&DataType::Int32, &[&day], code)
    }

    pub(super) fn date_trunc(&mut self, period: &str, time: &Value) -> Result<Value> {
        let units = units_a_day(&time.data_type)?;
        if units == 1 {
            return not_impl_err!("date_trunc of a date is not supported");
        }
        let (day, _) = self.split(time)?;
        let floor = |step: i64| format!("i128({time}) - floor_mod<i64>({time}, {step})");
        let start = |months: i32| format!("i128(start_of_period({day}, {months})) * {units}");
        let code = match period {
            "year" => start(12),
            "quarter" => start(3),
            "month" => start(1),
            "week" => format!("i128({day} - days_since_monday({day})) * {units}"),
            "day" => floor(units),
            "hour" => floor(units / 24),
            "minute" => floor(units / 1440),
            "second" => floor(units / DAY_SECONDS),
            _ => return not_impl_err!("date_trunc to a '{period}' is not supported"),
        };
        // The host works in nanoseconds, which span the years 1678 to 2261.
        let code = format!("unless(absolute({day}) > 106000, {code}, fault)");
        self.time(&time.data_type, &day, code)
    }

    /// `time` plus or minus a literal interval.
    pub(super) fn shift(&mut self, time: &Value, by: &ScalarValue, is_back: bool) -> Result<Value> {
        let units = units_a_day(&time.data_type)?;
        let unit_nanos = DAY_SECONDS * SECOND_NANOS / units;
        let parts = match by {
            ScalarValue::IntervalMonthDayNano(Some(by)) if by.nanoseconds % unit_nanos == 0 => [
                by.months.into(),
                by.days.into(),
                by.nanoseconds / unit_nanos,
            ],
            _ => return not_impl_err!("adding {by} to a {} is not supported", time.data_type),
        };
        let sign = if is_back { "-" } else { "" };
        let [months, days, rest] = parts.map(|part| self.literal(&ScalarValue::from(part)));
        let (months, days, rest) = (months?, days?, rest?);
        let (day, within) = self.split(time)?;
        let code = format!(
            "i128(shift_day({day}, {sign}{months}, {sign}{days}, fault)) * {units} \
             + {within} + {sign}i128({rest})"
        );
        let shifted = self.time(&time.data_type, &day, code)?;
        // The result too must be a time that the host knows.
        self.split(&shifted)?;
        Ok(shifted)
    }
}
