//! The tables, each one Parquet file. Their sizes follow from the number of visits.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{ArrayRef, Decimal128Array, ListArray, RecordBatch, StringArray, StructArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{Date32Type, Field, Float64Type, TimestampMicrosecondType};
use datafusion::common::Result;
use itertools::{Itertools, izip};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::compute_leaves;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use rand::Rng;
use rayon::prelude::*;

use super::values::*;

const GROUP_ROWS: usize = 500_000;
const MICROS_A_DAY: f64 = 86_400e6;
/// 1 July 2026, in days.
const JULY: f64 = 20_635.0;
const ITEMS: usize = 100_000;
const STORES: usize = 400;
/// Five years of twelve months of thirty days.
const DAYS: usize = 1800;

type Columns = Vec<(String, ArrayRef)>;

pub struct Table {
    pub name: &'static str,
    rows: fn(usize) -> usize,
    columns: fn(&mut Rows) -> Columns,
}

const fn table(
    name: &'static str,
    rows: fn(usize) -> usize,
    columns: fn(&mut Rows) -> Columns,
) -> Table {
    Table {
        name,
        rows,
        columns,
    }
}

pub const TABLES: [Table; 8] = [
    table("visits", |visits| visits, visits),
    table("store_sales", |visits| visits, sales),
    table("web_sales", |visits| visits / 4, sales),
    table("items", |visits| visits.min(ITEMS), items),
    table("stores", |_| STORES, stores),
    table("calendar", |_| DAYS, calendar),
    table("logs", |visits| visits / 4, logs),
    table("tiny", |_| 10, tiny),
];

pub fn path(folder: &Path, table: &str) -> PathBuf {
    folder.join(format!("{table}.parquet"))
}

/// Writes the tables that `folder` lacks.
pub fn generate(folder: &Path, visits: usize) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    for table in TABLES.iter().filter(|it| !path(folder, it.name).exists()) {
        let unfinished = tempfile::NamedTempFile::new_in(folder)?;
        table.write(unfinished.as_file(), (table.rows)(visits))?;
        (unfinished.persist(path(folder, table.name))).map_err(|it| it.error)?;
    }
    Ok(())
}

impl Table {
    fn write(&self, file: &File, total: usize) -> Result<()> {
        let batch = |numbers| {
            let columns = (self.columns)(&mut Rows::new(self.name, numbers, total));
            let columns = columns.into_iter().map(|(name, it)| (name, it, true));
            RecordBatch::try_from_iter_with_nullable(columns)
        };
        let properties = WriterProperties::builder().set_compression(match self.name {
            "logs" => Compression::ZSTD(Default::default()),
            _ => Compression::SNAPPY,
        });
        let writer = ArrowWriter::try_new(file, batch(0..1)?.schema(), Some(properties.build()))?;
        let (mut writer, encoders) = writer.into_serialized_writer()?;
        let encode = |&start: &usize| -> Result<Vec<_>> {
            let rows = batch(start..total.min(start + GROUP_ROWS))?;
            let columns = izip!(rows.schema_ref().fields(), rows.columns());
            let leaves = columns.map(|(field, column)| compute_leaves(field, column));
            let encoders = encoders.create_column_writers(start / GROUP_ROWS)?;
            let chunks = izip!(encoders, leaves.flatten_ok()).map(|(mut encoder, leaf)| {
                encoder.write(&leaf?)?;
                Ok(encoder.close()?)
            });
            chunks.collect()
        };
        let starts = (0..total).step_by(GROUP_ROWS).collect_vec();
        for starts in starts.chunks(rayon::current_num_threads()) {
            for chunks in starts.par_iter().map(encode).collect::<Result<Vec<_>>>()? {
                let mut group = writer.next_row_group()?;
                for chunk in chunks {
                    chunk.append_to_row_group(&mut group)?;
                }
                group.close()?;
            }
        }
        Ok(writer.close().map(drop)?)
    }
}

fn named<const N: usize>(columns: [(&str, ArrayRef); N]) -> Columns {
    columns.map(|(name, it)| (name.to_owned(), it)).into()
}

fn row_numbers(rows: &mut Rows) -> Vec<u64> {
    rows.each(|_, row| row as u64 + 1)
}

fn labels(ranks: &[u64], label: &str) -> ArrayRef {
    strings(ranks, |rank| format!("{label} {rank}"))
}

/// 100 columns of a month's web traffic, in the order of site and time. Sites' sizes are skewed.
fn visits(rows: &mut Rows) -> Columns {
    let total = rows.total;
    let sites = rows.each(|_, row| 6000_f64.powf(row as f64 / total as f64));
    let days = sites
        .iter()
        .map(|it| JULY + it.fract() * 31.0)
        .collect_vec();
    let micros = days.iter().map(|day| (day * MICROS_A_DAY) as i64);
    let seconds = micros.map(|micros| micros - micros % 1_000_000);
    // A few users are very active, and the rest have a few visits each.
    let users = rows.each(|rng, _| match rng.random_bool(0.2) {
        true => rank(rng, total / 6),
        false => rng.random_range(1..=total as u64 / 6 + 1),
    });
    let addresses = users.iter().map(|it| scatter(it / 2) >> 34).collect_vec();
    let (urls, referrers) = (rows.ranks(total, 1.0), rows.ranks(total, 0.8));
    let (phrases, phones) = (rows.ranks(total * 4, 0.13), rows.ranks(160, 0.06));
    let capitalized = |text: String| text.replace("harbor", "Harbor");
    let mut columns = named([
        ("row_id", int64(&row_numbers(rows))),
        ("visit_id", hashes(&rows.uniform(total * 1000))),
        ("user_id", hashes(&users)),
        ("client_ip", int32(&addresses)),
        (
            "site_id",
            int32(&sites.iter().map(|it| *it as u64).collect_vec()),
        ),
        (
            "event_date",
            column::<Date32Type>(days.iter().map(|it| *it as i32)),
        ),
        ("event_time", column::<TimestampMicrosecondType>(seconds)),
        ("region_id", int32(&rows.ranks(9000, 1.0))),
        ("url", strings(&urls, url)),
        ("url_hash", hashes(&urls)),
        (
            "title",
            strings(&urls, |it| capitalized(words(it / 2, 4..14, " "))),
        ),
        ("referrer", strings(&referrers, url)),
        ("referrer_hash", hashes(&referrers)),
        (
            "search_phrase",
            strings(&phrases, |it| words(it, 1..7, " ")),
        ),
        ("phone_model", labels(&phones, "model")),
        (
            "phone_brand",
            int16(&phones.iter().map(|it| it / 4).collect_vec()),
        ),
    ]);
    for (name, most, share) in [
        ("ad_engine", 18, 0.006),
        ("search_engine", 90, 0.13),
        ("traffic_source", 10, 0.7),
        ("screen_width", 2500, 1.0),
        ("window_width", 2500, 1.0),
        ("window_height", 1500, 1.0),
        ("is_refresh", 1, 0.07),
        ("is_link", 1, 0.08),
        ("is_download", 1, 0.001),
        ("is_uncounted", 1, 0.09),
    ] {
        columns.push((name.into(), int16(&rows.ranks(most, share))));
    }
    for index in columns.len()..100 {
        let column = match index % 8 {
            0..3 => int16(&rows.ranks(1, 0.05)),
            3 | 4 => int16(&rows.ranks(200, 0.5)),
            5 => int32(&rows.ranks(100_000, 0.6)),
            6 => hashes(&rows.ranks(total, 0.1)),
            _ => strings(&rows.ranks(5000, 0.05), word),
        };
        columns.push((format!("detail_{index}"), column));
    }
    columns
}

/// In the order of time.
fn sales(rows: &mut Rows) -> Columns {
    let total = rows.total;
    let money = |cents: Vec<u64>, less: i128| {
        let cents = Decimal128Array::from_iter_values(cents.iter().map(|it| *it as i128 - less));
        Arc::new(cents.with_data_type(arrow::datatypes::DataType::Decimal128(9, 2))) as ArrayRef
    };
    named([
        ("ticket", int64(&row_numbers(rows))),
        (
            "day_id",
            int32(&rows.each(|_, row| (1 + row * DAYS / total) as u64)),
        ),
        ("item_id", int32(&rows.ranks(ITEMS, 1.0))),
        ("store_id", int32(&rows.uniform(STORES))),
        ("customer_id", int32(&rows.uniform(total / 50))),
        ("quantity", int32(&rows.ranks(100, 1.0))),
        ("price", money(rows.uniform(20_000), 0)),
        ("profit", money(rows.uniform(9000), 3000)),
    ])
}

fn items(rows: &mut Rows) -> Columns {
    let brands = rows.uniform(700);
    let categories = brands.iter().map(|it| 1 + it % 10).collect_vec();
    named([
        ("item_id", int32(&row_numbers(rows))),
        ("brand", labels(&brands, "brand")),
        ("category", labels(&categories, "category")),
    ])
}

fn stores(rows: &mut Rows) -> Columns {
    named([
        ("store_id", int32(&row_numbers(rows))),
        ("state", labels(&rows.ranks(20, 1.0), "state")),
    ])
}

fn calendar(rows: &mut Rows) -> Columns {
    named([
        ("day_id", int32(&row_numbers(rows))),
        ("year", int32(&rows.each(|_, day| 2022 + day as u64 / 360))),
        (
            "month",
            int32(&rows.each(|_, day| 1 + day as u64 / 30 % 12)),
        ),
    ])
}

fn tiny(rows: &mut Rows) -> Columns {
    let ids = row_numbers(rows);
    named([("id", int64(&ids)), ("name", strings(&ids, word))])
}

fn structs(fields: Columns, is_valid: Vec<bool>) -> ArrayRef {
    let field =
        |(name, it): (String, ArrayRef)| (Field::new(name, it.data_type().clone(), true), it);
    let (fields, columns): (Vec<_>, Vec<_>) = fields.into_iter().map(field).unzip();
    let nulls = Some(NullBuffer::from(is_valid));
    Arc::new(StructArray::new(fields.into(), columns, nulls))
}

/// A list of up to `most` of the `items` in each row.
fn lists(rows: &mut Rows, most: usize, items: impl FnOnce(&mut Rows) -> ArrayRef) -> ArrayRef {
    let lengths = rows.ranks(most, 0.8).into_iter().map(|it| it as usize);
    let offsets = OffsetBuffer::<i32>::from_lengths(lengths);
    let (start, count) = (rows.numbers.start, offsets[offsets.len() - 1] as usize);
    let items = items(&mut Rows::new("items", start..start + count, rows.total));
    let field = Arc::new(Field::new_list_field(items.data_type().clone(), true));
    Arc::new(ListArray::new(field, offsets, items, None))
}

/// A week of requests, in the order of time.
fn logs(rows: &mut Rows) -> Columns {
    let step = 7.0 * MICROS_A_DAY / rows.total as f64;
    let times = rows.each(|_, row| (JULY * MICROS_A_DAY + row as f64 * step) as i64);
    let (millis, texts) = (rows.ranks(20_000, 1.0), rows.ranks(rows.total, 1.0));
    let messages = izip!(&texts, &millis)
        .map(|(text, millis)| format!("{} took {millis} ms", words(*text, 3..12, " ")));
    let statuses = rows.each(|rng, _| [200, 304, 404, 500, 503][rank(rng, 5) as usize - 1]);
    let address = |it: u64| format!("10.{}.{}.{}", it >> 16, it >> 8 & 255, it & 255);
    let client = named([
        ("address", strings(&rows.ranks(1 << 22, 1.0), address)),
        ("country", labels(&rows.ranks(200, 1.0), "country")),
    ]);
    let path = |it| format!("/{}/{}", word(it % 40), words(it, 1..4, "/"));
    let http = named([
        ("status", int32(&statuses)),
        ("path", strings(&rows.ranks(1 << 20, 1.0), path)),
        (
            "millis",
            column::<Float64Type>(millis.iter().map(|it| *it as f64)),
        ),
        (
            "client",
            structs(client, rows.each(|rng, _| rng.random_bool(0.95))),
        ),
    ]);
    let spans = |rows: &mut Rows| {
        let fields = named([
            ("name", labels(&rows.ranks(300, 1.0), "span")),
            ("micros", int64(&rows.ranks(1 << 20, 1.0))),
        ]);
        structs(fields, rows.each(|_, _| true))
    };
    let level = |it| ["info", "debug", "warning", "error"][it as usize - 1].to_owned();
    named([
        ("logged_at", column::<TimestampMicrosecondType>(times)),
        ("level", strings(&rows.ranks(4, 1.0), level)),
        ("service", labels(&rows.ranks(60, 1.0), "service")),
        ("message", Arc::new(StringArray::from_iter_values(messages))),
        ("http", structs(http, vec![true; rows.numbers.len()])),
        (
            "tags",
            lists(rows, 6, |it| labels(&it.ranks(50, 1.0), "tag")),
        ),
        ("spans", lists(rows, 12, spans)),
    ])
}
