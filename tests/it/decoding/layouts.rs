//! Pages and row groups of the shapes that take the kernels' less trodden paths.

use arrow::array::*;
use arrow::datatypes::{DataType, Field, Int32Type};
use datafusion_cuda::internals::{Fetched, OpenSelection, Piece};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::data_type::{ByteArray, ByteArrayType, Int96, Int96Type};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::properties::EnabledStatistics;
use parquet::file::writer::{SerializedFileWriter, SerializedPageWriter, TrackedWrite};
use parquet::schema::parser::parse_message_type;
use rand::prelude::*;

use super::*;
use crate::random::{self, Shape};

const TEXT_ENCODINGS: [Encoding; 3] = [
    Encoding::PLAIN,
    Encoding::DELTA_LENGTH_BYTE_ARRAY,
    Encoding::DELTA_BYTE_ARRAY,
];

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn one_page_of_many_runs() {
    let rng = &mut random::seeded(1);
    for (data_type, distinct, nulls) in [
        (DataType::Int32, Some(2), 0.0),
        (DataType::Int32, Some(700), 0.02),
        (DataType::Int16, None, 0.5),
        (DataType::Int64, Some(1), 0.00003),
    ] {
        let shape = Shape {
            distinct,
            nulls,
            ..Shape::default()
        };
        let column = random::array(rng, &Field::new("c", data_type, true), 200_000, shape);
        assert_round_trip(
            column,
            one_page(Encoding::RLE_DICTIONARY),
            &format!("{shape:?}"),
        )
        .await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn one_page_of_many_delta_blocks() {
    let rng = &mut random::seeded(2);
    let values = (0..40_001).map(|row| rng.random::<i64>() >> (row / 500 % 64));
    let column = Arc::new(Int64Array::from_iter_values(values));
    assert_round_trip(column, one_page(Encoding::DELTA_BINARY_PACKED), "deltas").await;
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn strings_that_defeat_the_guess() {
    let rng = &mut random::seeded(3);
    let mut strings = |rows, lengths: &[usize], bytes: &[u8]| {
        let string = |_| -> Vec<u8> {
            (0..*lengths.choose(rng).unwrap())
                .map(|_| *bytes.choose(rng).unwrap())
                .collect()
        };
        Arc::new(BinaryViewArray::from_iter_values((0..rows).map(string))) as ArrayRef
    };
    let columns = [
        ("empty", strings(3000, &[0], b"a")),
        (
            "mostly empty",
            strings(9000, &[0, 0, 0, 0, 0, 0, 0, 0, 0, 40], b"ab"),
        ),
        (
            "round lengths",
            strings(300, &[0, 256, 512, 4092, 4096], b"ab"),
        ),
        ("long", strings(12, &[0, 3, 9000, 70_000], b"ab")),
        (
            "like lengths",
            strings(5000, &[4, 8, 9, 64], &[0, 0, 0, 0, 1, 4]),
        ),
    ];
    for (name, column) in columns {
        for encoding in TEXT_ENCODINGS {
            assert_round_trip(
                column.clone(),
                one_page(encoding),
                &format!("{name}, {encoding}"),
            )
            .await;
        }
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn prefixes_inherited_from_far_back() {
    let url = |n: usize| {
        format!(
            "https://example.org/a/long/common/path/{:03}/{n:07}",
            n / 2500
        )
    };
    let column = Arc::new(StringArray::from_iter_values((0..6000).map(url)));
    assert_round_trip(column, one_page(Encoding::DELTA_BYTE_ARRAY), "urls").await;
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn a_row_group_too_large_for_a_round_comes_in_several_batches() {
    let rng = &mut random::seeded(4);
    let fields = [0, 1, 2].map(|depth| random::field(rng, &format!("c{depth}"), depth));
    let batch = random::batch(rng, &fields, 9000, Shape::default());
    let unindexed = WriterProperties::builder()
        .set_statistics_enabled(EnabledStatistics::None)
        .set_offset_index_disabled(true)
        .set_data_page_row_count_limit(1000);
    for properties in [one_page(Encoding::PLAIN), unindexed] {
        let selection = select_all(write(&batch, properties)).await.unwrap();
        assert!(assert_decodes(&selection, 200_000, "cut").await > 2);
    }
}

/// `rows` views of one string of a megabyte.
fn repeated_megabyte(rows: usize) -> ArrayRef {
    let one = StringViewArray::from_iter_values(["x".repeat(1 << 20)]);
    arrow::compute::take(&one, &UInt32Array::from(vec![0; rows]), None).unwrap()
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn rebuilt_strings_that_never_fit_go_to_the_host() {
    let properties =
        one_page(Encoding::DELTA_BYTE_ARRAY).set_statistics_enabled(EnabledStatistics::None);
    let selection = select_all(write(&table(repeated_megabyte(3)), properties))
        .await
        .unwrap();
    let decoded = on_device(&[selection], 1 << 20).await.unwrap();
    let batches = decoded.batches.iter().flat_map(|(_, batches)| batches);
    assert_eq!(
        concat_batches(&table(repeated_megabyte(3)).schema(), batches).unwrap(),
        table(repeated_megabyte(3))
    );
    assert!(decoded.metrics.pages_decoded_on_host.value() > 0);
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn a_dictionary_that_expands_hugely_comes_to_the_host_in_several_batches() {
    // Past 2 GiB where there is a GPU to make it quick.
    let rows = if gpu::is_emulated() { 130 } else { 2100 };
    let mut indices = vec![0];
    indices.extend([(rows << 1 & 127 | 128) as u8, (rows >> 6) as u8]);
    let dictionary = [&(1_u32 << 20).to_le_bytes()[..], &[b'x'; 1 << 20]].concat();
    let pages = [
        Page::DictionaryPage {
            buf: dictionary.into(),
            num_values: 1,
            encoding: Encoding::PLAIN,
            is_sorted: false,
        },
        data_page(
            indices,
            rows as u32,
            Encoding::RLE_DICTIONARY,
            Encoding::RLE,
        ),
    ];
    let file = file_of_pages("message m { required binary s (UTF8); }", rows, pages);
    let decoded = on_device(&[select_all(file).await.unwrap()], ROOMY)
        .await
        .unwrap();
    let batches = &decoded.batches[0].1;
    assert!(batches.len() > 1);
    let strings = batches
        .iter()
        .flat_map(|batch| batch.column(0).as_string::<i32>());
    let expected = "x".repeat(1 << 20);
    assert_eq!(
        strings.filter(|string| *string == Some(&expected)).count(),
        rows
    );
}

pub(super) fn data_page(
    body: Vec<u8>,
    num_values: u32,
    encoding: Encoding,
    levels: Encoding,
) -> Page {
    let (def_level_encoding, rep_level_encoding) = (levels, levels);
    Page::DataPage {
        buf: body.into(),
        num_values,
        encoding,
        def_level_encoding,
        rep_level_encoding,
        statistics: None,
    }
}

/// A file of one column, whose uncompressed pages are given byte for byte.
pub(super) fn file_of_pages(
    schema: &str,
    rows: usize,
    pages: impl IntoIterator<Item = Page>,
) -> Vec<u8> {
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let mut file = SerializedFileWriter::new(Vec::new(), schema, Default::default()).unwrap();
    let (mut chunk, mut values) = (TrackedWrite::new(Vec::new()), 0);
    for page in pages {
        values += if page.is_data_page() {
            page.num_values()
        } else {
            0
        };
        let size = page.buffer().len();
        SerializedPageWriter::new(&mut chunk)
            .write_page(CompressedPage::new(page, size))
            .unwrap();
    }
    let chunk = Bytes::from(chunk.into_inner().unwrap());
    let metadata = ColumnChunkMetaData::builder(file.schema_descr().column(0))
        .set_total_compressed_size(chunk.len() as i64)
        .set_num_values(values.into());
    let closed = ColumnCloseResult {
        bytes_written: chunk.len() as u64,
        rows_written: rows as u64,
        metadata: metadata.build().unwrap(),
        bloom_filter: None,
        column_index: None,
        offset_index: None,
    };
    let mut group = file.next_row_group().unwrap();
    group.append_column(&chunk, closed).unwrap();
    group.close().unwrap();
    file.into_inner().unwrap()
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn legacy_packed_levels_and_rows_that_span_pages() {
    #[expect(deprecated)]
    let page = |repetition: u8, definition: u8, entries, values: &[i32]| {
        let values = values.iter().flat_map(|value| value.to_le_bytes());
        let body = [repetition, definition].into_iter().chain(values).collect();
        data_page(body, entries, Encoding::PLAIN, Encoding::BIT_PACKED)
    };
    let pages = [
        page(0b1010, 0b1111, 4, &[1, 2, 3, 4]),
        page(0b11, 0b11, 2, &[5, 6]),
        page(0b001, 0b101, 3, &[7, 8]),
    ];
    let selection = select_all(file_of_pages("message m { repeated int32 l; }", 4, pages))
        .await
        .unwrap();
    let lists = [vec![1, 2], vec![3, 4, 5, 6, 7], vec![], vec![8]];
    for (start, len) in [(0, 4), (0, 1), (1, 1), (2, 2), (1, 3)] {
        let decoded = on_device(&[selection.slice(start, len)], ROOMY)
            .await
            .unwrap();
        let found = decoded.batches[0].1[0]
            .column(0)
            .as_list::<i32>()
            .iter()
            .flatten();
        let found: Vec<_> = found
            .map(|list| list.as_primitive::<Int32Type>().values().to_vec())
            .collect();
        assert_eq!(found, lists[start..start + len]);
    }
}

fn file_of_values<T: parquet::data_type::DataType>(schema: &str, values: &[T::T]) -> Vec<u8> {
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let properties = WriterProperties::builder()
        .set_dictionary_page_size_limit(500)
        .set_write_batch_size(50);
    let mut file =
        SerializedFileWriter::new(Vec::new(), schema, properties.build().into()).unwrap();
    let mut group = file.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<T>().write_batch(values, None, None).unwrap();
    column.close().unwrap();
    group.close().unwrap();
    file.into_inner().unwrap()
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn int96_in_every_unit() {
    use arrow::datatypes::{Schema, TimeUnit::*};
    let rng = &mut random::seeded(5);
    let values: Vec<_> = (0..300)
        .map(|_| Int96::from(rng.random::<[u32; 3]>().to_vec()))
        .collect();
    let file = file_of_values::<Int96Type>("message m { required int96 t; }", &values);
    let mut selection = select_all(file).await.unwrap();
    for unit in [Second, Millisecond, Microsecond, Nanosecond] {
        let schema = Schema::new(vec![Field::new(
            "t",
            DataType::Timestamp(unit, None),
            false,
        )]);
        let options = ArrowReaderOptions::new().with_schema(schema.into());
        selection.metadata =
            ArrowReaderMetadata::try_new(selection.metadata.footer().clone(), options)
                .unwrap()
                .into();
        assert_decodes(&selection, ROOMY, &format!("{unit:?}")).await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn decimals_in_byte_arrays_of_every_length() {
    let rng = &mut random::seeded(6);
    for (digits, longest) in [(38, 16), (76, 32)] {
        let bytes = |row: usize| {
            (0..=row % longest)
                .map(|_| rng.random())
                .collect::<Vec<u8>>()
        };
        let values: Vec<_> = (0..300).map(bytes).map(ByteArray::from).collect();
        let schema = format!("message m {{ required binary d (DECIMAL({digits}, 2)); }}");
        let selection = select_all(file_of_values::<ByteArrayType>(&schema, &values))
            .await
            .unwrap();
        assert_decodes(&selection, ROOMY, &schema).await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn launches_do_not_grow_with_columns_pages_or_depth() {
    let launches = async |columns, depth, page_rows| {
        let mut field = Field::new("s", DataType::Utf8, true);
        for _ in 0..depth {
            field = Field::new_struct("t", [Field::new_list("l", field, true)].to_vec(), true);
        }
        let fields: Vec<_> = (0..columns)
            .map(|n| field.clone().with_name(format!("c{n}")))
            .collect();
        let shape = Shape {
            longest_list: 2,
            ..Shape::default()
        };
        let batch = random::batch(&mut random::seeded(7), &fields, 200, shape);
        let properties =
            WriterProperties::builder().set_compression(parquet::basic::Compression::SNAPPY);
        let properties = properties
            .set_data_page_row_count_limit(page_rows)
            .set_write_batch_size(page_rows);
        let selection = select_all(write(&batch, properties)).await.unwrap();
        let opened = OpenSelection::open(selection.clone()).await.unwrap();
        gpu::device().run_blocking(|stream| {
            let located = OpenSelection::locate(stream, vec![opened])?.remove(0);
            Fetched::fetch(stream, vec![Piece { located, selection }])?.decode(stream, ROOMY)?;
            Ok(stream.launches())
        })
    };
    assert_eq!(
        launches(1, 1, 200).await.unwrap(),
        launches(12, 4, 20).await.unwrap()
    );
}
