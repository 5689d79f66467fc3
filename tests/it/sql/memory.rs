//! Host operators over our scan need no more memory than over DataFusion's.

use std::sync::Arc;

use arrow::array::StringArray;
use arrow::datatypes::DataType;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::{Volatility, create_udf};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::WithGpu;

use super::support::*;

on_both_sides!(sorts_functions_and_copy_pass_wherever_stock_does);

fn limited(config: SessionConfig, bytes: usize) -> SessionContext {
    // One partition, so that what fits does not depend on timing.
    let config = config.with_target_partitions(1).with_batch_size(512);
    // The sort's own sizes, scaled down as the batches are.
    let config = config
        .with_sort_spill_reservation_bytes(64 << 10)
        .with_sort_in_place_threshold_bytes(64 << 10);
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(bytes, 1.0);
    let ctx = SessionContext::new_with_config_rt(config, runtime.build_arc().unwrap());
    let text = DataType::Utf8View;
    let same = Arc::new(|args: &[_]| Ok(Clone::clone(&args[0])));
    ctx.register_udf(create_udf(
        "same",
        vec![text.clone()],
        text,
        Volatility::Volatile,
        same,
    ));
    ctx
}

async fn sorts_functions_and_copy_pass_wherever_stock_does(side: Side) {
    const ROWS: i64 = 20_000;
    let keys = || (0..ROWS).map(|row| row * 7919 % ROWS);
    let text = StringArray::from_iter_values(keys().map(|key| format!("{key:>40}")));
    let rows = batch([("k", integers(keys())), ("s", Arc::new(text))]);
    let properties = defaults()
        .set_dictionary_enabled(false)
        .set_data_page_size_limit(32 << 10);
    let (folder, out) = (Folder::of(&rows, properties), Folder::new());
    let queries = [
        "select k, s from t order by k".to_owned(),
        "select same(s) v from t order by v desc".to_owned(),
        format!(
            "copy (select * from t order by s) to '{}'",
            out.path("sorted.csv")
        ),
        format!("copy t to '{}'", out.path("copy.parquet")),
    ];
    let mut passed = vec![0; queries.len()];
    for kilobytes in [300, 600, 1200, 8000] {
        let stock = limited(stock_config(), kilobytes << 10);
        let ours = limited(side.config(), kilobytes << 10).with_gpu().unwrap();
        for ctx in [&stock, &ours] {
            create_table(ctx, &folder.path("")).await.unwrap();
        }
        for (sql, passed) in queries.iter().zip(&mut passed) {
            if let Ok(expected) = try_run(&stock, sql).await {
                let ran = try_run(&ours, sql).await;
                let ran = ran.unwrap_or_else(|e| panic!("{sql} in {kilobytes} KB: {e}"));
                assert!(ran.rows() == expected.rows(), "{sql}");
                assert!(ran.metric(side.pages_decoded()) > 0);
                *passed += 1;
            }
        }
    }
    // The table takes 1.3 MB, so a second pass means one that spilled.
    assert!(passed[0] > 1 && !passed.contains(&0), "{passed:?}");
}
