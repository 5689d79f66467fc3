//! Page headers. The parquet crate keeps its parser private, so this reads the few integers that
//! are needed from Thrift's compact protocol, and skips the rest.

use std::borrow::Cow;
use std::ops::Range;

use datafusion::common::{Result, exec_datafusion_err, exec_err, not_impl_err};

use super::tables::{Encoding, LevelFormat};
use crate::format::source::Source;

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
    source: Cow<'a, Source>,
    window: Vec<u8>,
    reads: usize,
}

impl<'a> HeaderReader<'a> {
    /// More reads than this are worth a descriptor of their own.
    const FEW_READS: usize = 12;

    pub(super) fn new(source: &'a Source) -> Self {
        Self {
            source: Cow::Borrowed(source),
            window: Vec::new(),
            reads: 0,
        }
    }

    /// The header of the page that starts `within`, and must end there.
    pub(super) fn read(&mut self, within: Range<u64>) -> Result<PageHeader> {
        self.reads += 1;
        if self.reads == Self::FEW_READS {
            self.source = Cow::Owned(self.source.for_one_thread());
        }
        let left = within.end - within.start;
        // Only a header with long statistics needs a second read.
        let mut len = 256;
        loop {
            self.window.resize(left.min(len) as usize, 0);
            self.source.read(within.start, &mut self.window)?;
            match PageHeader::parse(&self.window)? {
                Some(header)
                    if u64::from(header.header_size) + u64::from(header.stored_size) <= left =>
                {
                    return Ok(header);
                }
                None if len < left => len *= 8,
                _ => return exec_err!("it runs past the end of its column chunk"),
            }
        }
    }
}

impl PageHeader {
    /// The header at the start of `bytes`, or `None` if it goes on past them.
    fn parse(bytes: &[u8]) -> Result<Option<Self>> {
        let mut reader = Reader(bytes);
        let mut detail = Integers::default();
        let common = reader.integers(&mut |reader| {
            detail = reader.integers(&mut |reader| reader.skip(STRUCT, 0))?;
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
    fn get(&self, field: usize) -> Result<u32> {
        let value = self.0[field].filter(|value| (0..=i32::MAX.into()).contains(value));
        let invalid = || exec_datafusion_err!("a field of its header is missing or negative");
        value.map(|value| value as u32).ok_or_else(invalid)
    }
}

enum Stop {
    Short,
    Invalid,
}

const TRUE: u8 = 1;
const FALSE: u8 = 2;
const BYTE: u8 = 3;
const I16: u8 = 4;
const I64: u8 = 6;
const DOUBLE: u8 = 7;
const BINARY: u8 = 8;
const LIST: u8 = 9;
const SET: u8 = 10;
const MAP: u8 = 11;
const STRUCT: u8 = 12;
const UUID: u8 = 13;
const DEEPEST: usize = 16;

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn byte(&mut self) -> Result<u8, Stop> {
        self.0.split_off_first().copied().ok_or(Stop::Short)
    }

    fn pass(&mut self, len: u64) -> Result<(), Stop> {
        self.0
            .split_off(..len as usize)
            .map(drop)
            .ok_or(Stop::Short)
    }

    fn varint(&mut self) -> Result<u64, Stop> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 127) << shift;
            if byte < 128 {
                return Ok(value);
            }
        }
        Err(Stop::Invalid)
    }

    fn signed(&mut self) -> Result<i64, Stop> {
        self.varint()
            .map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    /// The next field's type, with its number left in `field`.
    fn next_field(&mut self, field: &mut i64) -> Result<Option<u8>, Stop> {
        let byte = self.byte()?;
        *field = match byte >> 4 {
            _ if byte == 0 => return Ok(None),
            0 => self.signed()?,
            step => field.saturating_add(step.into()),
        };
        Ok(Some(byte & 15))
    }

    /// Reads a struct, and leaves the known structs within it to `nested`.
    fn integers(
        &mut self,
        nested: &mut dyn FnMut(&mut Self) -> Result<(), Stop>,
    ) -> Result<Integers, Stop> {
        let (mut integers, mut field) = (Integers::default(), 0);
        while let Some(kind) = self.next_field(&mut field)? {
            match (kind, field) {
                (TRUE | FALSE, 0..8) => integers.0[field as usize] = Some((kind == TRUE).into()),
                (I16..=I64, 0..8) => integers.0[field as usize] = Some(self.signed()?),
                (STRUCT, ..=8) => nested(self)?,
                _ => self.skip(kind, 0)?,
            }
        }
        Ok(integers)
    }

    fn skip(&mut self, kind: u8, depth: usize) -> Result<(), Stop> {
        // Only as a field does a boolean travel in its type.
        let element = |kind| {
            if matches!(kind, TRUE | FALSE) {
                BYTE
            } else {
                kind
            }
        };
        match kind {
            _ if depth > DEEPEST => Err(Stop::Invalid),
            TRUE | FALSE => Ok(()),
            BYTE => self.pass(1),
            I16..=I64 => self.varint().map(drop),
            DOUBLE => self.pass(8),
            UUID => self.pass(16),
            BINARY => self.varint().and_then(|len| self.pass(len)),
            LIST | SET => {
                let byte = self.byte()?;
                let len = if byte >> 4 == 15 {
                    self.varint()?
                } else {
                    (byte >> 4).into()
                };
                (0..len).try_for_each(|_| self.skip(element(byte & 15), depth + 1))
            }
            MAP => {
                let len = self.varint()?;
                let kinds = if len == 0 { 0 } else { self.byte()? };
                let mut pairs = (0..len).flat_map(|_| [kinds >> 4, kinds & 15]);
                pairs.try_for_each(|kind| self.skip(element(kind), depth + 1))
            }
            STRUCT => {
                while let Some(kind) = self.next_field(&mut 0)? {
                    self.skip(kind, depth + 1)?;
                }
                Ok(())
            }
            _ => Err(Stop::Invalid),
        }
    }
}
