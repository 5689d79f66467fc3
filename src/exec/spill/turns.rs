//! Splits a state that does not fit by the hash of its keys, and works on a few parts at a time.
//!
//! The rows that stream past it, a join's probe side, are split in the same way. Those of the first
//! turn never leave the device. A part that still does not fit is split again.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::Result;
use futures::stream::{self, Fuse};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;

use super::shelf::{Shelf, Store, bring_back, put_between};
use super::{Held, Size, State};
use crate::array::DeviceBatch;
use crate::compute::hash::{Divisor, partition_ids};
use crate::compute::partition::{PartitionBy, Partitioned, partition};
use crate::compute::values::flat_array;
use crate::exec::DeviceBatchStream;
use crate::exec::operator::non_empty;

/// The parts at each depth. One hash serves all, since its remainders by primes are independent.
const PARTS: [usize; 4] = [31, 29, 23, 19];

type Shelves = Arc<Mutex<Vec<Shelf>>>;

/// Rows in parts, of which the first have had their turn.
struct Split {
    depth: usize,
    /// The parts that are left.
    parts: Vec<Shelf>,
    /// Of all the parts, those that are done too.
    size: Size,
    passing: Passing,
}

/// How far the rows that stream past have got.
enum Passing {
    None,
    Unread(DeviceBatchStream),
    /// Reading the stream, which the first turn need not do to its end, fills the shelves.
    Shelving(Arc<tokio::sync::Mutex<Fuse<DeviceBatchStream>>>, Shelves),
}

struct Turns<W> {
    state: State,
    store: Store,
    work: W,
    /// Each is of one part of that before it.
    splits: Vec<Split>,
}

impl Held {
    /// The output of `work`, which gets all of the state and of `passing`, or else is called many
    /// times, with all the rows of both that have some of the keys.
    pub(in crate::exec) async fn in_turns<W, F>(
        self,
        passing: Option<DeviceBatchStream>,
        mut work: W,
    ) -> Result<DeviceBatchStream>
    where
        W: FnMut(Vec<DeviceBatch>, DeviceBatchStream) -> F + Send + 'static,
        F: Future<Output = Result<DeviceBatchStream>> + Send,
    {
        if self.is_whole() {
            return self
                .work_on(move |rows| work(rows, or_empty(passing)))
                .await;
        }
        let mut turns = Turns {
            state: self.state.clone(),
            store: Store::new(&self.state.run),
            work,
            splits: Vec::new(),
        };
        turns.split(self, passing, 0).await?;
        let outputs = stream::try_unfold(turns, |mut turns| async move {
            let output = turns.next().await;
            output.map(|output| output.map(|output| (output, turns)))
        });
        Ok(outputs.try_flatten().boxed())
    }
}

impl<W, F> Turns<W>
where
    W: FnMut(Vec<DeviceBatch>, DeviceBatchStream) -> F + Send + 'static,
    F: Future<Output = Result<DeviceBatchStream>> + Send,
{
    async fn split(
        &mut self,
        held: Held,
        passing: Option<DeviceBatchStream>,
        depth: usize,
    ) -> Result<()> {
        let (mut rows, shelves) = self.shelve(held.into_input(), 0, depth, 0);
        while rows.try_next().await?.is_some() {}
        let parts = std::mem::take(&mut *shelves.lock());
        let sizes = parts.iter().map(|part| part.size);
        self.splits.push(Split {
            depth,
            size: sizes.fold(Size::default(), Size::plus),
            parts,
            passing: passing.map_or(Passing::None, Passing::Unread),
        });
        Ok(())
    }

    /// The rows of the first `kept` parts of `input`, whose keys are the state's of number `side`.
    /// Reading them fills a shelf for each other part.
    fn shelve(
        &self,
        input: DeviceBatchStream,
        side: usize,
        depth: usize,
        kept: usize,
    ) -> (DeviceBatchStream, Shelves) {
        let (count, keys) = (PARTS[depth], Arc::clone(&self.state.keys[side]));
        let shelves = (kept..count).map(|_| self.store.shelf()).collect();
        let shelves: Shelves = Arc::new(Mutex::new(shelves));
        let filled = Arc::clone(&shelves);
        let own = self.state.run.map(input, move |run, stream, batch| {
            let keys = &keys;
            let Partitioned { batch, offsets } = stream.scope(move || {
                let (keys, rows) = (keys(run, stream, batch.clone())?, batch.num_rows());
                let ids = partition_ids(stream, &keys, rows, Divisor::new(count as u32))?;
                let ids = vec![flat_array(&DataType::UInt16, rows, ids, None, &[])?];
                let by = PartitionBy::Ids(DeviceBatch::unnamed(stream, ids, rows)?);
                partition(stream, &batch, &by, count)
            })?;
            put_between(stream, &batch, &offsets[kept..], |part, rows| {
                filled.lock()[part].put(rows, batch.schema())
            })?;
            Ok(batch.slice(0, offsets[kept]))
        });
        (non_empty(own), shelves)
    }

    /// The next turn's output, which must be read to its end before this is called again.
    async fn next(&mut self) -> Result<Option<DeviceBatchStream>> {
        while let Some(mut split) = self.splits.pop() {
            let (state, mut grant) = (self.state.clone(), self.state.run.share.grant());
            // Without a disk the passing rows may find no room, which must show before any output.
            let streams = matches!(split.passing, Passing::Unread(_)) && self.store.has_disk();
            // Otherwise a larger turn saves nothing, and the operators above want memory too.
            let room = grant.most() / 4 * if streams { 3 } else { 1 };
            let (count, size) = split.next_parts(&state, room);
            grant.try_reach(state.peak(size).min(grant.most()));
            let passing = self.passing(&mut split, count, streams).await?;
            let rows = bring_back(&state.run, split.parts.drain(..count).collect());

            // A part with most of the rows has them under one key.
            let depth = split.depth + 1;
            let is_splittable = depth < PARTS.len() && size.rows < split.size.rows / 4 * 3;
            let most_unsplit = (!is_splittable).then_some(usize::MAX);
            if !split.parts.is_empty() {
                self.splits.push(split);
            }
            let mut held = state.hold_within(rows, grant, most_unsplit).await?;
            held.has_spilled = true;
            if held.is_whole() {
                self.store.turns.add(1);
                let work = &mut self.work;
                let output = held.work_on(move |rows| work(rows, or_empty(passing)));
                return output.await.map(Some);
            }
            self.split(held, passing, depth).await?;
        }
        Ok(None)
    }

    /// The passing rows of the next `count` parts, which if it `streams` are read as they come.
    async fn passing(
        &mut self,
        split: &mut Split,
        count: usize,
        streams: bool,
    ) -> Result<Option<DeviceBatchStream>> {
        split.passing = match std::mem::replace(&mut split.passing, Passing::None) {
            Passing::Unread(input) => {
                let kept = if streams { count } else { 0 };
                let (own, shelves) = self.shelve(input, 1, split.depth, kept);
                Passing::Shelving(Arc::new(own.fuse().into()), shelves)
            }
            other => other,
        };
        let Passing::Shelving(own, shelves) = &split.passing else {
            return Ok(None);
        };
        if streams {
            let own = stream::unfold(Arc::clone(own), |own| async move {
                let next = own.lock().await.next().await;
                Some((next?, own))
            });
            return Ok(Some(own.boxed()));
        }
        let mut own = own.lock().await;
        while own.try_next().await?.is_some() {}
        let parts = shelves.lock().drain(..count).collect();
        Ok(Some(bring_back(&self.state.run, parts)))
    }
}

impl Split {
    /// How many of the next parts fit `room`, but at least one, and their size.
    fn next_parts(&self, state: &State, room: usize) -> (usize, Size) {
        let mut taken = (0, Size::default());
        for part in &self.parts {
            let size = taken.1.plus(part.size);
            if taken.1.rows > 0 && state.peak(size) > room {
                break;
            }
            taken = (taken.0 + 1, size);
        }
        taken
    }
}

fn or_empty(batches: Option<DeviceBatchStream>) -> DeviceBatchStream {
    stream::iter(batches).flatten().boxed()
}
