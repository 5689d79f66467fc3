//! Row group and page statistics, less those that prove nothing.

use arrow::array::BooleanArray;
use arrow::compute::nullif;
use arrow::datatypes::Field;
use datafusion::common::Result;
use parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use parquet::arrow::parquet_column;
use parquet::basic::{ColumnOrder, ConvertedType, SortOrder, Type};
use parquet::file::metadata::{ParquetMetaData, RowGroupMetaData};

use super::metadata::Metadata;
use crate::format::zones::ColumnZones;

/// The statistics of one top-level column that is not nested.
pub struct ColumnStatistics<'a> {
    footer: &'a ParquetMetaData,
    converter: StatisticsConverter<'a>,
    /// The column's place among the file's leaves.
    pub leaf: usize,
}

impl<'a> ColumnStatistics<'a> {
    /// `None` if the file lacks the column, or it is nested.
    pub fn new(metadata: &'a Metadata, name: &str) -> Option<Self> {
        let (leaf, field) = parquet_column(metadata.parquet_schema(), metadata.schema(), name)?;
        Self::of_leaf(metadata, field, leaf)
    }

    /// The same for a `field` of the file that is known to be stored in `leaf`.
    pub fn of_leaf(metadata: &'a Metadata, field: &'a Field, leaf: usize) -> Option<Self> {
        let converter =
            StatisticsConverter::from_column_index(leaf, field, metadata.parquet_schema());
        Some(Self {
            footer: metadata.footer(),
            converter: converter.ok()?.with_missing_null_counts_as_zero(false),
            leaf,
        })
    }

    /// The column's bounds and null counts in the row groups numbered `groups`.
    pub fn of_row_groups(&self, groups: &[usize]) -> Result<ColumnZones> {
        let groups = || groups.iter().map(|&index| self.footer.row_group(index));
        let unproven = BooleanArray::from_iter(groups().map(|group| {
            let statistics = group.column(self.leaf).statistics();
            statistics.map(|s| !self.is_ordered(s.is_min_max_deprecated()))
        }));
        Ok(ColumnZones {
            min: Some(nullif(
                &self.converter.row_group_mins(groups())?,
                &unproven,
            )?),
            max: Some(nullif(
                &self.converter.row_group_maxes(groups())?,
                &unproven,
            )?),
            nulls: groups().map(|group| self.null_count(group)).collect(),
        })
    }

    /// The same in each page of those row groups, if the page index is loaded.
    pub fn of_pages(&self, groups: &[usize]) -> Option<ColumnZones> {
        let (index, offsets) = (self.footer.column_index()?, self.footer.offset_index()?);
        let converter = &self.converter;
        let ordered = self.is_ordered(false);
        let min = ordered.then(|| converter.data_page_mins(index, offsets, groups).ok());
        let max = ordered.then(|| converter.data_page_maxes(index, offsets, groups).ok());
        Some(ColumnZones {
            min: min.flatten(),
            max: max.flatten(),
            nulls: converter
                .data_page_null_counts(index, offsets, groups)
                .ok()?,
        })
    }

    fn null_count(&self, group: &RowGroupMetaData) -> Option<u64> {
        let chunk = group.column(self.leaf);
        if chunk.column_descr().max_def_level() == 0 || group.num_rows() == 0 {
            return Some(0);
        }
        chunk.statistics()?.null_count_opt()
    }

    /// Whether the writer compared values as we do. `legacy` bounds, and those of a file that
    /// names no order, were found by signed comparison whatever the type.
    fn is_ordered(&self, legacy: bool) -> bool {
        let file = self.footer.file_metadata();
        let column = file.schema_descr().column(self.leaf);
        let order = column.sort_order();
        let is_bytes = matches!(
            column.physical_type(),
            Type::BYTE_ARRAY | Type::FIXED_LEN_BYTE_ARRAY
        );
        // Before it took Arrow's version numbers, parquet-cpp misordered such decimals.
        let misordered = is_bytes
            && column.converted_type() == ConvertedType::DECIMAL
            && (file.created_by()).is_some_and(|by| by.starts_with("parquet-cpp version"));
        if order == SortOrder::UNDEFINED || column.physical_type() == Type::INT96 || misordered {
            return false;
        }
        match file.column_order(self.leaf) {
            ColumnOrder::UNKNOWN => false,
            ColumnOrder::TYPE_DEFINED_ORDER(_) if !legacy => true,
            _ => column.physical_type() == Type::BOOLEAN || order == SortOrder::SIGNED && !is_bytes,
        }
    }
}
