//! The object store through which DataFusion lists our tables and infers their schemas.
//!
//! - Names that begin with `_` or `.` are not data.
//! - The folder of a Delta or Iceberg table is refused.
//! - A cached footer goes when its file's version changes.
//! - A footer that is bad or past the limits is an error that names its file.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::execution::cache::cache_manager::FileMetadataCache;
use datafusion::execution::object_store::ObjectStoreRegistry;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt, future};
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, PutMultipartOptions, PutOptions, PutPayload, PutResult, RenameOptions,
};
use parking_lot::Mutex;
use parquet::file::FOOTER_SIZE;
use url::Url;

use super::local;
use super::versions::{ensure_version, settle};
use crate::format::errors::in_file;
use crate::format::parquet::footer::MetadataReads;
use crate::format::version::{UNWRAPPED, unwrapped, version};

type StoreResult<T> = object_store::Result<T>;

/// Which files the corrections apply to.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scope {
    /// The stores serve a whole session, whose other tables and formats must see no change: only
    /// files named `*.parquet`.
    Session,
    /// The stores serve one table: every file.
    Table,
}

/// Whether a file or folder of this name is not data. `_key=value` is a hive folder.
pub fn is_hidden(name: &str) -> bool {
    name.starts_with('.') || name.starts_with('_') && !name.contains('=')
}

#[derive(Debug)]
pub(super) struct CheckedStores {
    pub(super) inner: Arc<dyn ObjectStoreRegistry>,
    pub(super) footers: Arc<FileMetadataCache>,
    pub(super) scope: Scope,
}

impl ObjectStoreRegistry for CheckedStores {
    fn register_store(
        &self,
        url: &Url,
        store: Arc<dyn ObjectStore>,
    ) -> Option<Arc<dyn ObjectStore>> {
        self.inner.register_store(url, store)
    }

    fn deregister_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        self.inner.deregister_store(url)
    }

    fn get_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        // A table's corrections include the session's, which would parse each footer once more.
        // A user's own registry may know a store only by its exact URL.
        let inner =
            (self.inner.get_store(&unwrapped(url))).or_else(|_| self.inner.get_store(url))?;
        if url.fragment() == Some(UNWRAPPED) {
            return Ok(inner);
        }
        Ok(Arc::new(CheckedStore {
            is_file_system: url.scheme() == "file" && local::is_file_system(inner.as_ref()),
            is_web_server: matches!(url.scheme(), "http" | "https"),
            metadata_reads: Arc::default(),
            inner,
            footers: Arc::clone(&self.footers),
            scope: self.scope,
        }))
    }
}

#[derive(Clone)]
struct CheckedStore {
    inner: Arc<dyn ObjectStore>,
    is_file_system: bool,
    is_web_server: bool,
    /// Of the files whose metadata DataFusion has read in part.
    metadata_reads: Arc<Mutex<HashMap<Path, MetadataReads>>>,
    footers: Arc<FileMetadataCache>,
    scope: Scope,
}

impl CheckedStore {
    fn covers(&self, path: &Path) -> bool {
        self.scope == Scope::Table || path.extension() == Some("parquet")
    }

    /// Readies DataFusion to read the footer of a file that it has just found.
    async fn found(&self, mut file: ObjectMeta, listed_at: SystemTime) -> ObjectMeta {
        if !self.covers(&file.location) {
            return file;
        }
        settle(&file, self.is_web_server, listed_at).await;
        ensure_version(&mut file);
        let cached = self.footers.get(&file.location);
        if cached.is_some_and(|cached| version(&cached.meta) != version(&file)) {
            self.footers.remove(&file.location);
        }
        // It would refuse a shorter file unread and unnamed. This way, the read says what is wrong.
        if file.size > 0 && file.location.extension() == Some("parquet") {
            file.size = file.size.max(FOOTER_SIZE as u64);
        }
        file
    }

    /// Whether `file` should be listed under `folder`.
    fn is_listed(&self, folder: &Path, file: &ObjectMeta) -> StoreResult<bool> {
        if !self.covers(&file.location) {
            return Ok(true);
        }
        let below = file.location.prefix_match(folder).into_iter().flatten();
        let below: Vec<_> = below.collect();
        let below: Vec<&str> = below.iter().map(AsRef::as_ref).collect();
        let checked = match self.scope {
            Scope::Session => &below[below.len().saturating_sub(1)..],
            Scope::Table => &below,
        };
        match checked {
            ["_delta_log", _, ..] => Err(refusal(folder, "a Delta", "delta-rs")),
            ["metadata", name] if name.contains(".metadata.json") => {
                Err(refusal(folder, "an Iceberg", "iceberg-rust"))
            }
            _ => Ok(!checked.iter().any(|name| is_hidden(name))),
        }
    }

    /// A filter on hive columns lists only their folder, which would miss a Delta log above it.
    fn delta_log_above(&self, folder: &Path) -> BoxStream<'static, StoreResult<ObjectMeta>> {
        let mut root: Vec<_> = folder.parts().collect();
        while root.pop_if(|part| part.as_ref().contains('=')).is_some() {}
        let root = Path::from_iter(root);
        if self.scope == Scope::Session || root == *folder {
            return stream::empty().boxed();
        }
        let log = self.inner.list(Some(&root.clone().join("_delta_log")));
        // Permission to list a table need not reach above it, so a failure here is no error.
        let log = log.take(1).filter(|entry| future::ready(entry.is_ok()));
        log.map(move |_| Err(refusal(&root, "a Delta", "delta-rs")))
            .boxed()
    }
}

fn refusal(folder: &Path, format: &str, library: &str) -> object_store::Error {
    store_error(exec_datafusion_err!(
        "'{folder}' is {format} table. Its folder also holds files that were since replaced or \
         deleted, so read it through the table provider of {library}"
    ))
}

fn store_error(error: DataFusionError) -> object_store::Error {
    object_store::Error::Generic {
        store: "Parquet",
        source: Box::new(error),
    }
}

impl fmt::Debug for CheckedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.inner, f)
    }
}

impl fmt::Display for CheckedStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.inner, f)
    }
}

#[async_trait]
impl ObjectStore for CheckedStore {
    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, StoreResult<ObjectMeta>> {
        let folder = prefix.cloned().unwrap_or_default();
        let above = self.delta_log_above(&folder);
        let files = match self.is_file_system {
            true => local::list(&folder).map_err(store_error).boxed(),
            false => self.inner.list(prefix),
        };
        let (listing, listed_at) = (Arc::new((self.clone(), folder)), SystemTime::now());
        let files = files.try_filter_map(move |file| {
            let listing = Arc::clone(&listing);
            async move {
                let (this, folder) = &*listing;
                match this.is_listed(folder, &file)? {
                    true => Ok(Some(this.found(file, listed_at).await)),
                    false => Ok(None),
                }
            }
        });
        above.chain(files).boxed()
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> StoreResult<GetResult> {
        let is_head = options.head;
        let mut result = self.inner.get_opts(path, options).await?;
        if !is_head {
            return Ok(result);
        }
        if let (GetResultPayload::File(file, _), true) = (&result.payload, self.is_file_system) {
            let metadata = file.metadata().map_err(|error| store_error(error.into()))?;
            result.meta = local::describe(path.clone(), &metadata);
        }
        result.meta = self.found(result.meta, SystemTime::now()).await;
        Ok(result)
    }

    /// DataFusion fetches each part of a file's metadata as a single range.
    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> StoreResult<Vec<Bytes>> {
        let ([range], true) = (ranges, self.covers(path)) else {
            return self.inner.get_ranges(path, ranges).await;
        };
        let options = GetOptions::new().with_range(Some(range.clone()));
        let result = self.inner.get_opts(path, options).await?;
        let file = result.meta.clone();
        let bytes = result.bytes().await?;
        let under_way = self.metadata_reads.lock().remove(path);
        if let Some(mut reads) = under_way.or((range.end >= file.size).then(Default::default)) {
            let has_more = reads.check(range, &bytes, file.size);
            if has_more.map_err(|error| store_error(in_file(&file, error)))? {
                self.metadata_reads.lock().insert(path.clone(), reads);
            }
        }
        Ok(vec![bytes])
    }

    fn list_with_offset(
        &self,
        prefix: Option<&Path>,
        offset: &Path,
    ) -> BoxStream<'static, StoreResult<ObjectMeta>> {
        self.inner.list_with_offset(prefix, offset)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> StoreResult<ListResult> {
        self.inner.list_with_delimiter(prefix).await
    }

    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> StoreResult<PutResult> {
        self.inner.put_opts(path, payload, options).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> StoreResult<Box<dyn MultipartUpload>> {
        self.inner.put_multipart_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, StoreResult<Path>>,
    ) -> BoxStream<'static, StoreResult<Path>> {
        self.inner.delete_stream(paths)
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> StoreResult<()> {
        self.inner.copy_opts(from, to, options).await
    }

    async fn rename_opts(&self, from: &Path, to: &Path, options: RenameOptions) -> StoreResult<()> {
        self.inner.rename_opts(from, to, options).await
    }
}
