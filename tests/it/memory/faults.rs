//! A driver that fails, which is only ever the emulator.

use std::sync::Arc;

use datafusion::physical_plan::collect;
use datafusion::prelude::SessionContext;
use itertools::Itertools;
use libloading::Library;

use super::{assert_all_freed, set_limit};
use crate::gpu;
use crate::operators::{Both, total};
use crate::sql::support::*;

mod alone {
    alone!(Emulated:
        each_call_of_a_query_may_fail,
        each_call_of_a_query_may_lack_memory,
        calls_of_a_query_that_spills_may_fail,
        after_a_lost_context_auto_goes_on_on_the_host,
        a_card_that_another_program_fills_fails_no_query,
    );
}

/// The driver's numbers.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
enum Fault {
    InvalidValue = 1,
    OutOfMemory = 2,
    IllegalAddress = 700,
}

struct Emulator(Library);

impl Emulator {
    fn open() -> Self {
        assert!(gpu::is_emulated());
        // SAFETY: the emulator is open already.
        Self(unsafe { Library::new("libcuda.so") }.unwrap())
    }

    /// Makes the allocation, copy or launch that is `calls` from now fail, or none if that is zero.
    /// Returns how many were left before the previous fault.
    fn fail_after(&self, calls: usize, fault: Fault) -> usize {
        type Function = extern "C" fn(usize, Fault) -> usize;
        // SAFETY: the signature is driver.cpp's.
        unsafe { self.0.get::<Function>("emulator_fail_after") }.unwrap()(calls, fault)
    }

    fn leave_free(&self, bytes: usize) {
        // SAFETY: the signature is driver.cpp's.
        unsafe { self.0.get::<extern "C" fn(usize)>("emulator_leave_free") }.unwrap()(bytes)
    }

    /// The allocations and pinned blocks that are alive.
    fn blocks(&self) -> usize {
        // SAFETY: the signature is driver.cpp's.
        unsafe { self.0.get::<extern "C" fn() -> usize>("emulator_blocks") }.unwrap()()
    }
}

/// How many allocations, copies and launches `work` makes.
pub async fn calls_of(work: impl AsyncFnOnce()) -> usize {
    let emulator = Emulator::open();
    emulator.fail_after(usize::MAX, Fault::InvalidValue);
    work().await;
    usize::MAX - emulator.fail_after(0, Fault::InvalidValue)
}

/// It has a scan, a filter, a join, an aggregate, a sort, an upload and a download of strings.
const QUERY: &str =
    "select l.text, sum(r.id) from l join r using (id) where l.id > 1 group by 1 order by 1";

async fn tables(rows: i64) -> (SessionContext, Folder) {
    let text = (0..rows).map(|row| format!("{row:>20}"));
    let text = Arc::new(arrow::array::StringArray::from_iter_values(text));
    let table = batch([("id", integers(0..rows)), ("text", text)]);
    let (ctx, folder) = (Side::Device.session(), Folder::of(&table, defaults()));
    (ctx.register_parquet("l", folder.path(""), Default::default())
        .await)
        .unwrap();
    ctx.register_batch("r", table).unwrap();
    for option in [
        "gpu.verify = false",
        "gpu.cache_size = 'auto'",
        "datafusion.execution.target_partitions = 1",
    ] {
        run(&ctx, &format!("set {option}")).await;
    }
    (ctx, folder)
}

/// Fails every `step`th call of [`QUERY`] in turn, and returns how many runs failed with it.
/// One session plans it, and the other runs it.
async fn fail_calls(
    [planner, ctx]: [&SessionContext; 2],
    rows: i64,
    step: usize,
    fault: Fault,
) -> usize {
    let try_query = async || {
        let plan = planner.sql(QUERY).await?.create_physical_plan().await?;
        collect(plan, ctx.task_ctx())
            .await
            .map(|batches| self::rows(&batches))
    };
    let (emulator, device) = (Emulator::open(), gpu::device());
    let expected = (2..rows)
        .map(|row| format!("{row:>20},{row}"))
        .collect_vec();
    let (mut failed, mut survived) = (0, 0);
    for call in (1..).step_by(step) {
        // So that pinning is among the calls, and all that is left is a leak.
        device.clear_cache();
        device.release_idle_memory().unwrap();
        emulator.fail_after(call, fault);
        let outcome = try_query().await;
        assert_all_freed(&device, ctx).await;
        if emulator.fail_after(0, fault) > 0 {
            assert_eq!(outcome.unwrap(), expected);
            break;
        }
        match outcome {
            Ok(rows) => {
                assert_eq!(rows, expected, "call {call}");
                survived += 1;
            }
            Err(error) => {
                assert_mentions(&error.to_string(), &["The GPU failed to", "CUDA_ERROR_"]);
                assert_eq!(try_query().await.unwrap(), expected, "after call {call}");
                failed += 1;
            }
        }
    }
    println!("{failed} runs failed, and {survived} gave the right rows");
    assert!(failed + survived > 10);
    let blocks = || {
        device.clear_cache();
        device.release_idle_memory().unwrap();
        emulator.blocks()
    };
    super::eventually(blocks, |blocks| *blocks == 0).await;
    failed
}

async fn each_call_of_a_query_may_fail() {
    let (ctx, _folder) = tables(5).await;
    fail_calls([&ctx; 2], 5, 1, Fault::InvalidValue).await;
}

async fn each_call_of_a_query_may_lack_memory() {
    let (ctx, _folder) = tables(5).await;
    // `auto` would not plan so small a query for the device, but may run it.
    let auto = Side::Device.session();
    run(&auto, "set gpu.mode = auto").await;
    run(&auto, "set gpu.cache_size = 'auto'").await;
    run(&auto, "set gpu.verify = false").await;
    assert_eq!(fail_calls([&ctx, &auto], 5, 1, Fault::OutOfMemory).await, 0);
}

async fn calls_of_a_query_that_spills_may_fail() {
    let (ctx, _folder) = tables(300).await;
    set_limit(&ctx, 32 << 10).await;
    assert!(total(run(&ctx, QUERY).await.plan.as_ref(), "turns") > 1);
    // Such a query makes thousands of calls.
    let step = std::env::var("FAULT_STEP").map_or(199, |step| step.parse().unwrap());
    fail_calls([&ctx; 2], 300, step, Fault::InvalidValue).await;
}

async fn after_a_lost_context_auto_goes_on_on_the_host() {
    let (both, emulator) = (Both::new(20, 100).await, Emulator::open());
    let sqls = [
        "select s, sum(n) from t group by s",
        "select n + 1 from t where k > 0 order by 1",
    ];
    let mut planned = Vec::new();
    for sql in sqls {
        planned.push(both.on_device(sql).await);
    }
    let device = gpu::device();

    emulator.fail_after(30, Fault::IllegalAddress);
    let touched = error(&both.ours, sqls[0]).await;
    assert_mentions(&touched, &["The GPU failed to", "ILLEGAL_ADDRESS"]);
    assert_mentions(
        &error(&both.ours, sqls[0]).await,
        &["force", "context is lost"],
    );
    assert_all_freed(&device, &both.ours).await;

    run(&both.ours, "set gpu.mode = auto").await;
    for (sql, before) in sqls.into_iter().zip(planned) {
        assert_mentions(&both.same_rows(sql).await.explain(), &["context is lost"]);
        let again = collect(Arc::clone(&before.plan), both.ours.task_ctx()).await;
        let (again, before) = (rows(&again.unwrap()), before.rows());
        assert!(again.iter().sorted().eq(before.iter().sorted()), "{sql}");
    }
}

async fn a_card_that_another_program_fills_fails_no_query() {
    let (both, emulator) = (Both::new(21, 200).await, Emulator::open());
    let sql = "select l.phrase, count(*) from t l join t r using (id) group by 1 order by 1";
    let device = gpu::device();
    for free in [32 << 10, 0] {
        device.clear_cache();
        device.release_idle_memory().unwrap();
        emulator.leave_free(free);
        both.same_rows(sql).await;
        assert!(device.memory_limit() <= free);
    }
    emulator.leave_free(1 << 30);
    let ran = both.on_device(sql).await;
    assert_eq!(total(ran.plan.as_ref(), "turns"), 0);
}
