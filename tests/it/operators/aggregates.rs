//! Aggregation, grouped and not.

use std::sync::Arc;

use arrow::array::Float64Array;
use rand::prelude::*;

use super::{Both, TINY_BATCHES, assert_on_device};
use crate::gpu;
use crate::random::seeded;
use crate::sql::support::{Folder, Side, batch, integers, run};

const FUNCTIONS: &str = "count(*), count(s), sum(n), sum(big), sum(uns), sum(x), sum(d), sum(wide), \
    avg(n), avg(x), avg(d), min(big), max(uns), min(x), max(wide), min(phrase), max(s), min(dt), \
    max(ts), bool_and(b), bool_or(b), count(*) filter (where b), sum(d) filter (where n > 90)";

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn every_function_by_every_kind_of_key() {
    let both = Both::new(10, 1200).await;
    both.on_device(&format!("select {FUNCTIONS} from t")).await;
    both.on_device(&format!("select {FUNCTIONS} from m")).await;
    both.on_device(&format!("select {FUNCTIONS} from t where id + 1 < 0"))
        .await;
    for keys in ["k", "id", "s, b, k"] {
        both.on_device(&format!(
            "select {keys}, {FUNCTIONS} from t group by {keys}"
        ))
        .await;
    }
    for keys in [
        "phrase",
        "edge",
        "single, d",
        "wide, tiny, dt, ts, uns",
        "b",
    ] {
        both.on_device(&format!("select {keys}, count(*) from t group by {keys}"))
            .await;
        both.on_device(&format!("select distinct {keys} from m"))
            .await;
    }
    both.on_device("select k, count(*) from t where id + 1 < 0 group by k")
        .await;
    both.on_device("select k, count(distinct s) from t group by k")
        .await;
    // Over Parquet, stock answers from bounds that leave NaN out.
    both.on_device("select min(edge) < 0, max(edge) > 1e308 * 10, min(single), max(single) from m")
        .await;
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn partial_results_are_merged_along_the_way() {
    let both = Both::new(11, 15_000).await;
    run(&both.ours, TINY_BATCHES).await;
    both.on_device(
        "select dt, tiny, count(*), sum(x), max(s)
         from t, (select distinct b as copy from u) group by dt, tiny, copy",
    )
    .await;
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn frequent_groups_among_many_are_summed_apart() {
    let both = Both::new(12, 6000).await;
    both.on_device(
        "select case when id % 3 = 0 then id % 2 * 512 else id end, count(*), count(s), sum(big),
                sum(wide), sum(x), avg(tiny), avg(k) filter (where b)
         from t group by 1",
    )
    .await;
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn distinct_mixes_with_other_aggregates_and_filters() {
    let both = Both::new(14, 2500).await;
    run(&both.ours, TINY_BATCHES).await;
    for functions in [
        "count(distinct s), count(*), avg(x), min(phrase)",
        "count(distinct edge), sum(distinct n), avg(distinct d), count(distinct phrase) filter (where b), \
         count(s), sum(x), max(s), sum(distinct x), count(distinct n), count(distinct b)",
        "count(distinct dt), count(distinct s) filter (where id < 0)",
    ] {
        both.on_device(&format!("select {functions} from t")).await;
        both.on_device(&format!("select k, {functions} from t group by k"))
            .await;
        both.on_device(&format!("select {functions} from t where id + 1 < 0"))
            .await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn averages_of_wide_decimals_outgrow_128_bits() {
    let both = Both::new(15, 900).await;
    let huge = "cast(big as decimal(19, 0)) * 1000000000000000::decimal(16, 0)";
    let functions = format!("avg(wide), avg(-abs(wide)), avg(distinct wide), avg({huge})");
    both.on_device(&format!("select k, {functions} from t group by k"))
        .await;
    let nines = format!(
        "'{}'::decimal(38, 38)",
        format_args!("0.{}", "9".repeat(38))
    );
    let signed = format!("case when k > -3 then {nines} else -{nines} end");
    both.on_device(&format!(
        "select k, avg({signed}), avg(-{signed}) from t group by k"
    ))
    .await;
    both.same_error(&format!(
        "select avg(abs({huge}) * 100::decimal(3, 0)) from t"
    ))
    .await;
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn variances_equal_stock_but_for_rounding() {
    let both = Both::new(16, 900).await;
    let functions = [
        "var(x)",
        "var_pop(n) filter (where b)",
        "stddev(d)",
        "stddev_pop(big)",
        "var_pop(distinct k)",
        "var(single)",
        "stddev_pop(single)",
    ];
    let functions = functions
        .map(|function| format!("cast({function} as real)"))
        .join(", ");
    for rest in [
        "",
        "group by k",
        "group by id",
        "group by id / 3",
        "where id + 1 < 0",
        "where id = (select min(id) from t where single > 1e300)",
    ] {
        both.on_device(&format!("select {functions} from t {rest}"))
            .await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn variances_are_exact_however_large_the_mean() {
    let (next, huge) = (1.0 + f64::EPSILON, 2_f64.powi(520));
    let cases: [(&[f64], f64); _] = [
        (&[0.1; 9], 0.0),
        (&[f64::MAX; 3], 0.0),
        (&[1e15 + 4.0, 1e15 + 7.0, 1e15 + 13.0, 1e15 + 16.0], 30.0),
        (&[-1.0, -next], f64::EPSILON.powi(2) / 2.0),
        (&[huge, huge * next], 2_f64.powi(935)),
        (&[1e-300, 4.0, 0.0, 0.0], 4.0),
        (&[f64::from_bits(1), 0.0], 0.0),
        (&[f64::MAX, f64::MIN], f64::INFINITY),
        (&[1.0, f64::INFINITY], f64::NAN),
    ];
    check_cases("var", &cases).await;
}

/// Checks the bits that `function` gives for each list of terms. Any NaN will do for another.
async fn check_cases(function: &str, cases: &[(&[f64], f64)]) {
    let terms = (0..)
        .zip(cases)
        .flat_map(|(group, case)| case.0.iter().map(move |v| (group, *v)));
    let results = bits_by_group(function, &terms.collect::<Vec<_>>(), 4).await;
    assert_eq!(
        results,
        Vec::from_iter(cases.iter().map(|case| case.1.to_bits()))
    );
}

/// The bits of `function` of each group's `terms`, which are spread over `files` files.
async fn bits_by_group(function: &str, terms: &[(i64, f64)], files: usize) -> Vec<u64> {
    let folder = Folder::new();
    for (index, terms) in terms.chunks(terms.len().div_ceil(files)).enumerate() {
        let values = Arc::new(Float64Array::from_iter_values(
            terms.iter().map(|term| term.1),
        ));
        let rows = batch([
            ("g", integers(terms.iter().map(|term| term.0))),
            ("v", values),
        ]);
        folder.write(&format!("{index}.parquet"), &rows);
    }
    let sql = &format!("select {function}(v) from t group by g order by g");
    let ran = run(&Side::Device.table(&folder).await, sql).await;
    assert_on_device(&ran, sql);
    let sums = ran
        .rows()
        .into_iter()
        .map(|sum| sum.parse::<f64>().unwrap());
    sums.map(f64::to_bits).collect()
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn float_sums_and_deviations_have_the_same_bits_in_any_order() {
    let rng = &mut seeded(12);
    let mut term = |group| {
        (
            group,
            rng.random_range(-1.0..1.0) * 2_f64.powi(rng.random_range(-90..90)),
        )
    };
    let mut terms: Vec<_> = (0..3000).map(|row| term(row % 7)).collect();
    let first = bits_by_group("sum", &terms, 1).await;
    let deviations = bits_by_group("stddev", &terms, 1).await;
    for (group, bits) in (0..).zip(&first) {
        let naive: f64 = terms.iter().filter(|t| t.0 == group).map(|t| t.1).sum();
        assert!((f64::from_bits(*bits) / naive - 1.0).abs() < 1e-12);
    }
    for files in [2, 5, 30] {
        terms.shuffle(&mut seeded(files as u64));
        assert_eq!(bits_by_group("sum", &terms, files).await, first);
        assert_eq!(bits_by_group("stddev", &terms, files).await, deviations);
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn float_sums_are_right_at_the_edges() {
    let (infinity, least) = (f64::INFINITY, f64::from_bits(1));
    let cases: [(&[f64], f64); _] = [
        (&[0.1; 10], 1.0),
        (&[1e16, 1.0, -1e16], 1.0),
        (&[least, least, -0.0], 2.0 * least),
        (&[f64::MAX, f64::MAX], infinity),
        (&[f64::MAX, -1.0], f64::MAX),
        (&[-infinity, 3.0], -infinity),
        (&[infinity, -infinity], f64::NAN),
        (&[f64::NAN, 3.0], f64::NAN),
        (&[-2.5, -0.25], -2.75),
    ];
    check_cases("sum", &cases).await;
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn a_float_sum_equals_itself_in_a_subquery() {
    let both = Both::new(13, if gpu::is_emulated() { 600 } else { 30_000 }).await;
    let sql = "with totals as (select n, sum(x / 0.7) as total from t group by n) \
               select n from totals where total = (select max(total) from totals)";
    for _ in 0..if gpu::is_emulated() { 3 } else { 100 } {
        assert_eq!(run(&both.ours, sql).await.rows().len(), 1);
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
async fn grouping_sets_of_every_form_and_of_no_rows() {
    let both = Both::new(18, 2500).await;
    run(&both.ours, TINY_BATCHES).await;
    let functions = "count(*), sum(d), avg(x), max(phrase), count(distinct n), count(distinct dt)";
    for (keys, sets) in [
        ("k, s, grouping(s)", "rollup (k, s)"),
        ("b, label, edge", "cube (b, label, edge)"),
        ("k, b", "grouping sets ((k), (b), (k), (), ())"),
        ("k, b", "grouping sets ((k), (b))"),
        ("1", "grouping sets (())"),
    ] {
        for rows in ["t", "(select * from t where id + 1 < 0)"] {
            both.on_device(&format!(
                "select {keys}, {functions} from {rows} group by {sets}"
            ))
            .await;
        }
    }
}
