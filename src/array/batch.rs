//! A table's rows in device memory.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::{Result, exec_err};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;

use super::download::{self, Downloaded};
use super::{DeviceArray, upload};
use crate::device::{Device, Stream};

/// About how much is brought to the host at a time. The less, the more of it the reader finds in its
/// cache. But each column takes a transfer, and a small one costs as much as a quarter of a megabyte.
const DOWNLOAD_BYTES: usize = 16 << 20;
const COLUMN_DOWNLOAD_BYTES: Range<usize> = 256 << 10..1 << 20;
const ROWS_PER_THREAD: usize = 1 << 18;

/// Columns of equal length on one device: the counterpart of a [`RecordBatch`].
#[derive(Clone, Debug)]
pub struct DeviceBatch {
    device: Arc<Device>,
    schema: SchemaRef,
    columns: Arc<[DeviceArray]>,
    num_rows: usize,
}

impl DeviceBatch {
    pub(crate) fn try_new(
        device: Arc<Device>,
        schema: SchemaRef,
        columns: Vec<DeviceArray>,
        num_rows: usize,
    ) -> Result<Self> {
        let expected = schema
            .fields()
            .iter()
            .map(|field| (field.data_type(), num_rows));
        let given = columns.iter().map(|column| (&column.data_type, column.len));
        if !given.clone().eq(expected) {
            let given = given.map(|(of, len)| format!("{len} of {of}")).join(", ");
            return exec_err!("The columns [{given}] are not {num_rows} rows of [{schema}]");
        }
        Ok(Self {
            device,
            schema,
            columns: columns.into(),
            num_rows,
        })
    }

    /// A batch of intermediate results.
    pub(crate) fn unnamed(stream: &Stream, columns: Vec<DeviceArray>, rows: usize) -> Result<Self> {
        let field = |column: &DeviceArray| Field::new("", column.data_type.clone(), true);
        let schema = Arc::new(Schema::new(columns.iter().map(field).collect_vec()));
        Self::try_new(Arc::clone(stream.device()), schema, columns, rows)
    }

    /// Copies `batch` to `device`.
    pub async fn upload(device: &Arc<Device>, batch: &RecordBatch) -> Result<Self> {
        let batch = batch.clone();
        device
            .run(move |stream| Self::upload_on(stream, &batch))
            .await
    }

    /// [`DeviceBatch::upload`] as part of a job.
    #[doc(hidden)]
    pub fn upload_on(stream: &Stream, batch: &RecordBatch) -> Result<Self> {
        let columns = upload::arrays(stream, batch.columns())?;
        Self::try_new(
            Arc::clone(stream.device()),
            batch.schema(),
            columns,
            batch.num_rows(),
        )
    }

    /// Copies `batches` to the device in one transfer, as part of a job.
    pub(crate) fn upload_all(stream: &Stream, batches: &[RecordBatch]) -> Result<Vec<Self>> {
        let arrays = batches.iter().flat_map(RecordBatch::columns).cloned();
        let mut arrays = upload::arrays(stream, &arrays.collect_vec())?.into_iter();
        let uploaded = batches.iter().map(|batch| {
            let columns = arrays.by_ref().take(batch.num_columns()).collect();
            let device = Arc::clone(stream.device());
            Self::try_new(device, batch.schema(), columns, batch.num_rows())
        });
        uploaded.collect()
    }

    /// The device that holds the columns.
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// The columns' names and types.
    pub fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    /// The columns.
    pub fn columns(&self) -> &[DeviceArray] {
        &self.columns
    }

    /// The number of rows.
    pub fn num_rows(&self) -> usize {
        self.num_rows
    }

    /// The columns at `indices`.
    pub fn project(&self, indices: &[usize]) -> Result<Self> {
        let schema = Arc::new(self.schema.project(indices)?);
        let columns = indices
            .iter()
            .map(|index| self.columns[*index].clone())
            .collect();
        Ok(Self {
            schema,
            columns,
            ..self.clone()
        })
    }

    /// The same columns under `schema`, which must have their types.
    pub fn with_schema(&self, schema: SchemaRef) -> Result<Self> {
        Self::try_new(
            Arc::clone(&self.device),
            schema,
            self.columns.to_vec(),
            self.num_rows,
        )
    }

    /// The `len` rows from `offset`, without a copy.
    ///
    /// # Panics
    /// If they are not within the batch.
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        assert!(offset + len <= self.num_rows);
        let columns = self
            .columns
            .iter()
            .map(|column| column.slice(offset, len))
            .collect();
        Self {
            columns,
            num_rows: len,
            ..self.clone()
        }
    }

    /// Brings the rows to the host, as batches of at most `batch_size` rows that each own their
    /// memory. At most about two megabytes a column are fetched ahead of the reader.
    pub fn download(self, batch_size: usize) -> BoxStream<'static, Result<RecordBatch>> {
        let (rows, batch_size) = (self.num_rows, batch_size.max(1));
        let bytes: usize = self
            .columns
            .iter()
            .map(DeviceArray::approximate_bytes)
            .sum();
        let Range { start, end } = COLUMN_DOWNLOAD_BYTES;
        let transfers = self.columns.len() + 1;
        let at_a_time = DOWNLOAD_BYTES.clamp(start * transfers, end * transfers);
        let window = rows.div_ceil(bytes.div_ceil(at_a_time).max(1));
        let window = window
            .max(1)
            .div_ceil(batch_size)
            .saturating_mul(batch_size);
        let windows = (0..rows)
            .step_by(window)
            .map(move |at| at..at + window.min(rows - at));
        self.download_windows(windows.collect_vec(), batch_size, 2)
    }

    /// All the rows on the host, as part of a job.
    pub(crate) fn download_on(
        &self,
        stream: &Stream,
        batch_size: usize,
    ) -> Result<Vec<RecordBatch>> {
        match download::rows(stream, self, 0..self.num_rows, batch_size)? {
            Downloaded::Batches(batches) => Ok(batches),
            Downloaded::TooLarge => {
                let half = |rows: Range<usize>| self.slice(rows.start, rows.len());
                let halves = halve(0..self.num_rows)?.into_iter().map(half);
                let halves = halves.map(|half| half.download_on(stream, batch_size));
                halves.flatten_ok().collect()
            }
        }
    }

    /// The rows of each range between the ascending `cuts` on the host, as part of a job. A range
    /// has no batch if it is empty, and several only if it has very much text.
    pub(crate) fn download_between(
        &self,
        stream: &Stream,
        cuts: &[usize],
    ) -> Result<Vec<Vec<RecordBatch>>> {
        let ranges = cuts
            .iter()
            .tuple_windows()
            .map(|(from, to)| (*from, to - from));
        let rows: usize = ranges.clone().map(|(_, rows)| rows).sum();
        let distinct = cuts.iter().copied().dedup().collect_vec();
        let ways = rows.div_ceil(ROWS_PER_THREAD);
        let mut batches = match download::between(stream, self, &distinct, ways.max(1))? {
            Downloaded::Batches(batches) => batches.into_iter(),
            Downloaded::TooLarge => {
                let alone = |(from, rows)| self.slice(from, rows).download_on(stream, rows.max(1));
                return ranges.map(alone).collect();
            }
        };
        let own = |(_, rows): (_, usize)| batches.by_ref().take(rows.min(1)).collect();
        Ok(ranges.map(own).collect())
    }

    fn download_windows(
        self,
        windows: Vec<Range<usize>>,
        batch_size: usize,
        ahead: usize,
    ) -> BoxStream<'static, Result<RecordBatch>> {
        let fetch = move |rows: Range<usize>| {
            let batch = self.clone();
            async move {
                let (job, wanted) = (batch.clone(), rows.clone());
                let run = move |stream: &Stream| download::rows(stream, &job, wanted, batch_size);
                Result::<_>::Ok(match batch.device.run(run).await? {
                    Downloaded::Batches(batches) => stream::iter(batches).map(Ok).boxed(),
                    Downloaded::TooLarge => batch.download_windows(halve(rows)?, batch_size, 1),
                })
            }
        };
        let windows = stream::iter(windows).map(fetch);
        windows.buffered(ahead).try_flatten().boxed()
    }
}

/// The halves of `rows`, which have too much text for one download.
fn halve(rows: Range<usize>) -> Result<Vec<Range<usize>>> {
    match rows.start.midpoint(rows.end) {
        _ if rows.len() == 1 => exec_err!("One row holds more than 2 GiB of strings in one column"),
        middle => Ok(vec![rows.start..middle, middle..rows.end]),
    }
}
