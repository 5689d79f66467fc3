//! The selected columns as the kernels need to know them: for each array of the Arrow schema, the
//! levels at which it has a slot and a value, and for each leaf, how its values are converted.

use arrow::datatypes::{DataType, Field, FieldRef, IntervalUnit, SchemaRef, TimeUnit};
use datafusion::common::{Result, not_impl_err};
use parquet::basic::Type as Physical;
use parquet::schema::types::{ColumnDescPtr, ColumnDescriptor};

use super::tables::Conversion;
use crate::array::{VIEW_BYTES, fixed_width};
use crate::format::parquet::selection::ParquetSelection;

/// The kernels compare levels as 7-bit numbers.
const HIGHEST_LEVEL: i16 = 126;
const WIDEST_VALUE: usize = 1 << 20;

pub(super) struct Columns {
    pub(super) schema: SchemaRef,
    pub(super) roots: Vec<Node>,
    pub(super) leaves: Vec<LeafColumn>,
}

pub(super) struct Node {
    pub(super) data_type: DataType,
    /// The number of lists around it.
    pub(super) depth: u8,
    /// The least definition level of a slot that is not null, if any can be.
    pub(super) valid_level: Option<u8>,
    /// The first leaf at or under it, in [`Columns::leaves`].
    pub(super) leaf: usize,
    pub(super) children: Children,
}

pub(super) enum Children {
    None,
    Fields(Vec<Node>),
    Items(Box<Node>),
}

pub(super) struct LeafColumn {
    /// Among the file's leaves.
    pub(super) index: usize,
    pub(super) descriptor: ColumnDescPtr,
    /// For each depth, the least definition level that makes a slot there.
    pub(super) slot_levels: Vec<u8>,
    pub(super) conversion: Conversion,
    pub(super) stored_width: usize,
    pub(super) width: usize,
    pub(super) parameter: u32,
}

impl Columns {
    pub(super) fn try_new(selection: &ParquetSelection) -> Result<Self> {
        let schema = selection.schema();
        let mut walk = Walk {
            selection,
            unvisited: selection.leaf_indices().collect(),
            leaves: vec![],
        };
        walk.unvisited.reverse();
        let roots = schema
            .fields()
            .iter()
            .map(|field| walk.node(field, 0, &[0]));
        let roots = roots.collect::<Result<_>>()?;
        Ok(Self {
            schema,
            roots,
            leaves: walk.leaves,
        })
    }
}

/// Arrow's nesting mirrors Parquet's whichever form of list the file uses: a nullable field adds a
/// definition level, and a list adds one of each kind.
struct Walk<'a> {
    selection: &'a ParquetSelection,
    unvisited: Vec<usize>,
    leaves: Vec<LeafColumn>,
}

impl Walk<'_> {
    fn node(&mut self, field: &Field, level: i16, slot_levels: &[u8]) -> Result<Node> {
        let level = level + i16::from(field.is_nullable());
        if level > HIGHEST_LEVEL {
            return not_impl_err!("nesting of more than {HIGHEST_LEVEL} levels");
        }
        let leaf = self.leaves.len();
        let mut valid_level = level as u8;
        let children = match field.data_type() {
            DataType::Struct(fields) => {
                let nodes = fields
                    .iter()
                    .map(|field| self.node(field, level, slot_levels));
                Children::Fields(nodes.collect::<Result<_>>()?)
            }
            data_type => match item_field(data_type) {
                Some(item) => {
                    let slot_levels = [slot_levels, &[level as u8 + 1]].concat();
                    Children::Items(Box::new(self.node(item, level + 1, &slot_levels)?))
                }
                None => {
                    valid_level = self.leaf(data_type, level, slot_levels)?;
                    Children::None
                }
            },
        };
        if self.leaves.len() == leaf {
            return not_impl_err!("a struct without fields");
        }
        let depth = slot_levels.len() - 1;
        Ok(Node {
            data_type: field.data_type().clone(),
            depth: depth as u8,
            valid_level: (valid_level > slot_levels[depth]).then_some(valid_level),
            leaf,
            children,
        })
    }

    /// Returns the leaf's highest definition level.
    fn leaf(&mut self, data_type: &DataType, level: i16, slot_levels: &[u8]) -> Result<u8> {
        let Some(index) = self.unvisited.pop() else {
            return not_impl_err!("a column that is not in the file");
        };
        let descriptor = self.selection.metadata.parquet_schema().column(index);
        // Some writers make a map's key optional, which Arrow's schema does not show.
        let is_optional_key = descriptor.max_def_level() == level + 1
            && descriptor.self_type().is_optional()
            && slot_levels.len() > 1
            && slot_levels.last() == Some(&(level as u8));
        let level = level + i16::from(is_optional_key);
        let levels = (
            descriptor.max_def_level(),
            descriptor.max_rep_level() as usize + 1,
        );
        if levels != (level, slot_levels.len()) || level > HIGHEST_LEVEL {
            return not_impl_err!("the nesting of column {}", descriptor.path());
        }
        let stored_width = match descriptor.physical_type() {
            Physical::BOOLEAN | Physical::BYTE_ARRAY => 0,
            Physical::INT32 | Physical::FLOAT => 4,
            Physical::INT64 | Physical::DOUBLE => 8,
            Physical::INT96 => 12,
            Physical::FIXED_LEN_BYTE_ARRAY => match descriptor.type_length() as usize {
                width @ 1..=WIDEST_VALUE => width,
                width => return not_impl_err!("values of {width} bytes"),
            },
        };
        let (conversion, width, parameter) = conversion(&descriptor, stored_width, data_type)?;
        let slot_levels = slot_levels.to_vec();
        self.leaves.push(LeafColumn {
            index,
            descriptor,
            slot_levels,
            conversion,
            stored_width,
            width,
            parameter,
        });
        Ok(level as u8)
    }
}

fn item_field(data_type: &DataType) -> Option<&FieldRef> {
    match data_type {
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::ListView(item)
        | DataType::LargeListView(item)
        | DataType::FixedSizeList(item, _)
        | DataType::Map(item, _) => Some(item),
        _ => None,
    }
}

/// The conversion, the width of its result, and its parameter.
fn conversion(
    column: &ColumnDescriptor,
    stored_width: usize,
    data_type: &DataType,
) -> Result<(Conversion, usize, u32)> {
    use DataType::*;
    let fixed = |conversion, parameter| Ok((conversion, fixed_width(data_type)?, parameter));
    match (column.physical_type(), data_type) {
        (_, Dictionary(_, values)) => conversion(column, stored_width, values),
        (_, Null) => Ok((Conversion::Nothing, 0, 0)),
        (Physical::BOOLEAN, Boolean) => Ok((Conversion::Bit, 0, 0)),
        (Physical::INT32, Date64) => fixed(Conversion::DaysToMillis, 0),
        (Physical::INT32 | Physical::INT64 | Physical::FLOAT | Physical::DOUBLE, _) => {
            fixed(Conversion::LittleEndian, 0)
        }
        (Physical::INT96, Timestamp(unit, _)) => match unit {
            TimeUnit::Second => fixed(Conversion::Int96, 1_000_000_000),
            TimeUnit::Millisecond => fixed(Conversion::Int96, 1_000_000),
            TimeUnit::Microsecond => fixed(Conversion::Int96, 1_000),
            TimeUnit::Nanosecond => fixed(Conversion::Int96, 1),
        },
        (Physical::BYTE_ARRAY, Utf8 | LargeUtf8 | Utf8View) => {
            Ok((Conversion::TextView, VIEW_BYTES, 0))
        }
        (Physical::BYTE_ARRAY, Binary | LargeBinary | BinaryView) => {
            Ok((Conversion::View, VIEW_BYTES, 0))
        }
        (_, decimal) if decimal.is_decimal() && stored_width <= fixed_width(decimal)? => {
            fixed(Conversion::BigEndian, 0)
        }
        // An interval is stored as months, days and milliseconds.
        (Physical::FIXED_LEN_BYTE_ARRAY, Interval(IntervalUnit::DayTime)) if stored_width == 12 => {
            fixed(Conversion::LittleEndian, 4)
        }
        (Physical::FIXED_LEN_BYTE_ARRAY, Interval(IntervalUnit::YearMonth))
            if stored_width == 12 =>
        {
            fixed(Conversion::LittleEndian, 0)
        }
        (Physical::FIXED_LEN_BYTE_ARRAY, Float16 | FixedSizeBinary(_))
            if fixed_width(data_type)? == stored_width =>
        {
            match stored_width {
                1 | 2 | 4 | 8 | 16 | 32 => fixed(Conversion::LittleEndian, 0),
                _ => fixed(Conversion::Bytes, 0),
            }
        }
        (physical, _) => not_impl_err!("{physical} read as {data_type}"),
    }
}
