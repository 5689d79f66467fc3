//! `GpuAggregateExec`: DataFusion's partial aggregate, exchange and final aggregate in one.
//!
//! ```text
//! each batch ──► keys, arguments ──► groups ──► reductions ─┐
//!     ┌─────────────────────────────────────────────────────┘
//!     └► all together ──► groups ──► reductions ──► the functions' results
//! ```

mod functions;

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::{Result, not_impl_err};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::aggregates::AggregateExec;
use futures::{StreamExt, TryFutureExt, stream};
use itertools::{Itertools, izip};

use self::functions::Reductions;
use super::DeviceBatchStream;
use super::operator::{Flow, Operator, Run};
use crate::array::{DeviceArray, DeviceBatch, Layout};
use crate::compute::concat::{self, detach};
use crate::compute::expr::{Program, as_key};
use crate::compute::group::{self, Groups};
use crate::compute::reduce::{self, Reducer, reduce, round_float_sums};
use crate::compute::select;
use crate::device::{Module, Stream};

pub(crate) struct Aggregate {
    keys: Vec<Arc<dyn PhysicalExpr>>,
    functions: Vec<Arc<AggregateFunctionExpr>>,
    /// The keys, and then the reductions' arguments.
    inputs: Program,
    /// Each with the place of its argument among the inputs.
    reducers: Vec<(Reducer, Option<usize>)>,
    /// The keys, and then the reductions' results.
    reduced: SchemaRef,
    outputs: Program,
}

impl Aggregate {
    /// The whole aggregation of which `first` is the step that reads the rows.
    pub(crate) fn try_new(first: &AggregateExec) -> Result<Self> {
        let (input, group_by) = (first.input().schema(), first.group_expr());
        if group_by.has_grouping_set() {
            return not_impl_err!("grouping sets are not supported");
        }
        let keys = group_by.input_exprs();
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
        let reducers = reductions.all.into_iter().map(|(reducer, argument)| {
            let place = argument.as_ref().map(|_| inputs.len());
            inputs.extend(argument);
            (reducer, place)
        });
        let reducers = reducers.collect();
        let reduced = Arc::new(Schema::new(reductions.results));
        Ok(Self {
            keys,
            functions: first.aggr_expr().to_vec(),
            inputs: Program::try_new(inputs, &input)?,
            reducers,
            outputs: Program::try_new(outputs, &reduced)?,
            reduced,
        })
    }

    fn reduce_rows(&self, run: &Run, stream: &Stream, batch: &DeviceBatch) -> Result<DeviceBatch> {
        let inputs = self.inputs.evaluate(stream, batch, &run.on_host)?;
        let reducers = self.reducers.iter();
        let reducers = reducers.map(|(reducer, place)| (*reducer, place.map(|at| &inputs[at])));
        let keys = &inputs[..self.keys.len()];
        by_group(stream, keys, &reducers.collect_vec(), batch.num_rows())
    }

    fn reduce_again(&self, stream: &Stream, parts: &DeviceBatch) -> Result<DeviceBatch> {
        let (keys, results) = parts.columns().split_at(self.keys.len());
        let reducers = izip!(&self.reducers, results);
        let reducers = reducers.map(|((reducer, _), column)| (reducer.merger(), Some(column)));
        by_group(stream, keys, &reducers.collect_vec(), parts.num_rows())
    }

    fn finish(&self, run: &Run, stream: &Stream, groups: &DeviceBatch) -> Result<DeviceBatch> {
        let (mut columns, rows) = (groups.columns().to_vec(), groups.num_rows());
        for ((reducer, _), column) in izip!(&self.reducers, &mut columns[self.keys.len()..]) {
            if *reducer == Reducer::FloatSum {
                *column = round_float_sums(stream, column)?;
            }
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

    /// The one row that no rows give when there are no keys.
    fn of_nothing(&self, run: &Run, stream: &Stream) -> Result<DeviceBatch> {
        let columns = izip!(&self.functions, run.schema.fields())
            .map(|(function, field)| function.default_value(field.data_type())?.to_array());
        let options = RecordBatchOptions::new().with_row_count(Some(1));
        let schema = Arc::clone(&run.schema);
        let row = RecordBatch::try_new_with_options(schema, columns.try_collect()?, &options)?;
        DeviceBatch::upload_on(stream, &row)
    }

    async fn aggregate(self: Arc<Self>, run: Run) -> Result<Option<DeviceBatch>> {
        let (first, again) = (Arc::clone(&self), Arc::clone(&self));
        let parts = run.map(run.all_partitions(0)?, move |run, stream, batch| {
            first.reduce_rows(run, stream, &batch)
        });
        let merge = move |_: &Run, stream: &Stream, parts| again.reduce_again(stream, &parts);
        let groups = run.merge(parts, true, merge).await?;
        let finish = move |run: &Run, stream: &Stream| match groups {
            Some(groups) => self.finish(run, stream, &groups).map(Some),
            None if self.keys.is_empty() => self.of_nothing(run, stream).map(Some),
            None => Ok(None),
        };
        run.job(finish).await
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
    let has_text =
        |column: &DeviceArray| !matches!(column.layout, Layout::Bits(_) | Layout::Fixed { .. });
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
        vec![
            ("gby", format!("[{}]", self.keys.iter().join(", "))),
            ("aggr", format!("[{}]", functions.join(", "))),
        ]
    }

    fn flow(&self) -> Flow {
        Flow::Holding
    }

    fn modules(&self) -> Vec<&'static Module> {
        let fixed = [&concat::MODULE, &group::MODULE, &reduce::MODULE];
        let generated = self
            .inputs
            .module()
            .into_iter()
            .chain(self.outputs.module());
        (select::MODULES.into_iter().chain(fixed).chain(generated)).collect()
    }

    fn execute(self: Arc<Self>, run: Run) -> Result<DeviceBatchStream> {
        let batches = self
            .aggregate(run)
            .map_ok(|groups| stream::iter(groups.map(Ok)));
        Ok(batches.try_flatten_stream().boxed())
    }
}
