//! Runs one file in both modes, and compares them record by record.

use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::common::config::ConfigOptions;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::SessionStateBuilder;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion_cuda::WithGpu;
use datafusion_sqllogictest::{
    DFColumnType, DFOutput, DFSqlLogicTestError, DataFusion, TestContext, df_value_validator,
    setup_scratch_dir, value_normalizer,
};
use futures::FutureExt;
use indicatif::ProgressBar;
use parking_lot::Mutex;
use sqllogictest::{AsyncDB, DBOutput, Runner, strict_column_validator};

use super::latitude::{Rows, differs_in_open_order, fails_on_unused_value};
use crate::sql::support::run;

type Record = sqllogictest::Record<DFColumnType>;

/// What is counted of the records. All but the first two are among those compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Mark {
    /// Such as for want of a data file.
    FailsInOff,
    /// An `EXPLAIN`, which must run but may say anything.
    PlanText,
    Compared,
    UsedDevice,
    /// Its rows differ only in an order that SQL leaves open.
    OpenOrder,
    /// It expects an error from a value that the query does not use.
    UnusedValue,
    /// It expects the host's memory limit to stop what the device did.
    HostMemory,
    Fault,
}

/// The marks of a file's records, or why it is not run.
pub async fn compare(path: &Path, name: &Path) -> Result<Vec<Mark>, &'static str> {
    let records: Vec<Record> = sqllogictest::parse_file(path).map_err(|_| "a part is missing")?;
    if records.iter().any(names_remote_url) {
        return Err("it names a remote URL");
    }
    let mut off = Session::new(name, "off").await?;
    let mut passes = Vec::new();
    for record in &records {
        let (outcome, answer) = off.run(record).await;
        passes.push(outcome.ok().map(|()| answer));
    }

    let (mut force, mut marks) = (Session::new(name, "force").await?, Vec::new());
    for (record, passed) in records.iter().zip(passes) {
        let (outcome, answer) = force.run(record).await;
        let (Record::Statement { sql, loc, .. } | Record::Query { sql, loc, .. }) = record else {
            continue;
        };
        let Some(expected) = passed else {
            marks.push(Mark::FailsInOff);
            continue;
        };
        let is_explain = sql.trim_start().to_lowercase().starts_with("explain");
        if is_explain && matches!((&expected, &answer), (Answer::Rows(_), Answer::Rows(_))) {
            marks.push(Mark::PlanText);
            continue;
        }
        let used_device = force.seen.used_device();
        marks.push(Mark::Compared);
        marks.extend(used_device.then_some(Mark::UsedDevice));
        let Err(failure) = outcome else { continue };
        let ctx = force.context.session_ctx();
        let mark = match (expected, answer) {
            (Answer::Rows(theirs), Answer::Rows(ours))
                if theirs != ours && differs_in_open_order(ctx, sql, &theirs, &ours).await =>
            {
                Mark::OpenOrder
            }
            (Answer::Error, Answer::Rows(ours)) if fails_on_unused_value(ctx, sql, &ours).await => {
                Mark::UnusedValue
            }
            (Answer::OutOfMemory, Answer::Rows(_)) if used_device => Mark::HostMemory,
            _ => Mark::Fault,
        };
        match mark {
            Mark::Fault => println!("Fault at {loc}: {failure}\n"),
            _ => println!("{mark:?} at {loc}"),
        }
        marks.push(mark);
    }
    Ok(marks)
}

fn names_remote_url(record: &Record) -> bool {
    let (Record::Statement { sql, .. } | Record::Query { sql, .. }) = record else {
        return false;
    };
    sql.replace("file://", "").contains("://")
}

#[derive(Debug, Default)]
enum Answer {
    #[default]
    Nothing,
    /// In the order that they came in.
    Rows(Rows),
    OutOfMemory,
    Error,
}

struct Session {
    context: TestContext,
    runner: Runner<Engine, Connect>,
    seen: Arc<Seen>,
}

type Connect = Box<dyn FnMut() -> std::future::Ready<Result<Engine, DFSqlLogicTestError>> + Send>;

impl Session {
    async fn new(name: &Path, mode: &str) -> Result<Self, &'static str> {
        let context = TestContext::try_new_for_test_file(name).await;
        let context = context.ok_or("it needs a feature that is off")?;
        setup_scratch_dir(name).unwrap();
        let (ctx, seen) = (
            context.session_ctx().clone().with_gpu().unwrap(),
            Arc::<Seen>::default(),
        );
        let state = SessionStateBuilder::from(ctx.state()).with_session_id(ctx.session_id());
        *ctx.state_ref().write() = state
            .with_physical_optimizer_rule(Arc::clone(&seen) as _)
            .build();
        run(&ctx, &format!("set gpu.mode = {mode}")).await;

        let (name, shared) = (name.to_owned(), Arc::clone(&seen));
        let mut runner = Runner::new(Box::new(move || {
            let stock = DataFusion::new(ctx.clone(), name.clone(), ProgressBar::hidden());
            std::future::ready(Ok(Engine(stock, Arc::clone(&shared))))
        }) as Connect);
        runner.add_label("Datafusion");
        runner.with_column_validator(strict_column_validator);
        runner.with_normalizer(value_normalizer);
        runner.with_validator(df_value_validator);
        Ok(Self {
            context,
            runner,
            seen,
        })
    }

    /// Whether `record` passes, and what it gave.
    async fn run(&mut self, record: &Record) -> (Result<(), String>, Answer) {
        self.seen.plans.lock().clear();
        let ran = AssertUnwindSafe(self.runner.run_async(record.clone())).catch_unwind();
        let outcome = match ran.await {
            Ok(outcome) => outcome.map(drop).map_err(|error| error.kind().to_string()),
            Err(_) => Err("a panic".into()),
        };
        (outcome, std::mem::take(&mut self.seen.answer.lock()))
    }
}

/// What the latest record planned and returned.
#[derive(Debug, Default)]
struct Seen {
    plans: Mutex<Vec<Arc<dyn ExecutionPlan>>>,
    answer: Mutex<Answer>,
}

impl Seen {
    /// Whether the device decoded a page, or ran an operator's job.
    fn used_device(&self) -> bool {
        fn used(plan: &Arc<dyn ExecutionPlan>) -> bool {
            let metrics = plan.metrics().unwrap_or_default();
            let work = match plan.name() {
                "GpuScanExec" => metrics
                    .sum_by_name("pages_decoded_on_device")
                    .map(|sum| sum.as_usize()),
                name if name.starts_with("Gpu") => metrics.elapsed_compute(),
                _ => None,
            };
            work > Some(0) || plan.children().into_iter().any(used)
        }
        self.plans.lock().iter().any(used)
    }
}

impl PhysicalOptimizerRule for Seen {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.plans.lock().push(Arc::clone(&plan));
        Ok(plan)
    }

    fn name(&self) -> &str {
        "seen"
    }

    fn schema_check(&self) -> bool {
        false
    }
}

/// DataFusion's engine, with its answers kept.
struct Engine(DataFusion, Arc<Seen>);

#[async_trait]
impl AsyncDB for Engine {
    type Error = DFSqlLogicTestError;
    type ColumnType = DFColumnType;

    async fn run(&mut self, sql: &str) -> Result<DFOutput, Self::Error> {
        let output = self.0.run(sql).await;
        *self.1.answer.lock() = match &output {
            Ok(DBOutput::Rows { rows, .. }) => Answer::Rows(rows.clone()),
            Ok(_) => Answer::Nothing,
            Err(DFSqlLogicTestError::DataFusion(error))
                if matches!(error.find_root(), DataFusionError::ResourcesExhausted(_)) =>
            {
                Answer::OutOfMemory
            }
            Err(_) => Answer::Error,
        };
        output
    }

    fn engine_name(&self) -> &str {
        self.0.engine_name()
    }

    async fn shutdown(&mut self) {}
}
