//! Conditions on one column of strings. Where a batch has it as codes, DataFusion answers once for
//! each word, and the kernel looks each row's answer up.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Schema};
use datafusion::common::Result;
use datafusion::physical_expr::utils::collect_columns;
use itertools::Itertools;

use super::over_columns;
use super::writer::Expr;
use crate::array::{DeviceBatch, Layout};
use crate::compute::values::Kind;

pub(super) struct Condition {
    /// Over that column alone.
    expr: Expr,
    pub(super) column: usize,
}

impl Condition {
    /// `None` unless `expr` is one.
    pub(super) fn of(expr: &Expr, schema: &Schema) -> Option<Self> {
        expr.data_type(schema)
            .ok()
            .filter(|it| *it == DataType::Boolean)?;
        let column = collect_columns(expr)
            .into_iter()
            .exactly_one()
            .ok()?
            .index();
        let kind = Kind::of(schema.field(column).data_type());
        kind.ok().filter(|kind| *kind == Kind::Views)?;
        let expr = over_columns(expr, &[column]).ok()?;
        Some(Self { expr, column })
    }

    /// A byte for each word, as the kernel's `answer_for` reads it. There are none if the column is not
    /// coded, or if a word fails, since no row may have that word.
    pub(super) fn answers(&self, batch: &DeviceBatch) -> Vec<u8> {
        let column = &batch.columns()[self.column];
        let Layout::Coded { words, .. } = &column.layout else {
            return Vec::new();
        };
        let evaluate = || -> Result<_> {
            let schema = Arc::new(batch.schema().project(&[self.column])?);
            let words = cast(&words.on_host, &column.data_type)?;
            let words = RecordBatch::try_new(schema, vec![words])?;
            let answers = self.expr.evaluate(&words)?.into_array(words.num_rows())?;
            let bytes = answers.as_boolean().iter();
            Ok(bytes
                .map(|it| it.map_or(1, |is| 2 + u8::from(is)))
                .collect())
        };
        evaluate().unwrap_or_default()
    }
}
