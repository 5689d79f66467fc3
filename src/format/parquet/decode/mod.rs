//! Decodes Parquet on the device.
//!
//! ```text
//! host     locate ──► fetch ──► plan                         outputs
//!                       │         │                          ▲     │
//! device                └─► decompress ─► open ─► count ─► scan    └─► expand, build parents
//!                                          └─► find strings, undo deltas ──┘
//! ```

mod columns;
mod fetch;
mod header;
mod locate;
mod on_host;
mod outputs;
mod passes;
mod plan;
mod size;
mod tables;

pub use fetch::{Fetched, Piece};
pub use header::PageClaims;
pub use locate::{LocatedSelection, OpenSelection};
pub(crate) use passes::{DELTA, EXPAND, LEVELS, OPEN, TEXT};
pub use size::size;
