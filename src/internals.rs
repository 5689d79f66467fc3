//! What the project's own shell, tests and benchmarks reach. None of it is a promise.

pub use crate::array::Bitmap;
pub use crate::compute::codec::{Codec, Compressed, decompress, describe_fault};
pub use crate::compute::expr::Program;
pub use crate::compute::gather::gather;
pub use crate::compute::nulls::{AndedMasks, MaskSegment, MaskTable, superimpose_nulls};
pub use crate::compute::partition::{partition, scatter_map};
pub use crate::device::{
    Arena, DeviceBuffer, Grid, Header, Kernel, Lender, Module, Nvrtc, Ptr, Report, Stream,
};
pub use crate::exec::{DeviceBatchStream, MODULES, download, execute_on_device, output_device};
pub use crate::format::errors::catch_damage;
pub use crate::format::parquet::Parquet;
pub use crate::format::parquet::decode::{
    Fetched, LocatedSelection, OpenSelection, PageClaims, Piece,
};
pub use crate::format::parquet::footer::{Footers, parse_footer};
pub use crate::format::parquet::metadata::TableTypes;
pub use crate::format::parquet::selection::{ParquetSelection, RowGroupSelection};
pub use crate::format::selection::Selection;
pub use crate::format::storage::MergedGap;
#[cfg(feature = "vortex")]
pub use crate::format::vortex::{Vortex, selection::VortexSelection};
pub use crate::format::{Format, OnDevice, Piece as FormatPiece, VORTEX_ADVICE};
pub use crate::provider::is_hidden;
pub use crate::scan::{DeviceDecoder, ScanMetrics};
