//! From Arrow to the device: all the arrays' buffers in one allocation and one transfer.

use std::ops::Range;

use arrow::array::{
    Array, ArrayRef, AsArray, GenericByteArray, GenericByteViewArray, OffsetSizeTrait,
};
use arrow::buffer::{BooleanBuffer, Buffer, OffsetBuffer};
use arrow::compute::cast;
use arrow::datatypes::{ArrowNativeType, ByteArrayType, ByteViewType, DataType};
use datafusion::common::{Result, not_impl_err};

use super::{Bitmap, DeviceArray, Layout, Offsets, plain_type};
use crate::device::{Arena, DeviceBuffer, Stream};

pub(super) fn arrays(stream: &Stream, arrays: &[ArrayRef]) -> Result<Vec<DeviceArray>> {
    let mut plan = Plan::default();
    let pending: Vec<_> = arrays
        .iter()
        .map(|array| plan.array(array))
        .collect::<Result<_>>()?;
    let memory = stream.alloc(plan.arena.size())?;
    stream.fill(&memory, &plan.places, |part, offset, room| {
        room.copy_from_slice(&plan.sources[part][offset..][..room.len()]);
        Ok(())
    })?;
    Ok(pending.into_iter().map(|finish| finish(&memory)).collect())
}

/// Something that can be made once the memory is allocated.
type Pending<T> = Box<dyn FnOnce(&DeviceBuffer) -> T>;

#[derive(Default)]
struct Plan {
    arena: Arena,
    places: Vec<Range<usize>>,
    sources: Vec<Buffer>,
}

impl Plan {
    fn buffer(&mut self, source: Buffer) -> Pending<DeviceBuffer> {
        let place = self.arena.reserve(source.len());
        self.places.push(place.clone());
        self.sources.push(source);
        Box::new(|memory| memory.slice(place))
    }

    fn bitmap(&mut self, bits: &BooleanBuffer) -> Pending<Bitmap> {
        let offset = bits.offset() % 8;
        let bytes = (offset + bits.len()).div_ceil(8);
        let buffer = self.buffer(bits.inner().slice_with_length(bits.offset() / 8, bytes));
        Box::new(move |memory| Bitmap {
            buffer: buffer(memory),
            offset,
        })
    }

    /// Offsets that start at zero, and the part of the values that they cover.
    fn offsets<O: OffsetSizeTrait>(
        &mut self,
        offsets: &OffsetBuffer<O>,
    ) -> (Pending<Offsets>, Range<usize>) {
        let (first, last) = (offsets[0], offsets[offsets.len() - 1]);
        let buffer = self.buffer(match first.as_usize() {
            0 => offsets.inner().inner().clone(),
            _ => offsets
                .iter()
                .map(|offset| *offset - first)
                .collect::<Vec<_>>()
                .into(),
        });
        let finish = |memory: &_| Offsets {
            buffer: buffer(memory),
            width: size_of::<O>(),
        };
        (Box::new(finish), first.as_usize()..last.as_usize())
    }

    fn slots(&mut self, array: &dyn Array, width: usize) -> Pending<DeviceBuffer> {
        let data = array.to_data();
        self.buffer(data.buffers()[0].slice_with_length(data.offset() * width, data.len() * width))
    }

    fn strings<T: ByteArrayType>(&mut self, array: &GenericByteArray<T>) -> Pending<Layout> {
        let (offsets, used) = self.offsets(array.offsets());
        let bytes = self.buffer(array.values().slice_with_length(used.start, used.len()));
        Box::new(|memory| Layout::Strings {
            offsets: offsets(memory),
            bytes: bytes(memory),
        })
    }

    fn views<T: ByteViewType>(&mut self, array: &GenericByteViewArray<T>) -> Pending<Layout> {
        let held: usize = array.data_buffers().iter().map(Buffer::len).sum();
        let is_sparse = held > 2 * array.total_buffer_bytes_used();
        let array = if is_sparse { array.gc() } else { array.clone() };
        let views = self.buffer(array.views().inner().clone());
        let data: Vec<_> = array
            .data_buffers()
            .iter()
            .map(|b| self.buffer(b.clone()))
            .collect();
        Box::new(|memory| Layout::Views {
            views: views(memory),
            data: data.into_iter().map(|buffer| buffer(memory)).collect(),
        })
    }

    fn list<O: OffsetSizeTrait>(
        &mut self,
        offsets: &OffsetBuffer<O>,
        values: &dyn Array,
    ) -> Result<Pending<Layout>> {
        let (offsets, used) = self.offsets(offsets);
        let child = self.array(&values.slice(used.start, used.len()))?;
        Ok(Box::new(|memory| Layout::List {
            offsets: offsets(memory),
            child: child(memory).into(),
        }))
    }

    fn layout(&mut self, array: &dyn Array) -> Result<Pending<Layout>> {
        Ok(match array.data_type() {
            DataType::Null => Box::new(|_| Layout::Null),
            DataType::Boolean => {
                let bits = self.bitmap(array.as_boolean().values());
                Box::new(|memory| Layout::Bits(bits(memory)))
            }
            DataType::Utf8 => self.strings(array.as_string::<i32>()),
            DataType::LargeUtf8 => self.strings(array.as_string::<i64>()),
            DataType::Binary => self.strings(array.as_binary::<i32>()),
            DataType::LargeBinary => self.strings(array.as_binary::<i64>()),
            DataType::Utf8View => self.views(array.as_string_view()),
            DataType::BinaryView => self.views(array.as_binary_view()),
            DataType::List(_) => {
                let list = array.as_list::<i32>();
                self.list(list.offsets(), list.values())?
            }
            DataType::LargeList(_) => {
                let list = array.as_list::<i64>();
                self.list(list.offsets(), list.values())?
            }
            DataType::ListView(item) | DataType::LargeListView(item) => {
                self.layout(&cast(array, &DataType::LargeList(item.clone()))?)?
            }
            DataType::Map(..) => self.list(array.as_map().offsets(), array.as_map().entries())?,
            DataType::FixedSizeList(_, size) => {
                let size = *size as usize;
                let child = self.array(array.as_fixed_size_list().values())?;
                Box::new(move |memory| Layout::FixedList {
                    size,
                    child: child(memory).into(),
                })
            }
            DataType::Struct(_) => {
                let fields = array
                    .as_struct()
                    .columns()
                    .iter()
                    .map(|field| self.array(field));
                let fields = fields.collect::<Result<Vec<_>>>()?;
                Box::new(|memory| Layout::Struct(fields.into_iter().map(|f| f(memory)).collect()))
            }
            DataType::Dictionary(key_type, _) => {
                let (dictionary, width) = (array.as_any_dictionary(), fixed_width(key_type)?);
                let keys = self.slots(dictionary.keys(), width);
                let values = self.array(dictionary.values())?;
                Box::new(move |memory| Layout::Dictionary {
                    keys: keys(memory),
                    width,
                    values: values(memory).into(),
                })
            }
            other => {
                let width = fixed_width(other)?;
                let values = self.slots(array, width);
                Box::new(move |memory| Layout::Fixed {
                    values: values(memory),
                    width,
                })
            }
        })
    }

    fn array(&mut self, array: &dyn Array) -> Result<Pending<DeviceArray>> {
        let (data_type, len) = (array.data_type().clone(), array.len());
        let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0);
        let validity = nulls.map(|nulls| self.bitmap(nulls.inner()));
        let layout = self.layout(array)?;
        Ok(Box::new(move |memory| DeviceArray {
            data_type,
            len,
            validity: validity.map(|bits| bits(memory)),
            layout: layout(memory),
        }))
    }
}

/// The bytes in each value of a fixed-width type.
pub(crate) fn fixed_width(data_type: &DataType) -> Result<usize> {
    match (data_type, plain_type(data_type).primitive_width()) {
        (_, Some(width)) => Ok(width),
        (DataType::FixedSizeBinary(width), _) => Ok(width.as_usize()),
        _ => not_impl_err!("Columns of type {data_type} cannot be on the GPU"),
    }
}
