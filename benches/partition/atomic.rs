//! The baseline: a scatter map from an atomic increment for each row, and a scatter by it. It is
//! neither stable nor deterministic, and does not check its ids.

use arrow::array::RecordBatch;
use datafusion::error::Result;
use datafusion_cuda::internals::{DeviceBuffer, Grid, Header, Module, Ptr, Stream};

static MODULE: Module = Module {
    source: Header {
        name: "atomic.cu",
        text: include_str!("atomic.cu"),
    },
    headers: &[],
};

#[derive(Clone, Copy)]
#[repr(C)]
struct Job {
    ids: Ptr<i32>,
    sizes: Ptr<u32>,
    starts: Ptr<u32>,
    places: Ptr<u32>,
    from: Ptr<u64>,
    to: Ptr<u64>,
    rows: u32,
    count: u32,
}

pub struct Input {
    ids: DeviceBuffer,
    values: Option<DeviceBuffer>,
}

impl Input {
    /// Takes one column of 32-bit ids, and perhaps one of 64-bit values.
    pub fn upload(
        stream: &Stream,
        ids: &RecordBatch,
        values: Option<&RecordBatch>,
    ) -> Result<Self> {
        let upload = |batch: &RecordBatch| -> Result<_> {
            let bytes = batch.column(0).to_data().buffers()[0].clone();
            let (buffer, all) = (stream.alloc(bytes.len())?, 0..bytes.len());
            stream.fill(&buffer, &[all], |_, offset, room| {
                room.copy_from_slice(&bytes[offset..][..room.len()]);
                Ok(())
            })?;
            Ok(buffer)
        };
        Ok(Self {
            ids: upload(ids)?,
            values: values.map(upload).transpose()?,
        })
    }

    /// The grouped values, or else the scatter map. The ids must be below `count`.
    pub fn partition(&self, stream: &Stream, count: usize) -> Result<DeviceBuffer> {
        let rows = self.ids.len() / 4;
        let (sizes, places) = (stream.alloc_zeroed(count * 8)?, stream.alloc(rows * 4)?);
        let starts = sizes.slice(count * 4..count * 8);
        let grouped = self
            .values
            .as_ref()
            .map(|_| stream.alloc(rows * 8))
            .transpose()?;
        let address = |buffer: &Option<_>| buffer.as_ref().map_or(Ptr::NULL, |b| stream.ptr(b));
        let job = Job {
            ids: stream.ptr(&self.ids),
            sizes: stream.ptr(&sizes),
            starts: stream.ptr(&starts),
            places: stream.ptr(&places),
            from: address(&self.values),
            to: address(&grouped),
            rows: rows as u32,
            count: count as u32,
        };
        let by_row = Grid::new(rows.div_ceil(256), 256);
        // SAFETY: the buffers are sized for the rows and the count, and the ids are below it.
        unsafe {
            stream.launch(MODULE.kernel("rank_rows"), by_row, job)?;
            stream.launch(MODULE.kernel("find_starts"), Grid::new(1, 1024), job)?;
            stream.launch(MODULE.kernel("place_rows"), by_row, job)?;
            if grouped.is_some() {
                stream.launch(MODULE.kernel("scatter_rows"), by_row, job)?;
            }
        }
        assert!(stream.read::<u32>(&starts)?[count - 1] as usize <= rows);
        Ok(grouped.unwrap_or(places))
    }
}
