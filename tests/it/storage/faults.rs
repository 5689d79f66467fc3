//! A store that errs, stalls or sends too little gives the right answer or a clear error, leaks
//! nothing, and serves the next query.

use std::sync::Arc;

use super::*;
use crate::sql::store::{LOCATION, TestStore};

on_both_sides!(
    a_fault_at_each_request_in_turn_is_named,
    a_stalled_query_holds_up_no_other_and_can_be_dropped,
);

const SQL: &str = "select sum(a) from t where a % 2 = 0 and a < 2500";
const ANSWER: &str = "4683750";

async fn table(side: Side, kind: Kind) -> (SessionContext, Arc<TestStore>) {
    let ctx = uncached(side.exact_session()).await;
    let store = TestStore::register(&ctx);
    let file = kind.encode(&batch([("a", integers(0..4000))]), 4000).await;
    for name in 0..3 {
        store.write(&kind.name(name), file.clone()).await;
    }
    kind.create(&ctx, LOCATION).await;
    (ctx, store)
}

async fn a_fault_at_each_request_in_turn_is_named(side: Side) {
    type Fault = fn(&mut Vec<u8>) -> object_store::Result<()>;
    let refuse: Fault = |_| {
        let (store, source) = ("test", "out of order".into());
        Err(object_store::Error::Generic { store, source })
    };
    let halve: Fault = |bytes| {
        bytes.truncate(bytes.len() / 2);
        Ok(())
    };
    let double: Fault = |bytes| {
        bytes.extend_from_within(..);
        Ok(())
    };
    let faults = [
        (refuse, "out of order"),
        (halve, "the store sent"),
        (double, "the store sent"),
    ];
    for (kind, (fault, cause)) in itertools::iproduct!(KINDS, faults) {
        let (ctx, store) = table(side, *kind).await;
        for turn in 0.. {
            // So that footers and indexes are read again.
            let caches = &ctx.runtime_env().cache_manager;
            caches.get_file_metadata_cache().clear();
            let mut requests = 0..;
            store.spoil(move |bytes| match requests.next() == Some(turn) {
                true => fault(bytes),
                false => Ok(()),
            });
            store.take_reads();
            let ran = try_run(&ctx, SQL).await;
            store.wait_until_nothing_is_held().await;
            match ran {
                Err(error) => assert_mentions(&error.to_string(), &["Cannot read 't/", cause]),
                Ok(ran) => {
                    assert_eq!(ran.rows(), [ANSWER]);
                    assert!(turn >= 6 && store.take_reads().len() <= turn, "turn {turn}");
                    break;
                }
            }
        }
    }
}

async fn a_stalled_query_holds_up_no_other_and_can_be_dropped(side: Side) {
    for kind in KINDS {
        let (ctx, store) = table(side, *kind).await;
        store.hold(true);
        let session = ctx.clone();
        let stalled = tokio::spawn(async move { answer(&session, SQL).await });
        store.wait_until_unanswered(|count| count >= 3).await;
        assert_eq!(answer(&table(side, *kind).await.0, SQL).await, ANSWER);

        stalled.abort();
        store.wait_until_unanswered(|count| count == 0).await;
        store.wait_until_nothing_is_held().await;
        store.hold(false);
        assert_eq!(answer(&ctx, SQL).await, ANSWER);
    }
}
