//! One segment's tree of arrays, read from its tail without touching the values.

use std::sync::Arc;

use datafusion::common::{Result, exec_datafusion_err, exec_err, not_impl_err};
use prost::Message;
use vortex::dtype::{DType, Nullability, PType};
use vortex::flatbuffers::array::{ArrayNode, Compression, root_as_array};

use super::node::{Buffer, Child, Form, Node, SPAN_BYTES};
use crate::array::VIEW_BYTES;
use crate::format::source::Source;
use crate::format::vortex::footer::VortexFooter;

/// Enough for nearly every tree.
const TAIL_BYTES: usize = 2048;
/// Kernels add two counts or offsets in 32 bits.
const MOST_ROWS: u64 = i32::MAX as u64;

pub struct Segment<'a> {
    id: u32,
    start: u64,
    source: &'a Source,
    footer: &'a VortexFooter,
    buffers: Vec<Buffer>,
}

/// One array of a segment, with the type and length that its parent gives it.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    segment: &'a Segment<'a>,
    array: ArrayNode<'a>,
    pub dtype: &'a DType,
    pub len: usize,
}

/// The `len` values of `dtype` in segment `id`.
pub fn read(
    source: &Source,
    footer: &VortexFooter,
    id: u32,
    dtype: &DType,
    len: usize,
) -> Result<Child> {
    let range = footer.segment(id)?;
    let size = (range.end - range.start) as usize;
    let read_tail = |bytes: usize| {
        let mut tail = vec![0; bytes.min(size)];
        source.read(range.end - tail.len() as u64, &mut tail)?;
        Result::<_>::Ok(tail)
    };
    let mut tail = read_tail(TAIL_BYTES)?;
    let tree_size = tail.last_chunk().map(|last| u32::from_le_bytes(*last));
    let tree_size = tree_size.map(|bytes| bytes as usize + size_of::<u32>());
    let Some(tree_size) = tree_size.filter(|bytes| *bytes <= size) else {
        return exec_err!("it is too short for its tree of encodings");
    };
    if tree_size > tail.len() {
        tail = read_tail(tree_size)?;
    }
    let tree = root_as_array(&tail[tail.len() - tree_size..tail.len() - size_of::<u32>()]);
    let Some((tree, root)) = tree.ok().and_then(|tree| Some((tree, tree.root()?))) else {
        return exec_err!("its tree of encodings is damaged");
    };

    let (mut buffers, mut end) = (Vec::new(), 0);
    for buffer in tree.buffers().into_iter().flatten() {
        if buffer.compression() != Compression::None {
            return not_impl_err!("The GPU does not decode compressed buffers");
        }
        let (start, len) = (end + buffer.padding() as usize, buffer.length() as usize);
        buffers.push(Buffer { start, len });
        end = start + len;
    }
    if end > size - tree_size {
        return exec_err!("its buffers claim {end} bytes of its {size}");
    }
    let segment = Segment {
        id,
        start: range.start,
        source,
        footer,
        buffers,
    };
    let root = Stored {
        segment: &segment,
        array: root,
        dtype,
        len: count(len as u64)?,
    };
    root.parse()
}

/// A count or offset from metadata.
pub fn count(stored: impl Into<u64>) -> Result<usize> {
    match stored.into() {
        rows @ ..=MOST_ROWS => Ok(rows as usize),
        rows => exec_err!("an array claims {rows} values"),
    }
}

/// `dtype` without its extensions.
pub fn storage(dtype: &DType) -> &DType {
    match dtype {
        DType::Extension(extension) => storage(extension.storage_dtype()),
        other => other,
    }
}

/// See [`Node::width`].
pub fn width(dtype: &DType) -> usize {
    match storage(dtype) {
        DType::Primitive(ptype, _) => ptype.byte_width(),
        DType::Decimal(decimal, _) if decimal.precision() <= 38 => 16,
        DType::Decimal(..) => 32,
        DType::Utf8(_) | DType::Binary(_) => VIEW_BYTES,
        DType::List(..) | DType::Map(..) => SPAN_BYTES,
        _ => 0,
    }
}

/// `len` values of `dtype`.
pub fn node(segment: u32, dtype: &DType, len: usize, form: Form) -> Child {
    Arc::new(Node {
        len,
        width: width(dtype),
        is_signed: dtype.is_signed_int(),
        segment,
        form,
    })
}

pub fn primitive(ptype: PType) -> DType {
    DType::Primitive(ptype, Nullability::Nullable)
}

pub fn decode<M: Message + Default>(bytes: &[u8]) -> Result<M> {
    M::decode(bytes).map_err(|error| exec_datafusion_err!("its metadata is damaged: {error}"))
}

impl<'a> Stored<'a> {
    pub fn encoding(&self) -> Result<&'a str> {
        let name = self.segment.footer.encoding(self.array.encoding());
        name.ok_or_else(|| exec_datafusion_err!("an array has an encoding that is not listed"))
    }

    pub fn metadata<M: Message + Default>(&self) -> Result<M> {
        decode(self.array.metadata().map_or(&[], |bytes| bytes.bytes()))
    }

    pub fn children(&self) -> usize {
        self.array.children().map_or(0, |children| children.len())
    }

    pub fn child(&self, index: usize, dtype: &DType, len: usize) -> Result<Child> {
        let children = self.array.children().filter(|all| index < all.len());
        let Some(array) = children.map(|all| all.get(index)) else {
            return exec_err!("a {} array lacks a child", self.encoding()?);
        };
        let child = Stored {
            segment: self.segment,
            array,
            dtype,
            len: count(len as u64)?,
        };
        child.parse()
    }

    /// A child of the integer type numbered `ptype`.
    pub fn integers(&self, index: usize, ptype: i32, len: usize) -> Result<Child> {
        match PType::try_from(ptype) {
            Ok(ptype) if ptype.is_int() => self.child(index, &primitive(ptype), len),
            _ => exec_err!(
                "a child of a {} array has no integer type",
                self.encoding()?
            ),
        }
    }

    /// The validity, which follows `index` other children if it is there.
    pub fn validity(&self, index: usize) -> Result<Option<Child>> {
        let child = || self.child(index, &DType::Bool(Nullability::NonNullable), self.len);
        (index < self.children()).then(child).transpose()
    }

    pub fn buffers(&self) -> usize {
        self.array.buffers().map_or(0, |buffers| buffers.len())
    }

    pub fn buffer(&self, index: usize) -> Result<Buffer> {
        let own = self.array.buffers().filter(|own| index < own.len());
        match own.and_then(|own| self.segment.buffers.get(own.get(index) as usize)) {
            Some(buffer) => Ok(*buffer),
            None => exec_err!("a {} array lacks a buffer", self.encoding()?),
        }
    }

    /// A buffer of at least `count` values of `width` bytes.
    pub fn values(&self, index: usize, count: usize, width: usize) -> Result<Buffer> {
        let buffer = self.buffer(index)?;
        if buffer.len < count * width {
            return exec_err!("a buffer of a {} array is too short", self.encoding()?);
        }
        match buffer.start.is_multiple_of(width.min(16)) {
            true => Ok(buffer),
            false => not_impl_err!("The GPU does not decode unaligned buffers"),
        }
    }

    /// Brings a buffer of metadata to the host.
    pub fn read(&self, buffer: Buffer) -> Result<Vec<u8>> {
        let mut bytes = vec![0; buffer.len];
        let Segment { source, start, .. } = self.segment;
        source.read(start + buffer.start as u64, &mut bytes)?;
        Ok(bytes)
    }

    /// This array, given its form.
    pub fn node(&self, form: Form) -> Child {
        self.part(self.dtype, self.len, form)
    }

    /// An array that this one is made from.
    pub fn part(&self, dtype: &DType, len: usize, form: Form) -> Child {
        node(self.segment.id, dtype, len, form)
    }
}
