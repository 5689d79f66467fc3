//! The queries under a memory limit, and from many clients at once.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicIsize};
use std::time::{Duration, Instant};

use datafusion::common::exec_err;
use datafusion::common::runtime::JoinSet;
use datafusion::error::Result;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionContext;
use datafusion_cuda::Device;
use mimalloc::MiMalloc;
use rand::prelude::*;

use crate::queries::{self, Outcome, QUERIES};

/// The runtime gives idle memory back within half of this.
const SETTLING_TIME: Duration = Duration::from_secs(8);
/// What idle threads and the allocator's own tables may come to.
const HEAP_SLACK: isize = 8 << 20;

static IS_COUNTING: AtomicBool = AtomicBool::new(false);
static HEAP_BYTES: AtomicIsize = AtomicIsize::new(0);

/// The allocator, which on request counts the bytes in use. The process's size would not show them.
pub struct Allocator;

fn count(bytes: isize) {
    if IS_COUNTING.load(Relaxed) {
        HEAP_BYTES.fetch_add(bytes, Relaxed);
    }
}

// SAFETY: every call is passed on as it is.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { MiMalloc.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { MiMalloc.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { MiMalloc.realloc(start, layout, size) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller's promise.
        unsafe { MiMalloc.dealloc(start, layout) }
    }
}

/// Runs each query in `free`, and then in `ctx` under `limit`. Fails unless the results agree and
/// the driver's count stays within the limit.
pub async fn within(
    [free, ctx]: [SessionContext; 2],
    limit: &str,
    numbers: &[usize],
) -> Result<()> {
    let expected = run_each(&free, numbers).await?;
    ctx.state_ref()
        .write()
        .config_mut()
        .options_mut()
        .set("gpu.memory_limit", limit)?;
    // The first query brings the limit into force.
    queries::run(&ctx, QUERIES[numbers[0] - 1]).await?;
    let device = Device::get(0).await?;
    device.clear_cache();
    device.take_memory_use();

    println!(
        "query   no limit ms   limit ms   driver's peak MB   turns   to host MB   overflow MB   restarts"
    );
    let (mut times, mut peak) = ([Duration::ZERO; 2], 0);
    for (number, expected) in numbers.iter().zip(expected) {
        let outcome = queries::run(&ctx, QUERIES[number - 1]).await?;
        if !outcome.has_same_rows(&expected) {
            return exec_err!("query {number} gives another result under the limit");
        }
        let memory = device.take_memory_use();
        let total = |metric| {
            outcome
                .plan
                .iter()
                .map(|plan| total(plan, metric))
                .sum::<usize>()
        };
        println!(
            "{number:>5} {:>13} {:>10} {:>18} {:>7} {:>12} {:>13} {:>10}",
            expected.time.as_millis(),
            outcome.time.as_millis(),
            memory.reserved_peak >> 20,
            total("turns"),
            total("bytes_to_host") >> 20,
            memory.overflowed >> 20,
            total("restarts_on_host"),
        );
        times = [times[0] + expected.time, times[1] + outcome.time];
        peak = peak.max(memory.reserved_peak);
    }
    let [free, limited] = times.map(|time| time.as_millis());
    println!("  all {free:>13} {limited:>10} {:>18}\n", peak >> 20);
    println!("Every result is the same as without the limit.");
    match device.memory_limit() {
        limit if peak > limit => exec_err!("the driver counted {peak} bytes, over {limit}"),
        _ => Ok(()),
    }
}

async fn run_each(ctx: &SessionContext, numbers: &[usize]) -> Result<Vec<Outcome>> {
    let mut outcomes = Vec::new();
    for number in numbers {
        outcomes.push(queries::run(ctx, QUERIES[number - 1]).await?);
    }
    Ok(outcomes)
}

fn total(plan: &Arc<dyn ExecutionPlan>, metric: &str) -> usize {
    let own = plan.metrics().and_then(|all| all.sum_by_name(metric));
    let below = plan
        .children()
        .into_iter()
        .map(|child| total(child, metric));
    own.map_or(0, |own| own.as_usize()) + below.sum::<usize>()
}

/// Has `clients` run random queries in `ctx` for `time`, and cancel a third of them. Fails unless
/// every result is that of `oracle`, and all memory is given back afterwards.
pub async fn stress(
    [oracle, ctx]: [SessionContext; 2],
    clients: usize,
    time: Duration,
    numbers: &[usize],
) -> Result<()> {
    IS_COUNTING.store(true, Relaxed);
    let cases = numbers
        .iter()
        .copied()
        .zip(run_each(&oracle, numbers).await?);
    let cases: Arc<Vec<_>> = Arc::new(cases.collect());
    // Kernels and footers are kept for good.
    run_each(&ctx, numbers).await?;
    let device = Device::get(0).await?;
    let before = settled(&device, &ctx).await;

    let (mut tasks, end) = (JoinSet::new(), Instant::now() + time);
    for seed in 0..clients as u64 {
        tasks.spawn(client(ctx.clone(), Arc::clone(&cases), seed, end));
    }
    let (mut finished, mut cancelled) = (0, 0);
    for counts in tasks.join_all().await {
        let counts = counts?;
        (finished, cancelled) = (finished + counts.0, cancelled + counts.1);
    }
    let memory = device.take_memory_use();
    println!(
        "{finished} queries gave the right result, and {cancelled} were cancelled.\n\
         The driver's peak was {} MB of {} MB, and {} MB overflowed.",
        memory.reserved_peak >> 20,
        device.memory_limit() >> 20,
        memory.overflowed >> 20
    );

    let after = settled(&device, &ctx).await;
    println!("bytes of      device      pinned   DataFusion's pool        heap");
    for (name, [device, pinned, pool, heap]) in [("before", before), ("after", after)] {
        println!("{name:>8} {device:>11} {pinned:>11} {pool:>19} {heap:>11}");
    }
    match after[..3] == before[..3] && after[3] <= before[3] + HEAP_SLACK {
        true => Ok(()),
        false => exec_err!("memory was not given back"),
    }
}

/// Returns how many queries finished, and how many it cancelled.
async fn client(
    ctx: SessionContext,
    cases: Arc<Vec<(usize, Outcome)>>,
    seed: u64,
    end: Instant,
) -> Result<(u32, u32)> {
    let mut rng = StdRng::seed_from_u64(seed);
    let (mut finished, mut cancelled, mut usual) = (0, 0, Duration::from_millis(50));
    while Instant::now() < end {
        let (number, expected) = &cases[rng.random_range(0..cases.len())];
        let patience = match 3 * cancelled < finished + cancelled {
            true => usual.mul_f64(rng.random()),
            false => Duration::MAX,
        };
        match tokio::time::timeout(patience, queries::run(&ctx, QUERIES[number - 1])).await {
            Ok(outcome) => {
                let outcome = outcome?;
                if !outcome.has_same_rows(expected) {
                    return exec_err!("query {number} gave a wrong result");
                }
                (finished, usual) = (finished + 1, (usual + outcome.time) / 2);
            }
            Err(_) => cancelled += 1,
        }
    }
    Ok((finished, cancelled))
}

/// The device, pinned, reserved and heap bytes of the idle runtime, without its cache of columns.
async fn settled(device: &Device, ctx: &SessionContext) -> [isize; 4] {
    let start = Instant::now();
    loop {
        device.clear_cache();
        tokio::time::sleep(Duration::from_millis(100)).await;
        let memory = device.take_memory_use();
        if memory.reserved + memory.pinned == 0 || start.elapsed() > SETTLING_TIME {
            let reserved = ctx.runtime_env().memory_pool.reserved() + memory.on_host;
            let [device, pinned, pool] = [memory.reserved, memory.pinned, reserved].map(|n| n as _);
            return [device, pinned, pool, HEAP_BYTES.load(Relaxed)];
        }
    }
}
