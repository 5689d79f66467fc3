//! Files and stores that are slow, fail, change or lie.

#[cfg(feature = "cli")]
mod clouds;
mod faults;
mod fuzzed;
mod limits;
mod local;
mod requests;
#[cfg(feature = "cli")]
mod server;
mod versions;

use arrow::array::RecordBatch;
use datafusion::prelude::SessionContext;

use crate::sql::support::*;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Parquet,
    #[cfg(feature = "vortex")]
    Vortex,
}

const KINDS: &[Kind] = &[
    Kind::Parquet,
    #[cfg(feature = "vortex")]
    Kind::Vortex,
];

impl Kind {
    fn name(self, stem: impl std::fmt::Display) -> String {
        format!("{stem}.{self:?}").to_lowercase()
    }

    /// Without compression, so that as many rows make as many bytes, in groups of `group_rows`.
    async fn encode(self, rows: &RecordBatch, group_rows: usize) -> Vec<u8> {
        match self {
            Self::Parquet => encode(rows, paged(group_rows, 2000).set_dictionary_enabled(false)),
            #[cfg(feature = "vortex")]
            Self::Vortex => crate::vortex::Writer::Verbatim.write(rows).await,
        }
    }

    /// `rows` rows, in which `a` is `value`.
    async fn constant(self, value: i64, rows: usize) -> Vec<u8> {
        let rows = batch([("a", integers(std::iter::repeat_n(value, rows)))]);
        self.encode(&rows, 10_000).await
    }

    async fn create(self, ctx: &SessionContext, location: &str) {
        let sql = format!("create external table t stored as {self:?} location '{location}'");
        run(ctx, &sql).await;
    }
}

/// A session that reads each byte once, and anew for each query.
async fn uncached(ctx: SessionContext) -> SessionContext {
    run(&ctx, "set gpu.verify = false").await;
    run(&ctx, "set gpu.cache_size = 0").await;
    ctx
}
