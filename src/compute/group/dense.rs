//! A table with a bit for every key within the columns' ranges. A key's group is the number of set
//! bits before its own, so nothing is hashed or compared, and 20 million keys fit in 5 MB of cache.

use std::ops::RangeInclusive;

use datafusion::common::Result;
use itertools::izip;

use super::{Groups, Search};
use crate::array::{DeviceArray, Layout};
use crate::compute::bounds::integer_bounds;
use crate::compute::column::{bitmap_bytes, row_count};
use crate::compute::prefix;
use crate::compute::select::RowList;
use crate::compute::values::{self, Kind, ROW_THREADS, Values};
use crate::device::{Array, DeviceBuffer, Grid, Kernel, Module, Ptr, Stream, shared, source};

shared! {
    TABLES = "dense_tables.cuh" includes "values_tables.cuh", "group_tables.cuh";
    const MOST_AXES: usize = 4;
    const PER_THREAD: u32 = 4;

    /// A key's column. Its values have the first `span` of `size` places, and a null any other.
    struct Axis {
        values: Values,
        least: i64,
        span: u64,
        size: u64,
    }

    /// The bits of 32 places, and how many are set before them.
    struct Word {
        bits: u32,
        before: u32,
    }

    struct Space {
        axes: Array<Axis, MOST_AXES>,
        words: Ptr<Word>,
        /// A row for each set bit.
        members: Ptr<u32>,
        axis_count: u32,
    }

    struct Fill {
        space: Space,
        is_first: Ptr<u32>,
        /// The set bits of each tile of words, and then those of earlier tiles.
        counts: Ptr<u32>,
        ids: Ptr<u32>,
        rows: u32,
        word_count: u32,
        is_unique: bool,
    }

    struct Lookup {
        space: Space,
        search: Search,
    }
}

pub(super) static MODULE: Module = Module {
    source: source!("dense.cu"),
    headers: &values::headers_with!(TABLES, super::TABLES),
};
static MARK_PLACES: Kernel = MODULE.kernel("mark_places");
static COUNT_PLACES: Kernel = MODULE.kernel("count_places");
static RANK_PLACES: Kernel = MODULE.kernel("rank_places");
static NUMBER_ROWS: Kernel = MODULE.kernel("number_rows");
static FIND_PLACES: Kernel = MODULE.kernel("find_places");

/// With so many places a row, the table is twice as large as a hash table, but faster to search.
const PLACES_PER_ROW: u64 = 128;
/// A small join's probe side may be of any size, so it is worth this many.
const PLACES_PER_SEARCHED_ROW: u64 = 1 << 14;
/// So many stay in the cache of any card, and are cleared and counted in microseconds.
const FEW_PLACES: u64 = 1 << 25;
const MOST_PLACES: u64 = 1 << 34;

const INDEX: usize = size_of::<u32>();

/// How keys are turned into places.
pub(super) struct Plan {
    /// Without their columns.
    axes: Vec<Axis>,
    places: u64,
    rows: usize,
}

pub(super) struct Dense {
    plan: Plan,
    words: DeviceBuffer,
    members: DeviceBuffer,
}

impl Plan {
    /// `None` unless `keys`, each of `rows` rows, lie close enough together.
    pub(super) fn of(
        stream: &Stream,
        keys: &[DeviceArray],
        rows: usize,
        by_codes: bool,
    ) -> Result<Option<Self>> {
        let known = |key: &DeviceArray| match &key.layout {
            Layout::Bits(_) => Some(0..=1),
            Layout::Coded { words, .. } if by_codes => Some(0..=words.on_host.len() as i64 - 1),
            _ => None,
        };
        let is_integer = |key: &DeviceArray| {
            known(key).is_some()
                || matches!(Kind::of(&key.data_type), Ok(Kind::Signed | Kind::Unsigned))
        };
        if keys.len() > MOST_AXES || rows == 0 || !keys.iter().all(is_integer) {
            return Ok(None);
        }
        let axis = |(key, measured): (&DeviceArray, Option<RangeInclusive<i64>>)| {
            let range = measured.or_else(|| known(key))?;
            let span = u64::from(!range.is_empty()) * (range.end().abs_diff(*range.start()))
                + u64::from(!range.is_empty());
            Some(Axis {
                values: Values::NONE,
                least: *range.start(),
                span,
                size: span + u64::from(key.validity.is_some()),
            })
        };
        let axes = izip!(keys, integer_bounds(stream, keys, rows)?).map(axis);
        let Some(axes) = axes.collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let places = (axes.iter()).fold(1, |places, axis| axis.size.saturating_mul(places));
        let few = FEW_PLACES.min(rows as u64 * PLACES_PER_SEARCHED_ROW);
        let most = (rows as u64 * PLACES_PER_ROW).clamp(few, MOST_PLACES);
        Ok((places <= most).then_some(Self { axes, places, rows }))
    }

    /// Groups the `keys` that the plan is of.
    pub(super) fn build(self, stream: &Stream, keys: &[DeviceArray]) -> Result<(Dense, Groups)> {
        let (rows, word_count) = (self.rows, self.places.div_ceil(32) as usize);
        let words = stream.alloc_zeroed(word_count * size_of::<Word>())?;
        let by_word = per_thread(word_count);
        let tiles = word_count.div_ceil((ROW_THREADS * PER_THREAD) as usize);
        let counts = stream.alloc((tiles + 1) * INDEX)?;
        let total = counts.slice(tiles * INDEX..counts.len());
        let ids = stream.alloc(rows * INDEX)?;
        let mut job = Fill {
            space: self.space(stream, keys, &words)?,
            is_first: stream.ptr(&stream.alloc(bitmap_bytes(rows))?),
            counts: stream.ptr(&counts),
            ids: stream.ptr(&ids),
            rows: row_count(rows)?,
            word_count: word_count as u32,
            is_unique: false,
        };
        // SAFETY: every key has a place among the words, there is a count for each tile of them, and
        // a member for each bit that was counted. The ids are the bits' ranks, or the rows' numbers.
        unsafe {
            stream.launch(MARK_PLACES, per_thread(rows), job)?;
            stream.launch(COUNT_PLACES, by_word, job)?;
            prefix::sum_equal_runs(stream, job.counts, 1, tiles as u32, stream.ptr(&total))?;
            stream.launch(RANK_PLACES, by_word, job)?;
            let count = stream.read::<u32>(&total)?[0] as usize;
            let members = stream.alloc(count * INDEX)?;
            (job.space.members, job.is_unique) = (stream.ptr(&members), count == rows);
            stream.launch(NUMBER_ROWS, per_thread(rows), job)?;
            let groups = match job.is_unique {
                true => Groups {
                    ids: RowList::all(ids.clone()),
                    first_rows: RowList::all(ids),
                },
                false => Groups {
                    ids: RowList::new(ids, count),
                    first_rows: RowList::new(members.clone(), rows),
                },
            };
            let plan = self;
            let table = Dense {
                plan,
                words,
                members,
            };
            Ok((table, groups))
        }
    }

    fn space(&self, stream: &Stream, keys: &[DeviceArray], words: &DeviceBuffer) -> Result<Space> {
        let unused = Axis {
            values: Values::NONE,
            least: 0,
            span: 0,
            size: 0,
        };
        let mut axes = [unused; MOST_AXES];
        for (slot, axis, key) in izip!(&mut axes, &self.axes, keys) {
            let values = match key.layout {
                Layout::Coded { .. } => Values::of_codes(stream, key)?,
                _ => Values::of(stream, key)?,
            };
            *slot = Axis { values, ..*axis };
        }
        Ok(Space {
            axes,
            words: stream.ptr(words),
            members: Ptr::NULL,
            axis_count: self.axes.len() as u32,
        })
    }
}

impl Dense {
    /// Each key's least and greatest value, unless one has only nulls.
    pub(super) fn bounds(&self) -> Option<Vec<[i64; 2]>> {
        let of = |axis: &Axis| Some([axis.least, axis.least + axis.span.checked_sub(1)? as i64]);
        self.plan.axes.iter().map(of).collect()
    }

    pub(super) fn places(&self) -> u64 {
        self.plan.places
    }

    /// # Safety
    /// `search` must have room for the rows of `keys`, which are integers of the table's types.
    pub(super) unsafe fn find(
        &self,
        stream: &Stream,
        keys: &[DeviceArray],
        search: Search,
    ) -> Result<()> {
        let space = Space {
            members: stream.ptr(&self.members),
            ..self.plan.space(stream, keys, &self.words)?
        };
        let job = Lookup { space, search };
        // SAFETY: the caller's promise. The kernel tests each key against its range.
        unsafe { stream.launch(FIND_PLACES, per_thread(search.rows as usize), job) }
    }
}

fn per_thread(items: usize) -> Grid {
    let tiles = items.div_ceil((ROW_THREADS * PER_THREAD) as usize);
    Grid::new(tiles, ROW_THREADS)
}
