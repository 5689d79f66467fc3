//! What a footer proves about its whole file, for the planner.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use datafusion::common::stats::Precision;
use datafusion::common::{ColumnStatistics, Statistics};
use vortex::dtype::PType;
use vortex::expr::stats::{Precision as StoredPrecision, Stat};
use vortex::scalar::Scalar;
use vortex_datafusion::convert::TryToDataFusion;

use super::footer::VortexFooter;
use super::selection::VortexMetadata;
use crate::array::VIEW_BYTES;

/// The statistics of the columns of `table_schema` in one file. All that is exact is proven, but
/// for float bounds, which leave NaN out.
pub fn file_statistics(footer: Arc<VortexFooter>, table_schema: &Schema) -> Statistics {
    let metadata = &VortexMetadata::new(footer, table_schema);
    let rows = metadata.footer.rows();
    let mut statistics = Statistics::default().with_num_rows(Precision::Exact(rows));
    for field in table_schema.fields() {
        let width = field
            .data_type()
            .primitive_width()
            .unwrap_or(2 * VIEW_BYTES);
        let bytes = rows.saturating_mul(width);
        let column = of_column(metadata, field).unwrap_or_default();
        statistics =
            statistics.add_column_statistics(column.with_byte_size(Precision::Inexact(bytes)));
    }
    // As for Parquet there is no total, so joins over strings choose their sides by rows.
    statistics
}

/// `None` unless the file stores `field` in the table's type: a cast may change order and nulls.
fn of_column(metadata: &VortexMetadata, field: &Field) -> Option<ColumnStatistics> {
    let (index, stored) = metadata.schema.fields().find(field.name())?;
    let footer = &metadata.footer.stored;
    let is_plain = !footer.dtype().is_nullable() && !field.data_type().is_nested();
    let all = footer
        .statistics()
        .filter(|_| is_plain && stored.data_type() == field.data_type())?;
    let (set, dtype) = (all.stats_sets().get(index)?, all.dtypes().get(index)?);
    let bound = |stat: Stat| {
        precision(set.get(stat).and_then(|value| {
            let scalar = Scalar::try_new(stat.dtype(dtype)?, Some(value)).ok()?;
            scalar.try_to_df().ok()?.cast_to(field.data_type()).ok()
        }))
    };
    Some(ColumnStatistics {
        null_count: precision(set.get_as::<usize>(Stat::NullCount, &PType::U64.into())),
        min_value: bound(Stat::Min),
        max_value: bound(Stat::Max),
        ..ColumnStatistics::new_unknown()
    })
}

fn precision<T>(stored: StoredPrecision<T>) -> Precision<T>
where
    T: std::fmt::Debug + Clone + Eq + PartialOrd,
{
    match stored {
        StoredPrecision::Exact(value) => Precision::Exact(value),
        StoredPrecision::Inexact(value) => Precision::Inexact(value),
        StoredPrecision::Absent => Precision::Absent,
    }
}
