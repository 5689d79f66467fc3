//! Decides whether a scan is decoded on the device or the host.

use std::sync::LazyLock;

use datafusion::common::utils::get_available_parallelism;
use datafusion::common::{ColumnStatistics, Result, plan_datafusion_err};

use crate::device::Device;
use crate::exec::Placement;
use crate::options::{GpuMode, GpuOptions};
use crate::scan::Scan;

/// File bytes that one core decodes in a second.
const HOST_BYTES_PER_SECOND: f64 = 0.25e9;
/// File bytes that the device reads, decodes and hands back to the host in a second.
const DEVICE_BYTES_PER_SECOND: f64 = 8e9;
/// What a scan on the device takes, however small.
const DEVICE_LATENCY_SECONDS: f64 = 0.002;
/// Making the context and loading the kernels, once in a process.
const FIRST_USE_SECONDS: f64 = 0.7;

/// Finding this out reads files under /sys.
static HOST_CORES: LazyLock<usize> = LazyLock::new(get_available_parallelism);

/// Fails if `gpu.mode` is `force` and there is no device to force.
pub fn check_forced_device(options: &GpuOptions) -> Result<()> {
    if options.mode != GpuMode::Force {
        return Ok(());
    }
    Device::probe(options.device)
        .map_err(|why| plan_datafusion_err!("gpu.mode is force, but {why}"))
}

/// Where to decode `scan`.
pub fn place_scan(scan: &Scan, options: &GpuOptions) -> Result<Placement> {
    check_forced_device(options)?;
    if let Err(missing) = Device::probe(options.device) {
        return Ok(Placement::Host(missing));
    }
    let columns = scan.file_columns();
    if columns.is_empty() {
        return Ok(Placement::Host("no column is read".into()));
    }
    if options.mode == GpuMode::Auto {
        let cores = HOST_CORES.min(scan.config().file_groups.len()).max(1);
        let is_warm = Device::is_warm(options.device);
        if let Some(reason) = why_host_is_faster(bytes_to_read(scan, &columns), cores, is_warm) {
            return Ok(Placement::Host(reason.into()));
        }
    }
    Ok(Placement::Device(options.device))
}

fn why_host_is_faster(bytes: f64, cores: usize, is_warm: bool) -> Option<&'static str> {
    let host = bytes / (HOST_BYTES_PER_SECOND * cores as f64);
    let device = DEVICE_LATENCY_SECONDS + bytes / DEVICE_BYTES_PER_SECOND;
    if host <= device {
        Some("too little is read for the GPU to be faster")
    } else if !is_warm && host <= device + FIRST_USE_SECONDS {
        Some("too little is read to pay for starting the GPU")
    } else {
        None
    }
}

/// An estimate, before pruning: the files' sizes, times the share of `columns` in them, times
/// the share of their rows that the limit lets through.
fn bytes_to_read(scan: &Scan, columns: &[usize]) -> f64 {
    let config = scan.config();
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

#[cfg(test)]
mod tests {
    use super::why_host_is_faster;

    #[test]
    fn first_use_is_charged_only_to_a_cold_device() {
        assert!(why_host_is_faster(1e3, 16, true).is_some());
        assert!(why_host_is_faster(1e8, 4, false).is_some());
        assert!(why_host_is_faster(1e8, 4, true).is_none());
        assert!(why_host_is_faster(1e11, 4, false).is_none());
    }
}
