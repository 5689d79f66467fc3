//! The files that the cases read.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use bytes::Bytes;
use datafusion::common::Result;
use parquet::arrow::ArrowWriter;
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::ParquetMetaDataReader;
use parquet::file::writer::SerializedFileWriter;
use tpchgen::generators::LineItemGenerator;
use tpchgen_arrow::LineItemArrow;

/// A file of one row group.
fn encode(rows: &RecordBatch) -> Result<Bytes> {
    let properties = datafusion_cuda::recommended_writer_properties();
    let mut writer = ArrowWriter::try_new(Vec::new(), rows.schema(), Some(properties))?;
    writer.write(rows)?;
    Ok(writer.into_inner()?.into())
}

/// The first `rows` of TPC-H's `lineitem`.
pub fn lineitem(rows: usize) -> Result<Bytes> {
    let batches = LineItemArrow::new(LineItemGenerator::new(1.0, 1, 1));
    let batch = batches.with_batch_size(rows).next();
    encode(&batch.expect("it has rows")?)
}

/// Columns of integers.
pub fn wide(columns: usize, rows: usize) -> Result<Bytes> {
    let values = (0..rows as i64).map(|row| row * row % 1009);
    let column: ArrayRef = Arc::new(Int64Array::from_iter_values(values));
    let columns = (0..columns).map(|index| (format!("c{index}"), Arc::clone(&column)));
    encode(&RecordBatch::try_from_iter(columns)?)
}

/// Writes a file that has `file`'s row group so many `times`.
pub fn repeat<W: std::io::Write + Send>(file: &Bytes, times: usize, to: W) -> Result<W> {
    let footer = ParquetMetaDataReader::new().parse_and_finish(file)?;
    let schema = footer.file_metadata().schema_descr().root_schema_ptr();
    let mut writer = SerializedFileWriter::new(to, schema, Default::default())?;
    for _ in 0..times {
        let mut group = writer.next_row_group()?;
        for chunk in footer.row_group(0).columns() {
            let closed = ColumnCloseResult {
                metadata: chunk.clone(),
                bytes_written: chunk.compressed_size() as u64,
                rows_written: footer.row_group(0).num_rows() as u64,
                bloom_filter: None,
                column_index: None,
                offset_index: None,
            };
            group.append_column(file, closed)?;
        }
        group.close()?;
    }
    Ok(writer.into_inner()?)
}

/// Fills `folder` with `files` files, each of which has `file`'s row group `groups` times.
pub fn write(folder: &Path, file: &Bytes, files: usize, groups: usize) -> Result<()> {
    use rayon::prelude::*;

    (0..files).into_par_iter().try_for_each(|index| {
        let path = folder.join(format!("{index}.parquet"));
        match groups {
            1 => Ok(std::fs::write(path, file)?),
            _ => repeat(file, groups, File::create(path)?).map(drop),
        }
    })
}
