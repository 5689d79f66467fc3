//! Lists of rows: made from masks, and used to take rows from batches.

use std::ops::Range;

use arrow::datatypes::DataType;
use datafusion::common::{Result, assert_eq_or_internal_err};

use super::column::{Bits, bitmap_bytes, row_count};
use super::gather::{self, Part, Selection, Slots, gather_parts};
use super::prefix;
use super::values::{self, ROW_THREADS, Values, flat_array, per_row};
use crate::array::{DeviceArray, DeviceBatch};
use crate::device::{DeviceBuffer, Kernel, Module, Ptr, Stream, shared, source};

shared! {
    TABLES = "select_tables.cuh" includes "column_tables.cuh";

    struct Select {
        bits: Bits,
        validity: Bits,
        /// Each tile's selected rows, and then those of earlier tiles.
        counts: Ptr<u32>,
        indices: Ptr<u32>,
        rows: u32,
        wanted: bool,
    }

    struct Mark {
        indices: Ptr<u32>,
        bitmap: Ptr<u32>,
        count: u32,
    }
}

pub(crate) static MODULE: Module = Module {
    source: source!("select.cu"),
    headers: &values::headers_with!(TABLES),
};
/// All that selecting and taking rows needs.
pub(crate) static MODULES: [&Module; 3] = [&MODULE, &gather::MODULE, &prefix::MODULE];
static COUNT_SELECTED: Kernel = MODULE.kernel("count_selected");
static LIST_SELECTED: Kernel = MODULE.kernel("list_selected");
static MARK_ROWS: Kernel = MODULE.kernel("mark_rows");

const INDEX: usize = size_of::<u32>();

/// Positions among a known number of rows.
#[derive(Clone)]
pub(crate) struct RowList {
    indices: DeviceBuffer,
    among: usize,
    /// Whether it is every row, in order.
    is_all: bool,
}

impl RowList {
    /// # Safety
    /// Each of the 32-bit `indices` must be below `among`, once the stream has got to this point.
    /// If some never are, the list may only be narrowed by [`RowList::take_from`] to the others.
    pub(crate) unsafe fn new(indices: DeviceBuffer, among: usize) -> Self {
        Self {
            indices,
            among,
            is_all: false,
        }
    }

    /// # Safety
    /// The `indices` must be their own positions, once the stream has got to this point.
    pub(crate) unsafe fn all(indices: DeviceBuffer) -> Self {
        Self {
            among: indices.len() / INDEX,
            indices,
            is_all: true,
        }
    }

    /// The rows at which the boolean `mask` is `wanted`, and so not null, in order.
    pub(crate) fn select(stream: &Stream, mask: &DeviceArray, wanted: bool) -> Result<Self> {
        assert_eq_or_internal_err!(mask.data_type, DataType::Boolean);
        let words = mask.len.div_ceil(32);
        let tiles = words.div_ceil(ROW_THREADS as usize);
        let counts = stream.alloc((tiles + 1) * INDEX)?;
        let total = counts.slice(tiles * INDEX..counts.len());
        let values = Values::of(stream, mask)?;
        let mut job = Select {
            bits: values.slots,
            validity: values.validity,
            counts: stream.ptr(&counts),
            indices: Ptr::NULL,
            rows: row_count(mask.len)?,
            wanted,
        };
        // SAFETY: there is a count for each tile, and an index for each row that was counted.
        unsafe {
            stream.launch(COUNT_SELECTED, per_row(words), job)?;
            prefix::sum_equal_runs(stream, job.counts, 1, tiles as u32, stream.ptr(&total))?;
            let selected = stream.read::<u32>(&total)?[0] as usize;
            let indices = stream.alloc(selected * INDEX)?;
            job.indices = stream.ptr(&indices);
            if selected > 0 {
                stream.launch(LIST_SELECTED, per_row(words), job)?;
            }
            Ok(Self {
                indices,
                among: mask.len,
                is_all: selected == mask.len,
            })
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.indices.len() / INDEX
    }

    /// The number of rows that the positions are among.
    pub(crate) fn among(&self) -> usize {
        self.among
    }

    pub(crate) fn ptr(&self, stream: &Stream) -> Ptr<u32> {
        stream.ptr(&self.indices)
    }

    /// The entries in `range`.
    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        Self {
            is_all: self.is_all && range.len() == self.len(),
            indices: self.indices.slice(range.start * INDEX..range.end * INDEX),
            among: self.among,
        }
    }

    /// These rows of each of `arrays`.
    pub(crate) fn take_arrays(
        &self,
        stream: &Stream,
        arrays: &[DeviceArray],
    ) -> Result<Vec<DeviceArray>> {
        let mut arrays = arrays.to_vec();
        for array in &arrays {
            assert_eq_or_internal_err!(array.len, self.among);
        }
        if !self.is_all {
            self.gather(stream, Part::all(&mut arrays, self.len()))?;
        }
        Ok(arrays)
    }

    /// These rows of `batch`.
    pub(crate) fn take(&self, stream: &Stream, batch: &DeviceBatch) -> Result<DeviceBatch> {
        let columns = self.take_arrays(stream, batch.columns())?;
        DeviceBatch::try_new(batch.device().clone(), batch.schema(), columns, self.len())
    }

    /// These entries of `other`.
    pub(crate) fn take_from(&self, stream: &Stream, other: &Self) -> Result<Self> {
        assert_eq_or_internal_err!(other.len(), self.among);
        let mut taken = other.clone();
        if !self.is_all {
            taken.is_all = false;
            let indices = Slots::Values {
                values: &mut taken.indices,
                width: INDEX,
                validity: None,
            };
            self.gather(stream, vec![Part::Slots(indices)])?;
        }
        Ok(taken)
    }

    fn gather(&self, stream: &Stream, parts: Vec<Part>) -> Result<()> {
        // SAFETY: the callers have checked that the parts have the rows that the indices are among.
        unsafe { gather_parts(stream, Selection::at(self.indices.clone()).of(parts)) }
    }
}

/// A flag for each of some rows, which any number of jobs may raise at once.
pub(crate) struct RowFlags {
    bitmap: DeviceBuffer,
    rows: usize,
}

impl RowFlags {
    pub(crate) fn lowered(stream: &Stream, rows: usize) -> Result<Self> {
        let bitmap = stream.alloc_zeroed(bitmap_bytes(rows))?;
        Ok(Self { bitmap, rows })
    }

    pub(crate) fn raise(&self, stream: &Stream, rows: &RowList) -> Result<()> {
        assert_eq_or_internal_err!(rows.among, self.rows);
        let job = Mark {
            indices: rows.ptr(stream),
            bitmap: stream.ptr(&self.bitmap),
            count: row_count(rows.len())?,
        };
        // SAFETY: the bitmap has a bit for each row that the indices are among.
        unsafe { stream.launch(MARK_ROWS, per_row(rows.len()), job) }
    }

    /// The flags as a boolean column, which shares their memory.
    pub(crate) fn as_array(&self) -> Result<DeviceArray> {
        mask_array(self.bitmap.clone(), self.rows)
    }
}

/// A boolean column without nulls.
pub(crate) fn mask_array(bitmap: DeviceBuffer, rows: usize) -> Result<DeviceArray> {
    flat_array(&DataType::Boolean, rows, bitmap, None, &[])
}
