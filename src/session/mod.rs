//! [`WithGpu`]: the one line that turns the extension on.

mod tables;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::SessionContext;

pub use self::tables::GpuTableRule;
use crate::options::GpuOptions;
use crate::plan::{GpuPlanRule, ProvenStatisticsRule};
use crate::provider::{
    DataTableFactory, Scope, add_vortex, checked_runtime, default_int96_to_microseconds,
};

/// Adds [`with_gpu`](Self::with_gpu) to [`SessionContext`] and [`SessionStateBuilder`].
pub trait WithGpu: Sized {
    /// Makes queries over Parquet and Vortex run on the GPU, where there is one and it pays.
    ///
    /// The session keeps its catalogs, functions, rules and planner, and gains the `gpu.*` options.
    /// Calling this again changes nothing. It does not touch the GPU, so it succeeds without one.
    ///
    /// On a builder, call it last: a configuration, runtime or list of rules set afterwards
    /// replaces the one that it changed.
    ///
    /// ```
    /// use datafusion::prelude::SessionContext;
    /// use datafusion_cuda::WithGpu;
    ///
    /// let ctx = SessionContext::new().with_gpu()?;
    /// # Ok::<(), datafusion::error::DataFusionError>(())
    /// ```
    fn with_gpu(self) -> Result<Self>;
}

impl WithGpu for SessionStateBuilder {
    fn with_gpu(mut self) -> Result<Self> {
        let config = self.config().get_or_insert_default();
        let extensions = &mut config.options_mut().extensions;
        if extensions.get::<GpuOptions>().is_none() {
            extensions.insert(GpuOptions::default());
        }

        let added = self.physical_optimizer_rules().take().unwrap_or_default();
        let rules = &mut self.physical_optimizers().get_or_insert_default().rules;
        rules.extend(added);
        let has = |name| rules.iter().any(|rule| rule.name() == name);
        let (has_first, has_last) = (has(ProvenStatisticsRule::NAME), has(GpuPlanRule::NAME));
        if !has_first {
            rules.insert(0, Arc::new(ProvenStatisticsRule::new()));
        }
        if !has_last {
            rules.push(Arc::new(GpuPlanRule::new()));
        }

        let config = self.config().get_or_insert_default();
        if config.get_extension::<Installed>().is_some() {
            return Ok(self);
        }
        config.set_extension(Arc::new(Installed));
        default_int96_to_microseconds(config);

        let factories = self.table_factories().get_or_insert_default();
        if let Some(parquet) = factories.get_mut("PARQUET") {
            *parquet = Arc::new(DataTableFactory(Arc::clone(parquet)));
        }
        add_vortex(&mut self);

        let runtime = self.runtime_env().get_or_insert_default();
        *runtime = checked_runtime(runtime, Scope::Session)?;
        Ok(self.with_analyzer_rule(Arc::new(GpuTableRule::new())))
    }
}

impl WithGpu for SessionContext {
    fn with_gpu(self) -> Result<Self> {
        if self.copied_config().get_extension::<Installed>().is_some() {
            return Ok(self);
        }
        rebuild_in_place(&self, WithGpu::with_gpu)?;
        Ok(self)
    }
}

/// In place, because URL tables and clones of the context hold on to its state.
pub(crate) fn rebuild_in_place(
    ctx: &SessionContext,
    change: impl FnOnce(SessionStateBuilder) -> Result<SessionStateBuilder>,
) -> Result<()> {
    let shared = ctx.state_ref();
    let mut state = shared.write();
    let builder = SessionStateBuilder::from(state.clone());
    *state = change(builder.with_session_id(ctx.session_id()))?.build();
    Ok(())
}

/// Marks a session that has been through `with_gpu`.
struct Installed;
