//! Grouping sets, as `ROLLUP` and `CUBE` make them. The rows are grouped once, by all the keys, and
//! each set's groups are made of those.
//!
//! A set's id is one more key, so that the groups of all the sets can be kept together.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::Schema;
use datafusion::common::{Result, ScalarValue, not_impl_err};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::lit;
use datafusion::physical_plan::aggregates::{PhysicalGroupBy, evaluate_group_by};
use datafusion::physical_plan::metrics::Count;
use itertools::izip;

use crate::array::DeviceBatch;
use crate::compute::expr::Program;
use crate::compute::values::null_array;
use crate::device::{Module, Stream};

/// Each set may have as many groups as a batch has rows, and kernels number rows in 31 bits.
const MOST_SETS: usize = 32;

pub(super) struct GroupingSet {
    /// For each key, whether the set leaves it out.
    is_null: Vec<bool>,
    pub(super) id: Arc<dyn PhysicalExpr>,
    id_column: Program,
    /// One row: a null for each key, and the id.
    null_keys: Vec<ArrayRef>,
}

impl GroupingSet {
    /// Those of `group_by`, of which a plain `GROUP BY` has none.
    pub(super) fn all_of(group_by: &PhysicalGroupBy) -> Result<Vec<Self>> {
        let (nulls, sets) = (group_by.null_expr(), group_by.groups());
        if !group_by.has_grouping_set() {
            return Ok(Vec::new());
        }
        if !(1..=MOST_SETS).contains(&sets.len()) {
            return not_impl_err!("over {MOST_SETS} grouping sets are not supported");
        }
        let (schema, options) = (Schema::empty(), RecordBatchOptions::new());
        let options = options.with_row_count(Some(1));
        let row = RecordBatch::try_new_with_options(Arc::new(schema), Vec::new(), &options)?;
        let of_nulls = PhysicalGroupBy::new(nulls.to_vec(), nulls.to_vec(), sets.to_vec(), true);
        let set = |(is_null, null_keys): (&Vec<bool>, Vec<ArrayRef>)| {
            let id = lit(ScalarValue::try_from_array(&null_keys[nulls.len()], 0)?);
            Ok(Self {
                is_null: is_null.clone(),
                id_column: Program::try_new(vec![Arc::clone(&id)], &row.schema())?,
                id,
                null_keys,
            })
        };
        izip!(sets, evaluate_group_by(&of_nulls, &row)?)
            .map(set)
            .collect()
    }

    pub(super) fn has_every_key(&self) -> bool {
        !self.is_null.contains(&true)
    }

    /// The keys of its one group, if it has that even where there are no rows.
    pub(super) fn keys_of_total(&self) -> Option<&[ArrayRef]> {
        (!self.is_null.contains(&false)).then_some(&self.null_keys)
    }

    pub(super) fn module(&self) -> Option<&'static Module> {
        self.id_column.module()
    }

    /// `groups`, which start with all the keys and an id, with this set's in their place.
    pub(super) fn rekey(&self, stream: &Stream, groups: &DeviceBatch) -> Result<DeviceBatch> {
        let (mut columns, rows) = (groups.columns().to_vec(), groups.num_rows());
        for (key, _) in izip!(&mut columns, &self.is_null).filter(|(_, is_null)| **is_null) {
            *key = null_array(stream, &key.data_type, rows)?;
        }
        let mut id = self.id_column.evaluate(stream, groups, &Count::new())?;
        columns[self.is_null.len()] = id.remove(0);
        DeviceBatch::unnamed(stream, columns, rows)
    }
}
