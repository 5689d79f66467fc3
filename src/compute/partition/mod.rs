//! Groups a batch's rows into partitions, stably and with no atomic for a row.
//!
//! Up to 256 partitions, or few rows, take one [`Pass`]. Others take two, by the low half of the
//! id's bits and then the high half. A pass moves bitmaps and fixed-width values; for strings and
//! lists it moves the rows' numbers, by which they are gathered at the end.

mod api;
mod pass;

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{Result, exec_err};
use itertools::{Either, Itertools};

pub use api::{PartitionBy, Partitioned, ScatterMap};
pub(crate) use pass::{COUNT_MODULE, MOVE_MODULE};

use super::column::{Bits, Integers, row_count};
use super::concat::widen;
use super::gather::{Part, Selection, Slots, gather_parts};
use super::hash::{self, Divisor};
use super::prefix;
use crate::array::{DeviceArray, DeviceBatch, Layout};
use crate::device::{DeviceBuffer, Ptr, Report, Stream};
use pass::{BadId, Column, Ids, Pass, RADIX, Source};

/// Ids pass between kernels in 16 bits.
pub(crate) const MOST_PARTITIONS: usize = 1 << 16;

/// [`DeviceBatch::partition`] as part of a job.
pub fn partition(
    stream: &Stream,
    batch: &DeviceBatch,
    by: &PartitionBy,
    count: usize,
) -> Result<Partitioned> {
    let bytes = batch.columns().iter().map(DeviceArray::approximate_bytes);
    let (job, rows) = (
        Job::try_new(stream, batch, by, count, bytes.sum())?,
        batch.num_rows(),
    );
    let mut columns = batch.columns().to_vec();
    let (mut moved, mut gathered): (Vec<_>, Vec<_>) = (Part::all(&mut columns, rows).into_iter())
        .partition_map(|part| match part {
            Part::Slots(slots) if Column::can_move(&slots) => Either::Left(slots),
            other => Either::Right(other),
        });
    let mut row_numbers = (!gathered.is_empty())
        .then(|| stream.alloc(rows * size_of::<u32>()))
        .transpose()?;
    // What the first pass makes for the gather, and a second one moves.
    let mut made =
        Vec::from_iter((row_numbers.iter()).map(|to| Column::row_numbers(stream.ptr(to))));
    // Among a few partitions, the gather's own reads of the offsets are hardly scattered.
    if (5..=RADIX as usize).contains(&count) && !job.ids.is_wide {
        for part in &mut gathered {
            made.extend(part.expect_extents(stream, rows)?.map(Column::extents));
        }
    }
    job.for_each_pass(|pass, ids| {
        let numbers = row_numbers.as_mut().filter(|_| made.is_empty());
        let scratch = ids.into_iter().chain(numbers.map(values::<u32>)).collect();
        let parts = moved.iter_mut().map(Slots::reborrow).collect();
        let columns = [
            Column::of_parts(stream, parts, rows)?,
            Column::of_parts(stream, scratch, rows)?,
            std::mem::take(&mut made),
        ];
        // SAFETY: all have the batch's rows, and the parts were sorted out by `can_move`.
        unsafe { pass.move_rows(&columns.concat()) }
    })?;
    if let Some(row_numbers) = row_numbers {
        // SAFETY: the rows' numbers are a permutation, and the pass wrote the extents.
        unsafe {
            gather_parts(
                stream,
                Selection::of_runs(stream, row_numbers)?.of(gathered),
            )
        }?;
    }
    Ok(Partitioned {
        offsets: job.offsets()?,
        batch: DeviceBatch::try_new(Arc::clone(batch.device()), batch.schema(), columns, rows)?,
    })
}

/// [`DeviceBatch::scatter_map`] as part of a job.
pub fn scatter_map(
    stream: &Stream,
    batch: &DeviceBatch,
    by: &PartitionBy,
    count: usize,
) -> Result<ScatterMap> {
    let (job, rows) = (Job::try_new(stream, batch, by, count, 0)?, batch.num_rows());
    let mut places = None;
    job.for_each_pass(|pass, ids| {
        let ids = Column::of_parts(stream, Vec::from_iter(ids), rows)?;
        // SAFETY: there is an id of 2 bytes for each row.
        unsafe { pass.move_rows(&ids) }?;
        let mut map = pass.scatter_map()?;
        if let Some(earlier) = places.take() {
            let selection = Selection::at(earlier);
            // SAFETY: the earlier pass's map is a permutation.
            unsafe {
                gather_parts(
                    stream,
                    vec![(Part::Slots(values::<u32>(&mut map)), selection)],
                )
            }?;
        }
        places = Some(map);
        Ok(())
    })?;
    let column = places.map(|values| DeviceArray {
        data_type: DataType::UInt32,
        len: rows,
        validity: None,
        layout: Layout::Fixed { values, width: 4 },
    });
    let schema = Arc::new(Schema::new(vec![Field::new(
        "place",
        DataType::UInt32,
        false,
    )]));
    Ok(ScatterMap {
        offsets: job.offsets()?,
        places: DeviceBatch::try_new(
            Arc::clone(batch.device()),
            schema,
            Vec::from_iter(column),
            rows,
        )?,
    })
}

fn values<T>(values: &mut DeviceBuffer) -> Slots<'_> {
    Slots::Values {
        values,
        width: size_of::<T>(),
        validity: None,
    }
}

/// One partitioning, whatever is made of it.
struct Job<'a> {
    stream: &'a Stream<'a>,
    ids: Ids,
    /// The error word, and then each partition's size.
    results: DeviceBuffer,
}

impl<'a> Job<'a> {
    fn try_new(
        stream: &'a Stream<'a>,
        batch: &DeviceBatch,
        by: &PartitionBy,
        count: usize,
        moved_bytes: usize,
    ) -> Result<Self> {
        by.check(batch, count)?;
        stream
            .device()
            .load_modules(&[&COUNT_MODULE, &MOVE_MODULE, &prefix::MODULE])?;
        let rows = row_count(batch.num_rows())?;

        let results_len = size_of::<u64>() + count.next_power_of_two() * size_of::<u32>();
        let results = stream.alloc_zeroed(results_len)?;
        let mut ids = Ids {
            source: Source::Ids,
            values: Integers::NONE,
            validity: Bits::ALL,
            partitions: Divisor::new(count as u32),
            limit: count as u32,
            first_turn: 0,
            rows,
            error: stream.ptr(&results),
            is_wide: pass::is_wide(rows, count as u32, moved_bytes),
        };
        let mut read = |column: &DeviceArray| -> Result<()> {
            let column = widen(stream, std::slice::from_ref(column))?.remove(0);
            if let Layout::Fixed { values, width } = &column.layout {
                ids.values = Integers::of(stream, values, *width);
                ids.validity = Bits::of(stream, column.validity.as_ref());
            }
            Ok(())
        };
        match by {
            PartitionBy::Ids(column) => {
                let column = &column.columns()[0];
                read(column)?;
                if column.data_type.is_signed_integer() && ids.values.width <= 2 {
                    ids.limit = ids.limit.min(1 << (8 * ids.values.width - 1));
                }
            }
            PartitionBy::Hash(keys) => match keys.columns() {
                [key] if hash::is_hashed_as_integer(&key.data_type) => {
                    read(key)?;
                    ids.source = Source::Hash;
                }
                keys => {
                    let hashed =
                        hash::partition_ids(stream, keys, batch.num_rows(), ids.partitions)?;
                    ids.values = Integers::of(stream, &hashed, size_of::<u16>());
                }
            },
            PartitionBy::RoundRobin { first } => {
                (ids.source, ids.first_turn) = (Source::RoundRobin, (first % count) as u32);
            }
        }
        Ok(Self {
            stream,
            ids,
            results,
        })
    }

    /// Counts for each pass in turn and calls `move_rows`, which must move the ids if it gets them.
    fn for_each_pass(
        &self,
        mut move_rows: impl FnMut(&Pass, Option<Slots>) -> Result<()>,
    ) -> Result<()> {
        let (stream, partitions) = (self.stream, self.ids.partitions.value);
        let bits = partitions.next_power_of_two().ilog2();
        let sizes = self.ids.error.offset(1).cast();
        // SAFETY: the ids have their rows, and no pass has more digits than `results` has sizes.
        let count =
            |ids, bits: Range<u32>, kept| unsafe { Pass::count(stream, ids, bits, sizes, kept) };
        if partitions <= RADIX || self.ids.is_wide {
            return move_rows(&count(self.ids, 0..bits, Ptr::NULL)?, None);
        }
        let mut kept = stream.alloc(self.ids.rows as usize * size_of::<u16>())?;
        let low = count(self.ids, 0..bits / 2, stream.ptr(&kept))?;
        move_rows(&low, Some(values::<u16>(&mut kept)))?;
        let moved = Ids {
            source: Source::Ids,
            values: Integers::of(stream, &kept, size_of::<u16>()),
            validity: Bits::ALL,
            limit: MOST_PARTITIONS as u32,
            ..self.ids
        };
        let high = count(moved, bits / 2..bits, Ptr::NULL)?;
        move_rows(&high, Some(values::<u16>(&mut kept)))?;
        // SAFETY: `results` has a size for each partition.
        unsafe { pass::count_sorted(stream, &kept, partitions, sizes) }
    }

    /// Waits for the passes, and returns where each partition starts and the last one ends.
    fn offsets(&self) -> Result<Vec<usize>> {
        let partitions = self.ids.partitions.value as usize;
        let results = self.stream.read::<u32>(&self.results)?;
        let error = u64::from(results[0]) | u64::from(results[1]) << 32;
        if let Some(Report { item: row, code }) = Report::from_word(error) {
            return match BadId::try_from(code) {
                Ok(BadId::Null) => exec_err!("The partition id of row {row} is null"),
                _ => exec_err!("The partition id of row {row} is not within 0..{partitions}"),
            };
        }
        let mut end = 0;
        let sizes = [0].iter().chain(&results[2..][..partitions]);
        let offsets = sizes.map(|size| {
            end += *size as usize;
            end
        });
        Ok(offsets.collect())
    }
}
