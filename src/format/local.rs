//! Files of the local file system: their versions, and reads that notice a change.
//!
//! A file can be overwritten while it is open, and its writer can put its modification time back.
//! No writer can set the time at which its inode last changed, so listings stamp a file with that,
//! and each read ends by looking at it again. The kernel sets it before it changes any byte.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use object_store::ObjectMeta;
use object_store::local::LocalFileSystem;

use super::version::changed;

/// Not ASCII, so that no server can send a version that passes for a stamp.
const STAMP_PREFIX: &str = "inode·changed·";
/// What direct reads align their offsets, lengths and memory to. No disk has larger blocks.
const BLOCK: usize = 4096;

/// The store whose listings are stamped.
pub static FILE_SYSTEM: LazyLock<LocalFileSystem> = LazyLock::new(LocalFileSystem::new);

/// The [`ObjectMeta::version`] of a file in [`FILE_SYSTEM`].
pub fn stamp(metadata: &Metadata) -> String {
    #[cfg(unix)]
    let (inode, time) = {
        use std::os::unix::fs::MetadataExt;
        let time = Duration::new(metadata.ctime() as u64, metadata.ctime_nsec() as u32);
        (metadata.ino(), time)
    };
    #[cfg(not(unix))]
    let (inode, time) = (0, modified(metadata));
    let (time, size) = (time.as_nanos(), metadata.len());
    let modified = modified(metadata).as_nanos();
    format!("{STAMP_PREFIX}{time:x}-{inode:x}-{modified:x}-{size:x}")
}

/// Since 1970.
pub fn modified(metadata: &Metadata) -> Duration {
    let time = metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH);
    time.duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default()
}

/// Whether `object` is a file of [`FILE_SYSTEM`], and so can be opened without asking its store.
pub fn is_stamped(object: &ObjectMeta) -> bool {
    (object.version.as_ref()).is_some_and(|version| version.starts_with(STAMP_PREFIX))
}

/// When a stamped file last changed, since 1970.
pub fn stamped_time(object: &ObjectMeta) -> Option<Duration> {
    let stamp = object.version.as_ref()?.strip_prefix(STAMP_PREFIX)?;
    let nanoseconds = u64::from_str_radix(stamp.split('-').next()?, 16);
    nanoseconds.ok().map(Duration::from_nanos)
}

/// An open file, and the version that it must stay.
pub struct LocalFile {
    file: File,
    stamp: String,
}

impl LocalFile {
    /// Opens a stamped file. Whether it is still that version shows once it has been read.
    pub fn open(object: &ObjectMeta) -> Result<Self> {
        let path = FILE_SYSTEM.path_to_filesystem(&object.location)?;
        let file = File::open(path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => exec_datafusion_err!("the file was removed during the query"),
            _ => error.into(),
        })?;
        let stamp = object.version.clone().unwrap_or_default();
        Ok(Self { file, stamp })
    }

    /// A file that a store opened, in the version of its `metadata`.
    pub fn new(file: File, metadata: &Metadata) -> Self {
        let stamp = stamp(metadata);
        Self { file, stamp }
    }

    /// The same file under another descriptor. Through /proc, since its path may name another by now.
    pub fn reopen(&self) -> Option<Self> {
        #[cfg(target_os = "linux")]
        {
            let descriptor = std::os::fd::AsRawFd::as_raw_fd(&self.file);
            let file = File::open(format!("/proc/self/fd/{descriptor}")).ok()?;
            let stamp = self.stamp.clone();
            Some(Self { file, stamp })
        }
        #[cfg(not(target_os = "linux"))]
        None
    }

    /// Fails unless all that has been read so far was of the one version.
    pub fn check_unchanged(&self) -> Result<()> {
        match stamp(&self.file.metadata()?) == self.stamp {
            true => Ok(()),
            false => Err(changed()),
        }
    }

    /// Fills `room` from `offset` on. [`Self::check_unchanged`] must follow the last such read.
    pub fn read(&self, offset: u64, room: &mut [u8]) -> Result<()> {
        self.read_at_least(offset, room, room.len())
    }

    /// The bytes of `ranges`, which with `is_direct` are read past the page cache.
    pub fn read_ranges(self, ranges: &[Range<u64>], is_direct: bool) -> Result<Vec<Bytes>> {
        let block = match is_direct {
            true => self.bypass_page_cache().map(|()| BLOCK)?,
            false => 1,
        };
        let parts = ranges.iter().map(|range| self.read_blocks(range, block));
        let parts = parts.collect::<Result<_>>()?;
        self.check_unchanged().map(|()| parts)
    }

    /// The bytes of `ranges`, if the page cache holds them all.
    pub fn read_if_cached(&self, ranges: &[Range<u64>]) -> Option<Vec<Bytes>> {
        let parts = ranges.iter().map(|range| self.read_without_waiting(range));
        let parts = parts.collect::<Option<_>>()?;
        self.check_unchanged().is_ok().then_some(parts)
    }

    #[cfg_attr(not(target_env = "gnu"), allow(unused_variables))]
    fn read_without_waiting(&self, range: &Range<u64>) -> Option<Bytes> {
        #[cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]
        {
            let mut bytes = vec![0u8; (range.end - range.start) as usize];
            let room = libc::iovec {
                iov_base: bytes.as_mut_ptr().cast(),
                iov_len: bytes.len(),
            };
            let descriptor = std::os::fd::AsRawFd::as_raw_fd(&self.file);
            // SAFETY: the call writes only within `room`, which is `bytes`.
            let read = unsafe {
                libc::preadv2(descriptor, &room, 1, range.start as i64, libc::RWF_NOWAIT)
            };
            if read == bytes.len() as isize {
                return Some(bytes.into());
            }
        }
        None
    }

    /// Reads the whole blocks that hold `range`, into memory that starts on a block.
    fn read_blocks(&self, range: &Range<u64>, block: usize) -> Result<Bytes> {
        let lead = (range.start % block as u64) as usize;
        let needed = lead + (range.end - range.start) as usize;
        let len = needed.next_multiple_of(block);
        let mut bytes = vec![0; len + block - 1];
        let start = bytes.as_ptr().addr().next_multiple_of(block) - bytes.as_ptr().addr();
        let room = &mut bytes[start..start + len];
        self.read_at_least(range.start - lead as u64, room, needed)?;
        Ok(Bytes::from(bytes).slice(start + lead..start + needed))
    }

    fn read_at_least(&self, offset: u64, room: &mut [u8], needed: usize) -> Result<()> {
        let mut done = 0;
        while done < needed {
            match read_at(&self.file, &mut room[done..], offset + done as u64) {
                Ok(0) => {
                    self.check_unchanged()?;
                    return exec_err!("the file is cut off: it lacks {needed} bytes at {offset}");
                }
                Ok(read) => done += read,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => {
                    return exec_err!("{needed} bytes at {offset} cannot be read: {error}");
                }
            }
        }
        Ok(())
    }

    fn bypass_page_cache(&self) -> Result<()> {
        #[cfg(target_os = "linux")]
        {
            let descriptor = std::os::fd::AsRawFd::as_raw_fd(&self.file);
            // SAFETY: the call only sets a flag of a descriptor that this owns.
            if unsafe { libc::fcntl(descriptor, libc::F_SETFL, libc::O_DIRECT) } != 0 {
                let error = io::Error::last_os_error();
                return exec_err!("its file system does not allow gpu.direct_io: {error}");
            }
        }
        Ok(())
    }
}

fn read_at(file: &File, room: &mut [u8], offset: u64) -> io::Result<usize> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::read_at(file, room, offset);
    #[cfg(windows)]
    return std::os::windows::fs::FileExt::seek_read(file, room, offset);
}
