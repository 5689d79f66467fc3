//! The arrays that a round makes: planned as places, and assembled once those are filled.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, SchemaRef};
use datafusion::common::{Result, not_impl_err};
use itertools::{Itertools, izip};

use super::node::{Form, Node, SPAN_BYTES};
use super::plan::{Plan, Slice, Wanted};
use super::tables::{Place, Space, Table};
use crate::array::{Bitmap, DeviceArray, DeviceBatch, Layout, Offsets, VIEW_BYTES, fixed_width};
use crate::compute::gather::{Part, Selection, gather_parts};
use crate::compute::nulls::superimpose_nulls;
use crate::device::{DeviceBuffer, Stream};

pub struct Output {
    data_type: DataType,
    table: Table,
    children: Vec<Output>,
}

/// The filled memory that outputs lie in.
pub struct Memory {
    pub output: DeviceBuffer,
    pub bitmaps: DeviceBuffer,
    /// What views point into.
    pub text: Vec<DeviceBuffer>,
}

impl Output {
    /// Plans `slices` as one array for `field`.
    pub fn plan<'a>(plan: &mut Plan<'a>, field: &Field, slices: Vec<Slice<'a>>) -> Result<Self> {
        use DataType::*;
        let (data_type, slices) = (field.data_type(), Slice::flatten(slices));
        let width = match data_type {
            Null | Struct(_) | FixedSizeList(..) | FixedSizeBinary(_) => None,
            Boolean => Some(0),
            List(_) | Map(..) => Some(SPAN_BYTES),
            _ if data_type.is_string() || data_type.is_binary() => Some(VIEW_BYTES),
            _ => Some(fixed_width(data_type)?),
        };
        // A kernel that took a number for an address would stray.
        if slices.iter().any(|it| it.node.width != width.unwrap_or(0)) {
            return not_impl_err!("The GPU does not decode this extension as {data_type}");
        }
        let wanted = Wanted {
            space: Space::Output,
            width,
            is_nullable: field.is_nullable() && !data_type.is_null(),
        };
        let (table, _) = plan.decode(&slices, wanted)?;

        let mut child = |field: &Field, index, size: i32| {
            let slices = slices.iter().map(|it| within(it, index, size as usize));
            Self::plan(plan, field, slices.try_collect()?)
        };
        let children = match data_type {
            Struct(fields) => {
                let fields = fields.iter().enumerate();
                fields
                    .map(|(index, it)| child(it, index, 1))
                    .try_collect()?
            }
            FixedSizeList(item, size) => vec![child(item, 0, *size)?],
            FixedSizeBinary(size) => vec![child(&Field::new("", UInt8, false), 0, *size)?],
            List(item) | Map(item, _) => {
                let (items, _) = std::mem::take(&mut plan.list_items);
                vec![Self::plan(plan, item, items)?]
            }
            _ => Vec::new(),
        };
        Ok(Self {
            data_type: data_type.clone(),
            table,
            children,
        })
    }

    /// The most rows of any list within.
    pub fn most_lists(&self) -> usize {
        let is_list = matches!(self.data_type, DataType::List(_) | DataType::Map(..));
        let own = if is_list { self.table.count } else { 0 };
        (self.children.iter().map(Self::most_lists)).fold(own as usize, usize::max)
    }

    /// The array, with each list's offsets still a pair for each row.
    pub fn assemble(&self, memory: &Memory) -> DeviceArray {
        let (len, width) = (self.table.count as usize, self.table.width as usize);
        let part = |of: &DeviceBuffer, place: Place, bytes: usize| {
            of.slice(place.offset as usize..place.offset as usize + bytes)
        };
        let bits = |place| Bitmap::new(part(&memory.bitmaps, place, len.div_ceil(32) * 4));
        let values = || part(&memory.output, self.table.values, len * width);
        let child = || Box::new(self.children[0].assemble(memory));
        let layout = match &self.data_type {
            DataType::Null => Layout::Null,
            DataType::Boolean => Layout::Bits(bits(self.table.values)),
            DataType::Struct(_) => {
                Layout::Struct(self.children.iter().map(|it| it.assemble(memory)).collect())
            }
            DataType::FixedSizeList(_, size) => Layout::FixedList {
                size: *size as usize,
                child: child(),
            },
            DataType::FixedSizeBinary(size) => Layout::Fixed {
                values: part(
                    &memory.output,
                    self.children[0].table.values,
                    len * *size as usize,
                ),
                width: *size as usize,
            },
            DataType::List(_) | DataType::Map(..) => Layout::List {
                offsets: Offsets {
                    buffer: values(),
                    width: SPAN_BYTES / 2,
                },
                child: child(),
            },
            text if text.is_string() || text.is_binary() => Layout::Views {
                views: values(),
                data: memory.text.clone(),
            },
            _ => Layout::Fixed {
                values: values(),
                width,
            },
        };
        let validity = self.table.validity;
        DeviceArray {
            data_type: self.data_type.clone(),
            len,
            validity: validity.exists().then(|| bits(validity)),
            layout,
        }
    }
}

/// The rows of child `index` that go with `slice`, whose rows have `size` of them each.
fn within<'a>(slice: &Slice<'a>, index: usize, size: usize) -> Result<Slice<'a>> {
    let rows = slice.rows.start * size..slice.rows.end * size;
    match &slice.node.form {
        Form::Nested { children, .. }
            if children.get(index).is_some_and(|it| it.len >= rows.end) =>
        {
            let node: &Node = &children[index];
            Ok(Slice { node, rows })
        }
        _ => not_impl_err!("The GPU does not decode a struct that is all one value"),
    }
}

/// Gives the lists in `columns` Arrow's offsets, and leaves out the items of other rows. Taken
/// as offsets, the pairs make a list of twice the rows, of which we want those at `even_numbers`.
pub fn compact_lists<'a>(
    stream: &Stream,
    columns: impl Iterator<Item = &'a mut DeviceArray>,
    even_numbers: &DeviceBuffer,
) -> Result<()> {
    let mut lists = Vec::new();
    columns.for_each(|column| outermost_lists(column, &mut lists));
    if lists.is_empty() {
        return Ok(());
    }
    let items = lists.iter_mut().filter_map(|list| match &mut list.layout {
        Layout::List { child, .. } => Some(&mut **child),
        _ => None,
    });
    compact_lists(stream, items.collect_vec().into_iter(), even_numbers)?;
    let parts = lists.into_iter().flat_map(|list| {
        let rows = Selection::at(even_numbers.slice(0..list.len * size_of::<u32>()));
        rows.of(Part::of_values(&mut list.layout, None, list.len))
    });
    // SAFETY: each row's pair ascends and is within the items, as the kernel checked.
    unsafe { gather_parts(stream, parts.collect()) }
}

fn outermost_lists<'a>(array: &'a mut DeviceArray, lists: &mut Vec<&'a mut DeviceArray>) {
    if matches!(array.layout, Layout::List { .. }) {
        return lists.push(array);
    }
    match &mut array.layout {
        Layout::Struct(fields) => fields.iter_mut().for_each(|it| outermost_lists(it, lists)),
        Layout::FixedList { child, .. } => outermost_lists(child, lists),
        _ => {}
    }
}

/// The batch of `columns`, with the fields of null structs made null.
pub fn into_batch(
    stream: &Stream,
    schema: SchemaRef,
    mut columns: Vec<DeviceArray>,
    rows: usize,
) -> Result<DeviceBatch> {
    let batch = |columns| {
        DeviceBatch::try_new(
            Arc::clone(stream.device()),
            Arc::clone(&schema),
            columns,
            rows,
        )
    };
    let hiding = columns.iter().positions(has_null_structs).collect_vec();
    if !hiding.is_empty() {
        let pushed = superimpose_nulls(stream, &batch(columns.clone())?.project(&hiding)?)?;
        for (index, column) in izip!(hiding, pushed.columns()) {
            columns[index] = column.clone();
        }
    }
    batch(columns)
}

fn has_null_structs(array: &DeviceArray) -> bool {
    match &array.layout {
        Layout::Struct(fields) => array.validity.is_some() || fields.iter().any(has_null_structs),
        Layout::List { child, .. } | Layout::FixedList { child, .. } => has_null_structs(child),
        _ => false,
    }
}
