//! Files on which stock DataFusion is wrong, each with the right answer.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, Field};
use bytes::Bytes;
use datafusion::prelude::{ParquetReadOptions, col};
use parquet::data_type::{ByteArray, Int96, Int96Type};
use parquet::file::metadata::{
    ParquetMetaDataReader, ParquetMetaDataWriter, RowGroupMetaData, SortingColumn,
};
use parquet::file::properties::EnabledStatistics;
use parquet::file::statistics::{Statistics, ValueStatistics};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use super::support::*;

on_both_sides!(
    nan_lies_outside_the_bounds,
    bloom_filters_find_both_zeros,
    bloom_filters_find_narrow_types,
    a_missing_null_count_is_not_zero,
    a_row_group_without_bounds_may_hold_anything,
    legacy_and_truncated_bounds_are_not_values,
    casts_that_reorder_do_not_prune,
    sorted_row_groups_do_not_make_a_sorted_file,
    nulls_keep_sorted_files_from_chaining,
    fields_of_a_null_struct_are_null,
    int96_reaches_the_year_9999,
    rows_are_counted_by_row_group,
    hidden_files_are_not_data,
    delta_and_iceberg_folders_are_refused,
);

/// `file` with each row group's metadata passed through `edit`.
fn with_footer(file: Vec<u8>, edit: impl Fn(usize, &mut RowGroupMetaData)) -> Vec<u8> {
    let length = u32::from_le_bytes(file[file.len() - 8..][..4].try_into().unwrap());
    let mut edited = file[..file.len() - 8 - length as usize].to_vec();
    let footer = ParquetMetaDataReader::new().parse_and_finish(&Bytes::from(file));
    let mut footer = footer.unwrap().into_builder();
    let mut groups = footer.take_row_groups();
    (groups.iter_mut().enumerate()).for_each(|(index, group)| edit(index, group));
    let footer = footer.set_row_groups(groups).build();
    (ParquetMetaDataWriter::new(&mut edited, &footer).finish()).unwrap();
    edited
}

/// A table of one column, with the statistics of row group `index` replaced.
fn with_statistics(values: ArrayRef, index: usize, statistics: Statistics) -> Folder {
    let properties = paged(3, 3).set_statistics_enabled(EnabledStatistics::Chunk);
    let file = with_footer(encode(&batch([("a", values)]), properties), |i, group| {
        if i == index {
            let chunk = group.column(0).clone().into_builder();
            group.columns_mut()[0] = chunk.set_statistics(statistics.clone()).build().unwrap();
        }
    });
    let folder = Folder::new();
    folder.put("0.parquet", file);
    folder
}

async fn nan_lies_outside_the_bounds(side: Side) {
    let x = Float64Array::from(vec![1.0, f64::NAN, 1.0, -f64::NAN]);
    let y = Float32Array::from(vec![1.0, f32::NAN, 1.0, -f32::NAN]);
    let folder = Folder::of(
        &batch([("x", Arc::new(x)), ("y", Arc::new(y))]),
        paged(4, 2),
    );
    let cases = [
        ("select count(*) from t where x > 2", "1"),
        ("select count(*) from t where x < 0", "1"),
        ("select count(*) from t where x = 1", "2"),
        ("select count(*) from t where x <> 1", "2"),
        ("select count(*) from t where x = 'NaN'::double", "1"),
        ("select count(*) from t where x > 2 and y > 2", "1"),
        ("select count(*) from t where y < -1e30", "1"),
        ("select count(*) from t where isnan(x)", "2"),
        ("select isnan(max(x)) from t", "true"),
        ("select x from t order by x desc limit 1", "NaN"),
    ];
    assert_answers(&side.table(&folder).await, &cases).await;
}

async fn bloom_filters_find_both_zeros(side: Side) {
    let x = Float64Array::from(vec![-0.0, -1.0, 0.0, 1.0]);
    let properties = paged(2, 2).set_bloom_filter_enabled(true);
    let folder = Folder::of(&batch([("x", Arc::new(x))]), properties);
    let cases = [
        ("select count(*) from t where x = 0.0", "2"),
        ("select count(*) from t where x = -0.0", "2"),
        ("select count(*) from t where x >= 0.0", "3"),
    ];
    assert_answers(&side.table(&folder).await, &cases).await;
}

async fn bloom_filters_find_narrow_types(side: Side) {
    let decimals = |precision| {
        let values = Decimal128Array::from(vec![-200, 500, 700]);
        Arc::new(values.with_precision_and_scale(precision, 2).unwrap()) as ArrayRef
    };
    let columns = batch([
        ("b", Arc::new(Int8Array::from(vec![-3, 5, 7]))),
        ("u", Arc::new(UInt32Array::from(vec![1, 5, u32::MAX]))),
        ("d5", decimals(5)),
        ("d15", decimals(15)),
        ("d25", decimals(25)),
    ]);
    let folder = Folder::of(&columns, defaults().set_bloom_filter_enabled(true));
    let ctx = side.table(&folder).await;
    for filter in [
        "b = -3",
        "u = 4294967295",
        "d5 = -2",
        "d15 = -2",
        "d25 = -2",
    ] {
        let sql = format!("select count(*) from t where {filter}");
        assert_eq!(answer(&ctx, &sql).await, "1", "{sql}");
    }
}

async fn a_missing_null_count_is_not_zero(side: Side) {
    let statistics = Statistics::int64(Some(7), Some(7), None, None, false);
    let folder = with_statistics(integers([Some(7), None, Some(7)]), 0, statistics);
    let cases = [
        ("select count(*) from t where a is null", "1"),
        ("select count(a) from t", "2"),
        ("select a from t", "7;NULL;7"),
    ];
    assert_answers(&side.table(&folder).await, &cases).await;
}

async fn a_row_group_without_bounds_may_hold_anything(side: Side) {
    let statistics = Statistics::int64(None, None, None, Some(0), false);
    let folder = with_statistics(integers([5, 5, 5, 1, 9, 5]), 1, statistics);
    let cases = [
        ("select min(a), max(a) from t", "1,9"),
        ("select count(*) from t where a = 9", "1"),
        ("select sum(a) from t", "30"),
    ];
    assert_answers(&side.table(&folder).await, &cases).await;
}

async fn legacy_and_truncated_bounds_are_not_values(side: Side) {
    let text = |text: &str| Some(ByteArray::from(text));
    // Signed comparison puts "é" first, and the largest unsigned integer below zero.
    let legacy = Statistics::byte_array(text("é"), text("b"), None, Some(0), true);
    let folder = with_statistics(Arc::new(StringArray::from(vec!["a", "b", "é"])), 0, legacy);
    let cases = [
        ("select count(*) from t where a = 'a'", "1"),
        ("select min(a), max(a) from t", "a,é"),
    ];
    assert_answers(&side.table(&folder).await, &cases).await;

    let legacy = Statistics::int32(Some(-1), Some(2), None, Some(0), true);
    let folder = with_statistics(Arc::new(UInt32Array::from(vec![1, 2, u32::MAX])), 0, legacy);
    let cases = [
        ("select count(*) from t where a > 5", "1"),
        ("select min(a), max(a) from t", "1,4294967295"),
    ];
    assert_answers(&side.table(&folder).await, &cases).await;

    let cut = ValueStatistics::new(text("a"), text("c"), None, Some(0), false);
    let cut = cut.with_min_is_exact(false).with_max_is_exact(false);
    let values = Arc::new(StringArray::from(vec!["aa", "ab", "bz"]));
    let folder = with_statistics(values, 0, Statistics::ByteArray(cut));
    let cases = [("select min(a), max(a) from t", "aa,bz")];
    assert_answers(&side.table(&folder).await, &cases).await;
}

async fn casts_that_reorder_do_not_prune(side: Side) {
    let hours = [1, 20, 26].map(|hour| hour * 3_600_000_000);
    let columns = batch([
        ("n", integers([-1, 0, 1])),
        (
            "ts",
            Arc::new(TimestampMicrosecondArray::from(hours.to_vec())),
        ),
    ]);
    let cases = [
        (
            "select count(*) from t where cast(n as boolean) in (false, null)",
            "1",
        ),
        (
            "select count(*) from t where cast(ts as time) > time '12:00:00'",
            "1",
        ),
    ];
    assert_answers(&side.table(&Folder::of(&columns, defaults())).await, &cases).await;
}

async fn sorted_row_groups_do_not_make_a_sorted_file(side: Side) {
    let key = SortingColumn {
        column_idx: 0,
        descending: false,
        nulls_first: false,
    };
    for (values, is_sorted) in [([3, 4, 1, 2], false), ([1, 2, 3, 4], true)] {
        let properties = paged(2, 2).set_sorting_columns(Some(vec![key.clone()]));
        let folder = Folder::of(&batch([("a", integers(values))]), properties);
        let ctx = side.table(&folder).await;
        run(&ctx, "set datafusion.execution.target_partitions = 1").await;
        let ran = run(&ctx, "select a from t order by a").await;
        assert_eq!(ran.rows(), ["1", "2", "3", "4"]);
        assert_eq!(ran.explain().contains("SortExec"), !is_sorted);
    }
}

async fn nulls_keep_sorted_files_from_chaining(side: Side) {
    let folder = Folder::new();
    folder.write("0.parquet", &batch([("a", integers([Some(1), None]))]));
    folder.write("1.parquet", &batch([("a", integers([Some(2), None]))]));
    let ctx = side.session();
    run(&ctx, "set datafusion.execution.target_partitions = 1").await;
    let sorted = ParquetReadOptions::new().file_sort_order(vec![vec![col("a").sort(true, false)]]);
    (ctx.register_parquet("t", folder.path(""), sorted).await).unwrap();
    assert_eq!(
        answer(&ctx, "select a from t order by a").await,
        "1;2;NULL;NULL"
    );
}

async fn fields_of_a_null_struct_are_null(side: Side) {
    let structure = |fields: Vec<(&str, ArrayRef)>, valid: Option<Vec<bool>>| {
        let (names, columns): (Vec<_>, Vec<_>) = fields.into_iter().unzip();
        let fields = names.iter().zip(&columns);
        let fields = fields.map(|(name, c)| Field::new(*name, c.data_type().clone(), false));
        let nulls = valid.map(NullBuffer::from);
        Arc::new(StructArray::new(fields.collect(), columns, nulls)) as ArrayRef
    };
    let text = Arc::new(StringArray::from(vec!["x", "y", "z"]));
    let inner = structure(vec![("c", text)], None);
    let fields = vec![("a", integers([1, 2, 3])), ("b", inner)];
    let s = structure(fields, Some(vec![true, false, true]));
    let item = Arc::new(Field::new_list_field(s.data_type().clone(), true));
    let offsets = OffsetBuffer::from_lengths([2, 0, 1]);
    let list = Arc::new(ListArray::new(item, offsets, Arc::clone(&s), None));
    let folder = Folder::of(&batch([("s", s), ("l", list)]), defaults());
    let ctx = side.table(&folder).await;
    let cases = [
        ("select s['a'], s['b']['c'] from t", "1,x;NULL,NULL;3,z"),
        ("select count(*) from t where s['a'] is null", "1"),
        ("select count(*) from t where s['b'] is null", "1"),
        ("select count(s['a']), count(s['b']['c']) from t", "2,2"),
        ("select count(v['a']) from (select unnest(l) v from t)", "2"),
        (
            "select s from t",
            "{a: 1, b: {c: x}};NULL;{a: 3, b: {c: z}}",
        ),
    ];
    assert_answers(&ctx, &cases).await;
    run(
        &ctx,
        "set datafusion.execution.parquet.pushdown_filters = true",
    )
    .await;
    assert_answers(&ctx, &cases).await;
}

async fn int96_reaches_the_year_9999(side: Side) {
    const JULIAN_DAY_OF_9999_12_31: u32 = 5_373_484;
    let schema = Arc::new(parse_message_type("message m { required int96 ts; }").unwrap());
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, Arc::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    let value = Int96::from(vec![1000, 0, JULIAN_DAY_OF_9999_12_31]);
    (column
        .typed::<Int96Type>()
        .write_batch(&[value], None, None))
    .unwrap();
    column.close().unwrap();
    group.close().unwrap();
    let folder = Folder::new();
    folder.put("0.parquet", writer.into_inner().unwrap());

    for ctx in super::tables::every_way_to_register(side, &folder.path("")).await {
        let cases = [
            ("select max(ts) from t", "9999-12-31T00:00:00.000001"),
            (
                "select count(*) from t where extract(year from ts) = 9999",
                "1",
            ),
        ];
        assert_answers(&ctx, &cases).await;
    }
    let ctx = side.session();
    run(&ctx, "set datafusion.execution.parquet.coerce_int96 = 'ms'").await;
    create_table(&ctx, &folder.path("")).await.unwrap();
    assert_eq!(
        answer(&ctx, "select ts from t").await,
        "9999-12-31T00:00:00"
    );
}

async fn rows_are_counted_by_row_group(side: Side) {
    let mut file = encode(&batch([("a", integers(0..50))]), paged(30, 30));
    // In Thrift: the next field is the 64-bit integer 50, and the one after it a list.
    let count = file
        .windows(3)
        .rposition(|bytes| bytes == [0x16, 100, 0x19]);
    file[count.unwrap() + 1] = 0;
    let folder = Folder::new();
    folder.put("0.parquet", file);
    let cases = [
        ("select count(*) from t", "50"),
        ("select sum(a) from t", "1225"),
    ];
    assert_answers(&side.table(&folder).await, &cases).await;
}

async fn hidden_files_are_not_data(side: Side) {
    let folder = Folder::new();
    let one = batch([("a", integers([1]))]);
    for name in [
        "p=1/0",
        "p=2/0",
        "p=1/_copy",
        "p=1/_temporary/0",
        ".staging/p=3/0",
    ] {
        folder.write(&format!("{name}.parquet"), &one);
    }
    for name in [
        "_SUCCESS",
        "._SUCCESS.crc",
        "p=1/.0.parquet.crc",
        "p=1/._0.parquet",
    ] {
        folder.put(name, "not Parquet");
    }
    for ctx in super::tables::every_way_to_register(side, &folder.path("")).await {
        run(
            &ctx,
            "set datafusion.execution.listing_table_ignore_subdirectory = false",
        )
        .await;
        assert_eq!(answer(&ctx, "select sum(a) from t").await, "2");
    }
    let ctx = side.table(&folder).await;
    assert_eq!(
        answer(&ctx, "select sum(a) from t where p = '1'").await,
        "1"
    );

    let ctx = side.session();
    (create_table(&ctx, &folder.path("p=1/_copy.parquet")).await).unwrap();
    assert_eq!(answer(&ctx, "select sum(a) from t").await, "1");
}

async fn delta_and_iceberg_folders_are_refused(side: Side) {
    let logs = [
        ("_delta_log/00000000000000000000.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ];
    for (log, format) in logs {
        let folder = Folder::new();
        folder.write("p=1/0.parquet", &batch([("a", integers([1]))]));
        folder.put(log, "{}");
        let refusal = create_table(&side.session(), &folder.path("")).await;
        assert_mentions(&refusal.unwrap_err().to_string(), &[format, "provider"]);

        let ctx = side.session();
        let hive =
            ParquetReadOptions::new().table_partition_cols(vec![("p".into(), DataType::Utf8)]);
        (ctx.register_parquet("t", folder.path(""), hive).await).unwrap();
        assert_mentions(&error(&ctx, "select a from t").await, &[format]);
        if format == "Delta" {
            assert_mentions(
                &error(&ctx, "select a from t where p = '1'").await,
                &[format],
            );
        }
    }
}
