//! Estimates of the time that the device saves. The rates are an H100's, beside Xeon cores.

use std::cmp::Reverse;
use std::sync::LazyLock;

use datafusion::common::ColumnStatistics;
use datafusion::common::utils::get_available_parallelism;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;

use super::lift::without_dynamic_filters;
use super::node::{Plan, files_of, holds_rows};
use super::top::top_k;
use crate::array::VIEW_BYTES;
use crate::device::Device;
use crate::exec::{Filter, GpuScanExec, OperatorExec};
use crate::scan::{Scan, Shares, TopK};

/// File bytes that one core, and the device, get through in a second.
struct Rates {
    core: f64,
    device: f64,
}

/// The most that is done with a scan's rows on the device.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Work {
    /// They are handed to the host.
    Decoding,
    /// So are those that pass a filter.
    Filtering,
    /// They go on into a join, an aggregate or a sort.
    Querying,
}

impl Work {
    fn rates(self) -> Rates {
        let (core, device) = match self {
            Self::Decoding => (0.18e9, 8e9),
            Self::Filtering => (0.2e9, 8e9),
            Self::Querying => (0.11e9, 14e9),
        };
        Rates { core, device }
    }
}

/// The bytes of Arrow that reach the host in a second.
const DOWNLOAD_RATE: f64 = 25e9;
/// What a scan on the device takes, however small.
const SCAN_SECONDS: f64 = 0.002;
/// The same for a join, an aggregate or a sort.
const OPERATOR_SECONDS: f64 = 0.0005;
/// Making the context and loading the kernels, once in a process.
const STARTING_SECONDS: f64 = 0.7;
/// Compiling those, once for each user.
const INSTALLING_SECONDS: f64 = 2.3;
/// Compiling a query's own kernels, once for each shape.
pub(super) const COMPILING_SECONDS: f64 = 0.3;

/// Finding this out reads files under /sys.
static HOST_CORES: LazyLock<usize> = LazyLock::new(get_available_parallelism);

/// The seconds that it takes to start a device.
pub(super) fn starting_seconds() -> f64 {
    match Device::has_no_kernels_on_disk() {
        true => STARTING_SECONDS + INSTALLING_SECONDS,
        false => STARTING_SECONDS,
    }
}

/// The seconds saved by reading all of `scan` on a warm device.
pub(super) fn scan_saving(scan: &Scan, work: Work) -> f64 {
    saving_on(scan, work, Shares::ALL)
}

/// The same for what pruning leaves, which takes longer to find out.
pub(super) fn pruned_saving(scan: &Scan, work: Work, top: Option<&TopK>) -> f64 {
    match scan_saving(scan, work) {
        none @ ..=0.0 => none,
        _ => saving_on(scan, work, scan.shares(top)),
    }
}

fn saving_on(scan: &Scan, work: Work, shares: Shares) -> f64 {
    let rates = work.rates();
    let cores = HOST_CORES.min(scan.config().file_groups.len());
    let cores = cores.min(shares.cores).max(1);
    let bytes = bytes_to_read(scan);
    let on_host = bytes * shares.host / (rates.core * cores as f64);
    let mut on_device = bytes / rates.device;
    if work == Work::Decoding {
        on_device += slot_bytes(scan) / DOWNLOAD_RATE;
    }
    on_host - on_device * shares.device - SCAN_SECONDS
}

/// What the rows take in Arrow, but for text. Small files may hold very many.
fn slot_bytes(scan: &Scan) -> f64 {
    let config = scan.config();
    let rows = config.statistics().num_rows.get_value().copied();
    let rows = rows.unwrap_or(0).min(config.limit.unwrap_or(usize::MAX));
    let types = scan.file_columns().into_iter();
    let types = types.map(|column| config.file_schema().field(column).data_type());
    let widths = types.map(|it| it.primitive_width().unwrap_or(VIEW_BYTES));
    rows as f64 * widths.sum::<usize>() as f64
}

/// What a query would save, after pruning, if all of it stayed on the device. Its scans are pruned
/// only until a question is settled.
#[derive(Default)]
pub(super) struct MostSaved {
    seconds: f64,
    /// Those not yet counted. The last is the quickest to prune.
    scans: Vec<(Scan, Option<TopK>)>,
}

impl MostSaved {
    /// For DataFusion's `plan`.
    pub(super) fn by(plan: &Plan) -> Self {
        let mut saved = Self::default();
        saved.add_scans(plan, None);
        saved.scans.sort_by_cached_key(|(scan, _)| {
            let predicate = scan.config().file_source.filter();
            Reverse(
                predicate
                    .as_ref()
                    .and_then(without_dynamic_filters)
                    .is_some(),
            )
        });
        saved
    }

    fn add_scans(&mut self, plan: &Plan, sort: Option<&SortExec>) {
        if let Some(scan) = files_of(plan).and_then(Scan::new) {
            let top = sort.and_then(|sort| top_k(sort, &scan));
            self.scans.push((scan, top));
        }
        // Any other node may hold back the rows by which a top-k would prune.
        let is_streaming = plan.is::<FilterExec>() || plan.is::<ProjectionExec>();
        let above = sort.filter(|_| is_streaming || plan.is::<RepartitionExec>());
        for input in plan.children() {
            self.add_scans(input, plan.downcast_ref().or(above));
        }
    }

    pub(super) fn exceeds(&mut self, seconds: f64) -> bool {
        while self.seconds <= seconds
            && let Some((scan, top)) = self.scans.pop()
        {
            self.seconds += pruned_saving(&scan, Work::Querying, top.as_ref()).max(0.0);
        }
        self.seconds > seconds
    }
}

/// The seconds saved by all that `plan` does on a warm device.
pub(super) fn saving(plan: &Plan) -> f64 {
    fn below(plan: &Plan, work: Work) -> f64 {
        if let Some(scan) = plan.downcast_ref::<GpuScanExec>() {
            return scan
                .host_reason()
                .map_or_else(|| scan_saving(scan.scan(), work), |_| 0.0);
        }
        let holds = holds_rows(plan);
        let work = match plan.downcast_ref::<OperatorExec>() {
            None => Work::Decoding,
            Some(_) if holds => Work::Querying,
            Some(it) if it.name() == Filter::NAME => work.max(Work::Filtering),
            Some(_) => work,
        };
        let inputs = plan.children().into_iter();
        let inputs: f64 = inputs.map(|input| below(input, work)).sum();
        inputs - if holds { OPERATOR_SECONDS } else { 0.0 }
    }
    below(plan, Work::Decoding)
}

/// An estimate, before pruning: the files' sizes, times the share of the columns read in them, times
/// the share of their rows that the limit lets through.
pub(super) fn bytes_to_read(scan: &Scan) -> f64 {
    let (config, columns) = (scan.config(), scan.file_columns());
    let files = config.file_groups.iter().flat_map(|group| group.iter());
    let file_bytes: u64 = files.map(|file| file.effective_size()).sum();

    let statistics = config.statistics();
    let width = config.file_schema().fields().len();
    let stored = statistics.column_statistics.iter().take(width);
    let size = |column: &ColumnStatistics| column.byte_size.get_value().copied();
    let sizes: Option<Vec<usize>> = stored.map(size).collect();
    let sizes = sizes.filter(|sizes| sizes.len() == width);
    let sizes = sizes.unwrap_or_else(|| vec![1; width]);
    let read: usize = columns.iter().map(|&column| sizes[column]).sum();
    let column_share = read as f64 / sizes.iter().sum::<usize>().max(1) as f64;

    let row_share = match (config.limit, statistics.num_rows.get_value()) {
        (None, _) => 1.0,
        (Some(limit), Some(&rows)) => (limit as f64 / rows.max(1) as f64).min(1.0),
        (Some(_), None) => 0.0,
    };
    file_bytes as f64 * column_share * row_share
}
