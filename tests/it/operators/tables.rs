//! Seeded tables whose values repeat, so that rows group and join, and sit at their types' edges.

use std::sync::Arc;

use arrow::array::*;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int32Type};
use datafusion::datasource::MemTable;
use datafusion::prelude::SessionContext;
use itertools::Itertools;
use rand::prelude::*;

use crate::random::seeded;
use crate::sql::support::{Folder, encode, paged};

const WORDS: [&str; 16] = [
    "",
    "a",
    "A",
    "ab",
    "a\0",
    "a%b",
    "a_b",
    "a\\b",
    "é",
    "naïve café",
    "twelve bytes",
    "thirteen byte",
    "thirteen bytf",
    "日本語のテキストです",
    "the quick brown fox",
    "the quick brown dog\n",
];
const FLOATS: [f64; 12] = [
    0.0,
    -0.0,
    1.0,
    -1.5,
    0.1,
    2.5,
    1e300,
    5e-324,
    f64::INFINITY,
    f64::NEG_INFINITY,
    f64::NAN,
    -f64::NAN,
];

pub struct Tables {
    batches: [RecordBatch; 2],
    folders: [Folder; 2],
}

impl Tables {
    pub fn new(seed: u64, rows: usize) -> Self {
        let rng = &mut seeded(seed);
        let batches = [table(rng, rows), table(rng, rows / 4 + 1)];
        let folders = batches.each_ref().map(|batch| {
            let folder = Folder::new();
            for (index, part) in thirds(batch).enumerate() {
                folder.put(&format!("{index}.parquet"), encode(&part, paged(1000, 500)));
            }
            folder
        });
        Self { batches, folders }
    }

    /// `t` and the smaller `u` are in Parquet. `m` is `t` in memory, where strings are not views.
    pub async fn register(&self, ctx: &SessionContext) {
        for (name, folder) in ["t", "u"].into_iter().zip(&self.folders) {
            (ctx.register_parquet(name, folder.path(""), Default::default())
                .await)
                .unwrap();
        }
        let partitions = thirds(&self.batches[0]).map(|part| vec![part]).collect();
        let memory = MemTable::try_new(self.batches[0].schema(), partitions).unwrap();
        ctx.register_table("m", Arc::new(memory)).unwrap();
    }
}

fn thirds(batch: &RecordBatch) -> impl Iterator<Item = RecordBatch> {
    let cuts = (0..=3).map(|part| batch.num_rows() * part / 3);
    cuts.tuple_windows()
        .map(|(start, end)| batch.slice(start, end - start))
}

/// A column in which a tenth of the rows are null.
fn column<A: FromIterator<Option<T>>, T>(
    rng: &mut StdRng,
    rows: usize,
    mut value: impl FnMut(&mut StdRng) -> T,
) -> A {
    (0..rows)
        .map(|_| rng.random_bool(0.9).then(|| value(rng)))
        .collect()
}

fn pick<T: Copy>(rng: &mut StdRng, values: &[T]) -> T {
    *values.choose(rng).unwrap()
}

fn table(rng: &mut StdRng, rows: usize) -> RecordBatch {
    macro_rules! column {
        ($array:ty, $value:expr) => {
            column::<$array, _>(rng, rows, $value)
        };
    }
    let decimals = |values: Decimal128Array, precision, scale| {
        Arc::new(values.with_precision_and_scale(precision, scale).unwrap()) as ArrayRef
    };
    let edge: ArrayRef = Arc::new(column!(Float64Array, |rng| pick(rng, &FLOATS)));
    let columns: [(&str, ArrayRef); _] = [
        ("id", Arc::new(Int64Array::from_iter_values(0..rows as i64))),
        (
            "k",
            Arc::new(column!(Int32Array, |rng| rng.random_range(-3..4))),
        ),
        (
            "n",
            Arc::new(column!(Int64Array, |rng| rng.random_range(-100..100))),
        ),
        ("tiny", Arc::new(column!(Int8Array, |rng| rng.random()))),
        (
            "big",
            Arc::new(column!(Int64Array, |rng| {
                let any = rng.random::<i64>() >> rng.random_range(0..64);
                pick(rng, &[any, any, any, i64::MIN, i64::MAX, -1])
            })),
        ),
        (
            "uns",
            Arc::new(column!(UInt64Array, |rng| rng.random::<u64>()
                >> rng.random_range(0..64))),
        ),
        // Sums of these are exact, and so the same in any order.
        (
            "x",
            Arc::new(column!(Float64Array, |rng| f64::from(
                rng.random_range(-999..999)
            ) / 8.0)),
        ),
        ("single", cast(&edge, &DataType::Float32).unwrap()),
        (
            "edge",
            Arc::new(column!(Float64Array, |rng| pick(rng, &FLOATS))),
        ),
        (
            "d",
            decimals(
                column!(Decimal128Array, |rng| rng.random_range(-2000..2000) * 5),
                12,
                2,
            ),
        ),
        (
            "wide",
            decimals(
                column!(Decimal128Array, |rng| rng.random::<i128>()
                    >> rng.random_range(35..128)),
                30,
                6,
            ),
        ),
        ("s", Arc::new(column!(StringArray, |rng| pick(rng, &WORDS)))),
        (
            "phrase",
            Arc::new(column!(StringArray, |rng| [(); 3]
                .map(|()| pick(rng, &WORDS))
                .concat())),
        ),
        (
            "b",
            Arc::new(column!(BooleanArray, |rng| rng.random::<bool>())),
        ),
        (
            "dt",
            Arc::new(column!(Date32Array, |rng| rng.random_range(-40_000..60_000))),
        ),
        (
            "ts",
            Arc::new(column!(TimestampMicrosecondArray, |rng| rng
                .random::<i64>()
                >> 11)),
        ),
        (
            "zoned",
            Arc::new(
                column!(TimestampMillisecondArray, |rng| rng.random::<i64>() >> 22)
                    .with_timezone("-03:30"),
            ),
        ),
        (
            "label",
            Arc::new(column!(DictionaryArray<Int32Type>, |rng| pick(rng, &WORDS))),
        ),
    ];
    let columns = columns.map(|(name, column)| (name, column, name != "id"));
    RecordBatch::try_from_iter_with_nullable(columns).unwrap()
}
