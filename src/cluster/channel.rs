//! Connections to workers: datafusion-distributed's gRPC client, with what our stages add.

use std::collections::HashMap;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion_distributed::grpc::{BoxCloneSyncChannel, create_worker_client};
use datafusion_distributed::{
    ChannelResolver, CoordinatorToWorkerMsg, ExecuteTaskRequest, GetWorkerInfoRequest,
    GetWorkerInfoResponse, MaybeEncoded, SetPlanRequest, TaskMetrics, WorkerChannel,
    WorkerToCoordinatorMsg,
};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tonic::codegen::http::HeaderMap;
use tonic::transport::{Channel, Endpoint};
use url::Url;

use super::{Plan, scans, settings};

/// A machine that is switched off closes no connection. It is given up on after both of these.
pub(super) const PING_INTERVAL: Duration = Duration::from_secs(10);
pub(super) const PATIENCE: Duration = Duration::from_secs(30);

/// A join starts its probe side before it reads any. Such waiting streams must never fill the
/// window of the connection on which the build side arrives, so that is the largest in HTTP/2.
const CONNECTION_WINDOW: u32 = i32::MAX as u32;

type Replies = BoxStream<'static, Result<WorkerToCoordinatorMsg>>;

/// One connection for each worker, which is made again whenever it is lost.
#[derive(Clone, Default)]
pub(super) struct Channels(Arc<Mutex<HashMap<Url, Channel>>>);

#[async_trait]
impl ChannelResolver for Channels {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        let endpoint = Endpoint::from_shared(url.to_string())
            .map_err(|error| DataFusionError::External(error.into()))?
            .connect_timeout(PATIENCE)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PATIENCE)
            .initial_connection_window_size(CONNECTION_WINDOW);
        let mut channels = self.0.lock();
        let channel = channels
            .entry(url.clone())
            .or_insert_with(|| endpoint.connect_lazy());
        Ok(Box::new(Client {
            inner: create_worker_client(BoxCloneSyncChannel::new(channel.clone())),
            address: url.authority().to_owned(),
        }))
    }
}

struct Client {
    inner: Box<dyn WorkerChannel>,
    address: String,
}

impl Client {
    /// Names the worker in an error.
    fn blame(&self) -> impl Fn(DataFusionError) -> DataFusionError + use<> {
        let context = format!("The worker at {} failed", self.address);
        move |error| error.context(&context)
    }
}

#[async_trait]
impl WorkerChannel for Client {
    async fn coordinator_channel(
        &mut self,
        mut headers: HeaderMap,
        mut request: SetPlanRequest,
        messages: BoxStream<'static, CoordinatorToWorkerMsg>,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<Replies> {
        settings::write(context.session_config().options(), &mut headers)?;
        let mut nodes = 0;
        if let MaybeEncoded::Decoded(plan) = &mut request.plan {
            nodes = node_count(plan);
            *plan = scans::pack(Arc::clone(plan))?;
        }
        let replies =
            (self.inner).coordinator_channel(headers, request, messages, metrics, context);
        let replies = replies.await.map_err(self.blame())?;
        Ok(with_metrics(replies.map_err(self.blame()).boxed(), nodes))
    }

    async fn execute_task(
        &mut self,
        headers: HeaderMap,
        request: ExecuteTaskRequest,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<Vec<BoxStream<'static, Result<RecordBatch>>>> {
        let partitions = self.inner.execute_task(headers, request, metrics, context);
        let partitions = partitions.await.map_err(self.blame())?.into_iter();
        Ok(partitions
            .map(|it| it.map_err(self.blame()).boxed())
            .collect())
    }

    async fn get_worker_info(
        &mut self,
        request: GetWorkerInfoRequest,
    ) -> Result<GetWorkerInfoResponse> {
        self.inner.get_worker_info(request).await
    }
}

fn node_count(plan: &Plan) -> usize {
    1 + plan.children().into_iter().map(node_count).sum::<usize>()
}

/// A task that nobody reads, such as the probe side of an empty join, sends no metrics, and
/// `EXPLAIN ANALYZE` would wait for them for ever. This ends its `replies` with empty ones.
fn with_metrics(replies: Replies, nodes: usize) -> Replies {
    let mut empty = Some(WorkerToCoordinatorMsg::TaskMetrics(TaskMetrics {
        pre_order_plan_metrics: vec![MetricsSet::new(); nodes],
        task_metrics: MetricsSet::new(),
    }));
    let replies = replies.map(Some).chain(stream::iter([None]));
    let replies = replies.filter_map(move |reply| {
        if let Some(Ok(WorkerToCoordinatorMsg::TaskMetrics(_))) = reply {
            empty = None;
        }
        ready(reply.or_else(|| empty.take().map(Ok)))
    });
    replies.boxed()
}
