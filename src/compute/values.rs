//! Flat columns as the operators' kernels read them, whatever their type.

use arrow::datatypes::{DataType, Schema};
use datafusion::common::{Result, internal_err, not_impl_err};
use itertools::Itertools;

use super::column::{Bits, Integers, bitmap_bytes};
use crate::array::{Bitmap, DeviceArray, Layout, VIEW_BYTES, fixed_width, plain_type};
use crate::device::{DeviceBuffer, Grid, Header, Ptr, Stream, shared, source};

shared! {
    TABLES = "values_tables.cuh" includes "column_tables.cuh";
    pub(crate) const ROW_THREADS: u32 = 256;
    /// A view's offset has 31 bits, so a longer buffer is listed again after each so many bytes.
    const TEXT_WINDOW: u64 = 1073741824;

    pub(crate) enum Kind: u32 { Bit, Signed, Unsigned, Float, Views, Strings, Opaque }

    pub(crate) struct Values {
        validity: Bits,
        /// The bits, numbers or views.
        slots: Bits,
        offsets: Integers,
        /// The strings' bytes, or the first of the views' buffers.
        bytes: Ptr<u8>,
        /// All of the views' buffers, if there are several.
        buffers: Ptr<Ptr<u8>>,
        /// If the strings above are words, which of them each row is.
        codes: Ptr<u8>,
        /// That of the slots, which may be less than the type has.
        width: u32,
        kind: Kind,
    }

    /// Columns that together identify or order a row.
    pub(crate) struct Keys {
        columns: Ptr<Values>,
        count: u32,
    }
}

pub(crate) const READERS: Header = source!("values.cuh");

/// The headers of a module that reads values, and has these besides.
macro_rules! headers_with {
    ($($own:expr),+ $(,)?) => {{
        use $crate::compute::{column, values};
        [$($own,)+ column::TABLES, column::READERS, values::TABLES, values::READERS]
    }};
}
pub(crate) use headers_with;

impl Kind {
    /// Fails unless the type is flat: not nested and not `Null`. A dictionary is if it has a
    /// [`plain_type`], and must be [flattened](super::dictionary::flatten) before it is read.
    pub(crate) fn of(data_type: &DataType) -> Result<Self> {
        use DataType::*;
        Ok(match plain_type(data_type) {
            Boolean => Self::Bit,
            Int8 | Int16 | Int32 | Int64 | Decimal32(..) | Decimal64(..) | Decimal128(..) => {
                Self::Signed
            }
            Date32 | Date64 | Time32(_) | Time64(_) | Timestamp(..) | Duration(_) => Self::Signed,
            UInt8 | UInt16 | UInt32 | UInt64 => Self::Unsigned,
            Float32 | Float64 => Self::Float,
            Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView => Self::Views,
            Float16 | Decimal256(..) | Interval(_) | FixedSizeBinary(_) => Self::Opaque,
            _ => return not_impl_err!("a column of type {data_type} is not supported"),
        })
    }

    /// Fails unless all the columns are flat.
    pub(crate) fn check_all(schema: &Schema) -> Result<()> {
        (schema.fields().iter()).try_for_each(|field| Self::of(field.data_type()).map(drop))
    }

    /// Fails unless kernels can also compare and hash the type.
    pub(crate) fn of_comparable(data_type: &DataType) -> Result<Self> {
        match Self::of(data_type)? {
            Self::Opaque => not_impl_err!("values of type {data_type} are not supported"),
            kind => Ok(kind),
        }
    }
}

impl Values {
    /// A column with no nulls, whose values are not read.
    pub(crate) const NONE: Self = Self {
        validity: Bits::ALL,
        slots: Bits::ALL,
        offsets: Integers::NONE,
        bytes: Ptr::NULL,
        buffers: Ptr::NULL,
        codes: Ptr::NULL,
        width: 0,
        kind: Kind::Opaque,
    };

    pub(crate) fn of(stream: &Stream, array: &DeviceArray) -> Result<Self> {
        let mut values = Self {
            validity: Bits::of(stream, array.validity.as_ref()),
            kind: Kind::of(&array.data_type)?,
            ..Self::NONE
        };
        match &array.layout {
            Layout::Bits(bits) => values.slots = Bits::of(stream, Some(bits)),
            Layout::Coded { codes, words } => {
                values = Self {
                    validity: values.validity,
                    codes: stream.ptr(codes),
                    ..Self::of(stream, &words.on_device)?
                };
            }
            Layout::Fixed {
                values: slots,
                width,
            }
            | Layout::Narrow {
                values: slots,
                width,
            } => (values.slots.bytes, values.width) = (stream.ptr(slots), *width as u32),
            Layout::Strings { offsets, bytes } => {
                values.kind = Kind::Strings;
                values.offsets = Integers::of_offsets(stream, offsets);
                values.bytes = stream.ptr(bytes);
            }
            Layout::Views { views, data } => {
                values.slots.bytes = stream.ptr(views);
                let buffers = data.iter().map(|buffer| stream.ptr(buffer)).collect_vec();
                values.bytes = buffers.first().copied().unwrap_or_default();
                if buffers.len() > 1 {
                    values.buffers = stream.table(&buffers)?;
                }
            }
            _ => return internal_err!("A column of type {} is not flat", array.data_type),
        }
        Ok(values)
    }

    /// The same, where `array` may also be a list, of which only the offsets are read.
    pub(crate) fn of_flat_or_list(stream: &Stream, array: &DeviceArray) -> Result<Self> {
        let Layout::List { offsets, .. } = &array.layout else {
            return Self::of(stream, array);
        };
        Ok(Self {
            validity: Bits::of(stream, array.validity.as_ref()),
            offsets: Integers::of_offsets(stream, offsets),
            ..Self::NONE
        })
    }

    /// The codes of a coded `array`, as numbers.
    pub(crate) fn of_codes(stream: &Stream, array: &DeviceArray) -> Result<Self> {
        let Layout::Coded { codes, .. } = &array.layout else {
            return internal_err!("A column of type {} has no codes", array.data_type);
        };
        let validity = array.validity.clone();
        let codes = flat_array(&DataType::UInt8, array.len, codes.clone(), None, &[])?;
        Self::of(stream, &DeviceArray { validity, ..codes })
    }
}

impl Keys {
    pub(crate) fn of(stream: &Stream, arrays: &[DeviceArray]) -> Result<Self> {
        let columns = arrays.iter().map(|array| Values::of(stream, array));
        let columns: Vec<_> = columns.try_collect()?;
        Ok(Self {
            columns: stream.table(&columns)?,
            count: columns.len() as u32,
        })
    }
}

/// A thread for each of `rows`.
pub(crate) fn per_row(rows: usize) -> Grid {
    Grid::new(rows.div_ceil(ROW_THREADS as usize), ROW_THREADS)
}

/// The bytes that the slots of `rows` values take, with strings as views.
pub(crate) fn slot_bytes(data_type: &DataType, rows: usize) -> Result<usize> {
    Ok(match Kind::of(data_type)? {
        Kind::Bit => bitmap_bytes(rows),
        Kind::Views => rows * VIEW_BYTES,
        _ => rows * fixed_width(data_type)?,
    })
}

/// The array whose [`slot_bytes`] are `slots`. If they are views, they point into `data`.
pub(crate) fn flat_array(
    data_type: &DataType,
    len: usize,
    slots: DeviceBuffer,
    validity: Option<DeviceBuffer>,
    data: &[DeviceBuffer],
) -> Result<DeviceArray> {
    let layout = match Kind::of(data_type)? {
        Kind::Bit => Layout::Bits(Bitmap::new(slots)),
        Kind::Views => Layout::Views {
            views: slots,
            data: data.to_vec(),
        },
        _ => Layout::Fixed {
            values: slots,
            width: fixed_width(data_type)?,
        },
    };
    Ok(DeviceArray {
        data_type: data_type.clone(),
        len,
        validity: validity.map(Bitmap::new),
        layout,
    })
}

/// An array of `len` nulls.
pub(crate) fn null_array(stream: &Stream, data_type: &DataType, len: usize) -> Result<DeviceArray> {
    let (slots, validity) = (slot_bytes(data_type, len)?, bitmap_bytes(len));
    let zeros = stream.alloc_zeroed(slots.max(validity))?;
    let validity = Some(zeros.slice(0..validity));
    flat_array(data_type, len, zeros.slice(0..slots), validity, &[])
}

/// `bytes` as the buffers of views whose places were made by the kernels' `text_within`.
pub(crate) fn text_windows(bytes: &DeviceBuffer) -> Vec<DeviceBuffer> {
    let starts = (0..bytes.len()).step_by(TEXT_WINDOW as usize);
    starts.map(|at| bytes.slice(at..bytes.len())).collect()
}

/// The buffers that the kernels' `text_at` places the strings of `array` in.
pub(crate) fn text_buffers(array: &DeviceArray) -> Vec<DeviceBuffer> {
    match &array.layout {
        Layout::Views { data, .. } => data.clone(),
        Layout::Strings { bytes, .. } => text_windows(bytes),
        Layout::Coded { words, .. } => text_buffers(&words.on_device),
        _ => Vec::new(),
    }
}
