//! Waiting for the tasks that device work runs in, and reading how they failed.

use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, Result};

/// The output of `task`. Its panic goes on here, and dropping this Future stops it.
pub(crate) async fn join<T: 'static>(task: SpawnedTask<T>) -> Result<T> {
    let joined = task.join_unwind().await;
    joined.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))
}

/// Whether the work that failed with `error` was too large for the memory that it had.
pub(crate) fn is_too_large(error: &DataFusionError) -> bool {
    matches!(error.find_root(), DataFusionError::ResourcesExhausted(_))
}
