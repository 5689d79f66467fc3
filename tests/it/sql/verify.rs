//! `gpu.verify` catches a batch that differs from the CPU reader's.

use super::store::{LOCATION, TestStore};
use super::support::*;

#[tokio::test]
async fn a_planted_fault_is_reported_with_its_place_and_both_values() {
    const VALUE: i64 = 123_456_789;
    let ctx = Side::Device.session();
    let store = TestStore::register(&ctx);
    let b = (0..300).map(|row| (row % 100 > 0).then_some(if row == 257 { VALUE } else { -row }));
    let rows = batch([("a", integers(0..300)), ("b", integers(b))]);
    let file = encode(&rows, paged(200, 50).set_dictionary_enabled(false));
    store.write("0.parquet", file).await;
    create_table(&ctx, LOCATION).await.unwrap();
    let sql = "select sum(a), max(b + 0) from t where a >= 250";
    assert_eq!(answer(&ctx, sql).await, "13725,123456789");

    // The device reads first, so it alone is given the wrong byte.
    let plant = || {
        let mut is_planted = false;
        store.spoil(move |bytes| {
            let found = bytes.windows(8).position(|w| w == VALUE.to_le_bytes());
            if let Some(at) = found.filter(|_| !is_planted) {
                bytes[at] += 1;
                is_planted = true;
            }
            Ok(())
        });
    };
    plant();
    let expected = [
        "column 'b' of 't/0.parquet'",
        "row 257",
        "GPU: value 123456790, type Int64, 0 nulls",
        "CPU: value 123456789, type Int64, 0 nulls",
    ];
    assert_mentions(&error(&ctx, sql).await, &expected);

    plant();
    run(&ctx, "set gpu.verify = false").await;
    assert_eq!(answer(&ctx, sql).await, "13725,123456790");
}
