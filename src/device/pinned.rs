//! Page-locked host memory, the only kind that the device copies from and to at full speed.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys;
use datafusion::common::{DataFusionError, Result, resources_err};

use super::driver::{During, Handle, Queue};
use super::shared::Ptr;

const PAGE: usize = 64 << 10;
const HUGE_PAGE: usize = 2 << 20;

static TOTAL: AtomicUsize = AtomicUsize::new(0);

/// The bytes that are pinned.
pub(super) fn total() -> usize {
    TOTAL.load(Relaxed)
}

/// Pinned bytes. Pinning takes a third of a millisecond a megabyte, so they are worth keeping.
/// They may be dropped only while the context is current, and no work on the device uses them.
pub(super) struct Pinned {
    block: Arc<Block>,
    start: Handle<u8>,
    on_device: Ptr<u8>,
    len: usize,
}

struct Block {
    start: Handle<u8>,
    layout: Layout,
    is_registered: bool,
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the block was allocated with this layout, and nothing uses it any more.
        unsafe {
            if self.is_registered {
                let _ = sys::cuMemHostUnregister(self.start.0.cast());
                TOTAL.fetch_sub(self.layout.size(), Relaxed);
            }
            System.dealloc(self.start.0, self.layout);
        }
    }
}

impl Pinned {
    pub(super) fn try_new(len: usize) -> Result<Self> {
        let page = if len < HUGE_PAGE { PAGE } else { HUGE_PAGE };
        let layout = Layout::from_size_align(len.max(1).next_multiple_of(page), page)
            .map_err(|error| DataFusionError::External(error.into()))?;
        // SAFETY: the size is not zero.
        let start = unsafe { System.alloc(layout) };
        if start.is_null() {
            return resources_err!("The host has no memory to pin");
        }
        let mut block = Block {
            start: Handle(start),
            layout,
            is_registered: false,
        };
        // SAFETY: the block is ours, and is initialised before any reference to it is made.
        unsafe {
            // On huge pages, filling the block takes a quarter less time. It is only advice.
            #[cfg(target_os = "linux")]
            libc::madvise(start.cast(), layout.size(), libc::MADV_HUGEPAGE);
            start.write_bytes(0, layout.size());
            let flags = sys::CU_MEMHOSTREGISTER_DEVICEMAP;
            sys::cuMemHostRegister_v2(start.cast(), layout.size(), flags)
                .during("pin host memory")?;
        }
        block.is_registered = true;
        TOTAL.fetch_add(layout.size(), Relaxed);
        let mut on_device = 0;
        // SAFETY: the driver writes one address.
        unsafe { sys::cuMemHostGetDevicePointer_v2(&mut on_device, start.cast(), 0) }
            .during("map host memory")?;
        Ok(Self {
            block: Arc::new(block),
            start: Handle(start),
            on_device: Ptr::at(on_device),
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

    /// The address at which kernels see `range`.
    pub(super) fn ptr(&self, range: &Range<usize>) -> Ptr<u8> {
        self.on_device.offset(range.start)
    }

    /// The two halves, as blocks of their own.
    pub(super) fn halves(self) -> [Self; 2] {
        let len = self.len / 2;
        [0, len].map(|at| Self {
            block: Arc::clone(&self.block),
            start: Handle(self.start.0.wrapping_add(at)),
            on_device: self.on_device.offset(at),
            len,
        })
    }

    fn at(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.len);
        self.start.0.wrapping_add(range.start)
    }
}
