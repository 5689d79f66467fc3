//! Puts the segments that hold some rows on the device, as they are in the file.

use std::collections::HashMap;

use datafusion::common::Result;

use crate::device::{Arena, DeviceBuffer, Stream};
use crate::format::Piece;
use crate::format::errors::in_file;
use crate::format::vortex::Vortex;

/// The segments of some pieces, in device memory.
pub struct Fetched {
    pub(super) pieces: Vec<Piece<Vortex>>,
    pub(super) input: DeviceBuffer,
    /// For each piece, where its segments start in the input.
    pub(super) segments: Vec<HashMap<u32, usize>>,
}

impl Fetched {
    /// Enqueues the transfer on `stream`.
    pub fn fetch(stream: &Stream, pieces: Vec<Piece<Vortex>>) -> Result<Self> {
        let (mut arena, mut places, mut origins) = (Arena::default(), Vec::new(), Vec::new());
        let mut segments = vec![HashMap::new(); pieces.len()];
        for (piece, starts) in pieces.iter().zip(&mut segments) {
            for segment in piece.selection.segments()? {
                let bytes = piece.selection.metadata.footer.segment(segment)?;
                let place = arena.reserve((bytes.end - bytes.start) as usize);
                starts.insert(segment, place.start);
                places.push(place);
                origins.push((piece, bytes.start));
            }
        }
        let input = stream.alloc(arena.size())?;
        stream.fill(&input, &places, |part, within, room| {
            let (piece, offset) = origins[part];
            let read = piece.located.source.read(offset + within as u64, room);
            read.map_err(|error| in_file(&piece.selection.object, error))
        })?;
        for piece in &pieces {
            piece.located.source.check(&piece.selection.object)?;
        }
        Ok(Self {
            pieces,
            input,
            segments,
        })
    }
}
