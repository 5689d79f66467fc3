//! What the fuzz targets do with an input. The tests include this too, and run it on seeded ones.
//!
//! Each function says whether the input was accepted.

pub mod codecs;
pub mod files;
