//! Parquet.
//!
//! ```text
//! footer ──► statistics ──► prune ──► selection ──┬─► host    (the parquet crate)
//!                 leaves ──┘                      └─► decode  (our kernels)
//! ```

pub mod decode;
pub mod footer;
pub mod host;
pub mod layout;
pub mod leaves;
pub mod prune;
mod reader;
pub mod selection;
pub mod statistics;
mod zones;
