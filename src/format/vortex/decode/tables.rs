//! What the host tells the kernels.

use crate::device::{Ptr, shared};

shared! {
    TABLES = "vortex_tables.cuh";
    pub const THREADS: u32 = 256;
    /// The rows that one warp takes through a cascade.
    pub const CASCADE_TILE: u32 = 1024;
    /// The strings that one warp makes views of.
    pub const TEXT_TILE: u32 = 128;
    /// FastLanes packs this many values together.
    pub const BLOCK_VALUES: u32 = 1024;
    /// Which of a column's buffers a view points into.
    pub const EXPANDED_BUFFER: u32 = 0;
    pub const INPUT_BUFFER: u32 = 1;

    /// One of a round's allocations.
    pub enum Space: u32 {
        Nowhere,
        /// The segments, as they are in the file.
        Input,
        /// Values that the host took from metadata.
        Literals,
        Scratch,
        Output,
        /// Starts as zeros.
        Bitmaps,
    }

    /// An address, as known before anything is allocated.
    pub struct Place {
        space: Space,
        offset: u32,
    }

    /// Decoded values that can be read in any order.
    pub struct Table {
        values: Place,
        validity: Place,
        count: u32,
        /// In bytes, and zero for bits.
        width: u32,
    }

    /// What a step does to a row's value. Values wider than 8 bytes go by their address, and of
    /// narrower ones only the low bytes count. A row's position is its number plus `Step::offset`.
    pub enum Action: u32 {
        /// Starts from `table` at the position.
        Load,
        /// Starts from `bits` bits, packed by FastLanes into the words of `table`.
        Unpack,
        /// Starts from `a + position * b`.
        Sequence,
        /// Starts from the number of entries of `index` that are at most the position.
        FindRun,
        /// Starts from a list's first and last item, from the offsets in `index` and any sizes in
        /// `table`. Its chunk has `a` items, which follow `b` others.
        Span,
        Add,
        /// Fills the top `bits` bits with zeros.
        ZeroExtend,
        SignExtend,
        ZigZag,
        /// Makes it a float, and multiplies that by the floats `a` and `b`.
        Alp32,
        Alp64,
        /// Adds the entry of `index` for the position's block, less the first.
        AddBlockStart,
        /// Replaces it by that entry of `table`.
        LookUp,
        /// Where `index` holds the position, takes that entry of `table`.
        Patch,
        /// The same, with the entry's validity.
        Replace,
        /// Makes it null unless its bit is set in `table`.
        Mask,
        MakeNull,
        /// Sets it aside.
        Hold,
        /// Adds `a` times what was set aside.
        AddHeld,
    }

    pub struct Step {
        action: Action,
        bits: u32,
        offset: u32,
        a: u64,
        b: u64,
        table: Table,
        /// Of 32-bit integers.
        index: Table,
    }

    /// Some rows of one chunk, and where they go.
    pub struct Rows {
        /// The first of its warps or blocks in the launch.
        first_worker: u32,
        first: u32,
        count: u32,
        first_output: u32,
        /// The segment to blame for a fault.
        item: u32,
    }

    pub struct CascadeTask {
        rows: Rows,
        first_step: u32,
        steps: u32,
        /// The width of the values whose addresses the steps leave, or zero.
        addressed_width: u32,
        to: Table,
    }

    pub enum TextKind: u32 {
        Views,
        Offsets,
        Fsst,
        OnPair,
    }

    pub struct TextTask {
        rows: Rows,
        kind: TextKind,
        is_utf8: bool,
        views: Place,
        validity: Place,
        /// The strings' bytes, or the symbols'.
        bytes: Table,
        /// The stored views, or the symbols' numbers.
        codes: Table,
        /// Where each row starts among the bytes or codes.
        offsets: Table,
        lengths: Table,
        /// Where the symbols or the views' buffers lie: FSST's lengths, OnPair's offsets, or
        /// each buffer's start in the input and its size.
        extents: Table,
    }

    pub struct Status {
        error: u64,
        expanded_bytes: u64,
    }

    pub struct Cascades {
        spaces: Ptr<Ptr<u8>>,
        status: Ptr<Status>,
        steps: Ptr<Step>,
        tasks: Ptr<CascadeTask>,
        count: u32,
    }

    pub struct Texts {
        spaces: Ptr<Ptr<u8>>,
        status: Ptr<Status>,
        tasks: Ptr<TextTask>,
        /// Where each warp's strings go in `expanded`.
        starts: Ptr<u32>,
        expanded: Ptr<u8>,
        count: u32,
    }

    pub enum Fault: u32 {
        Index,
        ListBounds,
        StringBounds,
        StringSize,
        Utf8,
    }
}

impl Place {
    pub const NOWHERE: Self = Self::new(Space::Nowhere, 0);

    /// An offset past 32 bits is caught by the size of its space, before any launch.
    pub const fn new(space: Space, offset: usize) -> Self {
        Self {
            space,
            offset: offset as u32,
        }
    }

    pub fn exists(self) -> bool {
        self.space != Space::Nowhere
    }
}

impl Table {
    pub const NONE: Self = Self::new(Place::NOWHERE, 0, 0);

    pub const fn new(values: Place, count: usize, width: usize) -> Self {
        Self {
            values,
            validity: Place::NOWHERE,
            count: count as u32,
            width: width as u32,
        }
    }
}

impl Step {
    pub fn new(action: Action) -> Self {
        Self {
            action,
            bits: 0,
            offset: 0,
            a: 0,
            b: 0,
            table: Table::NONE,
            index: Table::NONE,
        }
    }
}

impl Fault {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Index => "a code or run points past its values",
            Self::ListBounds => "a list lies outside its items",
            Self::StringBounds => "a string lies outside its bytes",
            Self::StringSize => "its strings do not expand to their lengths",
            Self::Utf8 => "a string is not valid UTF-8",
        }
    }
}

impl Rows {
    pub const NONE: Self = Self {
        first_worker: 0,
        first: 0,
        count: 0,
        first_output: 0,
        item: 0,
    };
}
