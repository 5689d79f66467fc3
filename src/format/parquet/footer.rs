//! Reads footers and page indexes into host memory, once for each version of a file.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use datafusion::common::config::ParquetOptions;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err, exec_err};
use datafusion::datasource::physical_plan::parquet::metadata::CachedParquetMetaData;
use datafusion::execution::cache::cache_manager::{CachedFileMetadataEntry, FileMetadataCache};
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::FutureExt;
use futures::future::{BoxFuture, WeakShared};
use object_store::ObjectMeta;
use object_store::path::Path;
use parking_lot::Mutex;
use parquet::DecodeResult;
use parquet::arrow::parquet_to_arrow_schema;
use parquet::errors::ParquetError;
use parquet::file::FOOTER_SIZE;
use parquet::file::metadata::{
    FooterTail, PageIndexPolicy, ParquetMetaData, ParquetMetaDataPushDecoder, ParquetMetaDataReader,
};

use super::metadata::Metadata;
use super::shape::{check_footer, check_offset_indexes, offset_index_starts};
use crate::format::VORTEX_ADVICE;
use crate::format::cache_share::CacheShare;
use crate::format::errors::{catch_damage, catch_damage_async};
use crate::format::limits::check_footer_size;
use crate::format::local::is_stamped;
use crate::format::storage::Storage;
use crate::format::version::version;

/// A second read of a local file costs less than copying much that is not needed.
const LOCAL_PREFETCH: usize = 16 << 10;

type Load = BoxFuture<'static, Result<Arc<ParquetMetaData>, Arc<DataFusionError>>>;

/// The loads under way, by file and whether it is the page index that is being loaded.
/// Partitions that read ranges of one file share them.
#[derive(Default)]
pub struct FooterLoads(Mutex<HashMap<(Path, bool), WeakShared<Load>>>);

/// The footers of the files in one store, kept in DataFusion's cache but checked by version.
#[derive(Clone)]
pub struct Footers {
    store: Storage,
    cache: Arc<FileMetadataCache>,
    share: CacheShare,
    prefetch: Option<usize>,
    loads: Arc<FooterLoads>,
}

impl Footers {
    /// The footers of so many `files` in `store`, each first read with `options.metadata_size_hint`
    /// bytes of its file.
    pub fn new(
        store: Storage,
        runtime: &RuntimeEnv,
        options: &ParquetOptions,
        loads: Arc<FooterLoads>,
        files: usize,
    ) -> Self {
        let cache = runtime.cache_manager.get_file_metadata_cache();
        Self {
            store,
            share: CacheShare::new(files, cache.cache_limit()),
            cache,
            prefetch: options.metadata_size_hint,
            loads,
        }
    }

    /// The store that holds the files.
    pub fn store(&self) -> &Storage {
        &self.store
    }

    /// The footer of `object`, with the page index only if that happens to be cached.
    pub async fn footer(&self, object: &ObjectMeta) -> Result<Arc<ParquetMetaData>> {
        if let Some(footer) = self.cached(object) {
            return Ok(footer);
        }
        let (store, file, size) = (self.store.clone(), object.clone(), object.size);
        let most = if is_stamped(object) {
            LOCAL_PREFETCH
        } else {
            usize::MAX
        };
        let prefetch = self.prefetch.unwrap_or(0).clamp(FOOTER_SIZE, most);
        let load = async move {
            let last = |bytes: usize| store.get(&file, size.saturating_sub(bytes as u64)..size);
            let mut tail = last(prefetch).await?;
            let length = parse_tail(&tail, size)?.metadata_length() + FOOTER_SIZE;
            if length > tail.len() {
                tail = last(length).await?;
            }
            let footer = tail.slice(tail.len() - length..);
            if parse_tail(&footer, size)?.is_encrypted_footer() {
                // The parquet crate's own words.
                let reason = "Parquet file has an encrypted footer but decryption properties were not provided";
                return Err(ParquetError::General(reason.into()).into());
            }
            parse_footer(&footer[..length - FOOTER_SIZE])
        };
        self.load_once(object, false, load).await
    }

    /// `metadata` with the page index, if the file has one.
    pub async fn with_page_index(
        &self,
        object: &ObjectMeta,
        mut metadata: Metadata,
    ) -> Result<Metadata> {
        let footer = Arc::clone(metadata.footer());
        let mut chunks = footer.row_groups().iter().flat_map(|group| group.columns());
        if footer.offset_index().is_some() || chunks.any(|c| c.offset_index_offset().is_none()) {
            return Ok(metadata);
        }
        metadata.footer = match self.cached(object) {
            Some(cached) if cached.offset_index().is_some() => cached,
            _ => {
                let load = read_page_index(self.store.clone(), object.clone(), footer);
                self.load_once(object, true, load).await?
            }
        };
        Ok(metadata)
    }

    /// The footer of `object`, if that takes no read.
    pub fn cached(&self, object: &ObjectMeta) -> Option<Arc<ParquetMetaData>> {
        let entry = self.cache.get(&object.location)?;
        let footer = entry.file_metadata.as_any();
        let footer = footer.downcast_ref::<CachedParquetMetaData>()?;
        (version(&entry.meta) == version(object)).then(|| Arc::clone(footer.parquet_metadata()))
    }

    /// Runs `load` and caches its result, unless the same load is under way. Whoever waits drives
    /// it, so a partition that is not being read holds up no other.
    async fn load_once(
        &self,
        object: &ObjectMeta,
        page_index: bool,
        load: impl Future<Output = Result<ParquetMetaData>> + Send + 'static,
    ) -> Result<Arc<ParquetMetaData>> {
        let key = (object.location.clone(), page_index);
        let (cache, share, object) = (Arc::clone(&self.cache), self.share, object.clone());
        let load = async move {
            let footer = Arc::new(catch_damage_async(load).await?);
            if share.admits(&object, footer.memory_size()) {
                let cached = Arc::new(CachedParquetMetaData::new(Arc::clone(&footer)));
                let location = object.location.clone();
                cache.put(&location, CachedFileMetadataEntry::new(object, cached));
            }
            Ok(footer)
        };
        let shared = {
            let mut loads = self.loads.0.lock();
            let under_way = loads.get(&key).and_then(WeakShared::upgrade);
            let shared = under_way.unwrap_or_else(|| load.boxed().shared());
            loads.extend(shared.downgrade().map(|weak| (key.clone(), weak)));
            shared
        };
        let footer = shared.await;
        self.loads.0.lock().remove(&key);
        footer.map_err(DataFusionError::Shared)
    }
}

async fn read_page_index(
    store: Storage,
    object: ObjectMeta,
    footer: Arc<ParquetMetaData>,
) -> Result<ParquetMetaData> {
    let starts = offset_index_starts(&footer);
    let footer = Arc::unwrap_or_clone(footer);
    let mut decoder = ParquetMetaDataPushDecoder::try_new_with_metadata(object.size, footer)?
        .with_page_index_policy(PageIndexPolicy::Optional);
    loop {
        match decoder.try_decode()? {
            DecodeResult::NeedsData(ranges) => {
                for range in ranges {
                    let bytes = store.get(&object, range.clone()).await?;
                    check_offset_indexes(&starts, &range, &bytes)?;
                    decoder.push_range(range, bytes)?;
                }
            }
            DecodeResult::Data(indexed) => return Ok(indexed),
            DecodeResult::Finished => return exec_err!("its page index cannot be read"),
        }
    }
}

/// Checks what DataFusion reads of one file while it infers a schema, before it parses that: the
/// file's end, the footer if that is longer, and the page index.
#[derive(Debug, Default)]
pub struct MetadataReads {
    is_encrypted: bool,
    /// Where they start.
    offset_indexes: Vec<u64>,
}

impl MetadataReads {
    /// Checks the `bytes` at `range` of a file of `size`, and says whether more should follow.
    pub fn check(&mut self, range: &Range<u64>, bytes: &[u8], size: u64) -> Result<bool> {
        let footer = if range.end >= size {
            let end = parse_tail(bytes, size)?;
            self.is_encrypted = end.is_encrypted_footer();
            match bytes.len().checked_sub(end.metadata_length() + FOOTER_SIZE) {
                Some(start) => Some(&bytes[start..bytes.len() - FOOTER_SIZE]),
                None => return Ok(true),
            }
        } else {
            (range.end + FOOTER_SIZE as u64 == size).then_some(bytes)
        };
        if let Some(footer) = footer.filter(|_| !self.is_encrypted) {
            let footer = parse_footer(footer)?;
            let file = footer.file_metadata();
            // Arrow panics on some damage to the schema that its writers embed.
            let schema = || parquet_to_arrow_schema(file.schema_descr(), file.key_value_metadata());
            catch_damage(|| Ok(schema()?))?;
            self.offset_indexes = offset_index_starts(&footer);
        }
        check_offset_indexes(&self.offset_indexes, range, bytes)?;
        // The whole index is read again if only a part of it came with the footer.
        Ok(footer.is_some() && !self.offset_indexes.iter().all(|at| range.contains(at)))
    }
}

/// The footer's length and kind, from the last bytes of a file of `size`.
fn parse_tail(tail: &[u8], size: u64) -> Result<FooterTail> {
    if tail.ends_with(b"VTXF") {
        return exec_err!("{VORTEX_ADVICE}");
    }
    let Some(Ok(end)) = tail.last_chunk().map(FooterTail::try_new) else {
        return exec_err!("it has no Parquet footer: it is cut off, or is not a Parquet file");
    };
    let length = end.metadata_length();
    if (length + FOOTER_SIZE) as u64 > size {
        return exec_err!("the file is damaged: its footer claims {length} bytes of its {size}");
    }
    check_footer_size(length).map(|()| end)
}

/// Parses a footer without its last eight bytes.
pub fn parse_footer(footer: &[u8]) -> Result<ParquetMetaData> {
    check_footer(footer)?;
    catch_damage(|| {
        let parsed = ParquetMetaDataReader::decode_metadata(footer);
        parsed.map_err(|error| exec_datafusion_err!("its footer is damaged: {error}"))
    })
}
