//! Reads the files of a scan: prunes on the host, decodes on the device or the host, and shapes
//! the decoded columns into the scan's output.
//!
//! ```text
//! files ──► open ──► selections ──┬─► device ──► verify ──► (download) ──┬─► output
//!                                 └─► host ──────────────────────────────┘
//! ```

mod cache;
mod chunks;
mod device;
mod estimate;
mod files;
mod metrics;
mod on_device;
mod on_host;
mod open;
mod output;
mod parquet;
mod top;
mod verify;
#[cfg(feature = "vortex")]
mod vortex;

use std::sync::Arc;
use std::time::Instant;

use arrow::datatypes::SchemaRef;
use datafusion::common::config::{ParquetOptions, TableParquetOptions};
use datafusion::common::{DataFusionError, Result, exec_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::ParquetVirtualColumn;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig, FileSource, ParquetSource};
use datafusion::execution::TaskContext;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use itertools::Itertools;

pub use self::device::DeviceDecoder;
pub use self::estimate::{KnownFooter, Shares};
use self::files::FileQueues;
pub use self::metrics::ScanMetrics;
use self::open::{OpenFile, Prune};
pub use self::top::TopK;
use crate::compute::expr::Place;
use crate::device::in_task;
use crate::format::errors::{catch_damage_async, in_file};
use crate::format::parquet::footer::{FooterLoads, Footers};
use crate::format::parquet::metadata::TableTypes;
use crate::format::selection::Selection;
use crate::format::storage::{Requests, Storage};

/// Calls a method of a [`PartitionScan`] that is generic over the format, for the scan's own.
macro_rules! in_format {
    ($partition:ident.$method:ident($($argument:expr),*)) => {
        match $partition.scan.format {
            super::FileFormat::Parquet => {
                $partition.$method::<crate::format::parquet::Parquet>($($argument),*)
            }
            #[cfg(feature = "vortex")]
            super::FileFormat::Vortex => {
                $partition.$method::<crate::format::vortex::Vortex>($($argument),*)
            }
        }
    };
}
use in_format;

#[derive(Clone, Copy)]
enum FileFormat {
    Parquet,
    #[cfg(feature = "vortex")]
    Vortex,
}

/// A planned scan of files, and what its partitions share.
pub struct Scan {
    config: FileScanConfig,
    format: FileFormat,
    /// Other formats are pruned and filtered as by the defaults.
    options: ParquetOptions,
    types: TableTypes,
    projection: ProjectionExprs,
    schema: SchemaRef,
    queues: FileQueues,
    planned: Instant,
    /// Held by each partition that is being decoded on the device.
    readers: Arc<()>,
    footer_loads: Arc<FooterLoads>,
    requests: Requests,
}

impl Scan {
    /// `None` if `config` is over another format, or carries what only DataFusion's reader honours.
    pub fn new(config: &FileScanConfig) -> Option<Self> {
        let (format, options) = Self::format(config.file_source.as_ref())?;
        Some(Self {
            format,
            types: TableTypes::new(Arc::clone(config.file_schema()), options.clone()),
            options,
            projection: config.file_source.projection()?.clone(),
            schema: config.projected_schema().ok()?,
            config: config.clone(),
            queues: FileQueues::default(),
            planned: Instant::now(),
            readers: Arc::default(),
            footer_loads: Arc::default(),
            requests: Requests::default(),
        })
    }

    /// Whether [`Scan::new`] takes `config`.
    pub fn can_read(config: &FileScanConfig) -> bool {
        Self::format(config.file_source.as_ref()).is_some()
    }

    fn format(source: &dyn FileSource) -> Option<(FileFormat, ParquetOptions)> {
        #[cfg(feature = "vortex")]
        if source.is::<crate::format::vortex::source::PruningVortexSource>() {
            return Some((FileFormat::Vortex, ParquetOptions::default()));
        }
        let source = source.downcast_ref::<ParquetSource>()?;
        let mut virtual_columns = source.table_schema().virtual_columns().iter();
        let is_ours = source.parquet_file_reader_factory().is_none()
            && !is_encrypted(source.table_parquet_options())
            && virtual_columns
                .all(|field| matches!(field.try_into(), Ok(ParquetVirtualColumn::RowNumber(_))));
        let options = &source.table_parquet_options().global;
        is_ours.then(|| (FileFormat::Parquet, options.clone()))
    }

    /// What was planned.
    pub fn config(&self) -> &FileScanConfig {
        &self.config
    }

    /// The columns of the table that are read from its files.
    pub fn file_columns(&self) -> Vec<usize> {
        let exprs = self.projection.expr_iter().chain(self.exact_filter());
        let columns = exprs.flat_map(|expr| collect_columns(&expr));
        let indices = columns.map(|column| column.index()).sorted().dedup();
        indices.filter(|&i| self.is_file_column(i)).collect()
    }

    /// Whether the output is only stored columns, their struct fields and partition columns.
    pub fn is_plain(&self) -> bool {
        let schema = self.config.file_source.table_schema();
        let given = schema.file_schema().fields().len() + schema.table_partition_cols().len();
        self.exact_filter().is_none()
            && self.projection.iter().all(|output| {
                let place = Place::of(output.expr.as_ref(), schema.table_schema());
                place.is_some_and(|place| place.column < given)
            })
    }

    /// Prepares to read one partition. Nothing is read until its stream is polled.
    pub fn partition(
        self: &Arc<Self>,
        index: usize,
        context: &Arc<TaskContext>,
        metrics: &ExecutionPlanMetricsSet,
    ) -> Result<Arc<PartitionScan>> {
        let runtime = context.runtime_env();
        let store = runtime.object_store(&self.config.object_store_url)?;
        let store = Storage::new(store, context.session_config(), self.requests.clone());
        let loads = Arc::clone(&self.footer_loads);
        let files = self.config.file_groups.iter().map(FileGroup::len).sum();
        let batch_size = context.session_config().batch_size();
        Ok(Arc::new(PartitionScan {
            scan: Arc::clone(self),
            index,
            context: Arc::clone(context),
            footers: Footers::new(store, &runtime, &self.options, loads, files),
            batch_size: self.config.batch_size.unwrap_or(batch_size).min(batch_size),
            metrics: ScanMetrics::new(metrics, index),
        }))
    }

    /// The predicate, if the plan relies on the scan to drop every row that fails it.
    pub fn exact_filter(&self) -> Option<Arc<dyn PhysicalExpr>> {
        let predicate = self.config.file_source.filter();
        predicate.filter(|_| self.options.pushdown_filters)
    }

    /// The limit, if it counts decoded rows: no filter comes between.
    fn decode_limit(&self) -> Option<usize> {
        self.config.limit.filter(|_| self.exact_filter().is_none())
    }

    fn is_file_column(&self, index: usize) -> bool {
        index < self.config.file_schema().fields().len()
    }
}

/// Whether `options` hold keys, or a way to get them.
pub fn is_encrypted(options: &TableParquetOptions) -> bool {
    options.crypto.file_decryption.is_some() || options.crypto.factory_id.is_some()
}

/// One run of one partition of a [`Scan`].
pub struct PartitionScan {
    scan: Arc<Scan>,
    index: usize,
    context: Arc<TaskContext>,
    footers: Footers,
    batch_size: usize,
    metrics: ScanMetrics,
}

/// Which side decodes the selections.
#[derive(Clone, Copy, PartialEq)]
enum Decoder {
    Host,
    Device,
}

type Selections<F> = BoxStream<'static, Result<(Arc<OpenFile>, Selection<F>)>>;

impl PartitionScan {
    /// What survives pruning in each of the partition's files, in order, up to the limit.
    fn selections<F: Prune>(self: &Arc<Self>, decoder: Decoder) -> Selections<F> {
        let limit = self.scan.decode_limit();
        // The host decodes one file at a time, and leaves the rest for idle partitions to take.
        let ahead = match (decoder, self.scan.config.limit) {
            (Decoder::Device, None) => {
                let execution = &self.context.session_config().options().execution;
                execution.meta_fetch_concurrency.get()
            }
            _ => 1,
        };
        let this = Arc::clone(self);
        let opened = stream::iter(self.files(decoder))
            .map(move |file| {
                let opening = Arc::clone(&this).open_or_blame::<F>(file, decoder);
                // Pruning takes the host's time, and the device's scans have few partitions.
                match decoder {
                    Decoder::Device => in_task(opening).left_future(),
                    Decoder::Host => opening.right_future(),
                }
            })
            .buffered(ahead)
            .try_filter_map(async |opened| Ok(opened))
            .boxed();
        let Some(limit) = limit else {
            return opened;
        };
        let state = (opened, limit, Arc::clone(self));
        let limited = stream::try_unfold(state, async |(mut opened, wanted, this)| {
            if wanted == 0 {
                return Ok(None);
            }
            let Some((file, mut selection)) = opened.try_next().await? else {
                return Ok(None);
            };
            selection = selection.slice(0, wanted);
            let indexed = F::find_pages(&this, &mut selection).await;
            indexed.map_err(|error| in_file(&selection.object, error))?;
            let wanted = wanted - selection.num_rows();
            Ok(Some(((file, selection), (opened, wanted, this))))
        });
        limited.boxed()
    }

    fn files(&self, decoder: Decoder) -> Box<dyn Iterator<Item = PartitionedFile> + Send> {
        let config = &self.scan.config;
        let files = config.file_groups[self.index].files().to_vec();
        if config.preserve_order || config.output_partitioning.is_some() {
            return Box::new(files.into_iter());
        }
        let files = config.file_source.reorder_files(files);
        let execution = &self.context.session_config().options().execution;
        // The device reads far ahead, so one partition would take every file.
        if decoder == Decoder::Device || !execution.enable_file_stream_work_stealing {
            return Box::new(files.into_iter());
        }
        Box::new(self.scan.queues.join(self.index, files, &self.context))
    }

    async fn open_or_blame<F: Prune>(
        self: Arc<Self>,
        file: PartitionedFile,
        decoder: Decoder,
    ) -> Result<Option<(Arc<OpenFile>, Selection<F>)>> {
        match catch_damage_async(self.open(&file, decoder)).await {
            // The file is sound but does not fit the table, and DataFusion's error says so first.
            Err(DataFusionError::Execution(why)) if why.starts_with("Cannot cast column") => {
                exec_err!("{why}, in '{}'", file.path())
            }
            opened => opened.map_err(|error| in_file(&file.object_meta, error)),
        }
    }
}
