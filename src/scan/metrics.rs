//! What a scan reports in `EXPLAIN ANALYZE`.

use datafusion::physical_plan::metrics::{
    Count, ExecutionPlanMetricsSet, MetricBuilder, MetricType,
};

/// The counters of one partition of a scan. docs/options.md says what each means.
#[derive(Debug, Clone, Default)]
pub struct ScanMetrics {
    /// Files, or byte ranges of files, ruled out before their footers were read.
    pub files_pruned: Count,
    /// Row groups ruled out in the files that were opened.
    pub row_groups_pruned: Count,
    /// Data pages skipped in the row groups that were read.
    pub pages_pruned: Count,
    /// Data pages decoded by our kernels.
    pub pages_decoded_on_device: Count,
    /// Data pages decoded by the CPU reader, other than for `gpu.verify`.
    pub pages_decoded_on_host: Count,
    /// Values that the device cache held.
    pub values_from_cache: Count,
    /// Bytes copied to the device.
    pub bytes_to_device: Count,
    /// Bytes of decoded columns copied back.
    pub bytes_to_host: Count,
}

impl ScanMetrics {
    /// Counters that are reported through `set`.
    pub fn new(set: &ExecutionPlanMetricsSet, partition: usize) -> Self {
        let counter = |name| {
            let builder = MetricBuilder::new(set).with_type(MetricType::Summary);
            builder.counter(name, partition)
        };
        Self {
            files_pruned: counter("files_pruned"),
            row_groups_pruned: counter("row_groups_pruned"),
            pages_pruned: counter("pages_pruned"),
            pages_decoded_on_device: counter("pages_decoded_on_device"),
            pages_decoded_on_host: counter("pages_decoded_on_host"),
            values_from_cache: counter("values_from_cache"),
            bytes_to_device: counter("bytes_to_device"),
            bytes_to_host: counter("bytes_to_host"),
        }
    }
}
