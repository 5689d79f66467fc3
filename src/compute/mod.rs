//! Algorithms over device memory.

pub(crate) mod codec;
pub(crate) mod column;
pub(crate) mod gather;
pub(crate) mod hash;
pub(crate) mod nulls;
pub(crate) mod partition;
pub(crate) mod prefix;
