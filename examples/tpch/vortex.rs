//! Rewrites a table's Parquet files as Vortex.

use std::fs;
use std::path::Path;

use datafusion::common::exec_err;
use datafusion::common::runtime::JoinSet;
use datafusion::error::{DataFusionError, Result};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::{GpuMode, GpuOptions, WithGpu};

/// Makes the folder `to`, with a Vortex file for each Parquet file at `from`.
pub async fn convert(from: &Path, to: &Path) -> Result<()> {
    if !cfg!(feature = "vortex") {
        return exec_err!("--format vortex needs a build with --features vortex");
    }
    // Under its own name only once whole, so that an interrupted run is not reused.
    let partial = to.with_extension("partial");
    fs::create_dir_all(&partial)?;
    let files = match from.is_dir() {
        true => (fs::read_dir(from)?.map(|entry| Ok(entry?.path()))).collect::<Result<_>>()?,
        false => vec![from.to_owned()],
    };
    let mut copies = JoinSet::new();
    for file in files {
        let copy = partial.join(file.file_name().unwrap_or_default());
        copies.spawn(async move { copy_file(&file, &copy.with_extension("vortex")).await });
    }
    while let Some(copied) = copies.join_next().await {
        copied.map_err(|error| DataFusionError::ExecutionJoin(error.into()))??;
    }
    Ok(fs::rename(partial, to)?)
}

async fn copy_file(from: &Path, to: &Path) -> Result<()> {
    let mut options = GpuOptions::default();
    options.mode = GpuMode::Off;
    // One partition keeps the order of the rows.
    let config = SessionConfig::new().with_target_partitions(1);
    let ctx = SessionContext::new_with_config(config.with_option_extension(options)).with_gpu()?;
    (ctx.register_parquet("t", from.to_string_lossy(), Default::default())).await?;
    let to = to.to_string_lossy().replace('\'', "''");
    let copy = ctx.sql(&format!("copy t to '{to}'")).await?;
    copy.collect().await.map(drop)
}
