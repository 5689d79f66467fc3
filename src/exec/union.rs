//! `GpuUnionExec`: passes the rows of all its inputs, without a copy.

use std::future::ready;
use std::sync::Arc;

use datafusion::common::Result;
use futures::{StreamExt, TryStreamExt, stream};

use super::DeviceBatchStream;
use super::operator::{Flow, Operator, Run};
use crate::device::Module;

/// One input fills the card, and a second hides its start and its end.
const INPUTS_AT_ONCE: usize = 2;

pub(crate) struct Union {
    pub(crate) inputs: usize,
}

impl Operator for Union {
    fn name(&self) -> &'static str {
        "GpuUnionExec"
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        vec![("inputs", self.inputs.to_string())]
    }

    fn flow(&self) -> Flow {
        Flow::Merging
    }

    fn works_row_by_row(&self) -> bool {
        true
    }

    fn modules(&self) -> Vec<&'static Module> {
        Vec::new()
    }

    fn execute(self: Arc<Self>, run: Run) -> Result<DeviceBatchStream> {
        let schema = Arc::clone(&run.schema);
        let inputs = stream::iter(0..self.inputs).map(move |input| run.all_partitions(input));
        let batches = inputs.try_flatten_unordered(INPUTS_AT_ONCE);
        let renamed = batches.and_then(move |batch| ready(batch.with_schema(Arc::clone(&schema))));
        Ok(renamed.boxed())
    }
}
