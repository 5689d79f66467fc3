//! Algorithms over device memory.

pub(crate) mod codec;
