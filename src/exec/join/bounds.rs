//! Tells the probe side's scans the range of the build side's keys, so that they can prune by it.

use std::sync::Arc;

use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::Operator::{GtEq, LtEq};
use datafusion::physical_expr::conjunction;
use datafusion::physical_expr::expressions::{BinaryExpr, DynamicFilterPhysicalExpr, lit};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::HashJoinExec;
use futures::FutureExt;
use futures::channel::oneshot::{self, Sender};
use futures::future::{self, OptionFuture};
use itertools::{Itertools, izip};

use super::{Expr, Join};
use crate::array::{DeviceArray, DeviceBatch};
use crate::compute::group::Index;
use crate::compute::reduce::{Reducer, reduce};
use crate::device::Stream;
use crate::exec::operator::Gate;
use crate::exec::sieve::Sieve;

/// The filter that `join` would have filled.
pub(super) fn filter_of(join: &HashJoinExec) -> Option<Arc<DynamicFilterPhysicalExpr>> {
    let filter: Arc<dyn std::any::Any + Send + Sync> = join.dynamic_expressions_produced().pop()?;
    filter.downcast().ok()
}

/// Clears what an earlier run of the plan left in the filter, and holds `gate` shut until the result
/// is dropped or sends a sieve.
pub(super) fn close(join: &Join, gate: &mut Option<Gate>) -> Result<Option<Sender<Sieve>>> {
    let Some(filter) = &join.dynamic_filter else {
        return Ok(None);
    };
    filter.update(lit(true))?;
    let (sender, dropped) = oneshot::channel();
    let both = future::join(OptionFuture::from(gate.take()), dropped);
    let sieves = both.map(|(earlier, own): (Option<Vec<_>>, Result<_, _>)| {
        own.into_iter().chain(earlier.unwrap_or_default()).collect()
    });
    *gate = Some(sieves.boxed().shared());
    Ok(Some(sender))
}

/// Sets the filter from the build side's `keys`.
pub(super) fn publish(
    join: &Join,
    stream: &Stream,
    keys: &[DeviceArray],
    index: &Index,
    rows: usize,
) -> Result<()> {
    let Some(filter) = &join.dynamic_filter else {
        return Ok(());
    };
    // The bounds of floats prove nothing to a scan.
    let bounded = izip!(&join.on, keys).filter(|(_, key)| !key.data_type.is_floating());
    let (mut reducers, mut comparisons) = (Vec::new(), Vec::new());
    for ((_, probe_key), key) in bounded {
        reducers.extend([(Reducer::Min, Some(key)), (Reducer::Max, Some(key))]);
        comparisons.extend([(probe_key, GtEq), (probe_key, LtEq)]);
    }
    let bounds = match index.known_bounds() {
        Some(bounds) => bounds,
        None => {
            let bounds = DeviceBatch::unnamed(stream, reduce(stream, &reducers, rows, None)?, 1)?;
            bounds.download_on(stream, 1)?[0].columns().to_vec()
        }
    };
    let terms = izip!(comparisons, &bounds).map(|((key, op), bound)| {
        let bound = ScalarValue::try_from_array(bound, 0);
        bound.map(|bound| Arc::new(BinaryExpr::new(Arc::clone(key), op, lit(bound))) as Expr)
    });
    // It is not marked complete, since the plan's next run changes it.
    filter.update(conjunction(terms.try_collect::<_, Vec<_>, _>()?))
}
