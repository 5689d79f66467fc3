//! `with_gpu()`, its options, and what plans show.

use std::sync::Arc;

use datafusion::execution::SessionStateBuilder;
use datafusion::physical_optimizer::sanity_checker::SanityCheckPlan;
use datafusion::prelude::SessionContext;
use datafusion_cuda::WithGpu;
use itertools::Itertools;

use super::support::*;

fn small_table() -> Folder {
    Folder::of(&batch([("a", integers(1..5))]), defaults())
}

fn rule_names(ctx: &SessionContext) -> Vec<String> {
    let state = ctx.state();
    let physical = state.physical_optimizers().iter().map(|rule| rule.name());
    let logical = state.analyzer().rules.iter().map(|rule| rule.name());
    logical.chain(physical).map(str::to_owned).collect()
}

#[tokio::test]
async fn with_gpu_keeps_the_session_and_is_idempotent() {
    let folder = small_table();
    let builder = SessionStateBuilder::new_with_default_features()
        .with_config(Side::Host.config())
        .with_physical_optimizer_rule(Arc::new(SanityCheckPlan::new()));
    let before = SessionContext::from(builder.build());
    create_table(&before, &folder.path("")).await.unwrap();
    let (id, rules) = (before.state().session_id().to_owned(), rule_names(&before));

    let ctx = before.clone().with_gpu().unwrap();
    let once = rule_names(&ctx);
    let others = once.iter().filter(|name| !name.starts_with("gpu_"));
    assert_eq!(others.cloned().collect_vec(), rules);
    assert_eq!(once.last().unwrap(), "gpu_plan");
    assert_eq!(ctx.state().session_id(), id);
    assert_eq!(run(&before, "select a from t").await.scans().len(), 1);

    let builder = ctx.with_gpu().unwrap().into_state_builder();
    let again = SessionContext::from(builder.with_gpu().unwrap().build());
    assert_eq!(rule_names(&again), once);
    assert_eq!(answer(&again, "select sum(a) from t").await, "10");
}

#[tokio::test]
async fn url_tables_stay_as_they_were() {
    let folder = small_table();
    let sql = format!("select a from '{}'", folder.path("0.parquet"));
    assert_mentions(&error(&Side::Host.session(), &sql).await, &["not found"]);
    let ctx = SessionContext::new_with_config(Side::Host.config()).enable_url_table();
    assert_eq!(run(&ctx.with_gpu().unwrap(), &sql).await.scans().len(), 1);
}

#[tokio::test]
async fn other_formats_see_their_hidden_files() {
    let (ctx, folder) = (Side::Host.session(), Folder::new());
    folder.put("_0.csv", "a\n1\n");
    (ctx.register_csv("t", folder.path(""), Default::default())
        .await)
        .unwrap();
    assert_eq!(answer(&ctx, "select a from t").await, "1");
}

#[tokio::test]
async fn off_gives_stock_plans() {
    let folder = small_table();
    let (ours, stock) = (Side::Host.table(&folder).await, stock());
    create_table(&stock, &folder.path("")).await.unwrap();
    run(&ours, "set gpu.mode = off").await;
    let sql = "select a from t where a > 1 order by a";
    assert_eq!(
        run(&ours, sql).await.explain(),
        run(&stock, sql).await.explain()
    );
}

#[tokio::test]
async fn without_a_gpu_auto_says_why_and_force_fails() {
    let folder = small_table();
    let ctx = Side::Host.table(&folder).await;
    let missing = datafusion_cuda::Device::probe(ABSENT_DEVICE).unwrap_err();
    let indent = answer(&ctx, "explain format indent select a from t").await;
    assert_mentions(&indent, &["GpuScanExec: decode=host", &missing]);
    let tree = answer(&ctx, "explain format tree select a from t").await;
    assert_mentions(&tree, &["GpuScanExec", "decode: host", "reason", "files: "]);

    run(&ctx, "set gpu.mode = 'FORCE'").await;
    for sql in ["select a from t", "select count(*) from t"] {
        assert_mentions(&error(&ctx, sql).await, &["gpu.mode is force", &missing]);
    }
    run(&ctx, "set gpu.mode = auto").await;
    assert_eq!(answer(&ctx, "select sum(a) from t").await, "10");
}

#[tokio::test]
async fn bad_options_say_what_is_allowed() {
    let ctx = Side::Host.session();
    for (setting, allowed) in [
        ("mode = fast", "auto, force or off"),
        ("verify = 2", "true or false"),
        ("device = -1", "from 0"),
        ("speed = 1", "gpu.mode, gpu.verify"),
    ] {
        assert_mentions(
            &error(&ctx, &format!("set gpu.{setting}")).await,
            &[allowed],
        );
    }
    assert_eq!(answer(&ctx, "show gpu.mode").await, "gpu.mode,auto");
}

#[cfg(target_os = "linux")]
mod with_a_device {
    use datafusion_cuda::internals::{execute_on_device, output_device};
    use futures::TryStreamExt;

    use super::*;

    #[tokio::test]
    async fn auto_keeps_a_small_scan_on_the_host() {
        let folder = small_table();
        let ctx = Side::Device.table(&folder).await;
        let sql = "select a from t";
        assert_mentions(&run(&ctx, sql).await.explain(), &["decode=device 0"]);
        run(&ctx, "set gpu.mode = auto").await;
        assert_mentions(
            &run(&ctx, sql).await.explain(),
            &["decode=host (too little"],
        );
    }

    #[tokio::test]
    async fn plain_columns_stay_on_the_device() {
        let folder = Folder::of(
            &batch([("a", integers(1..3)), ("b", integers(3..5))]),
            defaults(),
        );
        let ctx = Side::Device.table(&folder).await;
        run(&ctx, "set datafusion.execution.target_partitions = 1").await;
        let assert_scan = async |sql, device, expected: &str, is_downloaded| {
            let plan = ctx
                .sql(sql)
                .await
                .unwrap()
                .create_physical_plan()
                .await
                .unwrap();
            assert_eq!(output_device(plan.as_ref()), device, "{sql}");
            let stream = execute_on_device(plan.as_ref(), 0, ctx.task_ctx(), 0).unwrap();
            let mut batches = Vec::new();
            for batch in stream.try_collect::<Vec<_>>().await.unwrap() {
                assert_eq!(batch.schema(), plan.schema());
                batches.push(crate::gpu::download(&batch).await);
            }
            let ran = Ran { plan, batches };
            assert_eq!(ran.rows().join(";"), expected);
            assert_eq!(ran.metric("bytes_to_host") > 0, is_downloaded, "{sql}");
        };
        assert_scan("select b, a as c from t", Some(0), "3,1;4,2", false).await;
        assert_scan("select b from t limit 1", Some(0), "3", false).await;
        assert_scan("select a + b from t", Some(0), "4;6", false).await;
        assert_scan("select gcd(a, b) from t", None, "1;2", true).await;
        folder.write("1.parquet", &batch([("a", integers([9]))]));
        assert_scan("select a, b from t", Some(0), "1,3;2,4;9,NULL", false).await;
        let text = Arc::new(arrow::array::StringArray::from(vec!["7"]));
        folder.write("1.parquet", &batch([("a", integers([9])), ("b", text)]));
        assert_scan("select a, b from t", Some(0), "1,3;2,4;9,7", true).await;
    }
}
