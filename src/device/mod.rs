//! The GPU: its context, memory, streams and kernels. Nothing above this layer calls CUDA.
//!
//! Device work is written as plain functions over a [`Stream`], which may wait for it.
//! [`Device::run`] takes such a function off Tokio's workers and gives its completion as a Future.
//! A job ends when the device has finished it, so whatever it returns is ready for any other job.

mod cache;
mod driver;
mod foreign;
mod heap;
mod host;
mod jobs;
mod memory;
mod module;
mod nvrtc;
mod pinned;
mod pool;
mod probe;
mod resident;
mod ring;
mod share;
mod shared;
mod stream;
mod tasks;
mod transfer;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result};
use parking_lot::Mutex;

pub use driver::Attributes;
pub use foreign::Lender;
pub(crate) use host::HostClaim;
pub use memory::{Arena, DeviceBuffer};
pub(crate) use module::source;
pub use module::{Header, Kernel, Module};
pub use nvrtc::Nvrtc;
pub use pool::MemoryUse;
pub(crate) use resident::{Block, Name, Visit};
pub use ring::{Reader, Turn};
pub(crate) use share::{Grant, Share};
pub(crate) use shared::shared;
pub use shared::{Array, Ptr, Report};
pub use stream::{Grid, Stream};
pub(crate) use tasks::{in_task, is_too_large, join, off_workers};
pub(crate) use transfer::MODULE as TRANSFER_MODULE;

use driver::Context;
use jobs::Jobs;
use module::LoadedModules;
use pool::Pool;
use ring::Ring;
use share::Shares;
use stream::Lane;

static DEVICES: Mutex<BTreeMap<usize, Arc<Device>>> = Mutex::new(BTreeMap::new());

/// One GPU's runtime. A process has one for each card that it uses, shared by all sessions.
pub struct Device {
    ordinal: usize,
    context: Context,
    attributes: Attributes,
    pool: Arc<Pool>,
    shares: Shares,
    jobs: Jobs,
    ring: Ring,
    modules: LoadedModules,
    idle_lanes: Mutex<Vec<Lane>>,
}

impl Device {
    /// The runtime of card `ordinal`, started on first use. The error says what is missing.
    pub async fn get(ordinal: usize) -> Result<Arc<Self>> {
        match Self::started(ordinal) {
            Some(device) => Ok(device),
            None => off_workers(move || Self::get_blocking(ordinal)).await,
        }
    }

    /// [`Device::get`] for threads that may block.
    pub fn get_blocking(ordinal: usize) -> Result<Arc<Self>> {
        static STARTING: Mutex<()> = Mutex::new(());
        let _starting = STARTING.lock();
        if let Some(device) = Self::started(ordinal) {
            return Ok(device);
        }
        let card = probe::card(ordinal).map_err(|missing| {
            DataFusionError::Execution(format!("The GPU cannot be used: {missing}"))
        })?;
        let context = Context::retain_primary(card.attributes.handle)?;
        let _current = context.enter()?;
        let device = Arc::new(Self {
            ordinal,
            context,
            pool: Arc::new(Pool::try_new(context, &card.attributes)?),
            shares: Shares::default(),
            jobs: Jobs::new(),
            ring: Ring::try_new(context)?,
            modules: LoadedModules::new(card.nvrtc, card.target),
            attributes: card.attributes,
            idle_lanes: Mutex::default(),
        });
        let tended = Arc::clone(&device);
        let thread = std::thread::Builder::new().name("gpu-idle".into());
        thread.spawn(move || tended.tend())?;
        DEVICES.lock().insert(ordinal, Arc::clone(&device));
        Ok(device)
    }

    fn started(ordinal: usize) -> Option<Arc<Self>> {
        let device = DEVICES.lock().get(&ordinal).cloned();
        device.filter(|device| !device.jobs.is_context_lost())
    }

    /// Says what keeps card `ordinal` from being used, without creating a context.
    #[doc(hidden)]
    pub fn probe(ordinal: usize) -> Result<(), String> {
        probe::card(ordinal).map(drop)
    }

    /// What [`Device::probe`] would say, if that is known and costs nothing.
    pub(crate) fn known_missing(ordinal: usize) -> Option<String> {
        probe::known_missing(ordinal)
    }

    /// Whether this process has already paid for the card's context.
    #[doc(hidden)]
    pub fn is_warm(ordinal: usize) -> bool {
        Self::started(ordinal).is_some()
    }

    /// Whether this user has yet to compile any kernel, as far as can be told without the driver.
    pub(crate) fn has_no_kernels_on_disk() -> bool {
        cache::KernelCache::of_user().is_empty()
    }

    /// The card's number, as CUDA numbers them.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// The card's sizes and limits.
    #[doc(hidden)]
    pub fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    /// The bytes that other programs have left to this one.
    pub(crate) fn memory_within_reach(&self) -> Result<usize> {
        (self.pool.within_reach()).inspect_err(|_| self.check_context())
    }

    /// What `gpu.memory_limit` came to for the latest query, in bytes.
    pub fn memory_limit(&self) -> usize {
        self.pool.limit()
    }

    /// The memory that is held now. Its peaks and sums are those since the last call.
    pub fn take_memory_use(&self) -> MemoryUse {
        self.pool.take_use()
    }

    /// The columns that are kept between queries.
    pub(crate) fn resident(&self) -> &resident::Resident {
        &self.pool.resident
    }

    /// The device memory in which columns are kept for later queries.
    pub fn cached_bytes(&self) -> usize {
        self.resident().bytes()
    }

    /// Lets go of those columns.
    pub fn clear_cache(&self) {
        self.resident().give_way(usize::MAX);
    }

    /// Hands memory that no buffer uses back to the driver, as a few idle seconds also do.
    pub fn release_idle_memory(&self) -> Result<()> {
        self.release_unused()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device")
            .field(&self.attributes.name)
            .finish()
    }
}
