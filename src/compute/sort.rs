//! Finds the stable order of rows by their keys. Floats are in IEEE 754's total order.
//!
//! Many rows take a radix sort on the partition primitive: one pass for each byte in which their
//! keys differ, from the last key's last byte. Few rows, and long strings, for which that would be
//! too many passes, take a merge sort.

use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use datafusion::common::{Result, assert_or_internal_err, internal_err};
use itertools::{Itertools, izip};

use super::column::{bitmap_bytes, row_count};
use super::partition::{PartitionBy, partition};
use super::select::{RowList, mask_array};
use super::values::{self, Keys, Kind, Values, flat_array, per_row};
use crate::array::{DeviceArray, DeviceBatch, Layout};
use crate::device::{DeviceBuffer, Kernel, Module, Ptr, Stream, shared, source};

shared! {
    TABLES = "sort_tables.cuh" includes "values_tables.cuh";

    enum Word: u32 { Validity, Length, Value }

    struct Direction {
        descending: bool,
        nulls_first: bool,
    }

    struct Ordering {
        keys: Keys,
        directions: Ptr<Direction>,
    }

    struct Merge {
        order: Ordering,
        from: Ptr<u32>,
        to: Ptr<u32>,
        rows: u32,
        /// A power of two.
        run: u32,
    }

    struct Cutoff {
        order: Ordering,
        cutoff: Keys,
        mask: Ptr<u32>,
        rows: u32,
        stride: u32,
    }

    struct Digits {
        key: Values,
        order: Ptr<u32>,
        digits: Ptr<u8>,
        seen_bits: Ptr<u64>,
        rows: u32,
        stride: u32,
        word: Word,
        /// Which word of a value: from a string's start, or from a number's low end.
        index: u32,
        direction: Direction,
    }
}

pub(crate) static MODULE: Module = Module {
    source: source!("sort.cu"),
    headers: &values::headers_with!(TABLES),
};
static NUMBER_ROWS: Kernel = MODULE.kernel("number_rows");
static MERGE_RUNS: Kernel = MODULE.kernel("merge_runs");
static MARK_EARLIER: Kernel = MODULE.kernel("mark_earlier");
static SPLIT_WORDS: Kernel = MODULE.kernel("split_words");

/// Longer strings are merged.
const LONGEST_FOR_RADIX: u64 = 127;

/// Columns of comparable types to sort by, each in its direction.
pub(crate) struct SortKeys<'a> {
    stream: &'a Stream<'a>,
    keys: &'a [DeviceArray],
    directions: Vec<Direction>,
    rows: usize,
}

impl<'a> SortKeys<'a> {
    pub(crate) fn try_new(
        stream: &'a Stream<'a>,
        keys: &'a [DeviceArray],
        options: &[SortOptions],
    ) -> Result<Self> {
        let Ok(rows) = keys.iter().map(DeviceArray::len).all_equal_value() else {
            return internal_err!("Sort keys must be of one length");
        };
        row_count(rows)?;
        assert_or_internal_err!(keys.len() == options.len(), "A key lacks its direction");
        let directions = options.iter().map(|options| Direction {
            descending: options.descending,
            nulls_first: options.nulls_first,
        });
        Ok(Self {
            stream,
            keys,
            directions: directions.collect(),
            rows,
        })
    }

    /// All the rows in order, by merging if there are at most `most_merged`.
    pub(crate) fn sorted(&self, most_merged: usize) -> Result<RowList> {
        let mut order = self.stream.alloc(self.rows * size_of::<u32>())?;
        let job = self.merge_job(self.keys, &self.directions, &order)?;
        // SAFETY: the order has the rows.
        unsafe { self.stream.launch(NUMBER_ROWS, per_row(self.rows), job) }?;
        if self.rows <= most_merged.max(1) {
            order = self.merge(job, order)?;
        } else {
            for (key, direction) in izip!(self.keys, &self.directions).rev() {
                order = self.sort_by_key(key, *direction, order)?;
            }
        }
        // SAFETY: every step permutes the rows' numbers.
        Ok(unsafe { RowList::new(order, self.rows) })
    }

    /// The rows that go before the first row of `cutoff`.
    pub(crate) fn before(&self, cutoff: &[DeviceArray]) -> Result<RowList> {
        self.before_or_sampled(cutoff, 0)
    }

    /// The same, if `cutoff` has columns, and every row whose number `stride` divides, unless it is 0.
    pub(crate) fn before_or_sampled(
        &self,
        cutoff: &[DeviceArray],
        stride: usize,
    ) -> Result<RowList> {
        let ours = self.keys.iter().map(|key| (&key.data_type, false));
        let theirs = cutoff.iter().map(|key| (&key.data_type, key.is_empty()));
        assert_or_internal_err!(
            cutoff.is_empty() || ours.eq(theirs),
            "The cutoff is not a row of the keys"
        );
        let stream = self.stream;
        let mask = stream.alloc(bitmap_bytes(self.rows))?;
        let job = Cutoff {
            order: self.ordering(self.keys, &self.directions)?,
            cutoff: Keys::of(stream, cutoff)?,
            mask: stream.ptr(&mask),
            stride: stride as u32,
            rows: self.rows as u32,
        };
        // SAFETY: the mask has the keys' rows, and the cutoff their types.
        unsafe { stream.launch(MARK_EARLIER, per_row(self.rows), job) }?;
        RowList::select(stream, &mask_array(mask, self.rows)?, true)
    }

    fn ordering(&self, keys: &[DeviceArray], directions: &[Direction]) -> Result<Ordering> {
        Ok(Ordering {
            keys: Keys::of(self.stream, keys)?,
            directions: self.stream.table(directions)?,
        })
    }

    fn merge_job(
        &self,
        keys: &[DeviceArray],
        directions: &[Direction],
        order: &DeviceBuffer,
    ) -> Result<Merge> {
        Ok(Merge {
            order: self.ordering(keys, directions)?,
            from: Ptr::NULL,
            to: self.stream.ptr(order),
            rows: self.rows as u32,
            run: 1,
        })
    }

    fn merge(&self, mut job: Merge, mut order: DeviceBuffer) -> Result<DeviceBuffer> {
        let mut spare = self.stream.alloc(order.len())?;
        while job.run < job.rows {
            (job.from, job.to) = (self.stream.ptr(&order), self.stream.ptr(&spare));
            // SAFETY: both lists have the rows, and the first is sorted in runs.
            unsafe { self.stream.launch(MERGE_RUNS, per_row(self.rows), job) }?;
            (order, spare) = (spare, order);
            job.run *= 2;
        }
        Ok(order)
    }

    fn sort_by_key(
        &self,
        key: &DeviceArray,
        direction: Direction,
        mut order: DeviceBuffer,
    ) -> Result<DeviceBuffer> {
        let values = Values::of(self.stream, key)?;
        let pass = |word, index, order| {
            let job = Digits {
                key: values,
                order: Ptr::NULL,
                digits: Ptr::NULL,
                seen_bits: Ptr::NULL,
                rows: self.rows as u32,
                stride: self.rows.next_multiple_of(128) as u32,
                word,
                index,
                direction,
            };
            self.stream.scope(|| self.sort_by_word(job, order))
        };
        if Kind::of_comparable(&key.data_type)? == Kind::Views {
            // Strings are padded with zeros, so their lengths break the last ties.
            let (by_length, longest) = pass(Word::Length, 0, order.clone())?;
            if longest > LONGEST_FOR_RADIX {
                let job = self.merge_job(std::slice::from_ref(key), &[direction], &order)?;
                return self.merge(job, order);
            }
            order = by_length;
            for index in (0..longest.div_ceil(8) as u32).rev() {
                order = pass(Word::Value, index, order)?.0;
            }
        } else {
            for index in 0..values.width.div_ceil(8).max(1) {
                order = pass(Word::Value, index, order)?.0;
            }
        }
        if key.validity.is_some() {
            order = pass(Word::Validity, 0, order)?.0;
        }
        Ok(order)
    }

    /// Also returns a number that no row's word, taken as ascending, is above.
    fn sort_by_word(
        &self,
        mut job: Digits,
        mut order: DeviceBuffer,
    ) -> Result<(DeviceBuffer, u64)> {
        let (stream, rows, stride) = (self.stream, self.rows, job.stride as usize);
        let (bytes, seen) = (stream.alloc(8 * stride)?, stream.alloc_zeroed(16)?);
        (job.order, job.digits) = (stream.ptr(&order), stream.ptr(&bytes));
        job.seen_bits = stream.ptr(&seen);
        // SAFETY: the order is a permutation of the key's rows, and each digit has room for them.
        unsafe { stream.launch(SPLIT_WORDS, per_row(rows), job) }?;
        let seen = stream.read::<u64>(&seen)?;
        let varying = (seen[0] & seen[1]).to_le_bytes();

        let mut columns = vec![flat_array(
            &DataType::UInt32,
            rows,
            order.clone(),
            None,
            &[],
        )?];
        for byte in varying.iter().positions(|bits| *bits != 0).rev() {
            let digits = bytes.slice(byte * stride..byte * stride + rows);
            columns.push(flat_array(&DataType::UInt8, rows, digits, None, &[])?);
        }
        while let [moved @ .., digits] = &columns[..]
            && !moved.is_empty()
        {
            let by = PartitionBy::Ids(DeviceBatch::unnamed(stream, vec![digits.clone()], rows)?);
            let moved = DeviceBatch::unnamed(stream, moved.to_vec(), rows)?;
            let sorted = stream.scope(|| partition(stream, &moved, &by, 256))?;
            columns = sorted.batch.columns().to_vec();
        }
        if let Layout::Fixed { values, .. } = &columns[0].layout {
            order = values.clone();
        }
        Ok((order, seen[usize::from(job.direction.descending)]))
    }
}
