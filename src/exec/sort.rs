//! `GpuSortExec`: sorts all its input into one partition, or keeps the first rows of that order.

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::Schema;
use datafusion::common::Result;
use datafusion::physical_expr::LexOrdering;
use futures::{StreamExt, TryFutureExt, stream};

use super::DeviceBatchStream;
use super::operator::{Flow, Operator, Run, non_empty};
use super::spill::State;
use crate::array::DeviceBatch;
use crate::compute::concat::{self, detach};
use crate::compute::expr::Program;
use crate::compute::select::{self, RowList};
use crate::compute::sort::{self, SortKeys};
use crate::compute::values::Kind;
use crate::device::{Module, Stream};

/// A sample pays when a batch has this many times the rows that are wanted.
const ROWS_FOR_SAMPLE: usize = 64;
/// Rows with nested columns are put together on the host.
const MOST_NESTED_ROWS: usize = 1 << 12;

pub(crate) struct Sort {
    order: LexOrdering,
    keys: Program,
    options: Vec<SortOptions>,
    fetch: Option<usize>,
}

impl Sort {
    pub(crate) fn try_new(
        order: &LexOrdering,
        fetch: Option<usize>,
        input: &Schema,
    ) -> Result<Self> {
        if fetch.is_none_or(|rows| rows > MOST_NESTED_ROWS) {
            Kind::check_all(input)?;
        }
        let keys = order.iter().map(|key| Arc::clone(&key.expr)).collect();
        let keys = Program::try_new(keys, input)?;
        for data_type in keys.types() {
            Kind::of_comparable(data_type)?;
        }
        Ok(Self {
            order: order.clone(),
            options: order.iter().map(|key| key.options).collect(),
            keys,
            fetch,
        })
    }

    /// The first rows of `batch` in order, as many as are wanted. The last of a sample's first rows
    /// cuts off most of the others unsorted.
    fn sorted(&self, run: &Run, stream: &Stream, batch: &DeviceBatch) -> Result<DeviceBatch> {
        let keys = self.keys.evaluate(stream, batch, &run.on_host)?;
        let (all, rows) = (
            SortKeys::try_new(stream, &keys, &self.options)?,
            batch.num_rows(),
        );
        let (wanted, most_merged) = (rows.min(self.fetch.unwrap_or(rows)), run.batch_rows() / 64);
        if wanted == 0 || wanted >= rows / ROWS_FOR_SAMPLE {
            return all
                .sorted(most_merged)?
                .slice(0..wanted)
                .take(stream, batch);
        }
        let best_of = |some: RowList| {
            let keys = some.take_arrays(stream, &keys)?;
            let order = SortKeys::try_new(stream, &keys, &self.options)?.sorted(most_merged)?;
            order.slice(0..wanted).take_from(stream, &some)
        };
        let stride = (rows / wanted).isqrt();
        let last = best_of(all.before_or_sampled(&[], stride)?)?.slice(wanted - 1..wanted);
        let cutoff = last.take_arrays(stream, &keys)?;
        best_of(all.before_or_sampled(&cutoff, stride)?)?.take(stream, batch)
    }

    async fn sort_all(self: Arc<Self>, run: Run) -> Result<DeviceBatchStream> {
        let (batches, keyed, best) = (run.all_partitions(0)?, Arc::clone(&self), Arc::clone(&self));
        let state = State::new(&run)
            .with_keys(move |run, stream, rows| keyed.keys.evaluate(stream, &rows, &run.on_host));
        let held = if self.fetch.is_some() {
            let top = move |run: &Run, stream: &Stream, batch| {
                detach(stream, &best.sorted(run, stream, &batch)?)
            };
            state.shrunk_by(top.clone()).hold(run.map(batches, top))
        } else {
            state.hold(run.map(batches, |_, stream, batch| detach(stream, &batch)))
        };
        let (options, wanted) = (self.options.clone(), self.fetch.unwrap_or(usize::MAX));
        let sort = |mut rows: Vec<DeviceBatch>| async move {
            if self.fetch.is_none() && !rows.is_empty() {
                let sort = move |run: &Run, stream: &Stream, all| self.sorted(run, stream, &all);
                rows = vec![run.merge(rows, sort).await?];
            }
            let named = move |rows: DeviceBatch| rows.with_schema(Arc::clone(&run.schema));
            Ok(stream::iter(rows).map(named).boxed())
        };
        held.await?.in_order(&options, wanted, sort).await
    }
}

impl Operator for Sort {
    fn name(&self) -> &'static str {
        "GpuSortExec"
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let fetch = self.fetch.map(|fetch| ("fetch", fetch.to_string()));
        [("expr", format!("[{}]", self.order))]
            .into_iter()
            .chain(fetch)
            .collect()
    }

    fn flow(&self) -> Flow {
        Flow::Holding
    }

    fn modules(&self) -> Vec<&'static Module> {
        let fixed = select::MODULES
            .into_iter()
            .chain([&concat::MODULE, &sort::MODULE]);
        fixed.chain(self.keys.module()).collect()
    }

    fn execute(self: Arc<Self>, run: Run) -> Result<DeviceBatchStream> {
        Ok(non_empty(self.sort_all(run).try_flatten_stream().boxed()))
    }
}
