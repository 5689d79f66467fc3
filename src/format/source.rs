//! Parts of a file, opened so that any thread can copy from them.
//!
//! A large local file stays unread until then, so that its bytes go from the page cache straight
//! into the pinned ring. Any other store's answers are kept in memory.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use datafusion::common::{DataFusionError, Result, exec_err};
use object_store::ObjectMeta;

use super::errors::in_file;
use super::local::LocalFile;

/// Parts of one version of a file.
pub struct Source(Content);

enum Content {
    File(LocalFile),
    Memory(Parts),
    /// A small local file, which the first thread that needs it reads.
    Deferred {
        object: ObjectMeta,
        ranges: Vec<Range<u64>>,
        parts: OnceLock<Result<Parts, Arc<DataFusionError>>>,
    },
}

/// Ascending, and without overlap.
type Parts = Vec<(Range<u64>, Bytes)>;

impl Source {
    pub(super) fn of_file(file: LocalFile) -> Self {
        Self(Content::File(file))
    }

    pub(super) fn in_memory(ranges: Vec<Range<u64>>, parts: Vec<Bytes>) -> Self {
        Self(Content::Memory(ranges.into_iter().zip(parts).collect()))
    }

    pub(super) fn deferred(object: ObjectMeta, ranges: Vec<Range<u64>>) -> Self {
        Self(Content::Deferred {
            object,
            ranges,
            parts: OnceLock::new(),
        })
    }

    /// A copy for one thread's many small reads, if that helps. Threads that share a descriptor
    /// fight over its cache line, which makes such reads three times as slow.
    pub(super) fn for_one_thread(&self) -> Option<Self> {
        match &self.0 {
            Content::File(file) => file.reopen().map(Self::of_file),
            _ => None,
        }
    }

    /// Fills `room` from `offset` on. Bytes that were not asked for may be left alone.
    pub(super) fn read(&self, offset: u64, room: &mut [u8]) -> Result<()> {
        if let Content::File(file) = &self.0 {
            return file.read(offset, room);
        }
        let (parts, end) = (self.parts()?, offset + room.len() as u64);
        let first = parts.partition_point(|(range, _)| range.end <= offset);
        for (range, bytes) in parts[first..].iter().take_while(|(r, _)| r.start < end) {
            let (from, to) = (range.start.max(offset), range.end.min(end));
            let room = &mut room[(from - offset) as usize..(to - offset) as usize];
            room.copy_from_slice(&bytes[(from - range.start) as usize..][..room.len()]);
        }
        Ok(())
    }

    /// One of the ranges that were brought into memory.
    pub(super) fn bytes(&self, wanted: &Range<u64>) -> Result<Bytes> {
        let parts = self.parts()?;
        match parts.get(parts.partition_point(|(range, _)| range.end < wanted.end)) {
            _ if wanted.is_empty() => Ok(Bytes::new()),
            Some((range, bytes)) if range.start <= wanted.start => {
                let [start, end] = [wanted.start, wanted.end].map(|at| (at - range.start) as usize);
                Ok(bytes.slice(start..end))
            }
            _ => exec_err!("bytes {wanted:?} were not asked for"),
        }
    }

    /// Fails unless the file could be read, and all that was read is of one version. This must
    /// follow the last [`Source::read`], and come before the bytes are called damaged.
    pub(super) fn check(&self, object: &ObjectMeta) -> Result<()> {
        let checked = match &self.0 {
            Content::File(file) => file.check_unchanged(),
            _ => self.parts().map(drop),
        };
        checked.map_err(|error| in_file(object, error))
    }

    fn parts(&self) -> Result<&[(Range<u64>, Bytes)]> {
        match &self.0 {
            Content::File(_) => Ok(&[]),
            Content::Memory(parts) => Ok(parts),
            Content::Deferred {
                object,
                ranges,
                parts,
            } => {
                let read = || {
                    let parts = LocalFile::open(object)?.read_ranges(ranges, false)?;
                    Ok(ranges.iter().cloned().zip(parts).collect())
                };
                let parts = parts.get_or_init(read).as_deref();
                parts.map_err(|error| DataFusionError::Shared(Arc::clone(error)))
            }
        }
    }
}
