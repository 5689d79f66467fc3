//! The rows and columns of one Vortex file that are to be decoded, and their segments.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::listing::FileRange;
use itertools::Itertools;
use object_store::{ObjectMeta, ObjectStore};

use super::Vortex;
use super::footer::VortexFooter;
use crate::array::VIEW_BYTES;
use crate::format::Size;
use crate::format::errors::in_file;
use crate::format::selection::{RowGroupSelection, Selection};
use crate::format::storage::{RangeSets, Storage};

/// About how much strings and lists grow when they are decoded.
const GROWTH: usize = 4;

/// Its row groups ascend.
pub type VortexSelection = Selection<Vortex>;

/// A footer, and the Arrow types in which to decode its file.
#[derive(Clone)]
pub struct VortexMetadata {
    pub(super) footer: Arc<VortexFooter>,
    /// All the file's columns.
    pub schema: SchemaRef,
}

impl VortexMetadata {
    /// Strings are decoded in the form that `table_schema` gives them.
    pub fn new(footer: Arc<VortexFooter>, table_schema: &Schema) -> Self {
        let coerce = |field: &FieldRef| {
            let wanted = table_schema.fields().find(field.name());
            match (field.data_type(), wanted.map(|(_, it)| it.data_type())) {
                (DataType::Utf8View, Some(to @ (DataType::Utf8 | DataType::LargeUtf8)))
                | (DataType::BinaryView, Some(to @ (DataType::Binary | DataType::LargeBinary))) => {
                    Arc::new(field.as_ref().clone().with_data_type(to.clone()))
                }
                _ => Arc::clone(field),
            }
        };
        let schema = match *footer.schema == *table_schema {
            true => Arc::clone(&footer.schema),
            false => Schema::new(footer.schema.fields().iter().map(coerce).collect_vec()).into(),
        };
        Self { footer, schema }
    }
}

impl VortexSelection {
    /// Every row and column of a file.
    pub async fn of_file(store: Arc<dyn ObjectStore>, object: ObjectMeta) -> Result<Self> {
        let store = Storage::from(store);
        let footer = VortexFooter::read(&store, &object).await;
        let footer = Arc::new(footer.map_err(|error| in_file(&object, error))?);
        let schema = Arc::clone(&footer.schema);
        Ok(Self::of_bytes(
            store,
            object,
            VortexMetadata { footer, schema },
            None,
        ))
    }

    /// Every column, in the row groups that fall to `bytes` of the file if they are spread evenly.
    pub fn of_bytes(
        store: Storage,
        object: ObjectMeta,
        metadata: VortexMetadata,
        bytes: Option<&FileRange>,
    ) -> Self {
        let footer = &metadata.footer;
        let groups = (0..footer.row_group_count()).filter(|&index| {
            let start = footer.row_group(index).start as u128 * u128::from(object.size);
            bytes.is_none_or(|bytes| bytes.contains((start / footer.rows() as u128) as i64))
        });
        let groups = groups.map(|index| RowGroupSelection { index, rows: None });
        Self {
            row_groups: groups.collect(),
            leaves: (0..metadata.schema.fields().len()).collect(),
            store,
            object,
            metadata,
        }
    }

    /// Keeps only the ascending `columns`.
    pub fn select_columns(&mut self, columns: Arc<[usize]>) -> Result<()> {
        self.leaves = columns;
        self.metadata.footer.find_columns(&self.leaves)
    }

    /// The selected rows of `group`, numbered from the file's first.
    pub(super) fn ranges_in(&self, group: &RowGroupSelection) -> Vec<Range<usize>> {
        let start = self.metadata.footer.row_group(group.index).start;
        let ranges = self.row_ranges(group).into_iter();
        ranges.map(|it| start + it.start..start + it.end).collect()
    }

    /// Those of all groups, joined where they meet.
    pub(super) fn file_ranges(&self) -> Vec<Range<usize>> {
        let ranges = self.row_groups.iter().flat_map(|it| self.ranges_in(it));
        let joined = ranges.coalesce(|left, right| match left.end == right.start {
            true => Ok(left.start..right.end),
            false => Err((left, right)),
        });
        joined.collect()
    }

    /// The segments that hold selected values, ascending.
    pub(super) fn segments(&self) -> Result<Vec<u32>> {
        self.segments_of(&self.leaves, &self.file_ranges())
    }

    fn segments_of(&self, columns: &[usize], ranges: &[Range<usize>]) -> Result<Vec<u32>> {
        let mut segments = Vec::new();
        for column in columns {
            let column = self.metadata.footer.column(*column)?;
            column.data.add_segments(ranges, &mut segments);
        }
        segments.sort_unstable();
        segments.dedup();
        Ok(segments)
    }

    /// The bytes of the selected segments. A request may end after any of them.
    pub(super) fn segment_bytes(&self) -> Result<RangeSets> {
        let bytes = |id| Ok(vec![self.metadata.footer.segment(id)?]);
        self.segments()?.into_iter().map(bytes).collect()
    }

    /// How many segments of the selected columns and row groups hold no selected row.
    pub fn skipped_segments(&self) -> Result<usize> {
        if self.row_groups.iter().all(|group| group.rows.is_none()) {
            return Ok(0);
        }
        let groups = self.row_groups.iter();
        let whole = groups.map(|group| self.metadata.footer.row_group(group.index));
        Ok(self.segments_of(&self.leaves, &whole.collect_vec())?.len() - self.segments()?.len())
    }

    /// Damage counts as nothing here, and is reported when the group is opened.
    pub(super) fn size(&self, group: &RowGroupSelection) -> Size {
        let (ranges, rows) = (self.ranges_in(group), self.selected_rows(group));
        let mut size = Size::default();
        for &column in self.leaves.iter() {
            let segments = self.segments_of(&[column], &ranges).unwrap_or_default();
            let segments = segments
                .into_iter()
                .flat_map(|id| self.metadata.footer.segment(id));
            let stored: usize = segments.map(|it| (it.end - it.start) as usize).sum();
            let decoded = match self.metadata.schema.field(column).data_type() {
                DataType::Boolean => rows,
                other => match other.primitive_width() {
                    Some(width) => rows.saturating_mul(width),
                    None => rows
                        .saturating_mul(VIEW_BYTES)
                        .saturating_add(stored * GROWTH),
                },
            };
            let decoded = decoded.saturating_add(stored);
            size += Size { stored, decoded };
        }
        size
    }

    /// `error`, under the names of the file, column and segment that caused it.
    pub(super) fn in_segment(
        &self,
        column: usize,
        segment: u32,
        error: DataFusionError,
    ) -> DataFusionError {
        let name = self.metadata.schema.field(column).name();
        let error = error.context(format!("Column '{name}', segment {segment}"));
        in_file(&self.object, error)
    }
}
