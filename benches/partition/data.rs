//! The tables and ids, random and made on all cores.

use std::fmt;
use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{BooleanBuffer, NullBuffer, OffsetBuffer};
use arrow::datatypes::Field;
use rand::prelude::*;
use rayon::prelude::*;

pub struct Table {
    pub rows: usize,
    pub columns: usize,
    pub kind: &'static str,
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rows {
            rows @ 1_000_000.. => write!(f, "{}M", rows / 1_000_000)?,
            rows @ 1000.. => write!(f, "{}K", rows / 1000)?,
            rows => write!(f, "{rows}")?,
        }
        write!(f, "-{}x{}", self.columns, self.kind)
    }
}

impl Table {
    pub fn generate(&self) -> RecordBatch {
        let column = |index| {
            let seeds = &mut SmallRng::seed_from_u64(index as u64);
            (format!("c{index}"), array(seeds, self.kind, self.rows))
        };
        RecordBatch::try_from_iter((0..self.columns).map(column)).expect("equal lengths")
    }
}

/// Ids below `count`, of which `hot_percent` are the same one.
pub fn ids(rows: usize, count: usize, hot_percent: u64) -> RecordBatch {
    let ids = draw(&mut SmallRng::seed_from_u64(u64::MAX), rows, |rng| {
        match rng.random_range(0..100) < hot_percent {
            true => 1,
            false => rng.random_range(0..count as i32),
        }
    });
    RecordBatch::try_from_iter([("id", Arc::new(Int32Array::from(ids)) as _)]).expect("one column")
}

pub fn draw<T: Clone + Default + Send>(
    seeds: &mut SmallRng,
    count: usize,
    value: impl Fn(&mut SmallRng) -> T + Sync,
) -> Vec<T> {
    let (mut values, seed) = (vec![T::default(); count], seeds.next_u64());
    values
        .par_chunks_mut(1 << 16)
        .enumerate()
        .for_each(|(index, chunk)| {
            let rng = &mut SmallRng::seed_from_u64(seed ^ index as u64);
            chunk.fill_with(|| value(rng));
        });
    values
}

fn array(seeds: &mut SmallRng, kind: &str, rows: usize) -> ArrayRef {
    let int64 = |rng: &mut SmallRng| rng.random_range(0..1_i64 << 62);
    let number = |prefix| kind.strip_prefix(prefix)?.parse::<u32>().ok();
    if let Some(longest) = number("string") {
        return strings(seeds, rows, |rng| rng.random_range(0..=longest));
    }
    if let Some(percent) = number("nulls") {
        let nulls = nulls(seeds, rows, percent);
        return Arc::new(Int64Array::new(draw(seeds, rows, int64).into(), nulls));
    }
    match kind {
        "int32" => Arc::new(Int32Array::from(draw(seeds, rows, |rng| {
            rng.random::<i32>()
        }))),
        "int64" => Arc::new(Int64Array::from(draw(seeds, rows, int64))),
        "decimal" => Arc::new(Decimal128Array::from(draw(seeds, rows, |rng| {
            i128::from(int64(rng))
        }))),
        // One string in n is longer than 4n bytes, up to 1 MB.
        "stringtail" => strings(seeds, rows, |rng| {
            (4.0 / rng.random_range(4e-6..1.0)) as u32
        }),
        "nested" => {
            let offsets = offsets(seeds, rows, |rng| rng.random_range(0..=4));
            let items = array(seeds, "int32", offsets[rows] as usize);
            let item = Arc::new(Field::new_list_field(items.data_type().clone(), false));
            let list: ArrayRef = Arc::new(ListArray::new(item, offsets, items, None));
            let fields = [
                ("number", array(seeds, "nulls1", rows)),
                ("text", array(seeds, "string32", rows)),
                ("list", list),
            ];
            let (fields, arrays, _) = StructArray::try_from(fields.to_vec())
                .expect("equal lengths")
                .into_parts();
            Arc::new(StructArray::new(fields, arrays, nulls(seeds, rows, 1)))
        }
        _ => unreachable!("{kind} is no kind of column"),
    }
}

fn nulls(seeds: &mut SmallRng, rows: usize, percent: u32) -> Option<NullBuffer> {
    let valid = draw(seeds, rows, |rng| !rng.random_ratio(percent, 100));
    Some(BooleanBuffer::from(valid).into())
}

fn offsets(
    seeds: &mut SmallRng,
    rows: usize,
    length: impl Fn(&mut SmallRng) -> u32 + Sync,
) -> OffsetBuffer<i32> {
    OffsetBuffer::from_lengths(draw(seeds, rows, length).into_iter().map(|n| n as usize))
}

fn strings(
    seeds: &mut SmallRng,
    rows: usize,
    length: impl Fn(&mut SmallRng) -> u32 + Sync,
) -> ArrayRef {
    let offsets = offsets(seeds, rows, length);
    let letters = draw(seeds, offsets[rows] as usize, |rng| {
        rng.random_range(b'a'..=b'z')
    });
    Arc::new(StringArray::new(offsets, letters.into(), None))
}
