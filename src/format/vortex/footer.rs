//! Reads footers into host memory, once for each version of a file.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow::datatypes::SchemaRef;
use datafusion::common::{DataFusionError, HashMap, Result, exec_datafusion_err, exec_err};
use datafusion::execution::cache::cache_manager::{CachedFileMetadataEntry, FileMetadata};
use datafusion::execution::runtime_env::RuntimeEnv;
use itertools::Itertools;
use object_store::ObjectMeta;
use rayon::prelude::*;
use vortex::arrow::ArrowSessionExt;
use vortex::file::{DeserializeStep, EOF_SIZE, Footer, MAGIC_BYTES, MAX_POSTSCRIPT_SIZE};
use vortex::layout::layouts::flat::Flat;
use vortex::session::registry::ReadContext;

use super::columns::Column;
use super::{SESSION, from_vortex};
use crate::format::errors::catch_damage;
use crate::format::limits::{check_footer_size, check_limit};
use crate::format::storage::Storage;
use crate::format::version::version;

/// A row group has about this many stored bytes, or fewer.
const GROUP_BYTES: u64 = 32 << 20;
/// Its rows are a power of two, as are those of the default writer's chunks of numbers. So few
/// segments belong to two groups.
const GROUP_ROWS: Range<u64> = 1 << 13..1 << 19;
/// A constant takes no room, however many its rows.
const MOST_ROWS: u64 = 1 << 39;
const MANY_SEGMENTS: usize = 2000;

/// A file's footer, and what has since been worked out from it.
pub struct VortexFooter {
    pub(super) stored: Footer,
    /// In the Arrow types that the vortex crates give it.
    pub(super) schema: SchemaRef,
    group_rows: usize,
    columns: Vec<OnceLock<Result<Column, Arc<DataFusionError>>>>,
    encodings: Option<ReadContext>,
}

impl VortexFooter {
    /// The footer of `object`, kept in DataFusion's cache but checked by version.
    pub async fn load(
        store: &Storage,
        runtime: &RuntimeEnv,
        object: &ObjectMeta,
    ) -> Result<Arc<Self>> {
        let cache = runtime.cache_manager.get_file_metadata_cache();
        if let Some(entry) = cache.get(&object.location)
            && let Some(Cached(footer)) = entry.file_metadata.as_any().downcast_ref()
            && version(&entry.meta) == version(object)
        {
            return Ok(Arc::clone(footer));
        }
        let footer = Arc::new(Self::read(store, object).await?);
        let cached = Arc::new(Cached(Arc::clone(&footer)));
        let entry = CachedFileMetadataEntry::new(object.clone(), cached);
        cache.put(&object.location, entry);
        Ok(footer)
    }

    pub(super) async fn read(store: &Storage, object: &ObjectMeta) -> Result<Self> {
        let stored = parse(store, object).await?;
        catch_damage(|| Self::try_new(stored, object.size))
    }

    fn try_new(stored: Footer, size: u64) -> Result<Self> {
        let schema = SESSION.arrow().to_arrow_schema(stored.dtype());
        let schema = Arc::new(schema.map_err(from_vortex)?);
        let ends = stored.segment_map().iter();
        if ends
            .map(|it| it.offset.saturating_add(it.length.into()))
            .max()
            > Some(size)
        {
            return exec_err!("the file is damaged: a segment lies past its {size} bytes");
        }
        let rows = stored.row_count();
        check_limit("it", rows, "rows", MOST_ROWS)?;
        let fitting = rows.saturating_mul(GROUP_BYTES) / size;
        let group_rows = 1 << fitting.clamp(GROUP_ROWS.start, GROUP_ROWS.end).ilog2();
        // Each flat layout holds the file's one list.
        let layouts = stored.layout().depth_first_traversal();
        let encodings = (layouts.map_while(Result::ok))
            .find_map(|layout| Some(layout.as_opt::<Flat>()?.array_ctx().clone()));
        Ok(Self {
            group_rows,
            columns: schema.fields().iter().map(|_| OnceLock::new()).collect(),
            encodings,
            schema,
            stored,
        })
    }

    /// The rows in the file.
    pub fn rows(&self) -> usize {
        self.stored.row_count() as usize
    }

    pub(super) fn row_group_count(&self) -> usize {
        self.rows().div_ceil(self.group_rows)
    }

    pub(super) fn row_group(&self, index: usize) -> Range<usize> {
        index * self.group_rows..self.rows().min((index + 1) * self.group_rows)
    }

    /// Where a top-level column's values and zone map are.
    pub(super) fn column(&self, index: usize) -> Result<&Column> {
        let find = || {
            Ok(catch_damage(|| {
                Column::try_new(self.stored.layout(), index)
            })?)
        };
        let column = self.columns[index].get_or_init(find).as_ref();
        column.map_err(|error| DataFusionError::Shared(Arc::clone(error)))
    }

    /// Finds the segments of `columns` now. In a large file the link waits for this, so it is
    /// shared between threads.
    pub(super) fn find_columns(&self, columns: &[usize]) -> Result<()> {
        let missing = columns
            .iter()
            .filter(|it| self.columns[**it].get().is_none());
        let find = |index: &usize| self.column(*index).map(drop);
        match self.stored.segment_map().len() > MANY_SEGMENTS {
            true => missing.collect_vec().into_par_iter().try_for_each(find),
            false => { missing }.try_for_each(find),
        }
    }

    /// The bytes of a segment.
    pub(super) fn segment(&self, id: u32) -> Result<Range<u64>> {
        match self.stored.segment_map().get(id as usize) {
            Some(segment) => Ok(segment.byte_range()),
            None => exec_err!("the file is damaged: it has no segment {id}"),
        }
    }

    /// The name of the encoding that arrays number `index`.
    pub(super) fn encoding(&self, index: u16) -> Option<&str> {
        let ids = self.encodings.as_ref()?.ids();
        Some(ids.get(usize::from(index))?.as_str())
    }
}

async fn parse(store: &Storage, object: &ObjectMeta) -> Result<Footer> {
    let first = (object.size).saturating_sub(u64::from(MAX_POSTSCRIPT_SIZE) + EOF_SIZE as u64);
    let tail = store.get(object, first..object.size).await?;
    if !tail.ends_with(&MAGIC_BYTES) {
        return exec_err!("it has no Vortex footer: it is cut off, or is not a Vortex file");
    }
    let mut parser = Footer::deserializer(tail.into(), SESSION.clone()).with_size(object.size);
    loop {
        let step = catch_damage(|| parser.deserialize().map_err(from_vortex));
        match step.map_err(|error| error.context("Its footer cannot be parsed"))? {
            DeserializeStep::Done(footer) => return Ok(footer),
            DeserializeStep::NeedMoreData { offset, len } => {
                check_footer_size(object.size.saturating_sub(offset) as usize)?;
                let more = store.get(object, offset..offset + len as u64).await?;
                parser.prefix_data(more.into());
            }
            DeserializeStep::NeedFileSize => return Err(exec_datafusion_err!("it has no size")),
        }
    }
}

struct Cached(Arc<VortexFooter>);

impl FileMetadata for Cached {
    fn as_any(&self) -> &dyn Any {
        self
    }

    /// The stored form, and about as much again each for the layouts, chunks and zone maps.
    fn memory_size(&self) -> usize {
        4 * self.0.stored.approx_byte_size().unwrap_or(0)
    }

    fn extra_info(&self) -> HashMap<String, String> {
        HashMap::new()
    }
}
