//! The cases and the corpus under ../shared, where it exists.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use datafusion::prelude::SessionContext;
use itertools::Itertools;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::support::*;

on_both_sides!(
    cases_give_their_right_values,
    corpus_gives_the_rows_of_the_parquet_crate
);

fn entries(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap();
    entries.map(|e| e.unwrap().path()).sorted().collect()
}

async fn cases_give_their_right_values(side: Side) {
    let Some(cases) = shared("cases") else { return };
    let mut failures = Vec::new();
    for case in entries(&cases) {
        let ctx = side.session();
        let created = create_table(&ctx, case.join("t").to_str().unwrap()).await;
        if case.join("t/0.vortex").exists() {
            assert_mentions(&created.unwrap_err().to_string(), &["Vortex"]);
            continue;
        }
        created.unwrap();
        for line in fs::read_to_string(case.join("cases.tsv")).unwrap().lines() {
            let (sql, expected) = line.split_once('\t').unwrap();
            let actual = try_run(&ctx, sql).await.map(|ran| ran.rows().join(";"));
            if actual.as_deref().ok() != Some(expected) {
                failures.push(format!("{case:?}: {sql}: {actual:?}, not {expected}"));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

async fn corpus_gives_the_rows_of_the_parquet_crate(side: Side) {
    let Some(corpus) = shared("parquet-corpus") else {
        return;
    };
    let mut compared = 0;
    for path in entries(&corpus) {
        // Its two rows decode to 2 GiB, which the parquet crate refuses after allocating them.
        if path.ends_with("large_string_map.brotli.parquet") {
            continue;
        }
        let Ok(reader) = ParquetRecordBatchReaderBuilder::try_new(File::open(&path).unwrap())
        else {
            continue;
        };
        let footer = reader.metadata().clone();
        let Ok(expected) = reader.build().unwrap().collect::<Result<Vec<_>, _>>() else {
            continue;
        };
        let ctx = in_file_order(side).await;
        create_table(&ctx, path.to_str().unwrap()).await.unwrap();
        let ran = try_run(&ctx, "select * from t").await;
        let actual = ran.unwrap_or_else(|e| panic!("{path:?}: {e}")).rows();
        let stored: i64 = footer
            .row_groups()
            .iter()
            .map(|group| group.num_rows())
            .sum();
        assert_eq!(actual.len() as i64, stored, "{path:?}");
        // The crate reads nothing from a file whose own row count was left at zero.
        if footer.file_metadata().num_rows() > 0 {
            assert!(actual == rows(&expected), "{path:?}: {actual:?}");
        }
        compared += 1;
    }
    assert!(compared > 40, "only {compared} files");
}

/// One partition, and INT96 in the parquet crate's unit.
async fn in_file_order(side: Side) -> SessionContext {
    let ctx = side.session();
    run(&ctx, "set datafusion.execution.target_partitions = 1").await;
    run(&ctx, "set datafusion.execution.parquet.coerce_int96 = 'ns'").await;
    ctx
}
