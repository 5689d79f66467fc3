//! How queries divide the limit, so that allocations seldom meet it.
//!
//! Half is for the state of joins, aggregates and sorts, which take it by [`Grant`]. The rest is for
//! the batches on their way between operators, whose size and number follow from a query's
//! [`Share`]. Neither ever waits for another query.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use parking_lot::Mutex;

use super::host::HostClaim;
use super::{Device, Stream};
use crate::options::GpuOptions;

/// Beyond so many queries, most are small or paused, and batches shrink no further.
const MOST_SHARES: usize = 64;
/// A lane is the batches on their way from one partition. About half so many are ever full at once.
const BATCHES_IN_A_LANE: usize = 12;
/// A query has a lane for each so many bytes of its share.
const LANE_BYTES: usize = 2 << 30;
/// The card needs so many lanes to be busy, of all queries together.
const LEAST_LANES: usize = 3;
/// A large share is divided no further, since files give smaller batches than that anyway.
const MOST_BATCHES: usize = 64;
/// Below this, pages and dictionaries do not shrink with the batch.
const LEAST_BATCH_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Shares {
    /// By the address of the query's context.
    queries: Mutex<HashMap<usize, Weak<Share>>>,
    granted: Mutex<usize>,
}

/// One running query's part of a device.
pub(crate) struct Share {
    device: Arc<Device>,
    context: Arc<TaskContext>,
    overflow: Arc<MemoryReservation>,
}

impl Share {
    /// The share of the query that runs in `context`, which lasts while any of its nodes holds it.
    pub(crate) fn of(device: &Arc<Device>, context: &Arc<TaskContext>) -> Result<Arc<Self>> {
        let key = Arc::as_ptr(context).addr();
        let mut queries = device.shares.queries.lock();
        if let Some(share) = queries.get(&key).and_then(Weak::upgrade) {
            return Ok(share);
        }
        let wanted = GpuOptions::of(context.session_config().options()).memory_limit;
        let limited = device.pool.set_limit(wanted, &context.session_id());
        limited.inspect_err(|_| device.check_context())?;
        let overflow = MemoryConsumer::new("GPU overflow").register(context.memory_pool());
        let share = Arc::new(Self {
            device: Arc::clone(device),
            context: Arc::clone(context),
            overflow: Arc::new(overflow),
        });
        queries.insert(key, Arc::downgrade(&share));
        Ok(share)
    }

    pub(crate) fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// An equal part of the limit for each query that runs now.
    pub(crate) fn bytes(&self) -> usize {
        self.device.memory_limit() / self.queries()
    }

    /// How many partitions to read at once.
    pub(crate) fn lanes(&self) -> usize {
        (self.bytes() / LANE_BYTES).max(LEAST_LANES.div_ceil(self.queries()))
    }

    /// About the most that a batch should take.
    pub(crate) fn batch_bytes(&self) -> usize {
        let least = LEAST_BATCH_BYTES.min(self.device.memory_limit() / 16);
        let batches = (BATCHES_IN_A_LANE * self.lanes()).min(MOST_BATCHES);
        (self.bytes() / batches).max(least).max(1)
    }

    fn queries(&self) -> usize {
        self.device
            .shares
            .queries
            .lock()
            .len()
            .clamp(1, MOST_SHARES)
    }

    /// [`Device::run`], with whatever overflows counted in the query's memory pool.
    pub(crate) async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        job: impl FnOnce(&Stream) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.device.run_for(Some(Arc::clone(self)), job).await
    }

    pub(super) fn claim_overflow(&self, bytes: usize) -> Result<HostClaim> {
        // About the scratch of the jobs in flight.
        let assured = 8 * self.batch_bytes();
        HostClaim::for_buffer(bytes, Some((&self.overflow, assured)))
    }

    /// A grant of nothing yet.
    pub(crate) fn grant(self: &Arc<Self>) -> Grant {
        Grant {
            share: Arc::clone(self),
            bytes: 0,
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let key = Arc::as_ptr(&self.context).addr();
        let mut queries = self.device.shares.queries.lock();
        // The context may have a new share already.
        if queries
            .get(&key)
            .is_some_and(|share| share.strong_count() == 0)
        {
            queries.remove(&key);
        }
    }
}

/// Leave for one operator to keep some bytes on the device, until this is dropped.
pub(crate) struct Grant {
    share: Arc<Share>,
    bytes: usize,
}

impl Grant {
    /// The most that it could be now.
    pub(crate) fn most(&self) -> usize {
        self.most_beside(*self.share.device.shares.granted.lock())
    }

    /// Whether it is now at least `bytes`. If not, it is as it was.
    pub(crate) fn try_reach(&mut self, bytes: usize) -> bool {
        if bytes <= self.bytes {
            return true;
        }
        let mut granted = self.share.device.shares.granted.lock();
        let fits = bytes <= self.most_beside(*granted);
        if fits {
            *granted = *granted - self.bytes + bytes;
            self.bytes = bytes;
        }
        fits
    }

    /// Makes it `bytes`, whether or not there is room.
    pub(crate) fn resize(&mut self, bytes: usize) {
        let mut granted = self.share.device.shares.granted.lock();
        *granted = *granted - self.bytes + bytes;
        self.bytes = bytes;
    }

    /// It leaves some for the next operator and more for other queries, and is never too little to
    /// work with.
    fn most_beside(&self, granted: usize) -> usize {
        let left = (self.share.device.memory_limit() / 2).saturating_sub(granted - self.bytes);
        let own = (left - left / 8) / self.share.queries().min(4);
        own.max(self.share.bytes() / 16).max(1)
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.resize(0);
    }
}
