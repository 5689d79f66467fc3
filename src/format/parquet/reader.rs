//! Serves the parquet crate's reads from one version of a file.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::DataFusionError;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use object_store::{ObjectMeta, ObjectStore, coalesce_ranges};
use parquet::arrow::arrow_reader::ArrowReaderOptions;
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};

use crate::format::read::get_bytes;

/// Ranges this close are fetched by one request.
const MAX_GAP_BYTES: u64 = 64 << 10;

pub struct FileReader {
    store: Arc<dyn ObjectStore>,
    object: ObjectMeta,
}

impl FileReader {
    pub fn new(store: &Arc<dyn ObjectStore>, object: &ObjectMeta) -> Self {
        Self {
            store: Arc::clone(store),
            object: object.clone(),
        }
    }
}

impl AsyncFileReader for FileReader {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes>> {
        let bytes = get_bytes(self.store.as_ref(), &self.object, range);
        bytes.map_err(external).boxed()
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, Result<Vec<Bytes>>> {
        let fetch = |range| get_bytes(self.store.as_ref(), &self.object, range);
        let bytes = async move { coalesce_ranges(&ranges, fetch, MAX_GAP_BYTES).await };
        bytes.map_err(external).boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        _options: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, Result<Arc<ParquetMetaData>>> {
        let size = self.object.size;
        let footer = ParquetMetaDataReader::new().load_and_finish(self, size);
        footer.map_ok(Arc::new).boxed()
    }
}

fn external(error: DataFusionError) -> ParquetError {
    ParquetError::External(Box::new(error))
}
