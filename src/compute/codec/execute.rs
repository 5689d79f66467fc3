//! What all codecs share on the host: cutting the pages' output into tiles, and giving each page a
//! team of blocks to execute them.

use std::iter::repeat_n;

use datafusion::common::Result;

use super::{CODEC_TABLES, Compressed};
use crate::device::{Grid, Header, Module, Ptr, Stream, shared, source};

shared! {
    EXECUTE_TABLES = "execute_tables.cuh" includes "codec_tables.cuh";
    /// The bytes of output that a block resolves at once.
    const TILE: u32 = 8192;

    const PLAN_THREADS: u32 = 128;
    const COPY_THREADS: u32 = 256;
    const EXECUTE_THREADS: u32 = 256;
    const SETTLE_THREADS: u32 = 1024;

    /// How many tiles come before a page's: of all, and of those in deferred pages.
    pub(super) struct Firsts {
        tile: u32,
        deferred_tile: u32,
    }

    /// A page's state on the device, which starts as zero.
    pub(super) struct Progress {
        /// The number of turns that its team has taken.
        turns: u32,
        is_faulty: bool,
        /// Whether planning left any tile to execute.
        has_work: bool,
    }

    /// What one block of the executor works on.
    pub(super) struct Member {
        page: u32,
        /// The consecutive tiles that it takes at a time.
        turn_tiles: u32,
    }

    pub(super) struct TileCopy {
        from: Ptr<u8>,
        to: Ptr<u8>,
        /// Zero if the tile is executed instead.
        len: u32,
    }

    pub(super) struct Batch {
        pages: Ptr<Compressed>,
        /// For each page, and once more for the end.
        firsts: Ptr<Firsts>,
        members: Ptr<Member>,
        progress: Ptr<Progress>,
        /// For each tile, whether its output is written. Starts as zero.
        is_done: Ptr<u32>,
        copies: Ptr<TileCopy>,
        /// One for each byte of the deferred tiles.
        symbols: Ptr<i32>,
        error: Ptr<u64>,
        page_count: u32,
        tile_count: u32,
    }
}

pub(super) const TILES: Header = source!("tiles.cuh");
pub(super) const EXECUTE: Header = source!("execute.cuh");

pub(crate) static TILES_MODULE: Module = Module {
    source: source!("tiles.cu"),
    headers: &[CODEC_TABLES, EXECUTE_TABLES, TILES],
};

/// Above this size, a page whose tiles wait for one another would hold up its batch.
const LARGEST_CHAINED_PAGE: u32 = 4 << 20;
/// The output that one call defers, at 4 bytes of scratch each. Pages beyond it are only slower.
const MOST_DEFERRED: u32 = 256 << 20;

/// How far back a format's usual writers let matches reach, which decides how blocks share a page.
/// Pages from other writers are slower, and as right.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    /// Never across a multiple of 64 KiB. Each block takes one such span, and waits for no other.
    Span,
    /// Anywhere. A few blocks take tiles in turn, and prepare theirs while the one before finishes.
    Page,
}

/// The blocks that share a page.
struct Team {
    size: u32,
    turn_tiles: u32,
}

impl Team {
    /// A block's share of a page that is deferred or chained.
    const SHARE_TILES: u32 = (384 << 10) / TILE;

    fn independent(tiles: u32, turn_tiles: u32) -> Self {
        Self {
            size: tiles.div_ceil(turn_tiles),
            turn_tiles,
        }
    }

    fn chained(tiles: u32) -> Self {
        Self {
            // More would only wait, and keep other work off the card.
            size: tiles.div_ceil(Self::SHARE_TILES).min(4),
            turn_tiles: 1,
        }
    }
}

impl Reach {
    fn team(self, tiles: u32, is_deferred: bool) -> Team {
        match self {
            Self::Span => Team::independent(tiles, (64 << 10) / TILE),
            Self::Page if tiles > Team::SHARE_TILES && !is_deferred => Team::chained(tiles),
            Self::Page => Team::independent(tiles, Team::SHARE_TILES),
        }
    }

    /// A page that hardly shrank is mostly copied, with few tiles left to wait.
    fn would_defer(self, page: &Compressed) -> bool {
        self == Self::Page
            && page.output_len > LARGEST_CHAINED_PAGE
            && page.input_len < page.output_len - page.output_len / 64
    }
}

pub(super) struct Execution {
    pub(super) batch: Batch,
    blocks: usize,
    deferred_tiles: usize,
}

impl Execution {
    pub(super) fn try_new(
        stream: &Stream,
        pages: &[Compressed],
        reach: Reach,
        error: Ptr<u64>,
    ) -> Result<Self> {
        let mut firsts = Vec::with_capacity(pages.len() + 1);
        let mut next = Firsts {
            tile: 0,
            deferred_tile: 0,
        };
        // Large pages start first, so that the launch ends on small ones.
        let mut by_size: [Vec<Member>; 4] = Default::default();
        for (index, page) in (0..).zip(pages) {
            let tiles = page.output_len.div_ceil(TILE);
            firsts.push(next);
            next.tile += tiles;
            let is_deferred =
                reach.would_defer(page) && next.deferred_tile + tiles <= MOST_DEFERRED / TILE;
            next.deferred_tile += if is_deferred { tiles } else { 0 };
            let Team { size, turn_tiles } = reach.team(tiles, is_deferred);
            let member = Member {
                page: index,
                turn_tiles,
            };
            let class = [128, 32, 4].iter().filter(|&&least| tiles < least).count();
            by_size[class].extend(repeat_n(member, size as usize));
        }
        firsts.push(next);
        let members = by_size.concat();
        let (tiles, deferred_tiles) = (next.tile as usize, next.deferred_tile as usize);
        let state = pages.len() * size_of::<Progress>() + tiles * size_of::<u32>();
        let progress: Ptr<Progress> = stream.ptr(&stream.alloc_zeroed(state)?);
        let batch = Batch {
            pages: stream.table(pages)?,
            firsts: stream.table(&firsts)?,
            members: stream.table(&members)?,
            progress,
            is_done: progress.offset(pages.len()).cast(),
            copies: scratch(stream, tiles)?,
            symbols: scratch(stream, deferred_tiles * TILE as usize)?,
            error,
            page_count: pages.len() as u32,
            tile_count: next.tile,
        };
        Ok(Self {
            batch,
            blocks: members.len(),
            deferred_tiles,
        })
    }

    /// Room for a codec's plan of each tile.
    pub(super) fn plans<T>(&self, stream: &Stream) -> Result<Ptr<T>> {
        scratch(stream, self.batch.tile_count as usize)
    }

    /// Writes the pages' output, through `codec`'s kernels `plan_tiles` and `execute_tiles`.
    ///
    /// # Safety
    /// Those must take `job`, and the stream must hold all that it points at.
    pub(super) unsafe fn launch(
        &self,
        stream: &Stream,
        codec: &'static Module,
        job: impl Copy,
    ) -> Result<()> {
        let tiles = self.batch.tile_count as usize;
        let plan = Grid::new(tiles.div_ceil(PLAN_THREADS as usize), PLAN_THREADS);
        let copy = Grid::warps(tiles, COPY_THREADS);
        let execute = Grid::new(self.blocks, EXECUTE_THREADS);
        let settle = Grid::new(self.deferred_tiles, SETTLE_THREADS);
        // SAFETY: the caller's promise, and the batch's scratch is sized for its pages.
        unsafe {
            stream.launch(codec.kernel("plan_tiles"), plan, job)?;
            stream.launch(TILES_MODULE.kernel("copy_tiles"), copy, self.batch)?;
            stream.launch(codec.kernel("execute_tiles"), execute, job)?;
            stream.launch(TILES_MODULE.kernel("settle_symbols"), settle, self.batch)
        }
    }
}

/// Room for `count` values, which the stream holds.
pub(super) fn scratch<T>(stream: &Stream, count: usize) -> Result<Ptr<T>> {
    if count == 0 {
        return Ok(Ptr::NULL);
    }
    Ok(stream.ptr(&stream.alloc(count * size_of::<T>())?))
}
