//! `GpuLimitExec`: passes a range of its input's rows, without a copy.

use std::sync::Arc;

use datafusion::common::Result;
use futures::{StreamExt, TryStreamExt, stream};

use super::DeviceBatchStream;
use super::operator::{Flow, Operator, Run, non_empty};
use crate::device::Module;

#[derive(Clone, Copy)]
pub(crate) struct Limit {
    pub(crate) skip: usize,
    pub(crate) fetch: Option<usize>,
    /// Whether it counts the rows of all partitions together.
    pub(crate) is_global: bool,
}

impl Operator for Limit {
    fn name(&self) -> &'static str {
        "GpuLimitExec"
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let fetch = self.fetch.map(|fetch| ("fetch", fetch.to_string()));
        [("skip", self.skip.to_string())]
            .into_iter()
            .chain(fetch)
            .collect()
    }

    fn flow(&self) -> Flow {
        match self.is_global {
            true => Flow::Merging,
            false => Flow::PerPartition,
        }
    }

    fn modules(&self) -> Vec<&'static Module> {
        Vec::new()
    }

    fn execute(self: Arc<Self>, run: Run) -> Result<DeviceBatchStream> {
        let batches = match self.is_global {
            true => run.all_partitions(0)?,
            false => run.own_partition()?,
        };
        let state = (batches, self.skip, self.fetch.unwrap_or(usize::MAX));
        let limited = stream::try_unfold(state, async |(mut batches, skip, wanted)| {
            if wanted == 0 {
                return Ok(None);
            }
            Ok(batches.try_next().await?.map(|batch| {
                let skipped = batch.num_rows().min(skip);
                let taken = (batch.num_rows() - skipped).min(wanted);
                (
                    batch.slice(skipped, taken),
                    (batches, skip - skipped, wanted - taken),
                )
            }))
        });
        Ok(non_empty(limited.boxed()))
    }
}
