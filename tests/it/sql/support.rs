//! Sessions, files and results for the SQL tests.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::physical_plan::{ExecutionPlan, collect, displayable};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::internals::MergedGap;
use datafusion_cuda::{GpuMode, GpuOptions, GpuScanExec, WithGpu};
use itertools::Itertools;
use parquet::arrow::ArrowWriter;
use parquet::file::properties::{WriterProperties, WriterPropertiesBuilder};
use tempfile::TempDir;

/// No machine has this device, so a session that asks for it is one without a GPU.
pub const ABSENT_DEVICE: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Side {
    Host,
    Device,
}

impl Side {
    pub fn config(self) -> SessionConfig {
        #[cfg(target_os = "linux")]
        crate::gpu::is_emulated();
        let mut options = GpuOptions::default();
        // The cache is the process's, so what it holds depends on the other tests.
        options.cache_size = Some(0);
        match self {
            Self::Host => options.device = ABSENT_DEVICE,
            Self::Device => (options.mode, options.verify) = (GpuMode::Force, true),
        }
        stock_config().with_option_extension(options)
    }

    pub fn session(self) -> SessionContext {
        (SessionContext::new_with_config(self.config()).with_gpu()).unwrap()
    }

    /// A session that reads no byte between two ranges to save a request.
    pub fn exact_session(self) -> SessionContext {
        let config = self.config().with_extension(Arc::new(MergedGap(0)));
        SessionContext::new_with_config(config).with_gpu().unwrap()
    }

    /// A session in which `location` is table `t`.
    pub async fn table(self, location: &Folder) -> SessionContext {
        let ctx = self.session();
        create_table(&ctx, &location.path("")).await.unwrap();
        ctx
    }

    /// The metric that counts this side's pages.
    pub fn pages_decoded(self) -> &'static str {
        match self {
            Self::Host => "pages_decoded_on_host",
            Self::Device => "pages_decoded_on_device",
        }
    }
}

/// The same plans on every machine, with even small files split between partitions.
pub fn stock_config() -> SessionConfig {
    let config = SessionConfig::new().with_target_partitions(3);
    (config.with_repartition_file_min_size(1)).with_information_schema(true)
}

pub fn stock() -> SessionContext {
    SessionContext::new_with_config(stock_config())
}

pub async fn create_table(ctx: &SessionContext, location: &str) -> Result<()> {
    let location = location.replace('\'', "''");
    let sql = format!("create external table t stored as parquet location '{location}'");
    ctx.sql(&sql).await.map(drop)
}

/// A query that has been run.
pub struct Ran {
    pub plan: Arc<dyn ExecutionPlan>,
    pub batches: Vec<RecordBatch>,
}

pub async fn try_run(ctx: &SessionContext, sql: &str) -> Result<Ran> {
    let plan = ctx.sql(sql).await?.create_physical_plan().await?;
    let batches = collect(Arc::clone(&plan), ctx.task_ctx()).await?;
    Ok(Ran { plan, batches })
}

pub async fn run(ctx: &SessionContext, sql: &str) -> Ran {
    let ran = try_run(ctx, sql).await;
    ran.unwrap_or_else(|error| panic!("{sql}: {error}"))
}

/// The result of `sql`: values joined by commas, and rows by semicolons.
pub async fn answer(ctx: &SessionContext, sql: &str) -> String {
    run(ctx, sql).await.rows().join(";")
}

pub async fn error(ctx: &SessionContext, sql: &str) -> String {
    let failure = try_run(ctx, sql).await.err();
    failure.unwrap_or_else(|| panic!("{sql} ran")).to_string()
}

/// Checks each query against its right answer.
pub async fn assert_answers(ctx: &SessionContext, cases: &[(&str, &str)]) {
    for (sql, expected) in cases {
        assert_eq!(answer(ctx, sql).await, *expected, "{sql}");
    }
}

/// Checks that both sessions give the same rows, in the same order if `sql` asks for one.
pub async fn assert_same_rows(ours: &SessionContext, stock: &SessionContext, sql: &str) -> Ran {
    let ran = run(ours, sql).await;
    let (mut actual, mut expected) = (ran.rows(), run(stock, sql).await.rows());
    if !sql.contains("order by") {
        actual.sort();
        expected.sort();
    }
    assert_eq!(actual, expected, "{sql}\n{}", ran.explain());
    ran
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in: {text}");
    }
}

pub fn rows(batches: &[RecordBatch]) -> Vec<String> {
    let options = FormatOptions::new().with_null("NULL");
    let rows = batches.iter().flat_map(|batch| {
        let columns = batch.columns().iter();
        let columns = columns.map(|column| ArrayFormatter::try_new(column, &options).unwrap());
        let columns = columns.collect_vec();
        (0..batch.num_rows()).map(move |row| columns.iter().map(|c| c.value(row)).join(","))
    });
    rows.collect()
}

impl Ran {
    pub fn rows(&self) -> Vec<String> {
        rows(&self.batches)
    }

    pub fn explain(&self) -> String {
        displayable(self.plan.as_ref()).indent(false).to_string()
    }

    pub fn scans(&self) -> Vec<Arc<dyn ExecutionPlan>> {
        let mut scans = Vec::new();
        let visit = |node: &Arc<dyn ExecutionPlan>| {
            scans.extend(node.is::<GpuScanExec>().then(|| Arc::clone(node)));
            Ok(TreeNodeRecursion::Continue)
        };
        self.plan.apply(visit).unwrap();
        scans
    }

    /// The sum over the plan's scans, of which there must be one.
    pub fn metric(&self, name: &str) -> usize {
        let sums = self.scans().into_iter();
        let sums = sums.map(|scan| scan.metrics().unwrap().sum_by_name(name));
        let sum = sums.flatten().map(|sum| sum.as_usize()).sum1();
        sum.unwrap_or_else(|| panic!("no {name} in {}", self.explain()))
    }
}

/// A temporary folder to write a table in.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// A folder with one file.
    pub fn of(batch: &RecordBatch, properties: WriterPropertiesBuilder) -> Self {
        let folder = Self::new();
        folder.put("0.parquet", encode(batch, properties));
        folder
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().to_owned()
    }

    pub fn put(&self, name: &str, bytes: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }

    pub fn write(&self, name: &str, batch: &RecordBatch) {
        self.put(name, encode(batch, defaults()));
    }
}

pub fn defaults() -> WriterPropertiesBuilder {
    WriterProperties::builder()
}

/// Row groups and pages of so many rows.
pub fn paged(group_rows: usize, page_rows: usize) -> WriterPropertiesBuilder {
    defaults()
        .set_max_row_group_row_count(Some(group_rows))
        .set_data_page_row_count_limit(page_rows)
        .set_write_batch_size(page_rows)
}

pub fn encode(batch: &RecordBatch, properties: WriterPropertiesBuilder) -> Vec<u8> {
    let writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build()));
    let mut writer = writer.unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}

/// A batch of nullable columns.
pub fn batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> RecordBatch {
    let columns = columns.map(|(name, column)| (name, column, true));
    RecordBatch::try_from_iter_with_nullable(columns).unwrap()
}

pub fn integers<T: Into<Option<i64>>>(values: impl IntoIterator<Item = T>) -> ArrayRef {
    Arc::new(Int64Array::from_iter(values.into_iter().map(Into::into)))
}

/// A folder of public test files, where the checkout has them beside it or inside it.
pub fn shared(name: &str) -> Option<PathBuf> {
    let folders = ["../shared", "shared"].map(|root| Path::new(root).join(name));
    let found = folders.iter().find_map(|folder| folder.canonicalize().ok());
    if found.is_none() {
        eprintln!("There is no ../shared/{name}, so its files are not tested");
    }
    found
}
