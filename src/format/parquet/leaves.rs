//! Finds the leaf columns that expressions read.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Fields};
use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::functions::core::getfield::GetFieldFunc;
use datafusion::physical_expr::expressions::{Column, Literal};
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};

/// The leaves of `fields` that `exprs` read. One field of a struct takes only its own leaves.
pub fn leaves_read<'a>(
    exprs: impl IntoIterator<Item = &'a Arc<dyn PhysicalExpr>>,
    fields: &Fields,
) -> Result<Vec<usize>> {
    let roots = by_name(fields);
    let mut leaves = Vec::new();
    for expr in exprs {
        expr.apply(|node| {
            let Some((name, path)) = field_path(node) else {
                return Ok(TreeNodeRecursion::Continue);
            };
            if let Some((field, range)) = roots.get(name) {
                leaves.extend(narrow(field, range.clone(), &path));
            }
            Ok(TreeNodeRecursion::Jump)
        })?;
    }
    Ok(leaves)
}

/// Each of `fields`, with its leaves.
pub(super) fn by_name(fields: &Fields) -> HashMap<&str, (&FieldRef, Range<usize>)> {
    let all = leaf_ranges(fields, 0);
    all.map(|(field, leaves)| (field.name().as_str(), (field, leaves)))
        .collect()
}

/// The column and the keys of `column['a']['b']`, or of a bare column.
fn field_path(expr: &Arc<dyn PhysicalExpr>) -> Option<(&str, Vec<&str>)> {
    if let Some(column) = expr.downcast_ref::<Column>() {
        return Some((column.name(), Vec::new()));
    }
    let call = ScalarFunctionExpr::try_downcast_func::<GetFieldFunc>(expr.as_ref())?;
    let (base, keys) = call.args().split_first()?;
    let (name, mut path) = field_path(base)?;
    for key in keys {
        path.push(key.downcast_ref::<Literal>()?.value().try_as_str()??);
    }
    Some((name, path))
}

/// The part of `field`'s `leaves` that lies under `path`, as far as that runs through structs.
fn narrow(field: &FieldRef, leaves: Range<usize>, path: &[&str]) -> Range<usize> {
    if let (DataType::Struct(fields), [name, rest @ ..]) = (field.data_type(), path)
        && let Some((child, leaves)) =
            leaf_ranges(fields, leaves.start).find(|(child, _)| child.name() == name)
    {
        return narrow(child, leaves, rest);
    }
    leaves
}

/// Each field with its leaves, numbered depth first from `first`.
fn leaf_ranges(fields: &Fields, first: usize) -> impl Iterator<Item = (&FieldRef, Range<usize>)> {
    fields.iter().scan(first, |next, field| {
        let start = *next;
        if field.data_type().is_nested() {
            Fields::from([Arc::clone(field)]).filter_leaves(|_, _| {
                *next += 1;
                false
            });
        } else {
            *next += 1;
        }
        Some((field, start..*next))
    })
}
