//! Vortex as one of a session's file formats: vortex-datafusion's, with our reading of footers.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::{GetExt, Result, Statistics};
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::datasource::file_format::{FileFormat, FileFormatFactory};
use datafusion::datasource::physical_plan::{FileScanConfig, FileSinkConfig, FileSource};
use datafusion::datasource::table_schema::TableSchema;
use datafusion::physical_expr::LexRequirement;
use datafusion::physical_plan::ExecutionPlan;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use object_store::{ObjectMeta, ObjectStore};
use vortex_datafusion::{VortexFormat, VortexFormatFactory};

use super::SESSION;
use super::footer::VortexFooter;
use crate::format::errors::in_file;
use crate::format::storage::Storage;

/// Whether `format` reads Vortex files.
pub fn is_vortex(format: &Arc<dyn FileFormat>) -> bool {
    format.is::<CheckedFormat>() || format.is::<VortexFormat>()
}

/// Serves `STORED AS VORTEX` and `COPY … TO`.
pub fn format_factory() -> Arc<dyn FileFormatFactory> {
    Arc::new(CheckedFormats(VortexFormatFactory::new_with_session(
        SESSION.clone(),
    )))
}

#[derive(Debug)]
struct CheckedFormats(VortexFormatFactory);

impl GetExt for CheckedFormats {
    fn get_ext(&self) -> String {
        self.0.get_ext()
    }
}

impl FileFormatFactory for CheckedFormats {
    fn create(
        &self,
        state: &dyn Session,
        options: &HashMap<String, String>,
    ) -> Result<Arc<dyn FileFormat>> {
        Ok(Arc::new(CheckedFormat(self.0.create(state, options)?)))
    }

    fn default(&self) -> Arc<dyn FileFormat> {
        Arc::new(CheckedFormat(self.0.default()))
    }
}

/// A bad footer is an error that names its file, and a good one is read once for schema and scan.
#[derive(Debug)]
struct CheckedFormat(Arc<dyn FileFormat>);

#[async_trait]
impl FileFormat for CheckedFormat {
    async fn infer_schema(
        &self,
        state: &dyn Session,
        store: &Arc<dyn ObjectStore>,
        objects: &[ObjectMeta],
    ) -> Result<SchemaRef> {
        let store = &Storage::new(Arc::clone(store), state.config(), Default::default());
        let objects = objects.iter().sorted_by_key(|object| &object.location);
        let schemas = objects.map(|object| async move {
            let footer = VortexFooter::load(store, state.runtime_env(), object).await;
            let footer = footer.map_err(|error| in_file(object, error))?;
            Result::<_>::Ok(footer.schema.as_ref().clone())
        });
        let at_once = state.config_options().execution.meta_fetch_concurrency;
        let schemas = stream::iter(schemas.collect_vec()).buffered(at_once.get());
        let schemas: Vec<Schema> = schemas.try_collect().await?;

        // A column that some file lacks is null there.
        let counts = schemas
            .iter()
            .flat_map(|it| it.fields())
            .map(|it| it.name().clone())
            .counts();
        let (files, merged) = (schemas.len(), Schema::try_merge(schemas)?);
        let fields = merged.fields().iter().map(|field| {
            let is_nullable = field.is_nullable() || counts.get(field.name()) < Some(&files);
            field.as_ref().clone().with_nullable(is_nullable)
        });
        Ok(Arc::new(Schema::new(fields.collect_vec())))
    }

    async fn infer_stats(
        &self,
        state: &dyn Session,
        store: &Arc<dyn ObjectStore>,
        table_schema: SchemaRef,
        object: &ObjectMeta,
    ) -> Result<Statistics> {
        self.0.infer_stats(state, store, table_schema, object).await
    }

    fn get_ext(&self) -> String {
        self.0.get_ext()
    }

    fn get_ext_with_compression(&self, compression: &FileCompressionType) -> Result<String> {
        self.0.get_ext_with_compression(compression)
    }

    fn compression_type(&self) -> Option<FileCompressionType> {
        self.0.compression_type()
    }

    async fn create_physical_plan(
        &self,
        state: &dyn Session,
        config: FileScanConfig,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.0.create_physical_plan(state, config).await
    }

    async fn create_writer_physical_plan(
        &self,
        input: Arc<dyn ExecutionPlan>,
        state: &dyn Session,
        config: FileSinkConfig,
        order: Option<LexRequirement>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        (self
            .0
            .create_writer_physical_plan(input, state, config, order))
        .await
    }

    fn file_source(&self, table_schema: TableSchema) -> Arc<dyn FileSource> {
        self.0.file_source(table_schema)
    }
}
