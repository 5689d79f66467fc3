//! The partition primitive as embedders see it.

use std::sync::Arc;

use datafusion::common::{Result, exec_err};

use super::MOST_PARTITIONS;
use crate::array::DeviceBatch;
use crate::compute::hash::check_fingerprint;

/// What decides a row's partition. Columns come as a batch with the same rows, usually made by
/// [`DeviceBatch::project`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum PartitionBy {
    /// One column of any integer type, which holds the partitions' numbers.
    Ids(DeviceBatch),
    /// The hash of these columns, which sends a row where DataFusion's `RepartitionExec` would.
    Hash(DeviceBatch),
    /// Row after row to one partition after another.
    RoundRobin {
        /// The partition of the first row, modulo their count.
        first: usize,
    },
}

/// A batch whose rows are grouped by partition, and in their old order within each.
#[derive(Clone, Debug)]
pub struct Partitioned {
    /// All the rows.
    pub batch: DeviceBatch,
    /// The row at which each partition starts, and then the number of rows.
    pub offsets: Vec<usize>,
}

/// Where partitioning would put each row.
#[derive(Clone, Debug)]
pub struct ScatterMap {
    /// One `UInt32` column: each row's place among the grouped rows.
    pub places: DeviceBatch,
    /// The place at which each partition starts, and then the number of rows.
    pub offsets: Vec<usize>,
}

impl Partitioned {
    /// Each partition's rows, without a copy.
    pub fn partitions(&self) -> impl ExactSizeIterator<Item = DeviceBatch> {
        (self.offsets.windows(2)).map(|bounds| self.batch.slice(bounds[0], bounds[1] - bounds[0]))
    }
}

impl DeviceBatch {
    /// Groups the rows into `count` partitions, from 1 to 65,536. An id that is null or outside
    /// `0..count` is an error.
    pub async fn partition(&self, by: PartitionBy, count: usize) -> Result<Partitioned> {
        let batch = self.clone();
        (self.device())
            .run(move |stream| super::partition(stream, &batch, &by, count))
            .await
    }

    /// Where [`DeviceBatch::partition`] would put each row, without moving any.
    pub async fn scatter_map(&self, by: PartitionBy, count: usize) -> Result<ScatterMap> {
        let batch = self.clone();
        (self.device())
            .run(move |stream| super::scatter_map(stream, &batch, &by, count))
            .await
    }
}

impl PartitionBy {
    /// Fails unless this can put `batch` into `count` partitions, the ids' values aside.
    pub(super) fn check(&self, batch: &DeviceBatch, count: usize) -> Result<()> {
        if !(1..=MOST_PARTITIONS).contains(&count) {
            return exec_err!(
                "The partition count must be from 1 to {MOST_PARTITIONS}, not {count}"
            );
        }
        let columns = match self {
            Self::RoundRobin { .. } => return Ok(()),
            Self::Hash(keys) => check_fingerprint().map(|()| keys)?,
            Self::Ids(ids) => match ids.columns() {
                [column] if column.data_type.is_integer() => ids,
                _ => {
                    let found = ids.schema();
                    return exec_err!("Partition ids must be one integer column, not [{found}]");
                }
            },
        };
        if !Arc::ptr_eq(columns.device(), batch.device()) {
            return exec_err!("A batch cannot be partitioned by columns on another GPU");
        }
        match (batch.num_rows(), columns.num_rows()) {
            (rows, others) if rows == others => Ok(()),
            (rows, others) => exec_err!("{rows} rows cannot be partitioned by columns of {others}"),
        }
    }
}
