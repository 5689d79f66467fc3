//! `CREATE EXTERNAL TABLE`.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider, TableProviderFactory};
use datafusion::common::{Result, not_impl_err};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::CreateExternalTable;
use datafusion::prelude::SessionConfig;
use futures::StreamExt;

use super::listing::{Scope, checked_runtime};
use crate::format::parquet::footer::NO_VORTEX;
use crate::options::{GpuMode, GpuOptions};

/// INT96 timestamps overflow nanoseconds past the year 2262. Spark reads them as microseconds.
pub fn default_int96_to_microseconds(config: &mut SessionConfig) {
    let parquet = &mut config.options_mut().execution.parquet;
    parquet.coerce_int96.get_or_insert_with(|| "us".into());
}

/// The session's own factory for `STORED AS PARQUET`, shown only the files that are data.
#[derive(Debug)]
pub struct ParquetTableFactory(pub Arc<dyn TableProviderFactory>);

#[async_trait]
impl TableProviderFactory for ParquetTableFactory {
    async fn create(
        &self,
        state: &dyn Session,
        command: &CreateExternalTable,
    ) -> Result<Arc<dyn TableProvider>> {
        let is_on = GpuOptions::of(state.config_options()).mode != GpuMode::Off;
        let whole = state.as_any().downcast_ref::<SessionState>();
        let Some(whole) = whole.filter(|_| is_on) else {
            return self.0.create(state, command).await;
        };
        let mut session = SessionStateBuilder::from(whole.clone())
            .with_runtime_env(checked_runtime(state.runtime_env(), Scope::Table)?)
            .build();
        // DataFusion would gather its own statistics now, which our scans do not use.
        (session.config_mut().options_mut().execution).collect_statistics = false;
        create_table(self.0.as_ref(), &session, command).await
    }
}

/// Runs `factory`. Where it finds no Parquet files because they are Vortex files, says that.
pub async fn create_table(
    factory: &dyn TableProviderFactory,
    session: &SessionState,
    command: &CreateExternalTable,
) -> Result<Arc<dyn TableProvider>> {
    let table = factory.create(session, command).await;
    if table.is_err() {
        for location in &command.locations {
            if holds_vortex(session, location).await.unwrap_or(false) {
                return not_impl_err!("Cannot read '{location}': {NO_VORTEX}");
            }
        }
    }
    table
}

async fn holds_vortex(session: &SessionState, location: &str) -> Result<bool> {
    let url = ListingTableUrl::parse(location)?;
    let store = session.runtime_env().object_store(&url)?;
    let first = url
        .list_all_files(session, store.as_ref(), "")
        .await?
        .next()
        .await;
    Ok((first.transpose()?).is_some_and(|file| file.location.extension() == Some("vortex")))
}

/// Answers `STORED AS VORTEX` in a session that has no factory for it.
#[derive(Debug)]
pub struct VortexTableFactory;

#[async_trait]
impl TableProviderFactory for VortexTableFactory {
    async fn create(
        &self,
        _: &dyn Session,
        command: &CreateExternalTable,
    ) -> Result<Arc<dyn TableProvider>> {
        not_impl_err!("Cannot create table {}: {NO_VORTEX}", command.name)
    }
}
