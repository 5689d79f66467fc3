//! From the device to Arrow, as many small arrays that each own their memory: DataFusion charges a
//! slice for the whole buffer that it points into.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{
    Array, ArrayData, ArrayDataBuilder, ArrayRef, BooleanBufferBuilder, OffsetSizeTrait,
    RecordBatch, RecordBatchOptions, UInt8Array, make_array,
};
use arrow::buffer::{BooleanBuffer, Buffer, MutableBuffer, NullBuffer};
use arrow::compute::{CastOptions, cast_with_options, take};
use arrow::datatypes::{ArrowNativeType, DataType};
use datafusion::common::{Result, exec_err};
use itertools::{Itertools, izip};

use super::strings::{self, Packing};
use super::{Bitmap, DeviceArray, DeviceBatch, Layout, Offsets, VIEW_BYTES, fixed_width};
use crate::device::{Device, DeviceBuffer, Reader, Stream};

/// The most string bytes that one column of several rows brings at a time. Views may repeat one
/// long string, so this cannot be told from their size on the device.
const MOST_STRING_BYTES: usize = 128 << 20;

pub(super) enum Downloaded {
    Batches(Vec<RecordBatch>),
    /// Ask for fewer rows.
    TooLarge,
}

pub(super) fn rows(
    stream: &Stream,
    batch: &DeviceBatch,
    rows: Range<usize>,
    batch_size: usize,
) -> Result<Downloaded> {
    let cuts = rows
        .clone()
        .step_by(batch_size)
        .chain([rows.end])
        .collect_vec();
    between(stream, batch, &cuts, 1)
}

/// A batch for each range between the ascending `cuts`. Up to `ways` threads fetch each column.
pub(super) fn between(
    stream: &Stream,
    batch: &DeviceBatch,
    cuts: &[usize],
    ways: usize,
) -> Result<Downloaded> {
    let most_string_bytes = if span(cuts).len() == 1 {
        i32::MAX as usize
    } else {
        MOST_STRING_BYTES
    };
    let (device, too_large) = (stream.device(), &AtomicBool::new(false));
    let each = (cuts.len() - 1).div_ceil(ways).max(1);
    let shares = (0..cuts.len() - 1).step_by(each);
    let shares = shares.map(|at| &cuts[at..cuts.len().min(at + each + 1)]);
    let tasks = batch.columns().iter().cartesian_product(shares);
    let arrays = stream.read_in_parallel(&tasks.collect_vec(), |(column, cuts), reader| {
        Download {
            device,
            reader,
            most_string_bytes,
            too_large,
        }
        .arrays(column, cuts)
    });
    if too_large.load(Relaxed) {
        return Ok(Downloaded::TooLarge);
    }
    let arrays = arrays?.concat();
    let batches = pieces(cuts).enumerate().map(|(index, rows)| {
        let columns = arrays.iter().skip(index).step_by(cuts.len() - 1);
        let columns = columns.cloned().collect();
        let options = RecordBatchOptions::new().with_row_count(Some(rows.len()));
        RecordBatch::try_new_with_options(batch.schema(), columns, &options)
    });
    Ok(Downloaded::Batches(batches.try_collect()?))
}

/// The ranges between ascending `cuts`.
fn pieces(cuts: &[usize]) -> impl Iterator<Item = Range<usize>> {
    cuts.windows(2).map(|pair| pair[0]..pair[1])
}

fn span(cuts: &[usize]) -> Range<usize> {
    cuts[0]..cuts[cuts.len() - 1]
}

/// One column's download. Each method takes row positions and returns what lies between them.
struct Download<'a> {
    device: &'a Arc<Device>,
    reader: &'a Reader<'a>,
    most_string_bytes: usize,
    too_large: &'a AtomicBool,
}

/// An array's own buffers and its children.
type Parts = (Vec<Buffer>, Vec<ArrayData>);

impl Download<'_> {
    fn arrays(&self, array: &DeviceArray, cuts: &[usize]) -> Result<Vec<ArrayRef>> {
        let stored_type = stored_type(array);
        let nulls = match &array.validity {
            Some(validity) => self.bits(validity, cuts)?.into_iter().map(Some).collect(),
            None => vec![None; cuts.len() - 1],
        };
        let parts = self.parts(array, &stored_type, cuts)?;
        let build = |(rows, nulls, (buffers, children)): (Range<usize>, Option<_>, Parts)| {
            let builder = ArrayDataBuilder::new(stored_type.clone())
                .len(rows.len())
                .nulls(nulls.map(NullBuffer::new))
                .buffers(buffers)
                .child_data(children);
            // SAFETY: device arrays keep Arrow's invariants; decoders check text on the device.
            let built = unsafe { builder.skip_validation(!cfg!(debug_assertions)) }.build()?;
            let strict = CastOptions {
                safe: false,
                ..CastOptions::default()
            };
            Ok(match stored_type == array.data_type {
                true => make_array(built),
                false => cast_with_options(&make_array(built), &array.data_type, &strict)?,
            })
        };
        izip!(pieces(cuts), nulls, parts).map(build).collect()
    }

    fn parts(&self, array: &DeviceArray, stored: &DataType, cuts: &[usize]) -> Result<Vec<Parts>> {
        let leaf = |buffer: Buffer| (vec![buffer], Vec::new());
        let parent = |(buffer, child): (_, ArrayRef)| (vec![buffer], vec![child.into_data()]);
        Ok(match &array.layout {
            Layout::Null => vec![Parts::default(); cuts.len() - 1],
            Layout::Bits(bits) => self
                .bits(bits, cuts)?
                .into_iter()
                .map(|bits| leaf(bits.into_inner()))
                .collect(),
            Layout::Fixed { values, width } => self
                .slots(values, *width, cuts)?
                .into_iter()
                .map(|b| leaf(b.into()))
                .collect(),
            Layout::Narrow { values, width } => {
                let (pieces, to) = (self.slots(values, *width, cuts)?, fixed_width(stored)?);
                (pieces.into_iter().map(|it| leaf(widen(&it, *width, to)))).collect()
            }
            Layout::Coded { codes, words } => {
                let decode = |codes: MutableBuffer| {
                    let strings = take(&words.on_host, &UInt8Array::new(codes.into(), None), None)?;
                    Ok((strings.to_data().buffers().to_vec(), Vec::new()))
                };
                let pieces = self.slots(codes, 1, cuts)?.into_iter();
                pieces.map(decode).collect::<Result<_>>()?
            }
            Layout::Strings { offsets, bytes } => {
                let (offsets, cuts) = self.offsets(offsets, cuts)?;
                let both = izip!(offsets, self.slots(bytes, 1, &cuts)?);
                both.map(|(offsets, bytes)| (vec![offsets, bytes.into()], Vec::new()))
                    .collect()
            }
            Layout::Views { views, data } => self.views(views, data, Packing::of(stored), cuts)?,
            Layout::List { offsets, child } => {
                let (offsets, cuts) = self.offsets(offsets, cuts)?;
                izip!(offsets, self.arrays(child, &cuts)?)
                    .map(parent)
                    .collect()
            }
            Layout::FixedList { size, child } => {
                let children = self.arrays(child, &cuts.iter().map(|c| c * size).collect_vec())?;
                children
                    .into_iter()
                    .map(|child| (Vec::new(), vec![child.into_data()]))
                    .collect()
            }
            Layout::Struct(fields) => {
                let mut parts = vec![Parts::default(); cuts.len() - 1];
                for field in fields {
                    for (part, child) in parts.iter_mut().zip(self.arrays(field, cuts)?) {
                        part.1.push(child.into_data());
                    }
                }
                parts
            }
            Layout::Dictionary {
                keys,
                width,
                values,
            } => {
                let values = self.arrays(values, &[0, values.len])?.remove(0);
                let keys = self.slots(keys, *width, cuts)?.into_iter();
                keys.map(|keys| parent((keys.into(), Arc::clone(&values))))
                    .collect()
            }
        })
    }

    fn slots(
        &self,
        from: &DeviceBuffer,
        width: usize,
        cuts: &[usize],
    ) -> Result<Vec<MutableBuffer>> {
        let sizes = pieces(cuts).map(|rows| rows.len() * width).collect_vec();
        let mut buffers = sizes
            .iter()
            .map(|size| MutableBuffer::new(*size))
            .collect_vec();
        let mut filling = 0;
        self.reader.read(
            &from.slice(super::scaled(&span(cuts), width)),
            |mut bytes| {
                while !bytes.is_empty() {
                    let missing = sizes[filling] - buffers[filling].len();
                    let (taken, rest) = bytes.split_at(missing.min(bytes.len()));
                    buffers[filling].extend_from_slice(taken);
                    filling += usize::from(taken.len() == missing);
                    bytes = rest;
                }
            },
        )?;
        Ok(buffers)
    }

    fn whole(&self, from: &DeviceBuffer, width: usize, slots: Range<usize>) -> Result<Buffer> {
        Ok(self
            .slots(from, width, &[slots.start, slots.end])?
            .remove(0)
            .into())
    }

    fn bits(&self, bitmap: &Bitmap, cuts: &[usize]) -> Result<Vec<BooleanBuffer>> {
        let rows = span(cuts);
        let first_byte = (bitmap.offset + rows.start) / 8;
        let bytes = first_byte..(bitmap.offset + rows.end).div_ceil(8);
        let bytes = self.whole(&bitmap.buffer, 1, bytes)?;
        let copy = |rows: Range<usize>| {
            let mut bits = BooleanBufferBuilder::new(rows.len());
            let start = bitmap.offset + rows.start - first_byte * 8;
            bits.append_packed_range(start..start + rows.len(), &bytes);
            bits.finish()
        };
        Ok(pieces(cuts).map(copy).collect())
    }

    /// Each piece's offsets from zero, and the cuts among the values.
    fn offsets(&self, offsets: &Offsets, cuts: &[usize]) -> Result<(Vec<Buffer>, Vec<usize>)> {
        fn split<O: OffsetSizeTrait>(all: &[O], cuts: &[usize]) -> (Vec<Buffer>, Vec<usize>) {
            let rebased = pieces(cuts).map(|rows| {
                let own = &all[rows.start - cuts[0]..=rows.end - cuts[0]];
                own.iter()
                    .map(|offset| *offset - own[0])
                    .collect_vec()
                    .into()
            });
            (
                rebased.collect(),
                cuts.iter()
                    .map(|cut| all[cut - cuts[0]].as_usize())
                    .collect(),
            )
        }
        let rows = span(cuts);
        let all = self.whole(&offsets.buffer, offsets.width, rows.start..rows.end + 1)?;
        Ok(match offsets.width {
            4 => split(all.typed_data::<i32>(), cuts),
            _ => split(all.typed_data::<i64>(), cuts),
        })
    }

    fn views(
        &self,
        views: &DeviceBuffer,
        data: &[DeviceBuffer],
        packing: Packing,
        cuts: &[usize],
    ) -> Result<Vec<Parts>> {
        let plan = packing.plan(self.slots(views, VIEW_BYTES, cuts)?);
        if span(&plan.cuts).len() > self.most_string_bytes {
            self.too_large.store(true, Relaxed);
            return exec_err!("Too many string bytes for one download");
        }
        let views = views.slice(super::scaled(&span(cuts), VIEW_BYTES));
        let bytes = match span(&plan.cuts).len() {
            0 => pieces(cuts).map(|_| MutableBuffer::new(0)).collect(),
            _ => {
                let pack = |stream: &Stream| strings::pack(stream, &views, data, &plan);
                self.slots(&self.device.run_blocking(pack)?, 1, &plan.cuts)?
            }
        };
        let both = izip!(plan.slots, bytes);
        Ok(both
            .map(|(slots, bytes)| (vec![slots, bytes.into()], Vec::new()))
            .collect())
    }
}

/// Signed integers of `from` bytes each, in `to` bytes each.
fn widen(narrow: &MutableBuffer, from: usize, to: usize) -> Buffer {
    fn each<T: ArrowNativeType + Into<i64>>(narrow: &MutableBuffer, to: usize) -> Buffer {
        let values = narrow.typed_data::<T>().iter().map(|value| (*value).into());
        match to {
            2 => values.map(|value: i64| value as i16).collect_vec().into(),
            4 => values.map(|value| value as i32).collect_vec().into(),
            8 => values.collect_vec().into(),
            _ => values.map(i128::from).collect_vec().into(),
        }
    }
    match from {
        1 => each::<i8>(narrow, to),
        2 => each::<i16>(narrow, to),
        4 => each::<i32>(narrow, to),
        _ => each::<i64>(narrow, to),
    }
}

/// The Arrow type whose layout `array` has, or that its views are packed into.
fn stored_type(array: &DeviceArray) -> DataType {
    let plain_type = match (&array.data_type, &array.layout) {
        (DataType::Dictionary(..), Layout::Dictionary { .. }) => &array.data_type,
        (DataType::Dictionary(_, values), _) => values,
        (other, _) => other,
    };
    match (plain_type, &array.layout) {
        (
            DataType::FixedSizeList(item, _)
            | DataType::ListView(item)
            | DataType::LargeListView(item),
            Layout::List { offsets, .. },
        ) => match offsets.width {
            4 => DataType::List(Arc::clone(item)),
            _ => DataType::LargeList(Arc::clone(item)),
        },
        _ => plain_type.clone(),
    }
}
