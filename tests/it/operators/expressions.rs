//! Expressions: their values, their errors, and what is left to the host.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion_cuda::internals::{Module, Program};
use itertools::Itertools;

use super::{Both, Tables, total};
use crate::sql::support::{answer, assert_mentions, run, stock};

/// Between them, these use all that a generated kernel can call.
const FAMILIES: [&str; 12] = [
    "n + k; big + big; big * n; tiny * tiny; tiny - tiny; uns - uns * uns; n / nullif(k, 0); \
     n % nullif(k, 0); uns / 7; uns % 10; -n; abs(n); abs(uns); big & n; big | n; big ^ n; dt - date '2000-01-01'",
    "edge + x; edge * single; edge / edge > 0; edge - edge < 0; single * single >= 0; single / single; \
     -edge < 0; abs(edge) > 1; edge = single; edge < x; edge = 0; edge is distinct from -edge; \
     floor(edge); ceil(single); sqrt(abs(edge)); cast(edge as real) > 0; floor(x / 3)",
    "d + wide; wide - d; d * d; d * (1 - d); wide * d; d / nullif(d + 1, 0); wide / 7.0::decimal(2, 1); \
     wide % nullif(d, 0); -wide; abs(wide); d < wide; d = n; d in (0.05, 1.10, -3.00)",
    "cast(tiny as bigint); cast(big as double); cast(uns as real); try_cast(big as int); \
     try_cast(big as bigint unsigned); try_cast(uns as bigint); try_cast(edge as int); cast(x as int); \
     cast(wide as double); cast(d as int); try_cast(wide as smallint); cast(d as decimal(10, 1)); \
     cast(wide as decimal(38, 0)); cast(d as decimal(20, 5)); try_cast(big as decimal(10, 2)); \
     cast(x as decimal(8, 2)); try_cast(edge as decimal(30, 3)); cast(big * 1e9 as decimal(38, 4)); \
     cast(b as int); cast(n as boolean); cast(ts as date); cast(dt as timestamp); cast(dt as int); \
     arrow_cast(ts, 'Timestamp(ms)'); arrow_cast(s, 'LargeUtf8')",
    "b and n > 0; b or n > 0; not b; b is null; n + k is not null; b is true; n is not distinct from k; \
     case when b then n when k > 0 then k end; case k when 1 then s when 2 then 'a long literal string' else phrase end; \
     coalesce(n, k, 7); nullif(s, 'a'); n in (1, 2, 3, 50, -70); n not in (1, 2, 3, 4, null); n in (k, 1, 2, 3, tiny); \
     s in ('', 'é', 'thirteen byte', 'a', 'zz'); n between k and 40; cast(null as int); 'text'",
    "s < phrase; s = 'thirteen byte'; s >= 'a'; phrase like '%a_b%'; phrase like '%quick%dog_'; phrase like 'a\\%%'; \
     s like '_'; phrase not like '%é%'; phrase like s; phrase like '%\\'; phrase ilike '%QUICK%A%'; length(phrase); \
     octet_length(phrase); substr(phrase, 3); substr(phrase, k, 15); substr(phrase, n / 4, abs(k)); \
     starts_with(phrase, s); ends_with(phrase, s); contains(phrase, s)",
    "extract(year from dt); extract(quarter from dt); extract(month from ts); extract(day from dt); \
     extract(doy from ts); extract(dow from dt); extract(hour from ts); extract(minute from ts); extract(hour from dt); \
     date_trunc('year', ts); date_trunc('quarter', ts); date_trunc('month', ts); date_trunc('week', ts); \
     date_trunc('day', ts); date_trunc('hour', ts); date_trunc('second', ts); dt + interval '1 month'; \
     dt - interval '13 months 3 days'; ts + interval '1 year 36 hours'; ts - interval '1 month 1 second'; dt < ts",
    "round(x / 7); round(edge, 2) > 0; round(x / 7, 3); round(x, -1); round(single / 3::real, 2); round(d); round(wide, 4); \
     round(d, 5); round(n); trunc(edge); trunc(x / 7, 2); trunc(single * 77::real, -1); trunc(wide, 3); trunc(d); \
     signum(edge); signum(single) > 0; isnan(edge); isnan(n); iszero(single); x % edge; (edge % x) < 0; (single % single) < 0; \
     edge in (0.0, 1.0, 2.5, 'NaN'::double); single not in (-0.0::real, 1::real, 3::real, 4::real); edge in (x, single, 0.0, 7.0); \
     nullif(edge, 0.0); nullif(single, -single); case edge when 0.0 then 1 when 2.5 then 2 end; case edge when x - x then 1 end",
    "greatest(n, k); least(n, k, 3, null); greatest(edge, x - x); least(single, -single) < 0; greatest(s, phrase); least(d, wide); \
     strpos(phrase, s); strpos(phrase, 'é'); extract(second from ts); extract(millisecond from ts); extract(microsecond from ts); \
     extract(nanosecond from ts); extract(second from dt); extract(week from dt); extract(isoyear from dt); extract(isodow from ts); \
     extract(epoch from ts); extract(epoch from dt); date_bin(interval '15 minutes', ts); ts - date_trunc('day', ts); \
     date_bin(interval '3 days', ts, timestamp '2001-02-03 04:05:06.0000007'); to_timestamp_seconds(n); to_timestamp_millis(k); \
     from_unixtime(n * 1000000)",
    "extract(hour from EAST); extract(day from WEST); extract(year from UTC); extract(epoch from EAST); date_trunc('day', EAST); \
     date_trunc('hour', EAST); date_trunc('month', WEST); date_trunc('week', UTC); date_trunc('minute', WEST); \
     EAST + interval '1 month 2 hours'; WEST - interval '1 year 3 days'; cast(EAST as date); cast(WEST as timestamp); \
     arrow_cast(dt, 'Timestamp(s, \"-03:00\")'); arrow_cast(EAST, 'Timestamp(ms, \"Europe/Oslo\")'); EAST < UTC; \
     date_bin(interval '1 day', EAST)",
    "lower(phrase || 'ÀİẞЖ'); upper(concat(s, null, 'ßŉﬃ', phrase)); lower(label); s || phrase; replace(phrase, s, 'é'); \
     upper(replace(lower(phrase), 'e', s || s)); case when lower(s) = 'a' then s || phrase || s end; length(upper(phrase)); \
     left(phrase, k * 4); right(phrase, k * 4); left(s, big); right(s, big); trim(concat('  ', s, ' ')); ltrim(phrase, s); \
     rtrim(phrase, 'éすで\n'); btrim(phrase, s); split_part(phrase, ' ', nullif(k, 0)); split_part(phrase, s, nullif(k, 0)); \
     split_part(s || 'aaaaa', 'aa', -2); split_part(phrase, '', -1)",
    r"phrase ~ 'qu.+(fox|dog)$'; phrase !~ '^\w+ \w{4}'; phrase ~* 'CAF[É]+a'; s !~* '^.?$'; regexp_like(phrase, '[^ -~]{2}');
     phrase similar to '(a|é)+.*'; regexp_replace(phrase, '^[a-z]+ (?:quick )?([^ ]*).*$', '\1');
     regexp_replace(phrase, '(?<first>\pL+) (b)?', '$2<$first>\\1$9$$', 'g'); regexp_replace(phrase, 'E*', '-', 'gi');
     regexp_replace(s, '(a|ab)(b?)$', '[\2\0]')",
];

fn select(family: &str, table: &str) -> String {
    let mut family = family.to_owned();
    for (name, zone) in [("EAST", "+05:45"), ("WEST", "-11:00"), ("UTC", "UTC")] {
        family = family.replace(
            name,
            &format!("arrow_cast(ts, 'Timestamp(µs, \"{zone}\")')"),
        );
    }
    let exprs = family.split(';').enumerate();
    let mut exprs = exprs.map(|(index, expr)| format!("({expr}) as e{index}"));
    format!("select id, {} from {table}", exprs.join(", "))
}

/// The kernels of all the families, made without a device.
pub async fn sample_modules() -> Vec<&'static Module> {
    let (ctx, tables) = (stock(), Tables::new(0, 3));
    tables.register(&ctx).await;
    let mut modules = Vec::new();
    for family in FAMILIES {
        let plan = run(&ctx, &select(family, "m")).await.plan;
        let projection = plan.downcast_ref::<ProjectionExec>().unwrap();
        let exprs = projection.projection_expr().expr_iter().collect();
        let program = Program::try_new(exprs, &projection.input().schema()).unwrap();
        modules.push(program.module().unwrap());
    }
    modules
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn values_equal_stock() {
    let both = Both::new(1, 900).await;
    for family in FAMILIES {
        both.on_device(&select(family, "t")).await;
    }
    both.on_device(&select(FAMILIES[5], "m")).await;
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn errors_are_datafusions_own() {
    let both = Both::new(2, 300).await;
    for (expr, row) in [
        ("n / k", "k = 0"),
        ("d % cast(k as decimal(3, 1))", "k = 0"),
        ("big / (id - id - 1)", "big < -9223372036854775807"),
        ("abs(big)", "big < -9223372036854775807"),
        ("cast(big as int)", "big = 9223372036854775807"),
        (
            "cast(big as decimal(38, 0)) * big * big",
            "big = 9223372036854775807",
        ),
        ("cast(edge as int)", "edge > 1e299 and edge < 1e301"),
        (
            "cast(wide as decimal(8, 2))",
            "wide = (select max(wide) from t)",
        ),
        (
            "to_timestamp_nanos(big) - to_timestamp_nanos(id - id + 1)",
            "big < -9223372036854775807",
        ),
        ("substr(s, 1, k)", "k = -2"),
        ("split_part(s, ' ', k)", "k = 0"),
        ("split_part(s, ' ', 0)", "s is null"),
        ("regexp_replace(s, '(', '')", "k = 0"),
    ] {
        both.same_error(&format!("select {expr} from t where {row}"))
            .await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn unused_values_raise_no_error() {
    let both = Both::new(3, 300).await;
    both.on_device("select case when k <> 0 then n / k else 0 end from t")
        .await;
    let guarded = "select count(*) from t where k <> 0 and n / k > 2";
    let expected = answer(
        &both.stock,
        "select count(*) from t where n / nullif(k, 0) > 2",
    )
    .await;
    assert_eq!(answer(&both.ours, guarded).await, expected);
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn the_host_evaluates_a_batch_that_the_kernel_is_unsure_of() {
    let both = Both::new(4, 300).await;
    let sql = "select id, s, case when id = 7 then '\u{212a}elvin' else s end ilike 'k%' from t";
    let ran = both.same_rows(sql).await;
    assert_eq!(total(ran.plan.as_ref(), "batches_evaluated_on_host"), 1);
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn literals_are_only_values() {
    let both = Both::new(5, 100).await;
    let hostile = r#"\"); } #include <marker> /* ''' \\"#.replace('\'', "''");
    for (text, number) in [(hostile.as_str(), 987_654_321), ("other", 5)] {
        let sql = format!("select case when n < {number} then '{text}' else s end from t");
        both.on_device(&sql).await;
    }
    for module in Module::all_generated() {
        let source = module.source.text;
        assert!(!source.contains("marker") && !source.contains("987654321"));
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn a_function_is_not_taken_for_another_of_its_name() {
    let both = Both::new(6, 50).await;
    let seven = Arc::new(|_: &[_]| Ok(ColumnarValue::Scalar(ScalarValue::from(7_i64))));
    let types = vec![DataType::Int64];
    (both.ours).register_udf(create_udf(
        "abs",
        types,
        DataType::Int64,
        Volatility::Volatile,
        seven,
    ));
    let ran = run(&both.ours, "select abs(n) from (select sum(n) as n from t)").await;
    assert_eq!(ran.rows(), ["7"]);
    assert_mentions(
        &ran.explain(),
        &["ProjectionExec: the function abs(Int64) is not supported"],
    );
}
