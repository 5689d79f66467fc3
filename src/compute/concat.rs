//! Joins batches of flat columns end to end, in two launches however many there are.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use itertools::{Itertools, izip};

use super::column::{bitmap_bytes, row_count};
use super::dictionary::flatten;
use super::prefix;
use super::values::{self, Kind, ROW_THREADS, Values, flat_array, slot_bytes, text_windows};
use crate::array::DeviceBatch;
use crate::device::{Arena, DeviceBuffer, Grid, Kernel, Module, Ptr, Stream, shared, source};

shared! {
    TABLES = "concat_tables.cuh" includes "values_tables.cuh";

    /// One column of one batch.
    struct Piece {
        from: Values,
        slots: Ptr<u8>,
        validity: Ptr<u32>,
        rows: u32,
        first_row: u32,
        first_block: u32,
    }

    struct Concat {
        pieces: Ptr<Piece>,
        /// Each block's bytes of long strings, and then where they start.
        text_starts: Ptr<u64>,
        text: Ptr<u8>,
        count: u32,
    }
}

pub(crate) static MODULE: Module = Module {
    source: source!("concat.cu"),
    headers: &values::headers_with(TABLES),
};
static MEASURE_TEXT: Kernel = MODULE.kernel("measure_text");
static COPY_PIECES: Kernel = MODULE.kernel("copy_pieces");

/// The rows of `batches` as one batch, which is the only one if there is only one.
pub(crate) fn concat(
    stream: &Stream,
    schema: &SchemaRef,
    batches: &[DeviceBatch],
) -> Result<DeviceBatch> {
    match batches {
        [only] => Ok(only.clone()),
        _ => copy(stream, schema, batches),
    }
}

/// Whether [`concat`] takes batches such as `batch`.
pub(crate) fn is_flat(batch: &DeviceBatch) -> bool {
    Kind::check_all(&batch.schema()).is_ok()
}

/// `batch` in memory of its own. What an operator keeps for long must not hold on to the other
/// columns of an allocation, or to the pages that its strings were decoded in.
pub(crate) fn detach(stream: &Stream, batch: &DeviceBatch) -> Result<DeviceBatch> {
    copy(stream, &batch.schema(), std::slice::from_ref(batch))
}

fn copy(stream: &Stream, schema: &SchemaRef, batches: &[DeviceBatch]) -> Result<DeviceBatch> {
    let rows = batches.iter().map(DeviceBatch::num_rows).sum();
    row_count(rows)?;
    let flat = batches.iter().flat_map(DeviceBatch::columns);
    let flat: Vec<_> = flat.map(|column| flatten(stream, column)).try_collect()?;
    let columns = |index: usize| flat.iter().skip(index).step_by(schema.fields().len());
    let (mut arena, mut places) = (Arena::default(), Vec::new());
    let (mut has_bits, mut has_text) = (false, false);
    for (index, field) in schema.fields().iter().enumerate() {
        let kind = Kind::of(field.data_type())?;
        let has_nulls = columns(index).any(|column| column.validity.is_some());
        has_bits |= has_nulls || kind == Kind::Bit;
        has_text |= kind == Kind::Views;
        let validity = has_nulls.then(|| arena.reserve(bitmap_bytes(rows)));
        let slots = arena.reserve(slot_bytes(field.data_type(), rows)?);
        places.push((slots, validity));
    }
    let memory = match has_bits {
        true => stream.alloc_zeroed(arena.size())?,
        false => stream.alloc(arena.size())?,
    };
    let outputs = (places.into_iter())
        .map(|(slots, validity)| (memory.slice(slots), validity.map(|at| memory.slice(at))))
        .collect_vec();

    let (mut pieces, mut blocks) = (Vec::new(), 0);
    for (index, (slots, validity)) in outputs.iter().enumerate() {
        let mut first_row = 0;
        for column in columns(index).filter(|column| !column.is_empty()) {
            let rows = column.len as u32;
            pieces.push(Piece {
                from: Values::of(stream, column)?,
                slots: stream.ptr(slots),
                validity: validity.as_ref().map_or(Ptr::NULL, |bits| stream.ptr(bits)),
                rows,
                first_row,
                first_block: blocks,
            });
            first_row += rows;
            blocks += rows.div_ceil(ROW_THREADS);
        }
    }
    // SAFETY: the outputs have room for every piece, and are zeroed if any is a bitmap.
    let text = unsafe { copy_pieces(stream, &pieces, blocks, has_text) }?;
    let columns = izip!(schema.fields(), outputs)
        .map(|(field, (slots, valid))| flat_array(field.data_type(), rows, slots, valid, &text));
    let device = Arc::clone(stream.device());
    DeviceBatch::try_new(device, Arc::clone(schema), columns.try_collect()?, rows)
}

/// Returns the buffers that the new views point into.
///
/// # Safety
/// The pieces must cover `blocks` blocks, and lead only to the stream's memory.
unsafe fn copy_pieces(
    stream: &Stream,
    pieces: &[Piece],
    blocks: u32,
    has_text: bool,
) -> Result<Vec<DeviceBuffer>> {
    let grid = Grid::new(blocks as usize, ROW_THREADS);
    let mut job = Concat {
        pieces: stream.table(pieces)?,
        text_starts: Ptr::NULL,
        text: Ptr::NULL,
        count: pieces.len() as u32,
    };
    let mut windows = Vec::new();
    // SAFETY: the caller's promise. There is a start for each block, and room for what it measured.
    unsafe {
        if has_text && blocks > 0 {
            let end = blocks as usize * size_of::<u64>();
            let starts = stream.alloc(end + size_of::<u64>())?;
            let total = starts.slice(end..starts.len());
            job.text_starts = stream.ptr(&starts);
            stream.launch(MEASURE_TEXT, grid, job)?;
            prefix::sum_runs(stream, job.text_starts, &[0, blocks], stream.ptr(&total))?;
            let text = stream.alloc(stream.read::<u64>(&total)?[0] as usize)?;
            job.text = stream.ptr(&text);
            windows = text_windows(&text);
        }
        stream.launch(COPY_PIECES, grid, job)?;
    }
    Ok(windows)
}
