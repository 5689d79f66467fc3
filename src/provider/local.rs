//! Lists the local file system as object_store does, but with each file [stamped](stamp), and with
//! one system call a file on many threads in place of three on one.

use std::fs::Metadata;
use std::io::{self, ErrorKind};
use std::time::SystemTime;

use datafusion::common::Result;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore};
use rayon::prelude::*;
use walkdir::{DirEntry, WalkDir};

use crate::device::off_workers;
use crate::format::local::{FILE_SYSTEM, modified, stamp};

const FILES_AT_ONCE: usize = 4096;
const FILES_FOR_A_THREAD: usize = 128;

/// Whether `store` is the whole local file system, with nothing wrapped around it. A store cannot
/// be downcast.
pub fn is_file_system(store: &dyn ObjectStore) -> bool {
    format!("{store:?}") == format!("{:?}", *FILE_SYSTEM)
}

/// The files at any depth under `folder`.
pub fn list(folder: &Path) -> BoxStream<'static, Result<ObjectMeta>> {
    // object_store gives the path of a file only.
    let root = match FILE_SYSTEM.path_to_filesystem(&folder.clone().join("_")) {
        Ok(file) => file.with_file_name(""),
        Err(error) => return stream::iter([Err(error.into())]).boxed(),
    };
    let walk = WalkDir::new(root).min_depth(1).follow_links(true);
    let batches = stream::try_unfold(Some(walk.into_iter()), async |walk| {
        let Some(mut walk) = walk else {
            return Ok(None);
        };
        let next = move || {
            let entries = walk.by_ref().take(FILES_AT_ONCE).collect_vec();
            let rest = (entries.len() == FILES_AT_ONCE).then_some(walk);
            let entries = entries.into_par_iter().with_min_len(FILES_FOR_A_THREAD);
            let files: Vec<_> = entries.filter_map(|it| listed(it).transpose()).collect();
            Ok(Some((stream::iter(files), rest)))
        };
        off_workers(next).await
    });
    batches.try_flatten().boxed()
}

fn listed(entry: walkdir::Result<DirEntry>) -> Result<Option<ObjectMeta>> {
    let file = entry.and_then(|entry| match entry.file_type().is_file() {
        true => Ok(Some((entry.metadata()?, entry))),
        false => Ok(None),
    });
    let (metadata, entry) = match file.map_err(io::Error::from) {
        Ok(Some(file)) => file,
        Err(error) if ![ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) => {
            return Err(error.into());
        }
        _ => return Ok(None),
    };
    let location = Path::from_absolute_path(entry.path())?;
    // object_store writes `name` as `name#1`, and then renames it.
    let number = location.filename().and_then(|name| name.split_once('#'));
    let is_staged = number.is_some_and(|(_, number)| {
        !number.is_empty() && number.bytes().all(|digit| digit.is_ascii_digit())
    });
    Ok((!is_staged).then(|| describe(location, &metadata)))
}

/// What object_store says of the file, and its stamp.
pub fn describe(location: Path, metadata: &Metadata) -> ObjectMeta {
    #[cfg(unix)]
    let inode = std::os::unix::fs::MetadataExt::ino(metadata);
    #[cfg(not(unix))]
    let inode = 0;
    let (size, time) = (metadata.len(), modified(metadata).as_micros());
    ObjectMeta {
        location,
        last_modified: metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH).into(),
        size,
        e_tag: Some(format!("{inode:x}-{time:x}-{size:x}")),
        version: Some(stamp(metadata)),
    }
}
