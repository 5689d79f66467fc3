//! Keeps a table of very many files from churning DataFusion's caches.

use object_store::ObjectMeta;

use super::local::is_stamped;

/// The room that each of a scan's local files may take in a cache of metadata.
///
/// Thousands that do not all fit would only evict one another, under the cache's one lock, and that
/// takes longer than reading them again.
#[derive(Clone, Copy)]
pub struct CacheShare(usize);

impl CacheShare {
    /// For a scan of so many `files`, and a cache of `limit` bytes.
    pub fn new(files: usize, limit: usize) -> Self {
        const MANY_FILES: usize = 1000;
        Self(if files > MANY_FILES {
            limit / files
        } else {
            usize::MAX
        })
    }

    /// Whether to keep so many `bytes` for `object`.
    pub fn admits(self, object: &ObjectMeta, bytes: usize) -> bool {
        bytes <= self.0 || !is_stamped(object)
    }
}
