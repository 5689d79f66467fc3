//! File formats: from metadata to the rows worth reading, and from bytes to arrays.

pub mod nulls;
pub mod parquet;
pub mod read;
pub mod source;
pub mod zones;
