//! Turns the exact states that reductions leave into the values that a query wants.

use arrow::datatypes::DataType;
use datafusion::common::{Result, exec_err, internal_err};
use itertools::Itertools;

use super::{FLOAT_SUM, FLOAT_SUMS};
use crate::array::DeviceArray;
use crate::compute::column::row_count;
use crate::compute::values::{self, Keys, flat_array, per_row, slot_bytes};
use crate::compute::{FLOATS, HOST_NAN};
use crate::device::{Kernel, Module, Ptr, Report, Stream, shared, source};

shared! {
    TABLES = "finish_tables.cuh" includes "values_tables.cuh";

    struct Finish {
        operands: Keys,
        results: Ptr<u8>,
        overflow: Ptr<u64>,
        /// The NaN that the host makes of infinities that cancel.
        invalid: u64,
        count: u32,
        /// What a variance's divisor is less than its count.
        correction: u32,
        /// The digits of an average, and how many more decimal places it has than its terms.
        precision: u32,
        more_places: u32,
    }
}

pub(crate) static MODULE: Module = Module {
    source: source!("finish.cu"),
    headers: &values::headers_with!(TABLES, super::TABLES, FLOAT_SUMS, FLOATS),
};
static ROUND_SUMS: Kernel = MODULE.kernel("round_sums");
static FIND_VARIANCES: Kernel = MODULE.kernel("find_variances");
static AVERAGE_DECIMALS: Kernel = MODULE.kernel("average_decimals");

/// A function of the results of some [`Reducer`](super::Reducer)s. It is null where the first is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Finisher {
    /// The double nearest to a `FloatSum`.
    Round,
    /// Of `FloatSum`, `Count`, `SquareHighs` and `SquareLows`. Of a sample of one, it is undefined.
    Variance { is_sample: bool },
    /// A decimal, of `Sum`, `Count` and, if the sum may have wrapped around, `SumOfHighs`.
    Average { precision: u8, scale: i8 },
}

impl Finisher {
    pub(crate) fn result_type(self) -> DataType {
        match self {
            Self::Average { precision, scale } => DataType::Decimal128(precision, scale),
            _ => DataType::Float64,
        }
    }

    pub(crate) fn apply(self, stream: &Stream, operands: &[DeviceArray]) -> Result<DeviceArray> {
        use DataType::{Decimal128, Int64};
        let (rows, data_type) = (operands[0].len, self.result_type());
        let results = stream.alloc(slot_bytes(&data_type, rows)?)?;
        let mut job = Finish {
            operands: Keys::of(stream, operands)?,
            results: stream.ptr(&results),
            overflow: Ptr::NULL,
            invalid: HOST_NAN,
            count: row_count(rows)?,
            correction: 0,
            precision: 0,
            more_places: 0,
        };
        let mut overflow = None;
        let types = operands.iter().map(DeviceArray::data_type).collect_vec();
        let kernel = match (self, &types[..]) {
            (Self::Round, [sum]) if **sum == FLOAT_SUM => Some(ROUND_SUMS),
            (Self::Variance { is_sample }, _)
                if types == [&FLOAT_SUM, &Int64, &FLOAT_SUM, &FLOAT_SUM] =>
            {
                job.correction = is_sample.into();
                Some(FIND_VARIANCES)
            }
            (
                Self::Average { precision, scale },
                [Decimal128(_, old), Int64] | [Decimal128(_, old), Int64, Decimal128(..)],
            ) => {
                (job.precision, job.more_places) = (precision.into(), scale.abs_diff(*old).into());
                if operands.len() == 3 {
                    job.overflow =
                        stream.ptr(overflow.insert(stream.alloc_zeroed(size_of::<u64>())?));
                }
                Some(AVERAGE_DECIMALS)
            }
            _ => None,
        };
        let Some(kernel) = kernel.filter(|_| operands.iter().all(|operand| operand.len == rows))
        else {
            return internal_err!("These columns cannot be finished");
        };
        // SAFETY: the operands have the kernel's types, and there is a result for each of their rows.
        unsafe { stream.launch(kernel, per_row(rows), job) }?;
        if let Some(word) = overflow
            && Report::from_word(stream.read::<u64>(&word)?[0]).is_some()
        {
            return exec_err!("Arithmetic Overflow in AvgAccumulator");
        }
        Ok(DeviceArray {
            validity: operands[0].validity.clone(),
            ..flat_array(&data_type, rows, results, None, &[])?
        })
    }
}
