//! Decides which zones (files, row groups or pages) may hold rows that match a predicate.
//!
//! DataFusion's [`PruningPredicate`] does the work. It is shown only bounds that prove its
//! conclusion, which two kinds do not:
//!
//! - Float bounds leave NaN out, and NaN sorts below or above every number, by its sign. So a zone
//!   goes only if it would also go were the column all NaN, of either sign.
//! - Bounds say nothing about a cast that does not keep order, such as a timestamp's time of day.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Float32Array, Float64Array, UInt64Array};
use arrow::compute::{cast, nullif};
use arrow::datatypes::{DataType, Float64Type, Schema, SchemaRef};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, Result, ScalarValue};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{CastExpr, NegativeExpr, TryCastExpr};
use datafusion::physical_expr::utils::{Guarantee, LiteralGuarantee, collect_columns};
use datafusion::physical_optimizer::pruning::{
    PruningPredicate, PruningPredicateBuilder, PruningStatistics,
};
use itertools::Itertools;

/// A predicate, ready to be held against zone statistics.
pub struct ZonePruner {
    predicate: Arc<PruningPredicate>,
    /// The columns that the predicate reads.
    columns: Vec<String>,
    /// Those of them whose bounds prove nothing as they are.
    withheld: HashSet<String>,
    /// Those of the withheld that prove something once NaN is allowed for.
    floats: Vec<(String, DataType)>,
}

impl ZonePruner {
    /// `None` if no statistics could rule a zone out. Dynamic filters are taken as they stand now.
    pub fn new(
        predicate: &Arc<dyn PhysicalExpr>,
        schema: &SchemaRef,
        max_in_list_size: usize,
    ) -> Option<Self> {
        let predicate = PruningPredicateBuilder::new()
            .with_file_schema(Arc::clone(schema))
            .with_max_in_list_size(max_in_list_size)
            .build(Arc::clone(predicate))?;
        let columns = column_names(predicate.orig_expr()).sorted().collect_vec();
        let mut withheld = reordered_columns(predicate.orig_expr(), schema).ok()?;
        let mut floats = Vec::new();
        for name in &columns {
            let data_type = value_type(schema.field_with_name(name).ok()?.data_type());
            if data_type.is_floating() && withheld.insert(name.clone()) {
                floats.push((name.clone(), data_type.clone()));
            }
        }
        Some(Self {
            predicate,
            columns,
            withheld,
            floats,
        })
    }

    /// The columns whose statistics are of use.
    pub fn columns(&self) -> &[String] {
        &self.columns
    }

    /// The columns that must equal one of a few values, which a bloom filter can rule out.
    pub fn lookups(&self) -> impl Iterator<Item = &LiteralGuarantee> {
        let guarantees = self.predicate.literal_guarantees().iter();
        guarantees.filter(|guarantee| guarantee.guarantee == Guarantee::In)
    }

    /// For each zone, whether it may hold a matching row.
    pub fn may_match(&self, zones: &dyn PruningStatistics) -> Vec<bool> {
        let mut keep = self.evaluate(zones, None);
        for (name, data_type) in &self.floats {
            let Some(ranges) = float_ranges(zones, name, data_type) else {
                continue;
            };
            let [numbers, below, above] =
                ranges.map(|bounds| self.evaluate(zones, Some((name, &bounds))));
            for (zone, keep) in keep.iter_mut().enumerate() {
                *keep &= numbers[zone] || below[zone] || above[zone];
            }
        }
        keep
    }

    fn evaluate(&self, zones: &dyn PruningStatistics, shown: Option<(&str, &Bounds)>) -> Vec<bool> {
        let proven = ProvenZones {
            zones,
            withheld: &self.withheld,
            shown,
        };
        // A bound may fail a cast that no row the query uses would fail.
        let keep = self.predicate.prune(&proven);
        keep.unwrap_or_else(|_| vec![true; zones.num_containers()])
    }
}

/// One column's statistics in each of some zones. What is not known is null or `None`.
#[derive(Clone)]
pub struct ColumnZones {
    pub min: Option<ArrayRef>,
    pub max: Option<ArrayRef>,
    pub nulls: UInt64Array,
}

/// The statistics of some row groups or pages.
pub struct Zones<'a> {
    pub rows: UInt64Array,
    pub columns: HashMap<&'a str, ColumnZones>,
}

impl PruningStatistics for Zones<'_> {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        self.columns.get(column.name())?.min.clone()
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        self.columns.get(column.name())?.max.clone()
    }

    fn num_containers(&self) -> usize {
        self.rows.len()
    }

    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        Some(Arc::new(self.columns.get(column.name())?.nulls.clone()))
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(Arc::new(self.rows.clone()))
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}

/// The type of a column's values, whether or not they are in a dictionary.
pub fn value_type(data_type: &DataType) -> &DataType {
    match data_type {
        DataType::Dictionary(_, values) => values,
        other => other,
    }
}

fn column_names(expr: &Arc<dyn PhysicalExpr>) -> impl Iterator<Item = String> + use<> {
    let columns = collect_columns(expr).into_iter();
    columns.map(|column| column.name().to_owned())
}

/// The columns under an operation that DataFusion assumes to keep order, but that does not.
fn reordered_columns(expr: &Arc<dyn PhysicalExpr>, schema: &Schema) -> Result<HashSet<String>> {
    let mut columns = HashSet::new();
    expr.apply(|node| {
        let reorders = if node.is::<CastExpr>() || node.is::<TryCastExpr>() {
            let from = node.children()[0].data_type(schema)?;
            !cast_keeps_order(value_type(&from), value_type(&node.data_type(schema)?))
        } else {
            // The least integer is its own negation.
            node.is::<NegativeExpr>()
        };
        if reorders {
            columns.extend(column_names(node));
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(columns)
}

fn cast_keeps_order(from: &DataType, to: &DataType) -> bool {
    use DataType::{Date32, Date64, Timestamp};
    let is_instant = |data_type| matches!(data_type, &Date32 | &Date64 | &Timestamp(..));
    from == to
        || (from.is_numeric() && to.is_numeric())
        || (from.is_string() && to.is_string())
        || (is_instant(from) && is_instant(to))
}

/// The least and the greatest value of each zone.
type Bounds = [ArrayRef; 2];

/// The three ranges that between them hold every value of a float column: its numbers, the
/// negative NaNs and the positive NaNs.
fn float_ranges(
    zones: &dyn PruningStatistics,
    name: &str,
    data_type: &DataType,
) -> Option<[Bounds; 3]> {
    let column = Column::from_name(name);
    let min = cast(&zones.min_values(&column)?, &DataType::Float64).ok()?;
    let max = cast(&zones.max_values(&column)?, &DataType::Float64).ok()?;
    let [min, max] = [&min, &max].map(|bound| bound.as_primitive::<Float64Type>());
    // A writer that let NaN into one bound may have spoilt the other.
    let spoilt = BooleanArray::from_iter(min.iter().zip(max).map(|bounds| match bounds {
        (Some(min), Some(max)) => Some(min.is_nan() || max.is_nan()),
        _ => Some(true),
    }));
    // Writers do not tell the zeros apart.
    let widen = |bound: &Float64Array, zero: f64| {
        let widened = bound.unary::<_, Float64Type>(|v| if v == 0.0 { zero } else { v });
        nullif(&widened, &spoilt).ok()
    };
    let numbers = [widen(min, -0.0)?, widen(max, 0.0)?];

    let count = zones.num_containers();
    let nans = |double: [u64; 2], single: [u32; 2]| match data_type {
        DataType::Float64 => Some(
            double.map(|bits| Arc::new(Float64Array::from_value(f64::from_bits(bits), count)) as _),
        ),
        DataType::Float32 => Some(
            single.map(|bits| Arc::new(Float32Array::from_value(f32::from_bits(bits), count)) as _),
        ),
        _ => None,
    };
    // Only quiet NaNs keep their order through a cast, and no arithmetic makes the others.
    let below = nans([u64::MAX, 0xfff8 << 48], [u32::MAX, 0xffc0 << 16])?;
    let above = nans([0x7ff8 << 48, u64::MAX >> 1], [0x7fc0 << 16, u32::MAX >> 1])?;
    Some([numbers, below, above])
}

/// `zones` without the bounds of the `withheld` columns, but for one whose bounds are `shown`.
struct ProvenZones<'a> {
    zones: &'a dyn PruningStatistics,
    withheld: &'a HashSet<String>,
    shown: Option<(&'a str, &'a Bounds)>,
}

impl ProvenZones<'_> {
    fn bound(
        &self,
        column: &Column,
        end: usize,
        stored: impl FnOnce() -> Option<ArrayRef>,
    ) -> Option<ArrayRef> {
        match self.shown {
            Some((name, bounds)) if name == column.name => Some(Arc::clone(&bounds[end])),
            _ if self.withheld.contains(&column.name) => None,
            _ => stored(),
        }
    }
}

impl PruningStatistics for ProvenZones<'_> {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        self.bound(column, 0, || self.zones.min_values(column))
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        self.bound(column, 1, || self.zones.max_values(column))
    }

    fn num_containers(&self) -> usize {
        self.zones.num_containers()
    }

    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        self.zones.null_counts(column)
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        self.zones.row_counts()
    }

    fn contained(&self, column: &Column, values: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        self.zones.contained(column, values)
    }
}
