//! A stream of batches that knows their schema.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt};

use super::DeviceBatch;

/// A stream of [`DeviceBatch`]es of one schema: the counterpart of `SendableRecordBatchStream`.
pub struct DeviceBatches {
    schema: SchemaRef,
    batches: BoxStream<'static, Result<DeviceBatch>>,
}

impl DeviceBatches {
    /// `batches` under `schema`. One whose columns have other types becomes an error.
    pub fn new(
        schema: SchemaRef,
        batches: impl Stream<Item = Result<DeviceBatch>> + Send + 'static,
    ) -> Self {
        let expected = Arc::clone(&schema);
        let batches = batches.map(move |batch| batch?.with_schema(Arc::clone(&expected)));
        Self {
            schema,
            batches: batches.boxed(),
        }
    }

    /// The columns' names and types.
    pub fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }
}

impl Stream for DeviceBatches {
    type Item = Result<DeviceBatch>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.batches.poll_next_unpin(context)
    }
}

impl fmt::Debug for DeviceBatches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceBatches").field(&self.schema).finish()
    }
}
