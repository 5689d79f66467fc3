//! Algorithms over device memory.

pub(crate) mod arrow_layout;
pub(crate) mod bounds;
pub(crate) mod codec;
pub(crate) mod column;
pub(crate) mod compact;
pub(crate) mod concat;
pub(crate) mod dictionary;
pub(crate) mod expr;
pub(crate) mod gather;
pub(crate) mod group;
pub(crate) mod hash;
pub(crate) mod items;
pub(crate) mod nulls;
pub(crate) mod pairs;
pub(crate) mod partition;
pub(crate) mod prefix;
pub(crate) mod reduce;
pub(crate) mod select;
pub(crate) mod sort;
pub(crate) mod values;

use crate::device::{Header, source};

const FLOATS: Header = source!("floats.cuh");

/// The NaN that the host makes of 0/0. Its sign decides where it sorts, so kernels make the same.
const HOST_NAN: u64 = match cfg!(target_arch = "x86_64") {
    true => 0xfff8 << 48,
    false => 0x7ff8 << 48,
};
