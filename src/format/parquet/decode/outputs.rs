//! Makes the arrays of a batch, once the device has counted their slots.

use std::ops::Range;

use arrow::datatypes::DataType;
use datafusion::common::{Result, exec_err};

use super::columns::{Children, LeafColumn, Node};
use super::fetch::Piece;
use super::tables::{Conversion, Output, Parent, SLOTS, VALID};
use crate::array::{Bitmap, DeviceArray, DeviceBatch, Layout, Offsets};
use crate::device::{Arena, DeviceBuffer, Ptr, Stream};
use crate::format::errors::in_file;

/// Batches whose buffers are yet to be written, and the tables that say where.
pub(super) struct Outputs {
    pub(super) batches: Vec<DeviceBatch>,
    pub(super) table: Ptr<Output>,
    pub(super) has_parents: bool,
    pub(super) checks_parents: bool,
}

/// `totals` has `counters` numbers for each leaf, and `text` is the data of all views.
pub(super) fn allocate(
    stream: &Stream,
    pieces: &[Piece],
    totals: &[u32],
    counters: usize,
    text: &[DeviceBuffer],
) -> Result<Outputs> {
    // The same walk is made twice: to size the memory, then to hand it out.
    let mut sizing = Builder::new(
        totals,
        counters,
        text,
        Memory::Unallocated(stream.alloc(0)?),
    );
    sizing.columns(pieces)?;
    let (values, bitmaps) = (sizing.values.size(), sizing.bitmaps.size());
    let memory = stream.alloc(values + bitmaps)?;
    let bitmaps = memory.slice(values..memory.len());
    stream.set(&bitmaps, 0)?;
    let address = stream.ptr(&memory);
    let mut builder = Builder::new(
        totals,
        counters,
        text,
        Memory::Allocated {
            memory,
            values,
            address,
        },
    );
    let columns = builder.columns(pieces)?;

    let parents = stream.table(&builder.parents)?;
    for output in &mut builder.outputs {
        output.parents = output.parents.within(parents.cast());
    }
    let batches = pieces.iter().zip(columns).map(|(piece, columns)| {
        let (device, schema) = (
            stream.device().clone(),
            piece.located.columns.schema.clone(),
        );
        DeviceBatch::try_new(device, schema, columns, piece.selection.num_rows())
    });
    Ok(Outputs {
        batches: batches.collect::<Result<_>>()?,
        table: stream.table(&builder.outputs)?,
        has_parents: !builder.parents.is_empty(),
        checks_parents: builder
            .outputs
            .iter()
            .any(|output| output.checked_parents > 0),
    })
}

enum Memory {
    /// An empty buffer stands in for all.
    Unallocated(DeviceBuffer),
    /// The bitmaps follow `values` bytes.
    Allocated {
        memory: DeviceBuffer,
        values: usize,
        address: Ptr<u8>,
    },
}

struct Builder<'a> {
    totals: &'a [u32],
    counters: usize,
    text: &'a [DeviceBuffer],
    memory: Memory,
    values: Arena,
    /// Kernels merge bits into these, so they start as zeros.
    bitmaps: Arena,
    outputs: Vec<Output>,
    parents: Vec<Parent>,
    /// The parents of the node being built, and how many of them have a leaf already.
    path: Vec<Parent>,
    shared: usize,
}

impl<'a> Builder<'a> {
    fn new(totals: &'a [u32], counters: usize, text: &'a [DeviceBuffer], memory: Memory) -> Self {
        let (values, bitmaps) = Default::default();
        let (outputs, parents) = Default::default();
        Self {
            totals,
            counters,
            text,
            memory,
            values,
            bitmaps,
            outputs,
            parents,
            path: Vec::new(),
            shared: 0,
        }
    }

    fn columns(&mut self, pieces: &[Piece]) -> Result<Vec<Vec<DeviceArray>>> {
        let piece_columns = |piece: &Piece| {
            let (columns, rows) = (&piece.located.columns, piece.selection.num_rows());
            let arrays = columns
                .roots
                .iter()
                .map(|root| self.array(root, &columns.leaves, rows));
            arrays
                .collect::<Result<_>>()
                .map_err(|error| in_file(&piece.selection.object, error))
        };
        pieces.iter().map(piece_columns).collect()
    }

    /// A count of the next leaf.
    fn total(&self, counter: u32) -> usize {
        self.totals[self.outputs.len() * self.counters + counter as usize] as usize
    }

    fn take<T>(&self, place: Range<usize>, is_bitmap: bool) -> (DeviceBuffer, Ptr<T>) {
        match &self.memory {
            Memory::Unallocated(empty) => (empty.clone(), Ptr::NULL),
            Memory::Allocated {
                memory,
                values,
                address,
            } => {
                let start = place.start + if is_bitmap { *values } else { 0 };
                (
                    memory.slice(start..start + place.len()),
                    address.offset(start).cast(),
                )
            }
        }
    }

    fn buffer(&mut self, len: usize) -> (DeviceBuffer, Ptr<u8>) {
        let place = self.values.reserve(len);
        self.take(place, false)
    }

    fn bitmap(&mut self, bits: usize) -> (Bitmap, Ptr<u32>) {
        let place = self.bitmaps.reserve(bits.div_ceil(32) * 4);
        let (buffer, address) = self.take(place, true);
        (Bitmap::new(buffer), address)
    }

    /// The array of `node`, whose parent has `len` slots for it.
    fn array(&mut self, node: &Node, leaves: &[LeafColumn], len: usize) -> Result<DeviceArray> {
        let (leaf, depth) = (&leaves[node.leaf], u32::from(node.depth));
        let found = self.total(SLOTS + depth);
        if found != len {
            let path = leaf.descriptor.path();
            return exec_err!(
                "the pages of column {path} are damaged: {found} rows or list items, not {len}"
            );
        }
        // A null shows in the leaf too, unless there is a list in between.
        let is_innermost = leaf.slot_levels.len() == depth as usize + 1;
        let is_all_valid = is_innermost && self.total(VALID) == len;
        let has_validity =
            node.valid_level.is_some() && !is_all_valid && node.data_type != DataType::Null;
        let (validity, valid_bits) = has_validity.then(|| self.bitmap(len)).unzip();
        let mut parent = Parent {
            offsets: Ptr::NULL,
            validity: valid_bits.unwrap_or_default(),
            list_size: 0,
            is_fixed: false,
            depth: node.depth,
            valid_level: node.valid_level.unwrap_or(0),
            offset_width: 0,
        };
        let outside = self.path.len();
        let layout = match &node.children {
            Children::None => self.leaf(leaf, len, parent.validity),
            Children::Fields(fields) => {
                self.path.extend(node.valid_level.map(|_| parent));
                let fields = fields.iter().map(|field| self.array(field, leaves, len));
                Layout::Struct(fields.collect::<Result<_>>()?)
            }
            Children::Items(item) => {
                let is_large = matches!(
                    node.data_type,
                    DataType::LargeList(_) | DataType::LargeListView(_)
                );
                let width = if is_large { 8 } else { 4 };
                let (buffer, offsets) = self.buffer((len + 1) * width);
                (parent.offsets, parent.offset_width) = (offsets, width as u8);
                if let DataType::FixedSizeList(_, size) = node.data_type {
                    (parent.list_size, parent.is_fixed) = (size as u32, true);
                }
                self.path.push(parent);
                let child = self.array(item, leaves, self.total(SLOTS + depth + 1))?;
                Layout::List {
                    offsets: Offsets { buffer, width },
                    child: Box::new(child),
                }
            }
        };
        self.path.truncate(outside);
        self.shared = outside;
        Ok(DeviceArray {
            data_type: node.data_type.clone(),
            len,
            validity,
            layout,
        })
    }

    fn leaf(&mut self, leaf: &LeafColumn, len: usize, validity: Ptr<u32>) -> Layout {
        let (buffer, mut values) = self.buffer(len * leaf.width);
        let layout = match leaf.conversion {
            Conversion::Nothing => Layout::Null,
            Conversion::Bit => {
                let (bits, address) = self.bitmap(len);
                values = address.cast();
                Layout::Bits(bits)
            }
            Conversion::View | Conversion::TextView => Layout::Views {
                views: buffer,
                data: self.text.to_vec(),
            },
            _ => Layout::Fixed {
                values: buffer,
                width: leaf.width,
            },
        };
        let has_fixed_list = self.path.iter().any(|parent| parent.is_fixed);
        self.outputs.push(Output {
            values,
            validity,
            parents: Ptr::NULL.offset(self.parents.len()),
            parent_count: self.path.len() as u32,
            shared_parents: self.shared as u32,
            checked_parents: if has_fixed_list {
                self.path.len()
            } else {
                self.shared
            } as u32,
        });
        self.parents.extend(&self.path);
        layout
    }
}
