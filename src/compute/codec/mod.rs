//! Decompression of many pages at once, with parallelism inside each.
//!
//! ```text
//! Snappy, LZ4   find where elements start ─┐
//!                                          ├─► plan tiles of output ─► execute literals and matches
//! Zstandard     decode Huffman and FSE ────┘
//! ```
//!
//! The device holds a quarter of the input's size as scratch for Snappy and LZ4, and Zstandard's
//! decoded literals and sequences. An LZ4 or Zstandard page of over 4 MiB takes four times its
//! output as well, up to 1 GiB a call.

mod elements;
mod execute;
mod zstd;

use datafusion::common::Result;

use crate::device::{Module, Ptr, Stream, shared};
pub(crate) use elements::{LZ4_MODULE, SNAPPY_MODULE};
pub(crate) use execute::TILES_MODULE;
pub(crate) use zstd::ZSTD_MODULE;

shared! {
    CODEC_TABLES = "codec_tables.cuh";

    /// One page to decompress. Both lengths are below 2^31.
    pub struct Compressed {
        /// At any address.
        input: Ptr<u8>,
        /// A multiple of 16.
        output: Ptr<u8>,
        /// The bytes at `input`.
        input_len: u32,
        /// The bytes that the page must come to.
        output_len: u32,
        /// What a fault in this page is reported as.
        item: u32,
    }

    enum Fault: u32 {
        WrongSize,
        CutOff,
        BadOffset,
        BadHeader,
        BadLiterals,
        BadSequences,
        NeedsDictionary,
    }
}

/// A compression format that the device decodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codec {
    /// Snappy, without framing.
    Snappy,
    /// One LZ4 block, without framing.
    Lz4Block,
    /// Any number of Zstandard frames.
    Zstd,
}

impl Codec {
    /// The modules that [`decompress`] launches.
    pub fn modules(self) -> &'static [&'static Module] {
        static MODULES: [[&Module; 2]; 3] = [
            [&SNAPPY_MODULE, &TILES_MODULE],
            [&LZ4_MODULE, &TILES_MODULE],
            [&ZSTD_MODULE, &TILES_MODULE],
        ];
        &MODULES[self as usize]
    }
}

/// Enqueues the decompression of `pages`. A damaged page is reported to the zeroed word `error`,
/// under its `item` and with a code for [`describe_fault`]; its output is then arbitrary.
///
/// # Safety
/// The stream must hold every input, every output and `error`. Outputs must not overlap anything,
/// up to their next multiple of 16 bytes.
pub unsafe fn decompress(
    stream: &Stream,
    codec: Codec,
    pages: &[Compressed],
    error: Ptr<u64>,
) -> Result<()> {
    if pages.is_empty() {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    unsafe {
        match codec {
            Codec::Snappy => elements::snappy(stream, pages, error),
            Codec::Lz4Block => elements::lz4(stream, pages, error),
            Codec::Zstd => zstd::zstd(stream, pages, error),
        }
    }
}

/// What a code that [`decompress`] reported says about the page.
pub fn describe_fault(code: u32) -> &'static str {
    match Fault::try_from(code) {
        Ok(Fault::WrongSize) => "it does not decompress to its stated size",
        Ok(Fault::CutOff) => "its compressed data is cut off",
        Ok(Fault::BadOffset) => "its compressed data refers to bytes before its start",
        Ok(Fault::BadHeader) => "a header in its Zstandard data is damaged",
        Ok(Fault::BadLiterals) => "the literals in its Zstandard data are damaged",
        Ok(Fault::BadSequences) => {
            "the matches in its Zstandard data are damaged, or over 512 MiB back"
        }
        Ok(Fault::NeedsDictionary) => "its Zstandard data needs a dictionary",
        Err(_) => "its compressed data is damaged",
    }
}
