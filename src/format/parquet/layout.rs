//! The file layout that a GPU scans fastest.

use parquet::basic::Compression;
use parquet::file::properties::{WriterProperties, WriterPropertiesBuilder};

/// Parquet writer settings for files that a GPU will scan. `docs/file-layout.md` has the
/// measurements behind them, and the same settings for other writers.
///
/// ```
/// # use std::sync::Arc;
/// # use arrow::datatypes::Schema;
/// # use parquet::arrow::ArrowWriter;
/// # let (file, schema) = (Vec::new(), Arc::new(Schema::empty()));
/// let properties = datafusion_cuda::recommended_writer_properties();
/// let writer = ArrowWriter::try_new(file, schema, Some(properties))?;
/// # Ok::<(), parquet::errors::ParquetError>(())
/// ```
pub fn recommended_writer_properties() -> WriterProperties {
    WriterPropertiesBuilder::default()
        .set_compression(Compression::SNAPPY)
        .set_max_row_group_row_count(Some(1 << 20))
        .set_data_page_size_limit(1 << 20)
        .set_data_page_row_count_limit(100_000)
        .build()
}
