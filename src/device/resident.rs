//! What stays in device memory between queries, and the order in which it gives way.
//!
//! A reader may push out only what has lain unused since before the *previous* reader of the same
//! name began. So a table that is larger than the cache keeps one part of itself there, instead of
//! replacing all of it on every scan, while a new workload has the room by its second run.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use itertools::Itertools;
use parking_lot::Mutex;

/// Past this many names, when they were last read is forgotten.
const MOST_REMEMBERED: usize = 1 << 18;

/// Stands for everything that a column's values depend on.
pub(crate) type Name = blake3::Hash;

/// Some neighbouring rows of what a [`Name`] stands for.
#[derive(Clone)]
pub(crate) struct Block {
    pub(crate) rows: Range<usize>,
    pub(crate) value: Arc<dyn Any + Send + Sync>,
    /// The device memory that the value alone holds.
    pub(crate) bytes: usize,
}

/// One scan's terms for using the cache.
#[derive(Clone, Copy)]
pub(crate) struct Visit {
    pub(crate) began: Instant,
    /// The most that the cache may hold, by its session's options.
    pub(crate) most_bytes: usize,
    pub(crate) session: Name,
}

#[derive(Default)]
pub(crate) struct Resident(Mutex<State>);

#[derive(Default)]
struct State {
    /// By their ends. None lies within another, so their starts ascend too.
    entries: HashMap<Name, BTreeMap<usize, Entry>>,
    by_use: BTreeMap<Use, (Name, usize)>,
    /// When the last two visits that missed a name began, the later one first.
    missed: HashMap<Name, [Instant; 2]>,
    uses: u64,
    bytes: usize,
}

/// A time, and a count that tells equal times apart.
type Use = (Instant, u64);

struct Entry {
    block: Block,
    last_use: Use,
    session: Name,
}

impl Resident {
    /// The block of `name` that holds `row`.
    pub(crate) fn get(&self, name: &Name, row: usize) -> Option<Block> {
        let state = &mut *self.0.lock();
        let now = state.next_use();
        let (end, entry) = state.entries.get_mut(name)?.range_mut(row + 1..).next()?;
        (entry.block.rows.start <= row).then(|| {
            state.by_use.remove(&entry.last_use);
            state.by_use.insert(now, (*name, *end));
            entry.last_use = now;
            entry.block.clone()
        })
    }

    /// Notes that `visit` lacks rows of `name`, whether or not it goes on to offer them.
    pub(crate) fn note_miss(&self, name: &Name, visit: &Visit) {
        let missed = &mut self.0.lock().missed;
        if missed.len() >= MOST_REMEMBERED {
            missed.clear();
        }
        let times = missed.entry(*name).or_insert([visit.began; 2]);
        if visit.began > times[0] {
            *times = [visit.began, times[0]];
        }
    }

    /// Keeps `block` if room can be made for it, and says whether.
    pub(crate) fn offer(&self, name: &Name, block: Block, visit: &Visit) -> bool {
        let state = &mut *self.0.lock();
        let Range { start, end } = block.rows;
        let mut siblings = state.entries.get(name).into_iter();
        let around = siblings.clone().find_map(|all| all.range(end..).next());
        if around.is_some_and(|(_, entry)| entry.block.rows.start <= start) {
            return true;
        }
        let within = siblings.by_ref().flat_map(|all| all.range(start + 1..=end));
        let within = within.filter(|(_, entry)| entry.block.rows.start >= start);
        for end in within.map(|(end, _)| *end).collect_vec() {
            state.remove((*name, end));
        }

        let stale_before = state.missed.get(name).map_or(visit.began, |times| times[1]);
        while state.bytes + block.bytes > visit.most_bytes {
            match state.by_use.first_key_value() {
                Some(((used, _), oldest))
                    if *used < stale_before && block.bytes <= visit.most_bytes =>
                {
                    state.remove(*oldest)
                }
                _ => return false,
            };
        }
        let (last_use, session) = (state.next_use(), visit.session);
        state.bytes += block.bytes;
        state.by_use.insert(last_use, (*name, end));
        let entry = Entry {
            block,
            last_use,
            session,
        };
        state.entries.entry(*name).or_default().insert(end, entry);
        true
    }

    /// Lets go of what `visit`'s own session put here, as far as its size has since been lowered.
    pub(crate) fn trim(&self, visit: &Visit) {
        let state = &mut *self.0.lock();
        if state.bytes <= visit.most_bytes {
            return;
        }
        let is_own = |(name, end): &_| state.entries[name][end].session == visit.session;
        for key in state.by_use.values().copied().filter(is_own).collect_vec() {
            if state.bytes > visit.most_bytes {
                state.remove(key);
            }
        }
    }

    /// Lets go of at least `bytes`, or of all there is, and says whether there was any. A block
    /// that a query is reading is freed when that has finished with it.
    pub(crate) fn give_way(&self, bytes: usize) -> bool {
        let state = &mut *self.0.lock();
        let (had_any, kept) = (!state.by_use.is_empty(), state.bytes.checked_sub(bytes));
        while let Some((_, oldest)) = state.by_use.first_key_value()
            && kept.is_none_or(|kept| state.bytes > kept)
        {
            state.remove(*oldest);
        }
        had_any
    }

    /// The device memory that the blocks hold.
    pub(crate) fn bytes(&self) -> usize {
        self.0.lock().bytes
    }
}

impl State {
    fn next_use(&mut self) -> Use {
        self.uses += 1;
        (Instant::now(), self.uses)
    }

    fn remove(&mut self, (name, end): (Name, usize)) {
        let Some(siblings) = self.entries.get_mut(&name) else {
            return;
        };
        if let Some(entry) = siblings.remove(&end) {
            self.by_use.remove(&entry.last_use);
            self.bytes -= entry.block.bytes;
        }
        if siblings.is_empty() {
            self.entries.remove(&name);
        }
    }
}
