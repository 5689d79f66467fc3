//! `ArrowDeviceArray`s as our batches.

use std::ffi::c_void;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::ffi::{FFI_ArrowArray, FFI_ArrowSchema};
use datafusion::common::{Result, exec_err};
use itertools::{Itertools, izip};

use super::{ArrowDeviceArray, CUDA};
use crate::array::{DeviceArray, DeviceBatch, Layout, Offsets};
use crate::compute::arrow_layout::{ArrayParts, Shape};
use crate::compute::column::row_count;
use crate::device::{Device, DeviceBuffer, Lender, Stream};

const CPU: i32 = 1;
const CANNOT_IMPORT: &str = "Cannot import the array";

impl DeviceBatch {
    /// Another library's `array` as a batch on `device`, once its sync event has passed. A struct
    /// array's fields become the columns, and any other array becomes the only one. It is released
    /// when nothing uses its buffers any more, or on an error.
    ///
    /// It is an error if the array is released, on another device, or holds unions, run-end
    /// encoded arrays or list views.
    ///
    /// # Safety
    /// `array` must be released, or be what Arrow's specification asks of an array of `schema`.
    /// Its offsets, keys and text are not checked.
    pub unsafe fn import(
        device: &Arc<Device>,
        array: ArrowDeviceArray,
        schema: &FFI_ArrowSchema,
    ) -> impl Future<Output = Result<Self>> + Send + use<> {
        let (device, imported_type) = (Arc::clone(device), ImportedType::try_new(schema));
        async move {
            // SAFETY: the caller's promise.
            let batch = async { unsafe { imported_type?.import(&device, array) }.await };
            batch.await.map_err(|error| error.context(CANNOT_IMPORT))
        }
    }
}

/// What an `ArrowSchema` says.
#[derive(Clone)]
pub(super) struct ImportedType {
    data_type: DataType,
    pub(super) schema: SchemaRef,
}

impl ImportedType {
    pub(super) fn try_new(schema: &FFI_ArrowSchema) -> Result<Self> {
        if schema.release.is_none() {
            return exec_err!("its schema is already released");
        }
        let data_type = DataType::try_from(schema)?;
        check_supported(&data_type)?;
        let schema = Arc::new(match data_type {
            DataType::Struct(_) => Schema::try_from(schema)?,
            _ => Schema::new(vec![Field::try_from(schema)?.with_nullable(true)]),
        });
        Ok(Self { data_type, schema })
    }

    /// # Safety
    /// As for [`DeviceBatch::import`].
    pub(super) async unsafe fn import(
        self,
        device: &Arc<Device>,
        array: ArrowDeviceArray,
    ) -> Result<DeviceBatch> {
        if array.array.is_released() {
            return exec_err!("it is already released");
        }
        check_device_type(array.device_type)?;
        let (theirs, ours) = (array.device_id, device.ordinal());
        if theirs != ours as i64 {
            return exec_err!("it is on GPU {theirs}, not on GPU {ours}");
        }
        let array = Arc::new(array);
        let job = move |stream: &Stream| {
            let lender = &(Arc::clone(&array) as Lender);
            // SAFETY: the caller's promise.
            let whole = unsafe {
                if let Some(event) = array.sync_event.cast::<*mut c_void>().as_ref() {
                    stream.follow_event(*event)?;
                }
                Import { stream, lender }.array(&array.array, &self.data_type)?
            };
            let rows = whole.len;
            let columns = match &whole.layout {
                Layout::Struct(_) if ArrayParts::of(stream, &whole)?.1 > 0 => {
                    return exec_err!("it is a struct array with null rows, which no batch has");
                }
                Layout::Struct(fields) => fields.clone(),
                _ => vec![whole],
            };
            DeviceBatch::try_new(Arc::clone(stream.device()), self.schema, columns, rows)
        };
        device.run(job).await
    }
}

pub(super) fn check_device_type(device_type: i32) -> Result<()> {
    match device_type {
        CUDA => Ok(()),
        CPU => exec_err!("it is in host memory; DeviceBatch::upload copies that to a GPU"),
        other => exec_err!("it is on a device of type {other}, and CUDA's is {CUDA}"),
    }
}

fn check_supported(data_type: &DataType) -> Result<()> {
    let children = Shape::try_new(data_type, 0)?.children;
    children.into_iter().try_for_each(check_supported)
}

/// One array's import. Its methods are unsafe as [`DeviceBatch::import`] is.
struct Import<'a> {
    stream: &'a Stream<'a>,
    lender: &'a Lender,
}

impl Import<'_> {
    unsafe fn array(&self, array: &FFI_ArrowArray, data_type: &DataType) -> Result<DeviceArray> {
        if array.is_released() {
            return exec_err!("its child of type {data_type} is already released");
        }
        if array.length < 0 || array.offset < 0 {
            return exec_err!("its {data_type} has a negative length or offset");
        }
        // An empty array's buffers may be absent, even its one offset.
        let offset = if array.is_empty() { 0 } else { array.offset() };
        let len = row_count(offset + array.len())? as usize;
        let shape = Shape::try_new(data_type, len)?;
        let children = match data_type {
            DataType::Dictionary(..) => Vec::from_iter(array.dictionary()),
            _ => (0..array.n_children)
                .map(|at| array.child(at as usize))
                .collect(),
        };
        let (wanted, given) = (shape.children.len(), children.len());
        if given != wanted {
            return exec_err!("its {data_type} has {given} child arrays, and needs {wanted}");
        }
        // SAFETY: the caller's promise, and `adopt` has aligned the buffers.
        unsafe {
            let (validity, buffers) = match data_type {
                DataType::Null => (None, Vec::new()),
                _ => self.buffers(array, data_type, &shape, len)?,
            };
            let children = izip!(children, shape.children).map(|(it, of)| self.array(it, of));
            let parts = ArrayParts {
                data_type: data_type.clone(),
                len,
                validity,
                buffers,
                children: children.try_collect()?,
            };
            parts.into_array(self.stream, offset)
        }
    }

    /// The validity and the other buffers, for `len` rows.
    unsafe fn buffers(
        &self,
        array: &FFI_ArrowArray,
        data_type: &DataType,
        shape: &Shape,
        len: usize,
    ) -> Result<(Option<DeviceBuffer>, Vec<DeviceBuffer>)> {
        let wanted = 1 + shape.buffers.len() + usize::from(shape.has_views);
        let given = array.n_buffers.max(0) as usize;
        if given < wanted || given > wanted && !shape.has_views {
            return exec_err!("its {data_type} has {given} buffers, and needs {wanted}");
        }
        let adopt = |index: usize, bytes: usize, width: usize| match len {
            0 => self.stream.alloc_zeroed(bytes),
            // SAFETY: the caller's promise.
            _ => unsafe { self.adopt(array.buffer(index), bytes, width) },
        };
        let has_nulls = array.null_count != 0 && !array.buffer(0).is_null();
        let validity = has_nulls.then(|| adopt(0, len.div_ceil(8), size_of::<u32>()));
        let mut buffers: Vec<DeviceBuffer> = Vec::new();
        for (index, buffer) in (1..).zip(&shape.buffers) {
            let bytes = match buffer.bytes {
                Some(bytes) => bytes,
                None => self.last_offset(&buffers[0], shape.buffers[0].width)?,
            };
            buffers.push(adopt(index, bytes, buffer.width)?);
        }
        if given > wanted && len > 0 {
            // SAFETY: the caller's promise.
            let sizes = unsafe { self.view_buffer_sizes(array.buffer(given - 1), given - wanted) }?;
            for (index, size) in (2..).zip(sizes) {
                buffers.push(adopt(index, size_of_buffer(size)?, 1)?);
            }
        }
        Ok((validity.transpose()?, buffers))
    }

    /// Kernels load a value in the widest pieces that divide it, of up to 16 bytes.
    unsafe fn adopt(&self, address: *const u8, bytes: usize, width: usize) -> Result<DeviceBuffer> {
        let alignment = 1 << width.trailing_zeros().min(4);
        // SAFETY: the caller's promise, and the lender releases the array.
        unsafe { (self.stream).adopt(address as u64, bytes, alignment, self.lender) }
    }

    fn last_offset(&self, offsets: &DeviceBuffer, width: usize) -> Result<usize> {
        let (buffer, last) = (offsets.clone(), offsets.len() / width - 1);
        size_of_buffer(Offsets { buffer, width }.read(self.stream, last)?)
    }

    /// Some producers keep these on the device, and others on the host.
    unsafe fn view_buffer_sizes(&self, sizes: *const u8, count: usize) -> Result<Vec<i64>> {
        let sizes = sizes.cast::<i64>();
        if sizes.is_null() {
            return exec_err!("its views have no buffer of sizes");
        }
        // SAFETY: the caller's promise.
        unsafe {
            if self.stream.end_of_allocation(sizes as u64).is_none() {
                return Ok((0..count)
                    .map(|at| sizes.add(at).read_unaligned())
                    .collect());
            }
            let sizes = self.adopt(sizes.cast(), count * size_of::<i64>(), 1)?;
            Ok(self.stream.read(&sizes)?.to_vec())
        }
    }
}

fn size_of_buffer(size: i64) -> Result<usize> {
    usize::try_from(size).or_else(|_| exec_err!("it has a buffer of {size} bytes"))
}
