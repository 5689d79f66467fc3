//! Memory for the strings that a kernel makes.
//!
//! Their sizes are known only once it has run. So it first runs without room, and counts what each
//! block needs. A string that is made of made strings is counted short, and takes further tries.

use datafusion::common::Result;

use super::Room;
use crate::compute::prefix;
use crate::compute::values::text_windows;
use crate::device::{DeviceBuffer, Ptr, Stream};

const WORD: usize = size_of::<u64>();

/// That of one launch.
pub(super) struct TextRoom {
    /// Each block's, then their total, and whether any was short.
    needs: DeviceBuffer,
    /// Where each block's room starts, in units of `times`, and the bytes.
    given: Option<(DeviceBuffer, DeviceBuffer)>,
    times: usize,
}

impl Room {
    pub(super) const NONE: Self = Self {
        needs: Ptr::NULL,
        is_short: Ptr::NULL,
        starts: Ptr::NULL,
        bytes: Ptr::NULL,
        times: 0,
        first_buffer: 0,
    };
}

impl TextRoom {
    pub(super) fn empty(stream: &Stream, blocks: usize) -> Result<Self> {
        Ok(Self {
            needs: stream.alloc_zeroed((blocks + 2) * WORD)?,
            given: None,
            times: 0,
        })
    }

    /// For a kernel whose strings point into `buffers`, to which the room's are added.
    pub(super) fn describe(&self, stream: &Stream, buffers: &mut Vec<DeviceBuffer>) -> Room {
        let needs = stream.ptr(&self.needs);
        let mut room = Room {
            needs,
            is_short: needs.offset(self.blocks() + 1),
            times: self.times as u32,
            first_buffer: buffers.len() as u32,
            ..Room::NONE
        };
        if let Some((starts, bytes)) = &self.given {
            (room.starts, room.bytes) = (stream.ptr(starts), stream.ptr(bytes));
            buffers.extend(text_windows(bytes));
        }
        room
    }

    /// A larger one, if the launch was short of room.
    pub(super) fn enlarged(self, stream: &Stream) -> Result<Option<Self>> {
        let blocks = self.blocks();
        let ends = self.needs.slice(blocks * WORD..self.needs.len());
        let (needs, total) = (stream.ptr(&self.needs), stream.ptr(&ends));
        // SAFETY: there is a need for each block, and a word for their total.
        unsafe { prefix::sum_runs(stream, needs, &[0, blocks as u32], total) }?;
        let [total, 1] = stream.read::<u64>(&ends)?[..] else {
            return Ok(None);
        };
        let times = (self.times + 1).min(2);
        Ok(Some(Self {
            given: Some((self.needs, stream.alloc(total as usize * times)?)),
            times,
            ..Self::empty(stream, blocks)?
        }))
    }

    fn blocks(&self) -> usize {
        self.needs.len() / WORD - 2
    }
}
