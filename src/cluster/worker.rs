//! A worker: runs the stages that coordinators send it, on its GPU if it has one.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DataFusionError, Result, exec_err};
use datafusion::execution::SessionState;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::prelude::SessionContext;
use datafusion_distributed::{
    BroadcastExec, DistributedConfig, DistributedExt, NetworkBoundaryExt, Worker,
    WorkerPlanRewriteEvent, WorkerPlanRewriteEventResponse, WorkerQueryContext,
};
use tokio::net::TcpListener;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use super::aggregates::with_whole_aggregates;
use super::channel::{Channels, PATIENCE, PING_INTERVAL};
use super::stand_in::StandIn;
use super::{Plan, scans, settings};
use crate::device::Device;
use crate::exec::GpuScanExec;
use crate::options::{GpuMode, GpuOptions};
use crate::plan::place_plan;

/// Serves coordinators on `listener`, until it fails or the Future is dropped.
///
/// `ctx` gives the object stores, the functions, the host's memory pool and the `gpu.*` options. In
/// `gpu.mode = auto`, all that the GPU supports runs there, and without one everything runs on the
/// host.
///
/// It asks for no credentials: whoever can connect can read every file that this process can.
pub async fn serve_worker(ctx: &SessionContext, listener: TcpListener) -> Result<()> {
    let own = ctx.state();
    let options = GpuOptions::of(own.config_options());
    let no_device = match options.mode {
        GpuMode::Off => Some("The worker's gpu.mode is off".into()),
        GpuMode::Force => Device::get(options.device).await.map(|_| None)?,
        GpuMode::Auto => Device::get(options.device)
            .await
            .err()
            .map(|it| it.message().into()),
    };
    if let Some(reason) = &no_device {
        log::warn!("The worker runs on the host. {reason}");
    }
    let runtime = Arc::clone(own.runtime_env());
    let sessions = Arc::new(Sessions {
        own,
        no_device,
        channels: Channels::default(),
    });
    let worker =
        Worker::from_session_builder(move |query| std::future::ready(sessions.open(query)));
    let served = Server::builder()
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PATIENCE))
        // Each task of each query holds a stream open, so a limit could stall them all.
        .max_concurrent_streams(u32::MAX)
        .add_service(worker.with_runtime_env(runtime).into_worker_server())
        .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)));
    (served.await).map_err(|error| DataFusionError::External(error.into()))
}

/// What the worker's tasks share.
struct Sessions {
    own: SessionState,
    /// Why it has none.
    no_device: Option<String>,
    channels: Channels,
}

impl Sessions {
    /// The session of one task.
    fn open(self: &Arc<Self>, query: WorkerQueryContext) -> Result<SessionState> {
        let (mut session, own) = (query.builder, &self.own);
        let options = session.config().get_or_insert_default().options_mut();
        options
            .extensions
            .insert(GpuOptions::of(own.config_options()));
        settings::read(&query.headers, options)?;
        if let rows @ 1.. = DistributedConfig::from_config_options(options)?.shuffle_batch_size {
            options.set("datafusion.execution.batch_size", &rows.to_string())?;
        }
        let this = Arc::clone(self);
        let rewrite = move |event: WorkerPlanRewriteEvent| {
            let options = GpuOptions::of(event.session_config.options());
            let stage = this.rewrite(event.plan, options);
            stage.map(WorkerPlanRewriteEventResponse::new)
        };
        Ok(session
            .with_scalar_functions(own.scalar_functions().values().cloned().collect())
            .with_aggregate_functions(own.aggregate_functions().values().cloned().collect())
            .with_window_functions(own.window_functions().values().cloned().collect())
            .with_distributed_channel_resolver(self.channels.clone())
            .with_distributed_worker_plan_rewrite_handler(rewrite)
            .build())
    }

    fn rewrite(&self, stage: Plan, options: GpuOptions) -> Result<Plan> {
        // datafusion-distributed finds this head, and swaps it for one that suits the reader.
        if stage.is::<RepartitionExec>() || stage.is::<BroadcastExec>() {
            let body = self.place(Arc::clone(stage.children()[0]), options)?;
            return replace_children_if_necessary(stage, vec![body]);
        }
        self.place(stage, options)
    }

    fn place(&self, body: Plan, mut options: GpuOptions) -> Result<Plan> {
        let guarded = scans::unpack(Arc::clone(&body))?.transform_up(|node| {
            Ok(match node.is_network_boundary() {
                true => Transformed::yes(StandIn::plan(Arc::clone(&node), node)),
                false => Transformed::no(node),
            })
        });
        let placed = match (&self.no_device, options.mode) {
            (Some(reason), GpuMode::Force) => return exec_err!("gpu.mode is force. {reason}"),
            (Some(reason), _) => GpuScanExec::all_on_host(guarded.data()?, reason)?,
            // The device is started and is the worker's own, and a stage's inputs have no
            // statistics to weigh.
            (None, _) => {
                options.mode = GpuMode::Force;
                place_plan(with_whole_aggregates(guarded.data()?, false)?, &options)?
            }
        };
        Ok(StandIn::plan(body, placed))
    }
}
