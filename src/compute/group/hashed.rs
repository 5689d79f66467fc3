//! A hash table whose slots hold part of a key's hash and the first row that has the key, so that
//! keys of any mix of types stay in their columns. Groups are numbered in the order of those rows.

use datafusion::common::Result;

use super::{Groups, Index, Search};
use crate::array::DeviceArray;
use crate::compute::column::{bitmap_bytes, row_count};
use crate::compute::select::{RowList, mask_array};
use crate::compute::values::{self, Keys, per_row};
use crate::device::{DeviceBuffer, Kernel, Module, Ptr, Stream, shared, source};

shared! {
    TABLES = "hashed_tables.cuh" includes "values_tables.cuh", "group_tables.cuh";

    struct Table {
        keys: Keys,
        slots: Ptr<u64>,
        /// For each row its slot, then the first row of its group, and in the end its group.
        ids: Ptr<u32>,
        capacity: u32,
        rows: u32,
    }

    struct Build {
        table: Table,
        is_first: Ptr<u32>,
        first_rows: Ptr<u32>,
        groups: u32,
    }

    struct Find {
        table: Table,
        keys: Keys,
        search: Search,
    }
}

pub(super) static MODULE: Module = Module {
    source: source!("hashed.cu"),
    headers: &values::headers_with!(TABLES, super::TABLES),
};
static INSERT_ROWS: Kernel = MODULE.kernel("insert_rows");
static FIND_FIRST_ROWS: Kernel = MODULE.kernel("find_first_rows");
static NUMBER_FIRST_ROWS: Kernel = MODULE.kernel("number_first_rows");
static NUMBER_OTHER_ROWS: Kernel = MODULE.kernel("number_other_rows");
static FIND_GROUPS: Kernel = MODULE.kernel("find_groups");

pub(super) struct Hashed {
    slots: DeviceBuffer,
}

impl Hashed {
    /// Groups `keys`, each of which has `rows` rows.
    pub(super) fn build(
        stream: &Stream,
        keys: &[DeviceArray],
        rows: usize,
    ) -> Result<(Self, Groups)> {
        // One slot always stays empty, which ends every search.
        let capacity = 2 * row_count(rows)? + 1;
        let slots = stream.alloc(capacity as usize * size_of::<u64>())?;
        stream.set(&slots, u8::MAX)?;
        let ids = stream.alloc(rows * size_of::<u32>())?;
        let is_first = stream.alloc(bitmap_bytes(rows))?;
        let mut job = Build {
            table: Table {
                keys: Keys::of(stream, keys)?,
                slots: stream.ptr(&slots),
                ids: stream.ptr(&ids),
                capacity,
                rows: rows as u32,
            },
            is_first: stream.ptr(&is_first),
            first_rows: Ptr::NULL,
            groups: 0,
        };
        // SAFETY: the keys, ids and mask have the rows, and each id ends as a first row's number.
        unsafe {
            stream.launch(INSERT_ROWS, per_row(rows), job)?;
            stream.launch(FIND_FIRST_ROWS, per_row(rows), job)?;
            let first_rows = RowList::select(stream, &mask_array(is_first, rows)?, true)?;
            let groups = first_rows.len();
            (job.first_rows, job.groups) = (first_rows.ptr(stream), groups as u32);
            if groups < rows {
                stream.launch(NUMBER_FIRST_ROWS, per_row(groups), job)?;
                stream.launch(NUMBER_OTHER_ROWS, per_row(rows), job)?;
            }
            let ids = RowList::new(ids, groups);
            Ok((Self { slots }, Groups { ids, first_rows }))
        }
    }

    /// # Safety
    /// This must be the table of `index`, and `search` must have room for the rows of `keys`, which
    /// are of its types.
    pub(super) unsafe fn find(
        &self,
        stream: &Stream,
        index: &Index,
        keys: &[DeviceArray],
        search: Search,
    ) -> Result<()> {
        let job = Find {
            table: Table {
                keys: Keys::of(stream, &index.keys)?,
                slots: stream.ptr(&self.slots),
                ids: index.groups.ids.ptr(stream),
                capacity: (self.slots.len() / size_of::<u64>()) as u32,
                rows: index.groups.ids.len() as u32,
            },
            keys: Keys::of(stream, keys)?,
            search,
        };
        // SAFETY: the caller's promise.
        unsafe { stream.launch(FIND_GROUPS, per_row(search.rows as usize), job) }
    }
}
