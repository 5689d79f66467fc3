//! Drops from a scan's batches the rows that a join above will find no match for, before any operator
//! in between works on them. Which scans may is DataFusion's decision: those that it gave the join's
//! dynamic filter.

use std::sync::{Arc, Weak};

use datafusion::common::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{PhysicalExpr, split_conjunction};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::MetricBuilder;
use itertools::Itertools;

use super::operator::{Run, non_empty};
use super::{DeviceBatchStream, GpuScanExec};
use crate::array::{DeviceBatch, plain_type};
use crate::compute::dictionary::flatten;
use crate::compute::group::Index;
use crate::compute::select::RowList;
use crate::device::Stream;

/// A batch's first rows show whether it is worth sifting.
const SAMPLE_ROWS: usize = 1 << 16;

/// The keys of a join's build side.
#[derive(Clone)]
pub(crate) struct Sieve {
    /// That of the join's dynamic filter.
    pub(super) id: u64,
    pub(super) index: Weak<Index>,
}

/// `batches`, which are `plan`'s, through those of `sieves` that are meant for it.
pub(super) fn sift(
    run: &Run,
    plan: &dyn ExecutionPlan,
    batches: DeviceBatchStream,
    sieves: &[Sieve],
) -> DeviceBatchStream {
    let Some(scan) = plan.downcast_ref::<GpuScanExec>() else {
        return batches;
    };
    let fitting = sieves.iter().filter_map(|sieve| sieve.fit(scan));
    let fitting = fitting.collect_vec();
    if fitting.is_empty() {
        return batches;
    }
    let dropped = MetricBuilder::new(scan.metrics_set()).global_counter("rows_sifted_out");
    non_empty(run.map(batches, move |_, stream, mut batch| {
        let rows = batch.num_rows();
        for (index, keys) in &fitting {
            batch = sift_batch(stream, batch, index, keys)?;
        }
        dropped.add(rows - batch.num_rows());
        Ok(batch)
    }))
}

impl Sieve {
    /// The index, and where its keys are in the output of `scan`, if they are there as they are.
    fn fit(&self, scan: &GpuScanExec) -> Option<(Arc<Index>, Vec<usize>)> {
        let config = scan.scan().config();
        let (predicate, outputs) = (
            config.file_source.filter()?,
            config.file_source.projection()?,
        );
        let mut terms = split_conjunction(&predicate).into_iter();
        let filter = terms.find(|term| term.expression_id() == Some(self.id))?;
        let name =
            |expr: &Arc<dyn PhysicalExpr>| Some(expr.downcast_ref::<Column>()?.name().to_owned());
        let keys = filter.children().into_iter().map(|key| {
            let key = name(key)?;
            (outputs.iter()).position(|output| name(&output.expr).is_some_and(|own| own == key))
        });
        let (keys, index) = (keys.collect::<Option<Vec<_>>>()?, self.index.upgrade()?);
        let schema = scan.schema();
        let types = keys.iter().map(|key| schema.field(*key).data_type());
        // A join's floats have had their zeros made alike.
        let types = types.filter(|it| !plain_type(it).is_floating());
        let fits = config.limit.is_none() && index.key_types().eq(types);
        fits.then_some((index, keys))
    }
}

fn sift_batch(
    stream: &Stream,
    batch: DeviceBatch,
    index: &Index,
    keys: &[usize],
) -> Result<DeviceBatch> {
    // `None` if most of them match, since moving those would cost more than it saves.
    let few_matches = |rows: usize| -> Result<Option<RowList>> {
        let keys = batch.project(keys)?.slice(0, rows);
        let keys = keys.columns().iter().map(|key| flatten(stream, key));
        let found = index.find(stream, &keys.try_collect::<_, Vec<_>, _>()?, rows, false)?;
        let matches = RowList::select(stream, &found.mask, true)?;
        Ok(Some(matches).filter(|matches| matches.len() <= rows / 2))
    };
    let rows = batch.num_rows();
    if rows == 0 || rows > 16 * SAMPLE_ROWS && few_matches(SAMPLE_ROWS)?.is_none() {
        return Ok(batch);
    }
    match few_matches(rows)? {
        Some(matches) => matches.take(stream, &batch),
        None => Ok(batch),
    }
}
