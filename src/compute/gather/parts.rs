//! An array as the buffers that must change when its rows are rearranged.

use std::mem;

use datafusion::common::Result;

use crate::array::{Bitmap, DeviceArray, Layout, Offsets, VIEW_BYTES};
use crate::compute::column::{Bits, bitmap_bytes};
use crate::device::{DeviceBuffer, Ptr, Stream};

/// Something of an array that has an entry for each row. Moving it replaces it in the array.
pub(crate) enum Part<'a> {
    Slots(Slots<'a>),
    Ranges(Ranges<'a>),
}

/// Entries of one size.
pub(crate) enum Slots<'a> {
    Bits(&'a mut Bitmap),
    Values {
        values: &'a mut DeviceBuffer,
        width: usize,
        /// Present if the values are views, which a gather empties for null rows.
        validity: Option<Bitmap>,
    },
}

/// Strings or lists.
pub(crate) struct Ranges<'a> {
    /// Absent if each row has `size` items.
    pub(super) offsets: Option<&'a mut Offsets>,
    pub(super) size: usize,
    pub(super) validity: Option<Bitmap>,
    pub(super) items: Items<'a>,
    /// Becomes the new offsets.
    pub(super) extents: Option<DeviceBuffer>,
}

pub(super) enum Items<'a> {
    Bytes(&'a mut DeviceBuffer),
    Child(&'a mut DeviceArray),
}

impl<'a> Part<'a> {
    /// The parts of `arrays`, which get `len` rows and are whole again once each part has moved.
    pub(crate) fn all(
        arrays: impl IntoIterator<Item = &'a mut DeviceArray>,
        len: usize,
    ) -> Vec<Self> {
        let mut parts = Vec::new();
        for array in arrays {
            array.len = len;
            let validity = array.validity.clone();
            parts.extend((array.validity.as_mut()).map(|bits| Self::Slots(Slots::Bits(bits))));
            parts.extend(Self::of_values(&mut array.layout, validity, len));
        }
        parts
    }

    /// The same for an array's values alone.
    pub(crate) fn of_values(
        layout: &'a mut Layout,
        validity: Option<Bitmap>,
        len: usize,
    ) -> Vec<Self> {
        let values = |values, width, validity| {
            Self::Slots(Slots::Values {
                values,
                width,
                validity,
            })
        };
        let ranges = |offsets, size, validity, items| {
            Self::Ranges(Ranges {
                offsets,
                size,
                validity,
                items,
                extents: None,
            })
        };
        vec![match layout {
            Layout::Null => return Vec::new(),
            Layout::Struct(fields) => return Self::all(fields, len),
            Layout::Bits(bits) => Self::Slots(Slots::Bits(bits)),
            Layout::Coded { codes, .. } => values(codes, 1, None),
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
            } => values(slots, *width, None),
            Layout::Views { views, .. } => values(views, VIEW_BYTES, validity),
            Layout::Strings { offsets, bytes } => {
                ranges(Some(offsets), 0, validity, Items::Bytes(bytes))
            }
            Layout::List { offsets, child } => {
                ranges(Some(offsets), 0, validity, Items::Child(child))
            }
            Layout::FixedList { size, child } => ranges(None, *size, None, Items::Child(child)),
        }]
    }
}

/// A caller's promise to write the extent of each selected row to `to`, as extent.cuh has it. A null
/// row's is zero.
pub(crate) struct Extents {
    pub(crate) offsets: Ptr<u8>,
    pub(crate) validity: Bits,
    pub(crate) to: Ptr<u8>,
}

impl Part<'_> {
    /// Makes room for the extents of `rows` rows, if the part has 32-bit offsets.
    pub(crate) fn expect_extents(
        &mut self,
        stream: &Stream,
        rows: usize,
    ) -> Result<Option<Extents>> {
        let Self::Ranges(Ranges {
            offsets: Some(Offsets { buffer, width: 4 }),
            validity,
            extents,
            ..
        }) = self
        else {
            return Ok(None);
        };
        Ok(Some(Extents {
            offsets: stream.ptr(buffer),
            validity: Bits::of(stream, validity.as_ref()),
            to: stream.ptr(extents.insert(stream.alloc((rows + 1) * size_of::<u32>())?)),
        }))
    }
}

impl Slots<'_> {
    /// The same part, to be moved now and again later.
    pub(crate) fn reborrow(&mut self) -> Slots<'_> {
        match self {
            Self::Bits(bits) => Slots::Bits(bits),
            Self::Values {
                values,
                width,
                validity,
            } => Slots::Values {
                values,
                width: *width,
                validity: validity.clone(),
            },
        }
    }

    /// The bytes of each entry, or none if they are bits.
    pub(crate) fn width(&self) -> Option<usize> {
        match self {
            Self::Bits(_) => None,
            Self::Values { width, .. } => Some(*width),
        }
    }

    /// The room that `rows` entries take.
    pub(crate) fn bytes(&self, rows: usize) -> usize {
        self.width()
            .map_or(bitmap_bytes(rows), |width| rows * width)
    }

    /// Puts `new` in the array. Returns where the old entries start, and the address of the new.
    pub(crate) fn replace(self, stream: &Stream, new: DeviceBuffer) -> (Bits, Ptr<u8>) {
        let to = stream.ptr(&new);
        let old = match self {
            Self::Bits(bits) => mem::replace(bits, Bitmap::new(new)),
            Self::Values { values, .. } => Bitmap::new(mem::replace(values, new)),
        };
        (Bits::of(stream, Some(&old)), to)
    }
}
