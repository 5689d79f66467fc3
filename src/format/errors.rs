//! Errors that name their file, also where a parser panics.

use std::panic::{AssertUnwindSafe, catch_unwind};

use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use object_store::ObjectMeta;

/// `error`, under the name of the file that caused it.
pub fn in_file(object: &ObjectMeta, error: impl Into<DataFusionError>) -> DataFusionError {
    let context = format!("Cannot read '{}'", object.location);
    error.into().context(context)
}

/// Runs a parser that panics on some damaged files, and makes an error of that.
pub fn catch_damage<T>(parse: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(parse)).unwrap_or_else(|panic| Err(damage(panic)))
}

/// [`catch_damage`] for a parser that reads as it goes.
pub async fn catch_damage_async<T>(parse: impl Future<Output = Result<T>>) -> Result<T> {
    let outcome = futures::FutureExt::catch_unwind(AssertUnwindSafe(parse)).await;
    outcome.unwrap_or_else(|panic| Err(damage(panic)))
}

fn damage(panic: Box<dyn std::any::Any + Send>) -> DataFusionError {
    let message = panic.downcast_ref::<String>().map(String::as_str);
    let message = message.or_else(|| panic.downcast_ref::<&str>().copied());
    exec_datafusion_err!(
        "the file seems damaged: {}",
        message.unwrap_or("no details")
    )
}
