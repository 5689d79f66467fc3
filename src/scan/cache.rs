//! Serves a scan's flat columns from the device's memory, and keeps there those that it decodes.
//!
//! ```text
//! selections ──► spans ──┬─ every column is held ─────────────────────────┬─► chunks
//!                        └─ decode the others ──► compact ──► offer them ─┘
//! ```
//!
//! A block is some neighbouring rows of one column of one version of a file, in one type. It is
//! found by those rows' numbers, so it serves any later selection, however that was pruned.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use arrow::datatypes::SchemaRef;
use datafusion::common::{Result, internal_datafusion_err};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use itertools::{Itertools, izip};
use object_store::ObjectStore;

use super::chunks::Chunks;
use super::device::DeviceDecoder;
use super::open::{OpenFile, Prune};
use super::{PartitionScan, Selections};
use crate::array::{DeviceArray, DeviceBatch};
use crate::compute::compact::compact;
use crate::compute::values::Kind;
use crate::device::{Block, Name, Share, Stream, Visit, is_too_large};
use crate::format::local::is_stamped;
use crate::format::selection::{RowGroupSelection, Selection};
use crate::format::version::{strong_tag, unwrapped_store, version};
use crate::options::GpuOptions;

/// A row group whose selection is in more pieces is decoded anew.
const MOST_RANGES: usize = 64;
/// Strings are worth coding in a block of this many of the host's batches.
const CODED_BATCHES: usize = 8;

/// Rows of a file, with their columns.
pub(super) type Found<F> = (Arc<OpenFile>, Selection<F>, Chunks);

/// One partition's use of the cache.
pub(super) struct Cache {
    partition: Arc<PartitionScan>,
    share: Arc<Share>,
    visit: Visit,
    /// Its address tells it from other stores at the same URL. Blocks hold on to it, so that no later
    /// store gets that address.
    store: Option<Weak<dyn ObjectStore>>,
    /// Once a block has been refused, no more are made.
    is_full: AtomicBool,
}

struct Kept {
    array: DeviceArray,
    _store: Option<Weak<dyn ObjectStore>>,
}

/// What the spans of one selection share.
struct Table<F: Prune> {
    file: Arc<OpenFile>,
    /// Without row groups.
    selection: Selection<F>,
    schema: SchemaRef,
    /// For each column, unless it cannot be kept.
    names: Vec<Option<Name>>,
    group_starts: Vec<usize>,
}

/// Neighbouring row groups, of which the cache holds the same columns.
struct Span<F: Prune> {
    table: Arc<Table<F>>,
    groups: Vec<RowGroupSelection>,
    /// Numbered from the file's first.
    rows: Vec<Range<usize>>,
    /// For each column, the ascending blocks that cover the rows, if there are such.
    held: Vec<Option<Vec<Block>>>,
}

impl Cache {
    /// `None` if the session's options rule the cache out.
    pub(super) fn of(partition: &Arc<PartitionScan>, share: &Arc<Share>) -> Option<Arc<Self>> {
        let (context, device) = (&partition.context, share.device());
        let size = GpuOptions::of(context.session_config().options()).cache_size;
        let limit = device.memory_limit();
        let visit = Visit {
            began: partition.scan.planned,
            most_bytes: size.unwrap_or(limit / 2).min(limit),
            session: blake3::hash(context.session_id().as_bytes()),
        };
        if partition.index == 0 {
            device.resident().trim(&visit);
        }
        if visit.most_bytes == 0 {
            return None;
        }
        let url = &partition.scan.config.object_store_url;
        let store = unwrapped_store(&context.runtime_env(), url).ok()?;
        // Otherwise its registry makes a new one for each query.
        let store = (Arc::strong_count(&store) > 1).then(|| Arc::downgrade(&store));
        Some(Arc::new(Self {
            partition: Arc::clone(partition),
            share: Arc::clone(share),
            visit,
            store,
            is_full: AtomicBool::new(false),
        }))
    }

    /// The columns of `selections`, in order. Runs of those that need `decoder` go to it together.
    pub(super) fn read<F: Prune>(
        self: Arc<Self>,
        selections: Selections<F>,
        decoder: DeviceDecoder,
    ) -> BoxStream<'static, Result<Found<F>>> {
        let this = Arc::clone(&self);
        let spans = selections.map_ok(move |(file, selection)| {
            stream::iter(Arc::clone(&this).spans(file, selection)).map(Ok)
        });
        let spans = spans.try_flatten().boxed().peekable();
        let spans = Arc::new(tokio::sync::Mutex::new(Box::pin(spans)));
        let is_hit = |span: &Result<Span<F>>| span.as_ref().is_ok_and(Span::is_hit);
        let runs = stream::unfold(spans, move |spans| async move {
            let are_hits = is_hit(spans.lock().await.as_mut().peek().await?);
            let run = stream::unfold(Arc::clone(&spans), move |spans| async move {
                let is_alike = |span: &_| is_hit(span) == are_hits;
                let next = spans.lock().await.as_mut().next_if(is_alike).await?;
                Some((next, spans))
            });
            Some(((are_hits, run.boxed()), spans))
        });
        let found = runs.flat_map(move |(are_hits, run)| {
            let this = Arc::clone(&self);
            match are_hits {
                true => run.map(move |span| this.of_hit(span?)).boxed(),
                false => this.of_misses(run, decoder.clone()),
            }
        });
        found.boxed()
    }

    #[expect(clippy::result_large_err, reason = "it is what `coalesce` takes")]
    fn spans<F: Prune>(
        self: Arc<Self>,
        file: Arc<OpenFile>,
        selection: Selection<F>,
    ) -> impl Iterator<Item = Span<F>> {
        let schema = selection.schema();
        let table = Arc::new(Table {
            file,
            names: self.names(&selection, &schema),
            schema,
            group_starts: selection.group_starts(),
            selection: selection.with_row_groups(Vec::new()),
        });
        let most_rows = self.partition.resident_rows(&self.share);
        let mut recent = vec![None; table.names.len()];
        let spans = selection.row_groups.into_iter().filter_map(move |group| {
            let rows = table.rows_of(std::slice::from_ref(&group));
            let held = izip!(&table.names, &mut recent).map(|(name, recent)| {
                let name = name.as_ref().filter(|_| rows.len() <= MOST_RANGES)?;
                self.cover(name, &rows, recent)
            });
            let (held, table, groups) = (held.collect(), Arc::clone(&table), vec![group]);
            (!rows.is_empty()).then_some(Span {
                table,
                groups,
                rows,
                held,
            })
        });
        spans.coalesce(move |earlier, later| earlier.join(later, most_rows))
    }

    fn names<F: Prune>(&self, selection: &Selection<F>, schema: &SchemaRef) -> Vec<Option<Name>> {
        let object = &selection.object;
        let store = match &self.store {
            // It is the same file for every session.
            _ if is_stamped(object) => Some(0),
            // Without a strong tag, a new file can look just like the old.
            store => strong_tag(object).and(store.as_ref().map(|it| it.as_ptr().addr())),
        };
        let mut of_file = blake3::Hasher::new();
        of_file.update(format!("{store:?} {:?} {:?}", object.location, version(object)).as_bytes());
        let names = izip!(F::column_numbers(selection), schema.fields()).map(|(number, field)| {
            let data_type = field.data_type();
            let is_flat = Kind::of(data_type).is_ok();
            (store.is_some() && is_flat).then(|| {
                let column = format!("{number} {data_type:?}");
                of_file.clone().update(column.as_bytes()).finalize()
            })
        });
        names.collect()
    }

    /// The blocks of `name` that hold all of `rows`. Most often the `recent` one does.
    fn cover(
        &self,
        name: &Name,
        rows: &[Range<usize>],
        recent: &mut Option<Block>,
    ) -> Option<Vec<Block>> {
        let resident = self.share.device().resident();
        let mut blocks: Vec<Block> = Vec::new();
        for range in rows {
            let covered = |blocks: &[Block]| blocks.last().map_or(0, |last| last.rows.end);
            while let row = covered(&blocks).max(range.start)
                && row < range.end
            {
                let known = recent.take().filter(|block| block.rows.contains(&row));
                *recent = known.or_else(|| resident.get(name, row));
                if recent.is_none() {
                    resident.note_miss(name, &self.visit);
                }
                blocks.push(recent.clone()?);
            }
        }
        Some(blocks)
    }

    fn of_hit<F: Prune>(&self, span: Span<F>) -> Result<Found<F>> {
        self.put_together(&span, span.groups.clone(), &[])
    }

    fn of_misses<F: Prune>(
        self: Arc<Self>,
        spans: BoxStream<'static, Result<Span<F>>>,
        decoder: DeviceDecoder,
    ) -> BoxStream<'static, Result<Found<F>>> {
        let missing = spans.map_ok(|span| {
            let mut selection = span.table.selection.with_row_groups(span.groups.clone());
            let is_missing = span.held.iter().map(Option::is_none).collect_vec();
            F::keep_columns(&mut selection, &is_missing);
            (Arc::new(span), selection)
        });
        let found = decoder.decode(missing.boxed()).map(move |decoded| {
            let this = Arc::clone(&self);
            async move {
                let (span, selection, batch) = decoded?;
                let columns = this.keep(&span, &selection.row_groups, batch).await?;
                this.put_together(&span, selection.row_groups, &columns)
            }
        });
        found.buffered(2).boxed()
    }

    /// Offers the columns of `batch`, which `span` lacked, and returns them as they now are.
    async fn keep<F: Prune>(
        self: &Arc<Self>,
        span: &Span<F>,
        groups: &[RowGroupSelection],
        batch: DeviceBatch,
    ) -> Result<Vec<DeviceArray>> {
        let mut columns = batch.columns().to_vec();
        let names = izip!(&span.table.names, &span.held).filter(|(_, held)| held.is_none());
        let names = names.enumerate();
        let (places, names): (Vec<_>, Vec<_>) = names
            .filter_map(|(place, (name, _))| Some((place, (*name)?)))
            .unzip();
        let rows = span.table.rows_of(groups).into_iter().exactly_one().ok();
        let Some(rows) = rows.filter(|_| !names.is_empty() && !self.is_full.load(Relaxed)) else {
            return Ok(columns);
        };
        let (wanted, count) = (batch.project(&places)?, rows.len());
        let may_code = count >= CODED_BATCHES * self.partition.batch_size;
        let job = move |stream: &Stream| {
            stream.give_way();
            compact(stream, wanted.columns(), count, may_code)
        };
        let compacted = match self.share.device().run(job).await {
            Err(error) if is_too_large(&error) => Vec::new(),
            compacted => compacted?,
        };
        let mut is_kept = !compacted.is_empty();
        for (place, name, array) in izip!(places, &names, compacted) {
            let block = self.block(rows.clone(), array.clone());
            is_kept &= self
                .share
                .device()
                .resident()
                .offer(name, block, &self.visit);
            columns[place] = array;
        }
        self.is_full.fetch_or(!is_kept, Relaxed);
        Ok(columns)
    }

    fn block(&self, rows: Range<usize>, array: DeviceArray) -> Block {
        let _store = self.store.clone();
        Block {
            rows,
            bytes: DeviceArray::held_bytes(std::slice::from_ref(&array)),
            value: Arc::new(Kept { array, _store }),
        }
    }

    /// The rows of `groups`, with the `decoded` columns wherever `span` holds none.
    fn put_together<F: Prune>(
        &self,
        span: &Span<F>,
        groups: Vec<RowGroupSelection>,
        decoded: &[DeviceArray],
    ) -> Result<Found<F>> {
        let (table, mut decoded) = (&span.table, decoded.iter());
        let rows = table.rows_of(&groups);
        let count = rows.iter().map(Range::len).sum();
        let columns = span.held.iter().map(|held| match held {
            Some(blocks) => {
                self.partition.metrics.values_from_cache.add(count);
                cut(blocks, &rows)
            }
            None => Some(vec![decoded.next()?.clone()]),
        });
        let columns = columns.collect::<Option<_>>();
        let chunks = Chunks {
            schema: Arc::clone(&table.schema),
            columns: columns.ok_or_else(|| internal_datafusion_err!("A column went missing"))?,
            rows: count,
            is_resident: span.is_hit(),
        };
        let selection = table.selection.with_row_groups(groups);
        Ok((Arc::clone(&table.file), selection, chunks))
    }
}

/// The pieces of ascending `blocks`, which may overlap, that are `rows`.
fn cut(blocks: &[Block], rows: &[Range<usize>]) -> Option<Vec<DeviceArray>> {
    let mut pieces = Vec::new();
    for mut range in rows.iter().cloned() {
        while !range.is_empty() {
            let block = blocks.get(blocks.partition_point(|it| it.rows.end <= range.start))?;
            let len = range.end.min(block.rows.end) - range.start;
            let offset = range.start.checked_sub(block.rows.start)?;
            pieces.push(block.value.downcast_ref::<Kept>()?.array.slice(offset, len));
            range.start += len;
        }
    }
    Some(pieces)
}

impl<F: Prune> Table<F> {
    /// The selected rows of `groups`, numbered from the file's first and joined where they meet.
    fn rows_of(&self, groups: &[RowGroupSelection]) -> Vec<Range<usize>> {
        let ranges = groups.iter().flat_map(|group| {
            let start = self.group_starts[group.index];
            let ranges = self.selection.row_ranges(group).into_iter();
            ranges.map(move |rows| start + rows.start..start + rows.end)
        });
        let joined = (ranges.filter(|rows| !rows.is_empty())).coalesce(|left, right| {
            match left.end == right.start {
                true => Ok(left.start..right.end),
                false => Err((left, right)),
            }
        });
        joined.collect()
    }
}

impl<F: Prune> Span<F> {
    fn is_hit(&self) -> bool {
        self.held.iter().all(Option::is_some)
    }

    /// Both as one, if that is a single range of rows, which is all that can become a block.
    #[expect(clippy::result_large_err, reason = "it is what `coalesce` takes")]
    fn join(mut self, later: Self, most_rows: usize) -> Result<Self, (Self, Self)> {
        let is_alike = izip!(&self.held, &later.held).all(|(a, b)| a.is_some() == b.is_some());
        let has_any = self.held.iter().any(Option::is_some);
        let ([rows], [more], true) = (&mut self.rows[..], &later.rows[..], is_alike) else {
            return Err((self, later));
        };
        if rows.end != more.start || has_any && more.end - rows.start > most_rows {
            return Err((self, later));
        }
        rows.end = more.end;
        self.groups.extend(later.groups);
        for (blocks, more) in izip!(
            self.held.iter_mut().flatten(),
            later.held.into_iter().flatten()
        ) {
            let covered = blocks.last().map_or(0, |last| last.rows.end);
            blocks.extend(more.into_iter().filter(|block| block.rows.end > covered));
        }
        Ok(self)
    }
}
