//! What tells one version of a file, and one store, from another.

use std::sync::Arc;
use std::time::SystemTime;

use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::RuntimeEnv;
use object_store::{ObjectMeta, ObjectStore};
use url::Url;

/// In a store's URL, asks our registries for the store that the user registered.
pub const UNWRAPPED: &str = "unwrapped";

/// The store at `url` without our wrappers, which are made anew for each use.
pub fn unwrapped_store(runtime: &RuntimeEnv, url: &ObjectStoreUrl) -> Result<Arc<dyn ObjectStore>> {
    (runtime.object_store_registry).get_store(&unwrapped(url.as_ref()))
}

/// `url` with [`UNWRAPPED`].
pub fn unwrapped(url: &Url) -> Url {
    let mut url = url.clone();
    url.set_fragment(Some(UNWRAPPED));
    url
}

/// What tells the contents of a file from others that its path has had.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Version {
    size: u64,
    modified: SystemTime,
    e_tag: Option<String>,
    /// Our listings give one to local files, and to those that have no strong ETag.
    name: Option<String>,
}

/// The key for whatever is cached of `object`. DataFusion asks only for size and time, and stores
/// keep time to the second.
pub fn version(object: &ObjectMeta) -> Version {
    Version {
        size: object.size,
        modified: object.last_modified.into(),
        e_tag: object.e_tag.clone(),
        name: object.version.clone(),
    }
}

/// The ETag, unless it is weak: that one may outlast a change, and never matches in `If-Match`.
pub fn strong_tag(object: &ObjectMeta) -> Option<&str> {
    object.e_tag.as_deref().filter(|tag| !tag.starts_with("W/"))
}

/// Fails if a store that was asked for `listed` has `sent` another version. Not all heed `If-Match`.
pub fn check_answer(listed: &ObjectMeta, sent: &ObjectMeta) -> Result<()> {
    // Azure quotes its tags in headers only, and proxies weaken them.
    fn bare_tag(object: &ObjectMeta) -> Option<&str> {
        let tag = object.e_tag.as_ref()?;
        Some(tag.trim_start_matches("W/").trim_matches('"'))
    }
    // Headers give whole seconds, and zero stands for none.
    let second = |object: &ObjectMeta| Some(object.last_modified.timestamp()).filter(|it| *it != 0);
    let tags = bare_tag(listed).zip(bare_tag(sent));
    // Where the store has tags, the time may be a catalog's, and not the store's.
    let times = second(listed).zip(second(sent));
    let times = times.filter(|_| strong_tag(listed).or(strong_tag(sent)).is_none());
    let is_same = listed.size == sent.size
        && tags.is_none_or(|(listed, sent)| listed == sent)
        && times.is_none_or(|(listed, sent)| listed == sent);
    is_same.then_some(()).ok_or_else(changed)
}

/// The error for a file that is no longer the version that was listed.
pub fn changed() -> DataFusionError {
    exec_datafusion_err!("the file changed during the query")
}
