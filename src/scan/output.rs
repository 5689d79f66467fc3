//! Turns a file's decoded columns into the scan's output: row numbers, exact filter, projection.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::utils::reassign_expr_columns;
use datafusion::physical_expr::{PhysicalExpr, split_conjunction};
use datafusion::physical_plan::filter::batch_filter;
use datafusion::physical_plan::metrics::Count;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;

use crate::array::DeviceBatch;
use crate::compute::expr::Program;
use crate::device::Stream;
use crate::format::Format;
pub use crate::format::HostBatches;
use crate::format::selection::Selection;

/// What is computed from one file's decoded columns.
#[derive(Clone)]
pub struct Output {
    /// The decoded columns, then any columns of row numbers.
    input: SchemaRef,
    /// Applied in turn, so that none meets a row that an earlier one dropped.
    filters: Arc<[Arc<dyn PhysicalExpr>]>,
    columns: Arc<[Arc<dyn PhysicalExpr>]>,
    schema: SchemaRef,
}

impl Output {
    /// Binds `projection` and `filter` to the columns of `input`, by name.
    pub fn try_new(
        projection: ProjectionExprs,
        filter: Option<Arc<dyn PhysicalExpr>>,
        input: SchemaRef,
        schema: SchemaRef,
    ) -> Result<Self> {
        let names = input.fields().iter().map(|field| field.name().as_str());
        let places: HashMap<_, _> = names.enumerate().rev().map(|(at, it)| (it, at)).collect();
        // DataFusion searches the schema for each column, which is slow for thousands of them.
        let bind = |expr: Arc<dyn PhysicalExpr>| {
            let name = expr.downcast_ref::<Column>().map(Column::name);
            match name.and_then(|name| places.get_key_value(name)) {
                Some((name, at)) => Ok(Arc::new(Column::new(name, *at)) as _),
                None => reassign_expr_columns(expr, &input),
            }
        };
        let filters = filter.iter().flat_map(split_conjunction).cloned();
        let filters = filters.map(bind).try_collect()?;
        let columns = projection.expr_iter().map(bind).try_collect()?;
        Ok(Self {
            filters,
            columns,
            input,
            schema,
        })
    }

    /// The output for `decoded`, which are the rows of `selection`.
    pub fn apply(&self, selection: &Selection<impl Format>, decoded: HostBatches) -> HostBatches {
        let this = self.clone();
        let is_numbered = self.input.fields().len() > selection.schema().fields().len();
        let mut numbers = is_numbered.then(|| selection.row_numbers());
        let output = decoded.map(move |batch| match &mut numbers {
            Some(numbers) => this.evaluate(this.number(batch?, numbers)?),
            None => this.evaluate(batch?),
        });
        let output = output.try_filter(|batch| std::future::ready(batch.num_rows() > 0));
        output.boxed()
    }

    /// The decoded columns that make up the output, if nothing has to be computed.
    pub fn as_columns(&self) -> Option<Vec<usize>> {
        let columns = self.without_idle_casts()?.into_iter();
        columns
            .map(|expr| Some(expr.downcast_ref::<Column>()?.index()))
            .collect()
    }

    /// The output for `decoded` where there is no filter, if the device can compute it.
    pub fn on_device(
        &self,
        decoded: &DeviceBatch,
    ) -> Option<impl Future<Output = Result<DeviceBatch>> + use<>> {
        let program = Program::try_new(self.without_idle_casts()?, &self.input).ok()?;
        let (device, decoded) = (Arc::clone(decoded.device()), decoded.clone());
        let schema = Arc::clone(&self.schema);
        let job = move |stream: &Stream| {
            let columns = program.evaluate(stream, &decoded, &Count::new())?;
            DeviceBatch::try_new(
                Arc::clone(stream.device()),
                schema,
                columns,
                decoded.num_rows(),
            )
        };
        Some(async move { device.run(job).await })
    }

    /// The columns' expressions, if they are sure to fit the schema. The adapter also casts where only
    /// a field's metadata or nullability differs.
    fn without_idle_casts(&self) -> Option<Vec<Arc<dyn PhysicalExpr>>> {
        let outputs = self.columns.iter().zip(self.schema.fields());
        let columns = outputs.map(|(expr, field)| {
            let has_type = |expr: &&Arc<dyn PhysicalExpr>| {
                expr.data_type(&self.input)
                    .is_ok_and(|own| own == *field.data_type())
            };
            let uncast = expr.downcast_ref::<CastExpr>().map_or(expr, CastExpr::expr);
            let fits = field.is_nullable() || !uncast.nullable(&self.input).ok()?;
            [uncast, expr]
                .into_iter()
                .find(has_type)
                .filter(|_| fits)
                .cloned()
        });
        columns.collect()
    }

    fn number(
        &self,
        batch: RecordBatch,
        numbers: impl Iterator<Item = usize>,
    ) -> Result<RecordBatch> {
        let (_, mut columns, rows) = batch.into_parts();
        let numbers = Int64Array::from_iter_values(numbers.take(rows).map(|row| row as i64));
        columns.resize(self.input.fields().len(), Arc::new(numbers));
        Ok(RecordBatch::try_new(Arc::clone(&self.input), columns)?)
    }

    fn evaluate(&self, mut batch: RecordBatch) -> Result<RecordBatch> {
        for filter in self.filters.iter() {
            batch = batch_filter(&batch, filter)?;
        }
        let rows = batch.num_rows();
        let columns = self.columns.iter();
        let columns = columns.map(|expr| expr.evaluate(&batch)?.into_array_of_size(rows));
        let columns: Vec<ArrayRef> = columns.try_collect()?;
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let batch = RecordBatch::try_new_with_options(Arc::clone(&self.schema), columns, &options);
        Ok(batch?)
    }
}

/// The first `limit` rows of `batches`, which are not polled for more.
pub fn take_rows(batches: HostBatches, limit: Option<usize>) -> HostBatches {
    let Some(limit) = limit else {
        return batches;
    };
    let taken = futures::stream::try_unfold((batches, limit), async |(mut batches, wanted)| {
        if wanted == 0 {
            return Ok(None);
        }
        Ok(batches.try_next().await?.map(|batch| {
            let rows = batch.num_rows().min(wanted);
            (batch.slice(0, rows), (batches, wanted - rows))
        }))
    });
    taken.boxed()
}
