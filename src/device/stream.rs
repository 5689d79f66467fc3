//! One job's queue of device work.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::Arc;

use arrow::buffer::{MutableBuffer, ScalarBuffer};
use arrow::datatypes::ArrowNativeType;
use cudarc::driver::result;
use datafusion::common::{Result, exec_err};

use super::driver::{Current, During, Event, Queue};
use super::host::HostClaim;
use super::jobs::Owner;
use super::memory::{DeviceBuffer, PADDING};
use super::module::Kernel;
use super::pinned::Pinned;
use super::pool::Allocation;
use super::shared::Ptr;
use super::{Device, is_too_large};

/// Room for a batch's tables on their way to the device, and its counts on their way back.
const STAGING: usize = 2 << 20;

/// Small tables share an allocation of this size, or less under a tiny limit.
const TABLE_ROOM: usize = 64 << 10;
const TABLE_ALIGNMENT: usize = 32;

/// The parts of a stream that are slow to make, and are kept from job to job.
pub(super) struct Lane {
    queue: Queue,
    event: Arc<Event>,
    /// Made when first needed.
    pub(super) staging: Option<Pinned>,
}

/// A launch's shape.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    blocks: usize,
    threads: u32,
    shared_bytes: usize,
}

impl Grid {
    /// `blocks` blocks of `threads` threads. A launch of no blocks does nothing.
    pub fn new(blocks: usize, threads: u32) -> Self {
        Self {
            blocks,
            threads,
            shared_bytes: 0,
        }
    }

    /// Blocks of `threads` threads, with one warp for each of `items`.
    pub fn warps(items: usize, threads: u32) -> Self {
        Self::new(items.div_ceil(threads as usize / 32), threads)
    }

    /// Gives each block `bytes` of `dynamic_shared()` memory.
    pub fn with_shared_memory(self, bytes: usize) -> Self {
        Self {
            shared_bytes: bytes,
            ..self
        }
    }
}

/// Device work that runs in the order in which it is enqueued.
///
/// The stream holds every buffer whose address it has given out until the job ends, so no memory
/// is reused while the device still works on it. [`Stream::scope`] lets go sooner.
pub struct Stream<'a> {
    device: &'a Arc<Device>,
    owner: Owner,
    may_overflow: Cell<bool>,
    has_overflowed: Cell<bool>,
    queue: Queue,
    event: Arc<Event>,
    staging: RefCell<Option<Pinned>>,
    staged: Cell<usize>,
    held: RefCell<Vec<Arc<Allocation>>>,
    /// What earlier tables left of their allocation.
    spare: RefCell<Option<DeviceBuffer>>,
    pending: Cell<bool>,
    launches: Cell<usize>,
    _current: Current,
}

impl<'a> Stream<'a> {
    pub(super) fn open(device: &'a Arc<Device>, owner: Owner) -> Result<Self> {
        let _current = device.context.enter()?;
        let idle = device.idle_lanes.lock().pop();
        let Lane {
            queue,
            event,
            staging,
        } = match idle {
            Some(lane) => lane,
            None => Lane {
                queue: Queue::try_new()?,
                event: Arc::new(Event::try_new()?),
                staging: None,
            },
        };
        Ok(Self {
            device,
            owner,
            may_overflow: Cell::new(true),
            has_overflowed: Cell::new(false),
            queue,
            event,
            staging: RefCell::new(staging),
            staged: Cell::new(0),
            held: RefCell::default(),
            spare: RefCell::default(),
            pending: Cell::new(false),
            launches: Cell::new(0),
            _current,
        })
    }

    /// The device that the stream runs on.
    pub fn device(&self) -> &'a Arc<Device> {
        self.device
    }

    /// The number of kernels launched so far, apart from those that move tables.
    pub fn launches(&self) -> usize {
        self.launches.get()
    }

    /// A buffer of `len` arbitrary bytes, aligned for any element. If the device has no room for it
    /// even after a short wait, it is in host memory that kernels reach across the link.
    pub fn alloc(&self, len: usize) -> Result<DeviceBuffer> {
        self.check_wanted()?;
        let (pool, size) = (&self.device.pool, len.saturating_add(PADDING));
        let allocation = match pool.allocate(size, self.enqueue(), !self.has_overflowed.get()) {
            Err(error) if is_too_large(&error) && self.may_overflow.get() => {
                self.has_overflowed.set(true);
                let claim = match &self.owner.share {
                    Some(share) => share.claim_overflow(size),
                    None => HostClaim::for_buffer(size, None),
                };
                pool.overflow(claim?)?
            }
            allocation => allocation?,
        };
        let buffer = DeviceBuffer::new(allocation, len);
        self.ptr::<u8>(&buffer);
        Ok(buffer)
    }

    /// For a job that brings new rows to the device, and could bring fewer. It lets jobs that are
    /// waiting for memory go first, and from now on fails rather than overflow to host memory.
    pub(crate) fn give_way(&self) {
        self.may_overflow.set(false);
        self.device.pool.make_way();
    }

    fn check_wanted(&self) -> Result<()> {
        match &self.owner.interest {
            Some(interest) if interest.strong_count() == 0 => exec_err!("The query was dropped"),
            _ => Ok(()),
        }
    }

    /// A buffer of `len` zero bytes.
    pub fn alloc_zeroed(&self, len: usize) -> Result<DeviceBuffer> {
        let buffer = self.alloc(len)?;
        self.set(&buffer, 0)?;
        Ok(buffer)
    }

    /// `buffer`'s address, valid until the job or the enclosing [`Stream::scope`] ends.
    pub fn ptr<T>(&self, buffer: &DeviceBuffer) -> Ptr<T> {
        let mut held = self.held.borrow_mut();
        // A batch's buffers mostly share one allocation.
        if !held
            .last()
            .is_some_and(|last| Arc::ptr_eq(last, &buffer.allocation))
        {
            held.push(Arc::clone(&buffer.allocation));
        }
        Ptr::at(buffer.address())
    }

    /// Runs `work`, waits for it, and lets go of the buffers that it used.
    pub fn scope<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let outside = self.held.borrow().len();
        let output = work()?;
        self.wait()?;
        self.held.borrow_mut().truncate(outside);
        Ok(output)
    }

    /// Sets each of `buffer`'s bytes.
    pub fn set(&self, buffer: &DeviceBuffer, byte: u8) -> Result<()> {
        if buffer.is_empty() {
            return Ok(());
        }
        let at = self.ptr::<u8>(buffer).0;
        // SAFETY: the range is the buffer's own, and the stream holds it.
        unsafe { result::memset_d8_async(at, byte, buffer.len(), self.enqueue().raw()) }
            .during("fill memory")
    }

    /// Copies `from` to the start of `to`.
    pub fn copy(&self, from: &DeviceBuffer, to: &DeviceBuffer) -> Result<()> {
        let len = from.len();
        if len == 0 {
            return Ok(());
        }
        let (from, to) = (self.ptr::<u8>(from).0, self.ptr::<u8>(&to.slice(0..len)).0);
        // SAFETY: the ranges are the buffers' own, and the stream holds them.
        unsafe { result::memcpy_dtod_async(to, from, len, self.enqueue().raw()) }
            .during("copy memory")
    }

    /// Puts a table of descriptors on the device. Bulk data goes through [`Stream::fill`].
    pub fn table<T: Copy>(&self, values: &[T]) -> Result<Ptr<T>> {
        let len = size_of_val(values);
        let mut spare = self.spare.borrow_mut();
        let room = match spare.take() {
            Some(room) if room.len() >= len => room,
            _ => {
                let shared = TABLE_ROOM.min(self.device.memory_limit() / 256);
                self.alloc(len.max(shared).next_multiple_of(TABLE_ALIGNMENT))?
            }
        };
        *spare = Some(room.slice(len.next_multiple_of(TABLE_ALIGNMENT)..room.len()));
        let buffer = room.slice(0..len);
        self.write(&buffer, values)?;
        Ok(self.ptr(&buffer))
    }

    /// Copies a few `values` to the start of `to`.
    pub fn write<T: Copy>(&self, to: &DeviceBuffer, values: &[T]) -> Result<()> {
        let len = size_of_val(values);
        let to = self.ptr::<u8>(&to.slice(0..len));
        self.through_staging(len, |staging, room, offset| {
            // SAFETY: `room` is not in use and is within `values`' length from `offset`. The copy
            // is untyped, since structs have padding. The stream holds `to`.
            unsafe {
                let from = values.as_ptr().cast::<u8>().add(offset);
                from.copy_to_nonoverlapping(staging.bytes(room.clone()).as_mut_ptr(), room.len());
                self.transfer(staging.ptr(&room), to.offset(offset), room.len())
            }
        })
    }

    /// Waits for the stream and returns a few values. Bulk data goes through a `Reader`.
    pub fn read<T: ArrowNativeType>(&self, from: &DeviceBuffer) -> Result<ScalarBuffer<T>> {
        let address = self.ptr::<u8>(from);
        let mut bytes = MutableBuffer::new(from.len());
        self.through_staging(from.len(), |staging, room, offset| {
            // SAFETY: `room` is not in use, and is read only after the wait. The stream holds `from`.
            unsafe {
                self.transfer(address.offset(offset), staging.ptr(&room), room.len())?;
                self.wait()?;
                bytes.extend_from_slice(staging.bytes(room));
            }
            Ok(())
        })?;
        Ok(bytes.into())
    }

    /// Calls `transfer` with unused staging room, and its offset, until `len` bytes are covered.
    fn through_staging(
        &self,
        len: usize,
        mut transfer: impl FnMut(&mut Pinned, Range<usize>, usize) -> Result<()>,
    ) -> Result<()> {
        let mut staging = self.staging.borrow_mut();
        let staging = match &mut *staging {
            Some(staging) => staging,
            none => none.insert(Pinned::try_new(STAGING)?),
        };
        for offset in (0..len).step_by(STAGING) {
            let piece = STAGING.min(len - offset);
            if self.staged.get() + piece > STAGING {
                self.wait()?;
            }
            let start = self.staged.get();
            self.staged.set((start + piece).next_multiple_of(64));
            transfer(staging, start..start + piece, offset)?;
        }
        Ok(())
    }

    /// Enqueues a kernel.
    ///
    /// # Safety
    /// `arguments` must be of the type that the kernel takes, and must lead it only to memory whose
    /// address this stream gave out.
    pub unsafe fn launch<A: Copy>(&self, kernel: Kernel, grid: Grid, arguments: A) -> Result<()> {
        self.check_wanted()?;
        self.launches
            .set(self.launches.get() + usize::from(grid.blocks > 0));
        // SAFETY: the caller's promise.
        unsafe { self.launch_uncounted(kernel, grid, arguments) }
    }

    /// # Safety
    /// As for [`Stream::launch`].
    pub(super) unsafe fn launch_uncounted<A: Copy>(
        &self,
        kernel: Kernel,
        grid: Grid,
        mut arguments: A,
    ) -> Result<()> {
        if grid.blocks == 0 {
            return Ok(());
        }
        let function = self.device.function(kernel)?;

        // SAFETY: the caller's promise. The driver refuses a shape that is out of range.
        unsafe {
            result::launch_kernel(
                function,
                (grid.blocks.try_into().unwrap_or(u32::MAX), 1, 1),
                (grid.threads, 1, 1),
                grid.shared_bytes.try_into().unwrap_or(u32::MAX),
                self.enqueue().raw(),
                &mut [(&raw mut arguments).cast()],
            )
        }
        .or_else(|error| Err(error).during(&format!("launch {}", kernel.name)))
    }

    /// Blocks until the device has done all the work enqueued so far.
    pub fn wait(&self) -> Result<()> {
        if self.pending.get() {
            let ring = &self.device.ring;
            if ring.is_busy() {
                self.event.record(self.queue)?;
                self.event.nap_while(|| ring.is_busy())?;
            }
            self.queue.wait()?;
            self.pending.set(false);
        }
        self.staged.set(0);
        Ok(())
    }

    /// Holds back later work until all that is now in `other` is done.
    pub(super) fn follow(&self, other: Queue) -> Result<()> {
        self.event.record(other)?;
        self.enqueue().follow(&self.event)
    }

    pub(super) fn enqueue(&self) -> Queue {
        self.pending.set(true);
        self.queue
    }
}

impl Drop for Stream<'_> {
    fn drop(&mut self) {
        // A job that failed may have left work behind. If the wait fails too, the context is lost
        // and runs nothing more.
        let _ = self.wait();
        self.device.idle_lanes.lock().push(Lane {
            queue: self.queue,
            event: Arc::clone(&self.event),
            staging: self.staging.take(),
        });
    }
}
