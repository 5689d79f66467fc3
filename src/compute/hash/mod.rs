//! The hash by which DataFusion repartitions, bit for bit.
//!
//! Its rules go by a key's type, whatever the layout. A null leaves the row's hash as it is. A key
//! either seeds its hasher with the hash so far, or is hashed afresh and combined with it. What is
//! nested is hashed first, by a launch of its own.

mod fingerprint;

use arrow::datatypes::DataType;
use datafusion::common::{Result, internal_err};

pub(crate) use fingerprint::check_fingerprint;

use super::column::{self, Bits, Integers, row_count};
use super::concat::widen;
use crate::array::{DeviceArray, Layout};
use crate::device::{
    Array, DeviceBuffer, Grid, Header, Kernel, Module, Ptr, Stream, shared, source,
};

shared! {
    TABLES = "hash_tables.cuh" includes "column_tables.cuh";
    const HASH_THREADS: u32 = 256;
    /// Keys travel in the launch's arguments, which a thread reads far sooner than a table.
    const KEYS_PER_LAUNCH: usize = 8;

    /// A number to take remainders by.
    pub(crate) struct Divisor {
        /// Zero for a power of two.
        reciprocal: u64,
        value: u32,
    }

    enum Rule: u8 {
        Null,
        Boolean,
        Integer,
        /// 16 or 32 bytes.
        WideInteger,
        Float,
        /// A float that is not the first key is hashed as bytes.
        LaterFloat,
        Text,
        Binary,
        /// Like `Binary`, but a short string is hashed as its view.
        View,
        Dictionary,
        /// Combines the hashes of a list's items, or the one hash of a struct's fields.
        Items,
    }

    struct Key {
        validity: Bits,
        /// Booleans, or the validity of a dictionary's values.
        bits: Bits,
        /// Values, offsets or dictionary keys.
        integers: Integers,
        bytes: Ptr<u8>,
        views: Ptr<u8>,
        buffers: Ptr<Ptr<u8>>,
        /// Those of what is nested.
        hashes: Ptr<u64>,
        /// A row's bytes or items, where there are no offsets.
        size: u32,
        rule: Rule,
        is_combined: bool,
    }

    struct HashRows {
        keys: Array<Key, KEYS_PER_LAUNCH>,
        /// The hashes so far, if there were earlier keys.
        earlier: Ptr<u64>,
        /// The output, unless there are `ids`.
        hashes: Ptr<u64>,
        ids: Ptr<u16>,
        partitions: Divisor,
        key_count: u32,
        rows: u32,
    }
}

pub(crate) const FOLDHASH: Header = source!("foldhash.cuh");
pub(crate) static MODULE: Module = Module {
    source: source!("hash.cu"),
    headers: &[TABLES, FOLDHASH, column::TABLES, column::READERS],
};
static HASH_ROWS: Kernel = MODULE.kernel("hash_rows");

impl Divisor {
    pub(crate) fn new(value: u32) -> Self {
        let reciprocal = match value.is_power_of_two() {
            true => 0,
            false => u64::MAX / u64::from(value),
        };
        Self { reciprocal, value }
    }
}

/// Whether a sole key of this type is hashed as the unsigned integer that holds it.
pub(crate) fn is_hashed_as_integer(data_type: &DataType) -> bool {
    !data_type.is_floating() && data_type.primitive_width().is_some_and(|width| width <= 8)
}

/// Each row's hash modulo `partitions`, in 16 bits. The keys have `rows` rows.
pub(crate) fn partition_ids(
    stream: &Stream,
    keys: &[DeviceArray],
    rows: usize,
    partitions: Divisor,
) -> Result<DeviceBuffer> {
    let ids = stream.alloc(rows * size_of::<u16>())?;
    let to = Some((stream.ptr(&ids), partitions));
    let hash = || hash_rows(stream, keys, rows, to).map(drop);
    // Whole hashes take 8 bytes each, so it is worth a wait to be rid of them.
    match keys.len() > KEYS_PER_LAUNCH || keys.iter().any(|key| key.data_type.is_nested()) {
        true => stream.scope(hash)?,
        false => hash()?,
    }
    Ok(ids)
}

/// Writes each row's partition to `ids` if they are given, and otherwise returns the hashes.
fn hash_rows(
    stream: &Stream,
    keys: &[DeviceArray],
    rows: usize,
    ids: Option<(Ptr<u16>, Divisor)>,
) -> Result<Ptr<u64>> {
    let launches = keys.len().div_ceil(KEYS_PER_LAUNCH).max(1);
    let hashes = match ids.is_some() && launches == 1 {
        true => Ptr::NULL,
        false => stream.ptr(&stream.alloc(rows * size_of::<u64>())?),
    };
    for launch in 0..launches {
        let (ids, partitions) =
            (ids.filter(|_| launch + 1 == launches)).unwrap_or((Ptr::NULL, Divisor::new(1)));
        let mut arguments = HashRows {
            keys: [Key::NULL; KEYS_PER_LAUNCH],
            earlier: if launch > 0 { hashes } else { Ptr::NULL },
            hashes,
            ids,
            partitions,
            key_count: 0,
            rows: row_count(rows)?,
        };
        let own = keys.iter().enumerate().skip(launch * KEYS_PER_LAUNCH);
        for (slot, (index, key)) in arguments.keys.iter_mut().zip(own) {
            *slot = describe(stream, key, &key.data_type, index > 0)?;
            arguments.key_count += 1;
        }
        let grid = Grid::new(rows.div_ceil(HASH_THREADS as usize), HASH_THREADS);
        // SAFETY: the keys have `rows` rows, and their offsets, views and dictionary keys are valid.
        unsafe { stream.launch(HASH_ROWS, grid, arguments) }?;
    }
    Ok(hashes)
}

impl Key {
    const NULL: Self = Self {
        validity: Bits::ALL,
        bits: Bits::ALL,
        integers: Integers::NONE,
        bytes: Ptr::NULL,
        views: Ptr::NULL,
        buffers: Ptr::NULL,
        hashes: Ptr::NULL,
        size: 0,
        rule: Rule::Null,
        is_combined: false,
    };
}

/// How to hash `array` as a `data_type`, which is its own type or its dictionary's values'.
fn describe(
    stream: &Stream,
    array: &DeviceArray,
    data_type: &DataType,
    is_later: bool,
) -> Result<Key> {
    use DataType::{BinaryView, FixedSizeBinary, LargeUtf8, Utf8, Utf8View};
    let hashes = |keys: &[DeviceArray], rows| hash_rows(stream, keys, rows, None);
    let hashes_of = |child: &DeviceArray| hashes(std::slice::from_ref(child), child.len);
    let mut key = Key {
        validity: Bits::of(stream, array.validity.as_ref()),
        rule: match data_type {
            Utf8 | LargeUtf8 => Rule::Text,
            Utf8View | BinaryView => Rule::View,
            FixedSizeBinary(_) | DataType::Binary | DataType::LargeBinary => Rule::Binary,
            DataType::Null => Rule::Null,
            DataType::Boolean => Rule::Boolean,
            DataType::Dictionary(..) => Rule::Dictionary,
            _ if data_type.is_nested() => Rule::Items,
            _ if data_type.is_floating() && is_later => Rule::LaterFloat,
            _ if data_type.is_floating() => Rule::Float,
            _ if is_hashed_as_integer(data_type) => Rule::Integer,
            _ => Rule::WideInteger,
        },
        ..Key::NULL
    };
    key.is_combined = is_later
        && matches!(
            key.rule,
            Rule::Null | Rule::Boolean | Rule::Text | Rule::Binary | Rule::Dictionary
        );
    match (&array.layout, data_type) {
        (
            Layout::Dictionary {
                keys,
                width,
                values,
            },
            _,
        ) => {
            key.integers = Integers::of(stream, keys, *width);
            key.bits = Bits::of(stream, values.validity.as_ref());
            key.hashes = hashes_of(values)?;
        }
        (_, DataType::Dictionary(_, value_type)) => {
            return Ok(Key {
                is_combined: is_later,
                ..describe(stream, array, value_type, false)?
            });
        }
        (Layout::Narrow { .. } | Layout::Coded { .. }, _) => {
            let wide = widen(stream, std::slice::from_ref(array))?;
            return describe(stream, &wide[0], data_type, is_later);
        }
        (Layout::Null, _) => {}
        (Layout::Bits(bits), _) => key.bits = Bits::of(stream, Some(bits)),
        (Layout::Fixed { values, width }, _) => match key.rule {
            Rule::Binary | Rule::WideInteger => {
                (key.bytes, key.size) = (stream.ptr(values), *width as u32);
            }
            _ => key.integers = Integers::of(stream, values, *width),
        },
        (Layout::Strings { offsets, bytes }, _) => {
            (key.integers, key.bytes) = (Integers::of_offsets(stream, offsets), stream.ptr(bytes));
        }
        (Layout::Views { views, data }, _) => {
            let buffers: Vec<_> = data.iter().map(|buffer| stream.ptr(buffer)).collect();
            (key.views, key.buffers) = (stream.ptr(views), stream.table(&buffers)?);
        }
        (Layout::List { offsets, child }, _) => {
            key.integers = Integers::of_offsets(stream, offsets);
            key.hashes = match (data_type, &child.layout) {
                (DataType::Map(..), Layout::Struct(pair)) => hashes(pair, child.len)?,
                (DataType::Map(..), _) => return internal_err!("A map's entries are no struct"),
                _ => hashes_of(child)?,
            };
        }
        (Layout::FixedList { size, child }, _) => {
            (key.size, key.hashes) = (*size as u32, hashes_of(child)?);
        }
        (Layout::Struct(fields), _) => (key.size, key.hashes) = (1, hashes(fields, array.len)?),
    }
    Ok(key)
}
