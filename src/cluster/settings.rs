//! The coordinator's options, on their way to a worker in a request's header.

use datafusion::DATAFUSION_VERSION;
use datafusion::common::config::ConfigOptions;
use datafusion::common::{DataFusionError, Result, exec_err};
use tonic::codegen::http::{HeaderMap, HeaderValue};
use url::form_urlencoded::{Serializer, parse};

const HEADER: &str = "x-datafusion-cuda-settings";
const BUILD: &str = "build";

/// Builds of other versions may send a row to different partitions.
fn build() -> String {
    let version = env!("CARGO_PKG_VERSION");
    format!("datafusion-cuda {version} with DataFusion {DATAFUSION_VERSION}")
}

/// Whether option `key` says how to run a plan. The rest of `gpu.` describes one process's card,
/// and a scan carries its own Parquet options.
fn travels(key: &str) -> bool {
    key.starts_with("datafusion.execution.") && !key.starts_with("datafusion.execution.parquet.")
        || matches!(key, "gpu.mode" | "gpu.verify")
}

pub(super) fn write(options: &ConfigOptions, headers: &mut HeaderMap) -> Result<()> {
    let defaults = ConfigOptions::new().entries();
    let changed = options.entries().into_iter();
    let changed = changed.filter(|entry| travels(&entry.key) && !defaults.contains(entry));
    let mut text = Serializer::new(String::new());
    text.append_pair(BUILD, &build());
    text.extend_pairs(changed.filter_map(|entry| Some((entry.key, entry.value?))));
    let value = HeaderValue::try_from(text.finish());
    headers.insert(
        HEADER,
        value.map_err(|error| DataFusionError::External(error.into()))?,
    );
    Ok(())
}

pub(super) fn read(headers: &HeaderMap, options: &mut ConfigOptions) -> Result<()> {
    let mut pairs = parse(headers.get(HEADER).map_or(&[], HeaderValue::as_bytes));
    let ours = build();
    let theirs = pairs
        .next()
        .map_or("another program".into(), |(_, build)| build);
    if theirs != ours {
        return exec_err!("The worker is {ours}, but the coordinator is {theirs}");
    }
    (pairs.filter(|(key, _)| travels(key))).try_for_each(|(key, value)| options.set(&key, &value))
}
