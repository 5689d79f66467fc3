//! Runs Apache DataFusion on an NVIDIA GPU.
//!
//! ```no_run
//! use datafusion::prelude::SessionContext;
//! use datafusion_cuda::WithGpu;
//!
//! # async fn example() -> datafusion::error::Result<()> {
//! let ctx = SessionContext::new().with_gpu()?;
//! ctx.register_parquet("trips", "trips/", Default::default()).await?;
//! ctx.sql("select count(distinct driver) from trips").await?.show().await?;
//! # Ok(())
//! # }
//! ```
//!
//! [`WithGpu`] is all that most programs need. [`GpuTableProvider`] gives the GPU scan for one
//! table alone. An engine that orders its own rules can place [`GpuTableRule`],
//! [`ProvenStatisticsRule`] and [`GpuPlanRule`] among them.
//!
//! [`DeviceScan`] and [`DeviceDataFrame`] leave the columns on the GPU, for a [`DeviceOperator`]
//! of your own or, as an [`ArrowDeviceArray`], for another library.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod array;
#[cfg(feature = "distributed")]
mod cluster;
mod compute;
mod device;
mod embed;
mod exec;
mod ffi;
mod format;
#[doc(hidden)]
pub mod internals;
mod options;
mod plan;
mod provider;
mod scan;
mod session;

pub use array::{DeviceArray, DeviceBatch, DeviceBatches};
#[cfg(feature = "distributed")]
pub use cluster::{WithWorkers, serve_worker};
pub use compute::arrow_layout::ArrayParts;
pub use compute::partition::{PartitionBy, Partitioned, ScatterMap};
pub use device::{Device, DeviceBuffer, MemoryUse};
pub use embed::{CudaKernel, DeviceDataFrame, DeviceJob, DeviceScan};
pub use exec::{DeviceOperator, GpuPartitionExec, GpuScanExec};
pub use ffi::{ArrowDeviceArray, ArrowDeviceArrayStream};
pub use format::parquet::layout::recommended_writer_properties;
pub use options::{GpuMode, GpuOptions};
pub use plan::{GpuPlanRule, ProvenStatisticsRule};
pub use provider::GpuTableProvider;
pub use session::{GpuTableRule, WithGpu};

/// The manual's samples.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;

    #[cfg(feature = "distributed")]
    #[doc = include_str!("../docs/clusters.md")]
    struct Clusters;

    #[doc = include_str!("../docs/embedding.md")]
    struct Embedding;

    #[doc = include_str!("../docs/options.md")]
    struct Options;

    #[doc = include_str!("../docs/partition.md")]
    struct Partition;

    // The shell brings object_store's S3 client.
    #[cfg(feature = "cli")]
    #[doc = include_str!("../docs/storage.md")]
    struct Storage;
}
