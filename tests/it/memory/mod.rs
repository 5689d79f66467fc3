//! Finite memory, many queries and a driver that fails.
//!
//! A limit, a fault and a count of what is held are all of the whole process, so each of these tests
//! runs in a process of its own.

/// Makes a test of each `async fn()`, which runs alone on the `Card` given.
macro_rules! alone {
    ($card:ident: $($test:ident),* $(,)?) => {
        $(#[test]
        fn $test() {
            let name = concat!(module_path!(), "::", stringify!($test));
            $crate::memory::alone(name, $crate::memory::Card::$card, super::$test);
        })*
    };
}

mod cache;
mod faults;
mod growth;
mod service;
mod spilling;

use std::process::Command;
use std::time::{Duration, Instant};

use datafusion::prelude::SessionContext;
use datafusion_cuda::Device;

use crate::gpu;
use crate::sql::support::run;

const IS_CHILD: &str = "TEST_RUNS_ALONE";

#[derive(PartialEq)]
enum Card {
    Any,
    /// Even where there is a real one, on which no fault may be injected.
    Emulated,
}

fn alone(path: &str, card: Card, test: impl AsyncFnOnce()) {
    if std::env::var_os(IS_CHILD).is_some() {
        gpu::is_emulated();
        return tokio::runtime::Runtime::new().unwrap().block_on(test());
    }
    let (_crate, name) = path.split_once("::").unwrap();
    let mut child = Command::new(std::env::current_exe().unwrap());
    child
        .args(["--exact", name, "--nocapture"])
        .env(IS_CHILD, "");
    if card == Card::Emulated {
        child.env(gpu::ALWAYS_EMULATE, "");
    }
    let output = child.output().unwrap();
    let [printed, errors] =
        [&output.stdout, &output.stderr].map(|all| String::from_utf8_lossy(all));
    print!("{printed}{errors}");
    assert!(output.status.success() && printed.contains("1 passed"));
}

async fn set_limit(ctx: &SessionContext, bytes: usize) {
    run(ctx, &format!("set gpu.memory_limit = {bytes}")).await;
}

/// Waits for `is_done`, for far longer than it should take.
async fn eventually<T: std::fmt::Debug>(state: impl Fn() -> T, is_done: impl Fn(&T) -> bool) {
    let start = Instant::now();
    while let state = state()
        && !is_done(&state)
    {
        assert!(start.elapsed() < Duration::from_secs(120), "{state:?}");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// Checks that the queries of `ctx` leave no reservation or file, and no buffer but the cache's.
async fn assert_all_freed(device: &Device, ctx: &SessionContext) {
    let runtime = ctx.runtime_env();
    let held = || {
        device.clear_cache();
        let memory = device.take_memory_use();
        let on_disk = runtime.disk_manager.used_disk_space() as usize;
        [
            memory.now,
            memory.on_host,
            runtime.memory_pool.reserved(),
            on_disk,
        ]
    };
    eventually(held, |held| *held == [0; 4]).await;
}
