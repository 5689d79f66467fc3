//! The two things that the host does to a page's bytes on the device's behalf.

use bytes::Bytes;
use datafusion::common::{Result, exec_datafusion_err};
use parquet::column::page::PageReader;
use parquet::file::metadata::ColumnChunkMetaData;

use super::header::PageKind;
use super::locate::StoredPage;
use super::tables::LevelFormat;
use crate::format::errors::catch_damage;
use crate::format::parquet::pages::CheckedPages;
use crate::format::source::Source;

/// The page's body, decompressed.
pub(super) fn inflate(
    source: &Source,
    chunk: &ColumnChunkMetaData,
    page: &StoredPage,
) -> Result<Bytes> {
    let mut stored = vec![0; (page.body().end - page.offset) as usize];
    source.read(page.offset, &mut stored)?;
    let alone = ColumnChunkMetaData::builder(chunk.column_descr_ptr())
        .set_compression(chunk.compression())
        .set_total_compressed_size(stored.len() as i64)
        .build()?;
    let inflated = catch_damage(|| {
        let sizes = [page.header.sizes()].into();
        let reader = CheckedPages::try_new(Bytes::from(stored), &alone, 0, None, sizes);
        let page = reader.and_then(|mut reader| reader.get_next_page());
        page.map_err(|error| exec_datafusion_err!("{error}"))
    })?;
    Ok(inflated
        .map(|page| page.buffer().clone())
        .unwrap_or_default())
}

/// The rows that start in a nested page, and whether it begins inside an earlier one. This is needed
/// only to read part of a row group that has no offset index.
pub(super) fn count_rows(
    source: &Source,
    chunk: &ColumnChunkMetaData,
    page: &StoredPage,
) -> Result<(usize, bool)> {
    let body = inflate(source, chunk, page)?;
    let width = chunk.column_descr().max_rep_level().ilog2() as usize + 1;
    let mut counter = RowCounter {
        width,
        left: page.header.entries as usize,
        rows: 0,
        first: None,
    };
    let counted = match page.header.kind {
        PageKind::V1([LevelFormat::Packed, _]) => counter.packed(&body, usize::MAX),
        PageKind::V1(_) => body.get(4..).and_then(|runs| counter.runs(runs)),
        _ => counter.runs(&body),
    };
    counted.ok_or_else(|| exec_datafusion_err!("its levels are cut short"))?;
    Ok((counter.rows, counter.first.is_some_and(|level| level > 0)))
}

/// Counts repetition levels of zero. Its methods give `None` when the bytes run out.
struct RowCounter {
    width: usize,
    left: usize,
    rows: usize,
    first: Option<u8>,
}

impl RowCounter {
    fn repeated(&mut self, level: u8, count: usize) {
        let count = count.min(self.left);
        self.left -= count;
        self.rows += if level == 0 { count } else { 0 };
        self.first = self.first.or((count > 0).then_some(level));
    }

    fn packed(&mut self, bytes: &[u8], count: usize) -> Option<()> {
        for bit in (0..count.min(self.left) * self.width).step_by(self.width) {
            let pair = [
                *bytes.get(bit / 8)?,
                *bytes.get((bit + self.width - 1) / 8)?,
            ];
            let level = u16::from_le_bytes(pair) >> (bit % 8) & ((1 << self.width) - 1);
            self.repeated(level as u8, 1);
        }
        Some(())
    }

    fn runs(&mut self, mut bytes: &[u8]) -> Option<()> {
        while self.left > 0 {
            let header = bytes.split_off(..=bytes.iter().take(5).position(|byte| *byte < 128)?)?;
            let header = header
                .iter()
                .rfold(0, |sum, byte| sum << 7 | usize::from(byte & 127));
            if header % 2 == 0 {
                self.repeated(*bytes.split_off_first()?, header / 2);
            } else {
                self.packed(bytes, header / 2 * 8)?;
                bytes = bytes.get(header / 2 * self.width..).unwrap_or_default();
            }
        }
        Some(())
    }
}
