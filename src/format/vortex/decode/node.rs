//! A column's encodings, reduced to the few forms that the kernels know.

use std::sync::Arc;

use super::tables::TextKind;

/// The width of a list: its first and its last item's place, in 32 bits each.
pub const SPAN_BYTES: usize = 8;

/// An encoded array. Its buffers and children are known to be long enough for `len` rows.
pub struct Node {
    pub len: usize,
    /// The bytes of a decoded value, and zero for bits.
    pub width: usize,
    pub is_signed: bool,
    /// The segment that holds it.
    pub segment: u32,
    pub form: Form,
}

pub type Child = Arc<Node>;

/// Bytes of a node's segment.
#[derive(Clone, Copy, Default)]
pub struct Buffer {
    pub start: usize,
    pub len: usize,
}

pub enum Form {
    Null,
    /// Values of `width` bytes, or bits, after `skipped` others.
    Plain {
        buffer: Buffer,
        width: usize,
        skipped: usize,
    },
    /// Values that came from metadata.
    Literal(Vec<u8>),
    Sequence {
        base: u64,
        step: u64,
    },
    Packed {
        buffer: Buffer,
        bits: u32,
        skipped: usize,
    },
    /// The same values in a wider type.
    Widened(Child),
    Added(Child, u64),
    ZigZag(Child),
    /// Integers times two floats, given as their bits.
    Alp(Child, [u64; 2]),
    /// `high * factor + low`.
    Parts {
        high: Child,
        factor: u64,
        low: Child,
    },
    Dictionary {
        codes: Child,
        values: Child,
    },
    RunEnd {
        ends: Child,
        values: Child,
        skipped: usize,
    },
    /// A dictionary for each block of codes, whose first values are at `starts`.
    BlockDictionary {
        codes: Child,
        starts: Child,
        values: Child,
        skipped: usize,
    },
    Patched {
        base: Child,
        positions: Child,
        values: Child,
        skipped: usize,
        /// Whether a patch also says if its row is null.
        replaces_validity: bool,
    },
    Masked {
        values: Child,
        validity: Child,
    },
    /// Chunks by their first row. A layout's chunks are missing where no row is selected.
    Chunked(Vec<(usize, Child)>),
    Text(Box<Text>),
    List {
        items: Child,
        offsets: Child,
        sizes: Option<Child>,
    },
    /// A struct, or a list of fixed size.
    Nested {
        validity: Option<Child>,
        children: Vec<Child>,
    },
}

/// Strings. `TextTask` says what each part holds.
pub struct Text {
    pub kind: TextKind,
    pub is_utf8: bool,
    pub validity: Option<Child>,
    /// The views' buffers, or else just one.
    pub bytes: Vec<Buffer>,
    pub codes: Option<Child>,
    pub offsets: Option<Child>,
    pub lengths: Option<Child>,
    pub extents: Option<Child>,
}
