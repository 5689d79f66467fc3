//! Joins pieces of flat columns end to end, in at most three launches however many there are. Each
//! column gets memory of its own, and keeps a compact form that all its pieces can take.
//!
//! A batch with a nested column goes by way of the host, which suits only a few rows.

use std::sync::Arc;

use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::Result;
use itertools::{Itertools, izip};

use super::column::{bitmap_bytes, row_count};
use super::dictionary::flatten;
use super::prefix;
use super::values::{self, Kind, ROW_THREADS, Values, flat_array, slot_bytes, text_windows};
use crate::array::{DeviceArray, DeviceBatch, Layout, Words};
use crate::device::{Arena, DeviceBuffer, Grid, Kernel, Module, Ptr, Stream, shared, source};

shared! {
    TABLES = "concat_tables.cuh" includes "values_tables.cuh";
    const ROWS_PER_THREAD: u32 = 8;
    const TILE_ROWS: u32 = ROW_THREADS * ROWS_PER_THREAD;

    struct Piece {
        from: Values,
        slots: Ptr<u8>,
        validity: Ptr<u32>,
        /// Where long strings are copied to. Without it they stay, in buffers from `first_buffer`.
        text: Ptr<u8>,
        first_buffer: u32,
        /// That of the new slots, if they are of fixed width.
        width: u32,
        rows: u32,
        first_row: u32,
        first_block: u32,
    }

    struct Concat {
        pieces: Ptr<Piece>,
        /// Each block's bytes of long strings, and then where they start in its column's.
        text_starts: Ptr<u64>,
        count: u32,
    }
}

pub(crate) static MODULE: Module = Module {
    source: source!("concat.cu"),
    headers: &values::headers_with!(TABLES),
};
static MEASURE_TEXT: Kernel = MODULE.kernel("measure_text");
static COPY_PIECES: Kernel = MODULE.kernel("copy_pieces");

/// A column that is to be made.
pub(crate) struct Target<'a> {
    data_type: &'a DataType,
    pieces: Vec<&'a DeviceArray>,
    form: Form,
}

enum Form {
    /// The type's own slots, with strings as views.
    Full,
    Narrow(usize),
    Coded(Arc<Words>),
}

/// What becomes of the bytes that views point to.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Text {
    Shared,
    Copied,
}

impl<'a> Target<'a> {
    /// `pieces` in the most compact form that they share.
    pub(crate) fn new(data_type: &'a DataType, pieces: Vec<&'a DeviceArray>) -> Self {
        let forms = pieces.iter().map(|piece| match &piece.layout {
            Layout::Narrow { width, .. } => Form::Narrow(*width),
            Layout::Coded { words, .. } => Form::Coded(Arc::clone(words)),
            _ => Form::Full,
        });
        let form = forms.reduce(|left, right| match (left, right) {
            (Form::Narrow(left), Form::Narrow(right)) => Form::Narrow(left.max(right)),
            (Form::Coded(left), Form::Coded(right)) if left == right => Form::Coded(left),
            _ => Form::Full,
        });
        Self {
            data_type,
            form: form.unwrap_or(Form::Full),
            pieces,
        }
    }

    /// The same signed integers in `width` bytes each, which must hold all that are not null.
    pub(crate) fn narrowed_to(self, width: usize) -> Self {
        let form = Form::Narrow(width);
        Self { form, ..self }
    }

    /// Room for the column, and its pieces, with their blocks from `next_block`.
    fn allocate(&self, stream: &Stream, next_block: &mut u32) -> Result<(DeviceArray, Vec<Piece>)> {
        let rows = row_count(self.pieces.iter().map(|piece| piece.len).sum())? as usize;
        let width = match self.form {
            Form::Full => slot_bytes(self.data_type, 1)?,
            Form::Narrow(width) => width,
            Form::Coded(_) => 1,
        };
        let flat = self.pieces.iter().map(|piece| flatten(stream, piece));
        let flat: Vec<_> = flat.try_collect()?;
        let mut arena = Arena::default();
        let has_nulls = flat.iter().any(|piece| piece.validity.is_some());
        let validity = has_nulls.then(|| arena.reserve(bitmap_bytes(rows)));
        let slots = arena.reserve(match self.form {
            Form::Full => slot_bytes(self.data_type, rows)?,
            _ => rows * width,
        });
        let memory = stream.alloc(arena.size())?;
        let is_bits = *self.data_type == DataType::Boolean;
        stream.set(
            &memory.slice(0..if is_bits { slots.end } else { slots.start }),
            0,
        )?;
        let (slots, validity) = (memory.slice(slots), validity.map(|at| memory.slice(at)));

        let (mut pieces, mut data, mut first_row) = (Vec::new(), Vec::new(), 0);
        for piece in flat.iter().filter(|piece| !piece.is_empty()) {
            let rows = piece.len as u32;
            pieces.push(Piece {
                from: match self.form {
                    Form::Coded(_) => Values::of_codes(stream, piece)?,
                    _ => Values::of(stream, piece)?,
                },
                slots: stream.ptr(&slots),
                validity: validity.as_ref().map_or(Ptr::NULL, |bits| stream.ptr(bits)),
                text: Ptr::NULL,
                first_buffer: data.len() as u32,
                width: width as u32,
                rows,
                first_row,
                first_block: *next_block,
            });
            data.extend(values::text_buffers(piece));
            first_row += rows;
            *next_block += rows.div_ceil(TILE_ROWS);
        }
        let mut array = flat_array(self.data_type, rows, slots.clone(), validity, &data)?;
        match &self.form {
            Form::Full => {}
            Form::Narrow(_) => {
                let values = slots;
                array.layout = Layout::Narrow { values, width };
            }
            Form::Coded(words) => {
                let (codes, words) = (slots, Arc::clone(words));
                array.layout = Layout::Coded { codes, words };
            }
        }
        Ok((array, pieces))
    }
}

/// The rows of `batches` as one batch, which is the only one if there is only one. Long strings stay
/// where they are.
pub(crate) fn concat(
    stream: &Stream,
    schema: &SchemaRef,
    batches: &[DeviceBatch],
) -> Result<DeviceBatch> {
    match batches {
        [only] => Ok(only.clone()),
        _ => copy_batches(stream, schema, batches, Text::Shared),
    }
}

/// Whether [`concat`] joins batches such as `batch` on the device.
pub(crate) fn is_flat(batch: &DeviceBatch) -> bool {
    Kind::check_all(&batch.schema()).is_ok()
}

/// `batch` in memory of its own. What an operator keeps for long must not hold on to the other
/// columns of an allocation, or to the pages that its strings were decoded in.
pub(crate) fn detach(stream: &Stream, batch: &DeviceBatch) -> Result<DeviceBatch> {
    let batches = std::slice::from_ref(batch);
    copy_batches(stream, &batch.schema(), batches, Text::Copied)
}

/// `arrays`, with those that are narrow or coded in their type's own slots.
pub(crate) fn widen(stream: &Stream, arrays: &[DeviceArray]) -> Result<Vec<DeviceArray>> {
    let target = |array| {
        let mut target = Target::new(DeviceArray::data_type(array), vec![array]);
        let form = std::mem::replace(&mut target.form, Form::Full);
        (!matches!(form, Form::Full)).then_some(target)
    };
    let targets = arrays.iter().map(target).collect_vec();
    let copied = copy_some(stream, targets, Text::Shared)?;
    let both = izip!(copied, arrays);
    Ok(both.map(|(new, old)| new.unwrap_or(old.clone())).collect())
}

/// [`copy`] of the `targets` that are there, each in its place.
pub(crate) fn copy_some(
    stream: &Stream,
    targets: Vec<Option<Target>>,
    text: Text,
) -> Result<Vec<Option<DeviceArray>>> {
    let is_there = targets.iter().map(Option::is_some).collect_vec();
    let targets = targets.into_iter().flatten().collect_vec();
    let mut copied = copy(stream, &targets, text)?.into_iter();
    let places = is_there.into_iter();
    Ok(places.map(|is| is.then(|| copied.next())?).collect())
}

fn copy_batches(
    stream: &Stream,
    schema: &SchemaRef,
    batches: &[DeviceBatch],
    text: Text,
) -> Result<DeviceBatch> {
    if Kind::check_all(schema).is_err() {
        let on_host = batches.iter().map(|it| it.download_on(stream, usize::MAX));
        let on_host: Vec<_> = on_host.flatten_ok().try_collect()?;
        return DeviceBatch::upload_on(stream, &concat_batches(schema, &on_host)?);
    }
    let targets = schema.fields().iter().enumerate().map(|(index, field)| {
        let pieces = batches.iter().map(|batch| &batch.columns()[index]);
        Target::new(field.data_type(), pieces.collect())
    });
    let columns = copy(stream, &targets.collect_vec(), text)?;
    let rows = batches.iter().map(DeviceBatch::num_rows).sum();
    let device = Arc::clone(stream.device());
    DeviceBatch::try_new(device, Arc::clone(schema), columns, rows)
}

fn copy(stream: &Stream, targets: &[Target], text: Text) -> Result<Vec<DeviceArray>> {
    let (mut columns, mut bounds, mut blocks) = (Vec::new(), vec![0], 0);
    for target in targets {
        Kind::of(target.data_type)?;
        columns.push(target.allocate(stream, &mut blocks)?);
        bounds.push(blocks);
    }
    let grid = Grid::new(blocks as usize, ROW_THREADS);
    let job = |columns: &[(_, Vec<Piece>)], text_starts| {
        let pieces = columns.iter().flat_map(|(_, pieces)| pieces).copied();
        let pieces = pieces.collect_vec();
        stream.table(&pieces).map(|table| Concat {
            pieces: table,
            text_starts,
            count: pieces.len() as u32,
        })
    };
    let is_views = |(array, _): &(DeviceArray, _)| matches!(array.layout, Layout::Views { .. });
    let mut text_starts = Ptr::NULL;
    // SAFETY: the pieces cover the blocks, and their columns have room for them and zeroed bitmaps.
    // There is a start for each block, and room for the text that was measured.
    unsafe {
        if text == Text::Copied && blocks > 0 && columns.iter().any(is_views) {
            let end = blocks as usize * size_of::<u64>();
            let starts = stream.alloc(end + columns.len() * size_of::<u64>())?;
            let totals = starts.slice(end..starts.len());
            text_starts = stream.ptr(&starts);
            stream.launch(MEASURE_TEXT, grid, job(&columns, text_starts)?)?;
            prefix::sum_runs(stream, text_starts, &bounds, stream.ptr(&totals))?;
            for ((array, pieces), total) in izip!(&mut columns, &stream.read::<u64>(&totals)?) {
                if let Layout::Views { data, .. } = &mut array.layout {
                    *data = own_text(stream, pieces, *total as usize)?;
                }
            }
        }
        if blocks > 0 {
            stream.launch(COPY_PIECES, grid, job(&columns, text_starts)?)?;
        }
    }
    Ok(columns.into_iter().map(|(array, _)| array).collect())
}

/// Gives `pieces` room for `bytes` of text, and returns the buffers of their views.
fn own_text(stream: &Stream, pieces: &mut [Piece], bytes: usize) -> Result<Vec<DeviceBuffer>> {
    if bytes == 0 {
        return Ok(Vec::new());
    }
    let text = stream.alloc(bytes)?;
    for piece in pieces {
        piece.text = stream.ptr(&text);
    }
    Ok(text_windows(&text))
}
