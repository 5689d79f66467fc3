//! Runs Apache DataFusion on an NVIDIA GPU.

#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]
