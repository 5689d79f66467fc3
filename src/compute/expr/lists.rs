//! Writes the functions of a stored list.

use arrow::datatypes::DataType;
use datafusion::common::{Result, not_impl_err};
use datafusion::functions_nested::array_has::ArrayHas;
use datafusion::functions_nested::extract::ArrayElement;
use datafusion::functions_nested::length::ArrayLength;
use datafusion::physical_expr::ScalarFunctionExpr;

use super::Place;
use super::functions::is;
use super::writer::{Value, Writer, c_type};
use crate::array::plain_type;

impl Writer<'_> {
    /// `None` unless `call` is one.
    pub(super) fn of_list(&mut self, call: &ScalarFunctionExpr) -> Result<Option<Value>> {
        let Some((list, rest)) = call.args().split_first() else {
            return Ok(None);
        };
        let place = Place::of(list.as_ref(), self.schema);
        let (Some(place), DataType::List(item) | DataType::LargeList(item)) =
            (place, list.data_type(self.schema)?)
        else {
            return Ok(None);
        };
        let (item_type, input) = (plain_type(item.data_type()), self.input_at(place.clone()));
        let items = Value {
            code: format!("items_of(job, {input}, row)"),
            is_valid: format!("has_input(job, {input}, row)"),
            data_type: DataType::Null,
        };
        let value = match rest {
            [] if is::<ArrayLength>(call) => {
                self.apply(call.return_type(), &[&items], format!("{items}.size"))?
            }
            [wanted] if is::<ArrayHas>(call) => {
                let (wanted, input) = (self.value(wanted)?, self.input_at(place.items()));
                if wanted.data_type != *item_type || item_type.is_floating() || item_type.is_null()
                {
                    return not_impl_err!("array_has of {item_type} is not supported");
                }
                let c_type = c_type(item_type)?;
                let code = format!("has_item<{c_type}>(job, {input}, {items}, {wanted})");
                self.apply(&DataType::Boolean, &[&items, &wanted], code)?
            }
            [position] if is::<ArrayElement>(call) && !item_type.is_null() => {
                let (position, input) = (self.value(position)?, self.input_at(place.items()));
                let code = format!("item_at(job, {input}, {items}, {position}, fault)");
                let item = self.apply(&DataType::Int64, &[&items, &position], code)?;
                let code = format!("input<{}>(job, {input}, {item})", c_type(item_type)?);
                let is_there = format!("{item} >= 0");
                self.apply(item_type, &[&item.only_if(&is_there)], code)?
            }
            _ => return Ok(None),
        };
        Ok(Some(value))
    }
}
