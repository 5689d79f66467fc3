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
use datafusion_cuda::internals::{VORTEX_ADVICE, is_hidden};
use futures::TryStreamExt;
use parking_lot::RwLock;

use crate::stores::Stores;

/// Makes Parquet and Vortex tables ours, and leaves other formats to DataFusion.
#[derive(Debug)]
pub struct FileTables {
    state: Weak<RwLock<SessionState>>,
    stores: Arc<Stores>,
    other_formats: DynamicListTableFactory,
}

impl FileTables {
    pub fn new(ctx: &SessionContext, stores: Arc<Stores>) -> Self {
        let other_formats = DynamicListTableFactory::default();
        other_formats
            .session_store()
            .with_state(ctx.state_weak_ref());
        Self {
            state: ctx.state_weak_ref(),
            stores,
            other_formats,
        }
    }
}

#[async_trait]
impl UrlTableFactory for FileTables {
    async fn try_new(&self, location: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        let state = self.state.upgrade().map(|state| state.read().clone());
        let state = state.ok_or_else(|| internal_datafusion_err!("the session has ended"))?;
        let Ok(url) = ListingTableUrl::parse(location) else {
            return Ok(None);
        };
        self.stores.connect_once(url.as_ref()).await?;
        match data_format(&state, &url).await.as_deref() {
            Some("parquet") => {}
            Some("vortex") if cfg!(feature = "vortex") => {}
            Some("vortex") => return not_impl_err!("Cannot read '{location}': {VORTEX_ADVICE}"),
            _ => {
                let table = self.other_formats.try_new(location).await?;
                // For a folder in no format, our error says more than "table not found".
                if table.is_some() || !url.is_collection() {
                    return Ok(table);
                }
            }
        }
        let table = GpuTableProvider::try_new(&state, location).await?;
        Ok(Some(Arc::new(table)))
    }
}

/// The extension of the first data file at `url`. DataFusion goes by the first file of any kind,
/// which may be `_SUCCESS`, a checksum or a README.
async fn data_format(state: &SessionState, url: &ListingTableUrl) -> Option<String> {
    let store = state.runtime_env().object_store(url).ok()?;
    let mut files = url.list_all_files(state, store.as_ref(), "").await.ok()?;
    while let Some(file) = files.try_next().await.ok()? {
        let path = &file.location;
        if let Some(extension) = path.extension()
            && (extension == "vortex" || state.get_file_format_factory(extension).is_some())
            && (path == url.prefix() || !path.filename().is_some_and(is_hidden))
        {
            return Some(extension.to_owned());
        }
    }
    None
}
