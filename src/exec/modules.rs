//! The list of kernel modules, which warming loads and the tests compile.

use crate::array;
use crate::compute::{
    arrow_layout, codec, concat, dictionary, gather, group, hash, items, nulls, pairs, partition,
    prefix, reduce, select, sort,
};
use crate::device::{self, Module};
use crate::format::parquet::decode;

/// Every kernel module whose source is fixed.
pub static MODULES: &[&Module] = &[
    &device::TRANSFER_MODULE,
    &array::STRINGS_MODULE,
    &arrow_layout::MODULE,
    &codec::LZ4_MODULE,
    &codec::SNAPPY_MODULE,
    &codec::TILES_MODULE,
    &codec::ZSTD_MODULE,
    &concat::MODULE,
    &dictionary::MODULE,
    group::MODULES[0],
    group::MODULES[1],
    group::MODULES[2],
    &items::MODULE,
    &pairs::MODULE,
    &reduce::MODULE,
    &reduce::FINISH_MODULE,
    &select::MODULE,
    &sort::MODULE,
    &decode::OPEN,
    &decode::LEVELS,
    &decode::TEXT,
    &decode::DELTA,
    &decode::EXPAND,
    &gather::MODULE,
    &hash::MODULE,
    &nulls::MODULE,
    &partition::COUNT_MODULE,
    &partition::MOVE_MODULE,
    &prefix::MODULE,
    #[cfg(feature = "vortex")]
    &crate::format::vortex::decode::CASCADE,
    #[cfg(feature = "vortex")]
    &crate::format::vortex::decode::SYMBOLS,
];
