//! `GpuFilterExec`: keeps the rows for which a predicate is true.

use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::logical_expr::Operator::IsNotDistinctFrom;
use datafusion::physical_expr::expressions::{binary, lit};
use datafusion::physical_expr::{PhysicalExpr, conjunction, split_conjunction};
use datafusion::physical_plan::metrics::Count;
use itertools::Itertools;

use super::DeviceBatchStream;
use super::operator::{Flow, Operator, Run, non_empty};
use crate::array::DeviceBatch;
use crate::compute::expr::Program;
use crate::compute::select::{self, RowList};
use crate::device::{Module, Stream};

/// A condition on rows.
pub(super) struct Predicate {
    pub(super) expr: Arc<dyn PhysicalExpr>,
    program: Program,
}

impl Predicate {
    pub(super) fn try_new(expr: &Arc<dyn PhysicalExpr>, schema: &Schema) -> Result<Self> {
        // A null drops a row just as false does, so no later term need meet it.
        let is_true = |term: &Arc<dyn PhysicalExpr>| match term.nullable(schema)? {
            true => binary(Arc::clone(term), IsNotDistinctFrom, lit(true), schema),
            false => Ok(Arc::clone(term)),
        };
        let terms: Vec<_> = split_conjunction(expr)
            .into_iter()
            .map(is_true)
            .try_collect()?;
        Ok(Self {
            expr: Arc::clone(expr),
            program: Program::try_new(vec![conjunction(terms)], schema)?,
        })
    }

    pub(super) fn modules(&self) -> Vec<&'static Module> {
        (select::MODULES.into_iter().chain(self.program.module())).collect()
    }

    /// The rows of `batch` that pass.
    pub(super) fn select(
        &self,
        stream: &Stream,
        batch: &DeviceBatch,
        on_host: &Count,
    ) -> Result<RowList> {
        RowList::select(
            stream,
            &self.program.evaluate(stream, batch, on_host)?[0],
            true,
        )
    }
}

pub(crate) struct Filter {
    predicate: Predicate,
    /// The input's columns that are kept.
    columns: Vec<usize>,
}

impl Filter {
    pub(crate) const NAME: &str = "GpuFilterExec";

    pub(crate) fn try_new(
        predicate: &Arc<dyn PhysicalExpr>,
        columns: Option<&[usize]>,
        input: &Schema,
    ) -> Result<Self> {
        Ok(Self {
            predicate: Predicate::try_new(predicate, input)?,
            columns: columns.map_or_else(|| (0..input.fields().len()).collect(), Vec::from),
        })
    }

    /// Whether some row could make the predicate fail.
    pub(crate) fn can_fail(&self) -> bool {
        self.predicate.program.can_fail()
    }
}

impl Operator for Filter {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        vec![("predicate", self.predicate.expr.to_string())]
    }

    fn flow(&self) -> Flow {
        Flow::PerPartition
    }

    fn works_row_by_row(&self) -> bool {
        true
    }

    fn modules(&self) -> Vec<&'static Module> {
        self.predicate.modules()
    }

    fn execute(self: Arc<Self>, run: Run) -> Result<DeviceBatchStream> {
        let batches = run.map(run.own_partition()?, move |run, stream, batch| {
            let rows = self.predicate.select(stream, &batch, &run.on_host)?;
            let columns = rows.take_arrays(stream, batch.project(&self.columns)?.columns())?;
            run.output(columns, rows.len())
        });
        Ok(non_empty(batches))
    }
}
