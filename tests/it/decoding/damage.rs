//! Damaged pages give errors that name the place, and never a stray access or a hang.

use arrow::array::Int64Array;
use parquet::basic::Compression;
use parquet::column::page::Page;
use rand::prelude::*;

use super::layouts::{data_page, file_of_pages};
use super::random_tables::random_properties;
use super::*;
use crate::random::{self, Shape};

async fn error_of(file: Vec<u8>) -> Option<String> {
    let decoded = on_device(&[select_all(file).await.unwrap()], ROOMY).await;
    decoded.err().map(|error| error.to_string())
}

fn plain_strings(strings: &[&[u8]]) -> Vec<u8> {
    strings
        .iter()
        .flat_map(|s| [&(s.len() as u32).to_le_bytes(), *s].concat())
        .collect()
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn each_fault_is_named_with_its_file_column_and_page() {
    use Encoding::*;
    let (text, number, nullable) = (
        "required binary c (UTF8)",
        "required int32 c",
        "optional int32 c",
    );
    let decimal = "required binary c (DECIMAL(9, 0))";
    let deltas = |first: u8| [128, 1, 4, 1, first];
    let faults: [(_, _, Vec<u8>, _); 11] = [
        (number, PLAIN, vec![1, 2, 3], "too few values"),
        (
            text,
            PLAIN,
            vec![200, 0, 0, 0, b'a'],
            "a length runs past its end",
        ),
        (text, PLAIN, plain_strings(&[b"\xFF"]), "not valid UTF-8"),
        (
            decimal,
            PLAIN,
            plain_strings(&[&[1; 17]]),
            "a decimal is longer",
        ),
        (
            number,
            RLE_DICTIONARY,
            vec![33, 2, 0, 0, 0, 0, 0],
            "bit width",
        ),
        (number, RLE_DICTIONARY, vec![1, 2, 1], "dictionary index"),
        (
            nullable,
            PLAIN,
            vec![9, 0, 0, 0, 2, 1],
            "levels are cut short",
        ),
        (nullable, PLAIN, vec![2, 0, 0, 0, 2, 2], "level is higher"),
        (
            number,
            DELTA_BINARY_PACKED,
            vec![7, 1, 1, 0],
            "delta encoding",
        ),
        (
            text,
            DELTA_LENGTH_BYTE_ARRAY,
            deltas(100).into(),
            "length of a string",
        ),
        (
            text,
            DELTA_BYTE_ARRAY,
            [deltas(2), deltas(0)].concat(),
            "length of a string or a prefix",
        ),
    ];
    for (column, encoding, body, cause) in faults {
        let zero = vec![0; 4];
        let levels = if column == nullable {
            vec![2, 0, 0, 0, 2, 1]
        } else {
            vec![]
        };
        let pages = [
            Page::DictionaryPage {
                buf: zero.clone().into(),
                num_values: 1,
                encoding: PLAIN,
                is_sorted: false,
            },
            data_page([levels, zero].concat(), 1, PLAIN, RLE),
            data_page(body, 1, encoding, RLE),
        ];
        let error = error_of(file_of_pages(
            &format!("message m {{ {column}; }}"),
            2,
            pages,
        ))
        .await
        .unwrap();
        for part in ["f.parquet", "page 1 of column \"c\" in row group 0", cause] {
            assert!(error.contains(part), "{error} lacks {part}");
        }
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn a_compressed_page_that_lies_about_its_size_is_an_error() {
    let column = Arc::new(Int64Array::from(vec![7; 100]));
    for codec in [
        Compression::SNAPPY,
        Compression::ZSTD(Default::default()),
        Compression::LZ4_RAW,
        Compression::LZ4,
    ] {
        for lie in [2, 254] {
            let mut file = write(
                &table(column.clone()),
                one_page(Encoding::PLAIN).set_compression(codec),
            );
            // After the magic and the page type comes the size, 800, as a zigzag varint.
            assert_eq!(file[6..9], [0x15, 0xC0, 0x0C]);
            file[7] = file[7].wrapping_add(lie);
            let error = error_of(file).await.unwrap();
            assert!(
                error.contains("page 0 of column \"c\" in row group 0 is damaged"),
                "{error}"
            );
        }
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn text_is_refused_exactly_when_it_is_not_utf8() {
    let rng = &mut random::seeded(1);
    let leads: [u8; _] = [
        0x80, 0xC1, 0xC2, 0xDF, 0xE0, 0xE1, 0xED, 0xEF, 0xF0, 0xF1, 0xF4, 0xF5, 0xF8,
    ];
    for lead in leads {
        for second in [b'a', 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0] {
            let tails = lead
                .leading_ones()
                .saturating_sub(rng.random_range(2..7) / 6 + 2);
            let string = [
                "é€"
                    .repeat(rng.random_range(0..2) * rng.random_range(50..200))
                    .into_bytes(),
                vec![b'a'; rng.random_range(0..40)],
                vec![lead, second],
                vec![0x80; tails as usize],
                vec![b'a'; rng.random_range(0..2) * rng.random_range(0..300)],
            ]
            .concat();
            let page = data_page(
                plain_strings(&[&string, b"z"]),
                2,
                Encoding::PLAIN,
                Encoding::RLE,
            );
            let error = error_of(file_of_pages(
                "message m { required binary c (UTF8); }",
                2,
                [page],
            ))
            .await;
            assert_eq!(
                error.is_none(),
                str::from_utf8(&string).is_ok(),
                "{string:x?}: {error:?}"
            );
        }
    }
}

/// What a changed byte decodes to is arbitrary, but downloads validate it in debug builds, the
/// emulator aborts on a stray access, and a GPU would fail the sound file that comes after.
#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn mutated_pages_give_valid_arrays_or_named_errors() {
    let mut errors = 0;
    for seed in 0..if gpu::is_emulated() { 40 } else { 200 } {
        let rng = &mut random::seeded(seed);
        let fields = [random::field(rng, "c", seed as usize % 3)];
        let distinct = rng.random_bool(0.3).then_some(5);
        let batch = random::batch(
            rng,
            &fields,
            150,
            Shape {
                distinct,
                longest_string: 6,
                ..Shape::default()
            },
        );
        let file = write(&batch, random_properties(rng, &batch.schema()));
        let sound = select_all(file.clone()).await.unwrap();
        let chunks = sound.metadata.footer().row_group(0).columns();
        for _ in 0..25 {
            let (start, len) = chunks.choose(rng).unwrap().byte_range();
            let reach = if rng.random() { len } else { len.min(60) };
            let mut file = file.clone();
            for _ in 0..rng.random_range(1..4) {
                let byte = &mut file[(start + rng.random_range(0..reach)) as usize];
                *byte = *[0, 255, *byte ^ 1, *byte ^ 128, rng.random()]
                    .choose(rng)
                    .unwrap();
            }
            let mut selection = select_all(file).await.unwrap();
            if rng.random_bool(0.3) {
                selection = selection.slice(20, 100);
            }
            if let Err(error) = on_device(&[selection], ROOMY).await {
                assert!(
                    error.to_string().contains("f.parquet"),
                    "seed {seed}: {error}"
                );
                errors += 1;
            }
        }
        assert_decodes(&sound, ROOMY, &format!("seed {seed}")).await;
    }
    assert!(errors > 100);
}
