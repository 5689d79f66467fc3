//! Checks results against TPC-H's official answers, which are for scale factor 1.

use datafusion::common::ScalarValue;
use itertools::Itertools;
use tpchgen::q_and_a::answers_sf1::answer;

/// The line items at that scale.
pub const LINE_ITEMS: i64 = 6_001_215;

/// Whether `rows`, in the order in which query `number` gave them, are its answer.
pub fn is_official(number: usize, rows: &[Vec<ScalarValue>]) -> bool {
    let lines = answer(number as i32).unwrap_or_default().trim().lines();
    let expected = lines.skip(1).map(|line| line.split('|')).collect_vec();
    let is_row = |(row, fields): (&Vec<_>, std::str::Split<'_, char>)| {
        fields.clone().count() == row.len()
            && row
                .iter()
                .zip(fields)
                .all(|(value, field)| is_field(number, value, field))
    };
    expected.len() == rows.len() && rows.iter().zip(expected).all(is_row)
}

fn is_field(number: usize, value: &ScalarValue, field: &str) -> bool {
    let (text, field) = (value.to_string(), field.trim());
    let data_type = value.data_type();
    match (text.parse::<f64>(), field.parse::<f64>()) {
        // The answers are rounded to cents. Some were summed in less precision, which the
        // specification allows far more than this for.
        (Ok(ours), Ok(theirs)) if data_type.is_decimal() || data_type.is_floating() => {
            (ours - theirs).abs() <= 0.01 + 1e-6 * theirs.abs()
        }
        // The crate's copy of this answer has lost the last digits of its keys.
        _ if number == 11 => text.starts_with(field),
        _ => text.trim() == field,
    }
}
