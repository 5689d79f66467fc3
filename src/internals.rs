//! What the project's own tests and benchmarks reach. None of it is a promise.

pub use crate::device::{
    Arena, DeviceBuffer, Grid, Header, Kernel, Module, Nvrtc, Ptr, Report, Stream,
};

/// Every kernel module.
pub static MODULES: &[&Module] = &[&crate::array::STRINGS_MODULE];
