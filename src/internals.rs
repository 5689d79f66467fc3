//! What the project's own shell, tests and benchmarks reach. None of it is a promise.

pub use crate::compute::codec::{Codec, Compressed, decompress, describe_fault};
pub use crate::device::{
    Arena, DeviceBuffer, Grid, Header, Kernel, Module, Nvrtc, Ptr, Report, Stream,
};
pub use crate::exec::{DeviceBatchStream, download, execute_on_device, output_device};
use crate::format::parquet::decode;
pub use crate::format::parquet::decode::{Fetched, LocatedSelection, OpenSelection, Piece};
pub use crate::format::parquet::footer::NO_VORTEX;
pub use crate::format::parquet::host::decode_on_host;
pub use crate::format::parquet::selection::{ParquetSelection, RowGroupSelection};
pub use crate::format::selection::Selection;
pub use crate::format::{Format, OnDevice};
pub use crate::provider::is_hidden;
pub use crate::scan::{DeviceDecoder, ScanMetrics};

/// Every kernel module.
pub static MODULES: &[&Module] = &[
    &crate::array::STRINGS_MODULE,
    &crate::compute::codec::LZ4_MODULE,
    &crate::compute::codec::SNAPPY_MODULE,
    &crate::compute::codec::TILES_MODULE,
    &crate::compute::codec::ZSTD_MODULE,
    &decode::OPEN,
    &decode::LEVELS,
    &decode::TEXT,
    &decode::DELTA,
    &decode::EXPAND,
];
