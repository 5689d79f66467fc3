//! Groups rows by equal keys, in a hash table that aggregation and joins share.
//!
//! A slot holds part of a key's hash and the first row that has the key, so keys of any mix of
//! types stay in their columns. Nulls equal one another, and floats are equal if their bits are.

use datafusion::common::{Result, assert_or_internal_err};

use super::column::{bitmap_bytes, row_count};
use super::select::{RowList, mask_array};
use super::values::{self, Keys, per_row};
use crate::array::DeviceArray;
use crate::device::{DeviceBuffer, Kernel, Module, Ptr, Stream, shared, source};

shared! {
    TABLES = "group_tables.cuh" includes "values_tables.cuh";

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
        groups: Ptr<u32>,
        is_found: Ptr<u32>,
        rows: u32,
        nulls_match: bool,
        is_unique: bool,
    }
}

pub(crate) static MODULE: Module = Module {
    source: source!("group.cu"),
    headers: &values::headers_with(TABLES),
};
static INSERT_ROWS: Kernel = MODULE.kernel("insert_rows");
static FIND_FIRST_ROWS: Kernel = MODULE.kernel("find_first_rows");
static NUMBER_FIRST_ROWS: Kernel = MODULE.kernel("number_first_rows");
static NUMBER_OTHER_ROWS: Kernel = MODULE.kernel("number_other_rows");
static FIND_GROUPS: Kernel = MODULE.kernel("find_groups");

/// Rows in groups, which are numbered in the order of their first rows.
pub(crate) struct Groups {
    keys: Vec<DeviceArray>,
    slots: DeviceBuffer,
    /// Each row's group.
    pub(crate) ids: RowList,
    /// Each group's first row.
    pub(crate) first_rows: RowList,
}

/// The groups that other rows' keys belong to.
pub(crate) struct Found {
    /// For each row, whether it has a group.
    pub(crate) mask: DeviceArray,
    groups: RowList,
}

impl Groups {
    /// Groups `rows` rows by `keys`, which must be of comparable types. Without keys, all rows are
    /// one group.
    pub(crate) fn try_new(stream: &Stream, keys: &[DeviceArray], rows: usize) -> Result<Self> {
        assert_or_internal_err!(keys.iter().all(|key| key.len == rows), "Ragged keys");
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
            Ok(Self {
                keys: keys.to_vec(),
                slots,
                ids: RowList::new(ids, groups),
                first_rows,
            })
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.first_rows.len()
    }

    /// Whether each row is a group of its own, and so has its own number as its group's.
    pub(crate) fn is_unique(&self) -> bool {
        self.len() == self.ids.len()
    }

    /// Looks up `rows` rows of `keys`. Unless `nulls_match`, a key with a null has no group.
    pub(crate) fn find(
        &self,
        stream: &Stream,
        keys: &[DeviceArray],
        rows: usize,
        nulls_match: bool,
    ) -> Result<Found> {
        let expected = self.keys.iter().map(|key| (&key.data_type, rows));
        let given = keys.iter().map(|key| (&key.data_type, key.len));
        assert_or_internal_err!(given.eq(expected), "The keys are not the table's");
        let groups = stream.alloc(rows * size_of::<u32>())?;
        let is_found = stream.alloc(bitmap_bytes(rows))?;
        let job = Find {
            table: Table {
                keys: Keys::of(stream, &self.keys)?,
                slots: stream.ptr(&self.slots),
                ids: self.ids.ptr(stream),
                capacity: (self.slots.len() / size_of::<u64>()) as u32,
                rows: self.ids.len() as u32,
            },
            keys: Keys::of(stream, keys)?,
            groups: stream.ptr(&groups),
            is_found: stream.ptr(&is_found),
            rows: row_count(rows)?,
            nulls_match,
            is_unique: self.is_unique(),
        };
        // SAFETY: the outputs have the keys' rows, and only the groups of found rows are used.
        unsafe {
            stream.launch(FIND_GROUPS, per_row(rows), job)?;
            Ok(Found {
                mask: mask_array(is_found, rows)?,
                groups: RowList::new(groups, self.len()),
            })
        }
    }
}

impl Found {
    /// The rows that have a group, and the group of each.
    pub(crate) fn matches(&self, stream: &Stream) -> Result<(RowList, RowList)> {
        let rows = RowList::select(stream, &self.mask, true)?;
        let groups = rows.take_from(stream, &self.groups)?;
        Ok((rows, groups))
    }
}
