//! Type × nesting × nulls × encoding × codec × page size × row selection, drawn from seeds.

use arrow::array::BooleanArray;
use arrow::datatypes::{DataType, Field, Schema};
use parquet::arrow::ArrowSchemaConverter;
use parquet::arrow::arrow_reader::RowSelection;
use parquet::basic::{Compression, Type as Physical};
use parquet::file::properties::{EnabledStatistics, WriterVersion};
use rand::prelude::*;

use super::*;
use crate::random::{self, Shape};

pub fn random_properties(rng: &mut StdRng, schema: &Schema) -> WriterPropertiesBuilder {
    let version = *[WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0]
        .choose(rng)
        .unwrap();
    let mut builder = WriterProperties::builder()
        .set_writer_version(version)
        .set_max_row_group_row_count(Some(rng.random_range(500..4000)))
        .set_data_page_row_count_limit(*[90, 1024, 1500, 20_000].choose(rng).unwrap())
        .set_dictionary_page_size_limit(*[200, 1 << 20].choose(rng).unwrap())
        .set_write_batch_size(rng.random_range(30..600));
    if rng.random() {
        builder = builder
            .set_statistics_enabled(EnabledStatistics::None)
            .set_offset_index_disabled(true);
    }
    for column in ArrowSchemaConverter::new()
        .convert(schema)
        .unwrap()
        .columns()
    {
        use Encoding::*;
        let encodings: &[_] = match column.physical_type() {
            Physical::BOOLEAN => &[PLAIN, RLE],
            Physical::INT32 | Physical::INT64 => &[PLAIN, DELTA_BINARY_PACKED, BYTE_STREAM_SPLIT],
            Physical::BYTE_ARRAY => &[PLAIN, DELTA_LENGTH_BYTE_ARRAY, DELTA_BYTE_ARRAY],
            Physical::FIXED_LEN_BYTE_ARRAY => &[PLAIN, DELTA_BYTE_ARRAY, BYTE_STREAM_SPLIT],
            _ => &[PLAIN, BYTE_STREAM_SPLIT],
        };
        let codecs = [
            Compression::UNCOMPRESSED,
            Compression::UNCOMPRESSED,
            Compression::SNAPPY,
            Compression::ZSTD(Default::default()),
            Compression::LZ4_RAW,
            Compression::LZ4,
            Compression::GZIP(Default::default()),
            Compression::BROTLI(Default::default()),
        ];
        let path = || column.path().clone();
        builder = builder
            .set_column_encoding(path(), *encodings.choose(rng).unwrap())
            .set_column_dictionary_enabled(path(), rng.random_bool(0.4))
            .set_column_compression(path(), *codecs.choose(rng).unwrap());
    }
    builder
}

fn random_shape(rng: &mut StdRng) -> Shape {
    Shape {
        nulls: *[0.0, 0.01, 0.3, 0.97, 1.0].choose(rng).unwrap(),
        distinct: *[None, None, Some(1), Some(3), Some(300)]
            .choose(rng)
            .unwrap(),
        longest_string: *[0, 5, 20, 70].choose(rng).unwrap(),
        longest_list: *[1, 3].choose(rng).unwrap(),
    }
}

fn select_some_rows(rng: &mut StdRng, selection: &mut ParquetSelection) {
    let flips = *[0.002, 0.02, 0.5].choose(rng).unwrap();
    for group in &mut selection.row_groups {
        let mut is_selected = rng.random();
        let rows = (0..selection
            .metadata
            .footer()
            .row_group(group.index)
            .num_rows())
            .map(|_| {
                is_selected ^= rng.random_bool(flips);
                Some(is_selected)
            });
        let rows = RowSelection::from_filters(&[rows.collect::<BooleanArray>()]);
        group.rows = rng.random_bool(0.8).then_some(rows);
    }
}

async fn check(seed: u64, make_fields: impl Fn(&mut StdRng) -> Vec<Field>) {
    let rng = &mut random::seeded(seed);
    let (fields, shape, rows) = (
        make_fields(rng),
        random_shape(rng),
        rng.random_range(1..3000),
    );
    let batch = random::batch(rng, &fields, rows, shape);
    let file = write(&batch, random_properties(rng, &batch.schema()));
    let mut selection = select_all(file).await.unwrap();
    if seed % 2 == 1 {
        select_some_rows(rng, &mut selection);
    }
    assert_decodes(&selection, ROOMY, &format!("seed {seed}")).await;
}

/// The GPU gets through many more than the emulator.
fn seeds(on_emulator: u64) -> std::ops::Range<u64> {
    let chosen = std::env::var("SEEDS").map(|seeds| seeds.parse().unwrap());
    0..chosen.unwrap_or(if gpu::is_emulated() {
        on_emulator
    } else {
        on_emulator * 10
    })
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn flat_columns() {
    for seed in seeds(20) {
        check(seed, |rng| {
            let types = random::flat_types()
                .into_iter()
                .chain([DataType::Null])
                .enumerate();
            let field = |(index, flat): (usize, DataType)| {
                let nullable = rng.random_bool(0.75) || flat.is_null();
                Field::new(format!("c{index}"), flat, nullable)
            };
            types.map(field).collect()
        })
        .await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn nested_columns() {
    for seed in seeds(40) {
        let field = |rng: &mut _, depth| random::field(rng, &format!("c{depth}"), depth);
        check(seed, |rng| (1..=4).map(|depth| field(rng, depth)).collect()).await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn files_of_different_schemas_share_a_round() {
    let rng = &mut random::seeded(1);
    let mut selections = Vec::new();
    for depth in [0, 2, 1, 0, 3] {
        let fields = [
            random::field(rng, "a", depth),
            Field::new("s", DataType::Utf8View, true),
        ];
        let batch = random::batch(rng, &fields, 300, Shape::default());
        selections.push(
            select_all(write(&batch, random_properties(rng, &batch.schema())))
                .await
                .unwrap(),
        );
    }
    let decoded = on_device(&selections, ROOMY).await.unwrap();
    assert_eq!(decoded.batches.len(), selections.len());
    for (selection, (_, batches)) in selections.iter().zip(decoded.batches) {
        assert_eq!(batches, on_host(selection).await.unwrap());
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn the_public_corpus_needs_no_host() {
    for path in glob::glob("../shared/parquet-corpus/*.parquet")
        .unwrap()
        .map(Result::unwrap)
    {
        let Ok(selection) = select_all(std::fs::read(&path).unwrap()).await else {
            continue;
        };
        let name = path.file_name().unwrap().to_str().unwrap();
        // Its two strings of 1 GiB overflow the crate's offsets, after a long time.
        if name != "large_string_map.brotli.parquet" && on_host(&selection).await.is_ok() {
            assert_decodes(&selection, ROOMY, name).await;
        }
    }
}
