//! The one integration-test binary: linking DataFusion is slow, so every suite is a module of it.

mod arrays;
#[cfg(all(feature = "cli", feature = "distributed", target_os = "linux"))]
mod cluster;
mod codecs;
mod decoding;
#[cfg(target_os = "linux")]
mod embedding;
#[path = "../../fuzz/src/lib.rs"]
mod fuzz;
mod gpu;
mod kernels;
#[cfg(target_os = "linux")]
mod memory;
mod nulls;
mod operators;
mod partition;
mod random;
#[macro_use]
mod sql;
mod sqllogictest;
#[cfg(unix)]
mod storage;
#[cfg(feature = "vortex")]
mod vortex;
