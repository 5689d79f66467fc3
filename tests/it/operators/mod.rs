//! The device's operators, each against stock DataFusion on the same tables.

mod aggregates;
mod auto;
mod cache;
mod columns;
mod expressions;
mod joins;
mod lists;
mod plans;
pub mod random_queries;
mod regexes;
mod sorts;
mod tables;
mod unions;

use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionContext;
use datafusion_cuda::WithGpu;

use crate::sql::support::{Ran, Side, assert_same_rows, error, run, stock_config};
pub use expressions::sample_modules;
use tables::Tables;

/// Device batches are then 1,024 rows, so that small tables reach the paths for large ones.
const TINY_BATCHES: &str = "set datafusion.execution.batch_size = 2";

/// A session on the device and a stock one, with the same tables.
pub struct Both {
    pub ours: SessionContext,
    pub stock: SessionContext,
    tables: Tables,
}

impl Both {
    /// Has the tables of [`Tables::register`], the larger of `rows` rows.
    pub async fn new(seed: u64, rows: usize) -> Self {
        let both = Self {
            ours: (SessionContext::new_with_config(Side::Device.config()).with_gpu()).unwrap(),
            stock: SessionContext::new_with_config(stock_config()),
            tables: Tables::new(seed, rows),
        };
        both.tables.register(&both.ours).await;
        both.tables.register(&both.stock).await;
        run(&both.ours, "set gpu.verify = false").await;
        // So that the operators also meet narrow integers and coded strings.
        if seed.is_multiple_of(2) {
            run(&both.ours, "set gpu.cache_size = 'auto'").await;
        }
        both
    }

    /// Gives `ctx` the same tables.
    pub async fn register(&self, ctx: &SessionContext) {
        self.tables.register(ctx).await;
    }

    pub async fn set(&self, statement: &str) {
        run(&self.ours, statement).await;
        run(&self.stock, statement).await;
    }

    pub async fn same_rows(&self, sql: &str) -> Ran {
        assert_same_rows(&self.ours, &self.stock, sql).await
    }

    /// Checks that `sql` gives stock's rows, and that the device did all the work.
    pub async fn on_device(&self, sql: &str) -> Ran {
        let ran = self.same_rows(sql).await;
        assert_on_device(&ran, sql);
        ran
    }

    /// Checks that `sql` fails as it does in stock DataFusion.
    async fn same_error(&self, sql: &str) {
        let (ours, stock) = (error(&self.ours, sql).await, error(&self.stock, sql).await);
        assert_eq!(ours, stock, "{sql}");
    }
}

fn assert_on_device(ran: &Ran, sql: &str) {
    let plan = ran.plan.as_ref();
    assert_eq!(host_operators(plan), [""; 0], "{sql}\n{}", ran.explain());
    for metric in ["batches_evaluated_on_host", "restarts_on_host"] {
        assert_eq!(total(plan, metric), 0, "{metric} of {sql}");
    }
}

/// The nodes of `plan` that work on rows on the host. Dealing out whole batches is not work.
pub fn host_operators(plan: &dyn ExecutionPlan) -> Vec<&str> {
    let name = plan.name();
    let is_idle = matches!(
        name,
        "DataSourceExec" | "ScalarSubqueryExec" | "CoalescePartitionsExec"
    ) || name == "RepartitionExec"
        && plan
            .properties()
            .partitioning
            .to_string()
            .starts_with("Round");
    let is_ours = name.starts_with("Gpu") && name != "GpuToHostExec";
    let below = plan.children().into_iter();
    let below = below.flat_map(|child| host_operators(child.as_ref()));
    below
        .chain((!is_idle && !is_ours).then_some(name))
        .collect()
}

/// The sum of a metric over all of `plan`.
pub fn total(plan: &dyn ExecutionPlan, metric: &str) -> usize {
    let own = plan.metrics().and_then(|all| all.sum_by_name(metric));
    let below = plan.children().into_iter();
    let below: usize = below.map(|child| total(child.as_ref(), metric)).sum();
    below + own.map_or(0, |own| own.as_usize())
}
