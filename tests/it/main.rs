//! The one integration-test binary: linking DataFusion is slow, so every suite is a module of it.

mod arrays;
mod codecs;
mod decoding;
mod gpu;
mod kernels;
mod nulls;
mod operators;
mod partition;
mod random;
mod sql;
#[cfg(feature = "vortex")]
mod vortex;
