//! Pairs each probe row of a join with every member of the group that it found.

use std::ops::Range;

use datafusion::common::{Result, assert_eq_or_internal_err, assert_or_internal_err};

use super::column::row_count;
use super::group::Groups;
use super::prefix;
use super::select::RowList;
use super::values::{self, ROW_THREADS, per_row};
use crate::device::{DeviceBuffer, Kernel, Module, Ptr, Stream, shared, source};

shared! {
    TABLES = "pairs_tables.cuh";

    struct Lists {
        sizes: Ptr<u32>,
        starts: Ptr<u32>,
        members: Ptr<u32>,
    }

    struct ListMembers {
        lists: Lists,
        ids: Ptr<u32>,
        ranks: Ptr<u32>,
        cursor: Ptr<u32>,
        rows: u32,
        groups: u32,
    }

    struct Expand {
        lists: Lists,
        rows: Ptr<u32>,
        groups: Ptr<u32>,
        /// For each match, the pairs of earlier matches in its tile.
        offsets: Ptr<u64>,
        /// Each tile's pairs, and then those of earlier tiles.
        tile_offsets: Ptr<u64>,
        build_rows: Ptr<u32>,
        probe_rows: Ptr<u32>,
        first_pair: u64,
        pairs: u32,
        matches: u32,
    }
}

pub(crate) static MODULE: Module = Module {
    source: source!("pairs.cu"),
    headers: &values::headers_with!(TABLES),
};
static COUNT_MEMBERS: Kernel = MODULE.kernel("count_members");
static PLACE_GROUPS: Kernel = MODULE.kernel("place_groups");
static LIST_MEMBERS: Kernel = MODULE.kernel("list_members");
static COUNT_PAIRS: Kernel = MODULE.kernel("count_pairs");
static LIST_PAIRS: Kernel = MODULE.kernel("list_pairs");

/// The rows of each group, in no particular order.
#[derive(Clone)]
pub(crate) struct Members {
    /// A cursor, the groups' sizes, their starts and their rows. Absent if each has one row.
    memory: Option<DeviceBuffer>,
    groups: usize,
    rows: usize,
}

/// The pairs of one probe batch, in the order of its rows. They are listed a range at a time.
pub(crate) struct Pairs {
    members: Members,
    rows: RowList,
    groups: RowList,
    /// The offsets of matches and of tiles, and the total. Absent if each match is one pair.
    offsets: Option<DeviceBuffer>,
    len: usize,
}

impl Members {
    pub(crate) fn try_new(stream: &Stream, of: &Groups) -> Result<Self> {
        let (groups, rows) = (of.len(), of.ids.len());
        let mut members = Self {
            memory: None,
            groups,
            rows,
        };
        if of.is_unique() {
            return Ok(members);
        }
        let memory = stream.alloc((1 + 2 * groups + rows) * size_of::<u32>())?;
        stream.set(&memory.slice(0..(1 + groups) * size_of::<u32>()), 0)?;
        let job = ListMembers {
            lists: members.lists(stream, &memory),
            ids: of.ids.ptr(stream),
            ranks: stream.ptr(&stream.alloc(rows * size_of::<u32>())?),
            cursor: stream.ptr(&memory),
            rows: rows as u32,
            groups: groups as u32,
        };
        // SAFETY: each id is a group, and the groups' sizes add up to the rows.
        unsafe {
            stream.launch(COUNT_MEMBERS, per_row(rows), job)?;
            stream.launch(PLACE_GROUPS, per_row(groups), job)?;
            stream.launch(LIST_MEMBERS, per_row(rows), job)?;
        }
        members.memory = Some(memory);
        Ok(members)
    }

    fn lists(&self, stream: &Stream, memory: &DeviceBuffer) -> Lists {
        let sizes = stream.ptr::<u32>(memory).offset(1);
        Lists {
            sizes,
            starts: sizes.offset(self.groups),
            members: sizes.offset(2 * self.groups),
        }
    }

    /// Counts the pairs of the probe's `rows` with the members of their `groups`.
    pub(crate) fn pair(&self, stream: &Stream, rows: RowList, groups: RowList) -> Result<Pairs> {
        assert_eq_or_internal_err!((groups.len(), groups.among()), (rows.len(), self.groups));
        let matches = rows.len();
        let mut pairs = Pairs {
            members: self.clone(),
            rows,
            groups,
            offsets: None,
            len: matches,
        };
        let Some(memory) = self.memory.as_ref().filter(|_| matches > 0) else {
            return Ok(pairs);
        };
        let tiles = matches.div_ceil(ROW_THREADS as usize);
        let offsets = stream.alloc((matches + tiles + 1) * size_of::<u64>())?;
        let total = offsets.slice(offsets.len() - size_of::<u64>()..offsets.len());
        let job = pairs.job(stream, memory, &offsets);
        // SAFETY: there is an offset for each match and each tile.
        unsafe {
            stream.launch(COUNT_PAIRS, per_row(matches), job)?;
            let bounds = [0, tiles as u32];
            prefix::sum_runs(stream, job.tile_offsets, &bounds, stream.ptr(&total))?;
        }
        pairs.len = stream.read::<u64>(&total)?[0] as usize;
        pairs.offsets = Some(offsets);
        Ok(pairs)
    }
}

impl Pairs {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The build rows and the probe rows of the pairs in `range`.
    pub(crate) fn list(&self, stream: &Stream, range: Range<usize>) -> Result<(RowList, RowList)> {
        assert_or_internal_err!(
            !range.is_empty() && range.end <= self.len,
            "There are no pairs {range:?}"
        );
        let (Some(memory), Some(offsets)) = (&self.members.memory, &self.offsets) else {
            return Ok((self.groups.slice(range.clone()), self.rows.slice(range)));
        };
        let bytes = range.len() * size_of::<u32>();
        let (build_rows, probe_rows) = (stream.alloc(bytes)?, stream.alloc(bytes)?);
        let job = Expand {
            build_rows: stream.ptr(&build_rows),
            probe_rows: stream.ptr(&probe_rows),
            first_pair: range.start as u64,
            pairs: row_count(range.len())?,
            ..self.job(stream, memory, offsets)
        };
        // SAFETY: the range is within what was counted, and the kernel copies rows of each side.
        unsafe {
            stream.launch(LIST_PAIRS, per_row(range.len()), job)?;
            Ok((
                RowList::new(build_rows, self.members.rows),
                RowList::new(probe_rows, self.rows.among()),
            ))
        }
    }

    fn job(&self, stream: &Stream, members: &DeviceBuffer, offsets: &DeviceBuffer) -> Expand {
        let offsets = stream.ptr(offsets);
        Expand {
            lists: self.members.lists(stream, members),
            rows: self.rows.ptr(stream),
            groups: self.groups.ptr(stream),
            offsets,
            tile_offsets: offsets.offset(self.rows.len()),
            build_rows: Ptr::NULL,
            probe_rows: Ptr::NULL,
            first_pair: 0,
            pairs: 0,
            matches: self.rows.len() as u32,
        }
    }
}
