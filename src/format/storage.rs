//! Asks a store for parts of one version of a file, in few requests and a bounded number at once.

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use datafusion::common::{Result, exec_err};
use datafusion::prelude::SessionConfig;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use object_store::{GetOptions, GetResult, GetResultPayload, ObjectMeta, ObjectStore};
use tokio::sync::Semaphore;

use super::local::{LocalFile, is_stamped};
use super::source::Source;
use super::version::{changed, check_answer, strong_tag};
use crate::device::{in_task, off_workers};
use crate::options::GpuOptions;

/// Enough for a link of 100 Gbit/s, at the 90 MB/s that one request to S3 brings.
const REQUESTS_IN_SCAN: usize = 128;
const REQUESTS_IN_CALL: usize = 16;
/// Row groups share a request up to this size. One is never cut up, so a scan makes no more
/// requests than DataFusion's.
pub const REQUEST_BYTES: usize = 16 << 20;
/// What object_store bridges: fewer bytes than this arrive sooner than another answer.
const MERGED_GAP: u64 = 1 << 20;
const LOCAL_MERGED_GAP: u64 = 16 << 10;
/// Reading so much from the page cache takes less time than handing it to another thread.
const SMALL_READ_BYTES: u64 = 64 << 10;
/// A file up to this size is read into memory, so that hundreds can be decoded together without
/// a descriptor each.
pub const SMALL_FILE_BYTES: u64 = 1 << 20;

/// In a session's extensions, the widest gap that a request bridges.
pub struct MergedGap(pub u64);

/// The bound on one scan's requests.
#[derive(Clone)]
pub struct Requests(Arc<Semaphore>);

impl Default for Requests {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(REQUESTS_IN_SCAN)))
    }
}

/// Ranges of a file, in sets that each belong in one request where they lie close: a row group's.
pub type RangeSets = Vec<Vec<Range<u64>>>;

/// A store, as one scan reads it.
#[derive(Clone)]
pub struct Storage {
    store: Arc<dyn ObjectStore>,
    requests: Requests,
    gap: u64,
    is_direct: bool,
}

enum Answer<T> {
    Bytes(T),
    /// All of the file, unread.
    File(LocalFile),
}

impl From<Arc<dyn ObjectStore>> for Storage {
    fn from(store: Arc<dyn ObjectStore>) -> Self {
        Self {
            store,
            requests: Requests::default(),
            gap: MERGED_GAP,
            is_direct: false,
        }
    }
}

impl Storage {
    /// `store` under a session's options. All that share `requests` share their bound.
    pub fn new(store: Arc<dyn ObjectStore>, config: &SessionConfig, requests: Requests) -> Self {
        let gap = config.get_extension::<MergedGap>();
        Self {
            store,
            requests,
            gap: gap.map_or(MERGED_GAP, |gap| gap.0),
            is_direct: GpuOptions::of(config.options()).direct_io,
        }
    }

    /// The bytes of `range`.
    pub async fn get(&self, object: &ObjectMeta, range: Range<u64>) -> Result<Bytes> {
        let source = self.read(object, vec![vec![range.clone()]]).await?;
        source.bytes(&range)
    }

    /// Brings `sets` into host memory.
    pub async fn read(&self, object: &ObjectMeta, sets: RangeSets) -> Result<Source> {
        self.fetch(object, sets, false).await
    }

    /// Readies `sets` to be sent to the device. A local file stays unread.
    pub async fn open(&self, object: &ObjectMeta, sets: RangeSets) -> Result<Source> {
        let is_small = object.size <= SMALL_FILE_BYTES;
        if is_small && self.is_in_page_cache(object) {
            let ranges = merge(object, &sets, LOCAL_MERGED_GAP)?;
            return Ok(Source::deferred(object.clone(), ranges));
        }
        self.fetch(object, sets, !is_small && !self.is_direct).await
    }

    fn is_in_page_cache(&self, object: &ObjectMeta) -> bool {
        is_stamped(object) && !self.is_direct
    }

    async fn fetch(
        &self,
        object: &ObjectMeta,
        sets: RangeSets,
        keeps_file: bool,
    ) -> Result<Source> {
        let mut opened = None;
        if !is_stamped(object) {
            let ranges = merge(object, &sets, self.gap)?;
            match self.request_all(object, &ranges).await? {
                Answer::Bytes(parts) => return Ok(Source::in_memory(ranges, parts)),
                Answer::File(file) => opened = Some(file),
            }
        }
        let ranges = merge(object, &sets, LOCAL_MERGED_GAP)?;
        let bytes: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        if bytes <= SMALL_READ_BYTES && !keeps_file && self.is_in_page_cache(object) {
            let file = opened.insert(LocalFile::open(object)?);
            if let Some(parts) = file.read_if_cached(&ranges) {
                return Ok(Source::in_memory(ranges, parts));
            }
        }
        let (object, is_direct) = (object.clone(), self.is_direct);
        let read = move || {
            let file = opened.map_or_else(|| LocalFile::open(&object), Ok)?;
            if keeps_file {
                return Ok(Source::of_file(file));
            }
            let parts = file.read_ranges(&ranges, is_direct)?;
            Ok(Source::in_memory(ranges, parts))
        };
        off_workers(read).await
    }

    async fn request_all(
        &self,
        object: &ObjectMeta,
        ranges: &[Range<u64>],
    ) -> Result<Answer<Vec<Bytes>>> {
        // As tasks, so that a reader who pauses sits on none of the scan's requests.
        let start = |(index, range): (usize, Range<u64>)| {
            let (this, object) = (self.clone(), object.clone());
            in_task(async move { Ok((index, this.request(&object, range).await?)) })
        };
        let answers = stream::iter(ranges.iter().cloned().enumerate().collect_vec()).map(start);
        let mut answers = answers.buffer_unordered(REQUESTS_IN_CALL);
        let mut parts = vec![Bytes::new(); ranges.len()];
        while let Some((index, answer)) = answers.try_next().await? {
            match answer {
                Answer::Bytes(bytes) => parts[index] = bytes,
                Answer::File(file) => return Ok(Answer::File(file)),
            }
        }
        Ok(Answer::Bytes(parts))
    }

    async fn request(&self, object: &ObjectMeta, range: Range<u64>) -> Result<Answer<Bytes>> {
        let _permit = self.requests.0.acquire().await;
        let answer = self.start(object, &range).await?;
        let GetResultPayload::File(file, _) = answer.payload else {
            let bytes = answer.bytes().await?;
            if bytes.len() as u64 != range.end - range.start {
                return exec_err!("the store sent {} bytes for {range:?}", bytes.len());
            }
            return Ok(Answer::Bytes(bytes));
        };
        let metadata = file.metadata()?;
        // Either it was written since the store looked, or the store keeps times of its own.
        if metadata.modified()? != SystemTime::from(answer.meta.last_modified) {
            self.start(object, &range).await?;
        }
        Ok(Answer::File(LocalFile::new(file, &metadata)))
    }

    async fn start(&self, object: &ObjectMeta, range: &Range<u64>) -> Result<GetResult> {
        let options = GetOptions::new()
            .with_range(Some(range.clone()))
            .with_if_match(strong_tag(object));
        match self.store.get_opts(&object.location, options).await {
            Ok(answer) if answer.range != *range => cut_off(answer.meta.size, range),
            Ok(answer) => check_answer(object, &answer.meta).map(|()| answer),
            Err(object_store::Error::Precondition { .. }) => Err(changed()),
            Err(error) => Err(error.into()),
        }
    }
}

fn cut_off<T>(size: u64, range: &Range<u64>) -> Result<T> {
    exec_err!("the file is cut off or damaged: it has {size} bytes, and {range:?} are needed")
}

/// What to ask for: ranges that ascend and do not overlap, with each of `sets`' within one.
fn merge(object: &ObjectMeta, sets: &RangeSets, gap: u64) -> Result<Vec<Range<u64>>> {
    let is_outside = |range: &&Range<u64>| range.start > range.end || range.end > object.size;
    if let Some(range) = sets.iter().flatten().find(is_outside) {
        return cut_off(object.size, range);
    }
    let join = |ranges: Vec<Range<u64>>, most_bytes: u64| {
        let ranges = ranges.into_iter().filter(|range| !range.is_empty());
        let sorted = ranges.sorted_unstable_by_key(|range| range.start);
        sorted.coalesce(move |left, right| {
            let both = left.start..left.end.max(right.end);
            let fits = right.start <= left.end + gap && both.end - both.start <= most_bytes;
            match fits || right.start < left.end {
                true => Ok(both),
                false => Err((left, right)),
            }
        })
    };
    let of_sets = sets.iter().flat_map(|set| join(set.clone(), u64::MAX));
    Ok(join(of_sets.collect(), REQUEST_BYTES as u64).collect())
}
