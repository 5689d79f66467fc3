//! The encodings' metadata. The vortex crates keep these messages' fields to themselves.

use prost::Message;
use vortex::proto::scalar::ScalarValue;

#[derive(Message)]
pub struct Patches {
    #[prost(uint64, tag = "1")]
    pub len: u64,
    #[prost(uint64, tag = "2")]
    pub offset: u64,
    #[prost(int32, tag = "3")]
    pub position_type: i32,
    /// Present if a third child indexes the patches by block.
    #[prost(int32, optional, tag = "5")]
    pub index_type: Option<i32>,
}

/// That of booleans (an offset), and of decimals and varbin (a type).
#[derive(Message)]
pub struct Single {
    #[prost(int32, tag = "1")]
    pub value: i32,
}

/// That of FSST (lengths and offsets) and of date-time parts.
#[derive(Message)]
pub struct Types {
    #[prost(int32, tag = "1")]
    pub first: i32,
    #[prost(int32, tag = "2")]
    pub second: i32,
    #[prost(int32, tag = "3")]
    pub third: i32,
}

#[derive(Message)]
pub struct Sequence {
    #[prost(message, required, tag = "1")]
    pub base: ScalarValue,
    #[prost(message, required, tag = "2")]
    pub step: ScalarValue,
}

#[derive(Message)]
pub struct BitPacked {
    #[prost(uint32, tag = "1")]
    pub bits: u32,
    #[prost(uint32, tag = "2")]
    pub offset: u32,
    #[prost(message, optional, tag = "3")]
    pub patches: Option<Patches>,
}

#[derive(Message)]
pub struct Alp {
    #[prost(uint32, tag = "1")]
    pub down: u32,
    #[prost(uint32, tag = "2")]
    pub up: u32,
    #[prost(message, optional, tag = "3")]
    pub patches: Option<Patches>,
}

#[derive(Message)]
pub struct AlpRd {
    #[prost(uint32, tag = "1")]
    pub low_bits: u32,
    #[prost(uint32, repeated, tag = "3")]
    pub dictionary: Vec<u32>,
    #[prost(int32, tag = "4")]
    pub high_type: i32,
    #[prost(message, optional, tag = "5")]
    pub patches: Option<Patches>,
}

#[derive(Message)]
pub struct Dictionary {
    #[prost(uint32, tag = "1")]
    pub values: u32,
    #[prost(int32, tag = "2")]
    pub code_type: i32,
}

#[derive(Message)]
pub struct RunEnd {
    #[prost(int32, tag = "1")]
    pub end_type: i32,
    #[prost(uint64, tag = "2")]
    pub runs: u64,
    #[prost(uint64, tag = "3")]
    pub offset: u64,
}

#[derive(Message)]
pub struct Rle {
    #[prost(uint64, tag = "1")]
    pub values: u64,
    #[prost(uint64, tag = "2")]
    pub codes: u64,
    #[prost(int32, tag = "3")]
    pub code_type: i32,
    #[prost(uint64, tag = "4")]
    pub starts: u64,
    #[prost(int32, tag = "5")]
    pub start_type: i32,
    #[prost(uint64, tag = "6")]
    pub offset: u64,
}

#[derive(Message)]
pub struct Sparse {
    #[prost(message, required, tag = "1")]
    pub patches: Patches,
}

#[derive(Message)]
pub struct OnPair {
    #[prost(int32, tag = "1")]
    pub length_type: i32,
    #[prost(uint32, tag = "3")]
    pub symbols: u32,
    #[prost(uint64, tag = "4")]
    pub codes: u64,
    #[prost(int32, tag = "5")]
    pub extent_type: i32,
    #[prost(int32, tag = "6")]
    pub code_type: i32,
    #[prost(int32, tag = "7")]
    pub offset_type: i32,
}

/// That of lists and list views.
#[derive(Message)]
pub struct List {
    #[prost(uint64, tag = "1")]
    pub items: u64,
    #[prost(int32, tag = "2")]
    pub offset_type: i32,
    #[prost(int32, tag = "3")]
    pub size_type: i32,
}
