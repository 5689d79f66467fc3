//! Reads of one version of a file, and errors that name it.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err};
use object_store::{GetOptions, GetResult, ObjectMeta, ObjectStore};

/// Starts a read that fails if the file is no longer the version that `object` describes.
pub async fn get_range(
    store: &dyn ObjectStore,
    object: &ObjectMeta,
    range: Range<u64>,
) -> Result<GetResult> {
    // HTTP never matches a weak tag in `If-Match`.
    let if_match = object.e_tag.clone().filter(|tag| !tag.starts_with("W/"));
    let options = GetOptions {
        range: Some(range.clone().into()),
        if_match,
        ..GetOptions::default()
    };
    match store.get_opts(&object.location, options).await {
        Ok(result) if result.range == range => Ok(result),
        Ok(result) => exec_err!(
            "the file is cut off or damaged: it has {} bytes, and {range:?} are needed",
            result.meta.size
        ),
        Err(object_store::Error::Precondition { .. }) => {
            exec_err!("the file changed during the query")
        }
        Err(error) => Err(error.into()),
    }
}

/// The whole of [`get_range`], in host memory.
pub async fn get_bytes(
    store: &dyn ObjectStore,
    object: &ObjectMeta,
    range: Range<u64>,
) -> Result<Bytes> {
    if range.is_empty() {
        return Ok(Bytes::new());
    }
    whole_bytes(get_range(store, object, range).await?).await
}

/// All the bytes that `answer` promises.
pub async fn whole_bytes(answer: GetResult) -> Result<Bytes> {
    let range = answer.range.clone();
    let bytes = answer.bytes().await?;
    if bytes.len() as u64 != range.end - range.start {
        return exec_err!("the store sent {} bytes for {range:?}", bytes.len());
    }
    Ok(bytes)
}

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
