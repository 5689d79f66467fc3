//! Counts the host memory that stands in for device memory.
//!
//! DataFusion's pool has no limit by default, and its own operators would not have needed this
//! memory. So the process also keeps it to a share of the host's.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use datafusion::common::{Result, resources_err};
use datafusion::execution::memory_pool::MemoryReservation;

static CLAIMED: AtomicUsize = AtomicUsize::new(0);

static HOST_MEMORY: LazyLock<usize> = LazyLock::new(|| {
    let allowed = std::fs::read_to_string("/sys/fs/cgroup/memory.max");
    let allowed = allowed.ok().and_then(|text| text.trim().parse().ok());
    installed().min(allowed.unwrap_or(usize::MAX))
});

#[cfg(target_os = "linux")]
fn installed() -> usize {
    // SAFETY: these calls only return numbers.
    unsafe {
        libc::sysconf(libc::_SC_PHYS_PAGES) as usize * libc::sysconf(libc::_SC_PAGESIZE) as usize
    }
}

#[cfg(not(target_os = "linux"))]
fn installed() -> usize {
    usize::MAX
}

pub(super) fn total() -> usize {
    CLAIMED.load(Relaxed)
}

/// Bytes of host memory, counted until this is dropped.
pub(crate) struct HostClaim {
    bytes: usize,
    reservation: Option<Arc<MemoryReservation>>,
}

impl HostClaim {
    /// For rows that could go to disk instead.
    pub(crate) fn for_rows(bytes: usize, reservation: &Arc<MemoryReservation>) -> Result<Self> {
        let mut claim = Self::within(bytes, *HOST_MEMORY / 5 * 2)?;
        reservation.try_grow(bytes)?;
        claim.reservation = Some(Arc::clone(reservation));
        Ok(claim)
    }

    /// For a buffer that has nowhere else to go. `reservation` is not refused its first `assured`
    /// bytes, since spilled rows may have filled the pool.
    pub(super) fn for_buffer(
        bytes: usize,
        reservation: Option<(&Arc<MemoryReservation>, usize)>,
    ) -> Result<Self> {
        let mut claim = Self::within(bytes, *HOST_MEMORY / 2)?;
        if let Some((reservation, assured)) = reservation {
            match reservation.size() + bytes <= assured {
                true => reservation.grow(bytes),
                false => reservation.try_grow(bytes)?,
            }
            claim.reservation = Some(Arc::clone(reservation));
        }
        Ok(claim)
    }

    fn within(bytes: usize, most: usize) -> Result<Self> {
        let add = |claimed: usize| claimed.checked_add(bytes).filter(|sum| *sum <= most);
        if CLAIMED.try_update(Relaxed, Relaxed, add).is_err() {
            return resources_err!("Neither the GPU nor the host has room for {bytes} more bytes");
        }
        let reservation = None;
        Ok(Self { bytes, reservation })
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for HostClaim {
    fn drop(&mut self) {
        CLAIMED.fetch_sub(self.bytes, Relaxed);
        if let Some(reservation) = &self.reservation {
            reservation.shrink(self.bytes);
        }
    }
}
