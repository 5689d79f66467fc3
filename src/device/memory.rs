//! Buffers of device memory.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::pool::Allocation;

/// Every allocation is followed by this many bytes that kernels may read, so that wide loads need
/// no test at a buffer's end. Their contents are arbitrary.
pub(super) const PADDING: usize = 64;

/// A shared range of device memory. The whole allocation lives as long as any slice of it.
#[derive(Clone)]
pub struct DeviceBuffer {
    pub(super) allocation: Arc<Allocation>,
    offset: usize,
    len: usize,
}

impl DeviceBuffer {
    pub(super) fn new(allocation: Allocation, len: usize) -> Self {
        Self {
            allocation: Arc::new(allocation),
            offset: 0,
            len,
        }
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes in `range`.
    ///
    /// # Panics
    /// If the range is not within the buffer.
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(
            range.start <= range.end && range.end <= self.len,
            "{range:?} is not in {self:?}"
        );
        let allocation = Arc::clone(&self.allocation);
        Self {
            allocation,
            offset: self.offset + range.start,
            len: range.len(),
        }
    }

    pub(crate) fn address(&self) -> u64 {
        self.allocation.address + self.offset as u64
    }
}

impl fmt::Debug for DeviceBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {:#x}", self.len, self.address())
    }
}

/// Lays many buffers out in one allocation, so that allocations do not grow with columns.
#[derive(Debug, Default)]
pub struct Arena {
    len: usize,
}

impl Arena {
    /// A sector's multiple, so that buffers share none, and enough for any element.
    const ALIGNMENT: usize = 128;

    /// Sets `len` bytes aside, and returns their place in the allocation to come.
    pub fn reserve(&mut self, len: usize) -> Range<usize> {
        let start = self.len;
        self.len = (start + len).next_multiple_of(Self::ALIGNMENT);
        start..start + len
    }

    /// The bytes to allocate.
    pub fn size(&self) -> usize {
        self.len
    }
}
