//! Gives a listed scan the statistics and sort order that its files' footers prove.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::catalog::Session;
use datafusion::common::stats::NdvFallback;
use datafusion::common::{Result, Statistics, TableReference};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{
    FileGroup, FileScanConfig, FileScanConfigBuilder, FileSource, ParquetSource,
};
use datafusion::execution::cache::cache_manager::{
    CachedFileMetadata, FileStatisticsCache, SchemaFingerprint, TableScopedPath,
};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_expr::LexOrdering;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use object_store::ObjectMeta;

use crate::format::parquet::footer::{Footers, reader_metadata};
use crate::format::parquet::statistics::{file_ordering, file_statistics};
use crate::format::read::{catch_damage_async, in_file, version};
use crate::format::storage::Storage;
#[cfg(feature = "vortex")]
use crate::format::vortex;
use crate::plan::without_unproven_bounds;

/// `config` with statistics, if the session collects them. Files beyond the first `rows_wanted`
/// rows are left out unopened.
pub async fn attach(
    config: FileScanConfig,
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

    let source = FooterStatistics::try_new(&config, state)?;
    let files = config.file_groups.iter().enumerate();
    let files = files.flat_map(|(group, files)| files.iter().map(move |file| (group, file)));
    let described = files.map(|(group, file)| source.describe(group, file));
    let described = described.collect_vec();
    let listed = described.len();
    let mut described = stream::iter(described).buffered(execution.meta_fetch_concurrency.get());
    let mut groups = vec![Vec::new(); config.file_groups.len()];
    let (mut kept, mut rows) = (0, 0usize);
    while rows <= rows_wanted
        && let Some((group, file)) = described.try_next().await?
    {
        let counted = file.statistics.as_ref().map(|s| s.num_rows);
        rows = rows.saturating_add(counted.and_then(|n| n.get_value().copied()).unwrap_or(0));
        groups[group].push(file);
        kept += 1;
    }
    if kept < listed {
        groups.retain(|group| !group.is_empty());
    }

    let schema = config.file_source.table_schema().table_schema();
    let groups = groups.into_iter().map(|files| with_total(files, schema));
    let groups: Vec<_> = groups.try_collect()?;
    let totals = groups.iter().filter_map(|g| g.file_statistics(None));
    let total = merge(totals, schema)?;
    let mut orderings = config.output_ordering.clone();
    if orderings.is_empty() {
        orderings.extend(common_ordering(&groups));
    }
    let config = FileScanConfigBuilder::from(config.clone())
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

fn with_total(files: Vec<PartitionedFile>, schema: &SchemaRef) -> Result<FileGroup> {
    let total = merge(files.iter().filter_map(|f| f.statistics.as_deref()), schema)?;
    Ok(FileGroup::new(files).with_statistics(Arc::new(total)))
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
struct FooterStatistics<'a> {
    store: Storage,
    runtime: &'a RuntimeEnv,
    source: &'a dyn FileSource,
    schema: &'a SchemaRef,
    /// An adapter may give any column values other than those stored.
    is_adapted: bool,
    cache: Option<Arc<FileStatisticsCache>>,
    cache_scope: TableReference,
    fingerprint: Arc<SchemaFingerprint>,
}

impl<'a> FooterStatistics<'a> {
    fn try_new(config: &'a FileScanConfig, state: &'a dyn Session) -> Result<Self> {
        let (runtime, url) = (state.runtime_env(), &config.object_store_url);
        Ok(Self {
            store: Storage::new(
                runtime.object_store(url)?,
                state.config(),
                Default::default(),
            ),
            runtime,
            source: config.file_source.as_ref(),
            schema: config.file_schema(),
            is_adapted: config.expr_adapter_factory.is_some(),
            cache: runtime.cache_manager.get_file_statistic_cache(),
            cache_scope: TableReference::partial(env!("CARGO_PKG_NAME"), url.as_str()),
            fingerprint: Arc::new(SchemaFingerprint::from_schema(config.file_schema())),
        })
    }

    async fn describe(
        &self,
        group: usize,
        file: &PartitionedFile,
    ) -> Result<(usize, PartitionedFile)> {
        let entry = catch_damage_async(self.entry(&file.object_meta)).await;
        let mut entry = entry.map_err(|error| in_file(&file.object_meta, error))?;
        if self.is_adapted {
            let unknown = Statistics::new_unknown(self.schema);
            entry.statistics = Arc::new(unknown.with_num_rows(entry.statistics.num_rows));
            entry.ordering = None;
        }
        let file = file.clone().with_statistics(entry.statistics);
        Ok((group, file.with_ordering(entry.ordering)))
    }

    async fn entry(&self, object: &ObjectMeta) -> Result<CachedFileMetadata> {
        let key = TableScopedPath {
            table: Some(self.cache_scope.clone()),
            path: object.location.clone(),
        };
        if let Some(entry) = self.cache.as_ref().and_then(|cache| cache.get(&key))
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
        if let Some(cache) = &self.cache {
            cache.put(&key, entry.clone());
        }
        Ok(entry)
    }

    async fn read(&self, object: &ObjectMeta) -> Result<(Statistics, Option<LexOrdering>)> {
        #[cfg(feature = "vortex")]
        if self.source.is::<vortex::source::PruningVortexSource>() {
            let footer =
                vortex::footer::VortexFooter::load(&self.store, self.runtime, object).await?;
            return Ok((
                vortex::statistics::file_statistics(footer, self.schema),
                None,
            ));
        }
        let Some(source) = self.source.downcast_ref::<ParquetSource>() else {
            return Ok((Statistics::new_unknown(self.schema), None));
        };
        let (store, options) = (self.store.clone(), &source.table_parquet_options().global);
        let footers = Footers::new(store, self.runtime, options, Arc::default());
        let metadata = reader_metadata(footers.footer(object).await?, None, self.schema, options)?;
        let ordering = file_ordering(&metadata, self.schema);
        Ok((file_statistics(&metadata, self.schema)?, ordering))
    }
}
