//! Lays out the device's work on a batch: its tables, and the memory that the passes need.

use std::ops::Range;

use datafusion::common::{Result, exec_err, not_impl_err, resources_err};
use parquet::basic::Type as Physical;

use super::columns::LeafColumn;
use super::fetch::{Fetched, FetchedPage};
use super::header::PageKind;
use super::tables::*;
use crate::compute::codec::{Codec, Compressed};
use crate::device::{Arena, Ptr};

/// The memory that a page's parts lie in.
#[derive(Clone, Copy)]
enum Region {
    Input,
    /// Decompressed strings, which views keep alive.
    Text,
    /// What is dropped with the batch's tables.
    Scratch,
}

/// Until the regions are allocated, pointers into them are offsets.
struct Unplaced {
    data: Region,
    codec: Option<Codec>,
    input_size: u32,
    bounds: Option<usize>,
}

#[derive(Default)]
pub(super) struct Plan {
    pub(super) leaves: Vec<Leaf>,
    pub(super) pages: Vec<Page>,
    unplaced: Vec<Unplaced>,
    /// The pages' bounds, then the leaves' slot levels.
    pub(super) bounds: Vec<u32>,
    pub(super) slot_levels: Vec<u8>,
    pub(super) text: Arena,
    pub(super) scratch: Arena,
    pub(super) data_tiles: u32,
    pub(super) dictionary_tiles: u32,
    pub(super) text_tiles: u32,
    pub(super) deepest: u8,
    /// One bit for each [`Encoding`] in use.
    encodings: u32,
    pub(super) selects_nested_rows: bool,
    pub(super) has_text_in_input: bool,
}

/// The addresses of the regions and of the small tables.
pub(super) struct Places {
    pub(super) input: Ptr<u8>,
    pub(super) text: Ptr<u8>,
    pub(super) scratch: Ptr<u8>,
    pub(super) bounds: Ptr<u32>,
    pub(super) slot_levels: Ptr<u8>,
}

/// Positions within a leaf are 32-bit, and so are its offsets.
const MOST_ENTRIES: usize = i32::MAX as usize;

impl Plan {
    pub(super) fn try_new(fetched: &Fetched) -> Result<Self> {
        let mut plan = Self::default();
        let page_count = fetched
            .leaves
            .iter()
            .flatten()
            .map(|chunk| chunk.pages.len())
            .sum();
        plan.pages.reserve(page_count);
        plan.unplaced.reserve(page_count);
        let columns = fetched
            .pieces
            .iter()
            .flat_map(|piece| &piece.located.columns.leaves);
        for (column, chunks) in columns.zip(&fetched.leaves) {
            let (first_tile, mut entries) = (plan.data_tiles, 0);
            for chunk in chunks {
                let mut dictionary = None;
                for page in &chunk.pages {
                    let added = plan.add_page(column, chunk.codec, page, &mut dictionary);
                    entries += added.map_err(|e| chunk.in_page(&fetched.pieces, page, e))?;
                    if entries > MOST_ENTRIES || plan.data_tiles as usize > MOST_ENTRIES / 2 {
                        return resources_err!("a batch has too many values");
                    }
                }
            }
            plan.add_leaf(column, first_tile..plan.data_tiles);
        }
        Ok(plan)
    }

    pub(super) fn uses(&self, encoding: Encoding) -> bool {
        self.encodings >> encoding as u8 & 1 == 1
    }

    fn add_leaf(&mut self, column: &LeafColumn, tiles: Range<u32>) {
        let max_repetition = column.descriptor.max_rep_level() as u8;
        self.deepest = self.deepest.max(max_repetition);
        self.leaves.push(Leaf {
            slot_levels: Ptr::NULL.offset(self.slot_levels.len()),
            first_tile: tiles.start,
            tiles: tiles.end - tiles.start,
            stored_width: column.stored_width as u32,
            width: column.width as u32,
            parameter: column.parameter,
            max_repetition,
            max_definition: column.descriptor.max_def_level() as u8,
            conversion: column.conversion,
            is_byte_array: column.descriptor.physical_type() == Physical::BYTE_ARRAY,
        });
        self.slot_levels.extend(&column.slot_levels);
    }

    /// Returns the entries that the page adds to its leaf.
    fn add_page(
        &mut self,
        column: &LeafColumn,
        codec: Option<Codec>,
        fetched: &FetchedPage,
        dictionary: &mut Option<(Ptr<u8>, u32)>,
    ) -> Result<usize> {
        let header = &fetched.stored.header;
        let (is_dictionary, entries) =
            (header.kind == PageKind::Dictionary, header.entries as usize);
        let (formats, level_sizes, codec) = match header.kind {
            PageKind::V1(formats) => (formats, [0; 2], codec),
            PageKind::V2 {
                level_sizes,
                is_compressed,
            } => (
                [LevelFormat::Apart; 2],
                level_sizes,
                codec.filter(|_| is_compressed),
            ),
            _ => ([LevelFormat::Apart; 2], [0; 2], codec),
        };
        let levels = header.levels_size() as usize;
        let input_size = fetched.body.len() - levels;
        let size = codec.map_or(input_size, |_| header.plain_size as usize - levels);
        if size.max(fetched.body.len()) > WINDOW_STRIDE {
            return not_impl_err!("a page of more than 1 GiB");
        }
        let codec = codec.filter(|_| size > 0);
        check_encoding(column, header.encoding, is_dictionary)?;
        self.encodings |= 1 << header.encoding as u8;

        let is_byte_array = column.descriptor.physical_type() == Physical::BYTE_ARRAY;
        let is_viewed = matches!(column.conversion, Conversion::View | Conversion::TextView)
            && matches!(header.encoding, Encoding::Plain | Encoding::DeltaLength);
        let (region, data) = match codec {
            None => (Region::Input, fetched.body.start + levels),
            Some(_) if is_viewed => (Region::Text, self.text.reserve(size).start),
            Some(_) => (Region::Scratch, self.scratch.reserve(size).start),
        };
        self.has_text_in_input |= is_viewed && codec.is_none();

        let has_plain_text = is_byte_array && header.encoding == Encoding::Plain;
        let most_plain_values = size
            / if is_byte_array {
                4
            } else {
                column.stored_width.max(1)
            };
        let scratch_size = match header.encoding {
            Encoding::Plain if is_byte_array => (entries.min(most_plain_values) + 1) * 4,
            Encoding::Plain | Encoding::Dictionary | Encoding::Rle => 0,
            Encoding::Delta => entries * column.stored_width,
            Encoding::DeltaLength => (entries + 1) * 4,
            Encoding::DeltaPrefix => (3 * entries + 2 + entries.div_ceil(TILE as usize)) * 4,
            Encoding::StreamSplit => size,
        };
        let own_scratch = Ptr::NULL.offset(self.scratch.reserve(scratch_size).start);
        if is_dictionary {
            if entries > most_plain_values {
                return exec_err!("it is too short for its {entries} values");
            }
            let values = self.scratch.reserve(entries * column.width).start;
            *dictionary = Some((Ptr::NULL.offset(values), header.entries));
        }
        let (scratch, dictionary_entries) = match *dictionary {
            Some(values) if is_dictionary || header.encoding == Encoding::Dictionary => values,
            _ => (own_scratch, 0),
        };

        let tiles = if is_dictionary {
            &mut self.dictionary_tiles
        } else {
            &mut self.data_tiles
        };
        let first_tile = std::mem::replace(tiles, *tiles + header.entries.div_ceil(TILE));
        // The chain's end is marked too, and the tiles start up to 15 bytes early.
        let text_tiles = if has_plain_text {
            (size as u32 + 15) / TEXT_TILE + 1
        } else {
            0
        };
        self.pages.push(Page {
            data: Ptr::NULL.offset(data),
            levels: Ptr::NULL.offset(fetched.body.start),
            scratch,
            dictionary_starts: own_scratch.cast(),
            bounds: Ptr::NULL,
            bound_count: fetched.bounds.len() as u32,
            size: size as u32,
            repetition_size: level_sizes[0],
            definition_size: level_sizes[1],
            entries: header.entries,
            dictionary_entries,
            leaf: self.leaves.len() as u32,
            first_tile,
            first_text_tile: self.text_tiles,
            text_tiles,
            encoding: header.encoding,
            repetition_format: formats[0],
            definition_format: formats[1],
            is_dictionary,
            starts_row: fetched.starts_row,
        });
        self.text_tiles += text_tiles;
        let bounds = (!fetched.bounds.is_empty()).then_some(self.bounds.len());
        self.selects_nested_rows |= bounds.is_some() && column.slot_levels.len() > 1;
        self.bounds.extend(&fetched.bounds);
        self.unplaced.push(Unplaced {
            data: region,
            codec,
            input_size: input_size as u32,
            bounds,
        });
        Ok(if is_dictionary { 0 } else { entries })
    }

    /// Makes the tables' offsets addresses, and returns the pages of each codec.
    pub(super) fn place(&mut self, places: &Places) -> Vec<(Codec, Vec<Compressed>)> {
        let mut codecs: Vec<(Codec, Vec<Compressed>)> = Vec::new();
        for leaf in &mut self.leaves {
            leaf.slot_levels = leaf.slot_levels.within(places.slot_levels);
        }
        for (index, (page, unplaced)) in self.pages.iter_mut().zip(&self.unplaced).enumerate() {
            page.data = page.data.within(match unplaced.data {
                Region::Input => places.input,
                Region::Text => places.text,
                Region::Scratch => places.scratch,
            });
            page.levels = page.levels.within(places.input);
            page.scratch = page.scratch.within(places.scratch);
            page.dictionary_starts = page.dictionary_starts.within(places.scratch);
            page.bounds = unplaced
                .bounds
                .map_or(Ptr::NULL, |first| places.bounds.offset(first));
            page.first_tile += if page.is_dictionary {
                self.data_tiles
            } else {
                0
            };

            let Some(codec) = unplaced.codec else {
                continue;
            };
            let compressed = Compressed {
                input: page
                    .levels
                    .offset((page.repetition_size + page.definition_size) as usize),
                output: page.data,
                input_len: unplaced.input_size,
                output_len: page.size,
                item: index as u32,
            };
            match codecs.iter_mut().find(|(known, _)| *known == codec) {
                Some((_, pages)) => pages.push(compressed),
                None => codecs.push((codec, vec![compressed])),
            }
        }
        codecs
    }
}

fn check_encoding(column: &LeafColumn, encoding: Encoding, is_dictionary: bool) -> Result<()> {
    let physical = column.descriptor.physical_type();
    let fits = match (encoding, physical) {
        (Encoding::Plain, Physical::BOOLEAN) if is_dictionary => false,
        (Encoding::Plain, _) => true,
        (Encoding::Rle, _) => physical == Physical::BOOLEAN,
        (Encoding::Dictionary, _) => physical != Physical::BOOLEAN,
        (Encoding::Delta, _) => matches!(physical, Physical::INT32 | Physical::INT64),
        (Encoding::DeltaLength, _) => physical == Physical::BYTE_ARRAY,
        (Encoding::DeltaPrefix, _) => {
            matches!(
                physical,
                Physical::BYTE_ARRAY | Physical::FIXED_LEN_BYTE_ARRAY
            )
        }
        (Encoding::StreamSplit, _) => column.stored_width > 0,
    };
    match fits {
        true => Ok(()),
        false => not_impl_err!("{physical} values in the encoding {encoding:?}"),
    }
}
