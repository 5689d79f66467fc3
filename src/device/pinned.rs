//! Page-locked host memory, the only kind that the device copies from and to at full speed.

use std::ops::Range;

use cudarc::driver::{result, sys};
use datafusion::common::Result;

use super::driver::{During, Handle, Queue};

/// A pinned block. Pinning takes half a millisecond a megabyte, so blocks are kept for good.
pub(super) struct Pinned {
    start: Handle<u8>,
    len: usize,
}

impl Pinned {
    pub(super) fn try_new(len: usize) -> Result<Self> {
        // SAFETY: the block is initialised before any reference to it is made.
        let start = unsafe {
            let start = result::malloc_host(len, 0)
                .during("pin host memory")?
                .cast::<u8>();
            start.write_bytes(0, len);
            start
        };
        Ok(Self {
            start: Handle(start),
            len,
        })
    }

    /// # Safety
    /// No copy that touches `range` may be in flight.
    pub(super) unsafe fn bytes(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: the range is within the block, and the caller rules out the device.
        unsafe { std::slice::from_raw_parts_mut(self.at(&range), range.len()) }
    }

    /// # Safety
    /// The device memory at `to` must stay allocated, and `range` unchanged, until the copy is done.
    pub(super) unsafe fn send(&self, range: Range<usize>, to: u64, queue: Queue) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { sys::cuMemcpyHtoDAsync_v2(to, self.at(&range).cast(), range.len(), queue.raw()) }
            .during("copy from the host")
    }

    /// # Safety
    /// The device memory at `from` must stay allocated, and `range` unused, until the copy is done.
    pub(super) unsafe fn receive(
        &self,
        range: Range<usize>,
        from: u64,
        queue: Queue,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { sys::cuMemcpyDtoHAsync_v2(self.at(&range).cast(), from, range.len(), queue.raw()) }
            .during("copy to the host")
    }

    fn at(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.len);
        self.start.0.wrapping_add(range.start)
    }
}
