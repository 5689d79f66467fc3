//! An array's bitmaps and integers as kernels take them.

use datafusion::common::{Result, exec_err};

use crate::array::{Bitmap, Offsets};
use crate::device::{DeviceBuffer, Header, Ptr, Stream, shared, source};

shared! {
    TABLES = "column_tables.cuh";

    /// A bitmap. Without bytes, all its bits are set.
    pub(crate) struct Bits {
        bytes: Ptr<u8>,
        /// Below 8.
        first: u32,
    }

    /// Integers of 1, 2, 4 or 8 bytes, read as unsigned.
    pub(crate) struct Integers {
        bytes: Ptr<u8>,
        width: u32,
    }
}

pub(crate) const READERS: Header = source!("column.cuh");

impl Bits {
    pub(crate) const ALL: Self = Self {
        bytes: Ptr::NULL,
        first: 0,
    };

    pub(crate) fn of(stream: &Stream, bitmap: Option<&Bitmap>) -> Self {
        bitmap.map_or(Self::ALL, |bitmap| Self {
            bytes: stream.ptr(&bitmap.buffer).offset(bitmap.offset / 8),
            first: bitmap.offset as u32 % 8,
        })
    }
}

impl Integers {
    pub(crate) const NONE: Self = Self {
        bytes: Ptr::NULL,
        width: 0,
    };

    pub(crate) fn of(stream: &Stream, values: &DeviceBuffer, width: usize) -> Self {
        Self {
            bytes: stream.ptr(values),
            width: width as u32,
        }
    }

    pub(crate) fn of_offsets(stream: &Stream, offsets: &Offsets) -> Self {
        Self::of(stream, &offsets.buffer, offsets.width)
    }
}

/// `rows` as kernels count them: in 32 bits, with room for the rest of a last tile.
pub(crate) fn row_count(rows: usize) -> Result<u32> {
    const MOST: usize = i32::MAX as usize;
    match rows {
        0..=MOST => Ok(rows as u32),
        _ => exec_err!("The GPU takes at most {MOST} rows or list items at a time, not {rows}"),
    }
}

/// The bytes of a bitmap that kernels write a word at a time.
pub(crate) fn bitmap_bytes(rows: usize) -> usize {
    rows.div_ceil(32) * 4
}
