//! Scans that another provider built give the same rows with and without `with_gpu()`.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::ScalarValue;
use datafusion::datasource::TableType;
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::{
    ListingOptions, ListingTable, ListingTableConfig, ListingTableUrl, PartitionedFile,
};
use datafusion::datasource::physical_plan::parquet::{
    DefaultParquetFileReaderFactory, ParquetAccessPlan, ParquetRowSelection,
};
use datafusion::datasource::physical_plan::{FileScanConfig, FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::physical_expr::expressions::col;
use datafusion::physical_expr::{Partitioning, PhysicalExpr};
use datafusion::physical_expr_adapter::{
    DefaultPhysicalExprAdapter, PhysicalExprAdapter, PhysicalExprAdapterFactory,
    replace_columns_with_literals,
};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::Expr;
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use parquet::arrow::arrow_reader::{RowSelection, RowSelector};

use super::support::*;

on_both_sides!(
    row_selections_and_access_plans,
    a_reader_factory_is_left_alone,
    an_expression_adapter,
    declared_partitioning,
    an_access_plan_that_does_not_fit_is_an_error,
);

#[derive(Debug)]
struct Foreign(FileScanConfig);

#[async_trait]
impl TableProvider for Foreign {
    fn schema(&self) -> SchemaRef {
        Arc::clone(self.0.file_schema())
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let config = FileScanConfigBuilder::from(self.0.clone()).with_limit(limit);
        let config = config.with_projection_indices(projection.cloned())?;
        Ok(DataSourceExec::from_data_source(config.build()))
    }
}

/// 100 rows, in row groups of 40 and pages of 10, whose `k` is `key`.
fn table(key: i64) -> RecordBatch {
    batch([("id", integers(0..100)), ("k", integers([key; 100]))])
}

fn file(folder: &Folder, key: i64) -> PartitionedFile {
    let name = format!("{key}.parquet");
    folder.put(&name, encode(&table(key), paged(40, 10)));
    PartitionedFile::from_path(folder.path(&name)).unwrap()
}

fn scan_of(source: ParquetSource) -> FileScanConfigBuilder {
    FileScanConfigBuilder::new(ObjectStoreUrl::local_filesystem(), Arc::new(source))
}

fn scan() -> FileScanConfigBuilder {
    scan_of(ParquetSource::new(table(0).schema()))
}

/// Returns the run of the last query, which groups by `k`.
async fn assert_same_as_stock(side: Side, provider: impl TableProvider) -> Ran {
    let provider = Arc::new(provider);
    let (ours, stock) = (side.session(), stock());
    ours.register_table("t", Arc::clone(&provider) as _)
        .unwrap();
    stock.register_table("t", provider).unwrap();
    for sql in [
        "select * from t",
        "select id, file_row_index() from t where id between 12 and 57",
        "select count(*) from (select id from t limit 15)",
        "select id from t order by id desc limit 3",
    ] {
        assert_same_rows(&ours, &stock, sql).await;
    }
    assert_same_rows(
        &ours,
        &stock,
        "select k, count(*), sum(id) from t group by k",
    )
    .await
}

fn rows_of(runs: &[isize]) -> RowSelection {
    let runs = runs.iter().map(|&rows| RowSelector {
        row_count: rows.unsigned_abs(),
        skip: rows < 0,
    });
    runs.collect()
}

async fn row_selections_and_access_plans(side: Side) {
    let folder = Folder::new();
    let selection = ParquetRowSelection::new(rows_of(&[-3, 2, -1, 40, -50, 4]));
    let mut plan = ParquetAccessPlan::new_all(3);
    plan.skip(0);
    plan.scan_selection(1, rows_of(&[1, -11, 5, -23]));
    let scan = scan()
        .with_file(file(&folder, 1).with_extension(selection))
        .with_file(file(&folder, 2).with_extension(plan));
    let ran = assert_same_as_stock(side, Foreign(scan.build())).await;
    assert!(ran.metric(side.pages_decoded()) > 0);
}

async fn a_reader_factory_is_left_alone(side: Side) {
    // Only the factory knows where the file is.
    let (store, bytes) = (Arc::new(InMemory::new()), encode(&table(1), defaults()));
    let file = PartitionedFile::new("elsewhere.parquet", bytes.len() as u64);
    store.put(file.path(), bytes.into()).await.unwrap();
    let source = ParquetSource::new(table(0).schema())
        .with_parquet_file_reader_factory(Arc::new(DefaultParquetFileReaderFactory::new(store)));
    let ran = assert_same_as_stock(side, Foreign(scan_of(source).with_file(file).build())).await;
    assert!(ran.scans().is_empty());
}

/// Gives column `k` the value 7, whatever is stored.
#[derive(Debug)]
struct Sevens;

impl PhysicalExprAdapterFactory for Sevens {
    fn create(&self, table: SchemaRef, file: SchemaRef) -> Result<Arc<dyn PhysicalExprAdapter>> {
        Ok(Arc::new(SevensAdapter(DefaultPhysicalExprAdapter::new(
            table, file,
        ))))
    }
}

#[derive(Debug)]
struct SevensAdapter(DefaultPhysicalExprAdapter);

impl PhysicalExprAdapter for SevensAdapter {
    fn rewrite(&self, expr: Arc<dyn PhysicalExpr>) -> Result<Arc<dyn PhysicalExpr>> {
        let seven = [("k", ScalarValue::from(7i64))].into();
        self.0.rewrite(replace_columns_with_literals(expr, &seven)?)
    }
}

async fn an_expression_adapter(side: Side) {
    let folder = Folder::of(&batch([("id", integers(0..100))]), paged(40, 10));
    let file = PartitionedFile::from_path(folder.path("0.parquet")).unwrap();
    let scan = scan()
        .with_file(file)
        .with_expr_adapter(Some(Arc::new(Sevens)));
    let ran = assert_same_as_stock(side, Foreign(scan.build())).await;
    assert_eq!(ran.rows(), ["7,100,4950"]);
    assert!(ran.metric(side.pages_decoded()) > 0);

    let fields = ["id", "k"].map(|name| Field::new(name, DataType::Int64, true));
    let config = ListingTableConfig::new(ListingTableUrl::parse(folder.path("")).unwrap())
        .with_listing_options(ListingOptions::new(Arc::new(ParquetFormat::new())))
        .with_schema(Arc::new(Schema::new(fields.to_vec())))
        .with_expr_adapter_factory(Arc::new(Sevens));
    let ctx = side.session();
    (ctx.register_table("t", Arc::new(ListingTable::try_new(config).unwrap()))).unwrap();
    let cases = [
        ("select count(k) from t", "100"),
        ("select sum(id) from t where k = 7", "4950"),
    ];
    assert_answers(&ctx, &cases).await;
}

async fn declared_partitioning(side: Side) {
    let folder = Folder::new();
    let key = col("k", &table(0).schema()).unwrap();
    let groups = [vec![1, 1, 1, 1], vec![2], vec![3]];
    let groups = groups.map(|keys| keys.into_iter().map(|key| file(&folder, key)).collect());
    let scan = scan()
        .with_file_groups(groups.into())
        .with_output_partitioning(Some(Partitioning::Hash(vec![key], 3)));
    let ran = assert_same_as_stock(side, Foreign(scan.build())).await;
    assert_eq!(ran.rows().len(), 3);
    assert_mentions(&ran.explain(), &["GpuScanExec", "SinglePartitioned"]);
}

async fn an_access_plan_that_does_not_fit_is_an_error(side: Side) {
    let folder = Folder::new();
    let file = file(&folder, 1).with_extension(ParquetAccessPlan::new_all(2));
    let ctx = side.session();
    (ctx.register_table("t", Arc::new(Foreign(scan().with_file(file).build())))).unwrap();
    assert_mentions(
        &error(&ctx, "select * from t").await,
        &["1.parquet", "2 row groups"],
    );
}

#[cfg(feature = "cli")]
#[tokio::test]
async fn an_encrypted_file_goes_to_datafusions_reader() {
    let (ctx, folder) = (Side::Host.session(), Folder::new());
    let (path, key) = (folder.path("0.parquet"), "30313233343536373839303132333435");
    let copy = format!(
        "copy (values (1), (2)) to '{path}' options (\
         'format.crypto.file_encryption.encrypt_footer' 'true', \
         'format.crypto.file_encryption.footer_key_as_hex' '{key}')"
    );
    run(&ctx, &copy).await;
    assert_mentions(
        &create_table(&ctx, &path).await.unwrap_err().to_string(),
        &["encrypted"],
    );
    let create = format!(
        "create external table t stored as parquet location '{path}' options (\
         'format.crypto.file_decryption.footer_key_as_hex' '{key}')"
    );
    run(&ctx, &create).await;
    let ran = run(&ctx, "select sum(column1) from t").await;
    assert_eq!(ran.rows(), ["3"]);
    assert!(ran.scans().is_empty());
}
