//! `CREATE EXTERNAL TABLE`.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider, TableProviderFactory};
use datafusion::common::{Result, not_impl_err};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::CreateExternalTable;
use datafusion::prelude::SessionConfig;
use futures::TryStreamExt;

use super::listing::checked_runtime;
use super::store::Scope;
use crate::format::VORTEX_ADVICE;
use crate::options::{GpuMode, GpuOptions};

/// INT96 timestamps overflow nanoseconds past the year 2262. Spark reads them as microseconds.
pub fn default_int96_to_microseconds(config: &mut SessionConfig) {
    let parquet = &mut config.options_mut().execution.parquet;
    parquet.coerce_int96.get_or_insert_with(|| "us".into());
}

/// The session's own factory for `STORED AS PARQUET` or `VORTEX`, shown only the files that are data.
#[derive(Debug)]
pub struct DataTableFactory(pub Arc<dyn TableProviderFactory>);

#[async_trait]
impl TableProviderFactory for DataTableFactory {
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
    if table.is_err() && !command.file_type.eq_ignore_ascii_case("VORTEX") {
        for location in &command.locations {
            if holds_vortex(session, location).await.unwrap_or(false) {
                return not_impl_err!("Cannot read '{location}': {VORTEX_ADVICE}");
            }
        }
    }
    table
}

/// Whether there is a file named `*.vortex` at `location`, and none named `*.parquet` before it.
pub async fn holds_vortex(session: &SessionState, location: &str) -> Result<bool> {
    let url = ListingTableUrl::parse(location)?;
    let store = session.runtime_env().object_store(&url)?;
    let mut files = url.list_all_files(session, store.as_ref(), "").await?;
    while let Some(file) = files.try_next().await? {
        if let Some(extension @ ("vortex" | "parquet")) = file.location.extension() {
            return Ok(extension == "vortex");
        }
    }
    Ok(false)
}

/// Lets a session create and write Vortex tables, unless it has its own means to.
#[cfg(feature = "vortex")]
pub fn add_vortex(session: &mut SessionStateBuilder) {
    use datafusion::datasource::listing_table_factory::ListingTableFactory;

    let formats = session.file_formats().get_or_insert_default();
    if !formats.iter().any(|format| format.get_ext() == "vortex") {
        formats.push(crate::format::vortex::table::format_factory());
    }
    let factories = session.table_factories().get_or_insert_default();
    let factory = factories.entry("VORTEX".into());
    let factory = factory.or_insert_with(|| Arc::new(ListingTableFactory::new()));
    *factory = Arc::new(DataTableFactory(Arc::clone(factory)));
}

/// Has `STORED AS VORTEX` name the missing feature, unless the session has its own factory.
#[cfg(not(feature = "vortex"))]
pub fn add_vortex(session: &mut SessionStateBuilder) {
    #[derive(Debug)]
    struct Refusal;

    #[async_trait]
    impl TableProviderFactory for Refusal {
        async fn create(
            &self,
            _: &dyn Session,
            command: &CreateExternalTable,
        ) -> Result<Arc<dyn TableProvider>> {
            not_impl_err!("Cannot create table {}: {VORTEX_ADVICE}", command.name)
        }
    }

    let factories = session.table_factories().get_or_insert_default();
    factories
        .entry("VORTEX".into())
        .or_insert_with(|| Arc::new(Refusal));
}
