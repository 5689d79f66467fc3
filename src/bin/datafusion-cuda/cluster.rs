//! `datafusion-cuda worker`, and the shell as a coordinator.

use std::net::SocketAddr;

use datafusion::common::Result;
use datafusion::prelude::SessionContext;

#[derive(clap::Subcommand)]
pub enum Role {
    /// Run the parts of queries that a coordinator sends
    ///
    /// Each -c and -f runs first, to set options and to give credentials for object stores. A worker
    /// asks for none itself: whoever can connect can read every file that it can.
    Worker {
        /// Where to listen. Port 0 takes any that is free
        #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:7070")]
        listen: SocketAddr,
    },
}

#[cfg(feature = "distributed")]
pub async fn serve(ctx: &SessionContext, address: SocketAddr) -> Result<()> {
    let listener = tokio::net::TcpListener::bind(address)
        .await
        .map_err(|error| {
            datafusion::common::exec_datafusion_err!("Cannot listen on {address}: {error}")
        })?;
    if !address.ip().is_loopback() {
        log::warn!("Whoever can reach {address} can read every file that this worker can");
    }
    println!("Listening on {}", listener.local_addr()?);
    datafusion_cuda::serve_worker(ctx, listener).await
}

#[cfg(feature = "distributed")]
pub fn coordinate(ctx: SessionContext, workers: &[String]) -> Result<SessionContext> {
    datafusion_cuda::WithWorkers::with_workers(ctx, workers)
}

#[cfg(not(feature = "distributed"))]
pub async fn serve(_: &SessionContext, _: SocketAddr) -> Result<()> {
    missing_feature()
}

#[cfg(not(feature = "distributed"))]
pub fn coordinate(_: SessionContext, _: &[String]) -> Result<SessionContext> {
    missing_feature()
}

#[cfg(not(feature = "distributed"))]
fn missing_feature<T>() -> Result<T> {
    datafusion::common::not_impl_err!("Workers need a build with `--features distributed`")
}
