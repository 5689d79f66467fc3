//! Columns in device memory, and their way to and from Arrow.
//!
//! An array's [`Layout`] is usually the one that Arrow gives its type, but a producer may leave a
//! cheaper one, and Arrow's is made when the array is downloaded. Kernels go by the layout:
//!
//! | type | may also be laid out as |
//! | --- | --- |
//! | `Utf8`, `Binary` and their large forms | `Views` |
//! | Strings and binary values of any form | `Coded` |
//! | Signed integers, decimals, dates and times | `Narrow` |
//! | `FixedSizeList`, list views | `List` |
//! | `Dictionary` | its value type, one value a row |

mod batch;
mod batches;
mod download;
mod strings;
mod upload;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion::common::Result;
use itertools::Itertools;

pub use batch::DeviceBatch;
pub use batches::DeviceBatches;
pub(crate) use strings::MODULE as STRINGS_MODULE;
pub(crate) use upload::fixed_width;

use crate::device::{DeviceBuffer, Stream};

/// The size of one string view, in bytes.
pub const VIEW_BYTES: usize = 16;

/// The type of a dictionary's values, if operators may work on those in its place. Otherwise, and for
/// any other type, the type itself. Keys of 8 bits are too few for a batch that is put together anew.
pub(crate) fn plain_type(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::Dictionary(keys, values)
            if keys.primitive_width() > Some(1)
                && (values.is_string() || values.is_integer() || **values == DataType::Date32) =>
        {
            values
        }
        other => other,
    }
}

/// A column in device memory. Cloning and slicing share its buffers.
#[derive(Clone, Debug)]
pub struct DeviceArray {
    pub(crate) data_type: DataType,
    pub(crate) len: usize,
    /// Absent when no row is null.
    pub(crate) validity: Option<Bitmap>,
    pub(crate) layout: Layout,
}

/// Where an array's values are. Each buffer, and each child of a struct or a fixed list, starts at
/// the array's first row.
#[derive(Clone, Debug)]
pub enum Layout {
    /// No values.
    Null,
    /// Booleans.
    Bits(Bitmap),
    /// Values of `width` bytes each.
    Fixed { values: DeviceBuffer, width: usize },
    /// Signed integers of `width` bytes each, which is fewer than their type has.
    Narrow { values: DeviceBuffer, width: usize },
    /// A byte for each row, null or not, that says which of the `words` it is.
    Coded {
        codes: DeviceBuffer,
        words: Arc<Words>,
    },
    /// Strings, end to end.
    Strings {
        offsets: Offsets,
        bytes: DeviceBuffer,
    },
    /// Arrow's string views. Those of null rows are valid too.
    Views {
        views: DeviceBuffer,
        data: Vec<DeviceBuffer>,
    },
    /// Lists and maps.
    List {
        offsets: Offsets,
        child: Box<DeviceArray>,
    },
    /// Lists of `size` values each.
    FixedList {
        size: usize,
        child: Box<DeviceArray>,
    },
    /// One child for each field.
    Struct(Vec<DeviceArray>),
    /// Keys of `width` bytes each into `values`.
    Dictionary {
        keys: DeviceBuffer,
        width: usize,
        values: Box<DeviceArray>,
    },
}

/// The distinct strings of a [`Layout::Coded`] array, in its type and without nulls.
#[derive(Debug)]
pub struct Words {
    pub(crate) on_host: ArrayRef,
    pub(crate) on_device: DeviceArray,
}

impl PartialEq for Words {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || *self.on_host == *other.on_host
    }
}

/// Bits, least significant first.
#[derive(Clone, Debug)]
pub struct Bitmap {
    /// Starts on a 4-byte boundary.
    pub buffer: DeviceBuffer,
    /// The first row's bit.
    pub offset: usize,
}

/// One more offset than there are rows. The first need not be zero.
#[derive(Clone, Debug)]
pub struct Offsets {
    /// Signed integers.
    pub buffer: DeviceBuffer,
    /// 4 or 8.
    pub width: usize,
}

impl Bitmap {
    /// The bits of `buffer` from its start.
    pub fn new(buffer: DeviceBuffer) -> Self {
        Self { buffer, offset: 0 }
    }

    fn skip(&self, rows: usize) -> Self {
        Self {
            buffer: self.buffer.clone(),
            offset: self.offset + rows,
        }
    }
}

impl Offsets {
    /// Waits for the offset at `index`.
    pub(crate) fn read(&self, stream: &Stream, index: usize) -> Result<i64> {
        let slot = self.buffer.slice(scaled(&(index..index + 1), self.width));
        Ok(match self.width {
            4 => stream.read::<i32>(&slot)?[0].into(),
            _ => stream.read::<i64>(&slot)?[0],
        })
    }

    fn slice(&self, rows: &Range<usize>) -> Self {
        let buffer = self
            .buffer
            .slice(scaled(&(rows.start..rows.end + 1), self.width));
        Self {
            buffer,
            width: self.width,
        }
    }
}

fn scaled(rows: &Range<usize>, by: usize) -> Range<usize> {
    rows.start * by..rows.end * by
}

impl DeviceArray {
    /// The Arrow type.
    pub fn data_type(&self) -> &DataType {
        &self.data_type
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether arrays of this type can be on the device.
    pub fn supports(data_type: &DataType) -> bool {
        use DataType::*;
        match data_type {
            Union(..) | RunEndEncoded(..) => false,
            List(item) | LargeList(item) | ListView(item) | LargeListView(item) => {
                Self::supports(item.data_type())
            }
            FixedSizeList(item, _) | Map(item, _) => Self::supports(item.data_type()),
            Struct(fields) => fields.iter().all(|field| Self::supports(field.data_type())),
            Dictionary(_, values) => Self::supports(values),
            _ => true,
        }
    }

    /// The `len` rows from `offset`.
    ///
    /// # Panics
    /// If they are not within the array.
    pub fn slice(&self, offset: usize, len: usize) -> Self {
        assert!(
            offset + len <= self.len,
            "rows {offset}+{len} are not within {}",
            self.len
        );
        let rows = &(offset..offset + len);
        let mut layout = self.layout.clone();
        match &mut layout {
            Layout::Null => {}
            Layout::Bits(bits) => *bits = bits.skip(offset),
            Layout::Coded { codes, .. } => *codes = codes.slice(rows.clone()),
            Layout::Fixed {
                values: slots,
                width,
            }
            | Layout::Narrow {
                values: slots,
                width,
            }
            | Layout::Dictionary {
                keys: slots, width, ..
            } => {
                *slots = slots.slice(scaled(rows, *width));
            }
            Layout::Views { views, .. } => *views = views.slice(scaled(rows, VIEW_BYTES)),
            Layout::Strings { offsets, .. } | Layout::List { offsets, .. } => {
                *offsets = offsets.slice(rows);
            }
            Layout::FixedList { size, child } => **child = child.slice(offset * *size, len * *size),
            Layout::Struct(fields) => {
                fields
                    .iter_mut()
                    .for_each(|field| *field = field.slice(offset, len));
            }
        }
        let validity = self.validity.as_ref().map(|bits| bits.skip(offset));
        Self {
            data_type: self.data_type.clone(),
            len,
            validity,
            layout,
        }
    }

    /// Roughly the device memory of `arrays`, whose views may share their text.
    pub(crate) fn held_bytes(arrays: &[Self]) -> usize {
        let mut text = Vec::new();
        let slots = arrays.iter().map(|array| {
            let bitmap = array.validity.as_ref().map_or(0, |_| array.len.div_ceil(8));
            match &array.layout {
                Layout::Narrow { values, .. } => bitmap + values.len(),
                Layout::Coded { codes, words } => {
                    bitmap + codes.len() + words.on_host.get_buffer_memory_size()
                }
                Layout::Views { data, .. } => {
                    text.extend(data);
                    array.approximate_bytes()
                }
                _ => array.approximate_bytes(),
            }
        });
        let slots: usize = slots.sum();
        // The windows on one long buffer all end where it does, and the first is all of it.
        let text = (text.into_iter()).unique_by(|text| text.address() + text.len() as u64);
        slots + text.map(DeviceBuffer::len).sum::<usize>()
    }

    /// Roughly the bytes that the array takes in Arrow's layout. It leaves out the data of views, which columns may
    /// share, and counts all of a sliced array's strings and list values.
    pub fn approximate_bytes(&self) -> usize {
        let bitmap = self.len.div_ceil(8);
        let values = match &self.layout {
            Layout::Null => 0,
            Layout::Bits(_) => bitmap,
            Layout::Fixed { values, .. } => values.len(),
            Layout::Narrow { .. } => self.len * self.data_type.primitive_width().unwrap_or(0),
            Layout::Coded { .. } => self.len * VIEW_BYTES,
            Layout::Strings { offsets, bytes } => offsets.buffer.len() + bytes.len(),
            Layout::Views { views, .. } => views.len(),
            Layout::List { offsets, child } => offsets.buffer.len() + child.approximate_bytes(),
            Layout::FixedList { child, .. } => child.approximate_bytes(),
            Layout::Struct(fields) => fields.iter().map(Self::approximate_bytes).sum(),
            Layout::Dictionary { keys, values, .. } => keys.len() + values.approximate_bytes(),
        };
        values + self.validity.as_ref().map_or(0, |_| bitmap)
    }
}
