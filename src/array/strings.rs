//! Packs the bytes that views point at end to end, so that only they cross the link.
//!
//! The host has the views by then. It works out where each string goes while it rewrites them for
//! their new home, and the device does only the copying.

use arrow::array::{MAX_INLINE_VIEW_LEN, OffsetSizeTrait};
use arrow::buffer::{Buffer, MutableBuffer};
use arrow::datatypes::DataType;
use datafusion::common::Result;

use super::VIEW_BYTES;
use crate::device::{DeviceBuffer, Grid, Kernel, Module, Ptr, Stream, shared, source};

shared! {
    TABLES = "strings_tables.cuh";
    const PACK_THREADS: u32 = 256;
    /// The output of one warp.
    const PACK_BYTES: u32 = 4096;
    /// The host says where every so many strings start.
    const PACK_TILE: u32 = 128;

    struct Pack {
        views: Ptr<u8>,
        data: Ptr<Ptr<u8>>,
        tile_starts: Ptr<u32>,
        out: Ptr<u8>,
        count: u32,
        bytes: u32,
        /// Shorter strings are left out.
        shortest: u32,
    }
}

pub(crate) static MODULE: Module = Module {
    source: source!("strings.cu"),
    headers: &[TABLES],
};
static PACK_STRINGS: Kernel = MODULE.kernel("pack_strings");

/// What describes the packed strings on the host.
#[derive(Clone, Copy)]
pub(super) enum Packing {
    Views,
    Offsets,
    LargeOffsets,
}

pub(super) struct PackPlan {
    /// For each piece, its views or offsets.
    pub(super) slots: Vec<Buffer>,
    /// Where each piece's bytes start, and the last one's end.
    pub(super) cuts: Vec<usize>,
    tile_starts: Vec<u32>,
    shortest: u32,
    rows: usize,
    bytes: usize,
}

impl Packing {
    pub(super) fn of(data_type: &DataType) -> Self {
        match data_type {
            DataType::Utf8 | DataType::Binary => Self::Offsets,
            DataType::LargeUtf8 | DataType::LargeBinary => Self::LargeOffsets,
            _ => Self::Views,
        }
    }

    /// The plan is valid only if its bytes fit 31 bits, which the caller checks.
    pub(super) fn plan(self, pieces: Vec<MutableBuffer>) -> PackPlan {
        let shortest = if matches!(self, Self::Views) {
            MAX_INLINE_VIEW_LEN + 1
        } else {
            0
        };
        let (slots, cuts, tile_starts) = (Vec::new(), vec![0], Vec::new());
        let mut plan = PackPlan {
            slots,
            cuts,
            tile_starts,
            shortest,
            rows: 0,
            bytes: 0,
        };
        for mut views in pieces {
            let slots = match self {
                Self::Offsets => plan.offsets::<i32>(views.typed_data()),
                Self::LargeOffsets => plan.offsets::<i64>(views.typed_data()),
                Self::Views => {
                    plan.repoint(views.typed_data_mut());
                    views.into()
                }
            };
            plan.slots.push(slots);
            plan.cuts.push(plan.bytes);
        }
        plan
    }
}

impl PackPlan {
    /// Takes in the next string, and says whether its bytes are packed.
    fn add(&mut self, len: u32) -> bool {
        if self.rows.is_multiple_of(PACK_TILE as usize) {
            self.tile_starts.push(self.bytes as u32);
        }
        self.rows += 1;
        let is_packed = len >= self.shortest;
        self.bytes += if is_packed { len as usize } else { 0 };
        is_packed
    }

    fn repoint(&mut self, views: &mut [u64]) {
        let start = self.bytes;
        for [head, place] in views.as_chunks_mut::<2>().0 {
            let in_first_buffer = ((self.bytes - start) as u64) << 32;
            *place = if self.add(*head as u32) {
                in_first_buffer
            } else {
                *place
            };
        }
    }

    fn offsets<O: OffsetSizeTrait>(&mut self, views: &[u128]) -> Buffer {
        let start = self.bytes;
        let ends = views.iter().map(|view| {
            self.add(*view as u32);
            self.bytes - start
        });
        [0].into_iter()
            .chain(ends)
            .map(O::usize_as)
            .collect::<Vec<_>>()
            .into()
    }
}

pub(super) fn pack(
    stream: &Stream,
    views: &DeviceBuffer,
    data: &[DeviceBuffer],
    plan: &PackPlan,
) -> Result<DeviceBuffer> {
    let out = stream.alloc(plan.bytes)?;
    let data: Vec<_> = data.iter().map(|buffer| stream.ptr(buffer)).collect();
    let arguments = Pack {
        views: stream.ptr(views),
        data: stream.table(&data)?,
        tile_starts: stream.table(&plan.tile_starts)?,
        out: stream.ptr(&out),
        count: (views.len() / VIEW_BYTES) as u32,
        bytes: plan.bytes as u32,
        shortest: plan.shortest,
    };
    let grid = Grid::warps(plan.bytes.div_ceil(PACK_BYTES as usize), PACK_THREADS);
    // SAFETY: the plan was made from these views, which point within `data`.
    unsafe { stream.launch(PACK_STRINGS, grid, arguments) }?;
    Ok(out)
}
