//! Arrays as the buffers of Arrow's specification, for code that knows none of our cheaper layouts.

mod convert;

use arrow::array::{BufferSpec, layout};
use arrow::datatypes::DataType;
use datafusion::common::{Result, exec_err, internal_err, not_impl_err};
use itertools::Itertools;

pub(crate) use convert::MODULE;

use super::gather::{Part, Selection, gather_parts};
use super::nulls::{MaskSegment, MaskTable};
use crate::array::{Bitmap, DeviceArray, Layout, Offsets};
use crate::device::{DeviceBuffer, Stream};

/// One array in [Arrow's layout](https://arrow.apache.org/docs/format/Columnar.html): the
/// counterpart of `ArrayData`, with an offset of zero.
#[derive(Clone, Debug)]
pub struct ArrayParts {
    /// The Arrow type.
    pub data_type: DataType,
    /// The number of rows.
    pub len: usize,
    /// A bit for each row, set unless it is null. Absent when no row is null.
    pub validity: Option<DeviceBuffer>,
    /// The buffers that follow the validity in Arrow's layout of the type.
    pub buffers: Vec<DeviceBuffer>,
    /// A struct's fields, a list's items, or a dictionary's values.
    pub children: Vec<DeviceArray>,
}

impl ArrayParts {
    /// The parts of `array`, and how many of its rows are null.
    pub(crate) fn of(stream: &Stream, array: &DeviceArray) -> Result<(Self, usize)> {
        let array = convert::to_arrow_layout(stream, array)?;
        let (validity, nulls) = match &array.validity {
            Some(bits) => from_first_bit(stream, bits, array.len).map(|(b, n)| (Some(b), n))?,
            None => (None, 0),
        };
        let (buffers, children) = match array.layout {
            Layout::Null => (vec![], vec![]),
            Layout::Bits(bits) => (vec![from_first_bit(stream, &bits, array.len)?.0], vec![]),
            Layout::Fixed { values, .. } => (vec![values], vec![]),
            Layout::Strings { offsets, bytes } => (vec![offsets.buffer, bytes], vec![]),
            Layout::Views { views, data } => ([vec![views], data].concat(), vec![]),
            Layout::List { offsets, child } => {
                let buffers = convert::list_buffers(stream, &array.data_type, offsets)?;
                (buffers, vec![*child])
            }
            Layout::FixedList { child, .. } => (vec![], vec![*child]),
            Layout::Struct(fields) => (vec![], fields),
            Layout::Dictionary { keys, values, .. } => (vec![keys], vec![*values]),
            Layout::Narrow { .. } | Layout::Coded { .. } => return internal_err!("Not widened"),
        };
        let parts = Self {
            data_type: array.data_type,
            len: array.len,
            validity: validity.filter(|_| nulls > 0),
            buffers,
            children,
        };
        Ok((parts, nulls))
    }

    /// The array's rows from `offset`. Buffers and children may be longer than is needed.
    ///
    /// # Safety
    /// The buffers must be aligned for their elements, and bitmaps to 4 bytes. From `offset`, they
    /// must hold what Arrow's specification asks of the type.
    pub(crate) unsafe fn into_array(self, stream: &Stream, offset: usize) -> Result<DeviceArray> {
        let layout = self.layout()?;
        let (len, is_null_type) = (self.len, self.data_type.is_null());
        let validity = self.validity.filter(|_| !is_null_type);
        let validity = validity.map(|bits| first_bytes(&bits, len.div_ceil(8)).map(Bitmap::new));
        let whole = DeviceArray {
            data_type: self.data_type,
            len,
            validity: validity.transpose()?,
            layout,
        };
        let mut array = whole.slice(offset, len - offset);
        // Arrow lets the view of a null row hold anything, and our kernels do not.
        if let (Layout::Views { .. }, Some(_)) = (&array.layout, &array.validity) {
            let views = Part::of_values(&mut array.layout, array.validity.clone(), array.len);
            // SAFETY: the selection is the array's own rows.
            unsafe { gather_parts(stream, Selection::first(array.len).of(views)) }?;
        }
        Ok(array)
    }

    fn layout(&self) -> Result<Layout> {
        use DataType::*;
        let (data_type, len) = (&self.data_type, self.len);
        let shape = Shape::try_new(data_type, len)?;
        let given = self.children.iter().map(DeviceArray::data_type);
        if !given.eq(shape.children.iter().copied()) {
            return exec_err!("the children are not those of a {data_type}");
        }
        let (wanted, given) = (shape.buffers.len(), self.buffers.len());
        if given < wanted || given > wanted && !shape.has_views {
            return exec_err!("a {data_type} has {wanted} buffers after its validity, not {given}");
        }
        let first = || first_bytes(&self.buffers[0], shape.buffers[0].bytes.unwrap_or(0));
        let width = shape.buffers.first().map_or(0, |buffer| buffer.width);
        let offsets = || first().map(|buffer| Offsets { buffer, width });
        let child = || Box::new(self.children[0].clone());
        Ok(match data_type {
            Null => Layout::Null,
            Boolean => Layout::Bits(Bitmap::new(first()?)),
            Utf8 | LargeUtf8 | Binary | LargeBinary => Layout::Strings {
                offsets: offsets()?,
                bytes: self.buffers[1].clone(),
            },
            Utf8View | BinaryView => Layout::Views {
                views: first()?,
                data: self.buffers[1..].to_vec(),
            },
            List(_) | LargeList(_) | Map(..) => Layout::List {
                offsets: offsets()?,
                child: child(),
            },
            FixedSizeList(_, size) => Layout::FixedList {
                size: *size as usize,
                child: first_rows(&self.children[0], len.saturating_mul(*size as usize))?.into(),
            },
            Struct(_) => {
                let fields = self.children.iter().map(|field| first_rows(field, len));
                Layout::Struct(fields.try_collect()?)
            }
            Dictionary(..) => Layout::Dictionary {
                keys: first()?,
                width,
                values: child(),
            },
            _ => Layout::Fixed {
                values: first()?,
                width,
            },
        })
    }
}

/// What Arrow's specification asks of an array.
pub(crate) struct Shape<'a> {
    /// Those after the validity, but for the data of views.
    pub(crate) buffers: Vec<BufferShape>,
    pub(crate) has_views: bool,
    pub(crate) children: Vec<&'a DataType>,
}

pub(crate) struct BufferShape {
    /// Absent for the bytes of strings, which end at the last offset.
    pub(crate) bytes: Option<usize>,
    /// The bytes that kernels load together.
    pub(crate) width: usize,
}

impl<'a> Shape<'a> {
    /// Fails unless an array of `data_type` can be put together from its parts.
    pub(crate) fn try_new(data_type: &'a DataType, len: usize) -> Result<Self> {
        use DataType::*;
        let children = match data_type {
            Union(..) | RunEndEncoded(..) | ListView(_) | LargeListView(_) => {
                return not_impl_err!("the type {data_type} is not supported");
            }
            List(item) | LargeList(item) | FixedSizeList(item, _) | Map(item, _) => {
                vec![item.data_type()]
            }
            Struct(fields) => fields.iter().map(|field| field.data_type()).collect(),
            Dictionary(_, values) => vec![values.as_ref()],
            _ => Vec::new(),
        };
        let has_offsets = matches!(
            data_type,
            Utf8 | LargeUtf8 | Binary | LargeBinary | List(_) | LargeList(_) | Map(..)
        );
        let slots = len + usize::from(has_offsets);
        let layout = layout(data_type);
        let buffers = layout.buffers.iter().map(|spec| {
            let (bytes, width) = match *spec {
                BufferSpec::FixedWidth { byte_width, .. } => {
                    (Some(slots.saturating_mul(byte_width)), byte_width)
                }
                BufferSpec::BitMap => (Some(len.div_ceil(8)), size_of::<u32>()),
                BufferSpec::VariableWidth => (None, 1),
                BufferSpec::AlwaysNull => return internal_err!("{data_type} has a null buffer"),
            };
            Ok(BufferShape { bytes, width })
        });
        Ok(Self {
            buffers: buffers.try_collect()?,
            has_views: layout.variadic,
            children,
        })
    }
}

/// A buffer that starts with the first of `bitmap`'s `len` bits, and how many of them are not set.
fn from_first_bit(stream: &Stream, bitmap: &Bitmap, len: usize) -> Result<(DeviceBuffer, usize)> {
    let masks = vec![bitmap.clone()];
    let table = MaskTable::try_new(stream, &[MaskSegment { masks, len }])?;
    let shifted = table.and()?;
    let start = bitmap.offset / 8;
    let buffer = match bitmap.offset % 32 {
        0 => bitmap.buffer.slice(start..start + len.div_ceil(8)),
        _ => shifted.mask(0).buffer,
    };
    Ok((buffer, shifted.null_counts[0] as usize))
}

fn first_bytes(buffer: &DeviceBuffer, len: usize) -> Result<DeviceBuffer> {
    match buffer.len() {
        has if has < len => exec_err!("a buffer has {has} bytes, and needs {len}"),
        _ => Ok(buffer.slice(0..len)),
    }
}

fn first_rows(child: &DeviceArray, len: usize) -> Result<DeviceArray> {
    match child.len {
        has if has < len => exec_err!("a child array has {has} rows, and needs {len}"),
        _ => Ok(child.slice(0, len)),
    }
}
