//! What all codecs share on the host: cutting the pages' output into tiles, and giving each page a
//! team of blocks to execute them.

use std::iter::repeat_n;

use datafusion::common::Result;

use super::Compressed;
use crate::device::{Grid, Header, Ptr, Stream, shared, source};

shared! {
    EXECUTE_TABLES = "execute_tables.cuh" includes "codec_tables.cuh";
    /// The bytes of output that a block resolves at once.
    pub(super) const TILE: u32 = 8192;
    const EXECUTE_THREADS: u32 = 256;
    const PLAN_THREADS: u32 = 128;

    /// A page's state on the device, which starts as zero.
    pub(super) struct Progress {
        /// The number of turns that its team has taken.
        turns: u32,
        is_faulty: bool,
        /// Whether planning left any tile to execute.
        has_work: bool,
    }

    pub(super) struct Batch {
        pages: Ptr<Compressed>,
        /// For each page, the number of tiles before it.
        first_tiles: Ptr<u32>,
        /// For each block, the page that it works on.
        teams: Ptr<u32>,
        progress: Ptr<Progress>,
        /// For each tile, whether its output is written. Starts as zero.
        is_done: Ptr<u32>,
        error: Ptr<u64>,
        page_count: u32,
        tile_count: u32,
        /// The consecutive tiles that a block takes at a time.
        turn_tiles: u32,
    }
}

pub(super) const EXECUTE: Header = source!("execute.cuh");

/// How far back a format's usual writers let matches reach, which decides how blocks share a page.
/// Pages from other writers are slower, and as right.
#[derive(Clone, Copy)]
pub(super) enum Reach {
    /// Never across a multiple of 64 KiB. Each block takes one such span, and waits for no other.
    Span,
    /// Anywhere. A few blocks take tiles in turn, and prepare theirs while the one before finishes.
    Page,
}

impl Reach {
    fn turn_tiles(self) -> u32 {
        match self {
            Self::Span => (64 << 10) / TILE,
            Self::Page => 1,
        }
    }

    fn team_size(self, tiles: u32) -> u32 {
        match self {
            Self::Span => tiles.div_ceil(self.turn_tiles()),
            // More would only wait, and keep other work off the card.
            Self::Page => tiles.div_ceil(16).min(8),
        }
    }
}

pub(super) struct Execution {
    pub(super) batch: Batch,
    blocks: usize,
}

impl Execution {
    pub(super) fn try_new(
        stream: &Stream,
        pages: &[Compressed],
        reach: Reach,
        error: Ptr<u64>,
    ) -> Result<Self> {
        let mut first_tiles = Vec::with_capacity(pages.len());
        let mut tile_count = 0;
        // Large pages start first, so that the launch ends on small ones.
        let mut by_size: [Vec<u32>; 4] = Default::default();
        for (index, page) in (0..).zip(pages) {
            let tiles = page.output_len.div_ceil(TILE);
            first_tiles.push(tile_count);
            tile_count += tiles;
            let class = [128, 32, 4].iter().filter(|&&least| tiles < least).count();
            by_size[class].extend(repeat_n(index, reach.team_size(tiles) as usize));
        }
        let teams = by_size.concat();
        let state = pages.len() * size_of::<Progress>() + tile_count as usize * size_of::<u32>();
        let progress: Ptr<Progress> = stream.ptr(&stream.alloc_zeroed(state)?);
        let batch = Batch {
            pages: stream.table(pages)?,
            first_tiles: stream.table(&first_tiles)?,
            teams: stream.table(&teams)?,
            progress,
            is_done: progress.offset(pages.len()).cast(),
            error,
            page_count: pages.len() as u32,
            tile_count,
            turn_tiles: reach.turn_tiles(),
        };
        Ok(Self {
            batch,
            blocks: teams.len(),
        })
    }

    /// Room for a codec's plan of each tile.
    pub(super) fn plans<T>(&self, stream: &Stream) -> Result<Ptr<T>> {
        scratch(stream, self.batch.tile_count as usize)
    }

    pub(super) fn plan_grid(&self) -> Grid {
        Grid::warps(self.batch.tile_count as usize, PLAN_THREADS)
    }

    pub(super) fn execute_grid(&self) -> Grid {
        Grid::new(self.blocks, EXECUTE_THREADS)
    }
}

/// Room for `count` values, which the stream holds.
pub(super) fn scratch<T>(stream: &Stream, count: usize) -> Result<Ptr<T>> {
    Ok(stream.ptr(&stream.alloc(count * size_of::<T>())?))
}
