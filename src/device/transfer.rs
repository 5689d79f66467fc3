//! Small copies between the host and the device, made by a kernel.
//!
//! Streams share a few queues into the copy engines. A small copy that waits there for its stream's
//! kernels holds up the ring's bulk transfers behind it, and itself waits behind megabytes of those.

use datafusion::common::Result;

use super::{Grid, Module, Ptr, Stream, shared, source};

shared! {
    TABLES = "transfer_tables.cuh";
    const TRANSFER_THREADS: u32 = 128;

    struct Transfer {
        from: Ptr<u8>,
        to: Ptr<u8>,
        len: u32,
    }
}

pub(crate) static MODULE: Module = Module {
    source: source!("transfer.cu"),
    headers: &[TABLES],
};

impl Stream<'_> {
    /// # Safety
    /// Both ranges must be device memory that the stream holds, or its own staging memory.
    pub(super) unsafe fn transfer(&self, from: Ptr<u8>, to: Ptr<u8>, len: usize) -> Result<()> {
        let grid = Grid::new(
            len.div_ceil(16 * TRANSFER_THREADS as usize),
            TRANSFER_THREADS,
        );
        let arguments = Transfer {
            from,
            to,
            len: len as u32,
        };
        // SAFETY: the caller's promise.
        unsafe { self.launch_uncounted(MODULE.kernel("transfer"), grid, arguments) }
    }
}
