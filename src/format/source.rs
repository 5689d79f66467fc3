//! Parts of a file, opened so that any thread can copy from them.
//!
//! A local file stays unread until then, so that its bytes go from the page cache straight into the
//! pinned ring. Any other store's answers are kept in memory.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::{Result, exec_err};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use object_store::{GetResultPayload, ObjectMeta, ObjectStore};

use super::read::{get_range, whole_bytes};

/// Ranges this close together are asked for as one.
const MERGED_GAP: u64 = 32 << 10;
const CONCURRENT_REQUESTS: usize = 16;

#[derive(Clone)]
pub struct Source {
    /// Ascending, and apart.
    parts: Vec<(Range<u64>, Content)>,
}

#[derive(Clone)]
enum Content {
    File(Arc<File>),
    Bytes(Bytes),
}

impl Source {
    pub async fn open(
        store: &Arc<dyn ObjectStore>,
        object: &ObjectMeta,
        ranges: Vec<Range<u64>>,
    ) -> Result<Self> {
        Self::open_bridging(store, object, ranges, MERGED_GAP).await
    }

    /// Opens `ranges`, and any gaps of up to `gap` bytes between them.
    pub async fn open_bridging(
        store: &Arc<dyn ObjectStore>,
        object: &ObjectMeta,
        mut ranges: Vec<Range<u64>>,
        gap: u64,
    ) -> Result<Self> {
        ranges.retain(|range| !range.is_empty());
        ranges.sort_unstable_by_key(|range| range.start);
        let merged = ranges.into_iter().coalesce(|left, right| {
            match right.start <= left.end.saturating_add(gap) {
                true => Ok(left.start..left.end.max(right.end)),
                false => Err((left, right)),
            }
        });
        let request = |range: Range<u64>| async move {
            let answer = get_range(store.as_ref(), object, range.clone()).await?;
            Result::<_>::Ok(match answer.payload {
                GetResultPayload::File(file, path) => {
                    (range, Content::File(file.into()), Some(path))
                }
                _ => (range, Content::Bytes(whole_bytes(answer).await?), None),
            })
        };
        let mut answers = stream::iter(merged.collect_vec())
            .map(request)
            .buffered(CONCURRENT_REQUESTS);

        let mut parts = Vec::new();
        let mut opened: Option<(PathBuf, Arc<File>)> = None;
        while let Some((range, mut content, path)) = answers.try_next().await? {
            // One descriptor serves all of a file's ranges, however many they are.
            if let (Content::File(file), Some(path)) = (&mut content, path) {
                match &opened {
                    Some((same, first)) if *same == path => *file = Arc::clone(first),
                    _ => opened = Some((path, Arc::clone(file))),
                }
            }
            parts.push((range, content));
        }
        Ok(Self { parts })
    }

    /// The same parts, for one thread's many small reads. Threads that share a descriptor fight
    /// over its cache line, which makes such reads three times as slow.
    pub fn for_one_thread(&self) -> Self {
        let mut last: Option<(&Arc<File>, Arc<File>)> = None;
        let mut parts = self.parts.clone();
        for ((_, own), (_, shared)) in parts.iter_mut().zip(&self.parts) {
            if let (Content::File(own), Content::File(shared)) = (own, shared) {
                last.take_if(|(known, _)| !Arc::ptr_eq(known, shared));
                *own = Arc::clone(&last.get_or_insert_with(|| (shared, reopen(shared))).1);
            }
        }
        Self { parts }
    }

    /// Fills `room` from `offset` on. Bytes between the ranges that were opened are left alone.
    pub fn read(&self, offset: u64, room: &mut [u8]) -> Result<()> {
        let end = offset + room.len() as u64;
        let first = self.parts.partition_point(|(range, _)| range.end <= offset);
        for (range, content) in self.parts[first..]
            .iter()
            .take_while(|(r, _)| r.start < end)
        {
            let (from, to) = (range.start.max(offset), range.end.min(end));
            let room = &mut room[(from - offset) as usize..(to - offset) as usize];
            match content {
                Content::File(file) => read_file(file, from, room)?,
                Content::Bytes(bytes) => {
                    room.copy_from_slice(&bytes[(from - range.start) as usize..][..room.len()]);
                }
            }
        }
        Ok(())
    }
}

/// Through /proc, since the file's path may name another by now.
#[cfg(target_os = "linux")]
fn reopen(file: &Arc<File>) -> Arc<File> {
    let descriptor = std::os::fd::AsRawFd::as_raw_fd(file);
    File::open(format!("/proc/self/fd/{descriptor}")).map_or_else(|_| Arc::clone(file), Arc::new)
}

#[cfg(not(target_os = "linux"))]
fn reopen(file: &Arc<File>) -> Arc<File> {
    Arc::clone(file)
}

#[cfg(unix)]
fn read_file(file: &File, offset: u64, room: &mut [u8]) -> Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, room, offset)
        .or_else(|error| exec_err!("{} bytes at {offset} cannot be read: {error}", room.len()))
}

#[cfg(not(unix))]
fn read_file(_: &File, _: u64, _: &mut [u8]) -> Result<()> {
    exec_err!("the GPU path needs Linux")
}
