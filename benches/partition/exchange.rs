//! A scan on the device, repartitioned by hash and read on the host. `exchange/…` is with
//! `GpuPartitionExec`; the remark gives the time with `RepartitionExec`.

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::physical_expr::Partitioning;
use datafusion::physical_expr::expressions::col;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, execute_stream_partitioned};
use datafusion::prelude::SessionContext;
use datafusion_cuda::{GpuPartitionExec, WithGpu};
use futures::TryStreamExt;
use futures::future::{self, try_join_all};
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;

use crate::data::Table;
use crate::support::{Cases, median_ms, print_case};

const FILES: usize = 16;

pub fn sweep(wanted: &Cases) -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let tables = [
        (100_000, 10, "int64"),
        (1_000_000, 10, "int64"),
        (4_000_000, 1, "int64"),
        (1_000_000, 2, "string32"),
    ];
    for (rows, columns, kind) in tables {
        let table = Table {
            rows,
            columns,
            kind,
        };
        let name = |outputs| format!("exchange/{FILES}x{table}/{outputs}");
        let cases = [4, 16, 64]
            .into_iter()
            .filter(|outputs| wanted.wants(&name(*outputs)));
        if cases.clone().count() == 0 {
            continue;
        }
        let folder = write(&table)?;
        let ctx = SessionContext::new().with_gpu()?;
        let location = folder.path().display();
        let create = format!("create external table t stored as parquet location '{location}/'");
        runtime.block_on(ctx.sql("set gpu.mode = force"))?;
        runtime.block_on(ctx.sql(&create))?;
        for outputs in cases {
            let [ours, stock] = [true, false].map(|on_device| {
                median_ms(|| {
                    runtime
                        .block_on(run(&ctx, outputs, on_device))
                        .expect("the case runs")
                })
            });
            print_case(&name(outputs), ours, format!("RepartitionExec {stock:.1}"));
        }
    }
    Ok(())
}

fn write(table: &Table) -> Result<tempfile::TempDir> {
    let (folder, batch) = (tempfile::tempdir()?, table.generate());
    let plain = WriterProperties::builder().set_dictionary_enabled(false);
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(plain.build()))?;
    writer.write(&batch)?;
    let bytes = writer.into_inner()?;
    for file in 0..FILES {
        std::fs::write(folder.path().join(format!("{file}.parquet")), &bytes)?;
    }
    Ok(folder)
}

async fn run(ctx: &SessionContext, outputs: usize, on_device: bool) -> Result<()> {
    let scan = ctx.table("t").await?.create_physical_plan().await?;
    let partitioning = Partitioning::Hash(vec![col("c0", &scan.schema())?], outputs);
    let plan: Arc<dyn ExecutionPlan> = match on_device {
        true => Arc::new(GpuPartitionExec::try_new(scan, partitioning)?),
        false => Arc::new(RepartitionExec::try_new(scan, partitioning)?),
    };
    let outputs = execute_stream_partitioned(plan, ctx.task_ctx())?.into_iter();
    let reads = outputs.map(|output| tokio::spawn(output.try_for_each(|_| future::ok(()))));
    try_join_all(reads)
        .await
        .expect("no read panics")
        .into_iter()
        .collect()
}
