//! A shared library that hands a query's columns to another library in the process, where they lie
//! on the GPU. `consume.py` takes them with nanoarrow and CuPy.
//!
//! ```text
//! cargo build --example cupy
//! python examples/cupy/consume.py target/debug/examples/libcupy.so
//! ```

use std::ffi::{CStr, c_char};

use arrow::ffi::FFI_ArrowSchema;
use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion_cuda::{ArrowDeviceArray, DeviceDataFrame};

async fn run(sql: &str) -> Result<(FFI_ArrowSchema, ArrowDeviceArray)> {
    let ctx = SessionContext::new().enable_url_table();
    match &ctx.sql(sql).await?.collect_on_device().await?[..] {
        [batch] => Ok((batch.schema().as_ref().try_into()?, batch.export().await?)),
        _ => exec_err!("For any other number of batches, export the stream"),
    }
}

/// Runs `sql`, whose result must be one batch, and says whether that worked.
///
/// # Safety
/// `sql` must be a C string, and the others valid for a write.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn query(
    sql: *const c_char,
    schema: *mut FFI_ArrowSchema,
    array: *mut ArrowDeviceArray,
) -> bool {
    // SAFETY: the caller's promise.
    let sql = unsafe { CStr::from_ptr(sql) }.to_string_lossy();
    let result = tokio::runtime::Runtime::new().map_err(Into::into);
    let result = result.and_then(|runtime| runtime.block_on(run(&sql)));
    // SAFETY: the caller's promise.
    let given = result.map(|it| unsafe { (schema.write(it.0), array.write(it.1)) });
    given.map_err(|error| eprintln!("{error}")).is_ok()
}
