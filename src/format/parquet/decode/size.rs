//! What rows will cost the device, judged from the footer.

use parquet::basic::{Compression, Encoding, Type as Physical};
use parquet::file::metadata::ColumnChunkMetaData;

use crate::array::VIEW_BYTES;
use crate::format::Size;
use crate::format::parquet::selection::{ParquetSelection, RowGroupSelection};

/// The size of the selected columns and rows of `group`.
pub fn size(selection: &ParquetSelection, group: &RowGroupSelection) -> Size {
    let metadata = selection.metadata.footer().row_group(group.index);
    let chunks = || selection.leaf_indices().map(|leaf| metadata.column(leaf));
    let share = selection.selected_rows(group) as f64 / metadata.num_rows().max(1) as f64;
    let stored: f64 = chunks().map(|chunk| chunk.compressed_size() as f64).sum();
    let decoded: f64 = chunks().map(decoded_bytes).sum();
    Size {
        stored: (stored * share) as usize,
        decoded: ((stored + decoded) * share) as usize,
    }
}

fn decoded_bytes(chunk: &ColumnChunkMetaData) -> f64 {
    let column = chunk.column_descr();
    let width = match column.physical_type() {
        _ if column.type_precision() > 0 => 16,
        // Booleans are smaller, but take the kernels as long.
        Physical::BOOLEAN | Physical::INT32 | Physical::FLOAT => 4,
        Physical::INT64 | Physical::INT96 | Physical::DOUBLE => 8,
        Physical::BYTE_ARRAY => VIEW_BYTES as i32,
        Physical::FIXED_LEN_BYTE_ARRAY => column.type_length(),
    };
    let inflated = match chunk.compression() {
        Compression::UNCOMPRESSED => 0,
        _ => chunk.uncompressed_size(),
    };
    let has_prefixes = chunk.encodings_mask().is_set(Encoding::DELTA_BYTE_ARRAY);
    let rebuilt = chunk
        .unencoded_byte_array_data_bytes()
        .filter(|_| has_prefixes)
        .unwrap_or(0);
    chunk.num_values() as f64 * f64::from(width) + inflated as f64 + rebuilt as f64
}
