//! The launches that turn fetched pages into arrays. Each is one launch over all the pages of all the
//! columns, and the host waits twice: for the arrays' sizes, and for the end.

use std::ops::Range;

use arrow::buffer::ScalarBuffer;
use datafusion::common::{Result, exec_datafusion_err, internal_err, resources_err};

use super::fetch::Fetched;
use super::outputs;
use super::plan::{Places, Plan};
use super::tables::*;
use crate::array::DeviceBatch;
use crate::compute::codec;
use crate::device::{DeviceBuffer, Grid, Header, Kernel, Module, Ptr, Report, Stream, source};
use crate::format::VIEWS_HEADER;

const HEADERS: &[Header] = &[
    TABLES,
    source!("batch.cuh"),
    source!("runs.cuh"),
    source!("convert.cuh"),
    VIEWS_HEADER,
];
pub(crate) static OPEN: Module = Module {
    source: source!("open.cu"),
    headers: HEADERS,
};
pub(crate) static LEVELS: Module = Module {
    source: source!("levels.cu"),
    headers: HEADERS,
};
pub(crate) static TEXT: Module = Module {
    source: source!("text.cu"),
    headers: HEADERS,
};
pub(crate) static DELTA: Module = Module {
    source: source!("delta.cu"),
    headers: HEADERS,
};
pub(crate) static EXPAND: Module = Module {
    source: source!("expand.cu"),
    headers: HEADERS,
};

/// The 64-bit words in front of the totals.
const CODEC_ERROR: usize = 0;
const ERROR: usize = 1;
const REBUILT_SIZE: usize = 2;
const STATUS_BYTES: usize = 32;

impl Fetched {
    /// One batch for each piece. Where they would take more than `most_bytes`, the error is
    /// `ResourcesExhausted`, and fewer rows may do.
    pub fn decode(&self, stream: &Stream, most_bytes: usize) -> Result<Vec<DeviceBatch>> {
        let mut passes = Passes::prepare(stream, self)?;
        passes.index_and_count()?;
        let status = passes.check(passes.status.len())?;
        let (rebuilt_size, totals) = (status[REBUILT_SIZE] as usize, status.into_inner());
        let totals = &totals.typed_data()[STATUS_BYTES / 4..];
        if rebuilt_size > most_bytes {
            return resources_err!("a batch has {rebuilt_size} bytes of strings");
        }
        let batches = passes.expand(totals, rebuilt_size)?;
        passes.check(STATUS_BYTES)?;
        Ok(batches)
    }
}

struct Passes<'a> {
    stream: &'a Stream<'a>,
    fetched: &'a Fetched,
    plan: Plan,
    batch: Batch,
    text: DeviceBuffer,
    status: DeviceBuffer,
}

impl<'a> Passes<'a> {
    /// Allocates what the first passes need, and enqueues the decompression.
    fn prepare(stream: &'a Stream, fetched: &'a Fetched) -> Result<Self> {
        let mut plan = Plan::try_new(fetched)?;
        let counters = SLOTS + u32::from(plan.deepest) + 1;
        let (data_tiles, text_tiles) = (plan.data_tiles as usize, plan.text_tiles as usize);
        let (pages, leaves) = (plan.pages.len(), plan.leaves.len());
        let all_tiles = data_tiles + plan.dictionary_tiles as usize;
        let mut reserve = |count: usize, each: usize| plan.scratch.reserve(count * each);
        let open_pages = reserve(pages, size_of::<OpenPage>());
        let tiles = reserve(all_tiles, size_of::<TileIndex>());
        let masks = reserve(data_tiles * 32, size_of::<Masks>());
        let counts = reserve(data_tiles * counters as usize, 4);
        let text_index = reserve(text_tiles, size_of::<TextTile>());
        let text_marks = reserve(text_tiles, TEXT_TILE as usize / 8);
        let status = reserve(
            1,
            STATUS_BYTES + (leaves * counters as usize).next_multiple_of(2) * 4,
        );

        let (scratch, text) = (
            stream.alloc(plan.scratch.size())?,
            stream.alloc(plan.text.size())?,
        );
        let start = stream.ptr::<u8>(&scratch);
        let at = |place: Range<usize>| start.offset(place.start);
        let words = at(status.clone()).cast::<u64>();
        let status = scratch.slice(status);
        stream.set(&status, 0)?;
        let compressed = plan.place(&Places {
            input: stream.ptr(&fetched.input),
            text: stream.ptr(&text),
            scratch: start,
            bounds: stream.table(&plan.bounds)?,
            slot_levels: stream.table(&plan.slot_levels)?,
        });

        let mut modules = vec![&OPEN, &LEVELS, &TEXT, &EXPAND];
        modules.extend(compressed.iter().flat_map(|(codec, _)| codec.modules()));
        stream.device().load_modules(&modules)?;
        for (codec, pages) in &compressed {
            // SAFETY: each page is read from the input and written to the room reserved for it.
            unsafe { codec::decompress(stream, *codec, pages, words.offset(CODEC_ERROR)) }?;
        }
        let batch = Batch {
            leaves: stream.table(&plan.leaves)?,
            pages: stream.table(&plan.pages)?,
            open_pages: at(open_pages).cast(),
            tiles: at(tiles).cast(),
            masks: at(masks).cast(),
            counts: at(counts).cast(),
            totals: words.cast::<u8>().offset(STATUS_BYTES).cast(),
            text_tiles: at(text_index).cast(),
            text_marks: at(text_marks).cast(),
            outputs: Ptr::NULL,
            windows: Ptr::NULL,
            rebuilt: Ptr::NULL,
            rebuilt_size: words.offset(REBUILT_SIZE).cast(),
            error: words.offset(ERROR),
            page_count: pages as u32,
            data_tiles: plan.data_tiles,
            first_tile: 0,
            end_tile: plan.data_tiles,
            text_tile_count: plan.text_tiles,
            counters,
            window_count: 0,
            knows_rows: false,
        };
        Ok(Self {
            stream,
            fetched,
            plan,
            batch,
            text,
            status,
        })
    }

    fn launch(&self, kernel: Kernel, grid: Grid) -> Result<()> {
        // SAFETY: every kernel takes a `Batch`. The plan reserved what each page's size and entries
        // call for, and the kernels check all that they read from a page against those.
        unsafe { self.stream.launch(kernel, grid, self.batch) }
    }

    fn launch_on_tiles(&self, kernel: Kernel) -> Result<()> {
        let tiles = self.batch.end_tile - self.batch.first_tile;
        self.launch(kernel, Grid::warps(tiles as usize, TILE_THREADS))
    }

    fn count(&self) -> Result<()> {
        self.launch_on_tiles(LEVELS.kernel("count_tiles"))?;
        let scans = self.plan.leaves.len() * self.batch.counters as usize;
        let most_tiles = self
            .plan
            .leaves
            .iter()
            .map(|leaf| leaf.tiles)
            .max()
            .unwrap_or(0);
        let threads = most_tiles.next_multiple_of(32).clamp(32, SCAN_THREADS);
        self.launch(LEVELS.kernel("scan_counts"), Grid::new(scans, threads))
    }

    fn index_and_count(&mut self) -> Result<()> {
        let (plan, pages) = (&self.plan, self.plan.pages.len());
        self.launch(OPEN.kernel("open_pages"), Grid::new(pages, OPEN_THREADS))?;
        if [
            Encoding::Delta,
            Encoding::DeltaLength,
            Encoding::DeltaPrefix,
        ]
        .iter()
        .any(|e| plan.uses(*e))
        {
            self.launch(DELTA.kernel("undo_deltas"), Grid::new(pages, DELTA_THREADS))?;
        }
        self.count()?;
        if plan.selects_nested_rows {
            self.batch.knows_rows = true;
            self.count()?;
        }
        Ok(())
    }

    fn expand(&mut self, totals: &[u32], rebuilt_size: usize) -> Result<Vec<DeviceBatch>> {
        let stream = self.stream;
        // These need nothing from the host, and keep the device busy while it makes the arrays.
        if self.plan.text_tiles > 0 {
            let tiles = Grid::warps(self.plan.text_tiles as usize, TILE_THREADS);
            self.launch(TEXT.kernel("guess_strings"), tiles)?;
            self.launch(
                TEXT.kernel("stitch_strings"),
                Grid::warps(self.plan.pages.len(), TILE_THREADS),
            )?;
            self.launch(TEXT.kernel("list_strings"), tiles)?;
        }
        if self.plan.uses(Encoding::StreamSplit) {
            self.launch_on_tiles(DELTA.kernel("join_streams"))?;
        }
        let rebuilt = stream.alloc(rebuilt_size)?;
        self.batch.rebuilt = stream.ptr(&rebuilt);
        if rebuilt_size > 0 {
            let grid = Grid::new(self.plan.data_tiles as usize, TILE_THREADS);
            self.launch(DELTA.kernel("rebuild_strings"), grid)?;
        }

        let in_input = self.plan.has_text_in_input.then_some(&self.fetched.input);
        let text = windows([&self.text, &rebuilt].into_iter().chain(in_input));
        let table = text.iter().map(|text| Window {
            start: stream.ptr(text),
            size: text.len(),
        });
        self.batch.windows = stream.table(&table.collect::<Vec<_>>())?;
        self.batch.window_count = text.len() as u32;
        let data_tiles = self.plan.data_tiles;
        (self.batch.first_tile, self.batch.end_tile) =
            (data_tiles, data_tiles + self.plan.dictionary_tiles);
        self.launch_on_tiles(EXPAND.kernel("expand_tiles"))?;

        let counters = self.batch.counters as usize;
        let outputs = outputs::allocate(stream, &self.fetched.pieces, totals, counters, &text)?;
        self.batch.outputs = outputs.table;
        (self.batch.first_tile, self.batch.end_tile) = (0, data_tiles);
        self.launch_on_tiles(EXPAND.kernel("expand_tiles"))?;
        if outputs.has_parents {
            self.launch_on_tiles(LEVELS.kernel("build_parents"))?;
        }
        if outputs.checks_parents {
            self.launch_on_tiles(LEVELS.kernel("check_parents"))?;
        }
        Ok(outputs.batches)
    }

    /// Waits for the device, and returns the first `len` bytes of the status unless it has a fault.
    fn check(&self, len: usize) -> Result<ScalarBuffer<u64>> {
        let status = self.stream.read::<u64>(&self.status.slice(0..len))?;
        let [in_codec, in_page] = [CODEC_ERROR, ERROR].map(|word| Report::from_word(status[word]));
        let (page, error) = match (in_codec, in_page) {
            (None, None) => return Ok(status),
            (Some(report), _) => (
                report.item,
                exec_datafusion_err!("{}", codec::describe_fault(report.code)),
            ),
            (_, Some(report)) => match Fault::try_from(report.code) {
                Ok(fault @ Fault::TooMuchText) => return resources_err!("{}", fault.describe()),
                Ok(fault) => (report.item, exec_datafusion_err!("{}", fault.describe())),
                Err(code) => return internal_err!("unknown fault {code}"),
            },
        };
        let chunks = self.fetched.leaves.iter().flatten();
        let mut pages = chunks.flat_map(|chunk| chunk.pages.iter().map(move |page| (chunk, page)));
        Err(match pages.nth(page as usize) {
            Some((chunk, page)) => chunk.in_page(&self.fetched.pieces, page, error),
            None => error,
        })
    }
}

/// Slices of `buffers` such that any page's text lies in one, within the reach of a view.
fn windows<'a>(buffers: impl Iterator<Item = &'a DeviceBuffer>) -> Vec<DeviceBuffer> {
    let slices = buffers.flat_map(|buffer| {
        let starts = (0..buffer.len()).step_by(WINDOW_STRIDE);
        starts.map(|start| buffer.slice(start..buffer.len().min(start + 2 * WINDOW_STRIDE - 1)))
    });
    slices.collect()
}
