//! Keeps the values that `DISTINCT` aggregates have seen, as further keys of the groups.
//!
//! Each argument has rows of its own, so that the state grows with the sum of their distinct values
//! and not with the product. The other aggregates ride on the first one's rows.
//!
//! ```text
//! key │ a    b    │ sum(c)
//!  1  │ 10   null │ 7
//!  1  │ 11   null │ 2
//!  1  │ null 'x'  │ null
//! ```

use datafusion::common::Result;
use itertools::Itertools;

use super::by_group;
use crate::array::{DeviceArray, DeviceBatch};
use crate::compute::concat::concat;
use crate::compute::reduce::Reducer;
use crate::compute::values::null_array;
use crate::device::Stream;

/// The `keys`, the `arguments` and the reductions. No group has a value of an argument twice.
pub(super) fn by_distinct_values(
    stream: &Stream,
    keys: &[DeviceArray],
    arguments: &[DeviceArray],
    reducers: &[(Reducer, Option<&DeviceArray>)],
    rows: usize,
) -> Result<DeviceBatch> {
    if arguments.len() <= 1 {
        return by_group(stream, &[keys, arguments].concat(), reducers, rows);
    }
    let with = |index: usize| [keys, &arguments[index..=index]].concat();
    let first = by_group(stream, &with(0), reducers, rows)?;
    let reductions = &first.columns()[keys.len() + 1..];
    let mut parts = Vec::new();
    for index in 0..arguments.len() {
        let part = match index {
            0 => first.clone(),
            _ => by_group(stream, &with(index), &[], rows)?,
        };
        let nulls = |like: &DeviceArray| null_array(stream, &like.data_type, part.num_rows());
        let (own_keys, own) = part.columns().split_at(keys.len());
        let values = arguments
            .iter()
            .enumerate()
            .map(|(at, like)| match at == index {
                true => Ok(own[0].clone()),
                false => nulls(like),
            });
        let results = reductions.iter().map(|result| match index {
            0 => Ok(result.clone()),
            _ => nulls(result),
        });
        let columns = own_keys
            .iter()
            .cloned()
            .map(Ok)
            .chain(values)
            .chain(results);
        parts.push(DeviceBatch::unnamed(
            stream,
            columns.try_collect()?,
            part.num_rows(),
        )?);
    }
    concat(stream, &parts[0].schema(), &parts)
}
