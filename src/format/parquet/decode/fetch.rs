//! Puts the pages that hold some rows on the device, as they are in the file.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::{DataFusionError, Result};
use itertools::Itertools;
use parquet::basic::Compression;

use super::header::PageKind;
use super::locate::{Chunk, LocatedSelection, PageRows, StoredPage};
use super::on_host;
use crate::array::DeviceBatch;
use crate::compute::codec::Codec;
use crate::device::{Arena, DeviceBuffer, Stream};
use crate::format::OnDevice;
use crate::format::errors::in_file;
use crate::format::parquet::Parquet;
use crate::format::parquet::selection::overlaps;

/// The rows of one output batch.
pub type Piece = crate::format::Piece<Parquet>;

/// The pages of some pieces, in device memory.
pub struct Fetched {
    pub(super) pieces: Vec<Piece>,
    pub(super) input: DeviceBuffer,
    /// Piece by piece, each leaf's chunks.
    pub(super) leaves: Vec<Vec<FetchedChunk>>,
}

pub(super) struct FetchedChunk {
    pub(super) piece: usize,
    /// In its piece's located chunks.
    pub(super) chunk: usize,
    /// What is left for the device to undo.
    pub(super) codec: Option<Codec>,
    /// The dictionary first.
    pub(super) pages: Vec<FetchedPage>,
}

pub(super) struct FetchedPage {
    pub(super) stored: StoredPage,
    /// In the input.
    pub(super) body: Range<usize>,
    pub(super) starts_row: bool,
    /// See `Page::bounds`. Empty when the whole page is selected.
    pub(super) bounds: Vec<u32>,
}

/// What fills one part of the input.
enum Content {
    File { piece: usize, offset: u64 },
    Inflated(Bytes),
}

impl Fetched {
    /// Enqueues the transfer on `stream`.
    pub fn fetch(stream: &Stream, pieces: Vec<Piece>) -> Result<Self> {
        let located = pieces.iter().map(|it| Arc::clone(&it.located));
        let located = located.collect_vec();
        let fetched = Self::fetch_unchecked(stream, pieces);
        for file in located {
            file.source.check(&file.selection.object)?;
        }
        fetched
    }

    fn fetch_unchecked(stream: &Stream, pieces: Vec<Piece>) -> Result<Self> {
        let mut chunks = choose_chunks(stream, &pieces)?;
        let mut inflated = inflate_on_host(stream, &pieces, &chunks)?.into_iter();

        let (mut arena, mut places, mut contents) = (Arena::default(), Vec::new(), Vec::new());
        for chunk in &mut chunks {
            if is_inflated_on_host(&pieces, chunk) {
                for (page, bytes) in chunk.pages.iter_mut().zip(&mut inflated) {
                    page.body = arena.reserve(bytes.len());
                    places.push(page.body.clone());
                    contents.push(Content::Inflated(bytes));
                }
                continue;
            }
            // Neighbours are copied as one, with the headers between them.
            for pages in chunk
                .pages
                .chunk_by_mut(|a, b| a.stored.body().end == b.stored.offset)
            {
                let offset = pages[0].stored.body().start;
                let place =
                    arena.reserve((pages[pages.len() - 1].stored.body().end - offset) as usize);
                for page in pages {
                    let at = |position: u64| place.start + (position - offset) as usize;
                    page.body = at(page.stored.body().start)..at(page.stored.body().end);
                }
                places.push(place);
                contents.push(Content::File {
                    piece: chunk.piece,
                    offset,
                });
            }
        }

        let input = stream.alloc(arena.size())?;
        stream.fill(&input, &places, |part, within, room| {
            match &contents[part] {
                Content::File { piece, offset } => {
                    let located = &pieces[*piece].located;
                    let read = located.source.read(offset + within as u64, room);
                    read.map_err(|error| in_file(&located.selection.object, error))
                }
                Content::Inflated(bytes) => {
                    room.copy_from_slice(&bytes[within..][..room.len()]);
                    Ok(())
                }
            }
        })?;

        let counts = pieces
            .iter()
            .map(|piece| piece.located.columns.leaves.len());
        let first_leaves = counts.scan(0, |end, count| Some(std::mem::replace(end, *end + count)));
        let first_leaves = first_leaves.collect_vec();
        let leaf_count = pieces
            .iter()
            .map(|piece| piece.located.columns.leaves.len())
            .sum();
        let mut leaves = std::iter::repeat_with(Vec::new)
            .take(leaf_count)
            .collect_vec();
        for chunk in chunks {
            leaves[first_leaves[chunk.piece] + chunk.located(&pieces).1.leaf].push(chunk);
        }
        Ok(Self {
            pieces,
            input,
            leaves,
        })
    }
}

impl OnDevice for Fetched {
    fn bytes(&self) -> usize {
        self.input.len()
    }

    fn pages(&self) -> usize {
        let pages = self.leaves.iter().flatten().flat_map(|chunk| &chunk.pages);
        pages
            .filter(|page| page.stored.header.kind != PageKind::Dictionary)
            .count()
    }

    fn decode(&self, stream: &Stream, most_bytes: usize) -> Result<Vec<DeviceBatch>> {
        Fetched::decode(self, stream, most_bytes)
    }
}

impl FetchedChunk {
    pub(super) fn located<'a>(&self, pieces: &'a [Piece]) -> (&'a LocatedSelection, &'a Chunk) {
        let located = &pieces[self.piece].located;
        (located, &located.chunks[self.chunk])
    }

    pub(super) fn in_page(
        &self,
        pieces: &[Piece],
        page: &FetchedPage,
        error: DataFusionError,
    ) -> DataFusionError {
        let (located, chunk) = self.located(pieces);
        located.in_page(chunk, &page.stored, error)
    }
}

fn is_inflated_on_host(pieces: &[Piece], chunk: &FetchedChunk) -> bool {
    let (located, stored) = chunk.located(pieces);
    chunk.codec.is_none() && located.metadata(stored).compression() != Compression::UNCOMPRESSED
}

/// The bodies of the pages in codecs that the device lacks, in order.
fn inflate_on_host(
    stream: &Stream,
    pieces: &[Piece],
    chunks: &[FetchedChunk],
) -> Result<Vec<Bytes>> {
    let chunks = chunks
        .iter()
        .filter(|chunk| is_inflated_on_host(pieces, chunk));
    let pages = chunks.flat_map(|chunk| chunk.pages.iter().map(move |page| (chunk, page)));
    stream.map_in_parallel(&pages.collect_vec(), |(chunk, page)| {
        let (located, stored) = chunk.located(pieces);
        let inflated = on_host::inflate(&located.source, located.metadata(stored), &page.stored);
        inflated.map_err(|error| chunk.in_page(pieces, page, error))
    })
}

/// The chunks of each piece's row groups, cut down to the pages with selected rows.
fn choose_chunks(stream: &Stream, pieces: &[Piece]) -> Result<Vec<FetchedChunk>> {
    let mut wanted = Vec::new();
    for (index, piece) in pieces.iter().enumerate() {
        let leaves = piece.located.columns.leaves.len();
        let mut located_groups = piece.located.selection.row_groups.iter().enumerate();
        for group in &piece.selection.row_groups {
            let selected = group
                .rows
                .as_ref()
                .map(|_| Arc::new(piece.selection.row_ranges(group)));
            let found = located_groups.find(|(_, located)| located.index == group.index);
            let chunks = found
                .into_iter()
                .flat_map(|(at, _)| at * leaves..(at + 1) * leaves);
            wanted.extend(chunks.map(|chunk| (index, chunk, selected.clone())));
        }
    }
    let choose = |(piece, chunk, selected): &(usize, usize, Option<Arc<Vec<_>>>)| {
        let located = &pieces[*piece].located;
        let stored = &located.chunks[*chunk];
        Ok(FetchedChunk {
            piece: *piece,
            chunk: *chunk,
            codec: match located.metadata(stored).compression() {
                Compression::SNAPPY => Some(Codec::Snappy),
                Compression::ZSTD(_) => Some(Codec::Zstd),
                Compression::LZ4_RAW => Some(Codec::Lz4Block),
                _ => None,
            },
            pages: choose_pages(located, stored, selected.as_deref().map(Vec::as_slice))?,
        })
    };
    match wanted.iter().any(|(_, _, selected)| selected.is_some()) {
        true => stream.map_in_parallel(&wanted, choose),
        false => wanted.iter().map(choose).collect(),
    }
}

fn choose_pages(
    located: &LocatedSelection,
    chunk: &Chunk,
    selected: Option<&[Range<usize>]>,
) -> Result<Vec<FetchedPage>> {
    let whole = |stored: &StoredPage| FetchedPage {
        stored: *stored,
        body: 0..0,
        starts_row: stored.number == 0,
        bounds: Vec::new(),
    };
    let mut pages = chunk.dictionary.iter().map(whole).collect_vec();
    let Some(selected) = selected else {
        pages.extend(chunk.pages.iter().map(whole));
        return Ok(pages);
    };
    for (stored, rows) in chunk.pages.iter().zip(located.page_rows(chunk)?) {
        let PageRows {
            started,
            continues_row,
        } = rows;
        let touched = started.start.saturating_sub((*continues_row).into())..started.end;
        if !overlaps(selected, &touched) {
            continue;
        }
        let first = selected.partition_point(|range| range.end <= touched.start);
        let within = selected[first..]
            .iter()
            .take_while(|range| range.start < touched.end);
        let bounds = within.flat_map(|range| [range.start, range.end]);
        let in_page = |row: usize| (row.min(started.end) + 1).saturating_sub(started.start) as u32;
        let is_whole = selected[first].start <= touched.start && selected[first].end >= touched.end;
        pages.push(FetchedPage {
            starts_row: stored.number == 0 || !continues_row,
            bounds: if is_whole {
                Vec::new()
            } else {
                bounds.map(in_page).collect()
            },
            ..whole(stored)
        });
    }
    Ok(pages)
}
