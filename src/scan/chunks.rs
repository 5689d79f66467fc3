//! Rows whose columns are still in pieces, and their way into batches.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use itertools::izip;

use crate::array::{DeviceArray, DeviceBatch};
use crate::compute::concat::{Target, Text, copy_some};
use crate::compute::values::Kind;
use crate::device::{Share, Stream};

/// Copying so many rows takes less time than a job of their own.
const FEW_ROWS: usize = 1 << 16;

#[derive(Clone)]
pub(super) struct Chunks {
    pub(super) schema: SchemaRef,
    /// Each column's pieces. Only a flat column has several.
    pub(super) columns: Vec<Vec<DeviceArray>>,
    pub(super) rows: usize,
    /// Whether all were in the cache, so that more can be had without a wait.
    pub(super) is_resident: bool,
}

impl From<DeviceBatch> for Chunks {
    fn from(batch: DeviceBatch) -> Self {
        Self {
            schema: batch.schema(),
            columns: (batch.columns().iter().map(|it| vec![it.clone()])).collect(),
            rows: batch.num_rows(),
            is_resident: false,
        }
    }
}

impl Chunks {
    /// The columns at `indices`, under `schema`.
    pub(super) fn project(self, indices: &[usize], schema: SchemaRef) -> Self {
        Self {
            schema,
            columns: indices.iter().map(|at| self.columns[*at].clone()).collect(),
            ..self
        }
    }

    /// The same rows as one batch. A column that is in one piece is not copied.
    pub(super) async fn into_batch(self, share: Arc<Share>) -> Result<DeviceBatch> {
        let (schema, rows) = (Arc::clone(&self.schema), self.rows);
        let columns = match self.columns.iter().all(|pieces| pieces.len() == 1) {
            true => self.columns.into_iter().flatten().collect(),
            false => share.run(move |stream| self.joined(stream)).await?,
        };
        DeviceBatch::try_new(Arc::clone(share.device()), schema, columns, rows)
    }

    fn joined(&self, stream: &Stream) -> Result<Vec<DeviceArray>> {
        let targets = izip!(self.schema.fields(), &self.columns).map(|(field, pieces)| {
            (pieces.len() != 1).then(|| Target::new(field.data_type(), pieces.iter().collect()))
        });
        let copied = copy_some(stream, targets.collect(), Text::Shared)?;
        let columns = izip!(copied, &self.columns);
        let columns = columns.map(|(copy, pieces)| copy.unwrap_or_else(|| pieces[0].clone()));
        Ok(columns.collect())
    }

    /// `chunks` as batches. Resident ones are joined up to `most_rows`, whatever files they are from,
    /// since the launches for a batch take as long as the work on millions of its rows. In a
    /// partition that `has_many_files`, so are small ones that have been decoded together.
    pub(super) fn into_batches(
        chunks: BoxStream<'static, Result<Self>>,
        share: Arc<Share>,
        most_rows: usize,
        has_many_files: bool,
    ) -> BoxStream<'static, Result<DeviceBatch>> {
        let joined = stream::unfold(Box::pin(chunks.peekable()), move |mut chunks| async move {
            let mut first = chunks.next().await?;
            let joins_small = has_many_files
                && (first.as_ref())
                    .is_ok_and(|it| it.rows <= FEW_ROWS && Kind::check_all(&it.schema).is_ok());
            while let Ok(all) = &mut first {
                let room = most_rows.saturating_sub(all.rows);
                let next = match all.is_resident {
                    true => chunks.as_mut().next_if(fits(room, true)).await,
                    false if joins_small => {
                        let next = chunks.as_mut().next_if(fits(room.min(FEW_ROWS), false));
                        next.now_or_never().flatten()
                    }
                    false => None,
                };
                let Some(Ok(next)) = next else {
                    break;
                };
                all.rows += next.rows;
                izip!(&mut all.columns, next.columns).for_each(|(all, next)| all.extend(next));
            }
            Some((first, chunks))
        });
        let batches = joined.and_then(move |chunks| chunks.into_batch(Arc::clone(&share)));
        batches.boxed()
    }
}

fn fits(rows: usize, is_resident: bool) -> impl FnOnce(&Result<Chunks>) -> bool {
    move |next| (next.as_ref()).is_ok_and(|it| it.is_resident == is_resident && it.rows <= rows)
}
