//! SQL over Parquet, as users run it. Most tests run twice: decoded on the host, as on a machine
//! without a GPU, and on the device with `gpu.verify` on.

/// Runs each `async fn(Side)` as `host::NAME` and `device::NAME`.
macro_rules! on_both_sides {
    ($($(#[$attribute:meta])* $test:ident),* $(,)?) => {
        mod host {
            $(#[tokio::test]
            $(#[$attribute])*
            async fn $test() {
                super::$test($crate::sql::support::Side::Host).await
            })*
        }
        mod device {
            $(#[tokio::test]
            $(#[$attribute])*
            #[cfg_attr(not(target_os = "linux"), ignore = "the GPU path needs Linux")]
            async fn $test() {
                super::$test($crate::sql::support::Side::Device).await
            })*
        }
    };
}

mod bad_input;
mod foreign_scans;
mod manual;
mod memory;
mod partition_exec;
mod pruning;
mod public_files;
mod right_answers;
mod session;
#[cfg(feature = "cli")]
pub mod shell;
pub mod store;
pub mod support;
mod tables;
pub mod tpch;
#[cfg(target_os = "linux")]
mod verify;
#[cfg(feature = "vortex")]
mod vortex;
mod wide;
