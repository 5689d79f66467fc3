//! `FROM 'file'`: tables that are named by their path or URL.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use datafusion::catalog::{TableProvider, UrlTableFactory};
use datafusion::common::{Result, internal_datafusion_err, not_impl_err};
use datafusion::datasource::dynamic_file::DynamicListTableFactory;
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::execution::SessionState;
use datafusion::prelude::SessionContext;
use datafusion_cuda::GpuTableProvider;
use datafusion_cuda::internals::{NO_VORTEX, is_hidden};
use futures::{StreamExt, future};
use parking_lot::RwLock;

/// Makes Parquet tables ours, and leaves other formats to DataFusion.
#[derive(Debug)]
pub struct FileTables {
    state: Weak<RwLock<SessionState>>,
    other_formats: DynamicListTableFactory,
}

impl FileTables {
    pub fn new(ctx: &SessionContext) -> Self {
        let other_formats = DynamicListTableFactory::default();
        other_formats
            .session_store()
            .with_state(ctx.state_weak_ref());
        Self {
            state: ctx.state_weak_ref(),
            other_formats,
        }
    }
}

#[async_trait]
impl UrlTableFactory for FileTables {
    async fn try_new(&self, location: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        let state = self.state.upgrade().map(|state| state.read().clone());
        let state = state.ok_or_else(|| internal_datafusion_err!("the session has ended"))?;
        match data_extension(&state, location).await.as_deref() {
            None => Ok(None),
            Some("parquet") => {
                let table = GpuTableProvider::try_new(&state, location).await?;
                Ok(Some(Arc::new(table)))
            }
            Some("vortex") => not_impl_err!("Cannot read '{location}': {NO_VORTEX}"),
            Some(_) => self.other_formats.try_new(location).await,
        }
    }
}

/// The extension of the first data file at `location`. DataFusion goes by the first file of any
/// kind, which in Spark's output may be `_SUCCESS` or a checksum.
async fn data_extension(state: &SessionState, location: &str) -> Option<String> {
    let url = ListingTableUrl::parse(location).ok()?;
    let store = state.runtime_env().object_store(&url).ok()?;
    let files = url.list_all_files(state, store.as_ref(), "").await.ok()?;
    let mut data = files.filter_map(|file| {
        let path = file.ok().map(|file| file.location);
        future::ready(path.filter(|p| p == url.prefix() || !p.filename().is_some_and(is_hidden)))
    });
    Some(data.next().await?.extension()?.to_owned())
}
