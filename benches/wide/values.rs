//! Seeded values, skewed as real ones are.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, ArrowPrimitiveType, PrimitiveArray, StringArray};
use arrow::datatypes::{Int16Type, Int32Type, Int64Type};
use itertools::Itertools;
use rand::prelude::*;

const SYLLABLES: [&str; 16] = [
    "ka", "lo", "mi", "ren", "tas", "vu", "od", "pe", "shi", "gor", "an", "bel", "cu", "dra", "é",
    "нов",
];

/// Some rows of a table, and the source of their values.
pub struct Rows {
    pub numbers: Range<usize>,
    /// How many the whole table has.
    pub total: usize,
    rng: SmallRng,
}

impl Rows {
    pub fn new(table: &str, numbers: Range<usize>, total: usize) -> Self {
        let seed = (table.bytes()).fold(numbers.start as u64, |seed, it| seed * 3 + u64::from(it));
        let rng = SmallRng::seed_from_u64(seed);
        Self {
            numbers,
            total,
            rng,
        }
    }

    /// A value for each row, from its number.
    pub fn each<T>(&mut self, mut value: impl FnMut(&mut SmallRng, usize) -> T) -> Vec<T> {
        let numbers = self.numbers.clone();
        numbers.map(|row| value(&mut self.rng, row)).collect()
    }

    /// Numbers from 1 to `most` by Zipf's law, in a `share` of the rows, and 0 in the others.
    pub fn ranks(&mut self, most: usize, share: f64) -> Vec<u64> {
        self.each(|rng, _| match rng.random_bool(share) {
            true => rank(rng, most),
            false => 0,
        })
    }

    /// Numbers from 1 to `most`, each as likely as any other.
    pub fn uniform(&mut self, most: usize) -> Vec<u64> {
        self.each(|rng, _| rng.random_range(1..=most.max(1) as u64))
    }
}

pub fn rank(rng: &mut SmallRng, most: usize) -> u64 {
    (most as f64 + 1.0).powf(rng.random()) as u64
}

/// A number that looks random, and differs for each `rank`.
pub fn scatter(rank: u64) -> u64 {
    rank.wrapping_mul(2_654_435_761_000_003)
}

/// One of 65,536 words. About one in 2,000 is the word that queries look for.
pub fn word(key: u64) -> String {
    let bits = scatter(key ^ key >> 7) >> 40;
    if bits % 2048 == 77 {
        return "harbor".into();
    }
    let syllables = (0..2 + bits % 3).map(|at| SYLLABLES[(bits >> (4 * at + 8)) as usize % 16]);
    syllables.collect()
}

/// Some words, which are the same for the same `key`.
pub fn words(key: u64, count: Range<u64>, between: &str) -> String {
    let count = count.start + key % (count.end - count.start);
    (0..count).map(|at| word(key * 16 + at)).join(between)
}

pub fn url(rank: u64) -> String {
    let (host, path) = (word(rank % 5003), words(rank, 2..9, "/"));
    let (scheme, device) = (["https", "http"][rank as usize % 2], ["m", "shop", "news"]);
    let device = device[rank as usize % 3];
    format!("{scheme}://{device}.{host}.example/{path}?id={rank}")
}

pub fn column<T: ArrowPrimitiveType>(values: impl IntoIterator<Item = T::Native>) -> ArrayRef {
    Arc::new(PrimitiveArray::<T>::from_iter_values(values))
}

pub fn int16(values: &[u64]) -> ArrayRef {
    column::<Int16Type>(values.iter().map(|it| *it as i16))
}

pub fn int32(values: &[u64]) -> ArrayRef {
    column::<Int32Type>(values.iter().map(|it| *it as i32))
}

pub fn int64(values: &[u64]) -> ArrayRef {
    column::<Int64Type>(values.iter().map(|it| *it as i64))
}

pub fn hashes(ranks: &[u64]) -> ArrayRef {
    column::<Int64Type>(ranks.iter().map(|it| scatter(*it) as i64))
}

/// The `text` of each rank, and the empty string for 0.
pub fn strings(ranks: &[u64], text: impl Fn(u64) -> String) -> ArrayRef {
    let each = |rank: &u64| {
        if *rank == 0 {
            String::new()
        } else {
            text(*rank)
        }
    };
    Arc::new(StringArray::from_iter_values(ranks.iter().map(each)))
}
