//! Corrects DataFusion's listing of files and inference of their schema.
//!
//! Neither has a hook, and `register_parquet` calls both itself, so the corrections sit in the
//! runtime that they are given: in its [stores](super::store), and in a cache that keeps no listing
//! for ever.

use std::sync::Arc;

use datafusion::catalog::Session;
use datafusion::common::Result;
use datafusion::datasource::file_format::parquet::ParquetFormatFactory;
use datafusion::execution::cache::cache_manager::DEFAULT_METADATA_CACHE_LIMIT;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::prelude::SessionConfig;

use super::store::{CheckedStores, Scope};

/// DataFusion's 50 MB do not hold the footer and page index of a 20 GB file, and parsing those takes
/// longer than the GPU takes for a query.
const METADATA_CACHE_BYTES: usize = 1 << 30;

/// `runtime` with the corrections. It shares its stores, memory pool and other caches.
pub fn checked_runtime(runtime: &RuntimeEnv, scope: Scope) -> Result<Arc<RuntimeEnv>> {
    let caches = &runtime.cache_manager;
    let mut builder = RuntimeEnvBuilder::from_runtime_env(runtime);
    // Whoever sets a time to live has chosen how stale a listing may be.
    if caches.get_list_files_cache_ttl().is_none() {
        builder = builder.with_object_list_cache_limit(0);
    }
    if scope == Scope::Session && caches.get_metadata_cache_limit() == DEFAULT_METADATA_CACHE_LIMIT
    {
        builder = builder.with_metadata_cache_limit(METADATA_CACHE_BYTES);
    }
    let stores = CheckedStores {
        inner: Arc::clone(&runtime.object_store_registry),
        footers: caches.get_file_metadata_cache(),
        scope,
    };
    Ok(Arc::new(RuntimeEnv {
        cache_manager: builder.build()?.cache_manager,
        object_store_registry: Arc::new(stores),
        ..runtime.clone()
    }))
}

/// Just enough of a session for DataFusion to list one table's files in, and cheap to make.
pub fn listing_session(state: &dyn Session, config: SessionConfig) -> Result<SessionState> {
    let config = config.with_create_default_catalog_and_schema(false);
    let mut session = SessionStateBuilder::new()
        .with_config(config.with_collect_statistics(false))
        .with_session_id(state.session_id().to_owned())
        .with_runtime_env(checked_runtime(state.runtime_env(), Scope::Table)?)
        .with_execution_props(state.execution_props().clone())
        .with_table_options(state.table_options().clone())
        .with_file_formats(vec![Arc::new(ParquetFormatFactory::new())]);
    super::create::add_vortex(&mut session);
    Ok(session.build())
}
