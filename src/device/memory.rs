//! Pooled device memory.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::result::{self, mem_pool};
use cudarc::driver::sys;
use datafusion::common::Result;

use super::driver::{Attributes, Context, During, Handle, Queue};
use super::foreign::Lender;

/// Every allocation is followed by this many bytes that kernels may read, so that wide loads need
/// no test at a buffer's end. Their contents are arbitrary.
pub(super) const PADDING: usize = 64;

/// Bytes of device memory held by buffers.
#[derive(Clone, Copy, Debug)]
pub struct MemoryUse {
    /// At present.
    pub now: usize,
    /// At the highest point.
    pub peak: usize,
}

/// The driver's stream-ordered pool, or its plain allocator on cards that have no pools.
pub(super) struct Pool {
    context: Context,
    pool: Option<Handle<sys::CUmemPoolHandle_st>>,
    /// Carries only frees. Memory is freed once no stream uses it, so these complete at once.
    frees: Queue,
    held: AtomicUsize,
    peak: AtomicUsize,
}

impl Pool {
    pub(super) fn try_new(context: Context, card: sys::CUdevice, has: &Attributes) -> Result<Self> {
        // SAFETY: the properties are plain data for which zero means "default", and the threshold
        // is the 64-bit integer that its attribute takes.
        let create = || unsafe {
            let mut properties: sys::CUmemPoolProps = std::mem::zeroed();
            properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
            properties.location.id = card;
            let pool = mem_pool::create(&properties)?;
            // By default the pool is emptied at every wait, and refilling it takes milliseconds.
            let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            let mut keep = has.memory as u64 / 2;
            mem_pool::set_attribute(pool, threshold, (&raw mut keep).cast())?;
            Ok(Handle(pool))
        };
        Ok(Self {
            context,
            pool: has
                .has_memory_pools
                .then(create)
                .transpose()
                .during("create a memory pool")?,
            frees: Queue::try_new()?,
            held: AtomicUsize::new(0),
            peak: AtomicUsize::new(0),
        })
    }

    /// `len` bytes, usable by work enqueued on `queue` from now on.
    pub(super) fn allocate(self: &Arc<Self>, len: usize, queue: Queue) -> Result<DeviceBuffer> {
        let size = len.saturating_add(PADDING);
        // SAFETY: the pool and the stream are never destroyed.
        let address = unsafe {
            match self.pool {
                Some(pool) => mem_pool::alloc_async(pool.0, size, queue.raw()),
                None => result::malloc_sync(size),
            }
        }
        .or_else(|error| Err(error).during(&format!("allocate {size} bytes")))?;
        self.peak
            .fetch_max(self.held.fetch_add(size, Relaxed) + size, Relaxed);
        let allocation = Arc::new(Allocation {
            pool: Arc::clone(self),
            address,
            size,
            lender: None,
        });
        Ok(DeviceBuffer {
            allocation,
            offset: 0,
            len,
        })
    }

    /// Another library's memory, which `lender` keeps alive. It does not count as ours.
    pub(super) fn borrow(
        self: &Arc<Self>,
        address: u64,
        len: usize,
        lender: Lender,
    ) -> DeviceBuffer {
        let allocation = Arc::new(Allocation {
            pool: Arc::clone(self),
            address,
            size: len,
            lender: Some(lender),
        });
        DeviceBuffer {
            allocation,
            offset: 0,
            len,
        }
    }

    pub(super) fn take_use(&self) -> MemoryUse {
        let now = self.held.load(Relaxed);
        MemoryUse {
            now,
            peak: self.peak.swap(now, Relaxed),
        }
    }

    pub(super) fn release_idle(&self) -> Result<()> {
        let Some(pool) = self.pool else { return Ok(()) };
        let _current = self.context.enter()?;
        self.frees.wait()?;
        // SAFETY: the pool is never destroyed.
        unsafe { mem_pool::trim_to(pool.0, 0) }.during("release memory")
    }
}

pub(super) struct Allocation {
    pool: Arc<Pool>,
    address: u64,
    size: usize,
    lender: Option<Lender>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.lender.is_some() {
            return;
        }
        let pool = &self.pool;
        pool.held.fetch_sub(self.size, Relaxed);
        // A failure here means a lost context, which the next job reports.
        let Ok(_current) = pool.context.enter() else {
            return;
        };
        // SAFETY: a stream holds every allocation that its work can reach until that work is done.
        let _ = unsafe {
            match pool.pool {
                Some(_) => result::free_async(self.address, pool.frees.raw()),
                None => result::free_sync(self.address),
            }
        };
    }
}

/// A shared range of device memory. The whole allocation lives as long as any slice of it.
#[derive(Clone)]
pub struct DeviceBuffer {
    pub(super) allocation: Arc<Allocation>,
    offset: usize,
    len: usize,
}

impl DeviceBuffer {
    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes in `range`.
    ///
    /// # Panics
    /// If the range is not within the buffer.
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(
            range.start <= range.end && range.end <= self.len,
            "{range:?} is not in {self:?}"
        );
        let allocation = Arc::clone(&self.allocation);
        Self {
            allocation,
            offset: self.offset + range.start,
            len: range.len(),
        }
    }

    pub(super) fn address(&self) -> u64 {
        self.allocation.address + self.offset as u64
    }
}

impl fmt::Debug for DeviceBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {:#x}", self.len, self.address())
    }
}

/// Lays many buffers out in one allocation, so that allocations do not grow with columns.
#[derive(Debug, Default)]
pub struct Arena {
    len: usize,
}

impl Arena {
    /// A sector's multiple, so that buffers share none, and enough for any element.
    const ALIGNMENT: usize = 128;

    /// Sets `len` bytes aside, and returns their place in the allocation to come.
    pub fn reserve(&mut self, len: usize) -> Range<usize> {
        let start = self.len;
        self.len = (start + len).next_multiple_of(Self::ALIGNMENT);
        start..start + len
    }

    /// The bytes to allocate.
    pub fn size(&self) -> usize {
        self.len
    }
}
