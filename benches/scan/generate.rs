//! The files that the benchmark can write for itself.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::{DataType, Field, TimeUnit};
use datafusion::common::Result;
use datafusion_cuda::recommended_writer_properties;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::compute_leaves;
use parquet::basic::{Compression, Encoding};
use parquet::file::properties::{WriterProperties, WriterPropertiesBuilder, WriterVersion};
use rand::prelude::*;
use rayon::prelude::*;
use tpchgen::generators::LineItemGenerator;
use tpchgen_arrow::LineItemArrow;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Set {
    /// One file for each of several types and encodings, uncompressed, with 1% nulls.
    Types,
    /// TPC-H lineitem in the recommended layout, and with one setting changed at a time.
    Layouts,
    /// Lineitem, its comments, and floats with timestamps, as Parquet and as Vortex.
    #[cfg(feature = "vortex")]
    Formats,
}

impl Set {
    pub fn write(self, folder: &Path, scale: f64) -> Result<()> {
        match self {
            Self::Types => write_types(folder, (scale / 10.0 * f64::from(512 << 20)) as usize),
            Self::Layouts => write_layouts(folder, scale),
            #[cfg(feature = "vortex")]
            Self::Formats => crate::formats::write_tables(folder, scale),
        }
    }
}

fn validity(rng: &mut SmallRng, rows: usize) -> Option<NullBuffer> {
    Some((0..rows).map(|_| rng.random_ratio(99, 100)).collect())
}

fn integers(rng: &mut SmallRng, rows: usize, data_type: DataType) -> ArrayRef {
    let values = (0..rows)
        .map(|_| rng.random_range(0..1_000_000_000))
        .collect();
    cast(&Int64Array::new(values, validity(rng, rows)), &data_type).expect("a numeric type")
}

fn strings(rng: &mut SmallRng, rows: usize, prefix: &str, longest: usize) -> ArrayRef {
    let letters: String = (0..1 << 16).map(|_| rng.random_range('a'..='z')).collect();
    let mut builder = StringBuilder::new();
    for _ in 0..rows {
        let suffix = &letters[rng.random_range(0..letters.len() - longest)..];
        let string = [prefix, &suffix[..rng.random_range(0..=longest)]].concat();
        builder.append_option(rng.random_ratio(99, 100).then_some(string));
    }
    Arc::new(builder.finish())
}

fn lists_of_structs(rng: &mut SmallRng, rows: usize) -> ArrayRef {
    let offsets = OffsetBuffer::<i32>::from_lengths((0..rows).map(|_| rng.random_range(0..=8)));
    let items = offsets[rows] as usize;
    let fields = [
        ("a", integers(rng, items, DataType::Int32)),
        ("b", strings(rng, items, "", 16)),
    ];
    let (fields, arrays, _) = StructArray::try_from(fields.to_vec())
        .expect("equal lengths")
        .into_parts();
    let structs = StructArray::new(fields, arrays, validity(rng, items));
    let item = Field::new_list_field(structs.data_type().clone(), true);
    Arc::new(ListArray::new(
        item.into(),
        offsets,
        Arc::new(structs),
        None,
    ))
}

fn write_types(folder: &Path, bytes: usize) -> Result<()> {
    use DataType::*;
    use Encoding::*;
    type Make = fn(&mut SmallRng, usize) -> ArrayRef;
    let cases: [(&str, usize, usize, Encoding, Make); 10] = [
        ("decimal", 64, 16, PLAIN, |rng, rows| {
            integers(rng, rows, Decimal128(25, 4))
        }),
        ("timestamp", 64, 8, PLAIN, |rng, n| {
            integers(rng, n, Timestamp(TimeUnit::Microsecond, None))
        }),
        ("duration", 64, 8, PLAIN, |rng, n| {
            integers(rng, n, Duration(TimeUnit::Nanosecond))
        }),
        ("delta-binary", 64, 8, DELTA_BINARY_PACKED, |rng, rows| {
            integers(rng, rows, Int64)
        }),
        (
            "delta-length",
            64,
            20,
            DELTA_LENGTH_BYTE_ARRAY,
            |rng, rows| strings(rng, rows, "", 32),
        ),
        ("delta-prefix", 64, 32, DELTA_BYTE_ARRAY, |rng, n| {
            strings(rng, n, "https://example.org/", 16)
        }),
        ("stream-split", 64, 8, BYTE_STREAM_SPLIT, |rng, rows| {
            integers(rng, rows, Float64)
        }),
        ("long-string", 64, 1004, PLAIN, |rng, rows| {
            strings(rng, rows, "", 2000)
        }),
        ("list-of-struct", 64, 68, PLAIN, lists_of_structs),
        ("1000-columns", 1000, 4, PLAIN, |rng, rows| {
            integers(rng, rows, Int32)
        }),
    ];
    cases
        .into_par_iter()
        .try_for_each(|(name, columns, row_bytes, encoding, make)| {
            let column = |index| {
                let rng = &mut SmallRng::seed_from_u64(index as u64);
                (format!("c{index}"), make(rng, bytes / columns / row_bytes))
            };
            let columns: Vec<_> = (0..columns).into_par_iter().map(column).collect();
            let properties = WriterProperties::builder()
                .set_dictionary_enabled(false)
                .set_encoding(encoding);
            write(
                &folder.join(format!("type-{name}.parquet")),
                &RecordBatch::try_from_iter(columns)?,
                properties,
            )
        })
}

pub fn lineitem(scale: f64) -> Result<Vec<RecordBatch>> {
    const PARTS: i32 = 64;
    let part = |part| LineItemArrow::new(LineItemGenerator::new(scale, part, PARTS));
    let batches = (1..=PARTS).into_par_iter().flat_map_iter(part);
    Ok(batches.collect::<Result<_, _>>()?)
}

fn write_layouts(folder: &Path, scale: f64) -> Result<()> {
    let batches = lineitem(scale)?;
    let lineitem = concat_batches(&batches[0].schema(), &batches)?;
    drop(batches);

    let base = || recommended_writer_properties().into_builder();
    let pages = |bytes| {
        base()
            .set_data_page_size_limit(bytes)
            .set_data_page_row_count_limit(usize::MAX)
    };
    let groups = |rows| base().set_max_row_group_row_count(Some(rows));
    let zstd = Compression::ZSTD(Default::default());
    let layouts = [
        ("recommended", base()),
        ("page-8k", pages(8 << 10)),
        ("page-128k", pages(128 << 10)),
        ("page-chunk", pages(usize::MAX)),
        ("page-128k-zstd", pages(128 << 10).set_compression(zstd)),
        ("page-chunk-zstd", pages(usize::MAX).set_compression(zstd)),
        ("group-16k", groups(1 << 14)),
        ("group-128k", groups(1 << 17)),
        ("group-8m", groups(1 << 23)),
        (
            "codec-none",
            base().set_compression(Compression::UNCOMPRESSED),
        ),
        ("codec-lz4", base().set_compression(Compression::LZ4_RAW)),
        ("codec-zstd", base().set_compression(zstd)),
        (
            "codec-gzip",
            base().set_compression(Compression::GZIP(Default::default())),
        ),
        ("encoding-plain", base().set_dictionary_enabled(false)),
        (
            "encoding-delta",
            base()
                .set_dictionary_enabled(false)
                .set_writer_version(WriterVersion::PARQUET_2_0),
        ),
    ];
    layouts.into_par_iter().try_for_each(|(name, properties)| {
        write(
            &folder.join(format!("layout-{name}.parquet")),
            &lineitem,
            properties,
        )
    })
}

/// Encodes the column chunks in parallel.
pub fn write(path: &Path, batch: &RecordBatch, properties: WriterPropertiesBuilder) -> Result<()> {
    let properties = properties.build();
    let group_rows = properties.max_row_group_row_count().unwrap_or(usize::MAX);
    let writer = ArrowWriter::try_new(File::create(path)?, batch.schema(), Some(properties))?;
    let (mut file, factory) = writer.into_serialized_writer()?;
    let encode_group = |index: usize| -> Result<Vec<_>> {
        let start = index * group_rows;
        let group = batch.slice(start, group_rows.min(batch.num_rows() - start));
        let mut leaves = Vec::new();
        for (field, column) in batch.schema().fields().iter().zip(group.columns()) {
            leaves.extend(compute_leaves(field, column)?);
        }
        let writers = factory
            .create_column_writers(index)?
            .into_par_iter()
            .zip(leaves);
        let chunks =
            writers.map(|(mut writer, leaf)| writer.write(&leaf).and_then(|()| writer.close()));
        Ok(chunks.collect::<Result<_, _>>()?)
    };
    let groups = (0..batch.num_rows().div_ceil(group_rows))
        .into_par_iter()
        .map(encode_group);
    for chunks in groups.collect::<Result<Vec<_>>>()? {
        let mut group = file.next_row_group()?;
        chunks
            .into_iter()
            .try_for_each(|chunk| chunk.append_to_row_group(&mut group))?;
        group.close()?;
    }
    file.close()?;
    Ok(())
}
