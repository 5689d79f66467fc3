//! The physical rules: which statistics the planner may believe, what moves to the device, and why
//! something does not.

mod cost;
mod device;
mod lift;
mod lower;
mod node;
mod placement;
mod regroup;
mod statistics;
mod top;

pub use self::device::GpuPlanRule;
pub use self::placement::{check_forced_device, place_scan};
pub use self::statistics::{ProvenStatisticsRule, without_unproven_bounds};
#[cfg(feature = "distributed")]
pub(crate) use self::{lower::only_moves_rows, node::files_of, placement::place_plan};
