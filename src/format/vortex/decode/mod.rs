//! Decodes Vortex on the device.
//!
//! ```text
//! host     locate, parse ──► fetch ──► plan                                 outputs
//!                              │         │                                     ▲
//! device                       └─────────┴─► cascades ─► strings ─► cascades ──┘
//! ```
//!
//! The host turns each chunk's tree of encodings into a short list of steps. One kernel runs any
//! such list in registers, so a launch covers all chunks of all columns, and no file makes us
//! compile. What a step looks up by index, such as a dictionary, is decoded one launch earlier.

mod cascade;
mod fetch;
mod locate;
mod metadata;
mod node;
mod outputs;
mod parse;
mod passes;
mod plan;
mod segment;
mod tables;

pub use fetch::Fetched;
pub use locate::{LocatedSelection, OpenSelection};
pub(crate) use passes::{CASCADE, SYMBOLS};
