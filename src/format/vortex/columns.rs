//! From a file's tree of layouts to each column's list of segments.

use std::ops::Range;

use datafusion::common::{Result, exec_datafusion_err, exec_err};
use itertools::Itertools;
use tokio::sync::OnceCell;
use vortex::dtype::{DType, PType};
use vortex::layout::LayoutRef;
use vortex::layout::layouts::chunked::Chunked;
use vortex::layout::layouts::dict::Dict;
use vortex::layout::layouts::flat::Flat;
use vortex::layout::layouts::struct_::Struct;
use vortex::layout::layouts::zoned::{LegacyStats, Zoned};

use super::from_vortex;
use crate::format::zones::ColumnZones;

/// A top-level column.
pub struct Column {
    pub dtype: DType,
    pub data: Stored,
    pub zone_map: Option<ZoneMap>,
}

pub enum Stored {
    /// In order of rows.
    Chunks(Vec<Chunk>),
    Struct {
        validity: Option<Box<Stored>>,
        fields: Vec<Stored>,
    },
    /// In a layout that only the host reads.
    Other,
}

pub struct Chunk {
    pub rows: Range<usize>,
    pub segment: u32,
    /// Present if the segment holds codes.
    pub dictionary: Option<Dictionary>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Dictionary {
    pub segment: u32,
    pub len: usize,
    pub code_type: PType,
}

/// A table with a row of statistics for every `zone_rows` rows of a column.
pub struct ZoneMap {
    pub layout: LayoutRef,
    pub zone_rows: usize,
    pub loaded: OnceCell<ColumnZones>,
}

impl Column {
    pub fn try_new(root: &LayoutRef, index: usize) -> Result<Self> {
        if !root.is::<Struct>() || root.dtype().is_nullable() {
            let fields = root.dtype().as_struct_fields_opt();
            let dtype = fields.and_then(|fields| fields.field_by_index(index));
            return Ok(Self {
                dtype: dtype.ok_or_else(|| exec_datafusion_err!("it is not a table"))?,
                data: Stored::Other,
                zone_map: None,
            });
        }
        let layout = child(root, index + 1)?;
        Ok(Self {
            dtype: layout.dtype().clone(),
            data: Stored::try_new(&layout)?,
            zone_map: ZoneMap::try_new(&layout)?,
        })
    }
}

impl ZoneMap {
    fn try_new(column: &LayoutRef) -> Result<Option<Self>> {
        let zone_rows = match column.as_opt::<Zoned>() {
            Some(zoned) => zoned.zone_len(),
            None if column.is::<LegacyStats>() => {
                (column.metadata().first_chunk()).map_or(0, |it| u32::from_le_bytes(*it) as usize)
            }
            None => 0,
        };
        if zone_rows == 0 {
            return Ok(None);
        }
        let layout = child(column, 1)?;
        let is_whole = layout.row_count() == column.row_count().div_ceil(zone_rows as u64);
        Ok(is_whole.then(|| Self {
            layout,
            zone_rows,
            loaded: OnceCell::new(),
        }))
    }
}

impl Stored {
    fn try_new(layout: &LayoutRef) -> Result<Self> {
        if layout.is::<Struct>() {
            let validity = layout.slot(0).map_err(from_vortex)?;
            let field = |slot| Self::try_new(&child(layout, slot)?);
            return Ok(Self::Struct {
                validity: (validity.map(|it| Self::try_new(&it).map(Box::new))).transpose()?,
                fields: (1..layout.nslots()).map(field).try_collect()?,
            });
        }
        let mut chunks = Vec::new();
        Ok(match add_chunks(layout, None, &mut chunks)? {
            true => Self::Chunks(chunks),
            false => Self::Other,
        })
    }

    /// Adds the segments that hold the rows in `ranges`, some more than once.
    pub fn add_segments(&self, ranges: &[Range<usize>], segments: &mut Vec<u32>) {
        match self {
            Self::Chunks(chunks) => {
                for chunk in overlapping(chunks, ranges) {
                    segments.push(chunk.segment);
                    segments.extend(chunk.dictionary.map(|it| it.segment));
                }
            }
            Self::Struct { validity, fields } => {
                for part in fields.iter().chain(validity.as_deref()) {
                    part.add_segments(ranges, segments);
                }
            }
            Self::Other => {}
        }
    }
}

/// The chunks that hold a row of the ascending `ranges`, each once.
pub fn overlapping<'a>(
    chunks: &'a [Chunk],
    ranges: &[Range<usize>],
) -> impl Iterator<Item = &'a Chunk> {
    let indices = ranges.iter().flat_map(|rows| {
        let first = chunks.partition_point(|chunk| chunk.rows.end <= rows.start);
        first..chunks.partition_point(|chunk| chunk.rows.start < rows.end)
    });
    indices.dedup().map(|index| &chunks[index])
}

/// Adds the chunks of `layout`, or returns false if it is not made of chunks.
fn add_chunks(
    layout: &LayoutRef,
    dictionary: Option<Dictionary>,
    chunks: &mut Vec<Chunk>,
) -> Result<bool> {
    let end = |chunks: &[Chunk]| chunks.last().map_or(0, |chunk| chunk.rows.end);
    let (start, rows) = (end(chunks), layout.row_count() as usize);
    let is_known = if rows == 0 {
        true
    } else if let Some(flat) = layout.as_opt::<Flat>() {
        chunks.push(Chunk {
            rows: start..start.saturating_add(rows),
            segment: *flat.segment_id(),
            dictionary,
        });
        true
    } else if layout.is::<Zoned>() || layout.is::<LegacyStats>() {
        add_chunks(&child(layout, 0)?, dictionary, chunks)?
    } else if layout.is::<Chunked>() {
        let add = |slot| add_chunks(&child(layout, slot)?, dictionary, chunks);
        (0..layout.nslots())
            .map(add)
            .process_results(|mut added| added.all(|it| it))?
    } else if layout.is::<Dict>() && dictionary.is_none() {
        let (mut values, codes) = (Vec::new(), child(layout, 1)?);
        let is_plain = add_chunks(&child(layout, 0)?, None, &mut values)?;
        match (&values[..], codes.dtype()) {
            ([only], DType::Primitive(code_type, _))
                if is_plain && only.dictionary.is_none() && code_type.is_int() =>
            {
                let dictionary = Dictionary {
                    segment: only.segment,
                    len: only.rows.len(),
                    code_type: *code_type,
                };
                add_chunks(&codes, Some(dictionary), chunks)?
            }
            _ => false,
        }
    } else {
        false
    };
    if is_known && end(chunks) - start != rows {
        return exec_err!("the file is damaged: a layout's chunks do not add up to its rows");
    }
    Ok(is_known)
}

fn child(layout: &LayoutRef, slot: usize) -> Result<LayoutRef> {
    let child = layout.slot(slot).map_err(from_vortex)?;
    child.ok_or_else(|| exec_datafusion_err!("the file is damaged: a layout lacks a child"))
}
