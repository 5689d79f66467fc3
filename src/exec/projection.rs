//! `GpuProjectionExec`: computes columns, all in one kernel.

use std::future::ready;
use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::projection::ProjectionExprs;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;

use super::DeviceBatchStream;
use super::operator::{Flow, Operator, Run};
use crate::compute::expr::Program;
use crate::device::Module;

pub(crate) struct Projection {
    exprs: ProjectionExprs,
    program: Program,
}

impl Projection {
    pub(crate) fn try_new(exprs: ProjectionExprs, input: &Schema) -> Result<Self> {
        let program = Program::try_new(exprs.expr_iter().collect(), input)?;
        Ok(Self { exprs, program })
    }

    /// The input's columns that make up the output, if nothing has to be computed.
    pub(crate) fn as_columns(&self) -> Option<Vec<usize>> {
        let exprs = self.exprs.iter();
        exprs
            .map(|output| Some(output.expr.downcast_ref::<Column>()?.index()))
            .collect()
    }
}

impl Operator for Projection {
    fn name(&self) -> &'static str {
        "GpuProjectionExec"
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        vec![("expr", format!("[{}]", self.exprs.iter().join(", ")))]
    }

    fn flow(&self) -> Flow {
        Flow::PerPartition
    }

    fn works_row_by_row(&self) -> bool {
        true
    }

    fn modules(&self) -> Vec<&'static Module> {
        Vec::from_iter(self.program.module())
    }

    fn execute(self: Arc<Self>, run: Run) -> Result<DeviceBatchStream> {
        let batches = run.own_partition()?;
        if let Some(columns) = self.as_columns() {
            let renamed = batches.and_then(move |batch| {
                let kept = batch.project(&columns);
                ready(kept.and_then(|kept| kept.with_schema(Arc::clone(&run.schema))))
            });
            return Ok(renamed.boxed());
        }
        Ok(run.map(batches, move |run, stream, batch| {
            let columns = self.program.evaluate(stream, &batch, &run.on_host)?;
            run.output(columns, batch.num_rows())
        }))
    }
}
