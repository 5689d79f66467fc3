//! Gathers strings and lists: measures them, allocates, and copies.

use arrow::buffer::ScalarBuffer;
use datafusion::common::{Result, exec_err};
use itertools::izip;

use super::parts::{Items, Part, Ranges};
use super::{MODULE, RangeTask, Selection, WINDOW, launch};
use crate::compute::column::{Bits, Integers, row_count};
use crate::compute::prefix;
use crate::device::{Arena, Kernel, Ptr, Stream};

static MEASURE_RANGES: Kernel = MODULE.kernel("measure_ranges");
static GATHER_RANGES: Kernel = MODULE.kernel("gather_ranges");

/// Gathers `parts`, and returns the parts of the lists' items, which are still to be gathered.
///
/// # Safety
/// As for [`super::gather_parts`].
pub(super) unsafe fn gather<'a>(
    stream: &Stream,
    parts: Vec<(Ranges<'a>, Selection)>,
) -> Result<Vec<(Part<'a>, Selection)>> {
    if parts.is_empty() {
        return Ok(Vec::new());
    }
    // SAFETY: the caller's promise.
    let (mut tasks, totals) = unsafe { measure(stream, &parts) }?;

    let (mut outputs, mut scratch) = (Arena::default(), Arena::default());
    let mut places = Vec::new();
    for ((ranges, selection), total) in izip!(&parts, &totals) {
        let (total, width) = (
            *total as usize,
            ranges.offsets.as_ref().map_or(0, |o| o.width),
        );
        let items = match ranges.items {
            Items::Bytes(_) if width == 4 && total > i32::MAX as usize => {
                return exec_err!(
                    "{total} bytes of strings do not fit 32-bit offsets; use a large or view type"
                );
            }
            Items::Bytes(_) => outputs.reserve(total),
            Items::Child(_) => scratch.reserve(row_count(total)? as usize * size_of::<u32>()),
        };
        let offsets = if ranges.extents.is_some() {
            0
        } else {
            selection.count + 1
        };
        places.push((outputs.reserve(offsets * width), items));
    }
    let (outputs, scratch) = (stream.alloc(outputs.size())?, stream.alloc(scratch.size())?);

    let (mut next, mut blocks) = (Vec::new(), 0);
    for ((ranges, _), task, total, place) in izip!(parts, &mut tasks, &totals, places) {
        task.rows.first_block = blocks;
        blocks += task.rows.tiles + total.div_ceil(WINDOW) as u32;
        if let Some(offsets) = ranges.offsets {
            offsets.buffer = ranges.extents.unwrap_or_else(|| outputs.slice(place.0));
            task.new_offsets = stream.ptr(&offsets.buffer);
        }
        match ranges.items {
            Items::Bytes(bytes) => {
                task.bytes = stream.ptr(bytes);
                *bytes = outputs.slice(place.1);
                task.to = stream.ptr(bytes);
            }
            Items::Child(child) => {
                let indices = scratch.slice(place.1);
                task.to = stream.ptr(&indices);
                let items = Selection::at(indices);
                next.extend(items.of(Part::all([child], items.count)));
            }
        }
    }
    // SAFETY: the caller's promise, and each output has the size that was measured.
    unsafe { launch(stream, GATHER_RANGES, &tasks, blocks) }?;
    Ok(next)
}

/// Each part's task, as yet without outputs, and the bytes or items that it selects.
///
/// # Safety
/// As for [`gather`].
unsafe fn measure(
    stream: &Stream,
    parts: &[(Ranges, Selection)],
) -> Result<(Vec<RangeTask>, ScalarBuffer<u64>)> {
    let (mut tasks, mut bounds, mut tiles) = (Vec::new(), vec![0], 0);
    for (ranges, selection) in parts {
        let rows = selection.rows(stream, &mut tiles)?;
        bounds.push(tiles);
        tasks.push(RangeTask {
            rows,
            validity: Bits::of(stream, ranges.validity.as_ref()),
            offsets: (ranges.offsets.as_deref()).map_or(Integers::NONE, |offsets| {
                Integers::of_offsets(stream, offsets)
            }),
            extents: ranges
                .extents
                .as_ref()
                .map_or(Ptr::NULL, |all| stream.ptr(all)),
            bytes: Ptr::NULL,
            sums: Ptr::NULL,
            new_offsets: Ptr::NULL,
            to: Ptr::NULL,
            size: ranges.size as u32,
        });
    }
    let sums = stream.ptr(&stream.alloc(tiles as usize * size_of::<u64>())?);
    let totals = stream.alloc(tasks.len() * size_of::<u64>())?;
    for (task, first) in izip!(&mut tasks, &bounds) {
        task.sums = sums.offset(*first as usize);
    }
    // SAFETY: the caller's promise, and there is a sum for each tile and a total for each task.
    unsafe {
        launch(stream, MEASURE_RANGES, &tasks, tiles)?;
        prefix::sum_runs(stream, sums, &bounds, stream.ptr(&totals))?;
    }
    Ok((tasks, stream.read(&totals)?))
}
