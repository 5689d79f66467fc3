//! Queries across processes, on datafusion-distributed, which plans the stages and moves the rows.
//!
//! ```text
//! coordinator: DataFusion's plan ──► stages ──► channel: settings, packed scans ─┐
//!     ┌──────────────────────────────────────────────────────────────────────────┘
//!     └► worker: unpacked scans ──► whole aggregates ──► our nodes
//! ```

mod aggregates;
mod channel;
mod coordinator;
mod planner;
mod scans;
mod settings;
mod stand_in;
mod worker;

use std::sync::Arc;

use datafusion::physical_plan::ExecutionPlan;

pub use self::coordinator::WithWorkers;
pub use self::worker::serve_worker;

type Plan = Arc<dyn ExecutionPlan>;
