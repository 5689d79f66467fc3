//! Starting tasks, waiting for them, and reading how they failed.

use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result};

/// The output of `task`. Its panic goes on here, and dropping this Future stops it.
pub(crate) async fn join<T: 'static>(task: SpawnedTask<T>) -> Result<T> {
    let joined = task.join_unwind().await;
    joined.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))
}

/// Starts `work` at once, and stops it if the result is dropped.
pub(crate) fn in_task<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let task = SpawnedTask::spawn(work);
    async { join(task).await? }
}

/// Runs `work`, which may wait for a disk or the device, off Tokio's workers.
pub(crate) async fn off_workers<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    join(SpawnedTask::spawn_blocking(work)).await?
}

/// Whether the work that failed with `error` was too large for the memory that it had.
pub(crate) fn is_too_large(error: &DataFusionError) -> bool {
    matches!(error.find_root(), DataFusionError::ResourcesExhausted(_))
}
