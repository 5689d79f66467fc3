//! Another library's side of the C Device interface: arrow-rs's host code, and the CUDA driver.

use std::ffi::c_void;
use std::sync::Arc;

use arrow::array::{ArrayData, BufferSpec, RecordBatch, StructArray, layout};
use arrow::buffer::{Buffer, MutableBuffer};
use arrow::datatypes::DataType;
use arrow::ffi::{FFI_ArrowArray, FFI_ArrowSchema};
use cudarc::driver::result::{self, stream::StreamKind};
use cudarc::driver::sys;
use datafusion_cuda::ArrowDeviceArray;

use crate::gpu;

/// Runs `work` in the primary context.
fn in_context<T>(work: impl FnOnce() -> T) -> T {
    gpu::device();
    // SAFETY: the context is retained, and popped by the thread that pushed it.
    unsafe {
        let context = result::primary_ctx::retain(0).unwrap();
        sys::cuCtxPushCurrent_v2(context).result().unwrap();
        let output = work();
        sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut())
            .result()
            .unwrap();
        output
    }
}

fn read(address: *const u8, len: usize) -> Buffer {
    let mut bytes = MutableBuffer::from_len_zeroed(len);
    if len > 0 {
        // SAFETY: the driver checks the source.
        in_context(|| unsafe { result::memcpy_dtoh_sync(&mut bytes, address as u64) }).unwrap();
    }
    bytes.into()
}

/// Reads an exported batch by the specification alone, and validates it in full.
pub fn consume(exported: &ArrowDeviceArray, like: &RecordBatch) -> RecordBatch {
    assert_eq!((exported.device_type, exported.device_id), (2, 0));
    assert!(exported.sync_event.is_null());
    let whole = DataType::Struct(like.schema().fields().clone());
    StructArray::from(consume_array(&exported.array, &whole)).into()
}

pub fn consume_array(array: &FFI_ArrowArray, data_type: &DataType) -> ArrayData {
    use DataType::*;
    let (len, layout) = (array.len(), layout(data_type));
    assert_eq!(array.offset(), 0);
    let has_offsets = matches!(
        data_type,
        Utf8 | LargeUtf8 | Binary | LargeBinary | List(_) | LargeList(_) | Map(..)
    );
    let mut buffers: Vec<Buffer> = Vec::new();
    for (index, spec) in (1..).zip(&layout.buffers) {
        let bytes = match spec {
            BufferSpec::FixedWidth { byte_width, .. } => (len + has_offsets as usize) * byte_width,
            BufferSpec::VariableWidth if matches!(data_type, Utf8 | Binary) => {
                buffers[0].typed_data::<i32>()[len] as usize
            }
            BufferSpec::VariableWidth => buffers[0].typed_data::<i64>()[len] as usize,
            _ => len.div_ceil(8),
        };
        buffers.push(read(array.buffer(index), bytes));
    }
    if layout.variadic {
        let last = array.num_buffers() - 1;
        for index in 2..last {
            // SAFETY: there is a size for each buffer of data.
            let size = unsafe { *array.buffer(last).cast::<i64>().add(index - 2) };
            buffers.push(read(array.buffer(index), size as usize));
        }
    }
    let own = usize::from(layout.can_contain_null_mask) + usize::from(layout.variadic);
    assert_eq!(array.num_buffers(), buffers.len() + own);
    let validity =
        (layout.can_contain_null_mask.then(|| array.buffer(0))).filter(|it| !it.is_null());
    let validity = validity.map(|bits| read(bits, len.div_ceil(8)));
    let empty = ArrayData::new_empty(data_type);
    let children = empty.child_data().iter().enumerate().map(|(index, like)| {
        let child = array.dictionary().unwrap_or_else(|| array.child(index));
        consume_array(child, like.data_type())
    });
    let children = children.collect();
    let data = ArrayData::try_new(data_type.clone(), len, validity, 0, buffers, children).unwrap();
    let nulls = if data_type.is_null() {
        len
    } else {
        data.null_count()
    };
    assert_eq!(array.null_count(), nulls);
    data
}

/// How a producer lays each buffer out in an allocation of its own.
#[derive(Clone, Copy, Default)]
pub struct Producer {
    pub bytes_before: usize,
    pub bytes_after: usize,
    pub view_sizes_on_device: bool,
}

/// What [`Producer::produce`] has put on the device, until it is released.
struct Produced {
    _host: FFI_ArrowArray,
    _alive: Arc<()>,
    allocations: Vec<u64>,
    event: sys::CUevent,
}

impl Producer {
    /// `data` on the device, where it arrives only at the sync event. `alive` is held until then.
    pub fn produce(self, data: &ArrayData, alive: &Arc<()>) -> (ArrowDeviceArray, FFI_ArrowSchema) {
        let host = FFI_ArrowArray::new(data);
        // SAFETY: the copy stands in for `host`, which it owns, and differs in its addresses only.
        in_context(|| unsafe {
            let stream = result::stream::create(StreamKind::NonBlocking).unwrap();
            let mut allocations = Vec::new();
            self.move_buffers(&host, data, stream, &mut allocations);
            let event = result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT).unwrap();
            result::event::record(event, stream).unwrap();
            let mut array = ArrowDeviceArray::empty();
            std::ptr::write(&mut array.array, std::ptr::read(&host));
            let produced = Box::leak(Box::new(Produced {
                _host: host,
                _alive: Arc::clone(alive),
                allocations,
                event,
            }));
            (array.device_type, array.sync_event) = (2, (&raw mut produced.event).cast());
            array.array.private_data = std::ptr::from_mut(produced).cast();
            array.array.release = Some(release);
            (array, FFI_ArrowSchema::try_from(data.data_type()).unwrap())
        })
    }

    unsafe fn move_buffers(
        self,
        array: &FFI_ArrowArray,
        data: &ArrayData,
        stream: sys::CUstream,
        allocations: &mut Vec<u64>,
    ) {
        let validity = (data.offset() + data.len()).div_ceil(8);
        let mut sizes = vec![validity];
        sizes.extend(data.buffers().iter().map(Buffer::len));
        if self.view_sizes_on_device && layout(data.data_type()).variadic {
            sizes.push((data.buffers().len() - 1) * size_of::<i64>());
        }
        // SAFETY: the sizes are those of the array's buffers, and each allocation has room for one.
        unsafe {
            for (index, size) in (0..array.num_buffers()).zip(sizes) {
                if array.buffer(index).is_null() || size == 0 {
                    *array.buffers.add(index) = std::ptr::null();
                    continue;
                }
                let bytes = std::slice::from_raw_parts(array.buffer(index), size);
                let staged = result::malloc_sync(size).unwrap();
                let start =
                    result::malloc_sync(self.bytes_before + size + self.bytes_after).unwrap();
                let address = start + self.bytes_before as u64;
                result::memcpy_htod_sync(staged, bytes).unwrap();
                // A copy from pageable memory may return before it has arrived.
                read(staged as *const u8, 1);
                result::memcpy_dtod_async(address, staged, size, stream).unwrap();
                *array.buffers.add(index) = address as *const c_void;
                allocations.extend([staged, start]);
            }
            for (index, data) in data.child_data().iter().enumerate() {
                let child = array.dictionary().unwrap_or_else(|| array.child(index));
                self.move_buffers(child, data, stream, allocations);
            }
        }
    }
}

unsafe extern "C" fn release(array: *mut FFI_ArrowArray) {
    // SAFETY: `produce` made the array, and nothing uses its memory after this.
    in_context(|| unsafe {
        let produced = Box::from_raw((*array).private_data.cast::<Produced>());
        result::event::synchronize(produced.event).unwrap();
        for address in &produced.allocations {
            result::free_sync(*address).unwrap();
        }
        (*array).release = None;
    });
}
