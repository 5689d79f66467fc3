//! Serves the parquet crate's reads from one version of a file.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::DataFusionError;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use object_store::ObjectMeta;
use parquet::arrow::arrow_reader::ArrowReaderOptions;
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};

use crate::format::storage::Storage;

pub struct FileReader {
    store: Storage,
    object: ObjectMeta,
}

impl FileReader {
    pub fn new(store: &Storage, object: &ObjectMeta) -> Self {
        Self {
            store: store.clone(),
            object: object.clone(),
        }
    }
}

impl AsyncFileReader for FileReader {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes>> {
        let bytes = self.store.get(&self.object, range);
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
