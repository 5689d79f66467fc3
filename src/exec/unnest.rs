//! `GpuUnnestExec`: a row for each item of a list.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{Result, not_impl_err};
use datafusion::physical_plan::unnest::UnnestExec;
use futures::{StreamExt, TryStreamExt, stream};

use super::DeviceBatchStream;
use super::operator::{Flow, Operator, Run, non_empty};
use crate::array::DeviceBatch;
use crate::compute::items::{self, item_range, items_with_rows};
use crate::compute::select;
use crate::device::{Module, Stream};

pub(crate) struct Unnest {
    column: usize,
    name: String,
}

impl Unnest {
    pub(crate) fn try_new(theirs: &UnnestExec) -> Result<Self> {
        let ([list], []) = (theirs.list_column_indices(), theirs.struct_column_indices()) else {
            return not_impl_err!("only one list at a time is supported");
        };
        let (column, schema) = (list.index_in_input_schema, theirs.input().schema());
        let field = schema.field(column);
        if !matches!(
            field.data_type(),
            DataType::List(_) | DataType::LargeList(_)
        ) {
            return not_impl_err!("unnesting {} is not supported", field.data_type());
        }
        if list.depth != 1 || theirs.options().preserve_nulls() {
            return not_impl_err!("unnesting further, or keeping null lists, is not supported");
        }
        let name = field.name().clone();
        Ok(Self { column, name })
    }

    fn rows_of(
        &self,
        run: &Run,
        stream: &Stream,
        batch: &DeviceBatch,
        range: Range<usize>,
    ) -> Result<DeviceBatch> {
        let mut others = batch.columns().to_vec();
        let (items, rows) = items_with_rows(stream, &others.remove(self.column), range)?;
        let mut columns = rows.take_arrays(stream, &others)?;
        columns.insert(self.column, items);
        run.output(columns, rows.len())
    }
}

impl Operator for Unnest {
    fn name(&self) -> &'static str {
        "GpuUnnestExec"
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        vec![("list", self.name.clone())]
    }

    fn flow(&self) -> Flow {
        Flow::PerPartition
    }

    fn works_row_by_row(&self) -> bool {
        true
    }

    fn modules(&self) -> Vec<&'static Module> {
        [&select::MODULES[..], &[&items::MODULE]].concat()
    }

    fn execute(self: Arc<Self>, run: Run) -> Result<DeviceBatchStream> {
        let column = self.column;
        let parts = run.map(run.own_partition()?, move |run, stream, batch| {
            let (all, most) = (
                item_range(stream, &batch.columns()[column])?,
                run.batch_rows(),
            );
            let starts = all.clone().step_by(most);
            let part = move |start| Ok((batch.clone(), start..all.end.min(start + most)));
            Ok(stream::iter(starts.map(part)))
        });
        let batches = run.each(parts.try_flatten().boxed(), move |run, stream, part| {
            self.rows_of(run, stream, &part.0, part.1)
        });
        Ok(non_empty(batches))
    }
}
