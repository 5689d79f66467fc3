//! The one integration-test binary: linking DataFusion is slow, so every suite is a module of it.
