//! Finds the pages of a selection: which bytes to open, and from their headers, where each page is
//! and which rows it holds.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use itertools::Itertools;
use parquet::file::metadata::ColumnChunkMetaData;

use super::columns::{Columns, LeafColumn};
use super::header::{HeaderReader, PageHeader, PageKind};
use super::on_host;
use crate::device::Stream;
use crate::format::errors::in_file;
use crate::format::parquet::selection::{Extent, ParquetSelection, indexed_rows};
use crate::format::source::Source;

/// The headers of a round are read in about this many tasks.
const TASKS: usize = 16;

/// A selection whose bytes can be read.
pub struct OpenSelection {
    selection: ParquetSelection,
    columns: Columns,
    source: Source,
    /// Row group by row group, a chunk for each leaf.
    chunks: Vec<ChunkExtents>,
}

/// The parts of a column chunk that hold selected rows.
struct ChunkExtents {
    group: usize,
    leaf: usize,
    extents: Vec<Extent>,
}

/// A selection whose pages are known.
pub struct LocatedSelection {
    pub(super) selection: ParquetSelection,
    pub(super) columns: Columns,
    pub(super) source: Source,
    /// Row group by row group, a chunk for each leaf.
    pub(super) chunks: Vec<Chunk>,
}

pub(super) struct Chunk {
    pub(super) group: usize,
    pub(super) leaf: usize,
    pub(super) dictionary: Option<StoredPage>,
    pub(super) pages: Vec<StoredPage>,
    /// For nested columns without an offset index, not known until it is needed.
    rows: OnceLock<Vec<PageRows>>,
}

#[derive(Clone, Copy)]
pub(super) struct StoredPage {
    /// Of its header, in the file.
    pub(super) offset: u64,
    pub(super) header: PageHeader,
    /// Among the chunk's data pages.
    pub(super) number: usize,
}

/// The rows of its row group that start in a page.
#[derive(Clone)]
pub(super) struct PageRows {
    pub(super) started: Range<usize>,
    /// Whether it first holds the end of the row before those.
    pub(super) continues_row: bool,
}

impl StoredPage {
    pub(super) fn body(&self) -> Range<u64> {
        let start = self.offset + u64::from(self.header.header_size);
        start..start + u64::from(self.header.stored_size)
    }
}

/// `error`, under the name of its file, column and page.
pub(super) fn in_page(
    selection: &ParquetSelection,
    leaf: &LeafColumn,
    group: usize,
    page: Option<usize>,
    error: DataFusionError,
) -> DataFusionError {
    let page = page.map_or("the dictionary page".into(), |number| {
        format!("page {number}")
    });
    let place = format!(
        "{page} of column {} in row group {group}",
        leaf.descriptor.path()
    );
    let error = match error {
        DataFusionError::Execution(cause) => exec_datafusion_err!("{place} is damaged: {cause}"),
        other => other.context(place),
    };
    in_file(&selection.object, error)
}

impl OpenSelection {
    /// Asks the store for the selected chunks or, where an offset index allows, pages.
    pub async fn open(selection: ParquetSelection) -> Result<Self> {
        let named = |error| in_file(&selection.object, error);
        let columns = Columns::try_new(&selection).map_err(named)?;
        let mut chunks = Vec::new();
        for group in &selection.row_groups {
            for (leaf, column) in columns.leaves.iter().enumerate() {
                let extents = selection.extents(group, column.index).map_err(named)?;
                chunks.push(ChunkExtents {
                    group: group.index,
                    leaf,
                    extents,
                });
            }
        }
        let sets = chunks.chunk_by(|a, b| a.group == b.group).map(|group| {
            let extents = group.iter().flat_map(|chunk| &chunk.extents);
            extents.map(|extent| extent.bytes.clone()).collect()
        });
        let source = (selection.store.open(&selection.object, sets.collect())).await;
        let source = source.map_err(named)?;
        Ok(Self {
            selection,
            columns,
            source,
            chunks,
        })
    }

    /// Reads the page headers of all of `selections`.
    pub fn locate(stream: &Stream, selections: Vec<Self>) -> Result<Vec<Arc<LocatedSelection>>> {
        let chunks: usize = selections.iter().map(|open| open.chunks.len()).sum();
        let each = chunks.div_ceil(TASKS).max(1);
        let tasks = selections
            .iter()
            .flat_map(|open| open.chunks.chunks(each).map(move |chunks| (open, chunks)));
        let walked = stream.map_in_parallel(&tasks.collect_vec(), |(open, chunks)| {
            let mut headers = HeaderReader::new(&open.source);
            let walked = chunks.iter().map(|chunk| open.walk(chunk, &mut headers));
            let walked = walked.collect::<Result<Vec<_>>>();
            walked.or_else(|error| open.source.check(&open.selection.object).and(Err(error)))
        })?;
        let mut walked = walked.into_iter().flatten();
        let located = selections.into_iter().map(|open| LocatedSelection {
            chunks: walked.by_ref().take(open.chunks.len()).collect(),
            selection: open.selection,
            columns: open.columns,
            source: open.source,
        });
        Ok(located.map(Arc::new).collect())
    }

    fn walk(&self, wanted: &ChunkExtents, headers: &mut HeaderReader) -> Result<Chunk> {
        let (group, leaf) = (wanted.group, wanted.leaf);
        let column = &self.columns.leaves[leaf];
        let stored = self.selection.metadata.footer().row_group(group);
        let named = |page, error| in_page(&self.selection, column, group, Some(page), error);
        let mut chunk = Chunk {
            group,
            leaf,
            dictionary: None,
            pages: vec![],
            rows: OnceLock::new(),
        };

        for extent in &wanted.extents {
            let (mut offset, mut number) = (extent.bytes.start, extent.first_page);

            while offset < extent.bytes.end {
                let header = headers.read(stored.column(column.index), offset..extent.bytes.end);
                let page = StoredPage {
                    offset,
                    header: header.map_err(|e| named(number, e))?,
                    number,
                };
                offset = page.body().end;
                match page.header.kind {
                    PageKind::Index => {}
                    PageKind::Dictionary if chunk.dictionary.is_none() => {
                        chunk.dictionary = Some(page)
                    }
                    PageKind::Dictionary => {
                        return Err(named(
                            number,
                            exec_datafusion_err!("it is a second dictionary"),
                        ));
                    }
                    _ => {
                        chunk.pages.push(page);
                        number += 1;
                    }
                }
            }
        }
        if let Some(rows) = self
            .rows(&chunk, wanted)
            .map_err(|(page, e)| named(page, e))?
        {
            chunk.rows = rows.into();
        }
        Ok(chunk)
    }

    /// Each page's rows, if the headers or the index tell them. An error comes with its page.
    fn rows(
        &self,
        chunk: &Chunk,
        wanted: &ChunkExtents,
    ) -> Result<Option<Vec<PageRows>>, (usize, DataFusionError)> {
        let column = &self.columns.leaves[chunk.leaf];
        let group_rows = self
            .selection
            .metadata
            .footer()
            .row_group(chunk.group)
            .num_rows() as usize;
        let is_flat = column.descriptor.max_rep_level() == 0;
        let is_indexed = wanted.extents.len() > 1;
        let index = self.selection.page_locations(chunk.group, column.index);
        let index = index.filter(|_| is_indexed);
        if index.is_none() && !is_flat {
            return Ok(None);
        }
        let miscounted = |page| {
            (
                page,
                exec_datafusion_err!("its rows do not add up to the footer's"),
            )
        };
        let mut end = 0;
        let mut rows = Vec::with_capacity(chunk.pages.len());
        for page in &chunk.pages {
            let entries = page.header.entries as usize;
            let started = match index {
                Some(index) => indexed_rows(index, page.number, group_rows),
                None => Some(end..end + entries),
            };
            let started = started.filter(|rows| !is_flat || rows.len() == entries);
            let started = started.filter(|rows| rows.end <= group_rows);
            let started = started.ok_or_else(|| miscounted(page.number))?;
            end = started.end;
            rows.push(PageRows {
                started,
                continues_row: false,
            });
        }
        if index.is_none() && end != group_rows {
            return Err(miscounted(chunk.pages.len().saturating_sub(1)));
        }
        Ok(Some(rows))
    }
}

impl LocatedSelection {
    /// The rows and columns that were opened.
    pub fn selection(&self) -> &ParquetSelection {
        &self.selection
    }

    pub(super) fn metadata(&self, chunk: &Chunk) -> &ColumnChunkMetaData {
        let group = self.selection.metadata.footer().row_group(chunk.group);
        group.column(self.columns.leaves[chunk.leaf].index)
    }

    pub(super) fn in_page(
        &self,
        chunk: &Chunk,
        page: &StoredPage,
        error: DataFusionError,
    ) -> DataFusionError {
        let number = (page.header.kind != PageKind::Dictionary).then_some(page.number);
        in_page(
            &self.selection,
            &self.columns.leaves[chunk.leaf],
            chunk.group,
            number,
            error,
        )
    }

    /// The rows of each of `chunk`'s pages. They may have to be counted from its levels.
    pub(super) fn page_rows<'a>(&self, chunk: &'a Chunk) -> Result<&'a [PageRows]> {
        if let Some(rows) = chunk.rows.get() {
            return Ok(rows);
        }
        let mut end = 0;
        let counted = chunk.pages.iter().map(|page| {
            let counted = on_host::count_rows(&self.source, self.metadata(chunk), page);
            let (rows, continues_row) = counted.map_err(|e| self.in_page(chunk, page, e))?;
            end += rows;
            Ok(PageRows {
                started: end - rows..end,
                continues_row,
            })
        });
        let counted = counted.collect::<Result<_>>()?;
        Ok(chunk.rows.get_or_init(|| counted))
    }
}
