//! Reads how the selected segments are encoded, and joins them into a tree for each column.

use std::ops::Range;
use std::sync::Arc;

use datafusion::common::{Result, not_impl_err};
use itertools::Itertools;
use vortex::dtype::{DType, Nullability};

use super::node::{Child, Form};
use super::segment::{self, node, primitive};
use crate::device::Stream;
use crate::format::errors::in_file;
use crate::format::source::Source;
use crate::format::vortex::columns::{Chunk, Stored, overlapping};
use crate::format::vortex::selection::VortexSelection;

/// The columns of a round are read in about this many tasks, so a small file's are read in one.
const TASKS: usize = 32;

/// A selection whose segments the store is ready to hand over.
pub struct OpenSelection {
    selection: VortexSelection,
    source: Source,
}

/// The same, with their encodings known.
pub struct LocatedSelection {
    pub(super) source: Source,
    pub(super) columns: Vec<Child>,
}

impl OpenSelection {
    /// Asks the store for the selected segments.
    pub async fn open(selection: VortexSelection) -> Result<Self> {
        let named = |error| in_file(&selection.object, error);
        let sets = selection.segment_bytes().map_err(named)?;
        let source = selection.store.open(&selection.object, sets).await;
        let source = source.map_err(named)?;
        Ok(Self { selection, source })
    }

    /// Reads the tail of each segment of all of `selections`.
    pub fn locate(stream: &Stream, selections: Vec<Self>) -> Result<Vec<Arc<LocatedSelection>>> {
        let columns: usize = selections.iter().map(|it| it.selection.leaves.len()).sum();
        let tasks = selections.iter().flat_map(|open| {
            let columns = open.selection.leaves.chunks(columns.div_ceil(TASKS).max(1));
            columns.map(move |columns| (open, columns))
        });
        let read = |(open, columns): &(&Self, &[usize])| {
            let trees = columns.iter().map(|column| open.read_column(*column));
            let trees = trees.collect::<Result<Vec<_>>>();
            trees.or_else(|error| open.source.check(&open.selection.object).and(Err(error)))
        };
        let trees = stream.map_in_parallel(&tasks.collect_vec(), read)?;
        let mut columns = trees.into_iter().flatten();
        let located = selections.into_iter().map(|open| LocatedSelection {
            columns: columns.by_ref().take(open.selection.leaves.len()).collect(),
            source: open.source,
        });
        Ok(located.map(Arc::new).collect())
    }

    fn read_column(&self, column: usize) -> Result<Child> {
        let stored = self.selection.metadata.footer.column(column)?;
        let walk = Walk {
            open: self,
            column,
            ranges: self.selection.file_ranges(),
        };
        walk.tree(&stored.data, &stored.dtype)
    }
}

struct Walk<'a> {
    open: &'a OpenSelection,
    column: usize,
    ranges: Vec<Range<usize>>,
}

impl Walk<'_> {
    fn tree(&self, stored: &Stored, dtype: &DType) -> Result<Child> {
        let form = match (stored, dtype) {
            (Stored::Chunks(chunks), _) => self.chunks(chunks, dtype)?,
            (Stored::Struct { validity, fields }, DType::Struct(dtypes, _)) => {
                let bits = |stored| self.tree(stored, &DType::Bool(Nullability::NonNullable));
                let fields = fields.iter().zip(dtypes.fields());
                Form::Nested {
                    validity: validity.as_deref().map(bits).transpose()?,
                    children: fields
                        .map(|(it, dtype)| self.tree(it, &dtype))
                        .try_collect()?,
                }
            }
            _ => return not_impl_err!("The GPU does not decode this layout of {dtype}"),
        };
        Ok(node(
            0,
            dtype,
            self.open.selection.metadata.footer.rows(),
            form,
        ))
    }

    fn chunks(&self, chunks: &[Chunk], dtype: &DType) -> Result<Form> {
        let mut nodes = Vec::new();
        let chunks = overlapping(chunks, &self.ranges).collect_vec();
        for sharing in chunks.chunk_by(|a, b| a.dictionary == b.dictionary) {
            let dictionary = sharing[0].dictionary.map(|dictionary| {
                let values = self.segment(dictionary.segment, dtype, dictionary.len)?;
                Result::<_>::Ok((values, primitive(dictionary.code_type)))
            });
            let dictionary = dictionary.transpose()?;
            for Chunk { rows, segment, .. } in sharing {
                let chunk = match &dictionary {
                    None => self.segment(*segment, dtype, rows.len())?,
                    Some((values, code_type)) => {
                        let codes = self.segment(*segment, code_type, rows.len())?;
                        let values = Arc::clone(values);
                        node(
                            *segment,
                            dtype,
                            rows.len(),
                            Form::Dictionary { codes, values },
                        )
                    }
                };
                nodes.push((rows.start, chunk));
            }
        }
        Ok(Form::Chunked(nodes))
    }

    fn segment(&self, id: u32, dtype: &DType, len: usize) -> Result<Child> {
        let OpenSelection { selection, source } = self.open;
        let read = segment::read(source, &selection.metadata.footer, id, dtype, len);
        read.map_err(|error| selection.in_segment(self.column, id, error))
    }
}
