//! The AND of each of many lists of validity masks, with null counts, in one launch.

use arrow::buffer::ScalarBuffer;
use datafusion::common::{Result, assert_or_internal_err};

use crate::array::Bitmap;
use crate::compute::column::{self, Bits, bitmap_bytes, row_count};
use crate::device::{DeviceBuffer, Grid, Kernel, Module, Ptr, Stream, shared, source};

shared! {
    TABLES = "masks_tables.cuh" includes "column_tables.cuh";
    const THREADS: u32 = 128;
    const PER_THREAD: u32 = 4;

    struct Segment {
        first_word: u64,
        first_warp: u32,
        first_mask: u32,
        mask_count: u32,
        len: u32,
    }

    struct AndMasks {
        segments: Ptr<Segment>,
        masks: Ptr<Bits>,
        out: Ptr<u32>,
        null_counts: Ptr<u32>,
        segment_count: u32,
        warps: u32,
    }
}

pub(crate) static MODULE: Module = Module {
    source: source!("masks.cu"),
    headers: &[TABLES, column::TABLES, column::READERS],
};
static AND_MASKS: Kernel = MODULE.kernel("and_masks");

/// Masks of `len` bits each, to be ANDed.
#[derive(Clone, Debug)]
pub struct MaskSegment {
    /// If there are none, no row is null.
    pub masks: Vec<Bitmap>,
    /// The number of rows.
    pub len: usize,
}

/// Segments that the device has been told of. Make it outside any [`Stream::scope`] that it outlives.
pub struct MaskTable<'a> {
    stream: &'a Stream<'a>,
    arguments: AndMasks,
    /// Where each segment's output starts, and the last one's ends.
    bounds: Vec<usize>,
}

/// What [`MaskTable::and`] gives.
pub struct AndedMasks<'a> {
    bounds: &'a [usize],
    memory: DeviceBuffer,
    /// For each segment, the bits that are not set.
    pub null_counts: ScalarBuffer<u32>,
}

impl<'a> MaskTable<'a> {
    /// Describes `segments` to the device.
    pub fn try_new(stream: &'a Stream<'a>, segments: &[MaskSegment]) -> Result<Self> {
        let (mut table, mut masks, mut bounds) = (Vec::new(), Vec::new(), vec![0]);
        let (mut bytes, mut warps) = (0, 0);
        for segment in segments {
            let len = row_count(segment.len)?;
            table.push(Segment {
                first_word: (bytes / size_of::<u32>()) as u64,
                first_warp: warps,
                first_mask: masks.len() as u32,
                mask_count: segment.masks.len() as u32,
                len,
            });
            for mask in &segment.masks {
                let fits = mask.offset + segment.len <= mask.buffer.len() * 8;
                assert_or_internal_err!(fits, "A mask is shorter than {len} bits");
                masks.push(Bits::of(stream, Some(mask)));
            }
            warps += len.div_ceil(32 * 32 * PER_THREAD);
            bytes += bitmap_bytes(segment.len);
            bounds.push(bytes);
        }
        let arguments = AndMasks {
            segments: stream.table(&table)?,
            masks: stream.table(&masks)?,
            out: Ptr::NULL,
            null_counts: Ptr::NULL,
            segment_count: table.len() as u32,
            warps,
        };
        Ok(Self {
            stream,
            arguments,
            bounds,
        })
    }

    /// ANDs each segment's masks, and waits for the counts.
    pub fn and(&self) -> Result<AndedMasks<'_>> {
        let (stream, segments) = (self.stream, self.bounds.len() - 1);
        let memory = stream.alloc(self.bounds[segments])?;
        let null_counts = stream.alloc_zeroed(segments * size_of::<u32>())?;
        let arguments = AndMasks {
            out: stream.ptr(&memory),
            null_counts: stream.ptr(&null_counts),
            ..self.arguments
        };
        let grid = Grid::warps(arguments.warps as usize, THREADS);
        // SAFETY: each mask was checked against its length, and the outputs are sized by the table.
        unsafe { stream.launch(AND_MASKS, grid, arguments) }?;
        Ok(AndedMasks {
            bounds: &self.bounds,
            memory,
            null_counts: stream.read(&null_counts)?,
        })
    }
}

impl AndedMasks<'_> {
    /// The AND of one segment's masks.
    pub fn mask(&self, segment: usize) -> Bitmap {
        Bitmap::new((self.memory).slice(self.bounds[segment]..self.bounds[segment + 1]))
    }
}
