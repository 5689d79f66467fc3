//! Bulk transfers between the host and the device.
//!
//! ```text
//! file or array ──► thread 0: slot A, slot B ──┐
//!               ──► thread 1: slot A, slot B ──┼──► copy queue ──► device
//!               ──► …                        ──┘
//! ```
//!
//! One core cannot feed the link, so a transfer is cut into pieces for a pool of threads. Each
//! fills one pinned slot while the other is on the link. Slots are small enough to stay in its cache.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use datafusion::common::{DataFusionError, Result};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Device;
use super::driver::{Context, Event, Queue};
use super::memory::DeviceBuffer;
use super::pinned::Pinned;
use super::stream::Stream;

const PIECE: usize = 1 << 20;
/// Enough to fill a PCIe 5 link from the page cache.
const MOST_THREADS: usize = 16;
/// While one job prepares its transfer, the others keep the link busy.
const TURNS: usize = 3;

pub(super) struct Ring {
    threads: rayon::ThreadPool,
    /// One each way: the copy engine is slow to switch between queues.
    sends: Queue,
    receives: Queue,
    slots: Vec<Mutex<Option<[Slot; 2]>>>,
    transfers: AtomicUsize,
    turns: Arc<Semaphore>,
}

struct Slot {
    pinned: Pinned,
    copied: Event,
}

impl Slot {
    fn try_pair() -> Result<[Self; 2]> {
        let [first, second] = Pinned::try_new(2 * PIECE)?.halves();
        let slot = |pinned| Event::try_new().map(|copied| Self { pinned, copied });
        Ok([slot(first)?, slot(second)?])
    }

    /// The slot's first `len` bytes, once its last copy is done.
    fn settled(&mut self, len: usize) -> Result<&mut [u8]> {
        self.copied.nap_while(|| true)?;
        // SAFETY: `copied` is recorded after every copy, and has passed.
        Ok(unsafe { self.pinned.bytes(0..len) })
    }
}

impl Ring {
    pub(super) fn try_new(context: Context) -> Result<Self> {
        let count = std::thread::available_parallelism()?
            .get()
            .min(MOST_THREADS);
        let threads = rayon::ThreadPoolBuilder::new()
            .num_threads(count)
            .thread_name(|index| format!("gpu-ring-{index}"))
            .start_handler(move |_| std::mem::forget(context.enter()))
            .build()
            .map_err(|error| DataFusionError::External(Box::new(error)))?;
        Ok(Self {
            threads,
            sends: Queue::try_new()?,
            receives: Queue::try_new()?,
            slots: (0..count).map(|_| Mutex::default()).collect(),
            transfers: AtomicUsize::new(0),
            turns: Arc::new(Semaphore::new(TURNS)),
        })
    }

    /// Whether the ring's threads want the host's cores.
    pub(super) fn is_busy(&self) -> bool {
        self.transfers.load(Relaxed) > 0
    }

    /// Unpins the slots that are not in use. They are made again when needed.
    pub(super) fn release_slots(&self) -> Result<()> {
        for mut slots in self.slots.iter().filter_map(Mutex::try_lock) {
            if slots.is_some() {
                self.sends.wait()?;
                *slots = None;
            }
        }
        Ok(())
    }

    /// Runs `work` for each index below `count`. Tasks are taken in the order in which they were
    /// asked for, so the oldest transfer ends first; a parallel iterator would let it wait on others.
    fn map<T: Send>(
        &self,
        count: usize,
        work: impl Fn(usize) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let mut results: Vec<_> = std::iter::repeat_with(|| None).take(count).collect();
        let next = Mutex::new(results.iter_mut().enumerate());
        let take = || next.lock().next();
        self.transfers.fetch_add(1, Relaxed);
        self.threads.in_place_scope(|scope| {
            for _ in 0..count.min(self.slots.len()) {
                scope.spawn(|_| {
                    while let Some((index, result)) = take() {
                        *result = Some(work(index));
                    }
                });
            }
        });
        self.transfers.fetch_sub(1, Relaxed);
        results.into_iter().flatten().collect()
    }

    fn with_slots(&self, work: impl FnOnce(&mut [Slot; 2]) -> Result<()>) -> Result<()> {
        let thread = self.threads.current_thread_index().unwrap_or(0);

        let mut slots = self.slots[thread].lock();
        let slots = match &mut *slots {
            Some(slots) => slots,
            empty => empty.insert(Slot::try_pair()?),
        };
        work(slots)
    }
}

/// See [`Device::turn_at_link`].
pub struct Turn {
    _permit: Option<OwnedSemaphorePermit>,
}

impl Device {
    /// Waits for a turn at the link. A job that takes one before it prepares a large transfer, and
    /// drops it after, leaves the link to earlier jobs until they are done.
    #[doc(hidden)]
    pub async fn turn_at_link(&self) -> Turn {
        Turn {
            _permit: Arc::clone(&self.ring.turns).acquire_owned().await.ok(),
        }
    }
}

/// Brings device memory to the calling thread through the ring.
pub struct Reader<'a>(&'a Ring);

impl Reader<'_> {
    /// Passes `from`'s bytes to `consume` in order, in pieces whose size is a multiple of any
    /// element's but the last.
    pub fn read(&self, from: &DeviceBuffer, mut consume: impl FnMut(&[u8])) -> Result<()> {
        let piece_len = |start: usize| PIECE.min(from.len() - start);
        let queue = self.0.receives;
        let mut read = |slots: &mut [Slot; 2]| {
            let request = |slot: &mut Slot, start: usize| {
                if start >= from.len() {
                    return Ok(());
                }
                slot.settled(0)?;
                // SAFETY: the slot is idle, and the copy is waited for while `from` is borrowed.
                unsafe {
                    slot.pinned.receive(
                        0..piece_len(start),
                        from.address() + start as u64,
                        queue,
                    )?;
                }
                slot.copied.record(queue)
            };
            request(&mut slots[0], 0)?;
            for start in (0..from.len()).step_by(PIECE) {
                request(&mut slots[1], start + PIECE)?;
                // The copy is a few microseconds away, less than the shortest nap.
                slots[0].copied.wait()?;
                consume(slots[0].settled(piece_len(start))?);
                slots.swap(0, 1);
            }
            Ok(())
        };
        // After a failure, the other slot's copy may still be reading `from`.
        (self.0).with_slots(|slots| read(slots).inspect_err(|_| drop(queue.wait())))
    }
}

impl Stream<'_> {
    /// Fills the ascending `parts` of `to` from the host, ahead of this stream's later work.
    /// `produce` is called from many threads, each time with a part's index, an offset in that part
    /// and the room for the bytes there. What lies between parts is arbitrary.
    pub fn fill(
        &self,
        to: &DeviceBuffer,
        parts: &[Range<usize>],
        produce: impl Fn(usize, usize, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let ring = &self.device().ring;
        self.wait()?;
        let address = self.ptr::<u8>(to).0;
        let queue = ring.sends;
        let send = |piece: usize| {
            let start = piece * PIECE;
            let len = PIECE.min(to.len() - start);
            ring.with_slots(|slots| {
                slots.swap(0, 1);
                let room = slots[0].settled(len)?;
                let first = parts.partition_point(|part| part.end <= start);
                let within = parts[first..]
                    .iter()
                    .take_while(|part| part.start < start + len);
                for (index, part) in (first..).zip(within) {
                    let (from, to) = (part.start.max(start), part.end.min(start + len));
                    produce(
                        index,
                        from - part.start,
                        &mut room[from - start..to - start],
                    )?;
                }
                // SAFETY: the slot is next touched after its event, and this stream holds `to`
                // until it has waited, which it does behind the ring's queue.
                unsafe { slots[0].pinned.send(0..len, address + start as u64, queue) }?;
                slots[0].copied.record(queue)
            })
        };
        let sent = ring.map(to.len().div_ceil(PIECE), send).map(drop);
        self.follow(queue)?;
        sent
    }

    /// Maps `items` on the ring's threads, for host work that goes with a transfer.
    pub fn map_in_parallel<I: Sync, T: Send>(
        &self,
        items: &[I],
        work: impl Fn(&I) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        self.device()
            .ring
            .map(items.len(), |index| work(&items[index]))
    }

    /// Waits for this stream, then maps `items` on the ring's threads, each with a [`Reader`].
    pub fn read_in_parallel<I: Sync, T: Send>(
        &self,
        items: &[I],
        work: impl Fn(&I, &Reader) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        self.wait()?;
        let reader = Reader(&self.device().ring);
        self.map_in_parallel(items, |item| work(item, &reader))
    }
}
