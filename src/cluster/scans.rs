//! Carries our scans through DataFusion's encoding of plans.
//!
//! That encoding knows no Vortex and drops files' versions, without which a worker would mix or
//! cache two versions of a file. So each scan travels as a Parquet scan, with the rest as notes
//! after each file's partition values.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Result, ScalarValue, internal_datafusion_err, not_impl_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig, FileSource, ParquetSource};
use datafusion::datasource::source::DataSourceExec;

use super::Plan;
use crate::plan::files_of;
use crate::scan::{KnownFooter, Scan};

/// `plan` ready to be encoded. Fails if a scan has more that the encoding would drop.
pub(super) fn pack(plan: Plan) -> Result<Plan> {
    map_scans(plan, |config| {
        let (source, mut files) = (
            &config.file_source,
            config.file_groups.iter().flat_map(FileGroup::iter),
        );
        let is_ours = Scan::can_read(config);
        // A footer is only for the planner.
        let has_extension = |file: &PartitionedFile| {
            file.extensions.len() > usize::from(file.extensions.contains::<KnownFooter>())
        };
        let lost = [
            (
                source.is::<ParquetSource>() && !is_ours,
                "its own reader or keys",
            ),
            (files.any(has_extension), "a selection of rows"),
            (
                config.expr_adapter_factory.is_some(),
                "an expression adapter",
            ),
            (config.output_partitioning.is_some(), "declared partitions"),
            (
                config.file_compression_type.is_compressed(),
                "compressed text",
            ),
            (
                config.limit > Some(u32::MAX as usize),
                "a limit of over 32 bits",
            ),
        ];
        if let Some((_, what)) = lost.iter().find(|(has, _)| *has) {
            return not_impl_err!("a scan has {what}");
        }
        if !is_ours {
            return Ok(None);
        }

        let packed = parquet_source(source.as_ref())?;
        if !packed.table_schema().virtual_columns().is_empty() {
            return not_impl_err!("a scan numbers its rows");
        }
        Ok(Some(rebuilt(config, packed, |file| {
            file.partition_values.extend([
                ScalarValue::from(source.is::<ParquetSource>()),
                ScalarValue::from(config.preserve_order),
                ScalarValue::Utf8(file.object_meta.e_tag.clone()),
                ScalarValue::Utf8(file.object_meta.version.clone()),
            ]);
        })))
    })
}

/// Undoes [`pack`] on a decoded plan.
pub(super) fn unpack(plan: Plan) -> Result<Plan> {
    map_scans(plan, |config| {
        use ScalarValue::Boolean;
        let (packed, columns) = (
            config.file_source.as_ref(),
            config.table_partition_cols().len(),
        );
        let first = config.file_groups.iter().flat_map(FileGroup::iter).next();
        let notes = first.and_then(|file| file.partition_values.get(columns..));
        let Some(
            &[
                Boolean(Some(is_parquet)),
                Boolean(Some(preserve_order)),
                _,
                _,
            ],
        ) = notes
        else {
            return Ok(None);
        };
        // Decoding gave it DataFusion's reader, so a Parquet source is made anew too.
        let source = match is_parquet {
            true => parquet_source(packed)?,
            false => vortex_source(packed)?,
        };
        let mut config = rebuilt(config, source, |file| {
            let mut last = || Some(file.partition_values.pop()?.try_as_str()??.to_owned());
            (file.object_meta.version, file.object_meta.e_tag) = (last(), last());
            file.partition_values.truncate(columns);
        });
        config.preserve_order = preserve_order;
        Ok(Some(config))
    })
}

fn map_scans(
    plan: Plan,
    rewrite: impl Fn(&FileScanConfig) -> Result<Option<FileScanConfig>>,
) -> Result<Plan> {
    let rewritten = plan.transform_up(|node| {
        Ok(match files_of(&node).map(&rewrite).transpose()?.flatten() {
            Some(config) => Transformed::yes(DataSourceExec::from_data_source(config) as Plan),
            None => Transformed::no(node),
        })
    });
    rewritten.data()
}

fn rebuilt(
    config: &FileScanConfig,
    source: Arc<dyn FileSource>,
    change: impl Fn(&mut PartitionedFile),
) -> FileScanConfig {
    let mut config = config.clone();
    config.file_source = source;
    for group in &mut config.file_groups {
        (0..group.len()).for_each(|index| change(&mut group[index]));
    }
    config
}

/// A source with the schema, predicate and projection of `like`, and any Parquet options.
fn parquet_source(like: &dyn FileSource) -> Result<Arc<dyn FileSource>> {
    let mut source = ParquetSource::new(like.table_schema().clone());
    if let Some(like) = like.downcast_ref::<ParquetSource>() {
        source = source.with_table_parquet_options(like.table_parquet_options().clone());
    }
    if let Some(predicate) = like.filter() {
        source = source.with_predicate(predicate);
    }
    projected(&source, like)
}

#[cfg(feature = "vortex")]
fn vortex_source(like: &dyn FileSource) -> Result<Arc<dyn FileSource>> {
    use crate::format::vortex::source::PruningVortexSource;

    projected(
        &PruningVortexSource::new(like.table_schema().clone(), like.filter()),
        like,
    )
}

#[cfg(not(feature = "vortex"))]
fn vortex_source(_: &dyn FileSource) -> Result<Arc<dyn FileSource>> {
    not_impl_err!(
        "The worker cannot read the table: {}",
        crate::format::VORTEX_ADVICE
    )
}

fn projected(source: &dyn FileSource, like: &dyn FileSource) -> Result<Arc<dyn FileSource>> {
    let projected = like
        .projection()
        .map(|it| source.try_pushdown_projection(it));
    (projected.transpose()?.flatten()).ok_or_else(|| internal_datafusion_err!("No projection"))
}
