//! [`WithWorkers`]: makes a session the coordinator of a cluster.

use std::sync::Arc;

use datafusion::common::{Result, config_err};
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::SessionContext;
use datafusion_distributed::{DistributedExt, WorkerResolver};
use itertools::Itertools;
use url::Url;

use super::channel::Channels;
use super::planner::with_cluster_planner;
use crate::session::{WithGpu, rebuild_in_place};

/// Adds [`with_workers`](Self::with_workers) to [`SessionContext`] and [`SessionStateBuilder`].
pub trait WithWorkers: Sized {
    /// Does what [`with_gpu`](WithGpu::with_gpu) does, and spreads large queries over the workers
    /// at `addresses`, such as `"10.0.0.2:7070"`. Nothing is contacted until a query needs it.
    ///
    /// Calling this again replaces the addresses. On a builder, call it last.
    fn with_workers(self, addresses: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self>;
}

impl WithWorkers for SessionStateBuilder {
    fn with_workers(self, addresses: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let urls = addresses.into_iter().map(|it| parse_address(it.as_ref()));
        let urls: Vec<_> = urls.try_collect()?;
        if urls.is_empty() {
            return config_err!("A cluster needs at least one worker");
        }
        let mut session = (self.with_gpu()?).with_distributed_worker_resolver(Addresses(urls));
        let config = session.config().get_or_insert_default();
        if config.get_extension::<Installed>().is_some() {
            return Ok(session);
        }
        config.set_extension(Arc::new(Installed));
        Ok(with_cluster_planner(session).with_distributed_channel_resolver(Channels::default()))
    }
}

impl WithWorkers for SessionContext {
    fn with_workers(self, addresses: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        rebuild_in_place(&self, |session| session.with_workers(addresses))?;
        Ok(self)
    }
}

fn parse_address(address: &str) -> Result<Url> {
    let bare = address.trim();
    let bare = bare
        .strip_prefix("http://")
        .unwrap_or(bare)
        .trim_end_matches('/');
    let has_port = (bare.rsplit_once(':')).is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    match Url::parse(&format!("http://{bare}")) {
        Ok(url) if has_port && url.path() == "/" => Ok(url),
        _ => config_err!("A worker's address is HOST:PORT, not '{address}'"),
    }
}

/// Marks a session that has been through `with_workers`.
struct Installed;

struct Addresses(Vec<Url>);

impl WorkerResolver for Addresses {
    fn get_urls(&self) -> Result<Vec<Url>> {
        Ok(self.0.clone())
    }
}
