//! [`GpuTableProvider`]: a table of Parquet or Vortex files, over DataFusion's listing of them.

mod create;
mod listing;
mod local;
mod statistics;
mod store;
mod versions;

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::config::TableParquetOptions;
use datafusion::common::{Constraints, DFSchema, Result, internal_datafusion_err, plan_err};
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::ListingTable;
use datafusion::datasource::listing_table_factory::ListingTableFactory;
use datafusion::datasource::physical_plan::{
    FileScanConfig, FileScanConfigBuilder, FileSource, ParquetSource,
};
use datafusion::datasource::source::DataSourceExec;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{CreateExternalTable, Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;

pub use self::create::{DataTableFactory, add_vortex, default_int96_to_microseconds};
pub use self::listing::checked_runtime;
pub use self::store::{Scope, is_hidden};
use crate::exec::GpuScanExec;
use crate::options::{GpuMode, GpuOptions};
use crate::plan::{GpuPlanRule, check_forced_device, place_scan};
use crate::scan::is_encrypted;

/// A table of Parquet or Vortex files that is read by a [`GpuScanExec`].
///
/// It needs no [`with_gpu`](crate::WithGpu::with_gpu): in any session, its scans are decoded on
/// the GPU where that pays. Its files are listed afresh for each query.
///
/// ```no_run
/// # use std::sync::Arc;
/// # use datafusion::prelude::SessionContext;
/// # use datafusion_cuda::GpuTableProvider;
/// # async fn example() -> datafusion::error::Result<()> {
/// let ctx = SessionContext::new();
/// let trips = GpuTableProvider::try_new(&ctx.state(), "trips/").await?;
/// ctx.register_table("trips", Arc::new(trips))?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct GpuTableProvider {
    table: Arc<ListingTable>,
}

impl GpuTableProvider {
    /// The table at `location`: a file, a folder or a glob, as a path or a URL in one of the
    /// session's object stores. The schema and any hive columns are inferred, as by
    /// `CREATE EXTERNAL TABLE`. Files named `*.vortex` are read as Vortex, under that feature.
    pub async fn try_new(state: &dyn Session, location: impl AsRef<str>) -> Result<Self> {
        let location = location.as_ref();
        let mut config = state.config().clone();
        default_int96_to_microseconds(&mut config);
        let session = listing::listing_session(state, config)?;
        // Whatever fails here fails again below, with more to say.
        let is_vortex = cfg!(feature = "vortex")
            && !location.ends_with(".parquet")
            && create::holds_vortex(&session, location)
                .await
                .unwrap_or(false);
        let format = if is_vortex { "VORTEX" } else { "PARQUET" };
        let schema = Arc::new(DFSchema::empty());
        let command = CreateExternalTable::builder("gpu", location, format, schema).build();
        let table = create::create_table(&ListingTableFactory::new(), &session, &command).await?;
        Self::over(table).ok_or_else(|| internal_datafusion_err!("'{location}' is not {format}"))
    }

    /// `table` read our way, if it is a `ListingTable` of Parquet or Vortex files.
    pub(crate) fn over(table: Arc<dyn TableProvider>) -> Option<Self> {
        let table: Arc<dyn std::any::Any + Send + Sync> = table;
        let table = table.downcast::<ListingTable>().ok()?;
        let is_ours = table.options().format.is::<ParquetFormat>();
        #[cfg(feature = "vortex")]
        let is_ours = is_ours || crate::format::vortex::table::is_vortex(&table.options().format);
        is_ours.then_some(Self { table })
    }

    fn parquet_options(&self) -> Option<&TableParquetOptions> {
        let format = self.table.options().format.downcast_ref::<ParquetFormat>();
        format.map(ParquetFormat::options)
    }

    /// DataFusion reads a path with no file at it as an empty folder.
    fn check_named_files(&self, config: Option<&FileScanConfig>) -> Result<()> {
        let groups = config.iter().flat_map(|config| &config.file_groups);
        let files = groups.flat_map(|group| group.files());
        for url in self.table.table_paths() {
            let is_file = !url.is_collection()
                && url.file_extension().is_some()
                && self.table.options().table_partition_cols.is_empty();
            if is_file && !(files.clone()).any(|file| file.path().prefix_matches(url.prefix())) {
                return plan_err!("Cannot read '{url}': the file is missing or empty");
            }
        }
        Ok(())
    }
}

/// The source of `config`, as yet without a projection, in the form that makes a scan ours.
fn our_source(config: &FileScanConfig) -> Option<Arc<dyn FileSource>> {
    let schema = config.file_source.table_schema().clone();
    #[cfg(feature = "vortex")]
    if let Some(stock) = config.file_source.downcast_ref() {
        let source = crate::format::vortex::source::PruningVortexSource::like(stock, schema);
        return Some(Arc::new(source));
    }
    // DataFusion's reader factory would keep it from being ours.
    let stock = config.file_source.downcast_ref::<ParquetSource>()?;
    let options = stock.table_parquet_options().clone();
    Some(Arc::new(
        ParquetSource::new(schema).with_table_parquet_options(options),
    ))
}

#[async_trait]
impl TableProvider for GpuTableProvider {
    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let options = GpuOptions::of(state.config_options());
        if options.mode == GpuMode::Off {
            return self.table.scan(state, projection, filters, limit).await;
        }
        check_forced_device(&options)?;

        let session = listing::listing_session(state, state.config().clone())?;
        let listed = self
            .table
            .scan(&session, projection, filters, limit)
            .await?;
        if self.parquet_options().is_some_and(is_encrypted) {
            return Ok(listed);
        }
        let exec = listed.downcast_ref::<DataSourceExec>();
        let config = exec.and_then(|exec| exec.data_source().downcast_ref::<FileScanConfig>());
        self.check_named_files(config)?;
        let Some((config, source)) = config.and_then(|it| Some((it, our_source(it)?))) else {
            return Ok(listed);
        };

        let config = FileScanConfigBuilder::from(config.clone())
            .with_source(source)
            .with_projection_indices(projection.cloned())?
            .build();
        let rows_wanted = limit.filter(|_| filters.is_empty());
        let config = statistics::attach(config, rows_wanted, state).await?;
        let plan: Arc<dyn ExecutionPlan> = DataSourceExec::from_data_source(config);

        // The rule sees the finished plan, and other rules meanwhile see a node that they know.
        let mut rules = state.physical_optimizers().iter();
        if rules.any(|rule| rule.name() == GpuPlanRule::NAME) {
            return Ok(plan);
        }
        let ours = GpuScanExec::try_replace(&plan, |scan| place_scan(scan, &options))?;
        Ok(ours.map_or(plan, |ours| Arc::new(ours)))
    }

    fn schema(&self) -> SchemaRef {
        self.table.schema()
    }

    fn table_type(&self) -> TableType {
        self.table.table_type()
    }

    fn constraints(&self) -> Option<&Constraints> {
        self.table.constraints()
    }

    fn get_table_definition(&self) -> Option<&str> {
        self.table.get_table_definition()
    }

    fn get_column_default(&self, column: &str) -> Option<&Expr> {
        self.table.get_column_default(column)
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        self.table.supports_filters_pushdown(filters)
    }

    async fn insert_into(
        &self,
        state: &dyn Session,
        input: Arc<dyn ExecutionPlan>,
        op: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.table.insert_into(state, input, op).await
    }
}
