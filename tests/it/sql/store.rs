//! An object store in memory that records what is read, and can spoil it.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::prelude::SessionContext;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use parking_lot::Mutex;

/// The folder that the store's files are in.
pub const LOCATION: &str = "test://bucket/t/";

type Fault = Box<dyn FnMut(&mut Vec<u8>) -> Result<()> + Send>;

/// Every file has the same time, as if all were written within one second.
#[derive(Default)]
pub struct TestStore {
    inner: InMemory,
    reads: Mutex<Vec<(Path, Range<u64>)>>,
    fault: Mutex<Option<Fault>>,
}

impl TestStore {
    pub fn register(ctx: &SessionContext) -> Arc<Self> {
        let store = Arc::new(Self::default());
        ctx.register_object_store(&LOCATION.parse().unwrap(), Arc::clone(&store) as _);
        store
    }

    pub async fn write(&self, name: &str, bytes: Vec<u8>) {
        let path = Path::from(format!("t/{name}"));
        self.inner.put(&path, bytes.into()).await.unwrap();
    }

    /// The reads since the last call.
    pub fn take_reads(&self) -> Vec<(Path, Range<u64>)> {
        std::mem::take(&mut self.reads.lock())
    }

    /// Passes the bytes of each read from now on through `fault`.
    pub fn spoil(&self, fault: impl FnMut(&mut Vec<u8>) -> Result<()> + Send + 'static) {
        *self.fault.lock() = Some(Box::new(fault));
    }
}

fn timeless(mut meta: ObjectMeta) -> ObjectMeta {
    meta.last_modified = Default::default();
    meta
}

impl fmt::Debug for TestStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TestStore")
    }
}

impl fmt::Display for TestStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[async_trait]
impl ObjectStore for TestStore {
    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let is_head = options.head;
        // Lets other partitions run, as a real store's latency would.
        tokio::task::yield_now().await;
        let result = self.inner.get_opts(path, options).await?;
        let (meta, range) = (timeless(result.meta.clone()), result.range.clone());
        let mut bytes = result.bytes().await?.to_vec();
        if !is_head {
            self.reads.lock().push((path.clone(), range.clone()));
            if let Some(fault) = self.fault.lock().as_mut() {
                fault(&mut bytes)?;
            }
        }
        Ok(GetResult {
            payload: GetResultPayload::Stream(stream::iter([Ok(bytes.into())]).boxed()),
            meta,
            range,
            attributes: Default::default(),
        })
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.inner.list(prefix).map(|m| m.map(timeless)).boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.inner.list_with_delimiter(prefix).await
    }

    async fn put_opts(&self, path: &Path, data: PutPayload, opts: PutOptions) -> Result<PutResult> {
        self.inner.put_opts(path, data, opts).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.inner.put_multipart_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.inner.delete_stream(paths)
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.inner.copy_opts(from, to, options).await
    }
}
