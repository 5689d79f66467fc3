//! The API for engines that want the columns where they are: scans without SQL, DataFrames as
//! device batches, and operators and kernels of their own.

mod frame;
mod job;
mod scan;

pub use self::frame::DeviceDataFrame;
pub use self::job::{CudaKernel, DeviceJob};
pub use self::scan::DeviceScan;
