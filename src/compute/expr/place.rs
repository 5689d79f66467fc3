//! Expressions that only name an array which a batch already holds.

use arrow::datatypes::{DataType, Schema};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::functions::core::getfield::GetFieldFunc;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};

use super::functions::literal_text;
use crate::array::{DeviceArray, DeviceBatch, Layout};

/// A column, or a field at any depth of a column of structs. The scans have made the fields of a
/// null struct null.
#[derive(Clone, PartialEq)]
pub(crate) struct Place {
    pub(crate) column: usize,
    fields: Vec<usize>,
}

impl Place {
    pub(super) fn column(column: usize) -> Self {
        let fields = Vec::new();
        Self { column, fields }
    }

    /// The items of the list that is here.
    pub(super) fn items(mut self) -> Self {
        self.fields.push(0);
        self
    }

    /// `None` if `expr` has to be computed.
    pub(crate) fn of(expr: &dyn PhysicalExpr, schema: &Schema) -> Option<Self> {
        if let Some(column) = expr.downcast_ref::<Column>() {
            return Some(Self::column(column.index()));
        }
        let call = ScalarFunctionExpr::try_downcast_func::<GetFieldFunc>(expr)?;
        let (base, names) = call.args().split_first()?;
        let mut place = Self::of(base.as_ref(), schema)?;
        let mut data_type = &base.data_type(schema).ok()?;
        for name in names {
            let DataType::Struct(fields) = data_type else {
                return None;
            };
            let (index, field) = fields.find(literal_text(name)?)?;
            place.fields.push(index);
            data_type = field.data_type();
        }
        Some(place)
    }

    pub(super) fn within<'a>(&self, batch: &'a DeviceBatch) -> Result<&'a DeviceArray> {
        let field = |array: &'a DeviceArray, index: &usize| match &array.layout {
            Layout::Struct(fields) => fields.get(*index),
            Layout::List { child, .. } => Some(&**child),
            _ => None,
        };
        let column = batch.columns().get(self.column);
        let found = column.and_then(|column| self.fields.iter().try_fold(column, field));
        found.ok_or_else(|| internal_datafusion_err!("An expression's column is missing"))
    }
}
