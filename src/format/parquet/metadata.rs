//! A footer, with the Arrow types in which its file is decoded.

use std::sync::Arc;

use arrow::datatypes::{SchemaRef, TimeUnit};
use datafusion::common::config::ParquetOptions;
use datafusion::common::{Result, config_err, exec_err};
use datafusion::datasource::physical_plan::parquet::{
    Int96Coercer, apply_file_schema_type_coercions,
};
use parking_lot::Mutex;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::file::metadata::ParquetMetaData;
use parquet::schema::types::SchemaDescriptor;

/// What is known of a Parquet file before its pages are read.
#[derive(Clone)]
pub struct Metadata {
    pub(super) footer: Arc<ParquetMetaData>,
    schema: SchemaRef,
}

impl Metadata {
    /// With the page index, if that is loaded.
    pub fn footer(&self) -> &Arc<ParquetMetaData> {
        &self.footer
    }

    /// All the file's columns, in the types in which they are decoded.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// The same as they are stored.
    pub fn parquet_schema(&self) -> &SchemaDescriptor {
        self.footer.file_metadata().schema_descr()
    }
}

impl From<ArrowReaderMetadata> for Metadata {
    fn from(checked: ArrowReaderMetadata) -> Self {
        Self {
            footer: Arc::clone(checked.metadata()),
            schema: Arc::clone(checked.schema()),
        }
    }
}

/// Chooses the types for the files of one table.
pub struct TableTypes {
    table_schema: SchemaRef,
    options: ParquetOptions,
    /// Most files are stored as the one before, and choosing takes longer than decoding a small one.
    latest: Mutex<Option<Metadata>>,
}

impl TableTypes {
    /// For a table whose files are read as `table_schema`.
    pub fn new(table_schema: SchemaRef, options: ParquetOptions) -> Self {
        Self {
            table_schema,
            options,
            latest: Mutex::default(),
        }
    }

    /// `footer` with its types. `declared` stands in for the schema that the file itself declares.
    pub fn pair(
        &self,
        footer: Arc<ParquetMetaData>,
        declared: Option<SchemaRef>,
    ) -> Result<Metadata> {
        check_row_counts(&footer)?;
        if declared.is_some() {
            return self.choose(footer, declared);
        }
        // Held meanwhile, since the partitions all start at once with much the same footer.
        let mut latest = self.latest.lock();
        match &*latest {
            Some(known) if are_stored_alike(&known.footer, &footer) => Ok(Metadata {
                footer,
                schema: Arc::clone(&known.schema),
            }),
            _ => Ok(latest.insert(self.choose(footer, None)?).clone()),
        }
    }

    fn choose(
        &self,
        footer: Arc<ParquetMetaData>,
        declared: Option<SchemaRef>,
    ) -> Result<Metadata> {
        let declared = with_schema(Arc::clone(&footer), declared)?;
        let mut coerced = apply_file_schema_type_coercions(&self.table_schema, declared.schema());
        if let Some(unit) = &self.options.coerce_int96 {
            let schema = coerced.as_ref().unwrap_or(declared.schema());
            coerced = Int96Coercer::new(declared.parquet_schema(), schema, &time_unit(unit)?)
                .with_timezone(self.options.coerce_int96_tz.as_deref().map(Arc::from))
                .coerce()
                .or(coerced);
        }
        match coerced {
            Some(schema) => with_schema(footer, Some(Arc::new(schema))),
            None => Ok(declared),
        }
    }
}

/// The pairs hold the Arrow schema, if the writer embedded one.
fn are_stored_alike(first: &ParquetMetaData, second: &ParquetMetaData) -> bool {
    let (first, second) = (first.file_metadata(), second.file_metadata());
    std::ptr::eq(first, second)
        || first.key_value_metadata() == second.key_value_metadata()
            && first.schema() == second.schema()
}

/// Fails unless the file can be decoded as `schema`.
fn with_schema(footer: Arc<ParquetMetaData>, schema: Option<SchemaRef>) -> Result<Metadata> {
    let mut options = ArrowReaderOptions::new();
    if let Some(schema) = schema {
        options = options.with_schema(schema);
    }
    Ok(ArrowReaderMetadata::try_new(footer, options)?.into())
}

/// Everything after this takes them as unsigned.
fn check_row_counts(footer: &ParquetMetaData) -> Result<()> {
    match footer.row_groups().iter().position(|it| it.num_rows() < 0) {
        Some(index) => exec_err!("the file is damaged: row group {index} has a negative size"),
        None => Ok(()),
    }
}

fn time_unit(name: &str) -> Result<TimeUnit> {
    match name.to_lowercase().as_str() {
        "s" => Ok(TimeUnit::Second),
        "ms" => Ok(TimeUnit::Millisecond),
        "us" => Ok(TimeUnit::Microsecond),
        "ns" => Ok(TimeUnit::Nanosecond),
        _ => config_err!("coerce_int96 is s, ms, us or ns, not '{name}'"),
    }
}
