//! [`DeviceScan`]: files to device batches, without SQL.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Column, Result};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::prelude::{DataFrame, SessionContext};

use super::DeviceDataFrame;
use crate::array::DeviceBatches;
use crate::provider::GpuTableProvider;

/// Reads files into device memory. The session gives the object stores and the options, and needs
/// no `with_gpu()`.
#[derive(Clone, Debug)]
pub struct DeviceScan {
    table: DataFrame,
    columns: Option<Vec<Expr>>,
    predicate: Option<Expr>,
}

impl DeviceScan {
    /// A scan of the Parquet or Vortex files at `location`, which is as for
    /// [`GpuTableProvider::try_new`].
    pub async fn open(ctx: &SessionContext, location: impl AsRef<str>) -> Result<Self> {
        Self::of_table(
            ctx,
            GpuTableProvider::try_new(&ctx.state(), location).await?,
        )
    }

    /// A scan of a table format's own list of Parquet `files` in `store`. Nothing is listed or
    /// inferred: each file's columns are matched by name and cast to `schema`, and those that it
    /// lacks are null.
    ///
    /// A file may carry statistics, values for the schema's partition columns, a byte range, and a
    /// `ParquetRowSelection` or `ParquetAccessPlan` as its extension.
    pub fn of_files(
        ctx: &SessionContext,
        store: ObjectStoreUrl,
        schema: impl Into<TableSchema>,
        files: Vec<PartitionedFile>,
    ) -> Result<Self> {
        let (schema, files) = (schema.into(), FileGroup::new(files));
        let list = FileList {
            store,
            schema,
            files,
        };
        Self::of_table(ctx, list)
    }

    fn of_table(ctx: &SessionContext, table: impl TableProvider) -> Result<Self> {
        Ok(Self {
            table: ctx.read_table(Arc::new(table))?,
            columns: None,
            predicate: None,
        })
    }

    /// The names and types of all the files' columns.
    pub fn table_schema(&self) -> SchemaRef {
        Arc::clone(self.table.schema().inner())
    }

    /// Gives only the columns of these names, in this order.
    pub fn with_columns(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let columns = names.into_iter().map(Column::new_unqualified);
        Self {
            columns: Some(columns.map(Expr::Column).collect()),
            ..self
        }
    }

    /// Gives only the rows for which `predicate` is true, and prunes the files by it. It may use
    /// columns that are not given, and adds to any earlier one.
    pub fn with_predicate(self, predicate: Expr) -> Self {
        let all = self.predicate.into_iter().chain([predicate]);
        Self {
            predicate: all.reduce(Expr::and),
            ..self
        }
    }

    /// The rows, in any order.
    pub async fn execute(self) -> Result<DeviceBatches> {
        let mut rows = self.table;
        if let Some(predicate) = self.predicate {
            rows = rows.filter(predicate)?;
        }
        if let Some(columns) = self.columns {
            rows = rows.select(columns)?;
        }
        rows.execute_on_device().await
    }
}

#[derive(Debug)]
struct FileList {
    store: ObjectStoreUrl,
    schema: TableSchema,
    files: FileGroup,
}

#[async_trait]
impl TableProvider for FileList {
    fn schema(&self) -> SchemaRef {
        Arc::clone(self.schema.table_schema())
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    /// The physical optimizer hands the scan its predicate.
    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let options = state.default_table_options().parquet;
        let source = ParquetSource::new(self.schema.clone()).with_table_parquet_options(options);
        let groups = (self.files.clone()).split_files(state.config().target_partitions());
        let config = FileScanConfigBuilder::new(self.store.clone(), Arc::new(source))
            .with_file_groups(groups)
            .with_projection_indices(projection.cloned())?
            .build();
        Ok(match self.files.is_empty() {
            true => Arc::new(EmptyExec::new(config.projected_schema()?)),
            false => DataSourceExec::from_data_source(config),
        })
    }
}
