//! A query's rows, its time, and where it ran.

use std::cmp::Ordering;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::physical_plan::{ExecutionPlan, displayable};
use datafusion_cuda::GpuScanExec;
use itertools::Itertools;

/// Float sums depend on the order of their terms.
const FLOAT_TOLERANCE: f64 = 1e-9;
/// How long to wait for `auto` to start the GPU and compile a query's kernels in the background.
const MOST_WARMING: Duration = Duration::from_secs(30);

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

impl Outcome {
    pub fn try_new(
        plan: Arc<dyn ExecutionPlan>,
        batches: &[RecordBatch],
        time: Duration,
    ) -> Result<Self> {
        let mut outcome = Self {
            time,
            rows: rows(batches)?,
            plan: Some(Arc::clone(&plan)),
            ..Self::default()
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

    pub fn place(&self) -> &'static str {
        let on_host = self.scans_on_host.len() + self.operators_on_host.len();
        match (self.scans_on_device, on_host) {
            (0, _) => "host",
            (_, 0) => "GPU",
            _ => "GPU and host",
        }
    }

    /// Runs the query `again` for as long as only the costs of first use keep it on the host.
    pub async fn wait_until_warm(&self, again: impl AsyncFn() -> Result<Self>) -> Result<()> {
        let is_warming = |run: &Self| run.scans_on_host.iter().any(|why| why.contains("pay for"));
        let (start, mut was_warming) = (Instant::now(), is_warming(self));
        while was_warming && start.elapsed() < MOST_WARMING {
            was_warming = is_warming(&again().await?);
        }
        Ok(())
    }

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
