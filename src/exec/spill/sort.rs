//! Sorts a state that does not fit: in runs that do, which wait on the host in blocks.
//!
//! The blocks come back in the order of their first rows, as many at a time as fit, and are sorted
//! together. Rows that go after the next block's first stay for the next turn: at most a block of
//! each run. So every row crosses the link once each way, however its keys are spread.

use std::sync::Arc;

use arrow::array::{RecordBatch, UInt64Array};
use arrow::compute::{SortColumn, SortOptions, concat_batches, lexsort_to_indices};
use datafusion::common::{Result, internal_datafusion_err};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::{Itertools, izip};

use super::shelf::{Store, as_plain, put_between, upload};
use super::{Held, Size, State};
use crate::array::DeviceBatch;
use crate::compute::concat::{concat, detach};
use crate::compute::sort::SortKeys;
use crate::device::{Grant, Stream};
use crate::exec::DeviceBatchStream;
use crate::exec::operator::Run;
use crate::format::HostBatches;

/// Up to about half as many runs are merged within the grant.
const BLOCKS_PER_RUN: usize = 256;
const LEAST_BLOCK_ROWS: usize = 32;

#[derive(Clone)]
struct Sorter {
    state: State,
    store: Store,
    options: Arc<[SortOptions]>,
}

/// Sorted runs on the host.
struct Merge {
    sorter: Sorter,
    runs: Vec<HostBatches>,
    /// The keys of every block's first row.
    firsts: RecordBatch,
    /// The blocks that are left, the next one last.
    blocks: Vec<Block>,
    /// Rows that came back before their turn.
    early: Option<DeviceBatch>,
    wanted: usize,
    grant: Grant,
}

#[derive(Clone, Copy)]
struct Block {
    /// Its place among all.
    number: usize,
    run: usize,
    rows: usize,
}

impl Held {
    /// The output of `work` on all of the state or, if that does not fit, its first `wanted` rows
    /// in the order of its keys.
    pub(in crate::exec) async fn in_order<F: Future<Output = Result<DeviceBatchStream>>>(
        self,
        options: &[SortOptions],
        wanted: usize,
        work: impl FnOnce(Vec<DeviceBatch>) -> F,
    ) -> Result<DeviceBatchStream> {
        if self.is_whole() {
            return self.work_on(work).await;
        }
        let sorter = Sorter {
            store: Store::new(&self.state.run),
            state: State {
                shrink: None,
                ..self.state.clone()
            },
            options: options.into(),
        };
        let merge = sorter.write_runs(self, wanted).await?;
        let sorted = stream::try_unfold(merge, |mut merge| async move {
            let rows = merge.next().await;
            rows.map(|rows| rows.map(|rows| (rows, merge)))
        });
        Ok(sorted.boxed())
    }
}

impl Sorter {
    async fn write_runs(self, mut held: Held, wanted: usize) -> Result<Merge> {
        let (mut runs, mut firsts, mut blocks) = (Vec::new(), Vec::new(), Vec::new());
        while !held.batches.is_empty() {
            let (sorter, batches) = (self.clone(), held.batches);
            let write = move |run: &Run, stream: &Stream| sorter.write(run, stream, batches);
            let (run, first_keys, sizes) = self.state.run.clone().job(write).await?;
            for rows in sizes {
                let (number, run) = (blocks.len(), runs.len());
                blocks.push(Block { number, run, rows });
            }
            runs.push(run);
            firsts.extend(first_keys);
            let input = stream::iter(held.unread).flatten().boxed();
            held = (self.state.clone().hold_within(input, held.grant, None)).await?;
        }
        let firsts = concat_batches(&firsts[0].schema(), &firsts)?;
        // Ties go by number, since a run's blocks can be read only in their order.
        let numbers = Arc::new(UInt64Array::from_iter_values(0..blocks.len() as u64));
        let keys = izip!(firsts.columns(), &*self.options).map(|(key, to)| (Arc::clone(key), *to));
        let keys = keys.chain([(numbers as _, SortOptions::default())]);
        let keys = keys.map(|(values, options)| SortColumn {
            values,
            options: Some(options),
        });
        let order = lexsort_to_indices(&keys.collect_vec(), None)?;
        let order = order.values().iter().rev();
        Ok(Merge {
            sorter: self,
            runs,
            firsts,
            blocks: order.map(|at| blocks[*at as usize]).collect(),
            early: None,
            wanted,
            grant: held.grant,
        })
    }

    /// Sorts and shelves a run. Returns it with its blocks' first keys and their rows.
    fn write(
        &self,
        run: &Run,
        stream: &Stream,
        batches: Vec<DeviceBatch>,
    ) -> Result<(HostBatches, Vec<RecordBatch>, Vec<usize>)> {
        let sorted = self.sorted(run, stream, batches)?;
        let rows = sorted.num_rows();
        let block_rows = rows.div_ceil(BLOCKS_PER_RUN).max(LEAST_BLOCK_ROWS);
        let cuts = (0..rows).step_by(block_rows).chain([rows]).collect_vec();
        let mut shelf = self.store.shelf();
        // A few blocks at a time, since the host counts them only once it has them.
        let at_a_time = BLOCKS_PER_RUN / 8;
        for start in (0..cuts.len() - 1).step_by(at_a_time) {
            let cuts = &cuts[start..cuts.len().min(start + at_a_time + 1)];
            put_between(stream, &sorted, cuts, |_, block| {
                shelf.put(block, sorted.schema())
            })?;
        }
        let blocks = cuts.iter().tuple_windows();
        let firsts = blocks.clone().map(|(start, _)| sorted.slice(*start, 1));
        let firsts = concat(stream, &sorted.schema(), &firsts.collect_vec())?;
        let keys = self.keys(run, stream, firsts)?;
        let sizes = blocks.map(|(start, end)| end - start).collect();
        Ok((shelf.read(), keys.download_on(stream, cuts.len())?, sizes))
    }

    fn keys(&self, run: &Run, stream: &Stream, rows: DeviceBatch) -> Result<DeviceBatch> {
        let (count, keys) = (rows.num_rows(), self.state.keys[0](run, stream, rows)?);
        as_plain(stream, &DeviceBatch::unnamed(stream, keys, count)?)
    }

    fn sorted(&self, run: &Run, stream: &Stream, parts: Vec<DeviceBatch>) -> Result<DeviceBatch> {
        let all = stream.scope(move || concat(stream, &run.schema, &parts))?;
        stream.scope(move || {
            let keys = self.keys(run, stream, all.clone())?;
            let keys = SortKeys::try_new(stream, keys.columns(), &self.options)?;
            keys.sorted(run.batch_rows() / 64)?.take(stream, &all)
        })
    }

    /// How many of `rows` go after the one row of `keys`.
    fn count_after(
        &self,
        run: &Run,
        stream: &Stream,
        rows: &DeviceBatch,
        keys: &RecordBatch,
    ) -> Result<usize> {
        let cutoff = DeviceBatch::upload_on(stream, keys)?;
        let keys = self.keys(run, stream, rows.clone())?;
        let reversed = self.options.iter().map(|options| !*options).collect_vec();
        let after =
            SortKeys::try_new(stream, keys.columns(), &reversed)?.before(cutoff.columns())?;
        Ok(after.len())
    }
}

impl Merge {
    async fn next(&mut self) -> Result<Option<DeviceBatch>> {
        if self.wanted == 0 || self.blocks.is_empty() {
            return Ok(None);
        }
        let (sorter, early) = (self.sorter.clone(), self.early.take());
        let pieces = self.read_blocks(Size::of_all(early.as_slice())).await?;
        let cutoff = (self.blocks.last()).map(|next| self.firsts.slice(next.number, 1));
        sorter.store.turns.add(1);
        let turn = move |run: &Run, stream: &Stream| {
            let mut parts = stream.scope(|| upload(stream, &pieces, &run.schema))?;
            parts.extend(early);
            let sorted = sorter.sorted(run, stream, parts)?;
            let after = cutoff.map(|keys| sorter.count_after(run, stream, &sorted, &keys));
            let after = after.transpose()?.unwrap_or(0);
            let ready = sorted.num_rows() - after;
            let early = (after > 0).then(|| detach(stream, &sorted.slice(ready, after)));
            let ready = sorted
                .slice(0, ready)
                .with_schema(Arc::clone(&run.schema))?;
            Ok((ready, early.transpose()?))
        };
        let ready;
        (ready, self.early) = self.sorter.state.run.clone().job(turn).await?;
        let taken = ready.num_rows().min(self.wanted);
        self.wanted -= taken;
        Ok(Some(ready.slice(0, taken)))
    }

    /// The blocks that fit beside the `early` rows, and at least as many rows as those.
    async fn read_blocks(&mut self, early: Size) -> Result<Vec<RecordBatch>> {
        let (room, mut size, mut pieces) = (self.grant.most() / 2, early, Vec::new());
        while (size.rows <= 2 * early.rows || self.sorter.state.peak(size) < room)
            && let Some(Block { run, rows, .. }) = self.blocks.pop()
        {
            // A block with very much text is in several pieces.
            let end = size.rows + rows;
            while size.rows < end {
                let piece = self.runs[run].try_next().await?;
                let piece = piece.ok_or_else(|| internal_datafusion_err!("A run ended early"))?;
                size = size.plus(Size::of_host(&piece));
                pieces.push(piece);
            }
        }
        self.grant.resize(self.sorter.state.peak(size));
        Ok(pieces)
    }
}
