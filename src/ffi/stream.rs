//! Streams of batches as `ArrowDeviceArrayStream`s, and the reverse.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use arrow::ffi::FFI_ArrowSchema;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err};
use futures::executor::block_on;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio::runtime::Handle;

use super::import::{ImportedType, check_device_type};
use super::{ArrowDeviceArray, CUDA};
use crate::array::DeviceBatches;
use crate::device::{Device, is_too_large, off_workers};

const EIO: c_int = 5;
const ENOMEM: c_int = 12;
const CANNOT_IMPORT: &str = "Cannot import the stream";

type Callback<Out> = Option<unsafe extern "C" fn(*mut ArrowDeviceArrayStream, *mut Out) -> c_int>;

/// C's `struct ArrowDeviceArrayStream`. Dropping it releases it.
///
/// Take one from C, and leave that released, with `std::ptr::replace(from, Self::empty())`.
#[repr(C)]
#[derive(Debug)]
pub struct ArrowDeviceArrayStream {
    device_type: i32,
    get_schema: Callback<FFI_ArrowSchema>,
    get_next: Callback<ArrowDeviceArray>,
    get_last_error: Option<unsafe extern "C" fn(*mut Self) -> *const c_char>,
    release: Option<unsafe extern "C" fn(*mut Self)>,
    private_data: *mut c_void,
}

// SAFETY: the specification lets any thread use a stream, as long as one does at a time.
unsafe impl Send for ArrowDeviceArrayStream {}

impl ArrowDeviceArrayStream {
    /// A released stream, for a producer to fill.
    pub fn empty() -> Self {
        Self {
            device_type: 0,
            get_schema: None,
            get_next: None,
            get_last_error: None,
            release: None,
            private_data: ptr::null_mut(),
        }
    }

    /// Has `callback` fill `out`. It may block.
    fn call<Out>(&mut self, callback: Callback<Out>, mut out: Out) -> Result<Out> {
        let (Some(callback), Some(get_last_error)) = (callback, self.get_last_error) else {
            return exec_err!("it lacks a callback");
        };
        // SAFETY: whoever made the stream live promised that it follows the specification.
        unsafe {
            let code = callback(self, &mut out);
            if code == 0 {
                return Ok(out);
            }
            // After an error, what the callback left there is not for us to release.
            std::mem::forget(out);
            let text = get_last_error(self).as_ref().map(|at| CStr::from_ptr(at));
            let text = text.unwrap_or_default().to_string_lossy();
            exec_err!("its producer failed with code {code}: {text}")
        }
    }
}

impl Drop for ArrowDeviceArrayStream {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: a stream with this callback is live.
            unsafe { release(self) }
        }
    }
}

impl DeviceBatches {
    /// The stream for another CUDA library in this process, with each batch as
    /// [`DeviceBatch::export`](crate::DeviceBatch::export) gives it.
    ///
    /// The consumer's `get_next` blocks while `runtime` makes the batch, so that needs a thread of
    /// its own to run on. A stream that has failed keeps failing.
    pub fn export(self, runtime: Handle) -> ArrowDeviceArrayStream {
        let exported = Exported {
            schema: self.schema(),
            arrays: Some(self.and_then(async |it| it.export().await).fuse().boxed()),
            runtime,
            failure: None,
        };
        ArrowDeviceArrayStream {
            device_type: CUDA,
            get_schema: Some(get_schema),
            get_next: Some(get_next),
            get_last_error: Some(get_last_error),
            release: Some(release),
            private_data: Box::into_raw(Box::new(exported)).cast(),
        }
    }

    /// Another library's `stream`, with each array as
    /// [`DeviceBatch::import`](crate::DeviceBatch::import) takes it. The producer is called from
    /// Tokio's blocking threads.
    ///
    /// # Safety
    /// `stream` must be released, or be what Arrow's specification asks, as must its arrays.
    pub async unsafe fn import(
        device: &Arc<Device>,
        mut stream: ArrowDeviceArrayStream,
    ) -> Result<Self> {
        let open = move || {
            if stream.release.is_none() {
                return exec_err!("it is already released");
            }
            check_device_type(stream.device_type)?;
            let schema = stream.call(stream.get_schema, FFI_ArrowSchema::empty())?;
            Ok((ImportedType::try_new(&schema)?, stream))
        };
        let opened = off_workers(open).await;
        let (imported_type, stream) = opened.map_err(|error| error.context(CANNOT_IMPORT))?;

        let arrays = stream::try_unfold(stream, async |mut stream| {
            let next = move || {
                let array = stream.call(stream.get_next, ArrowDeviceArray::empty())?;
                Ok((!array.array.is_released()).then_some((array, stream)))
            };
            off_workers(next).await
        });
        let (schema, device) = (Arc::clone(&imported_type.schema), Arc::clone(device));
        let batches = arrays.and_then(move |array| {
            let (imported_type, device) = (imported_type.clone(), Arc::clone(&device));
            // SAFETY: the caller's promise.
            async move { unsafe { imported_type.import(&device, array) }.await }
        });
        let batches = batches.map_err(|error: DataFusionError| error.context(CANNOT_IMPORT));
        Ok(Self::new(schema, batches))
    }
}

/// An exported stream's private data.
struct Exported {
    schema: SchemaRef,
    /// Absent after a failure.
    arrays: Option<BoxStream<'static, Result<ArrowDeviceArray>>>,
    runtime: Handle,
    failure: Option<(c_int, CString)>,
}

impl Exported {
    /// # Safety
    /// `stream` must be live, made by `export`, and in no other use.
    unsafe fn of<'a>(stream: *mut ArrowDeviceArrayStream) -> &'a mut Self {
        // SAFETY: the caller's promise.
        unsafe { &mut *(*stream).private_data.cast() }
    }

    /// In a task, so that a panic becomes an error and does not unwind into the consumer.
    fn next(&mut self) -> Result<ArrowDeviceArray> {
        let arrays = self.arrays.take();
        let arrays = arrays.ok_or_else(|| exec_datafusion_err!("The stream has failed"))?;
        let next = block_on(self.runtime.spawn(arrays.into_future()));
        let (next, rest) = next.map_err(|error| DataFusionError::ExecutionJoin(error.into()))?;
        let array = next.transpose()?;
        self.arrays = Some(rest);
        Ok(array.unwrap_or_else(ArrowDeviceArray::empty))
    }

    /// Gives the consumer `result`, and returns its code.
    ///
    /// # Safety
    /// `out` must be valid for a write.
    unsafe fn give<Out>(&mut self, result: Result<Out>, out: *mut Out) -> c_int {
        let error = match result {
            Ok(value) => {
                // SAFETY: the caller's promise.
                unsafe { out.write(value) };
                return 0;
            }
            Err(error) => error,
        };
        let code = if is_too_large(&error) { ENOMEM } else { EIO };
        let text = CString::new(error.strip_backtrace().replace('\0', " ")).unwrap_or_default();
        self.failure.get_or_insert((code, text)).0
    }
}

unsafe extern "C" fn get_schema(
    stream: *mut ArrowDeviceArrayStream,
    out: *mut FFI_ArrowSchema,
) -> c_int {
    // SAFETY: the specification has callbacks called on a live stream, one at a time.
    unsafe {
        let exported = Exported::of(stream);
        let schema = FFI_ArrowSchema::try_from(exported.schema.as_ref());
        exported.give(schema.map_err(Into::into), out)
    }
}

unsafe extern "C" fn get_next(
    stream: *mut ArrowDeviceArrayStream,
    out: *mut ArrowDeviceArray,
) -> c_int {
    // SAFETY: as in `get_schema`.
    unsafe {
        let exported = Exported::of(stream);
        let next = exported.next();
        exported.give(next, out)
    }
}

unsafe extern "C" fn get_last_error(stream: *mut ArrowDeviceArrayStream) -> *const c_char {
    // SAFETY: as in `get_schema`.
    let failure = unsafe { &Exported::of(stream).failure };
    (failure.as_ref()).map_or(ptr::null(), |(_, text)| text.as_ptr())
}

unsafe extern "C" fn release(stream: *mut ArrowDeviceArrayStream) {
    // SAFETY: as in `get_schema`, and this is the last call.
    unsafe {
        drop(Box::from_raw(Exported::of(stream)));
        (*stream).release = None;
    }
}
