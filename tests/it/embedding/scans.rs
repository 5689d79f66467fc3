//! `DeviceScan`.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::ScalarValue;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::ParquetRowSelection;
use datafusion::datasource::table_schema::TableSchema;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::prelude::{SessionContext, col, lit};
use datafusion_cuda::DeviceScan;
use parquet::arrow::arrow_reader::RowSelection;

use super::sorted_rows;
use crate::gpu;
use crate::sql::support::*;

fn session() -> SessionContext {
    gpu::is_emulated();
    stock()
}

fn folder() -> Folder {
    let table = batch([("id", integers(0..100)), ("A.b", integers(100..200))]);
    Folder::of(&table, paged(40, 10))
}

#[tokio::test]
async fn files_are_read_with_a_projection_and_an_exact_predicate() {
    let folder = folder();
    let scan = DeviceScan::open(&session(), folder.path("")).await.unwrap();
    assert_eq!(scan.table_schema().fields().len(), 2);
    let some = (scan.clone().with_columns(["A.b"]))
        .with_predicate(col("id").gt(lit(37)))
        .with_predicate(col("id").lt(lit(41)));
    let rows = sorted_rows(some.execute().await.unwrap()).await;
    assert_eq!(rows, ["138", "139", "140"]);

    let missing = scan.with_columns(["fare"]).execute().await.unwrap_err();
    assert_mentions(&missing.to_string(), &["No field named fare"]);
}

#[tokio::test]
async fn a_table_format_gives_its_own_files_schema_and_rows() {
    let folder = folder();
    let stored = [("id", DataType::Float64), ("added", DataType::Int32)];
    let stored = Schema::new(stored.map(|(name, of)| Field::new(name, of, true)).to_vec());
    let day = Arc::new(Field::new("day", DataType::Int64, false));
    let schema = TableSchema::builder(Arc::new(stored)).with_table_partition_cols(vec![day]);
    let schema = schema.build();
    let file = |day: i64, rows| {
        let rows = RowSelection::from_consecutive_ranges([rows].into_iter(), 100);
        (PartitionedFile::from_path(folder.path("0.parquet")).unwrap())
            .with_partition_values(vec![ScalarValue::from(day)])
            .with_extension(ParquetRowSelection::new(rows))
    };
    let scan = |files| {
        let store = ObjectStoreUrl::local_filesystem();
        DeviceScan::of_files(&session(), store, schema.clone(), files).unwrap()
    };

    let some = scan(vec![file(1, 39..42), file(2, 7..8)]);
    let some = some.with_predicate(col("id").not_eq(lit(40)));
    let rows = sorted_rows(some.execute().await.unwrap()).await;
    assert_eq!(rows, ["39.0,NULL,1", "41.0,NULL,1", "7.0,NULL,2"]);
    assert!(
        sorted_rows(scan(vec![]).execute().await.unwrap())
            .await
            .is_empty()
    );
}
