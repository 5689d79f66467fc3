//! Runs jobs: a bounded number at a time, in the order asked for, and only while they are wanted.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use datafusion::common::Result;
use tokio::sync::Semaphore;

use super::{Device, Share, Stream, in_task, is_too_large, off_workers, probe};

/// Each takes a thread, pinned memory and its scratch, and more would not make the card faster.
const MOST_JOBS: usize = 32;
/// Memory that goes unused for so long is given back.
const IDLE_TIME: Duration = Duration::from_secs(2);

pub(super) struct Jobs {
    slots: Arc<Semaphore>,
    has_run: AtomicBool,
    is_context_lost: AtomicBool,
}

/// Whom a job is for.
#[derive(Default)]
pub(super) struct Owner {
    pub(super) share: Option<Arc<Share>>,
    /// Dead once nobody waits for the job.
    pub(super) interest: Option<Weak<()>>,
}

impl Jobs {
    pub(super) fn new() -> Self {
        Self {
            slots: Arc::new(Semaphore::new(MOST_JOBS)),
            has_run: AtomicBool::new(false),
            is_context_lost: AtomicBool::new(false),
        }
    }

    pub(super) fn is_context_lost(&self) -> bool {
        self.is_context_lost.load(Relaxed)
    }
}

impl Device {
    /// Runs `job` on a stream of its own, off Tokio's workers, until the device has finished it.
    /// If the Future is dropped, the job fails at its next allocation or launch.
    #[doc(hidden)]
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        job: impl FnOnce(&Stream) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run_for(None, job).await
    }

    pub(super) async fn run_for<T: Send + 'static>(
        self: &Arc<Self>,
        share: Option<Arc<Share>>,
        job: impl FnOnce(&Stream) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (device, slots, wanted) =
            (Arc::clone(self), Arc::clone(&self.jobs.slots), Arc::new(()));
        let interest = Some(Arc::downgrade(&wanted));
        let start = move |slot| {
            off_workers(move || {
                let _slot = slot;
                device.run_here(Owner { share, interest }, job)
            })
        };
        match Arc::clone(&slots).try_acquire_owned() {
            Ok(slot) => start(Some(slot)).await,
            // A task, so that a reader who pauses does not sit on a slot.
            Err(_) => in_task(async move { start(slots.acquire_owned().await.ok()).await }).await,
        }
    }

    /// [`Device::run`] on the calling thread.
    #[doc(hidden)]
    pub fn run_blocking<T>(self: &Arc<Self>, job: impl FnOnce(&Stream) -> Result<T>) -> Result<T> {
        self.run_here(Owner::default(), job)
    }

    fn run_here<T>(
        self: &Arc<Self>,
        owner: Owner,
        job: impl FnOnce(&Stream) -> Result<T>,
    ) -> Result<T> {
        self.jobs.has_run.store(true, Relaxed);
        let result = Stream::open(self, owner).and_then(|stream| {
            let output = job(&stream)?;
            stream.wait().map(|()| output)
        });
        if result.as_ref().is_err_and(|error| !is_too_large(error)) {
            self.check_context();
        }
        self.jobs.has_run.store(true, Relaxed);
        result
    }

    /// Takes the card out of use if its context is lost. Only a new process gets another.
    pub(super) fn check_context(&self) {
        if let Err(error) = self.pool.check_context()
            && !self.jobs.is_context_lost()
        {
            probe::mark_lost(self.ordinal, &error.message());
            self.jobs.is_context_lost.store(true, Relaxed);
        }
    }

    /// Gives back idle memory from time to time, for as long as the card is in use.
    pub(super) fn tend(&self) {
        while !self.jobs.is_context_lost() {
            std::thread::sleep(IDLE_TIME);
            let trim = |_current| self.pool.trim_to_recent_use();
            let released = match self.jobs.has_run.swap(false, Relaxed) {
                true => self.context.enter().and_then(trim),
                false => self.release_unused(),
            };
            if let Err(error) = released {
                log::debug!("Idle GPU memory was not released: {error}");
            }
        }
    }

    /// Gives back all the device and pinned memory that is only kept for reuse.
    pub(super) fn release_unused(&self) -> Result<()> {
        let _current = self.context.enter()?;
        let mut lanes = self.idle_lanes.lock();
        let staging: Vec<_> = lanes.iter_mut().map(|lane| lane.staging.take()).collect();
        drop(lanes);
        drop(staging);
        self.ring.release_slots()?;
        self.pool.trim(0)
    }
}
