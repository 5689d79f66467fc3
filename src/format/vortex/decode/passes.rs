//! Plans a round, and launches its kernels.

use datafusion::common::{Result, exec_datafusion_err, resources_err};
use itertools::{Itertools, izip};
use vortex::dtype::PType;

use super::fetch::Fetched;
use super::node::Form;
use super::outputs::{Memory, Output, compact_lists, into_batch};
use super::plan::{Plan, Slice, Stage, TEXT_STAGE};
use super::segment::{node, primitive};
use super::tables::*;
use crate::array::DeviceBatch;
use crate::device::{DeviceBuffer, Grid, Header, Kernel, Module, Ptr, Report, Stream, source};
use crate::format::{OnDevice, VIEWS_HEADER};

const HEADERS: &[Header] = &[TABLES, source!("places.cuh"), VIEWS_HEADER];
pub(crate) static CASCADE: Module = Module {
    source: source!("cascade.cu"),
    headers: HEADERS,
};
pub(crate) static SYMBOLS: Module = Module {
    source: source!("symbols.cu"),
    headers: HEADERS,
};
static RUN_CASCADES: Kernel = CASCADE.kernel("run_cascades");
static MEASURE_STRINGS: Kernel = SYMBOLS.kernel("measure_strings");
static MAKE_VIEWS: Kernel = SYMBOLS.kernel("make_views");

const WARPS: u32 = THREADS / 32;
/// A view's offset has 31 bits.
const MOST_TEXT_BYTES: usize = i32::MAX as usize;

impl OnDevice for Fetched {
    fn bytes(&self) -> usize {
        self.input.len()
    }

    fn pages(&self) -> usize {
        self.segments.iter().map(|segments| segments.len()).sum()
    }

    fn decode(&self, stream: &Stream, most_bytes: usize) -> Result<Vec<DeviceBatch>> {
        let mut plan = Plan::default();
        let outputs: Vec<_> = (0..self.pieces.len())
            .map(|piece| self.plan_piece(&mut plan, piece))
            .try_collect()?;
        let lists = outputs.iter().flatten().map(Output::most_lists).max();
        let form = Form::Sequence { base: 0, step: 2 };
        let even_numbers = node(0, &primitive(PType::U32), lists.unwrap_or(0), form);
        let mut plan: Plan = plan;
        let (even_numbers, _) = plan.table(&even_numbers, size_of::<u32>())?;

        let mut passes = Passes::prepare(stream, self, plan, most_bytes)?;
        passes.run_cascades(0..TEXT_STAGE)?;
        let text = passes.make_views()?;
        passes.run_cascades(TEXT_STAGE..Stage::MAX)?;
        passes.check()?;

        let memory = Memory {
            output: passes.output,
            bitmaps: passes.bitmaps,
            text,
        };
        let assemble = |outputs: &Vec<Output>| {
            let arrays = outputs.iter().map(|output| output.assemble(&memory));
            arrays.collect_vec()
        };
        let mut columns = outputs.iter().map(assemble).collect_vec();
        let even_numbers =
            (passes.scratch).slice(even_numbers.values.offset as usize..passes.scratch.len());
        compact_lists(stream, columns.iter_mut().flatten(), &even_numbers)?;
        let batches = izip!(&self.pieces, columns).map(|(piece, columns)| {
            let selection = &piece.selection;
            into_batch(stream, selection.schema(), columns, selection.num_rows())
        });
        batches.collect()
    }
}

impl Fetched {
    fn plan_piece<'a>(&'a self, plan: &mut Plan<'a>, index: usize) -> Result<Vec<Output>> {
        let piece = &self.pieces[index];
        let (ranges, schema) = (piece.selection.file_ranges(), piece.selection.schema());
        let columns = izip!(
            piece.selection.leaves.iter(),
            schema.fields(),
            &piece.located.columns
        );
        let outputs = columns.map(|(column, field, node)| {
            plan.start_column(index, *column, &self.segments[index]);
            let slices = ranges.iter().cloned().map(|rows| Slice { node, rows });
            Output::plan(plan, field, slices.collect())
        });
        outputs.collect()
    }
}

struct Passes<'a> {
    stream: &'a Stream<'a>,
    fetched: &'a Fetched,
    plan: Plan<'a>,
    /// What is left of the round's share of device memory.
    spare_bytes: usize,
    scratch: DeviceBuffer,
    output: DeviceBuffer,
    bitmaps: DeviceBuffer,
    status: DeviceBuffer,
    spaces: Ptr<Ptr<u8>>,
    steps: Ptr<Step>,
}

impl<'a> Passes<'a> {
    fn prepare(
        stream: &'a Stream<'a>,
        fetched: &'a Fetched,
        mut plan: Plan<'a>,
        most_bytes: usize,
    ) -> Result<Self> {
        let status = plan.bitmaps.reserve(size_of::<Status>());
        let bytes = plan.scratch.size() + plan.output.size() + plan.bitmaps.size();
        if bytes > most_bytes.min(u32::MAX as usize) || fetched.input.len() > MOST_TEXT_BYTES {
            return resources_err!("The rows take {bytes} bytes on the GPU");
        }
        stream.device().load_modules(&[&CASCADE, &SYMBOLS])?;
        let scratch = stream.alloc(plan.scratch.size())?;
        let output = stream.alloc(plan.output.size())?;
        let bitmaps = stream.alloc_zeroed(plan.bitmaps.size())?;
        // In the order of `Space`.
        let spaces = [
            Ptr::NULL,
            stream.ptr(&fetched.input),
            stream.table(&plan.literals)?,
            stream.ptr(&scratch),
            stream.ptr(&output),
            stream.ptr(&bitmaps),
        ];
        Ok(Self {
            stream,
            fetched,
            spare_bytes: most_bytes - bytes,
            scratch,
            output,
            status: bitmaps.slice(status),
            bitmaps,
            spaces: stream.table(&spaces)?,
            steps: stream.table(&plan.steps)?,
            plan,
        })
    }

    fn run_cascades(&mut self, stages: std::ops::Range<Stage>) -> Result<()> {
        for (_, tasks) in self.plan.stages.range_mut(stages) {
            let warps = assign_workers(tasks.iter_mut().map(|it| &mut it.rows), CASCADE_TILE);
            let arguments = Cascades {
                spaces: self.spaces,
                status: self.stream.ptr(&self.status),
                steps: self.steps,
                tasks: self.stream.table(tasks)?,
                count: tasks.len() as u32,
            };
            // SAFETY: the parser held each buffer against its rows, the plan reserved each output,
            // and the kernel checks every index that it takes from data.
            unsafe { (self.stream).launch(RUN_CASCADES, Grid::warps(warps, THREADS), arguments) }?;
        }
        Ok(())
    }

    /// Returns the buffers that the views point into.
    fn make_views(&mut self) -> Result<Vec<DeviceBuffer>> {
        let (stream, tasks) = (self.stream, &mut self.plan.texts);
        if tasks.is_empty() {
            return Ok(Vec::new());
        }
        let blocks = assign_workers(tasks.iter_mut().map(|it| &mut it.rows), TEXT_TILE * WARPS);
        let grid = Grid::new(blocks, THREADS);
        let mut arguments = Texts {
            spaces: self.spaces,
            status: stream.ptr(&self.status),
            tasks: stream.table(tasks)?,
            starts: stream.ptr(&stream.alloc(blocks * WARPS as usize * size_of::<u32>())?),
            expanded: Ptr::NULL,
            count: tasks.len() as u32,
        };
        let has_symbols = |task: &TextTask| task.lengths.values.exists();
        let points_at_input = !tasks.iter().all(has_symbols);
        let mut bytes = 0;
        if tasks.iter().any(has_symbols) {
            // SAFETY: each task's offsets and lengths cover its rows.
            unsafe { stream.launch(MEASURE_STRINGS, grid, arguments) }?;
            bytes = self.check()?;
        }
        if bytes > self.spare_bytes.min(MOST_TEXT_BYTES) {
            return resources_err!("The strings take {bytes} bytes on the GPU");
        }
        let mut buffers = vec![stream.alloc(bytes)?];
        arguments.expanded = stream.ptr(&buffers[EXPANDED_BUFFER as usize]);
        // SAFETY: each tile's codes were found in bounds, and it writes only the room it claimed.
        unsafe { stream.launch(MAKE_VIEWS, grid, arguments) }?;
        buffers.extend(points_at_input.then(|| self.fetched.input.clone()));
        Ok(buffers)
    }

    /// Waits, and fails if a kernel found damage. Returns the size of the expanded strings.
    fn check(&self) -> Result<usize> {
        let status = self.stream.read::<u64>(&self.status)?;
        let Some(Report { item, code }) = Report::from_word(status[0]) else {
            return Ok(status[1] as usize);
        };
        let item = self.plan.items[item as usize];
        let cause = Fault::try_from(code).map_or("it is damaged", Fault::describe);
        let selection = &self.fetched.pieces[item.piece].selection;
        Err(selection.in_segment(item.column, item.segment, exec_datafusion_err!("{cause}")))
    }
}

/// Gives each task a warp or block for every `tile` rows, and returns how many those are.
fn assign_workers<'a>(tasks: impl Iterator<Item = &'a mut Rows>, tile: u32) -> usize {
    tasks.fold(0, |workers, rows| {
        rows.first_worker = workers as u32;
        workers + rows.count.div_ceil(tile) as usize
    })
}
