//! Writes the functions of dates, and of timestamps whose zone, if any, has a fixed offset.

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::{Result, ScalarValue, not_impl_err};

use super::writer::{Value, Writer};

const DAY_SECONDS: i64 = 86_400;
const SECOND_NANOS: i64 = 1_000_000_000;

/// A date's or timestamp's units in a day.
fn units_a_day(data_type: &DataType) -> Result<i64> {
    Ok(match data_type {
        DataType::Date32 => 1,
        DataType::Timestamp(TimeUnit::Second, _) => DAY_SECONDS,
        DataType::Timestamp(TimeUnit::Millisecond, _) => DAY_SECONDS * 1_000,
        DataType::Timestamp(TimeUnit::Microsecond, _) => DAY_SECONDS * 1_000_000,
        DataType::Timestamp(TimeUnit::Nanosecond, _) => DAY_SECONDS * SECOND_NANOS,
        other => return not_impl_err!("calendar functions of {other} are not supported"),
    })
}

/// The seconds by which `zone` is ahead of UTC.
fn fixed_offset(zone: &str) -> Result<i64> {
    let zoned = DataType::Timestamp(TimeUnit::Second, Some(zone.into()));
    let is_fixed = zone.starts_with(['+', '-']) || ["UTC", "Etc/UTC", "GMT"].contains(&zone);
    match ScalarValue::TimestampSecond(Some(0), None).cast_to(&zoned) {
        Ok(ScalarValue::TimestampSecond(Some(midnight), _)) if is_fixed => Ok(-midnight),
        _ => not_impl_err!("the time zone {zone} has no fixed offset"),
    }
}

impl Writer<'_> {
    /// What a clock in its zone shows at `time`.
    fn local(&mut self, time: &Value) -> Result<Value> {
        match &time.data_type {
            DataType::Timestamp(unit, Some(zone)) => {
                self.later(time, fixed_offset(zone)?, &DataType::Timestamp(*unit, None))
            }
            _ => Ok(time.clone()),
        }
    }

    /// The time of type `to` at which a clock in its zone shows `local`.
    fn zoned(&mut self, local: Value, to: &DataType) -> Result<Value> {
        match to {
            DataType::Timestamp(_, Some(zone)) => self.later(&local, -fixed_offset(zone)?, to),
            _ => Ok(local),
        }
    }

    fn later(&mut self, time: &Value, seconds: i64, to: &DataType) -> Result<Value> {
        let by = self.literal(&(seconds * (units_a_day(to)? / DAY_SECONDS)).into())?;
        self.time(to, time, format!("i128({time}) + {by}"))
    }

    /// The day that `time` is in, and source for the units since its start.
    fn split(&mut self, time: &Value) -> Result<(Value, String)> {
        let units = units_a_day(&time.data_type)?;
        let day = format!("known_day(floor_div<i64>({time}, {units}), fault)");
        let day = self.apply(&DataType::Date32, &[time], day)?;
        Ok((day, format!("floor_mod<i64>({time}, {units})")))
    }

    /// The value of type `to` that the 128-bit `code` gives.
    fn time(&mut self, to: &DataType, operand: &Value, code: String) -> Result<Value> {
        self.apply(to, &[operand], format!("as_time({code}, fault)"))
    }

    pub(super) fn cast_time(&mut self, time: &Value, to: &DataType) -> Result<Value> {
        let DataType::Timestamp(_, zone) = to else {
            let local = self.local(time)?;
            return Ok(self.split(&local)?.0);
        };
        let (old, new) = (units_a_day(&time.data_type)?, units_a_day(to)?);
        let scaled = match new > old {
            true => self.time(to, time, format!("i128({time}) * {}", new / old))?,
            false => self.apply(to, &[time], format!("{time} / {}", old / new))?,
        };
        if zone.is_none() || matches!(time.data_type, DataType::Timestamp(_, Some(_))) {
            return Ok(scaled);
        }
        // The host adjusts only the times that it knows.
        self.split(&scaled)?;
        self.zoned(scaled, to)
    }

    pub(super) fn date_part(&mut self, part: &str, time: &Value, to: &DataType) -> Result<Value> {
        let units = units_a_day(&time.data_type)?;
        if part == "epoch" {
            let code = match units {
                1 => format!("f64({time}) * {DAY_SECONDS}"),
                _ => format!("f64({time}) / {}", units / DAY_SECONDS),
            };
            return self.apply(to, &[time], code);
        }
        let local = self.local(time)?;
        let (day, within) = self.split(&local)?;
        let nanos = format!("{within} * {}", DAY_SECONDS * SECOND_NANOS / units);
        let of_minute = |unit: i64| format!("{nanos} % {} / {unit}", 60 * SECOND_NANOS);
        let thursday = format!("thursday_of_week({day})");
        let code = match part {
            "year" => format!("floor_div(date_of({day}).month, 12)"),
            "isoyear" => format!("floor_div(date_of({thursday}).month, 12)"),
            "quarter" => format!("floor_mod(date_of({day}).month, 12) / 3 + 1"),
            "month" => format!("floor_mod(date_of({day}).month, 12) + 1"),
            "week" => format!("({thursday} - start_of_period({thursday}, 12)) / 7 + 1"),
            "day" => format!("date_of({day}).day + 1"),
            "doy" => format!("{day} - start_of_period({day}, 12) + 1"),
            "dow" => format!("(days_since_monday({day}) + 1) % 7"),
            "isodow" => format!("days_since_monday({day}) + 1"),
            "hour" => format!("{within} * 24 / {units}"),
            "minute" => format!("{within} * 1440 / {units} % 60"),
            "second" => of_minute(SECOND_NANOS),
            "millisecond" => of_minute(1_000_000),
            "microsecond" => of_minute(1_000),
            "nanosecond" => of_minute(1),
            _ => return not_impl_err!("the date part '{part}' is not supported"),
        };
        self.apply(to, &[&day], code)
    }

    /// With a literal stride that has no months, and a literal origin if any.
    pub(super) fn date_bin(
        &mut self,
        stride: Option<&ScalarValue>,
        time: &Value,
        origin: Option<Option<&ScalarValue>>,
    ) -> Result<Value> {
        let stride = match stride {
            Some(ScalarValue::IntervalMonthDayNano(Some(by))) if by.months == 0 => {
                let days = i64::from(by.days).checked_mul(DAY_SECONDS * SECOND_NANOS);
                days.and_then(|days| days.checked_add(by.nanoseconds))
            }
            _ => None,
        };
        let origin = match origin {
            None => Some(0),
            Some(Some(ScalarValue::TimestampNanosecond(origin, _))) => *origin,
            Some(_) => None,
        };
        let (Some(stride @ 1..), Some(origin)) = (stride, origin) else {
            return not_impl_err!(
                "date_bin is supported only with a literal stride of fixed length"
            );
        };
        let (stride, origin) = (self.literal(&stride.into())?, self.literal(&origin.into())?);
        let nanos = DAY_SECONDS * SECOND_NANOS / units_a_day(&time.data_type)?;
        let code =
            format!("start_of_bin(i128({time}) * {nanos}, {stride}, {origin}, fault) / {nanos}");
        self.apply(&time.data_type, &[time], code)
    }

    pub(super) fn date_trunc(&mut self, period: &str, zoned: &Value) -> Result<Value> {
        let units = units_a_day(&zoned.data_type)?;
        if units == 1 {
            return not_impl_err!("date_trunc of a date is not supported");
        }
        let time = &self.local(zoned)?;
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
        let start = self.time(&time.data_type, &day, code)?;
        self.zoned(start, &zoned.data_type)
    }

    /// `time` plus or minus a literal interval.
    pub(super) fn shift(
        &mut self,
        zoned: &Value,
        by: &ScalarValue,
        is_back: bool,
    ) -> Result<Value> {
        let time = &self.local(zoned)?;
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
        self.zoned(shifted, &zoned.data_type)
    }
}
