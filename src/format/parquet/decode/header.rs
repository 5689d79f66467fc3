//! Page headers. The parquet crate keeps its parser private, so this reads the few integers that
//! are needed, and holds them against what a page can be.

use std::collections::BTreeSet;
use std::ops::Range;

use datafusion::common::{Result, exec_datafusion_err, exec_err, not_impl_err};
use parquet::basic::{Compression, Type as Physical};
use parquet::file::metadata::ColumnChunkMetaData;

use super::tables::{Encoding, LevelFormat};
use crate::format::limits::check_limit;
use crate::format::parquet::pages::is_inflated_by_us;
use crate::format::parquet::thrift::{FALSE, I16, I64, Reader, STRUCT, Stop, TRUE};
use crate::format::source::Source;

/// Some pages cannot be decoded a batch at a time: one row may hold all of a page's list items, and
/// delta-encoded strings follow all of their lengths.
const MOST_VALUES_AT_ONCE: u64 = 1 << 28;

#[derive(Clone, Copy, Debug)]
pub(super) struct PageHeader {
    pub(super) header_size: u32,
    pub(super) stored_size: u32,
    pub(super) plain_size: u32,
    pub(super) entries: u32,
    pub(super) encoding: Encoding,
    pub(super) kind: PageKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum PageKind {
    Dictionary,
    /// Repetition and definition levels, then values, all compressed together.
    V1([LevelFormat; 2]),
    /// Levels of these sizes are not compressed.
    V2 {
        level_sizes: [u32; 2],
        is_compressed: bool,
    },
    /// Of no use to readers.
    Index,
}

/// Reads headers on one thread.
pub(super) struct HeaderReader<'a> {
    shared: &'a Source,
    own: Option<Source>,
    window: Vec<u8>,
    /// Where that is in the file.
    window_start: u64,
    is_after_small_page: bool,
    reads: usize,
}

impl<'a> HeaderReader<'a> {
    /// More reads than this are worth a descriptor of their own.
    const FEW_READS: usize = 12;
    /// Copying a page of up to this size takes less time than another read would.
    const SMALL_PAGE: u32 = 4 << 10;
    const MANY_PAGES: u64 = 32 << 10;
    /// Only a header with long statistics is longer.
    const ONE_HEADER: u64 = 256;

    pub(super) fn new(source: &'a Source) -> Self {
        Self {
            shared: source,
            own: None,
            window: Vec::new(),
            window_start: 0,
            is_after_small_page: false,
            reads: 0,
        }
    }

    /// The header of the page that starts `within` a `chunk`, and must end there.
    pub(super) fn read(
        &mut self,
        chunk: &ColumnChunkMetaData,
        within: Range<u64>,
    ) -> Result<PageHeader> {
        let left = within.end - within.start;
        let mut len = match self.is_after_small_page {
            true => Self::MANY_PAGES,
            false => Self::ONE_HEADER,
        };
        let mut header = PageHeader::parse(self.held(&within))?;
        while header.is_none() && self.held(&within).len() < left as usize {
            self.fill(within.start, len.min(left) as usize)?;
            (header, len) = (PageHeader::parse(&self.window)?, len * 8);
        }
        let header = header.map_or_else(past_the_end, Ok)?;
        self.is_after_small_page = header.stored_size <= Self::SMALL_PAGE;
        header.check(chunk, left).map(|()| header)
    }

    /// As much of the start of `range` as the window has.
    fn held(&self, range: &Range<u64>) -> &[u8] {
        let skipped = range.start.checked_sub(self.window_start);
        let held = skipped.and_then(|at| self.window.get(at as usize..));
        let held = held.unwrap_or_default();
        &held[..held.len().min((range.end - range.start) as usize)]
    }

    fn fill(&mut self, start: u64, len: usize) -> Result<()> {
        self.reads += 1;
        if self.reads == Self::FEW_READS {
            self.own = self.shared.for_one_thread();
        }
        self.window.resize(len, 0);
        self.window_start = start;
        (self.own.as_ref().unwrap_or(self.shared)).read(start, &mut self.window)
    }
}

/// What the headers of some pages say.
#[derive(Default)]
pub struct PageClaims {
    pub(crate) data_pages: usize,
    /// Each one's size as stored, and once decompressed.
    pub(crate) sizes: BTreeSet<(usize, usize)>,
}

impl PageClaims {
    /// Checks and adds the headers of `bytes`, which are whole pages of `chunk`.
    pub fn add(&mut self, chunk: &ColumnChunkMetaData, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let header = PageHeader::parse(bytes)?.map_or_else(past_the_end, Ok)?;
            header.check(chunk, bytes.len() as u64)?;
            let is_data = !matches!(header.kind, PageKind::Dictionary | PageKind::Index);
            self.data_pages += usize::from(is_data);
            if is_inflated_by_us(chunk.compression()) {
                self.sizes.insert(header.sizes());
            }
            bytes = &bytes[header.header_size as usize + header.stored_size as usize..];
        }
        Ok(())
    }
}

fn past_the_end<T>() -> Result<T> {
    exec_err!("it runs past the end of its column chunk")
}

/// The most bytes that each stored one can become in `codec`'s format.
fn most_expansion(codec: Compression) -> u64 {
    match codec {
        Compression::UNCOMPRESSED => 1,
        Compression::SNAPPY => 22,
        Compression::LZ4 | Compression::LZ4_RAW | Compression::LZO => 255,
        Compression::GZIP(_) => 1032,
        Compression::ZSTD(_) => 1 << 15,
        Compression::BROTLI(_) => 1 << 21,
    }
}

impl PageHeader {
    /// The body's as stored, and once decompressed.
    pub(super) fn sizes(&self) -> (usize, usize) {
        (self.stored_size as usize, self.plain_size as usize)
    }

    /// Refuses sizes that no page of `chunk` in `room` bytes can have. Decoders allocate by them.
    fn check(&self, chunk: &ColumnChunkMetaData, room: u64) -> Result<()> {
        let stored = u64::from(self.stored_size);
        if u64::from(self.header_size) + stored > room {
            return past_the_end();
        }
        let size = match chunk.compression() {
            Compression::UNCOMPRESSED => stored,
            _ => self.plain_size.into(),
        };
        let most_bytes = stored * most_expansion(chunk.compression());
        check_limit("it", size, "bytes once decompressed", most_bytes)?;
        let is_decoded_at_once = chunk.column_descr().max_rep_level() > 0
            || matches!(self.encoding, Encoding::DeltaLength | Encoding::DeltaPrefix);
        let most_values = match (self.kind, chunk.column_type()) {
            (PageKind::Dictionary, Physical::BOOLEAN) => size * 8,
            (PageKind::Dictionary, Physical::FIXED_LEN_BYTE_ARRAY) => size.max(1),
            (PageKind::Dictionary, _) => size / 4,
            _ if is_decoded_at_once => MOST_VALUES_AT_ONCE.max(size * 8),
            _ => u64::MAX,
        };
        check_limit("it", self.entries.into(), "values", most_values)
    }

    /// The header at the start of `bytes`, or `None` if it goes on past them.
    fn parse(bytes: &[u8]) -> Result<Option<Self>> {
        let mut reader = Reader(bytes);
        let mut detail = Integers::default();
        let common = Integers::read(&mut reader, &mut |reader| {
            detail = Integers::read(reader, &mut |reader| reader.skip(STRUCT, 0))?;
            Ok(())
        });
        match common {
            Ok(common) => Self::new(bytes.len() - reader.0.len(), &common, &detail).map(Some),
            Err(Stop::Short) => Ok(None),
            Err(Stop::Invalid) => exec_err!("its header is not valid Thrift"),
        }
    }

    /// The field numbers are those of parquet.thrift.
    fn new(header_size: usize, common: &Integers, detail: &Integers) -> Result<Self> {
        let (kind, encoding) = match common.get(1)? {
            0 => (
                PageKind::V1([level_format(detail.0[4]), level_format(detail.0[3])]),
                detail.get(2)?,
            ),
            1 => (PageKind::Index, 0),
            // Old writers name a dictionary's own plain encoding after its use.
            2 if matches!(detail.get(2)?, 0 | 2 | 8) => (PageKind::Dictionary, 0),
            3 => {
                let level_sizes = [detail.get(6)?, detail.get(5)?];
                let is_compressed = detail.0[7] != Some(0);
                (
                    PageKind::V2 {
                        level_sizes,
                        is_compressed,
                    },
                    detail.get(4)?,
                )
            }
            other => return exec_err!("its header has an unknown page type or encoding ({other})"),
        };
        let header = Self {
            header_size: header_size as u32,
            plain_size: common.get(2)?,
            stored_size: common.get(3)?,
            entries: if kind == PageKind::Index {
                0
            } else {
                detail.get(1)?
            },
            encoding: match encoding {
                0 => Encoding::Plain,
                2 | 8 => Encoding::Dictionary,
                3 => Encoding::Rle,
                5 => Encoding::Delta,
                6 => Encoding::DeltaLength,
                7 => Encoding::DeltaPrefix,
                9 => Encoding::StreamSplit,
                other => return not_impl_err!("encoding {other}"),
            },
            kind,
        };
        if header.levels_size() > header.stored_size.min(header.plain_size) {
            return exec_err!("its levels are longer than the page");
        }
        Ok(header)
    }

    /// The bytes in front of the part that may be compressed.
    pub(super) fn levels_size(&self) -> u32 {
        match self.kind {
            PageKind::V2 {
                level_sizes: [first, second],
                ..
            } => first + second,
            _ => 0,
        }
    }
}

fn level_format(encoding: Option<i64>) -> LevelFormat {
    match encoding {
        Some(4) => LevelFormat::Packed,
        _ => LevelFormat::Prefixed,
    }
}

/// A struct's integer and boolean fields, by their numbers.
#[derive(Default)]
struct Integers([Option<i64>; 8]);

impl Integers {
    /// Reads a struct, and leaves the known structs within it to `nested`.
    fn read(
        reader: &mut Reader,
        nested: &mut dyn FnMut(&mut Reader) -> Result<(), Stop>,
    ) -> Result<Self, Stop> {
        let (mut integers, mut field) = (Self::default(), 0);
        while let Some(kind) = reader.next_field(&mut field)? {
            match (kind, field) {
                (TRUE | FALSE, 0..8) => integers.0[field as usize] = Some((kind == TRUE).into()),
                (I16..=I64, 0..8) => integers.0[field as usize] = Some(reader.signed()?),
                (STRUCT, ..=8) => nested(reader)?,
                _ => reader.skip(kind, 0)?,
            }
        }
        Ok(integers)
    }

    fn get(&self, field: usize) -> Result<u32> {
        let value = self.0[field].filter(|value| (0..=i32::MAX.into()).contains(value));
        let invalid = || exec_datafusion_err!("a field of its header is missing or negative");
        value.map(|value| value as u32).ok_or_else(invalid)
    }
}
