//! An object store in memory that records what is read, and can delay or spoil it.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::prelude::SessionContext;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, GetResultPayload, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use parking_lot::Mutex;
use tokio::sync::watch;

/// The folder that the store's files are in.
pub const LOCATION: &str = "test://bucket/t/";

type Fault = Box<dyn FnMut(&mut Vec<u8>) -> Result<()> + Send>;

/// What the store does about ETags.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Tags {
    #[default]
    Strong,
    /// Strong, but it ignores `If-Match`.
    Unheeded,
    /// The same for every version.
    Weak,
    None,
}

/// Every file has the same time, as if all were written within one second.
#[derive(Default)]
pub struct TestStore {
    inner: InMemory,
    reads: Mutex<Vec<(Path, Range<u64>)>>,
    fault: Mutex<Option<Fault>>,
    listings: Mutex<usize>,
    tags: Mutex<Tags>,
    latency: Mutex<Duration>,
    is_held: watch::Sender<bool>,
    /// Each read has a reference until it is answered, and each answer for as long as it lives.
    unanswered: Arc<()>,
    answers: Arc<()>,
}

impl TestStore {
    pub fn register(ctx: &SessionContext) -> Arc<Self> {
        let store = Arc::new(Self::default());
        ctx.register_object_store(&LOCATION.parse().unwrap(), Arc::clone(&store) as _);
        store
    }

    pub async fn write(&self, name: &str, bytes: impl Into<PutPayload>) {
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

    /// How often a folder was listed since the last call.
    pub fn take_listings(&self) -> usize {
        std::mem::take(&mut self.listings.lock())
    }

    pub fn set_tags(&self, tags: Tags) {
        *self.tags.lock() = tags;
    }

    /// Delays each request.
    pub fn set_latency(&self, latency: Duration) {
        *self.latency.lock() = latency;
    }

    /// Whether reads stall.
    pub fn hold(&self, is_held: bool) {
        self.is_held.send_replace(is_held);
    }

    pub async fn wait_until_unanswered(&self, is_enough: impl Fn(usize) -> bool) {
        wait_for_references(&self.unanswered, is_enough).await;
    }

    /// Waits until every byte that was read has been let go of.
    pub async fn wait_until_nothing_is_held(&self) {
        wait_for_references(&self.answers, |count| count == 0).await;
    }

    fn delay(&self) -> impl Future<Output = ()> + use<> {
        let latency = *self.latency.lock();
        async move {
            match latency.is_zero() {
                // Lets other partitions run, as a real store would.
                true => tokio::task::yield_now().await,
                false => tokio::time::sleep(latency).await,
            }
        }
    }
}

async fn wait_for_references(token: &Arc<()>, is_enough: impl Fn(usize) -> bool) {
    let count = || Arc::strong_count(token) - 1;
    let wait = async {
        while !is_enough(count()) {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    let waited = tokio::time::timeout(Duration::from_secs(120), wait).await;
    waited.unwrap_or_else(|_| panic!("there are still {}", count()));
}

struct Answer {
    bytes: Bytes,
    _reference: Arc<()>,
}

impl AsRef<[u8]> for Answer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

fn describe(mut meta: ObjectMeta, tags: Tags) -> ObjectMeta {
    meta.last_modified = (std::time::UNIX_EPOCH + Duration::from_secs(1 << 30)).into();
    meta.e_tag = match tags {
        Tags::Strong | Tags::Unheeded => meta.e_tag,
        Tags::Weak => Some("W/\"0\"".into()),
        Tags::None => None,
    };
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
    async fn get_opts(&self, path: &Path, mut options: GetOptions) -> Result<GetResult> {
        let (is_head, tags) = (options.head, *self.tags.lock());
        let _unanswered = Arc::clone(&self.unanswered);
        self.delay().await;
        let mut is_held = self.is_held.subscribe();
        is_held.wait_for(|is_held| !is_held).await.unwrap();
        options.if_match.take_if(|_| tags == Tags::Unheeded);
        let result = self.inner.get_opts(path, options).await?;
        let (meta, range) = (describe(result.meta.clone(), tags), result.range.clone());
        let mut bytes = result.bytes().await?;
        if !is_head {
            self.reads.lock().push((path.clone(), range.clone()));
            if let Some(fault) = self.fault.lock().as_mut() {
                let mut spoilt = bytes.to_vec();
                fault(&mut spoilt)?;
                bytes = spoilt.into();
            }
        }
        let _reference = Arc::clone(&self.answers);
        let bytes = Bytes::from_owner(Answer { bytes, _reference });
        Ok(GetResult {
            payload: GetResultPayload::Stream(stream::iter([Ok(bytes)]).boxed()),
            meta,
            range,
            attributes: Default::default(),
        })
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        *self.listings.lock() += 1;
        let (files, tags) = (self.inner.list(prefix), *self.tags.lock());
        let files = self.delay().map(|()| files).flatten_stream();
        files.map_ok(move |file| describe(file, tags)).boxed()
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
