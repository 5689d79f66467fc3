//! Runs the 22 queries of sql/tpch, and compares their results.

use std::cmp::Ordering;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::physical_plan::{ExecutionPlan, collect, displayable};
use datafusion::prelude::SessionContext;
use datafusion_cuda::GpuScanExec;
use itertools::Itertools;

macro_rules! queries {
    ($($number:literal)*) => {
        [$(include_str!(concat!("../../sql/tpch/q", $number, ".sql"))),*]
    };
}

/// The queries, from the first.
pub const QUERIES: [&str; 22] = queries!(
    "01" "02" "03" "04" "05" "06" "07" "08" "09" "10" "11"
    "12" "13" "14" "15" "16" "17" "18" "19" "20" "21" "22"
);

/// Float sums depend on the order of their terms.
const FLOAT_TOLERANCE: f64 = 1e-9;

/// What one run of a query gave.
#[derive(Default)]
pub struct Outcome {
    pub rows: Vec<Vec<ScalarValue>>,
    /// From the SQL text to the last row on the host.
    pub time: Duration,
    pub plan: Option<Arc<dyn ExecutionPlan>>,
    /// Why rows left the device before the query's end.
    pub operators_on_host: Vec<String>,
    pub scans_on_device: usize,
    /// The reason for each scan that was decoded on the host.
    pub scans_on_host: Vec<String>,
    pub pages_on_device: usize,
    pub pages_on_host: usize,
}

pub async fn run(ctx: &SessionContext, sql: &str) -> Result<Outcome> {
    let start = Instant::now();
    let plan = ctx.sql(sql).await?.create_physical_plan().await?;
    let batches = collect(Arc::clone(&plan), ctx.task_ctx()).await?;
    let mut outcome = Outcome {
        time: start.elapsed(),
        rows: rows(&batches)?,
        plan: Some(Arc::clone(&plan)),
        ..Outcome::default()
    };
    plan.apply(|node| {
        if let Some(scan) = node.downcast_ref::<GpuScanExec>() {
            outcome.add_scan(scan);
        } else if node.name() == "GpuToHostExec" {
            let line = displayable(node.as_ref()).one_line().to_string();
            let reason = line.split_once("reason=").map_or("", |(_, reason)| reason);
            outcome.operators_on_host.push(reason.trim().to_owned());
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(outcome)
}

impl Outcome {
    pub fn has_same_rows(&self, other: &Self) -> bool {
        // `ORDER BY` leaves ties in any order.
        let [ours, theirs] = [self, other].map(|outcome| {
            let order = |a: &&Vec<_>, b: &&Vec<_>| a.partial_cmp(b).unwrap_or(Ordering::Equal);
            outcome.rows.iter().sorted_by(order).flatten()
        });
        let mut values = ours.zip(theirs);
        self.rows.len() == other.rows.len()
            && values.all(|pair| match pair {
                (ScalarValue::Float64(Some(a)), ScalarValue::Float64(Some(b))) => {
                    (a - b).abs() <= FLOAT_TOLERANCE * b.abs()
                }
                (a, b) => a == b,
            })
    }

    fn add_scan(&mut self, scan: &GpuScanExec) {
        match scan.host_reason() {
            None => self.scans_on_device += 1,
            Some(reason) => self.scans_on_host.push(reason.to_owned()),
        }
        let metrics = scan.metrics().unwrap_or_default();
        let count = |name| metrics.sum_by_name(name).map_or(0, |sum| sum.as_usize());
        self.pages_on_device += count("pages_decoded_on_device");
        self.pages_on_host += count("pages_decoded_on_host");
    }
}

fn rows(batches: &[RecordBatch]) -> Result<Vec<Vec<ScalarValue>>> {
    let mut rows = Vec::new();
    for batch in batches {
        for row in 0..batch.num_rows() {
            let columns = batch.columns().iter();
            let values = columns.map(|column| ScalarValue::try_from_array(column, row));
            rows.push(values.collect::<Result<Vec<_>>>()?);
        }
    }
    Ok(rows)
}
