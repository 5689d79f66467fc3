//! Groups rows by equal keys, for aggregation and joins.
//!
//! Integers and codes that lie close together go in a [bitmap](dense), and all other keys in a
//! [hash table](hashed). Nulls equal one another, and floats are equal if their bits are.

mod dense;
mod hashed;

use arrow::array::{ArrayData, ArrayRef, make_array};
use arrow::datatypes::DataType;
use datafusion::common::{Result, assert_or_internal_err};
use itertools::izip;

use self::dense::{Dense, Plan};
use self::hashed::Hashed;
use super::bounds;
use super::column::{bitmap_bytes, row_count};
use super::select::{RowList, mask_array};
use crate::array::DeviceArray;
use crate::device::{Module, Ptr, Stream, shared};

shared! {
    TABLES = "group_tables.cuh";

    /// Where a search writes each row's group, and whether it has one.
    struct Search {
        groups: Ptr<u32>,
        is_found: Ptr<u32>,
        rows: u32,
        nulls_match: bool,
        is_unique: bool,
    }
}

pub(crate) static MODULES: [&Module; 3] = [&bounds::MODULE, &dense::MODULE, &hashed::MODULE];

/// Rows in groups. The groups' numbers are the same on every run.
pub(crate) struct Groups {
    /// Each row's group.
    pub(crate) ids: RowList,
    /// A row of each group.
    pub(crate) first_rows: RowList,
}

/// Groups among which other rows' keys can be looked up.
pub(crate) struct Index {
    pub(crate) groups: Groups,
    keys: Vec<DeviceArray>,
    table: Table,
}

enum Table {
    Dense(Dense),
    Hashed(Hashed),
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
        Ok(Table::try_new(stream, keys, rows, true)?.1)
    }

    pub(crate) fn len(&self) -> usize {
        self.first_rows.len()
    }

    /// Whether each row is a group of its own, and so has its own number as its group's.
    pub(crate) fn is_unique(&self) -> bool {
        self.len() == self.ids.len()
    }
}

impl Table {
    /// Codes stand for their strings only `by_codes`, since other rows' would mean other words.
    fn try_new(
        stream: &Stream,
        keys: &[DeviceArray],
        rows: usize,
        by_codes: bool,
    ) -> Result<(Self, Groups)> {
        assert_or_internal_err!(keys.iter().all(|key| key.len == rows), "Ragged keys");
        match Plan::of(stream, keys, rows, by_codes)? {
            Some(plan) => (plan.build(stream, keys)).map(|(it, groups)| (Self::Dense(it), groups)),
            None => {
                Hashed::build(stream, keys, rows).map(|(it, groups)| (Self::Hashed(it), groups))
            }
        }
    }
}

impl Index {
    /// Groups the rows as [`Groups::try_new`] does.
    pub(crate) fn try_new(stream: &Stream, keys: &[DeviceArray], rows: usize) -> Result<Self> {
        let (table, groups) = Table::try_new(stream, keys, rows, false)?;
        let keys = keys.to_vec();
        Ok(Self {
            groups,
            keys,
            table,
        })
    }

    pub(crate) fn key_types(&self) -> impl Iterator<Item = &DataType> {
        self.keys.iter().map(DeviceArray::data_type)
    }

    /// Each key's least and greatest value, if they are integers and that is known already.
    pub(crate) fn known_bounds(&self) -> Option<Vec<ArrayRef>> {
        let Table::Dense(table) = &self.table else {
            return None;
        };
        let both = izip!(self.key_types(), table.bounds()?);
        let bounds = both.flat_map(|(data_type, bounds)| {
            bounds.map(|bound| {
                let bytes = &i128::from(bound).to_le_bytes()[..data_type.primitive_width()?];
                let data = ArrayData::builder(data_type.clone()).len(1);
                data.add_buffer(bytes.into()).build().ok().map(make_array)
            })
        });
        bounds.collect()
    }

    /// Whether it has every key from its least to its greatest, and that is not just one.
    pub(crate) fn has_every_key(&self) -> bool {
        let count = self.groups.len() as u64;
        count > 1 && matches!(&self.table, Table::Dense(table) if table.places() == count)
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
        let search = Search {
            groups: stream.ptr(&groups),
            is_found: stream.ptr(&is_found),
            rows: row_count(rows)?,
            nulls_match,
            is_unique: self.groups.is_unique(),
        };
        // SAFETY: the keys have the table's types, and the outputs their rows. Only the groups of
        // found rows are used.
        unsafe {
            match &self.table {
                Table::Dense(table) => table.find(stream, keys, search)?,
                Table::Hashed(table) => table.find(stream, self, keys, search)?,
            }
            Ok(Found {
                mask: mask_array(is_found, rows)?,
                groups: RowList::new(groups, self.groups.len()),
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
