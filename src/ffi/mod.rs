//! The [Arrow C Device interfaces](https://arrow.apache.org/docs/format/CDeviceDataInterface.html),
//! out and in.

mod export;
mod import;
mod stream;

use std::ffi::c_void;

use arrow::ffi::FFI_ArrowArray;

pub use self::stream::ArrowDeviceArrayStream;

/// `ARROW_DEVICE_CUDA`.
const CUDA: i32 = 2;

/// C's `struct ArrowDeviceArray`. Dropping it releases it.
///
/// Take one from C, and leave that released, with `std::ptr::replace(from, Self::empty())`.
#[repr(C)]
#[derive(Debug)]
pub struct ArrowDeviceArray {
    /// The array, whose buffers are on the device.
    pub array: FFI_ArrowArray,
    /// The device's ordinal.
    pub device_id: i64,
    /// 2 for CUDA.
    pub device_type: i32,
    /// Null, or points at the `CUevent` after which the buffers are ready.
    pub sync_event: *mut c_void,
    /// Zeros.
    pub reserved: [i64; 3],
}

// SAFETY: the specification ties an array to no thread, and nothing changes one through `&`.
unsafe impl Send for ArrowDeviceArray {}
// SAFETY: as above.
unsafe impl Sync for ArrowDeviceArray {}

impl ArrowDeviceArray {
    /// A released array, for a producer to fill.
    pub fn empty() -> Self {
        Self {
            array: FFI_ArrowArray::empty(),
            device_id: 0,
            device_type: 0,
            sync_event: std::ptr::null_mut(),
            reserved: [0; 3],
        }
    }
}
