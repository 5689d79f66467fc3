//! Owning wrappers around the driver's handles, and its errors as DataFusion's.

use std::marker::PhantomData;
use std::time::Duration;

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use datafusion::common::{DataFusionError, Result};

/// Turns a driver call's failure into an error that says what was being done.
pub(super) trait During<T> {
    fn during(self, action: &str) -> Result<T>;
}

impl<T> During<T> for Result<T, DriverError> {
    fn during(self, action: &str) -> Result<T> {
        self.map_err(|error| {
            let message = format!("The GPU failed to {action}: {}", describe(error));
            match error.0 {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => DataFusionError::ResourcesExhausted(message),
                _ => DataFusionError::Execution(message),
            }
        })
    }
}

impl During<()> for CUresult {
    fn during(self, action: &str) -> Result<()> {
        self.result().during(action)
    }
}

pub(super) fn describe(error: DriverError) -> String {
    let text = error.error_string().unwrap_or_default().to_string_lossy();
    format!("{text} ({:?})", error.0)
}

/// A card's sizes and limits, from which launch shapes and batch sizes are derived.
#[derive(Clone, Debug)]
pub struct Attributes {
    /// The product name.
    pub name: String,
    /// The compute capability: 90 for sm_90.
    pub architecture: u32,
    /// The number of streaming multiprocessors.
    pub multiprocessors: usize,
    /// The most shared memory that one block can be given, in bytes.
    pub shared_memory: usize,
    /// The card's memory, in bytes.
    pub memory: usize,
    pub(super) handle: sys::CUdevice,
    pub(super) has_memory_pools: bool,
    /// Whether a pool can be given a greatest size.
    pub(super) has_pool_sizes: bool,
}

impl Attributes {
    pub(super) fn read(card: sys::CUdevice, driver_version: i32) -> Result<Self, DriverError> {
        // SAFETY: `card` came from the driver.
        let get = |which| unsafe { result::device::get_attribute(card, which) };
        let major = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(Self {
            name: result::device::get_name(card)?,
            architecture: (major * 10 + minor) as u32,
            multiprocessors: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_memory: get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                as usize,
            // SAFETY: as above.
            memory: unsafe { result::device::total_mem(card) }?,
            handle: card,
            has_pool_sizes: driver_version >= 12020,
            has_memory_pools: get(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0,
        })
    }
}

/// A driver handle. The driver's API is thread-safe, but its handles are raw pointers.
pub(super) struct Handle<T>(pub(super) *mut T);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Copy for Handle<T> {}
// SAFETY: a handle is only ever passed to the driver, which locks for itself.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

/// The card's primary context, which other CUDA libraries in the process share. It is never
/// released, so the streams and modules made in it need no destructors.
#[derive(Clone, Copy)]
pub(super) struct Context(Handle<sys::CUctx_st>);

impl Context {
    pub(super) fn retain_primary(card: sys::CUdevice) -> Result<Self> {
        // SAFETY: `card` came from the driver.
        let context = unsafe { result::primary_ctx::retain(card) }.during("create a context")?;
        Ok(Self(Handle(context)))
    }

    /// Makes this the thread's context until the guard drops, then restores the embedder's.
    pub(super) fn enter(self) -> Result<Current> {
        // SAFETY: the context is never released.
        unsafe { sys::cuCtxPushCurrent_v2(self.0.0) }.during("enter its context")?;
        Ok(Current(PhantomData))
    }
}

pub(super) struct Current(PhantomData<*const ()>);

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this guard cannot leave the thread that pushed the context.
        let _ = unsafe { sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) };
    }
}

/// A queue of device work that does not synchronise with the default stream.
#[derive(Clone, Copy)]
pub(super) struct Queue(Handle<sys::CUstream_st>);

impl Queue {
    pub(super) fn try_new() -> Result<Self> {
        let kind = result::stream::StreamKind::NonBlocking;
        Ok(Self(Handle(
            result::stream::create(kind).during("create a stream")?,
        )))
    }

    pub(super) fn raw(self) -> sys::CUstream {
        self.0.0
    }

    /// Waits by spinning, which wakes soonest.
    pub(super) fn wait(self) -> Result<()> {
        // SAFETY: streams are never destroyed.
        unsafe { result::stream::synchronize(self.raw()) }.during("finish its work")
    }

    /// Holds back this queue's later work until `event`'s last recording has passed.
    pub(super) fn follow(self, event: &Event) -> Result<()> {
        // SAFETY: streams are never destroyed, and the event is borrowed.
        unsafe { sys::cuStreamWaitEvent(self.raw(), event.0.0, 0) }.during("order two streams")
    }
}

/// It may be dropped only while the context is current.
pub(super) struct Event(Handle<sys::CUevent_st>);

impl Event {
    pub(super) fn try_new() -> Result<Self> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING;
        Ok(Self(Handle(
            result::event::create(flags).during("create an event")?,
        )))
    }

    pub(super) fn record(&self, queue: Queue) -> Result<()> {
        // SAFETY: streams are never destroyed, and the event is borrowed.
        unsafe { result::event::record(self.0.0, queue.raw()) }.during("record an event")
    }

    /// Waits by spinning.
    pub(super) fn wait(&self) -> Result<()> {
        // SAFETY: the event is borrowed.
        unsafe { result::event::synchronize(self.0.0) }.during("finish its work")
    }

    /// Waits by napping, which leaves the core to others, until the event has passed or
    /// `keep_napping` says no.
    pub(super) fn nap_while(&self, keep_napping: impl Fn() -> bool) -> Result<()> {
        const NAP: Duration = Duration::from_micros(40);
        while keep_napping() {
            // SAFETY: the event is borrowed.
            match unsafe { sys::cuEventQuery(self.0.0) } {
                CUresult::CUDA_ERROR_NOT_READY => std::thread::sleep(NAP),
                status => return status.during("finish its work"),
            }
        }
        Ok(())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the only handle, and the driver lets a pending event pass first.
        let _ = unsafe { result::event::destroy(self.0.0) };
    }
}
