//! DataFusion's expressions, compiled at run time into one kernel.
//!
//! Literals are the kernel's arguments, so one shape compiles once and users' text never becomes
//! source. The kernel computes the ordinary cases. For an error, or a rare case, it names the row
//! and the host evaluates that, so errors are DataFusion's own.

mod automaton;
mod cast;
mod constants;
mod dates;
mod functions;
mod lists;
mod math;
mod operators;
mod place;
mod regex;
mod room;
mod strings;
mod words;
mod writer;

use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Schema};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{Column, binary, case, lit};
use datafusion::physical_plan::metrics::Count;
use itertools::{Itertools, izip};

use self::constants::Constants;
pub(crate) use self::place::Place;
use self::room::TextRoom;
use self::writer::Writer;
use super::FLOATS;
use super::column::{bitmap_bytes, row_count};
use super::concat::concat;
use super::dictionary::flatten;
use super::values::{self, Kind, ROW_THREADS, Values, flat_array, per_row, slot_bytes};
use crate::array::{DeviceArray, DeviceBatch};
use crate::device::{Arena, Header, Module, Ptr, Report, Stream, shared, source};

shared! {
    TABLES = "evaluate_tables.cuh" includes "values_tables.cuh";

    struct Input {
        values: Values,
        /// Where its buffers are among those that output strings point into.
        first_buffer: u32,
    }

    struct Output {
        slots: Ptr<u8>,
        validity: Ptr<u32>,
    }

    struct Room {
        needs: Ptr<u64>,
        is_short: Ptr<u64>,
        starts: Ptr<u64>,
        bytes: Ptr<u8>,
        times: u32,
        first_buffer: u32,
    }

    struct Evaluate {
        room: Room,
        inputs: Ptr<Input>,
        outputs: Ptr<Output>,
        constants: Ptr<u8>,
        fault: Ptr<u64>,
        rows: u32,
    }
}

static HEADERS: &[Header] = &values::headers_with!(
    TABLES,
    source!("evaluate.cuh"),
    source!("numbers.cuh"),
    source!("text.cuh"),
    source!("new_text.cuh"),
    source!("regex.cuh"),
    automaton::TABLES,
    source!("dates.cuh"),
    FLOATS,
);

/// What the host evaluates at a time.
const HOST_ROWS: usize = 8192;

/// Expressions over one schema, ready to be evaluated together.
pub struct Program {
    results: Vec<Origin>,
    types: Vec<DataType>,
    /// For those that have to be computed, if there are any.
    kernel: Option<Generated>,
}

/// The kernel's outputs, and the first row that it leaves to the host.
type Evaluated = (Vec<DeviceArray>, Option<Report>);

enum Origin {
    Stored(Place),
    /// The kernel's output of this number.
    Computed(usize),
}

struct Generated {
    exprs: Vec<Arc<dyn PhysicalExpr>>,
    /// Each result's type, and whether it can be null.
    outputs: Vec<(DataType, bool)>,
    /// The arrays that are read.
    inputs: Vec<Place>,
    constants: Constants,
    can_fault: bool,
    makes_text: bool,
    text: String,
    module: OnceLock<&'static Module>,
}

impl Program {
    /// Fails with `NotImplemented` if the device cannot evaluate one of `exprs`.
    pub fn try_new(exprs: Vec<Arc<dyn PhysicalExpr>>, schema: &Schema) -> Result<Self> {
        let types = exprs.iter().map(|e| e.data_type(schema)).try_collect()?;
        let mut computed = Vec::new();
        let origin = |expr: Arc<dyn PhysicalExpr>| match Place::of(expr.as_ref(), schema) {
            Some(place) => Origin::Stored(place),
            None => Origin::Computed(index_in(&mut computed, expr)),
        };
        Ok(Self {
            results: exprs.into_iter().map(origin).collect(),
            kernel: (!computed.is_empty())
                .then(|| Writer::kernel(computed, schema))
                .transpose()?,
            types,
        })
    }

    /// The type of each expression.
    pub(crate) fn types(&self) -> &[DataType] {
        &self.types
    }

    /// Whether some row could give an error.
    pub(crate) fn can_fail(&self) -> bool {
        self.kernel.as_ref().is_some_and(|kernel| kernel.can_fault)
    }

    /// The kernel's module, unless there is nothing to compute.
    pub fn module(&self) -> Option<&'static Module> {
        self.kernel.as_ref().map(Generated::module)
    }

    /// A column for each expression. `on_host` counts the batches that the host had to evaluate.
    pub(crate) fn evaluate(
        &self,
        stream: &Stream,
        batch: &DeviceBatch,
        on_host: &Count,
    ) -> Result<Vec<DeviceArray>> {
        let mut computed = Vec::new();
        if let Some(kernel) = &self.kernel {
            let fault;
            (computed, fault) = kernel.on_device(stream, batch)?;
            if let Some(Report { item: row, .. }) = fault {
                // The row alone first: on a whole batch, the host also evaluates unused values.
                kernel.on_host(stream, &batch.slice(row as usize, 1))?;
                on_host.add(1);
                computed = kernel.on_host(stream, batch)?;
            }
        }
        let column = |origin: &Origin| match origin {
            Origin::Stored(place) => flatten(stream, place.within(batch)?),
            Origin::Computed(index) => flatten(stream, &computed[*index]),
        };
        self.results.iter().map(column).collect()
    }
}

impl Generated {
    fn module(&self) -> &'static Module {
        (self.module).get_or_init(|| Module::generated("expressions.cu", &self.text, HEADERS))
    }

    fn on_device(&self, stream: &Stream, batch: &DeviceBatch) -> Result<Evaluated> {
        if !self.makes_text {
            return self.launch(stream, batch, None);
        }
        let mut room = TextRoom::empty(stream, batch.num_rows().div_ceil(ROW_THREADS as usize))?;
        loop {
            let evaluated = stream.scope(|| self.launch(stream, batch, Some(&room)))?;
            match room.enlarged(stream)? {
                Some(larger) => room = larger,
                None => return Ok(evaluated),
            }
        }
    }

    fn launch(
        &self,
        stream: &Stream,
        batch: &DeviceBatch,
        room: Option<&TextRoom>,
    ) -> Result<Evaluated> {
        let rows = batch.num_rows();
        // The error word goes along with the constants, as their first.
        let constants = self.constants.upload(stream, batch)?;
        let fault = constants.slice(0..size_of::<u64>());
        let mut text_buffers = vec![constants.clone()];
        let mut inputs = Vec::new();
        for place in &self.inputs {
            let column = &flatten(stream, place.within(batch)?)?;
            inputs.push(Input {
                values: Values::of_flat_or_list(stream, column)?,
                first_buffer: text_buffers.len() as u32,
            });
            text_buffers.extend(values::text_buffers(column));
        }
        let room = room.map_or(Room::NONE, |room| room.describe(stream, &mut text_buffers));

        let (mut arena, mut places) = (Arena::default(), Vec::new());
        for (data_type, is_nullable) in &self.outputs {
            let validity = is_nullable.then(|| arena.reserve(bitmap_bytes(rows)));
            places.push((arena.reserve(slot_bytes(data_type, rows)?), validity));
        }
        let memory = stream.alloc(arena.size())?;
        let (mut outputs, mut arrays) = (Vec::new(), Vec::new());
        for ((data_type, _), (slots, validity)) in izip!(&self.outputs, places) {
            let (slots, validity) = (memory.slice(slots), validity.map(|at| memory.slice(at)));
            outputs.push(Output {
                slots: stream.ptr(&slots),
                validity: validity.as_ref().map_or(Ptr::NULL, |bits| stream.ptr(bits)),
            });
            arrays.push(flat_array(data_type, rows, slots, validity, &text_buffers)?);
        }

        let job = Evaluate {
            room,
            inputs: stream.table(&inputs)?,
            outputs: stream.table(&outputs)?,
            constants: stream.ptr(&constants),
            fault: stream.ptr(&fault),
            rows: row_count(rows)?,
        };
        // SAFETY: the source was written for these inputs, constants and outputs, in this order.
        unsafe { stream.launch(self.module().kernel("evaluate"), per_row(rows), job) }?;
        let fault = match self.can_fault {
            true => Report::from_word(stream.read::<u64>(&fault)?[0]),
            false => None,
        };
        Ok((arrays, fault))
    }

    fn on_host(&self, stream: &Stream, batch: &DeviceBatch) -> Result<Vec<DeviceArray>> {
        let read = self
            .inputs
            .iter()
            .map(|place| place.column)
            .unique()
            .collect_vec();
        let exprs = self.exprs.iter().map(|expr| over_columns(expr, &read));
        let exprs: Vec<_> = exprs.try_collect()?;
        let mut results = Vec::new();
        for rows in batch.project(&read)?.download_on(stream, HOST_ROWS)? {
            let evaluate = |expr: &Arc<dyn PhysicalExpr>| -> Result<(&str, ArrayRef, bool)> {
                Ok(("", expr.evaluate(&rows)?.into_array(rows.num_rows())?, true))
            };
            let columns: Vec<_> = exprs.iter().map(evaluate).try_collect()?;
            let columns = RecordBatch::try_from_iter_with_nullable(columns)?;
            results.push(DeviceBatch::upload_on(stream, &columns)?);
        }
        Ok(concat(stream, &results[0].schema(), &results)?
            .columns()
            .to_vec())
    }
}

/// `expr` over only the `columns` of its input, among which are all that it reads.
fn over_columns(expr: &Arc<dyn PhysicalExpr>, columns: &[usize]) -> Result<Arc<dyn PhysicalExpr>> {
    let moved = Arc::clone(expr).transform_up(|expr| {
        let moved = expr.downcast_ref::<Column>().and_then(|column| {
            let index = columns.iter().position(|kept| *kept == column.index())?;
            Some(Column::new(column.name(), index))
        });
        Ok(match moved {
            Some(column) => Transformed::yes(Arc::new(column) as _),
            None => Transformed::no(expr),
        })
    });
    moved.data()
}

/// Where `item` is in `list`, at whose end it is put if it is new.
pub(crate) fn index_in<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    let known = list.iter().position(|known| *known == item);
    known.unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

/// `key` as grouping and joining take it, with -0.0 made 0.0.
pub(crate) fn as_key(
    key: &Arc<dyn PhysicalExpr>,
    schema: &Schema,
) -> Result<Arc<dyn PhysicalExpr>> {
    let (key, data_type) = (Arc::clone(key), key.data_type(schema)?);
    if Kind::of_comparable(&data_type)? != Kind::Float {
        return Ok(key);
    }
    let zero = lit(ScalarValue::new_zero(&data_type)?);
    let is_zero = binary(Arc::clone(&key), Operator::Eq, Arc::clone(&zero), schema)?;
    case(None, vec![(is_zero, zero)], Some(key))
}
