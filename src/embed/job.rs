//! [`DeviceJob`]: an embedder's kernels on our buffers and streams.

use std::ffi::c_void;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::Result;

use crate::array::{DeviceArray, DeviceBatch};
use crate::compute::arrow_layout::ArrayParts;
use crate::device::{Device, DeviceBuffer, Grid, Kernel, Module, Stream};

/// A kernel in CUDA C++. NVRTC compiles it at its first launch, into the cache that ours share.
#[derive(Clone, Copy, Debug)]
pub struct CudaKernel(Kernel);

impl CudaKernel {
    /// The function that `source` declares as `extern "C" __global__ void name(Arguments)`. Each
    /// distinct source stays for the life of the process.
    pub fn new(source: &str, name: &'static str) -> Self {
        Self(Module::generated("custom.cu", source, &[]).kernel(name))
    }
}

/// Work on one CUDA stream, with the device's primary context current. The arrays and buffers that
/// it is given must be on its device.
pub struct DeviceJob<'a>(&'a Stream<'a>);

impl Device {
    /// Runs `work` off Tokio's workers, and ends when the device has finished all that it enqueued.
    pub async fn job<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&DeviceJob) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run(|stream| work(&DeviceJob(stream))).await
    }
}

impl DeviceJob<'_> {
    /// The buffers of `array` in Arrow's layout. They are shared, perhaps with the cache, and must
    /// not be written to.
    pub fn take_apart(&self, array: &DeviceArray) -> Result<ArrayParts> {
        Ok(ArrayParts::of(self.0, array)?.0)
    }

    /// A new buffer of `len` arbitrary bytes, aligned for any element.
    pub fn allocate(&self, len: usize) -> Result<DeviceBuffer> {
        self.0.alloc(len)
    }

    /// The device address of `buffer`, which the job then keeps alive until it ends.
    pub fn address(&self, buffer: &DeviceBuffer) -> u64 {
        self.0.address(buffer)
    }

    /// Enqueues `kernel` with `blocks` blocks of `threads` threads.
    ///
    /// # Safety
    /// `arguments` must be laid out as the kernel's one parameter. The kernel must stay within the
    /// buffers whose addresses this job gave out, and write only to those that it allocated.
    pub unsafe fn launch<A: Copy>(
        &self,
        kernel: CudaKernel,
        blocks: usize,
        threads: u32,
        arguments: A,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { (self.0).launch(kernel.0, Grid::new(blocks, threads), arguments) }
    }

    /// Runs `enqueue` with the job's `CUstream`, on which another library can then launch kernels.
    pub fn with_cuda_stream<T>(&self, enqueue: impl FnOnce(*mut c_void) -> T) -> T {
        let output = enqueue(self.0.raw());
        // It may have enqueued more after a wait, and the job must wait for that too.
        self.0.raw();
        output
    }

    /// The array that has `parts`. Their number, sizes and types are checked.
    ///
    /// # Safety
    /// The work enqueued so far must leave in them what Arrow's specification asks of the type, and
    /// the array must not leave the job before it ends. Each buffer must be aligned as its elements
    /// are wide, up to 16 bytes, and a bitmap to 4.
    pub unsafe fn assemble(&self, parts: ArrayParts) -> Result<DeviceArray> {
        // SAFETY: the caller's promise.
        let array = unsafe { parts.into_array(self.0, 0) };
        array.map_err(|error| error.context("Cannot assemble the array"))
    }

    /// The batch of `columns`, which must be of one length and have the types of `schema`.
    pub fn batch(&self, schema: SchemaRef, columns: Vec<DeviceArray>) -> Result<DeviceBatch> {
        let rows = columns.first().map_or(0, DeviceArray::len);
        DeviceBatch::try_new(Arc::clone(self.0.device()), schema, columns, rows)
    }
}
