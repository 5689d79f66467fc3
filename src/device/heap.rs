//! The driver's allocator.

use cudarc::driver::result::{self, DriverError, mem_pool};
use cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};
use datafusion::common::Result;

use super::driver::{Attributes, Context, During, Handle, Queue};

/// The driver grows a pool by so much at a time, and rounds its greatest size up to match.
const GRANULE: usize = 32 << 20;

/// A stream-ordered pool that cannot outgrow its size, or the plain allocator on cards that have no
/// pools. Its methods need the context to be current.
pub(super) struct Heap {
    context: Context,
    pool: Option<Handle<sys::CUmemPoolHandle_st>>,
    /// Carries only frees. Memory is freed once no stream uses it, so these complete at once.
    frees: Queue,
    pub(super) size: usize,
}

impl Heap {
    pub(super) fn try_new(
        context: Context,
        card: &Attributes,
        frees: Queue,
        size: usize,
    ) -> Result<Self> {
        // SAFETY: the properties are plain data for which zero means "default", and the threshold
        // is the 64-bit integer that its attribute takes.
        let create = || unsafe {
            let mut properties: sys::CUmemPoolProps = std::mem::zeroed();
            properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
            properties.location.id = card.handle;
            if card.has_pool_sizes {
                properties.maxSize = (size.min(card.memory) / GRANULE).max(1) * GRANULE;
            }
            let pool = mem_pool::create(&properties)?;
            // By default the pool is emptied at every wait, and refilling it takes milliseconds.
            let mut keep = size.max(GRANULE) as u64;
            let threshold = Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            mem_pool::set_attribute(pool, threshold, (&raw mut keep).cast())?;
            Ok(Handle(pool))
        };
        let pool = card.has_memory_pools.then(create).transpose();
        Ok(Self {
            context,
            pool: pool.during("create a memory pool")?,
            frees,
            size,
        })
    }

    /// The address of `size` bytes, usable by work enqueued on `queue` from now on.
    pub(super) fn allocate(&self, size: usize, queue: Queue) -> Result<u64, DriverError> {
        // SAFETY: the pool lives as long as this, and streams are never destroyed.
        unsafe {
            match self.pool {
                Some(pool) => mem_pool::alloc_async(pool.0, size, queue.raw()),
                None => result::malloc_sync(size),
            }
        }
    }

    /// # Safety
    /// `address` must be from [`Heap::allocate`], and out of reach of all work on the device.
    pub(super) unsafe fn free(&self, address: u64) {
        // SAFETY: the caller's promise. A failure means a lost context, which jobs report.
        let _ = unsafe {
            match self.pool {
                Some(_) => result::free_async(address, self.frees.raw()),
                None => result::free_sync(address),
            }
        };
    }

    /// Gives back what no buffer uses, down to `kept` bytes in all.
    pub(super) fn trim(&self, kept: usize) -> Result<()> {
        let Some(pool) = self.pool else { return Ok(()) };
        self.frees.wait()?;
        // SAFETY: the pool lives as long as this.
        unsafe { mem_pool::trim_to(pool.0, kept) }.during("release memory")
    }

    /// The bytes that the driver has set aside for the pool, if there is one.
    pub(super) fn reserved(&self) -> Option<usize> {
        self.read(Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
    }

    /// The most that [`Heap::reserved`] has been since the last call.
    pub(super) fn take_reserved_peak(&self) -> Option<usize> {
        let high = Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH;
        let (peak, mut reset) = (self.read(high)?, 0_u64);
        // SAFETY: the pool lives as long as this, and the attribute is a 64-bit integer.
        unsafe { mem_pool::set_attribute(self.pool?.0, high, (&raw mut reset).cast()) }.ok()?;
        Some(peak.max(self.reserved()?))
    }

    fn read(&self, which: Attribute) -> Option<usize> {
        let mut bytes = 0_u64;
        // SAFETY: the pool lives as long as this, and the attribute is a 64-bit integer.
        unsafe { mem_pool::get_attribute(self.pool?.0, which, (&raw mut bytes).cast()) }.ok()?;
        Some(bytes as usize)
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        if let (Some(pool), Ok(_current)) = (self.pool, self.context.enter()) {
            let _ = self.trim(0);
            // SAFETY: every allocation holds its heap, so none is left.
            let _ = unsafe { mem_pool::destroy(pool.0) };
        }
    }
}
