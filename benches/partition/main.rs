//! Times partitioning and null masks on the GPU: `cargo bench --bench partition -- [CASE]...`.
//!
//! A case is `partition/BY/ROWS-COLUMNSxKIND/PARTITIONS`, and `/hot90` or `/hot100` if its ids are
//! skewed. `places/…` is the scatter map alone. `atomic/…` is the same work with an atomic for each
//! row, and `datafusion/…` is `BatchPartitioner` on one core.

mod atomic;
mod data;
mod exchange;
mod nulls;
#[path = "../support/mod.rs"]
mod support;

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::error::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::metrics::Time;
use datafusion::physical_plan::repartition::BatchPartitioner;
use datafusion_cuda::internals::{self, Stream};
use datafusion_cuda::{Device, DeviceBatch, PartitionBy};
use itertools::{Itertools, iproduct};

use data::Table;
use support::{Cases, median_ms, print_case};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const M: usize = 1_000_000;
const COUNTS: [usize; 5] = [2, 16, 256, 257, 4096];

fn tables() -> Vec<Table> {
    let sizes = [1, 1000, 100_000, M, 10 * M, 100 * M].map(|rows| (rows, 1, "int64"));
    let widths = [
        (100 * M, 4, "int64"),
        (10 * M, 2, "int64"),
        (10 * M, 10, "int64"),
    ];
    let strings = [(M, 2, "string128"), (M, 2, "string512")];
    let kinds = [
        "string8",
        "string128",
        "stringtail",
        "int32",
        "decimal",
        "nulls1",
        "nulls75",
        "nested",
    ];
    let all = itertools::chain!(sizes, widths, strings, kinds.map(|kind| (10 * M, 2, kind)));
    let table = |(rows, columns, kind)| Table {
        rows,
        columns,
        kind,
    };
    all.map(table).collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Map,
    Hash,
    Places,
}

struct Case {
    work: Work,
    count: usize,
    hot_percent: u64,
}

impl Case {
    fn all(table: &Table) -> impl Iterator<Item = Self> {
        let is_plain = (table.columns, table.kind) == (1, "int64");
        let is_large = table.rows >= 10 * M;
        iproduct!(COUNTS, [0, 90, 100], [Work::Map, Work::Hash, Work::Places])
            .filter(move |(_, hot, work)| *hot == 0 || (is_large && *work == Work::Map))
            .filter(move |(.., work)| is_plain || *work != Work::Places)
            .map(|(count, hot_percent, work)| Self {
                work,
                count,
                hot_percent,
            })
    }

    fn name(&self, table: &Table) -> String {
        let work = match self.work {
            Work::Map => "partition/map",
            Work::Hash => "partition/hash",
            Work::Places => "places/map",
        };
        match self.hot_percent {
            0 => format!("{work}/{table}/{}", self.count),
            hot => format!("{work}/{table}/{}/hot{hot}", self.count),
        }
    }

    /// The name of the case that is timed beside this one, if there is one.
    fn rival(&self, table: &Table) -> Option<String> {
        let rival = match self.work {
            Work::Hash if table.rows <= M => "datafusion",
            Work::Map | Work::Places if (table.columns, table.kind) == (1, "int64") => "atomic",
            _ => return None,
        };
        Some(format!("{rival}/{}", self.name(table)))
    }
}

fn main() -> Result<()> {
    let (wanted, device) = (Cases::from_arguments(), Device::get_blocking(0)?);
    let upload = |batch: &_| device.run_blocking(|stream| DeviceBatch::upload_on(stream, batch));
    for table in tables() {
        let rival = |case: &Case| case.rival(&table).filter(|name| wanted.wants(name));
        let is_wanted = |case: &Case| wanted.wants(&case.name(&table)) || rival(case).is_some();
        let cases = Case::all(&table).filter(is_wanted).collect_vec();
        if cases.is_empty() {
            continue;
        }
        let host = table.generate();
        let batch = upload(&host)?;
        for case in cases {
            let ids = (case.work != Work::Hash)
                .then(|| data::ids(table.rows, case.count, case.hot_percent));
            let by = match &ids {
                Some(ids) => PartitionBy::Ids(upload(ids)?),
                None => PartitionBy::Hash(batch.project(&[0])?),
            };
            let ours = |stream: &Stream| match case.work {
                Work::Places => {
                    internals::scatter_map(stream, &batch, &by, case.count).map(|map| map.places)
                }
                _ => internals::partition(stream, &batch, &by, case.count).map(|all| all.batch),
            };
            let ms = time(&device, ours);
            print_case(&case.name(&table), ms, memory(&device, table.rows, ours)?);
            match (rival(&case), &ids) {
                (Some(name), Some(ids)) => {
                    let values = (case.work == Work::Map).then_some(&host);
                    let input =
                        device.run_blocking(|stream| atomic::Input::upload(stream, ids, values))?;
                    let theirs = |stream: &Stream| input.partition(stream, case.count);
                    race(&name, || time(&device, ours), || time(&device, theirs));
                }
                (Some(name), None) => print_case(&name, on_host(&host, case.count), "one core"),
                (None, _) => {}
            }
        }
    }
    nulls::sweep(&device, &wanted)?;
    exchange::sweep(&wanted)
}

fn time<T>(device: &Arc<Device>, job: impl Fn(&Stream) -> Result<T>) -> f64 {
    median_ms(|| device.run_blocking(&job).expect("the case runs"))
}

/// The device memory that `job` takes beyond its input.
fn memory<T>(
    device: &Arc<Device>,
    rows: usize,
    job: impl Fn(&Stream) -> Result<T>,
) -> Result<String> {
    let before = device.take_memory_use().now;
    let _output = device.run_blocking(job)?;
    let after = device.take_memory_use();
    let scratch = (after.peak - after.now) as f64 / rows as f64;
    let peak = (after.peak - before) as f64 / 1e6;
    Ok(format!("peak {peak:.1} MB, scratch {scratch:.1} B/row"))
}

/// Prints the rival's time, and in how many of three alternating rounds it clearly won.
fn race(name: &str, ours: impl Fn() -> f64, theirs: impl Fn() -> f64) {
    let mut rounds = [(); 3].map(|()| (ours(), theirs()));
    let is_lost = |(ours, theirs): &&(f64, f64)| ours - theirs > (theirs * 0.05).max(0.005);
    let lost = rounds.iter().filter(is_lost).count();
    rounds.sort_by(|left, right| left.1.total_cmp(&right.1));
    print_case(name, rounds[1].1, format!("ahead in {lost} of 3 rounds"));
}

fn on_host(table: &RecordBatch, count: usize) -> f64 {
    const BATCH: usize = 8192;
    let key = Arc::new(Column::new("c0", 0));
    let mut partitioner = BatchPartitioner::new_hash_partitioner(vec![key], count, Time::new())
        .expect("a partitioner");
    median_ms(|| {
        for start in (0..table.num_rows()).step_by(BATCH) {
            let batch = table.slice(start, BATCH.min(table.num_rows() - start));
            partitioner
                .partition(batch, |_, _| Ok(()))
                .expect("the host partitions");
        }
    })
}
