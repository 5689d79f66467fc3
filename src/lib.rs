//! Runs Apache DataFusion on an NVIDIA GPU.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod array;
mod device;
#[doc(hidden)]
pub mod internals;

pub use array::{DeviceArray, DeviceBatch};
pub use device::{Device, MemoryUse};
