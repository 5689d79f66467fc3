//! Other libraries' memory, events and kernels in our jobs.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys;
use datafusion::common::{Result, exec_err};

use super::driver::During;
use super::memory::PADDING;
use super::{DeviceBuffer, Stream};

/// No card maps memory in smaller pieces.
const SMALLEST_PAGE: u64 = 4096;

/// What keeps another library's memory alive.
pub type Lender = Arc<dyn Send + Sync>;

impl Stream<'_> {
    /// The `CUstream`, for work that others enqueue. The job waits for that too.
    pub fn raw(&self) -> *mut c_void {
        self.enqueue().raw().cast()
    }

    /// `buffer`'s address as a number, for as long as [`Stream::ptr`] gives it.
    pub fn address(&self, buffer: &DeviceBuffer) -> u64 {
        self.ptr::<u8>(buffer).0
    }

    /// Holds back later work until `event` has passed.
    ///
    /// # Safety
    /// It must be a live `CUevent`.
    pub unsafe fn follow_event(&self, event: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { sys::cuStreamWaitEvent(self.enqueue().raw(), event.cast(), 0) }
            .during("wait for another library's event")
    }

    /// Where the allocation that holds `address` ends, if it is device memory.
    pub fn end_of_allocation(&self, address: u64) -> Option<u64> {
        let (mut start, mut size) = (0, 0);
        // SAFETY: the driver only looks the address up, and writes two integers.
        let found = unsafe { sys::cuMemGetAddressRange_v2(&mut start, &mut size, address) };
        found.result().ok().map(|()| start + size as u64)
    }

    /// Another library's `len` bytes at `address` as a buffer that kernels can take. They are copied
    /// if they lack `alignment`, or if reading the padding behind them might fault.
    ///
    /// # Safety
    /// If the bytes are in device memory, they must stay there, unchanged, while `lender` lives.
    pub unsafe fn adopt(
        &self,
        address: u64,
        len: usize,
        alignment: usize,
        lender: &Lender,
    ) -> Result<DeviceBuffer> {
        if len == 0 {
            return self.alloc(0);
        }
        let Some(allocated) = self.end_of_allocation(address) else {
            return exec_err!("the buffer at {address:#x} is not in a GPU's memory");
        };
        let borrowed = self.device().pool.borrow(address, Arc::clone(lender));
        let borrowed = DeviceBuffer::new(borrowed, len);
        let end = address + len as u64;
        let mapped = allocated.max(end.next_multiple_of(SMALLEST_PAGE));
        if address.is_multiple_of(alignment as u64) && end + PADDING as u64 <= mapped {
            return Ok(borrowed);
        }
        let own = self.alloc(len)?;
        self.copy(&borrowed, &own)?;
        Ok(own)
    }
}
