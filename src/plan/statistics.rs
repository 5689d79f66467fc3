//! The rule that hides from the planner the bounds that prove nothing.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{ColumnStatistics, Result, Statistics};
use datafusion::datasource::physical_plan::{
    FileGroup, FileScanConfig, FileScanConfigBuilder, ParquetSource,
};
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;

use crate::format::zones::value_type;
use crate::options::{GpuMode, GpuOptions};

/// Removes from Parquet scans the bounds that would let the planner answer `min` or `max`, skip a
/// file or drop a sort wrongly. It goes before every other physical rule.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct ProvenStatisticsRule;

impl ProvenStatisticsRule {
    pub(crate) const NAME: &str = "gpu_proven_statistics";

    /// Creates the rule.
    pub fn new() -> Self {
        Self
    }
}

impl PhysicalOptimizerRule for ProvenStatisticsRule {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        if GpuOptions::of(config).mode == GpuMode::Off {
            return Ok(plan);
        }
        let plan = plan.transform_up(|node| {
            let exec = node.downcast_ref::<DataSourceExec>();
            let scan = exec.and_then(DataSourceExec::downcast_to_file_source::<ParquetSource>);
            let proven = scan.and_then(|(config, _)| without_unproven_bounds(config));
            Ok(match proven {
                Some(config) => Transformed::yes(DataSourceExec::from_data_source(config) as _),
                None => Transformed::no(node),
            })
        });
        plan.data()
    }

    fn name(&self) -> &str {
        Self::NAME
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// `config` without two kinds of bound, or `None` if it has neither:
///
/// - Those of a float column, which leave NaN out.
/// - Those of a sort key in a file where it may be null. DataFusion takes sorted files whose
///   bounds do not overlap to be sorted end to end, which their nulls are not.
pub fn without_unproven_bounds(config: &FileScanConfig) -> Option<FileScanConfig> {
    let fields = config.file_schema().fields();
    let keys = config.output_ordering.iter().flatten();
    let keys = keys.flat_map(|key| collect_columns(&key.expr));
    let keys: HashSet<usize> = keys.map(|column| column.index()).collect();
    let is_float = |column: usize| {
        (fields.get(column)).is_some_and(|field| value_type(field.data_type()).is_floating())
    };
    let is_unproven_in_file = |column: usize, statistics: &ColumnStatistics| {
        is_float(column) || keys.contains(&column) && statistics.null_count != Precision::Exact(0)
    };
    let is_unproven = |column: usize, _: &ColumnStatistics| is_float(column);

    let table = without_bounds(&config.statistics(), &is_unproven);
    let files = config.file_groups.iter().flat_map(FileGroup::iter);
    let mut of_files = files.filter_map(|file| file.statistics.as_deref());
    if table.is_none() && !of_files.any(|it| without_bounds(it, &is_unproven_in_file).is_some()) {
        return None;
    }
    let groups = config.file_groups.iter().map(|group| {
        let files = group.iter().cloned().map(|mut file| {
            let statistics = file.statistics.as_deref();
            if let Some(stripped) = statistics.and_then(|s| without_bounds(s, &is_unproven_in_file))
            {
                file.statistics = Some(Arc::new(stripped));
            }
            file
        });
        let files = FileGroup::from_iter(files);
        match group.file_statistics(None) {
            Some(all) => {
                let all = without_bounds(all, &is_unproven).unwrap_or_else(|| all.clone());
                files.with_statistics(Arc::new(all))
            }
            None => files,
        }
    });
    let config = FileScanConfigBuilder::from(config.clone())
        .with_file_groups(groups.collect())
        .with_statistics(table.unwrap_or_else(|| config.statistics()));
    Some(config.build())
}

type Unproven<'a> = &'a dyn Fn(usize, &ColumnStatistics) -> bool;

/// `None` if no column that `is_unproven` has bounds.
fn without_bounds(statistics: &Statistics, is_unproven: Unproven) -> Option<Statistics> {
    let mut stripped = None;
    for (index, column) in statistics.column_statistics.iter().enumerate() {
        let bound = column
            .min_value
            .get_value()
            .or(column.max_value.get_value());
        if bound.is_some() && is_unproven(index, column) {
            let stripped = stripped.get_or_insert_with(|| statistics.clone());
            let column = &mut stripped.column_statistics[index];
            column.min_value = Precision::Absent;
            column.max_value = Precision::Absent;
        }
    }
    stripped
}
