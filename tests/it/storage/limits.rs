//! A file that claims more than the limits is refused by name, and one within them is read.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray, StructArray};
use arrow::datatypes::Field;
use itertools::Itertools;
use parquet::arrow::arrow_writer::{ArrowWriter, ArrowWriterOptions};
use parquet::basic::{Compression, Encoding};
use parquet::file::metadata::ParquetMetaDataReader;
use parquet::file::properties::WriterVersion;

use super::*;

on_both_sides!(
    footers_past_the_limits_are_refused,
    a_footer_is_refused_unread_by_its_size,
    pages_past_the_limits_are_refused,
    a_page_that_inflates_to_another_size_is_refused,
    the_most_compressible_pages_are_read,
    an_offset_index_that_claims_too_many_pages_is_refused,
    deep_structs_are_read,
);

fn varint(mut number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number > 127 {
        bytes.push(number as u8 | 128);
        number >>= 7;
    }
    [bytes, vec![number as u8]].concat()
}

/// A required schema element in Thrift: a group, or without children a value of `width` bytes.
fn element(name_len: usize, children: u64, width: u64) -> Vec<u8> {
    let name = [varint(name_len as u64), vec![b'n'; name_len]].concat();
    match children {
        0 => [
            &[0x15, 14, 0x15],
            &varint(2 * width)[..],
            &[0x15, 0, 0x18],
            &name,
            &[0],
        ]
        .concat(),
        _ => [
            &[0x35, 0, 0x18],
            &name[..],
            &[0x15],
            &varint(2 * children),
            &[0],
        ]
        .concat(),
    }
}

/// A file that is only a footer, which says that it has `groups` row groups.
fn file_of(schema: &[Vec<u8>], groups: u64) -> Vec<u8> {
    let schema = [varint(schema.len() as u64), schema.concat()].concat();
    let footer = [
        &[0x15, 2, 0x19, 0xfc],
        &schema[..],
        &[0x16, 0, 0x19, 0xfc],
        &varint(groups),
        &[0],
    ];
    let footer = footer.concat();
    [
        b"PAR1",
        &footer[..],
        &(footer.len() as u32).to_le_bytes(),
        b"PAR1",
    ]
    .concat()
}

/// Whether the file is there when the table is made, or comes later.
async fn assert_refused(side: Side, cause: &str, write: impl Fn(&Folder)) {
    let folder = Folder::of(&batch([("a", integers([1]))]), defaults());
    let ctx = side.table(&folder).await;
    write(&folder);
    let (location, fresh) = (folder.path(""), side.session());
    let registered = fresh
        .register_parquet("u", &location, Default::default())
        .await;
    let errors = [
        error(&ctx, "select sum(a) from t where a > 10").await,
        create_table(&side.session(), &location)
            .await
            .unwrap_err()
            .to_string(),
        registered.unwrap_err().to_string(),
    ];
    for error in errors {
        assert_mentions(&error, &["bad.parquet", cause, "the limit is"]);
    }
}

async fn footers_past_the_limits_are_refused(side: Side) {
    let (group, leaf) = (element(1, 1, 0), element(1, 0, 4));
    let deep = [vec![group.clone(); 100_000], vec![leaf.clone()]].concat();
    let long_paths = [
        vec![group.clone(), element(1 << 16, 5000, 0)],
        vec![leaf.clone(); 5000],
    ];
    let most = i32::MAX as u64;
    let cases = [
        (file_of(&deep, 0), "levels of nesting"),
        (file_of(&long_paths.concat(), 0), "column paths"),
        (file_of(&[element(1, most, 0), leaf.clone()], 0), "fields"),
        (
            file_of(&[group.clone(), element(1, 0, most)], 0),
            "bytes a value",
        ),
        (file_of(&[group, leaf], most), "row groups"),
    ];
    for (file, cause) in cases {
        assert_refused(side, cause, |folder| folder.put("bad.parquet", &file)).await;
    }
}

async fn a_footer_is_refused_unread_by_its_size(side: Side) {
    let write_sparse = |folder: &Folder| {
        let file = std::fs::File::create(folder.path("bad.parquet")).unwrap();
        let tail = [&u32::MAX.to_le_bytes(), b"PAR1".as_slice()].concat();
        file.write_all_at(&tail, 1 << 33).unwrap();
    };
    assert_refused(side, "footer claims 4294967295 bytes", write_sparse).await;
}

async fn an_offset_index_that_claims_too_many_pages_is_refused(side: Side) {
    // With so many columns, the index is not among the bytes that come with the footer.
    for columns in [1, 5000] {
        let column = |index: usize| {
            (
                ["a".into(), format!("c{index}")][index.min(1)].clone(),
                integers([0, 20]),
            )
        };
        let rows = RecordBatch::try_from_iter((0..columns).map(column)).unwrap();
        let mut file = encode(&rows, defaults());
        let footer =
            ParquetMetaDataReader::new().parse_and_finish(&bytes::Bytes::from(file.clone()));
        let start = footer.unwrap().row_group(0).column(0).offset_index_offset();
        let claim = [&[0x19, 0xfc], &varint(i32::MAX as u64)[..]].concat();
        file[start.unwrap() as usize..][..claim.len()].copy_from_slice(&claim);
        assert_refused(side, "offset index", |folder| {
            folder.put("bad.parquet", &file)
        })
        .await;
    }
}

const CODECS: fn() -> [Compression; 6] = || {
    [
        Compression::SNAPPY,
        Compression::LZ4,
        Compression::LZ4_RAW,
        Compression::GZIP(Default::default()),
        Compression::ZSTD(Default::default()),
        Compression::BROTLI(Default::default()),
    ]
};

async fn pages_past_the_limits_are_refused(side: Side) {
    let (rows, most) = (batch([("a", integers(0..20))]), varint(2 * i32::MAX as u64));
    for codec in CODECS() {
        // The dictionary's header starts with its type, its two sizes and its count of values.
        let file = encode(&rows, defaults().set_compression(codec));
        let sizes = 6 + 3 + 2 + usize::from(file[10] > 127);
        assert_eq!(
            (&file[4..9], &file[sizes..][..3]),
            (&[0x15, 4, 0x15, 0xc0, 2][..], &[0x4c, 0x15, 40][..])
        );
        for (claim, cause) in [
            (7..9, "bytes once decompressed"),
            (sizes + 2..sizes + 3, "values"),
        ] {
            // The page's last bytes make room.
            let (mut file, grown) = (file.clone(), most.len() - claim.len());
            file.splice(claim, most.clone());
            file.drain(30..30 + grown);
            let folder = Folder::new();
            folder.put("bad.parquet", file);
            let error = error(&side.table(&folder).await, "select sum(a) from t").await;
            assert_mentions(
                &error,
                &["bad.parquet", "column \"a\"", cause, "the limit is"],
            );
        }
    }
}

async fn a_page_that_inflates_to_another_size_is_refused(side: Side) {
    let rows = batch([("a", integers(std::iter::repeat_n(1, 1000)))]);
    for codec in [
        Compression::GZIP(Default::default()),
        Compression::BROTLI(Default::default()),
    ] {
        let plain = defaults().set_dictionary_enabled(false);
        let mut file = encode(&rows, plain.set_compression(codec));
        // The header starts with the page's type and its size, of 8,000 bytes and some levels.
        assert_eq!((&file[4..7], file[8]), (&[0x15, 0, 0x15][..], 125));
        for (claim, cause) in [(1, "more than its header"), (126, "less than its header")] {
            file[8] = claim;
            let folder = Folder::new();
            folder.put("bad.parquet", &file);
            let error = error(&side.table(&folder).await, "select sum(a) from t").await;
            assert_mentions(&error, &["bad.parquet", "column \"a\"", cause]);
        }
    }
}

#[tokio::test]
async fn the_host_refuses_more_lengths_than_a_page_has_values() {
    let words = (0..300).map(|row| format!("word {}", row * row));
    let rows = batch([("s", Arc::new(StringArray::from_iter_values(words)) as _)]);
    // Blocks of 128 values in 4 parts, and 300 values.
    let header = [128, 1, 4, 172, 2];
    for (encoding, runs) in [
        (Encoding::DELTA_LENGTH_BYTE_ARRAY, 1),
        (Encoding::DELTA_BYTE_ARRAY, 2),
    ] {
        for version in [WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0] {
            let plain = defaults().set_dictionary_enabled(false);
            let file = encode(
                &rows,
                plain.set_encoding(encoding).set_writer_version(version),
            );
            let starts = file.windows(header.len()).positions(|it| it == header);
            assert_eq!(starts.clone().count(), runs);
            for start in starts {
                let (mut file, claim, folder) = (file.clone(), varint(1 << 45), Folder::new());
                file[start + 3..][..claim.len()].copy_from_slice(&claim);
                folder.put("bad.parquet", file);
                let error = error(&Side::Host.table(&folder).await, "select s from t").await;
                assert_mentions(&error, &["bad.parquet", "lengths, and the limit is 300"]);
            }
        }
    }
}

async fn the_most_compressible_pages_are_read(side: Side) {
    const ROWS: usize = 150_000;
    let rows = batch([("a", integers(std::iter::repeat_n(0, ROWS)))]);
    for codec in CODECS() {
        let one_page = paged(ROWS, ROWS).set_data_page_size_limit(usize::MAX);
        let properties = one_page
            .set_dictionary_enabled(false)
            .set_compression(codec);
        let folder = Folder::of(&rows, properties);
        let sum = answer(&side.table(&folder).await, "select sum(a + 1) from t").await;
        assert_eq!(sum, ROWS.to_string());
    }
}

#[tokio::test]
async fn a_damaged_arrow_schema_is_named() {
    let (folder, file) = (
        Folder::new(),
        encode(&batch([("a", integers([1]))]), defaults()),
    );
    let start = file.windows(5).position(|it| it == b"/////").unwrap();
    let (ctx, mut panics_caught) = (Side::Host.session(), 0);
    // Each change is still Base64.
    for at in start..start + 140 {
        let mut file = file.clone();
        file[at] = b'A';
        folder.put("bad.parquet", file);
        if let Err(error) = create_table(&ctx, &folder.path("")).await {
            assert_mentions(&error.to_string(), &["bad.parquet"]);
            panics_caught += usize::from(error.to_string().contains("seems damaged"));
        }
        run(&ctx, "drop table if exists t").await;
    }
    assert!(panics_caught > 0);
}

async fn deep_structs_are_read(side: Side) {
    let nest = |inner: ArrayRef, _| {
        let field = Field::new("f", inner.data_type().clone(), true);
        Arc::new(StructArray::from(vec![(Arc::new(field), inner)])) as ArrayRef
    };
    let rows = batch([
        ("a", integers([7])),
        ("s", (0..100).fold(integers([7]), nest)),
    ]);
    let write = || {
        let options = ArrowWriterOptions::new().with_skip_arrow_metadata(true);
        let mut writer = ArrowWriter::try_new_with_options(Vec::new(), rows.schema(), options)?;
        writer.write(&rows)?;
        writer.into_inner()
    };
    // Unlike the reader, the writer needs more than a thread's usual stack.
    let file = std::thread::scope(|scope| {
        let roomy = std::thread::Builder::new().stack_size(64 << 20);
        roomy.spawn_scoped(scope, write).unwrap().join().unwrap()
    });
    let folder = Folder::new();
    folder.put("0.parquet", file.unwrap());
    let ran = run(&side.table(&folder).await, "select * from t").await;
    assert_eq!(ran.batches[0].columns(), rows.columns());
}
