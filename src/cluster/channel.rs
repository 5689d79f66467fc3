//! Connections to workers: datafusion-distributed's gRPC client, with what our stages add.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion_distributed::grpc::{BoxCloneSyncChannel, create_worker_client};
use datafusion_distributed::{
    ChannelResolver, CoordinatorToWorkerMsg, ExecuteTaskRequest, GetWorkerInfoRequest,
    GetWorkerInfoResponse, MaybeEncoded, SetPlanRequest, WorkerChannel, WorkerToCoordinatorMsg,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tonic::codegen::http::HeaderMap;
use tonic::transport::{Channel, Endpoint};
use url::Url;

use super::{scans, settings};

/// A machine that is switched off closes no connection. It is given up on after both of these.
pub(super) const PING_INTERVAL: Duration = Duration::from_secs(10);
pub(super) const PATIENCE: Duration = Duration::from_secs(30);

/// A join starts its probe side before it reads any. Such waiting streams must never fill the
/// window of the connection on which the build side arrives, so that is the largest in HTTP/2.
const CONNECTION_WINDOW: u32 = i32::MAX as u32;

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
    ) -> Result<BoxStream<'static, Result<WorkerToCoordinatorMsg>>> {
        settings::write(context.session_config().options(), &mut headers)?;
        if let MaybeEncoded::Decoded(plan) = &mut request.plan {
            *plan = scans::pack(Arc::clone(plan))?;
        }
        let replies =
            (self.inner).coordinator_channel(headers, request, messages, metrics, context);
        let replies = replies.await.map_err(self.blame())?;
        Ok(replies.map_err(self.blame()).boxed())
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
