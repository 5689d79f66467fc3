//! Our batches as `ArrowDeviceArray`s.

use std::ffi::c_void;
use std::ptr;

use arrow::datatypes::DataType;
use arrow::ffi::FFI_ArrowArray;
use datafusion::common::Result;
use itertools::Itertools;

use super::{ArrowDeviceArray, CUDA};
use crate::array::{DeviceArray, DeviceBatch, Layout};
use crate::compute::arrow_layout::ArrayParts;
use crate::device::{DeviceBuffer, Stream};

impl DeviceBatch {
    /// The batch as a struct array, for another CUDA library in this process. Its `ArrowSchema` is
    /// `FFI_ArrowSchema::try_from(batch.schema().as_ref())`.
    ///
    /// The buffers are ready, so there is no sync event. They are shared, perhaps with the cache:
    /// the consumer must not write to them, and must finish its own work before it releases them.
    pub async fn export(&self) -> Result<ArrowDeviceArray> {
        let whole = DeviceArray {
            data_type: DataType::Struct(self.schema().fields().clone()),
            len: self.num_rows(),
            validity: None,
            layout: Layout::Struct(self.columns().to_vec()),
        };
        let job = move |stream: &Stream| export(stream, &whole);
        Ok(ArrowDeviceArray {
            array: self.device().run(job).await?,
            device_id: self.device().ordinal() as i64,
            device_type: CUDA,
            ..ArrowDeviceArray::empty()
        })
    }
}

/// All that one exported array points at. A child owns its own, so a consumer can move it away.
struct Owned {
    _buffers: Vec<DeviceBuffer>,
    _view_buffer_sizes: Vec<i64>,
    addresses: Vec<*const c_void>,
    /// Or a dictionary's values.
    children: Vec<FFI_ArrowArray>,
    child_addresses: Vec<*mut FFI_ArrowArray>,
}

fn export(stream: &Stream, array: &DeviceArray) -> Result<FFI_ArrowArray> {
    let (parts, nulls) = ArrayParts::of(stream, array)?;
    let address = |buffer| stream.address(buffer) as *const c_void;
    let is_null_type = parts.data_type.is_null();
    let validity = (!is_null_type).then(|| parts.validity.as_ref().map_or(ptr::null(), address));
    let mut addresses = Vec::from_iter(validity);
    addresses.extend(parts.buffers.iter().map(address));
    let mut sizes = Vec::new();
    if matches!(parts.data_type, DataType::Utf8View | DataType::BinaryView) {
        // In host memory, since importers need them to describe the buffers, and read them there.
        sizes.extend(parts.buffers[1..].iter().map(|data| data.len() as i64));
        addresses.push(sizes.as_ptr().cast());
    }
    let children = parts.children.iter().map(|child| export(stream, child));
    let owned = Box::leak(Box::new(Owned {
        children: children.try_collect()?,
        _buffers: parts.validity.into_iter().chain(parts.buffers).collect(),
        _view_buffer_sizes: sizes,
        addresses,
        child_addresses: Vec::new(),
    }));
    let mut dictionary = ptr::null_mut();
    match parts.data_type {
        DataType::Dictionary(..) => dictionary = owned.children.as_mut_ptr(),
        _ => owned.child_addresses = owned.children.iter_mut().map(ptr::from_mut).collect(),
    }
    Ok(FFI_ArrowArray {
        length: parts.len as i64,
        null_count: if is_null_type { parts.len } else { nulls } as i64,
        offset: 0,
        n_buffers: owned.addresses.len() as i64,
        n_children: owned.child_addresses.len() as i64,
        buffers: owned.addresses.as_mut_ptr(),
        children: owned.child_addresses.as_mut_ptr(),
        dictionary,
        release: Some(release),
        private_data: ptr::from_mut(owned).cast(),
    })
}

unsafe extern "C" fn release(array: *mut FFI_ArrowArray) {
    // SAFETY: the specification has this called once, on a live array that `export` made.
    unsafe {
        drop(Box::from_raw((*array).private_data.cast::<Owned>()));
        (*array).release = None;
    }
}
