//! Gives a listed scan the statistics and sort order that its files' footers prove.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::catalog::Session;
use datafusion::common::stats::NdvFallback;
use datafusion::common::{ColumnStatistics, Result, Statistics, TableReference};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{
    FileGroup, FileScanConfig, FileScanConfigBuilder, FileSource, ParquetSource,
};
use datafusion::execution::cache::cache_manager::{
    CachedFileMetadata, FileStatisticsCache, SchemaFingerprint, TableScopedPath,
};
use datafusion::physical_expr::LexOrdering;
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use itertools::Itertools;
use object_store::{ObjectMeta, ObjectStore};

use crate::device::in_task;
use crate::format::cache_share::CacheShare;
use crate::format::errors::{catch_damage_async, in_file};
use crate::format::local::is_stamped;
use crate::format::parquet::footer::Footers;
use crate::format::parquet::metadata::TableTypes;
use crate::format::parquet::statistics::{file_ordering, file_statistics};
use crate::format::storage::{SMALL_FILE_BYTES, Storage};
use crate::format::version::version;
#[cfg(feature = "vortex")]
use crate::format::vortex;
use crate::plan::without_unproven_bounds;
use crate::scan::KnownFooter;

/// `config` with statistics, if the session collects them. Files beyond the first `rows_wanted`
/// rows are left out unopened.
pub async fn attach(
    mut config: FileScanConfig,
    rows_wanted: Option<usize>,
    state: &dyn Session,
) -> Result<FileScanConfig> {
    if !state.config().collect_statistics() {
        return Ok(config);
    }
    // Leaving files out could break a declared order or partitioning.
    let is_free = config.output_ordering.is_empty() && config.output_partitioning.is_none();
    let rows_wanted = rows_wanted.filter(|_| is_free).unwrap_or(usize::MAX);
    let execution = &state.config_options().execution;

    let listed = config.file_groups.iter().map(FileGroup::len).sum();
    let source = Arc::new(FooterStatistics::try_new(&config, state, listed)?);
    let at_once = execution.meta_fetch_concurrency.get();
    // A task for each of thousands of local files would cost as much as their footers.
    let is_local = config
        .file_groups
        .iter()
        .flat_map(FileGroup::iter)
        .all(|it| is_stamped(&it.object_meta));
    let each = match is_local && rows_wanted == usize::MAX {
        true => (listed / (4 * at_once)).max(1),
        false => 1,
    };
    let room = |group: &FileGroup| (Vec::with_capacity(group.len()), Vec::new());
    let mut groups = config.file_groups.iter().map(room).collect_vec();
    let mut parts = Vec::new();
    for (group, files) in std::mem::take(&mut config.file_groups)
        .into_iter()
        .enumerate()
    {
        let mut files = files.into_inner().into_iter();
        while files.len() > 0 {
            parts.push((group, files.by_ref().take(each).collect_vec()));
        }
    }
    let start = |(group, files): (usize, _)| {
        in_task(Arc::clone(&source).describe_all(files)).map_ok(move |files| (group, files))
    };
    let mut described = stream::iter(parts).map(start).buffered(at_once).boxed();
    let (mut kept, mut rows) = (0, 0usize);
    while rows <= rows_wanted
        && let Some((group, (files, total))) = described.try_next().await?
    {
        rows = rows.saturating_add(total.num_rows.get_value().copied().unwrap_or(0));
        kept += files.len();
        let (all, totals): &mut (Vec<_>, Vec<_>) = &mut groups[group];
        all.extend(files);
        totals.push(total);
    }
    if kept < listed {
        groups.retain(|(files, _)| !files.is_empty());
    }

    let schema = &source.table_schema;
    let groups = groups.into_iter().map(|(files, totals)| {
        let total = merge(totals.iter(), schema)?;
        Ok(FileGroup::new(files).with_statistics(Arc::new(total)))
    });
    let groups = groups.collect::<Result<Vec<_>>>()?;
    let totals = groups.iter().filter_map(|g| g.file_statistics(None));
    let total = merge(totals, schema)?;
    let mut orderings = config.output_ordering.clone();
    if orderings.is_empty() {
        orderings.extend(common_ordering(&groups));
    }
    let config = FileScanConfigBuilder::from(config)
        .with_file_groups(groups)
        .with_statistics(if kept < listed {
            total.to_inexact()
        } else {
            total
        })
        .with_output_ordering(orderings)
        .build();
    let mut config = without_unproven_bounds(&config).unwrap_or(config);
    if execution.split_file_groups_by_statistics && config.output_partitioning.is_none() {
        chain_sorted_files(&mut config, state.config().target_partitions());
    }
    Ok(config)
}

/// Regroups the files so that each partition is sorted, if `partitions` are enough for that.
fn chain_sorted_files(config: &mut FileScanConfig, partitions: usize) {
    let Some(ordering) = config.output_ordering.first() else {
        return;
    };
    let groups = FileScanConfig::split_groups_by_statistics_with_target_partitions(
        config.file_source.table_schema().table_schema(),
        &config.file_groups,
        ordering,
        partitions,
    );
    if let Some(groups) = groups.ok().filter(|groups| groups.len() <= partitions) {
        config.file_groups = groups;
    }
}

fn merge<'a>(
    parts: impl Iterator<Item = &'a Statistics>,
    schema: &SchemaRef,
) -> Result<Statistics> {
    Statistics::try_merge_iter_with_ndv_fallback(parts, schema, NdvFallback::Max)
}

/// The longest order that every file is in.
fn common_ordering(groups: &[FileGroup]) -> Option<LexOrdering> {
    let files = groups.iter().flat_map(FileGroup::iter);
    let common = files.map(|file| file.ordering.clone()).reduce(|a, b| {
        let keys = a?.into_iter().zip(b?).take_while(|(a, b)| a == b);
        LexOrdering::new(keys.map(|(key, _)| key))
    });
    common.flatten()
}

/// The statistics of one table's files, kept in DataFusion's cache apart from its own.
struct FooterStatistics {
    store: Arc<dyn ObjectStore>,
    footers: Footers,
    types: TableTypes,
    #[cfg(feature = "vortex")]
    runtime: Arc<datafusion::execution::runtime_env::RuntimeEnv>,
    source: Arc<dyn FileSource>,
    schema: SchemaRef,
    /// With the hive columns.
    table_schema: SchemaRef,
    /// An adapter may give any column values other than those stored.
    is_adapted: bool,
    cache: Option<(Arc<FileStatisticsCache>, CacheShare)>,
    cache_scope: TableReference,
    fingerprint: Arc<SchemaFingerprint>,
}

impl FooterStatistics {
    fn try_new(config: &FileScanConfig, state: &dyn Session, files: usize) -> Result<Self> {
        let (runtime, url) = (state.runtime_env(), &config.object_store_url);
        let store = runtime.object_store(url)?;
        let storage = Storage::new(Arc::clone(&store), state.config(), Default::default());
        let options = match config.file_source.downcast_ref::<ParquetSource>() {
            Some(source) => &source.table_parquet_options().global,
            None => &state.config_options().execution.parquet,
        };
        let cache = runtime.cache_manager.get_file_statistic_cache();
        Ok(Self {
            store,
            types: TableTypes::new(Arc::clone(config.file_schema()), options.clone()),
            footers: Footers::new(storage, runtime, options, Arc::default(), files),
            #[cfg(feature = "vortex")]
            runtime: Arc::clone(runtime),
            source: Arc::clone(&config.file_source),
            schema: Arc::clone(config.file_schema()),
            table_schema: Arc::clone(config.file_source.table_schema().table_schema()),
            is_adapted: config.expr_adapter_factory.is_some(),
            cache: cache.map(|it| (Arc::clone(&it), CacheShare::new(files, it.cache_limit()))),
            cache_scope: TableReference::partial(env!("CARGO_PKG_NAME"), url.as_str()),
            fingerprint: Arc::new(SchemaFingerprint::from_schema(config.file_schema())),
        })
    }

    /// `files` with their statistics, and the total of those.
    async fn describe_all(
        self: Arc<Self>,
        files: Vec<PartitionedFile>,
    ) -> Result<(Vec<PartitionedFile>, Statistics)> {
        let mut described = Vec::with_capacity(files.len());
        for file in files {
            described.push(self.describe(file).await?);
        }
        let parts = described.iter().filter_map(|it| it.statistics.as_deref());
        let total = merge(parts, &self.table_schema)?;
        Ok((described, total))
    }

    async fn describe(&self, mut file: PartitionedFile) -> Result<PartitionedFile> {
        let entry = catch_damage_async(self.entry(&file.object_meta)).await;
        let mut entry = entry.map_err(|error| in_file(&file.object_meta, error))?;
        if self.is_adapted {
            let unknown = Statistics::new_unknown(&self.schema);
            entry.statistics = Arc::new(unknown.with_num_rows(entry.statistics.num_rows));
            entry.ordering = None;
        } else if file.object_meta.size > SMALL_FILE_BYTES
            && let Some(footer) = self.footers.cached(&file.object_meta)
        {
            let store = Arc::clone(&self.store);
            file = file.with_extension(KnownFooter { store, footer });
        }
        let file = file.with_statistics(entry.statistics);
        Ok(file.with_ordering(entry.ordering))
    }

    async fn entry(&self, object: &ObjectMeta) -> Result<CachedFileMetadata> {
        let key = TableScopedPath {
            table: Some(self.cache_scope.clone()),
            path: object.location.clone(),
        };
        if let Some(entry) = self.cache.as_ref().and_then(|(cache, _)| cache.get(&key))
            && version(&entry.meta) == version(object)
            && entry.schema_fingerprint == self.fingerprint
        {
            return Ok(entry);
        }
        let (statistics, ordering) = self.read(object).await?;
        let entry = CachedFileMetadata::new(
            object.clone(),
            Arc::clone(&self.fingerprint),
            Arc::new(statistics),
            ordering,
        );
        let bytes = self.schema.fields().len() * size_of::<ColumnStatistics>();
        if let Some((cache, share)) = &self.cache
            && share.admits(object, bytes)
        {
            cache.put(&key, entry.clone());
        }
        Ok(entry)
    }

    async fn read(&self, object: &ObjectMeta) -> Result<(Statistics, Option<LexOrdering>)> {
        #[cfg(feature = "vortex")]
        if self.source.is::<vortex::source::PruningVortexSource>() {
            let footer =
                vortex::footer::VortexFooter::load(self.footers.store(), &self.runtime, object)
                    .await?;
            return Ok((
                vortex::statistics::file_statistics(footer, &self.schema),
                None,
            ));
        }
        let schema = &self.schema;
        if !self.source.is::<ParquetSource>() {
            return Ok((Statistics::new_unknown(schema), None));
        }
        let metadata = self.types.pair(self.footers.footer(object).await?, None)?;
        let ordering = file_ordering(&metadata, schema);
        Ok((file_statistics(&metadata, schema), ordering))
    }
}
