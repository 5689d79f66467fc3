//! What the host tells the decoding kernels, and what they tell one another.
//!
//! A page holds *entries*: one for each value, null or empty list. Its entries are cut into tiles,
//! and a tile is the work of one warp.

use crate::device::{Ptr, shared};

shared! {
    TABLES = "parquet_tables.cuh";

    /// The entries in a tile: 32 for each lane.
    pub(super) const TILE: u32 = 1024;
    pub(super) const TILE_THREADS: u32 = 256;
    pub(super) const OPEN_THREADS: u32 = 128;
    pub(super) const SCAN_THREADS: u32 = 512;
    pub(super) const DELTA_THREADS: u32 = 256;
    /// The bytes of plain strings that one warp searches for their starts.
    pub(super) const TEXT_TILE: u32 = 4096;
    /// Views address 2 GiB, so text is seen through overlapping windows that start this far apart.
    /// No page is longer.
    pub(super) const WINDOW_STRIDE: usize = 1 << 30;

    /// Counts the entries that have a value in the page.
    pub(super) const STORED: u32 = 0;
    /// Counts those of them that are in selected rows.
    pub(super) const VALID: u32 = 1;
    /// Counts the entries that start a row.
    pub(super) const ROWS: u32 = 2;
    /// `SLOTS + depth` counts the selected slots of the arrays that lie within `depth` lists.
    pub(super) const SLOTS: u32 = 3;

    pub(super) enum Encoding: u8 {
        Plain,
        Dictionary,
        /// Booleans only.
        Rle,
        Delta,
        DeltaLength,
        DeltaPrefix,
        StreamSplit,
    }

    pub(super) enum LevelFormat: u8 {
        /// Runs behind their length, at the start of a version 1 page.
        Prefixed,
        /// The legacy form: packed bits without run headers, at the start of a version 1 page.
        Packed,
        /// Runs that are kept apart from the values, in a version 2 page.
        Apart,
    }

    /// How a stored value becomes Arrow's.
    pub(super) enum Conversion: u8 {
        /// The column is all null, and has no values buffer.
        Nothing,
        Bit,
        /// Cut or sign-extended to the output's width.
        LittleEndian,
        /// The same, from a decimal's bytes.
        BigEndian,
        /// A copy, of a width that no integer has.
        Bytes,
        DaysToMillis,
        Int96,
        View,
        /// A view of bytes that must be UTF-8.
        TextView,
    }

    pub(super) enum Fault: u32 {
        LevelsCutShort,
        LevelTooHigh,
        StartsInsideRow,
        ParentsDisagree,
        ListSize,
        BitWidth,
        ValuesCutShort,
        DictionaryIndex,
        DeltaHeader,
        StringLength,
        DecimalLength,
        Utf8,
        TooMuchText,
    }

    /// One leaf column of one output batch.
    pub(super) struct Leaf {
        /// For each depth, the least definition level that makes a slot there.
        slot_levels: Ptr<u8>,
        first_tile: u32,
        tiles: u32,
        /// Zero for byte arrays and booleans.
        stored_width: u32,
        width: u32,
        /// The nanoseconds in the unit of an INT96, or the bytes to skip in an interval.
        parameter: u32,
        max_repetition: u8,
        max_definition: u8,
        conversion: Conversion,
        is_byte_array: bool,
    }

    pub(super) struct Page {
        /// Decompressed.
        data: Ptr<u8>,
        /// The levels of `LevelFormat::Apart`.
        levels: Ptr<u8>,
        /// For a dictionary page and the pages that index it, its converted values. For other
        /// encodings, room for string starts or plain values.
        scratch: Ptr<u8>,
        /// A dictionary page's room for string starts.
        dictionary_starts: Ptr<u32>,
        /// Where selection starts and stops in turn, as rows counted from the first that starts in
        /// the page, plus one. Null when the whole page is selected.
        bounds: Ptr<u32>,
        bound_count: u32,
        size: u32,
        repetition_size: u32,
        definition_size: u32,
        entries: u32,
        dictionary_entries: u32,
        leaf: u32,
        first_tile: u32,
        first_text_tile: u32,
        text_tiles: u32,
        encoding: Encoding,
        repetition_format: LevelFormat,
        definition_format: LevelFormat,
        is_dictionary: bool,
        starts_row: bool,
    }

    /// A stream of the hybrid of repeated and bit-packed runs.
    pub(super) struct Runs {
        /// Null for levels that are the same throughout the page.
        bytes: Ptr<u8>,
        size: u32,
        width: u8,
        has_headers: bool,
    }

    /// What the kernels have found out about a page.
    pub(super) struct OpenPage {
        repetition: Runs,
        definition: Runs,
        /// The values, which are runs only if the encoding says so.
        values: Runs,
        /// How many values can be read.
        available: u32,
        /// For `DeltaPrefix`, the place of the page's strings in `Batch::rebuilt`.
        rebuilt_at: usize,
    }

    /// The run that holds the first value of a tile.
    pub(super) struct Checkpoint {
        offset: u32,
        first_value: u32,
    }

    pub(super) struct TileIndex {
        repetition: Checkpoint,
        definition: Checkpoint,
        /// For the page's stored values, 1,024 at a time: nulls make these lag behind the entries.
        values: Checkpoint,
        page: u32,
        /// Every entry is a selected value, and the tile has no masks.
        is_full: bool,
    }

    /// One bit for each of 32 entries.
    pub(super) struct Masks {
        slots: u32,
        stored: u32,
    }

    /// The chain of length prefixes through a text tile.
    pub(super) struct TextTile {
        page: u32,
        entry: u32,
        exit: u32,
        /// The starts in the tile and, once the page is stitched, those before it.
        starts: u32,
    }

    /// A list or struct above a leaf.
    pub(super) struct Parent {
        /// Null for a struct.
        offsets: Ptr<u8>,
        /// Null when no slot can be.
        validity: Ptr<u32>,
        /// The length of each valid list, if `is_fixed`.
        list_size: u32,
        is_fixed: bool,
        depth: u8,
        valid_level: u8,
        offset_width: u8,
    }

    /// Where a leaf's array goes.
    pub(super) struct Output {
        values: Ptr<u8>,
        /// Null when no value is.
        validity: Ptr<u32>,
        /// The lists and structs above the leaf, outermost first.
        parents: Ptr<Parent>,
        parent_count: u32,
        /// An earlier leaf makes this many of them, and this one must agree.
        shared_parents: u32,
        /// The shared parents, or all if a list has a fixed size.
        checked_parents: u32,
    }

    /// A data buffer of the batch's views.
    pub(super) struct Window {
        start: Ptr<u8>,
        size: usize,
    }

    /// The argument of every kernel.
    pub(super) struct Batch {
        leaves: Ptr<Leaf>,
        pages: Ptr<Page>,
        open_pages: Ptr<OpenPage>,
        /// The data pages' tiles, then the dictionary pages'.
        tiles: Ptr<TileIndex>,
        masks: Ptr<Masks>,
        /// Counter-major: each data tile's counts and, after the scan, those before it in its leaf.
        counts: Ptr<u32>,
        /// Leaf-major.
        totals: Ptr<u32>,
        text_tiles: Ptr<TextTile>,
        /// One bit for each byte of each text tile: whether a length prefix starts there.
        text_marks: Ptr<u32>,
        outputs: Ptr<Output>,
        windows: Ptr<Window>,
        rebuilt: Ptr<u8>,
        rebuilt_size: Ptr<usize>,
        error: Ptr<u64>,
        page_count: u32,
        data_tiles: u32,
        /// The tiles that this launch covers.
        first_tile: u32,
        end_tile: u32,
        text_tile_count: u32,
        counters: u32,
        window_count: u32,
        /// Whether `ROWS` is scanned, as a selection from nested pages needs.
        knows_rows: bool,
    }
}

impl Fault {
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::LevelsCutShort => "its levels are cut short",
            Self::LevelTooHigh => "a level is higher than the schema allows",
            Self::StartsInsideRow => "it starts in the middle of a row",
            Self::ParentsDisagree => {
                "its levels disagree with those of an earlier column in its struct"
            }
            Self::ListSize => "a list of fixed size has another length",
            Self::BitWidth => "a bit width is too large",
            Self::ValuesCutShort => "it has too few values, or a length runs past its end",
            Self::DictionaryIndex => "a dictionary index is out of range",
            Self::DeltaHeader => "a header of its delta encoding is invalid",
            Self::StringLength => "the length of a string or a prefix is invalid",
            Self::DecimalLength => "a decimal is longer than its type",
            Self::Utf8 => "a string is not valid UTF-8",
            Self::TooMuchText => "its strings come to more than 1 GiB",
        }
    }
}
