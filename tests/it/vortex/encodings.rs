//! Each encoding, as the default writer chooses it and in the corners that it seldom reaches.

use std::sync::Arc;

use arrow::array::*;
use arrow::compute::{cast, concat_batches, nullif};
use arrow::datatypes::{DataType, Field, TimeUnit, i256};
use rand::prelude::*;
use vortex::array::arrays as stored;
use vortex::array::normalize::{NormalizeOptions, Operation};
use vortex::array::validity::Validity;
use vortex::array::{IntoArray, VortexSessionExecute};
use vortex::arrow::ArrowSessionExt;
use vortex::compressor::BtrBlocksCompressor;
use vortex::encodings::fastlanes::{BitPacked, FoR};

use super::{
    ROOMY, Writer, assert_decodes, assert_same, encodings, import, on_device, select_all, session,
};
use crate::random::seeded;

type Encoded = vortex::array::ArrayRef;

/// `rows` values of `make`, which is given the row.
fn column<A, T>(rows: usize, mut make: impl FnMut(&mut StdRng, i64) -> T) -> A
where
    A: FromIterator<Option<T>>,
{
    let rng = &mut seeded(rows as u64);
    (0..rows as i64).map(|row| Some(make(rng, row))).collect()
}

fn sentence(rng: &mut StdRng, words: &[&str], most: usize) -> String {
    let count = rng.random_range(0..=most);
    (0..count).map(|_| *words.choose(rng).unwrap()).collect()
}

/// A column for each encoding, and each again with a few nulls and with little else.
pub fn shaped_table(rows: usize) -> RecordBatch {
    let mut columns: Vec<(&str, ArrayRef)> = Vec::new();
    let mut add = |name, column: ArrayRef| columns.push((name, column));
    let int = |make: fn(&mut StdRng, i64) -> i64| Arc::new(column::<Int64Array, _>(rows, make));
    let float = |make: fn(&mut StdRng, i64) -> f64| Arc::new(column::<Float64Array, _>(rows, make));
    let text =
        |make: fn(&mut StdRng, i64) -> String| Arc::new(column::<StringViewArray, _>(rows, make));
    let to = |column: ArrayRef, data_type| cast(&column, &data_type).unwrap();
    let decimal = |precision, make: fn(&mut StdRng, i64) -> i128| {
        let values: Decimal128Array = column(rows, make);
        Arc::new(values.with_precision_and_scale(precision, 2).unwrap())
    };

    add("plain", int(|rng, _| rng.random()));
    add("constant", int(|_, _| -7));
    add("sequence", int(|_, row| 1000 - 3 * row));
    add(
        "packed",
        to(int(|rng, _| rng.random_range(0..50)), DataType::UInt8),
    );
    add(
        "reference",
        to(
            int(|rng, _| rng.random_range(-9000..-1000)),
            DataType::Int16,
        ),
    );
    add(
        "patched",
        int(|rng, row| rng.random_range(0..1 << if row % 97 == 0 { 50 } else { 14 })),
    );
    add(
        "zigzag",
        int(|rng, row| rng.random_range(-4000..4000) << if row % 300 == 0 { 40 } else { 0 }),
    );
    add(
        "sparse",
        int(|rng, row| if row % 41 == 0 { rng.random() } else { 5 }),
    );
    add(
        "runs",
        int(|_, row| (row / 100).wrapping_mul(0x1234_5678_9abc_def1)),
    );
    add(
        "short_runs",
        int(|_, row| (row / 5).wrapping_mul(0x1234_5678_9abc_def1)),
    );
    add("few", int(|rng, _| rng.random_range(1..9) * 1_000_000_007));
    add(
        "cents",
        float(|rng, row| match row % 500 {
            0 => [f64::NAN, -0.0, 1e300][row as usize / 500 % 3],
            _ => f64::from(rng.random_range(-99_999..99_999)) / 100.0,
        }),
    );
    add(
        "small_cents",
        to(
            float(|rng, _| f64::from(rng.random_range(0..9999)) / 10.0),
            DataType::Float32,
        ),
    );
    add(
        "real",
        float(|rng, row| rng.random::<f64>() * if row % 90 == 0 { -1e200 } else { 1.0 }),
    );
    add(
        "small_real",
        to(
            float(|rng, _| rng.random::<f64>() * 1e-12),
            DataType::Float32,
        ),
    );
    add("float_runs", float(|_, row| ((row / 12) as f64).sin()));
    add(
        "flag",
        Arc::new(column::<BooleanArray, _>(rows, |rng, _| {
            rng.random::<bool>()
        })),
    );
    add(
        "price",
        decimal(15, |rng, _| rng.random_range(-100_000..100_000)),
    );
    add("huge", decimal(38, |rng, _| rng.random::<i128>() >> 8));
    add("same_price", decimal(20, |_, _| -12345));
    let wide = column::<Decimal256Array, _>(rows, |rng, _| {
        i256::from_parts(rng.random(), rng.random_range(-9..9))
    });
    add(
        "wide",
        Arc::new(wide.with_precision_and_scale(60, 0).unwrap()),
    );
    add(
        "widened",
        to(
            decimal(38, |rng, _| rng.random::<i128>() >> 8),
            DataType::Decimal256(50, 2),
        ),
    );
    let instants = |seconds: ArrayRef| {
        let seconds = to(seconds, DataType::Timestamp(TimeUnit::Second, None));
        to(seconds, DataType::Timestamp(TimeUnit::Nanosecond, None))
    };
    add(
        "late",
        instants(int(|rng, _| rng.random_range(3_500_000_000..3_600_000_000))),
    );
    add(
        "early",
        instants(int(|rng, _| rng.random_range(-90_000_000..90_000_000))),
    );
    add(
        "day",
        to(
            to(int(|rng, _| rng.random_range(9000..12000)), DataType::Int32),
            DataType::Date32,
        ),
    );
    add(
        "mode",
        text(|rng, _| sentence(rng, &["AIR", "REG AIR and then some", "ü"], 1)),
    );
    add("same_text", text(|_, _| "one string for every row".into()));
    add(
        "comment",
        text(|rng, row| {
            let rare = char::from_u32(0x100 + rng.random_range(0..0x2000)).unwrap();
            format!(
                "{}{rare}{row}",
                sentence(rng, &["sly ", "fox ", "über ", "a ", "pin "], 6)
            )
        }),
    );
    add(
        "address",
        text(|rng, row| {
            let words = [
                "https://example.org/",
                "a-long-folder-name/",
                "another-long-one/",
                "?query=value&",
            ];
            format!("{}{row}", sentence(rng, &words, 12))
        }),
    );
    let bytes = |rng: &mut StdRng, _| {
        (0..rng.random_range(0..20))
            .map(|_| rng.random::<u8>())
            .collect::<Vec<_>>()
    };
    add("bytes", Arc::new(column::<BinaryViewArray, _>(rows, bytes)));

    let rng = &mut seeded(0);
    let variants = columns.into_iter().flat_map(|(name, column)| {
        [("", 0.0), ("_some", 0.1), ("_rare", 0.96)].map(|(suffix, nulls)| {
            let is_null = BooleanArray::from_iter((0..rows).map(|_| Some(rng.random_bool(nulls))));
            (
                format!("{name}{suffix}"),
                nullif(&column, &is_null).unwrap(),
                nulls > 0.0,
            )
        })
    });
    RecordBatch::try_from_iter_with_nullable(variants).unwrap()
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn what_the_default_writer_chooses_decodes_to_what_was_written() {
    let table = shaped_table(9000);
    let file = Writer::Default.write(&table).await;
    let found = encodings(&file);
    let wanted = "primitive bool constant sequence zigzag alp alprd runend sparse masked \
                  datetimeparts decimal decimal_byte_parts varbin varbinview fsst onpair ext";
    let wanted = wanted.split(' ').map(|name| format!("vortex.{name}"));
    let others = [
        "fastlanes.bitpacked",
        "fastlanes.for",
        "fastlanes.rle",
        "layout vortex.dict",
    ];
    let missing = wanted.chain(others.map(String::from));
    let missing: Vec<_> = missing.filter(|name| !found.contains(name)).collect();
    let all = select_all(file).await.unwrap();
    assert_same(&assert_decodes(&all, "shaped").await, &table, "shaped");
    assert!(missing.is_empty(), "no {missing:?} in {found:?}");
}

fn table_of(columns: Vec<Encoded>) -> Encoded {
    let names: Vec<_> = (0..columns.len()).map(|n| format!("c{n}")).collect();
    let columns: Vec<_> = names.iter().zip(columns).collect();
    stored::StructArray::from_fields(&columns)
        .unwrap()
        .into_array()
}

/// Writes `table` as it is encoded, whole and then sliced at and near the edges of blocks.
async fn assert_slices_decode(table: Encoded, case: &str) -> Vec<u8> {
    let slices = [
        0..table.len(),
        1..1023,
        1023..2049,
        1024..1025,
        1500..table.len() - 1,
    ];
    // A slice is at first a wrapper, which cannot be written. Pushed down, it leaves offsets.
    let allowed = table.depth_first_traversal().map(|it| it.encoding_id());
    let (allowed, context) = (allowed.collect(), &mut session().create_execution_ctx());
    let slices = slices.map(|rows| {
        let mut options = NormalizeOptions {
            allowed: &allowed,
            operation: Operation::Execute(context),
        };
        table.slice(rows).unwrap().normalize(&mut options).unwrap()
    });
    let file = Writer::Verbatim.write_arrays(slices.to_vec()).await;
    let all = select_all(file.clone()).await.unwrap();
    let (actual, metrics) = on_device(std::slice::from_ref(&all), ROOMY).await.unwrap();
    assert_eq!(metrics.pages_decoded_on_host.value(), 0, "{case}");

    // The vortex crates lose their place among sliced patches once those are written.
    let target = Field::new_struct("", all.schema().fields().clone(), false);
    let expected = slices.map(|slice| {
        let table = session()
            .arrow()
            .execute_arrow(slice, Some(&target), context);
        RecordBatch::from(table.unwrap().as_struct())
    });
    assert_same(
        &actual,
        &concat_batches(&all.schema(), &expected).unwrap(),
        case,
    );
    file
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn sliced_arrays_decode() {
    let session = session();
    let compressor = BtrBlocksCompressor::from_session(&session);
    let table = compressor.compress(
        &import(&shaped_table(3000)),
        &mut session.create_execution_ctx(),
    );
    let file = assert_slices_decode(table.unwrap(), "sliced").await;
    assert!(encodings(&file).contains("vortex.dict"));
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn every_bit_width_decodes_with_patches_at_the_edges_under_a_reference() {
    const ROWS: usize = 3072;
    let (rng, context) = (&mut seeded(3), &mut session().create_execution_ctx());
    let edges = [
        0,
        15,
        16,
        31,
        32,
        127,
        128,
        255,
        256,
        1023,
        1024,
        2047,
        2048,
        ROWS - 1,
    ];
    let mut columns = Vec::new();
    macro_rules! add_widths {
        ($($integer:ty),*) => {$(
            for bits in 0..<$integer>::BITS - 2 {
                let values = (0..ROWS).map(|row| match edges.contains(&row) {
                    true => <$integer>::MAX / 2 - (row % 7) as $integer,
                    false => rng.random_range(0..1 << bits),
                });
                let values = stored::PrimitiveArray::from_iter(values).into_array();
                let packed = BitPacked::encode(&values, bits as u8, context).unwrap();
                let reference = <$integer>::MIN / 2 + 9;
                columns.push(FoR::try_new(packed.into_array(), reference.into()).unwrap().into_array());
            }
        )*};
    }
    add_widths!(i8, u16, i32, u64);
    assert_slices_decode(table_of(columns), "patches").await;
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn chunks_within_a_segment_and_overlapping_lists_decode() {
    let rng = &mut seeded(4);
    let mut numbers = |rows, range: std::ops::Range<u32>| {
        let values = (0..rows).map(|_| rng.random_range(range.clone()));
        stored::PrimitiveArray::from_iter(values).into_array()
    };
    let chunks = vec![numbers(700, 0..9), numbers(0, 0..9), numbers(300, 50..99)];
    let dtype = chunks[0].dtype().clone();
    let items = stored::ChunkedArray::try_new(chunks, dtype)
        .unwrap()
        .into_array();
    let (starts, sizes) = (numbers(3000, 0..990), numbers(3000, 0..10));
    let validity = Validity::from_iter((0..3000).map(|row| row % 5 > 0));
    let lists = stored::ListViewArray::new(
        items.clone(),
        starts,
        sizes,
        validity,
        &mut session().create_execution_ctx(),
    );
    let codes = stored::DictArray::try_new(numbers(3000, 0..1000), items).unwrap();
    let table = table_of(vec![lists.into_array(), codes.into_array()]);
    let found = encodings(&assert_slices_decode(table, "lists").await);
    assert!(
        found.contains("vortex.listview") && found.contains("vortex.chunked"),
        "{found:?}"
    );
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn runs_of_escapes_and_long_strings_expand() {
    let rng = &mut seeded(5);
    let compressible = |rng: &mut StdRng| sentence(rng, &["to be ", "or not "], 20).into_bytes();
    let sample: BinaryViewArray = column(3000, |rng, _| compressible(rng));
    // The symbols are trained without these bytes, of which one is also the escape.
    let strings = (0..3000).map(|row| match row % 4 {
        0 => vec![0xff; row % 70],
        1 if row == 1025 => (0..2000).flat_map(|_| compressible(rng)).collect(),
        _ => [compressible(rng), vec![0xfe, 0xff]].concat(),
    });
    let strings = BinaryViewArray::from_iter_values(strings);
    let (session, context) = (session(), &mut session().create_execution_ctx());
    let [sample, strings] = [sample, strings].map(|array| {
        let array = session.arrow().from_arrow_array(Arc::new(array), false);
        array.unwrap()
    });
    let symbols = vortex::encodings::fsst::fsst_train_compressor(&sample, context).unwrap();
    let encoded = vortex::encodings::fsst::fsst_compress(&strings, &symbols, context).unwrap();
    assert_slices_decode(table_of(vec![encoded.into_array()]), "escapes").await;
}
