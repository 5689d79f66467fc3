//! Seeded random Arrow data of any type.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer};
use arrow::compute::{cast, take};
use arrow::datatypes::*;
use rand::prelude::*;

pub fn seeded(seed: u64) -> StdRng {
    StdRng::seed_from_u64(seed)
}

/// What the values look like.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The share of nulls in each nullable field.
    pub nulls: f64,
    /// Leaves draw from this many values, in runs.
    pub distinct: Option<usize>,
    pub longest_string: usize,
    pub longest_list: usize,
}

impl Default for Shape {
    fn default() -> Self {
        Self {
            nulls: 0.2,
            distinct: None,
            longest_string: 30,
            longest_list: 5,
        }
    }
}

pub fn flat_types() -> Vec<DataType> {
    use DataType::*;
    let mut types = vec![
        Boolean, Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64,
    ];
    types.extend([Float16, Float32, Float64, Date32, Date64]);
    types.extend([Time32(TimeUnit::Millisecond), Time64(TimeUnit::Microsecond)]);
    types.extend([
        Duration(TimeUnit::Nanosecond),
        Timestamp(TimeUnit::Second, None),
    ]);
    types.push(Timestamp(TimeUnit::Microsecond, Some("+01:00".into())));
    types.extend([
        Interval(IntervalUnit::YearMonth),
        Interval(IntervalUnit::DayTime),
    ]);
    types.extend([
        Decimal32(7, 2),
        Decimal64(15, 2),
        Decimal128(5, 1),
        Decimal128(18, 4),
    ]);
    types.extend([Decimal128(30, 4), Decimal256(9, 0), Decimal256(60, 10)]);
    types.extend([Utf8, LargeUtf8, Utf8View, Binary, LargeBinary, BinaryView]);
    types.extend([FixedSizeBinary(3), FixedSizeBinary(16), FixedSizeBinary(41)]);
    types.push(Dictionary(Box::new(Int32), Box::new(Utf8)));
    types.push(Dictionary(Box::new(UInt8), Box::new(Int64)));
    types
}

/// A field of a random type, nested exactly `depth` deep along some path.
pub fn field(rng: &mut StdRng, name: &str, depth: usize) -> Field {
    let inner = |rng: &mut StdRng, name: &str| Arc::new(field(rng, name, depth - 1));
    let data_type = match (depth, rng.random_range(0..7)) {
        (0, _) => flat_types().choose(rng).unwrap().clone(),
        (_, 0 | 1) => DataType::List(inner(rng, "item")),
        (_, 2) => DataType::LargeList(inner(rng, "item")),
        (_, 3) => DataType::FixedSizeList(inner(rng, "item"), 2),
        (_, 4) => {
            let pair = [
                Arc::new(Field::new("key", DataType::Utf8, false)),
                inner(rng, "value"),
            ];
            DataType::Map(Arc::new(Field::new_struct("entries", pair, false)), false)
        }
        _ => DataType::Struct([inner(rng, "a"), Arc::new(field(rng, "b", 0))].into()),
    };
    Field::new(name, data_type, rng.random_bool(0.75))
}

pub fn batch(rng: &mut StdRng, fields: &[Field], rows: usize, shape: Shape) -> RecordBatch {
    let columns = fields
        .iter()
        .map(|field| array(rng, field, rows, shape))
        .collect();
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    RecordBatch::try_new_with_options(Schema::new(fields.to_vec()).into(), columns, &options)
        .unwrap()
}

pub fn array(rng: &mut StdRng, field: &Field, rows: usize, shape: Shape) -> ArrayRef {
    let valid = (0..rows)
        .map(|_| !rng.random_bool(shape.nulls))
        .collect::<NullBuffer>();
    let nulls = field.is_nullable().then_some(valid);
    let mut lengths = || -> Vec<usize> {
        let is_valid = |row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
        let length = |row| {
            if is_valid(row) {
                rng.random_range(0..=shape.longest_list)
            } else {
                0
            }
        };
        (0..rows).map(length).collect()
    };
    let builder = ArrayData::builder(field.data_type().clone()).len(rows);
    let builder = match field.data_type() {
        DataType::Null => return new_null_array(&DataType::Null, rows),
        DataType::List(item) | DataType::Map(item, _) | DataType::LargeList(item) => {
            let lengths = lengths();
            let child = array(rng, item, lengths.iter().sum(), shape).into_data();
            builder
                .add_child_data(child)
                .add_buffer(match field.data_type() {
                    DataType::LargeList(_) => offsets::<i64>(lengths),
                    _ => offsets::<i32>(lengths),
                })
        }
        DataType::FixedSizeList(item, size) => {
            builder.add_child_data(array(rng, item, rows * *size as usize, shape).into_data())
        }
        DataType::Struct(fields) => builder.child_data(
            fields
                .iter()
                .map(|f| array(rng, f, rows, shape).into_data())
                .collect(),
        ),
        DataType::Dictionary(key, value) => {
            let keys: Int32Array = (0..rows).map(|_| rng.random_range(0..50)).collect();
            let keys = cast(&keys, key).unwrap().into_data().buffers().to_vec();
            builder
                .buffers(keys)
                .add_child_data(values(rng, value, 50, shape).into_data())
        }
        flat => repeating(rng, flat, rows, shape).into_data().into_builder(),
    };
    make_array(builder.nulls(nulls).build().unwrap())
}

fn offsets<O: OffsetSizeTrait>(lengths: Vec<usize>) -> Buffer {
    OffsetBuffer::<O>::from_lengths(lengths)
        .into_inner()
        .into_inner()
}

fn repeating(rng: &mut StdRng, data_type: &DataType, rows: usize, shape: Shape) -> ArrayRef {
    let Some(distinct) = shape.distinct else {
        return values(rng, data_type, rows, shape);
    };
    let pool = values(rng, data_type, distinct, shape);
    let runs = std::iter::repeat_with(|| {
        let length = *[1, 1, 1, 1, 1, 2, 9, 20].choose(rng).unwrap();
        std::iter::repeat_n(rng.random_range(0..distinct as u32), length)
    });
    take(
        &pool,
        &UInt32Array::from_iter_values(runs.flatten().take(rows)),
        None,
    )
    .unwrap()
}

fn values(rng: &mut StdRng, data_type: &DataType, rows: usize, shape: Shape) -> ArrayRef {
    use DataType::*;
    let length = |rng: &mut StdRng| rng.random_range(0..=shape.longest_string);
    let natural: ArrayRef = match data_type {
        Boolean => Arc::new(
            (0..rows)
                .map(|_| Some(rng.random::<bool>()))
                .collect::<BooleanArray>(),
        ),
        Utf8 | LargeUtf8 | Utf8View => {
            let alphabet: Vec<char> = "abcdefghijklmnopqrstuvwxyz ,é€😀".chars().collect();
            Arc::new(StringArray::from_iter_values((0..rows).map(|_| {
                (0..length(rng))
                    .map(|_| alphabet.choose(rng).unwrap())
                    .collect::<String>()
            })))
        }
        Binary | LargeBinary | BinaryView => {
            Arc::new(BinaryArray::from_iter_values((0..rows).map(|_| {
                let byte = |rng: &mut StdRng| if rng.random() { 0 } else { rng.random() };
                (0..length(rng)).map(|_| byte(rng)).collect::<Vec<u8>>()
            })))
        }
        Decimal32(digits, scale)
        | Decimal64(digits, scale)
        | Decimal128(digits, scale)
        | Decimal256(digits, scale) => {
            let digits = (*digits).min(38);
            let most = 10_i128.pow(digits.into()) - 1;
            let draw = |_| rng.random_range(-most..=most) >> rng.random_range(0..digits * 3) | 1;
            let values = Decimal128Array::from_iter_values((0..rows).map(draw));
            Arc::new(values.with_precision_and_scale(digits, *scale).unwrap())
        }
        _ => {
            let width = match data_type {
                FixedSizeBinary(width) => *width as usize,
                other => other.primitive_width().unwrap(),
            };
            let mut bytes = arrow::buffer::MutableBuffer::from_len_zeroed(rows * width);
            rng.fill_bytes(&mut bytes);
            let data = ArrayData::builder(data_type.clone())
                .len(rows)
                .add_buffer(bytes.into());
            make_array(data.build().unwrap())
        }
    };
    cast(&natural, data_type).unwrap()
}
