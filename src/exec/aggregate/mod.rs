//! `GpuAggregateExec`: DataFusion's partial aggregate, exchange and final aggregate in one.
//!
//! ```text
//! each batch ──► keys, arguments ──► groups ──► reductions ─┐
//!     ┌─────────────────────────────────────────────────────┘
//!     └► all together ──► groups ──► reductions ──► the functions' results
//! ```
//!
//! Grouping sets are reduced from the groups of all their keys, and then put together in the same way.

mod distinct;
mod functions;
mod sets;

use std::future::ready;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::compute::concat_batches;
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::aggregates::AggregateExec;
use futures::{StreamExt, TryFutureExt, stream};
use itertools::{Itertools, izip};

use self::distinct::by_distinct_values;
use self::functions::{Outcome, Reductions, Source};
use self::sets::GroupingSet;
use super::DeviceBatchStream;
use super::operator::{Flow, Operator, Run, non_empty};
use super::spill::{Held, State};
use crate::array::{DeviceArray, DeviceBatch, Layout};
use crate::compute::concat::{self, concat, detach};
use crate::compute::expr::{Program, as_key};
use crate::compute::group::{self, Groups};
use crate::compute::reduce::{self, Reducer, reduce};
use crate::compute::select;
use crate::device::{Module, Stream};

pub(crate) struct Aggregate {
    /// With grouping sets, the last is a set's id.
    keys: Vec<Arc<dyn PhysicalExpr>>,
    sets: Vec<GroupingSet>,
    functions: Vec<Arc<AggregateFunctionExpr>>,
    /// The keys, the arguments whose distinct values are wanted, and the other arguments.
    inputs: Program,
    /// How many of the inputs a partial result is grouped by: all but the other arguments.
    partial_keys: usize,
    reducers: Vec<(Reducer, Source)>,
    outcomes: Vec<Outcome>,
    /// The keys, and then the outcomes.
    reduced: SchemaRef,
    outputs: Program,
}

impl Aggregate {
    /// The whole aggregation of which `first` is the step that reads the rows.
    pub(crate) fn try_new(first: &AggregateExec) -> Result<Self> {
        let (input, group_by) = (first.input().schema(), first.group_expr());
        let (mut keys, sets) = (group_by.input_exprs(), GroupingSet::all_of(group_by)?);
        keys.extend(sets.first().map(|set| Arc::clone(&set.id)));
        let mut inputs: Vec<_> = keys.iter().map(|key| as_key(key, &input)).try_collect()?;
        let field =
            |key: &Arc<dyn PhysicalExpr>| key.data_type(&input).map(|t| Field::new("", t, true));
        let mut reductions = Reductions::new(&input, keys.iter().map(field).try_collect()?);
        let mut outputs = (0..keys.len())
            .map(|key| Arc::new(Column::new("", key)) as _)
            .collect_vec();
        for (function, filter) in izip!(first.aggr_expr(), first.filter_expr()) {
            outputs.push(reductions.add(function, filter.as_ref())?);
        }
        inputs.extend(reductions.distinct);
        let partial_keys = inputs.len();
        inputs.extend(reductions.arguments);
        let reduced = Arc::new(Schema::new(reductions.fields));
        Ok(Self {
            keys,
            sets,
            functions: first.aggr_expr().to_vec(),
            inputs: Program::try_new(inputs, &input)?,
            partial_keys,
            reducers: reductions.all,
            outcomes: reductions.outcomes,
            outputs: Program::try_new(outputs, &reduced)?,
            reduced,
        })
    }

    /// The reductions that a partial result has, each with the place of its argument in the inputs.
    fn partial_reducers(&self) -> impl Iterator<Item = (Reducer, Option<usize>)> {
        (self.reducers.iter()).filter_map(|&(reducer, source)| match source {
            Source::Rows => Some((reducer, None)),
            Source::All(at) => Some((reducer, Some(self.partial_keys + at))),
            Source::Distinct(_) => None,
        })
    }

    fn reduce_rows(&self, run: &Run, stream: &Stream, batch: &DeviceBatch) -> Result<DeviceBatch> {
        let inputs = self.inputs.evaluate(stream, batch, &run.on_host)?;
        let reducers = self.partial_reducers();
        let reducers = reducers.map(|(reducer, place)| (reducer, place.map(|at| &inputs[at])));
        let (keys, distinct) = inputs[..self.partial_keys].split_at(self.keys.len());
        let (reducers, rows) = (reducers.collect_vec(), batch.num_rows());
        by_distinct_values(stream, keys, distinct, &reducers, rows)
    }

    /// The `groups` of all the keys, reduced for each grouping set.
    fn reduce_sets(&self, stream: &Stream, groups: &DeviceBatch) -> Result<DeviceBatch> {
        let of_set = |set: &GroupingSet| match set.rekey(stream, groups)? {
            rekeyed if set.has_every_key() => Ok(rekeyed),
            rekeyed => self.reduce_again(stream, &rekeyed),
        };
        let sets = self.sets.iter().map(|set| stream.scope(|| of_set(set)));
        concat(
            stream,
            &groups.schema(),
            &sets.try_collect::<_, Vec<_>, _>()?,
        )
    }

    fn reduce_again(&self, stream: &Stream, parts: &DeviceBatch) -> Result<DeviceBatch> {
        let (keys, results) = parts.columns().split_at(self.partial_keys);
        let reducers = izip!(self.partial_reducers(), results);
        let reducers = reducers.map(|((reducer, _), column)| (reducer.merger(), Some(column)));
        by_group(stream, keys, &reducers.collect_vec(), parts.num_rows())
    }

    /// The keys and all the reductions, from a partial result that has all the rows of its groups.
    fn reduce_distinct(&self, stream: &Stream, partial: &DeviceBatch) -> Result<DeviceBatch> {
        if self.partial_keys == self.keys.len() {
            return Ok(partial.clone());
        }
        let (keys, distinct) = partial.columns().split_at(self.keys.len());
        let mut results = partial.columns()[self.partial_keys..].iter();
        let reducers = self.reducers.iter().map(|&(reducer, source)| match source {
            Source::Distinct(at) => (reducer, Some(&distinct[at])),
            _ => (reducer.merger(), results.next()),
        });
        by_group(stream, keys, &reducers.collect_vec(), partial.num_rows())
    }

    fn finish(&self, run: &Run, stream: &Stream, partial: &DeviceBatch) -> Result<DeviceBatch> {
        let groups = self.reduce_distinct(stream, partial)?;
        let (keys, results) = groups.columns().split_at(self.keys.len());
        let (mut columns, rows) = (keys.to_vec(), groups.num_rows());
        for outcome in &self.outcomes {
            columns.push(match outcome {
                Outcome::Reduced(at) => results[*at].clone(),
                Outcome::Finished(finisher, places) => {
                    let operands = places.iter().map(|at| results[*at].clone());
                    finisher.apply(stream, &operands.collect_vec())?
                }
            });
        }
        let (device, schema) = (Arc::clone(stream.device()), Arc::clone(&self.reduced));
        let reduced = DeviceBatch::try_new(device, schema, columns, rows)?;
        let mut outputs = self.outputs.evaluate(stream, &reduced, &run.on_host)?;
        for (column, field) in izip!(&mut outputs, run.schema.fields()) {
            // A sum is declared with more digits than its terms, in the same bytes.
            if column.data_type.is_decimal() {
                column.data_type = field.data_type().clone();
            }
        }
        run.output(outputs, rows)
    }

    /// What no rows give: one if there are no keys, and one for each grouping set without any.
    fn of_nothing(&self, run: &Run, stream: &Stream) -> Result<DeviceBatch> {
        let totals = self.sets.iter().filter_map(GroupingSet::keys_of_total);
        let row = |keys: &[ArrayRef]| {
            let results = izip!(&self.functions, &run.schema.fields()[keys.len()..])
                .map(|(function, field)| function.default_value(field.data_type())?.to_array());
            let columns = keys.iter().cloned().map(Ok).chain(results).try_collect()?;
            let options = RecordBatchOptions::new().with_row_count(Some(1));
            let schema = Arc::clone(&run.schema);
            Result::<_>::Ok(RecordBatch::try_new_with_options(
                schema, columns, &options,
            )?)
        };
        let rows = totals.chain(self.keys.is_empty().then_some(&[][..]));
        let rows: Vec<_> = rows.map(row).try_collect()?;
        DeviceBatch::upload_on(stream, &concat_batches(&run.schema, &rows)?)
    }

    async fn hold(self: &Arc<Self>, run: &Run, parts: DeviceBatchStream) -> Result<Held> {
        let (this, keys) = (Arc::clone(self), self.keys.len());
        let mut state =
            State::new(run).shrunk_by(move |_, stream, parts| this.reduce_again(stream, &parts));
        if keys > 0 {
            state = state.with_keys(move |_, _, parts| Ok(parts.columns()[..keys].to_vec()));
        }
        state.hold(parts).await
    }

    async fn aggregate(self: Arc<Self>, run: Run) -> Result<DeviceBatchStream> {
        let this = Arc::clone(&self);
        let parts = run.map(run.all_partitions(0)?, move |run, stream, batch| {
            this.reduce_rows(run, stream, &batch)
        });
        let mut held = self.hold(&run, parts).await?;
        if !self.sets.is_empty() {
            let as_they_are = |groups, _| ready(Ok(stream::iter(groups).map(Ok).boxed()));
            let (groups, this) = (held.in_turns(None, as_they_are).await?, Arc::clone(&self));
            let sets = run.map(groups, move |_, stream, all| this.reduce_sets(stream, &all));
            held = self.hold(&run, sets).await?;
        }
        if held.is_empty() {
            let totals = run.job(move |run, stream| self.of_nothing(run, stream));
            return Ok(non_empty(stream::once(totals).boxed()));
        }
        let finish = move |parts, _| Arc::clone(&self).finish_all(run.clone(), parts);
        held.in_turns(None, finish).await
    }

    /// The output for a partial result, if there is one, that has all the rows of its groups.
    async fn finish_all(
        self: Arc<Self>,
        run: Run,
        mut parts: Vec<DeviceBatch>,
    ) -> Result<DeviceBatchStream> {
        let Some(all) = parts.pop() else {
            return Ok(stream::empty().boxed());
        };
        let groups = (run.job(move |run, stream| self.finish(run, stream, &all))).await?;
        Ok(stream::iter([Ok(groups)]).boxed())
    }
}

/// A row for each group, with its keys and its reductions, that holds on to none of the input.
fn by_group(
    stream: &Stream,
    keys: &[DeviceArray],
    reducers: &[(Reducer, Option<&DeviceArray>)],
    rows: usize,
) -> Result<DeviceBatch> {
    let groups = (!keys.is_empty())
        .then(|| Groups::try_new(stream, keys, rows))
        .transpose()?;
    let (mut columns, count) = match &groups {
        Some(groups) => (groups.first_rows.take_arrays(stream, keys)?, groups.len()),
        None => (Vec::new(), 1),
    };
    columns.extend(reduce(stream, reducers, rows, groups.as_ref())?);
    let has_text = |column: &DeviceArray| {
        matches!(column.layout, Layout::Strings { .. } | Layout::Views { .. })
    };
    let is_shared = count == rows || columns.iter().any(has_text);
    let batch = DeviceBatch::unnamed(stream, columns, count)?;
    match is_shared {
        true => detach(stream, &batch),
        false => Ok(batch),
    }
}

impl Operator for Aggregate {
    fn name(&self) -> &'static str {
        "GpuAggregateExec"
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let mut functions = self.functions.iter().map(|function| function.name());
        let keys = &self.keys[..self.keys.len() - self.sets.len().min(1)];
        let mut details = vec![
            ("gby", format!("[{}]", keys.iter().join(", "))),
            ("aggr", format!("[{}]", functions.join(", "))),
        ];
        details.extend((self.sets.first()).map(|_| ("sets", self.sets.len().to_string())));
        details
    }

    fn flow(&self) -> Flow {
        Flow::Holding
    }

    fn modules(&self) -> Vec<&'static Module> {
        let fixed = [&concat::MODULE, &reduce::MODULE, &reduce::FINISH_MODULE];
        let generated = self
            .inputs
            .module()
            .into_iter()
            .chain(self.outputs.module())
            .chain(self.sets.first().and_then(GroupingSet::module));
        (select::MODULES
            .into_iter()
            .chain(group::MODULES)
            .chain(fixed)
            .chain(generated))
        .collect()
    }

    fn execute(self: Arc<Self>, run: Run) -> Result<DeviceBatchStream> {
        Ok(self.aggregate(run).try_flatten_stream().boxed())
    }
}
