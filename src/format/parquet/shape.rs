//! Checks what a footer or an offset index claims before the parquet crate parses it. That crate
//! allocates by some claims and recurses by others, and running out of either ends the process.

use std::ops::Range;

use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use parquet::file::metadata::ParquetMetaData;

use super::thrift::{BINARY, I16, I64, LIST, Reader, STRUCT, Stop};
use crate::format::limits::{MOST_FOOTER_BYTES, check_limit};

/// Groups around a column, of which a list or a map takes two. In a debug build, Arrow needs 20 KB
/// of stack for each.
const DEEPEST_NESTING: u64 = 100;
const WIDEST_VALUE: u64 = 256 << 20;
/// The parquet crate numbers them in 16 bits.
const MOST_ROW_GROUPS: u64 = 1 << 15;
const MOST_SCHEMA_ELEMENTS: u64 = 1 << 22;

enum Refusal {
    Thrift,
    Limit(DataFusionError),
}

impl From<Stop> for Refusal {
    fn from(_: Stop) -> Self {
        Self::Thrift
    }
}

impl From<DataFusionError> for Refusal {
    fn from(error: DataFusionError) -> Self {
        Self::Limit(error)
    }
}

/// Checks a footer without its last eight bytes.
pub fn check_footer(footer: &[u8]) -> Result<()> {
    walk_footer(&mut Reader(footer)).map_err(|refusal| match refusal {
        Refusal::Thrift => exec_datafusion_err!("its footer is damaged: it is not valid Thrift"),
        Refusal::Limit(error) => error,
    })
}

/// The field numbers are those of parquet.thrift.
fn walk_footer(reader: &mut Reader) -> Result<(), Refusal> {
    let mut field = 0;
    while let Some(kind) = reader.next_field(&mut field)? {
        // The parquet crate goes by a field's number, whatever its type.
        match (field as i16, kind) {
            (2, LIST) => walk_schema(reader)?,
            (4, LIST) => {
                let groups = reader.list_of_structs()?;
                check_limit("its footer", groups, "row groups", MOST_ROW_GROUPS)?;
                (0..groups).try_for_each(|_| reader.skip(STRUCT, 0))?;
            }
            (2 | 4, _) => return Err(Refusal::Thrift),
            _ => reader.skip(kind, 0)?,
        }
    }
    Ok(())
}

/// A schema is its tree's elements, depth first.
fn walk_schema(reader: &mut Reader) -> Result<(), Refusal> {
    let count = reader.list_of_structs()?;
    check_limit("its schema", count, "fields", MOST_SCHEMA_ELEMENTS)?;
    // For each open group, its children to come and the size of its path.
    let mut groups: Vec<(u64, u64)> = Vec::new();
    let mut all_paths = 0;
    for left in (0..count).rev() {
        let element = Element::read(reader)?;
        while groups.pop_if(|(children, _)| *children == 0).is_some() {}
        let mut path = element.name_len + size_of::<String>() as u64;
        if let Some((children, parent_path)) = groups.last_mut() {
            (*children, path) = (*children - 1, path + *parent_path);
        }
        all_paths += path;
        let (depth, most_bytes) = (groups.len().saturating_sub(1), MOST_FOOTER_BYTES as u64);
        check_limit(
            "a column",
            depth as u64,
            "levels of nesting",
            DEEPEST_NESTING,
        )?;
        check_limit("a column", element.width, "bytes a value", WIDEST_VALUE)?;
        check_limit("its schema", all_paths, "bytes of column paths", most_bytes)?;
        check_limit("a group in its schema", element.children, "fields", left)?;
        groups.push((element.children, path));
    }
    Ok(())
}

#[derive(Default)]
struct Element {
    width: u64,
    name_len: u64,
    children: u64,
}

impl Element {
    fn read(reader: &mut Reader) -> Result<Self, Stop> {
        let (mut element, mut field) = (Self::default(), 0);
        let count = |number: i64| (number as i32).max(0) as u64;
        while let Some(kind) = reader.next_field(&mut field)? {
            match (field as i16, kind) {
                (2, I16..=I64) => element.width = count(reader.signed()?),
                (4, BINARY) => element.name_len = reader.binary()?,
                (5, I16..=I64) => element.children = count(reader.signed()?),
                (2 | 4 | 5, _) => return Err(Stop::Invalid),
                _ => reader.skip(kind, 0)?,
            }
        }
        Ok(element)
    }
}

/// Where the offset indexes of `footer`'s file start.
pub fn offset_index_starts(footer: &ParquetMetaData) -> Vec<u64> {
    let chunks = footer.row_groups().iter().flat_map(|group| group.columns());
    let starts = chunks.filter_map(|chunk| chunk.offset_index_offset());
    starts.map(|start| start as u64).collect()
}

/// Checks those of the offset indexes at `starts` that lie in `range`, whose bytes are `bytes`.
pub fn check_offset_indexes(starts: &[u64], range: &Range<u64>, bytes: &[u8]) -> Result<()> {
    for start in starts.iter().filter(|start| range.contains(start)) {
        let index = bytes.get((start - range.start) as usize..);
        let mut reader = Reader(index.unwrap_or_default());
        if let Ok(Some(LIST)) = reader.next_field(&mut 0)
            && let Ok((_, pages)) = reader.list()
        {
            check_limit("its offset index", pages, "pages", reader.0.len() as u64)?;
        }
    }
    Ok(())
}
