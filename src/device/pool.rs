//! The limit on device memory, and what an allocation does when it is reached.

use std::mem::replace;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::result;
use datafusion::common::{Result, resources_err};
use parking_lot::{Condvar, Mutex};

use super::driver::{Attributes, Context, During, Queue};
use super::foreign::Lender;
use super::heap::Heap;
use super::host::{self, HostClaim};
use super::is_too_large;
use super::pinned::{self, Pinned};
use super::resident::Resident;

/// The share of the card's free memory that is the limit, unless one is set.
const DEFAULT_SHARE: f64 = 0.85;

/// Whatever the limit, one in so many free bytes is left for kernels and their stacks.
const HEADROOM: usize = 32;

/// An allocation waits for other jobs about as long as doing without device memory would cost it.
const LEAST_PATIENCE: Duration = Duration::from_millis(10);
const BYTES_PER_PATIENT_MICROSECOND: usize = 512;

/// The memory that a device's runtime holds, in bytes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MemoryUse {
    /// The device memory that buffers hold at present.
    pub now: usize,
    /// The same at the highest point.
    pub peak: usize,
    /// The device memory that the driver has set aside for them at present, with its gaps and what
    /// is kept for reuse.
    pub reserved: usize,
    /// The same at the highest point.
    pub reserved_peak: usize,
    /// The page-locked host memory of the whole process, for transfers and for what overflowed.
    pub pinned: usize,
    /// The host memory of the whole process that stands in for device memory at present.
    pub on_host: usize,
    /// The sum of the buffers that found no room on the device, and were put in host memory.
    pub overflowed: usize,
}

/// All the memory that kernels work in.
pub(super) struct Pool {
    context: Context,
    card: Attributes,
    frees: Queue,
    state: Mutex<State>,
    /// Told of each free, and of each allocation that stops waiting.
    changed: Condvar,
    pub(super) resident: Resident,
}

struct State {
    heap: Arc<Heap>,
    /// The limit that was set, and the session that set it.
    chosen: Option<(usize, String)>,
    limit: usize,
    held: usize,
    peak: usize,
    overflowed: usize,
    /// The most that was held since the last [`Pool::trim_to_recent_use`].
    recent_peak: usize,
    frees: u64,
    waiting: usize,
}

/// A range of memory that kernels can reach, which is freed when this is dropped.
pub(super) struct Allocation {
    pool: Arc<Pool>,
    pub(super) address: u64,
    /// Present until it is dropped.
    place: Option<Place>,
}

enum Place {
    Device { heap: Arc<Heap>, size: usize },
    Host { _memory: Pinned, _claim: HostClaim },
    Foreign { _lender: Lender },
}

impl Pool {
    pub(super) fn try_new(context: Context, card: &Attributes) -> Result<Self> {
        let (frees, limit) = (Queue::try_new()?, default_limit(free_on_card()?));
        let state = State {
            heap: Arc::new(Heap::try_new(context, card, frees, limit)?),
            chosen: None,
            limit,
            held: 0,
            peak: 0,
            overflowed: 0,
            recent_peak: 0,
            frees: 0,
            waiting: 0,
        };
        Ok(Self {
            context,
            card: card.clone(),
            frees,
            state: Mutex::new(state),
            changed: Condvar::new(),
            resident: Resident::default(),
        })
    }

    pub(super) fn limit(&self) -> usize {
        self.state.lock().limit
    }

    /// The most that the limit could be, beside what other programs hold now.
    pub(super) fn within_reach(&self) -> Result<usize> {
        let _current = self.context.enter()?;
        let (free, state) = (free_on_card()?, self.state.lock());
        Ok(free + state.heap.reserved().unwrap_or(state.held))
    }

    /// Takes up the limit that a query of `session` wants, and what other programs have left free.
    /// A limit binds the sessions that have none too, until its own session drops it.
    pub(super) fn set_limit(&self, wanted: Option<usize>, session: &str) -> Result<()> {
        let _current = self.context.enter()?;
        let within_reach = self.within_reach()?;
        let mut state = self.state.lock();
        match wanted {
            Some(bytes) => state.chosen = Some((bytes, session.to_owned())),
            None => drop(state.chosen.take_if(|(_, setter)| setter == session)),
        }
        let (size, is_new) = match state.chosen {
            Some((bytes, _)) => (bytes, bytes != state.heap.size),
            // What is free changes all the time, and a new heap starts empty.
            None => {
                let size = default_limit(within_reach);
                (size, size / 9 > state.heap.size / 8)
            }
        };
        let renew = || Heap::try_new(self.context, &self.card, self.frees, size).map(Arc::new);
        let old = (is_new.then(renew).transpose()?).map(|new| replace(&mut state.heap, new));
        state.limit = (size.min(state.heap.size)).min(within_reach - within_reach / HEADROOM);
        drop(state);
        // The old heap lasts as long as its buffers, and would come on top of the limit.
        old.map_or(Ok(()), |old| {
            self.resident.give_way(usize::MAX);
            old.trim(0)
        })
    }

    /// `size` bytes of device memory, usable by work enqueued on `queue` from now on. With
    /// `may_wait`, other jobs get a short while to free some.
    pub(super) fn allocate(
        self: &Arc<Self>,
        size: usize,
        queue: Queue,
        may_wait: bool,
    ) -> Result<Allocation> {
        let mut waiter = None;
        loop {
            let (frees, result) = self.try_allocate(size, queue);
            if !result.as_ref().is_err_and(is_too_large) || size > self.limit() {
                return result;
            }
            if self.resident.give_way(size) {
                continue;
            }
            if !may_wait || !(waiter.get_or_insert_with(|| Waiter::new(self, size))).wait(frees) {
                return result;
            }
        }
    }

    /// Also returns how many frees there had been before.
    fn try_allocate(self: &Arc<Self>, size: usize, queue: Queue) -> (u64, Result<Allocation>) {
        let mut state = self.state.lock();
        let (frees, limit, held) = (state.frees, state.limit, state.held);
        if size > limit.saturating_sub(held) {
            let refusal = resources_err!(
                "The GPU has no room for {size} bytes: {held} are in use, and gpu.memory_limit \
                 comes to {limit}"
            );
            return (frees, refusal);
        }
        state.held += size;
        state.peak = state.peak.max(state.held);
        state.recent_peak = state.recent_peak.max(state.held);
        let heap = Arc::clone(&state.heap);
        drop(state);
        let allocation = match heap.allocate(size, queue) {
            Ok(address) => Ok(Allocation {
                pool: Arc::clone(self),
                address,
                place: Some(Place::Device { heap, size }),
            }),
            Err(error) => {
                self.state.lock().held -= size;
                Err(error).during(&format!("allocate {size} bytes"))
            }
        };
        (frees, allocation)
    }

    /// Host memory of the size of `claim`, which kernels reach across the link.
    pub(super) fn overflow(self: &Arc<Self>, claim: HostClaim) -> Result<Allocation> {
        let memory = Pinned::try_new(claim.bytes())?;
        self.state.lock().overflowed += claim.bytes();
        Ok(Allocation {
            pool: Arc::clone(self),
            address: memory.ptr(&(0..0)).0,
            place: Some(Place::Host {
                _memory: memory,
                _claim: claim,
            }),
        })
    }

    /// Another library's memory, which `lender` keeps alive. It does not count as ours.
    pub(super) fn borrow(self: &Arc<Self>, address: u64, lender: Lender) -> Allocation {
        Allocation {
            pool: Arc::clone(self),
            address,
            place: Some(Place::Foreign { _lender: lender }),
        }
    }

    /// Blocks for a short while if allocations are waiting for memory.
    pub(super) fn make_way(&self) {
        let is_wanted = |state: &mut State| state.waiting > 0;
        (self.changed).wait_while_for(&mut self.state.lock(), is_wanted, 5 * LEAST_PATIENCE);
    }

    pub(super) fn take_use(&self) -> MemoryUse {
        let current = self.context.enter();
        let mut state = self.state.lock();
        let (now, heap) = (state.held, Arc::clone(&state.heap));
        let (heap, peak) = (
            current.is_ok().then_some(heap),
            replace(&mut state.peak, now),
        );
        MemoryUse {
            now,
            peak,
            reserved: heap.as_deref().and_then(Heap::reserved).unwrap_or(now),
            reserved_peak: (heap.as_deref().and_then(Heap::take_reserved_peak)).unwrap_or(peak),
            pinned: pinned::total(),
            on_host: host::total(),
            overflowed: std::mem::take(&mut state.overflowed),
        }
    }

    /// Gives the driver what no buffer uses, down to `kept` bytes in all.
    pub(super) fn trim(&self, kept: usize) -> Result<()> {
        let heap = Arc::clone(&self.state.lock().heap);
        heap.trim(kept)
    }

    /// Gives the driver what the work since the last call had no need of.
    pub(super) fn trim_to_recent_use(&self) -> Result<()> {
        let mut state = self.state.lock();
        let held = state.held;
        let recent = replace(&mut state.recent_peak, held);
        drop(state);
        self.trim(2 * recent)
    }

    /// Fails if the context runs nothing any more.
    pub(super) fn check_context(&self) -> Result<()> {
        let _current = self.context.enter()?;
        self.frees.wait()
    }
}

fn free_on_card() -> Result<usize> {
    let (free, _) = result::mem_get_info().during("say how much memory is free")?;
    Ok(free)
}

fn default_limit(free: usize) -> usize {
    (free as f64 * DEFAULT_SHARE) as usize
}

/// An allocation that waits. Every wait ends by a deadline, so jobs cannot deadlock.
struct Waiter<'a> {
    pool: &'a Pool,
    deadline: Instant,
}

impl<'a> Waiter<'a> {
    fn new(pool: &'a Pool, size: usize) -> Self {
        pool.state.lock().waiting += 1;
        let patience = Duration::from_micros((size / BYTES_PER_PATIENT_MICROSECOND) as u64);
        let deadline = Instant::now() + LEAST_PATIENCE + patience;
        Self { pool, deadline }
    }

    /// Whether the count of frees moved on from `frees` in time.
    fn wait(&self, frees: u64) -> bool {
        let (pool, is_same) = (self.pool, |state: &mut State| state.frees == frees);
        (pool.changed).wait_while_until(&mut pool.state.lock(), is_same, self.deadline);
        Instant::now() < self.deadline
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.pool.state.lock().waiting -= 1;
        self.pool.changed.notify_all();
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let current = self.pool.context.enter();
        if let Some(Place::Device { heap, size }) = self.place.take() {
            if current.is_ok() {
                // SAFETY: a stream holds every allocation that its work can reach until that work
                // is done.
                unsafe { heap.free(self.address) };
            }
            let mut state = self.pool.state.lock();
            (state.held, state.frees) = (state.held - size, state.frees + 1);
            drop(state);
            self.pool.changed.notify_all();
        }
    }
}
