//! Decides what `gpu.mode` puts on the device.
//!
//! `auto` asks the cheapest questions first, so that a small query never wakes the driver. The cost
//! of first use is weighed once, against what the whole query saves.

use std::collections::BTreeMap;

use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Result, not_impl_err, plan_datafusion_err};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::cost::{
    COMPILING_SECONDS, MostSaved, Work, pruned_saving, saving, scan_saving, starting_seconds,
};
use super::lower::lower;
use super::node::{Plan, files_of, holds_rows};
use crate::device::{Device, Module};
use crate::exec::{GpuScanExec, MODULES, Placement, modules_of};
use crate::options::{GpuMode, GpuOptions};
use crate::scan::Scan;

const TOO_SMALL: &str = "too little is read for the GPU to be faster";
const ONLY_DECODING: &str = "decoding alone would not be faster on the GPU";
const TOO_SMALL_TO_START: &str = "too little is read to pay for starting the GPU";
const TOO_SMALL_TO_COMPILE: &str = "too little is read to pay for compiling the query's kernels";
const TOO_LITTLE_MEMORY: &str = "too little of the GPU's memory is free or allowed";
const NO_COLUMNS: &str = "no column is read";

/// The most rows that `auto` sends from a host operator to a device one.
const MOST_UPLOADED_ROWS: usize = 1 << 20;
/// With less, batches are so small and spill so often that the host is faster.
const LEAST_MEMORY: usize = 256 << 20;

/// Fails if `gpu.mode` is `force` and there is no device to force.
pub fn check_forced_device(options: &GpuOptions) -> Result<()> {
    if options.mode != GpuMode::Force {
        return Ok(());
    }
    Device::probe(options.device)
        .map_err(|why| plan_datafusion_err!("gpu.mode is force, but {why}"))
}

/// Where to decode `scan`, in a session that has no rule for whole plans.
pub fn place_scan(scan: &Scan, options: &GpuOptions) -> Result<Placement> {
    check_forced_device(options)?;
    if let Some(missing) = Device::known_missing(options.device) {
        return Ok(Placement::Host(missing));
    }
    let placement = Policy::new(options).place(scan, Above::default());
    Ok(match placement {
        Placement::Device(ordinal) if options.mode == GpuMode::Auto => {
            if !Device::is_warm(ordinal)
                && pruned_saving(scan, Work::Decoding, None) <= starting_seconds()
            {
                warm(ordinal, Vec::new);
                return Ok(Placement::Host(TOO_SMALL_TO_START.into()));
            }
            Device::probe(ordinal).map_or_else(Placement::Host, |()| placement)
        }
        other => other,
    })
}

/// `plan` with our nodes in it.
pub(crate) fn place_plan(plan: Plan, options: &GpuOptions) -> Result<Plan> {
    let on_device = || {
        let policy = Policy::new(options);
        lower(&plan, &policy)?.finish(&policy)
    };
    let on_host = |reason: &str| GpuScanExec::all_on_host(plan.clone(), reason);
    let has_scan = plan.exists(|node| Ok(files_of(node).is_some_and(Scan::can_read)))?;
    let ordinal = options.device;
    if options.mode == GpuMode::Force {
        // Statements such as SHOW must work without a device, and so must the way back to `auto`.
        return match check_forced_device(options) {
            Ok(()) => on_device(),
            Err(error) if has_scan => Err(error),
            Err(_) => Ok(plan),
        };
    }
    if !has_scan {
        return Ok(plan);
    }
    if let Some(missing) = Device::known_missing(ordinal) {
        return on_host(&missing);
    }
    let mut most_saved = MostSaved::by(&plan);
    if !most_saved.exceeds(0.0) {
        return on_host(TOO_SMALL);
    }
    let starting = (!Device::is_warm(ordinal)).then(starting_seconds);
    if starting.is_some_and(|starting| !most_saved.exceeds(starting)) {
        warm(ordinal, || {
            on_device()
                .map(|plan| modules_of(plan.as_ref()))
                .unwrap_or_default()
        });
        return on_host(TOO_SMALL_TO_START);
    }
    if let Err(missing) = Device::probe(ordinal) {
        return on_host(&missing);
    }
    let placed = on_device()?;
    let (saved, modules) = (saving(&placed), modules_of(placed.as_ref()));
    if saved <= 0.0 {
        return Ok(placed);
    }
    if starting.is_some_and(|starting| saved <= starting) {
        warm(ordinal, || modules);
        return on_host(TOO_SMALL_TO_START);
    }
    // There is a usable card, but another program may hold all of it.
    let device = Device::get_blocking(ordinal);
    match device.and_then(|device| Ok((device.memory_within_reach()?, device))) {
        Ok((free, _)) if free.min(options.memory_limit.unwrap_or(free)) < LEAST_MEMORY => {
            on_host(TOO_LITTLE_MEMORY)
        }
        Ok((_, device))
            if starting.is_none()
                && !device.has_loaded(&modules)
                && (saved <= COMPILING_SECONDS || !most_saved.exceeds(COMPILING_SECONDS)) =>
        {
            warm(ordinal, || modules);
            on_host(TOO_SMALL_TO_COMPILE)
        }
        Ok(_) => Ok(placed),
        Err(error) => on_host(&error.strip_backtrace()),
    }
}

/// Starts the device and loads `modules` in the background, for a query that only that held back.
///
/// A runtime that shuts down waits for this. So that a program with one query does not, the device
/// is started only when a second is held back.
fn warm(ordinal: usize, modules: impl FnOnce() -> Vec<&'static Module>) {
    #[derive(PartialEq)]
    enum Warming {
        Wanted,
        /// Or failed, and not to be tried again.
        Running,
    }
    static WARMING: Mutex<BTreeMap<usize, Warming>> = Mutex::new(BTreeMap::new());
    let Ok(runtime) = Handle::try_current() else {
        return;
    };
    {
        let mut warming = WARMING.lock();
        let is_first = !warming.contains_key(&ordinal) && !Device::is_warm(ordinal);
        let next = if is_first {
            Warming::Wanted
        } else {
            Warming::Running
        };
        if warming.insert(ordinal, next) == Some(Warming::Running) || is_first {
            return;
        }
    }
    let modules = [MODULES, &modules()].concat();
    runtime.spawn_blocking(move || {
        match Device::get_blocking(ordinal).and_then(|device| device.load_modules(&modules)) {
            Ok(()) => drop(WARMING.lock().insert(ordinal, Warming::Wanted)),
            Err(error) => log::debug!("The GPU was not warmed: {error}"),
        }
    });
}

/// What the host does with a scan's rows.
#[derive(Clone, Copy, Default)]
pub(super) struct Above<'a> {
    /// Why the nearest node has no counterpart.
    pub(super) obstacle: Option<&'a str>,
    /// Whether it may want only the first of them.
    pub(super) stops_early: bool,
}

/// What may go on a device that is taken to be warm.
pub(super) struct Policy<'a> {
    options: &'a GpuOptions,
}

impl<'a> Policy<'a> {
    fn new(options: &'a GpuOptions) -> Self {
        Self { options }
    }

    pub(super) fn mode(&self) -> GpuMode {
        self.options.mode
    }

    pub(super) fn is_forced(&self) -> bool {
        self.mode() == GpuMode::Force
    }

    pub(super) fn ordinal(&self) -> usize {
        self.options.device
    }

    /// Whether to run a subtree on the device, given that its rows then go to the host.
    pub(super) fn pays(&self, subtree: &Plan, above: Above) -> bool {
        let may_be_wasted =
            above.stops_early && !subtree.exists(|node| Ok(holds_rows(node))).unwrap_or(false);
        self.is_forced() || saving(subtree) > 0.0 && !may_be_wasted
    }

    /// Where to decode a scan whose rows go to the host.
    pub(super) fn place(&self, scan: &Scan, above: Above) -> Placement {
        let pays = |work| scan_saving(scan, work) > 0.0;
        Placement::Host(match above.obstacle {
            _ if scan.file_columns().is_empty() => NO_COLUMNS.into(),
            _ if self.is_forced() || pays(Work::Decoding) && !above.stops_early => {
                return Placement::Device(self.ordinal());
            }
            _ if !pays(Work::Querying) => TOO_SMALL.into(),
            Some(obstacle) => format!("{ONLY_DECODING}; {obstacle}"),
            None => ONLY_DECODING.into(),
        })
    }

    /// Fails unless a host input of so many rows may be uploaded.
    pub(super) fn check_upload(&self, rows: Option<usize>) -> Result<()> {
        match self.is_forced() || rows.is_some_and(|rows| rows <= MOST_UPLOADED_ROWS) {
            true => Ok(()),
            false => not_impl_err!("an input on the host may be too large to send"),
        }
    }
}
