//! A column chunk's pages for the parquet crate, held to what their headers claim.
//!
//! By itself, that crate inflates a gzip or Brotli page to its end before it compares the size, and
//! allocates as many lengths as a delta-encoded page says that it has.

use std::collections::BTreeSet;
use std::io::Read;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::{Result, exec_err};
use parquet::basic::{Compression, Encoding};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result as ParquetResult};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::page_index::offset_index::PageLocation;
use parquet::file::reader::ChunkReader;
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescPtr;

use super::thrift::{Reader, Stop};
use crate::format::limits::check_limit;

const BROTLI_BUFFER_BYTES: usize = 64 << 10;

pub(super) fn is_inflated_by_us(codec: Compression) -> bool {
    matches!(codec, Compression::GZIP(_) | Compression::BROTLI(_))
}

pub(super) struct CheckedPages<R: ChunkReader> {
    pages: SerializedPageReader<R>,
    column: ColumnDescPtr,
    /// The codec, if `pages` leaves it to us.
    codec: Option<Compression>,
    sizes: BTreeSet<(usize, usize)>,
}

impl<R: ChunkReader> CheckedPages<R> {
    /// The pages of `chunk`, whose headers claim these `sizes`, as stored and once decompressed.
    pub(super) fn try_new(
        file: R,
        chunk: &ColumnChunkMetaData,
        rows: usize,
        locations: Option<Vec<PageLocation>>,
        sizes: BTreeSet<(usize, usize)>,
    ) -> ParquetResult<Self> {
        let codec = Some(chunk.compression()).filter(|it| is_inflated_by_us(*it));
        let as_stored = codec.map(|_| {
            let builder = chunk.clone().into_builder();
            builder.set_compression(Compression::UNCOMPRESSED).build()
        });
        let as_stored = as_stored.transpose()?;
        let read = as_stored.as_ref().unwrap_or(chunk);
        Ok(Self {
            pages: SerializedPageReader::new(Arc::new(file), read, rows, locations)?,
            column: chunk.column_descr_ptr(),
            codec,
            sizes,
        })
    }

    fn inflate(&self, page: &mut Page) -> Result<()> {
        let (body, levels) = match page {
            Page::DataPage { buf, .. } | Page::DictionaryPage { buf, .. } => (buf, 0),
            Page::DataPageV2 {
                is_compressed: false,
                ..
            } => return Ok(()),
            Page::DataPageV2 {
                buf,
                rep_levels_byte_len,
                def_levels_byte_len,
                ..
            } => (buf, (*rep_levels_byte_len + *def_levels_byte_len) as usize),
        };
        let (levels, stored) = body.split_at(levels);
        let inflater: Box<dyn Read> = match self.codec {
            None => return Ok(()),
            // Not all writers compress nothing into something.
            _ if stored.is_empty() => return Ok(()),
            Some(Compression::GZIP(_)) => Box::new(flate2::bufread::MultiGzDecoder::new(stored)),
            _ => Box::new(brotli::Decompressor::new(stored, BROTLI_BUFFER_BYTES)),
        };
        let claims = self.sizes.range((body.len(), 0)..(body.len() + 1, 0));
        let most = claims.last().map_or(0, |(_, plain)| *plain);
        let mut plain = Vec::with_capacity(most.min(4 * body.len()));
        plain.extend_from_slice(levels);
        inflater.take(most as u64 + 1).read_to_end(&mut plain)?;
        if !self.sizes.contains(&(body.len(), plain.len())) {
            let side = if plain.len() > most { "more" } else { "less" };
            return exec_err!("it decompresses to {side} than its header says");
        }
        *body = Bytes::from(plain);
        Ok(())
    }

    fn check_delta_lengths(&self, page: &Page) -> Result<()> {
        let has_prefixes = match page.encoding() {
            Encoding::DELTA_LENGTH_BYTE_ARRAY => false,
            Encoding::DELTA_BYTE_ARRAY => true,
            _ => return Ok(()),
        };
        let most_claimed = self.values(page).and_then(|mut values| {
            let first = DeltaHeader::read(&mut values)?;
            if !has_prefixes || first.count > page.num_values().into() {
                return Ok(first.count);
            }
            first.pass_blocks(&mut values)?;
            Ok(DeltaHeader::read(&mut values)?.count)
        });
        match most_claimed {
            Ok(count) => check_limit("it", count, "lengths", page.num_values().into()),
            Err(_) => exec_err!("its lengths are cut short"),
        }
    }

    /// What follows the levels of `page`.
    fn values<'a>(&self, page: &'a Page) -> Result<Reader<'a>, Stop> {
        let mut body = Reader(page.buffer());
        match *page {
            Page::DataPage {
                rep_level_encoding,
                def_level_encoding,
                num_values,
                ..
            } => {
                let levels = [
                    (self.column.max_rep_level(), rep_level_encoding),
                    (self.column.max_def_level(), def_level_encoding),
                ];
                for (most, encoding) in levels.into_iter().filter(|(most, _)| *most > 0) {
                    body.pass(match encoding {
                        Encoding::RLE => {
                            let prefix = body.0.first_chunk().ok_or(Stop::Short)?;
                            4 + u64::from(u32::from_le_bytes(*prefix))
                        }
                        _ => (u64::from(num_values) * u64::from(most.ilog2() + 1)).div_ceil(8),
                    })?;
                }
            }
            Page::DataPageV2 {
                rep_levels_byte_len,
                def_levels_byte_len,
                ..
            } => body.pass((rep_levels_byte_len + def_levels_byte_len).into())?,
            Page::DictionaryPage { .. } => {}
        }
        Ok(body)
    }
}

/// The start of some DELTA_BINARY_PACKED values, whose integers are written as Thrift's are.
struct DeltaHeader {
    miniblocks: u64,
    miniblock_values: u64,
    count: u64,
}

impl DeltaHeader {
    fn read(bytes: &mut Reader) -> Result<Self, Stop> {
        let (block_values, miniblocks, count) = (bytes.varint()?, bytes.varint()?, bytes.varint()?);
        let _first = bytes.varint()?;
        Ok(Self {
            miniblock_values: block_values.checked_div(miniblocks).ok_or(Stop::Invalid)?,
            miniblocks,
            count,
        })
    }

    fn pass_blocks(&self, bytes: &mut Reader) -> Result<(), Stop> {
        let mut left = self.count.saturating_sub(1);
        while left > 0 {
            let _least = bytes.varint()?;
            let widths = bytes.0.split_off(..self.miniblocks as usize);
            for width in widths.ok_or(Stop::Short)? {
                if left > 0 {
                    bytes.pass(self.miniblock_values.saturating_mul((*width).into()) / 8)?;
                    left = left.saturating_sub(self.miniblock_values);
                }
            }
        }
        Ok(())
    }
}

impl<R: ChunkReader> PageReader for CheckedPages<R> {
    fn get_next_page(&mut self) -> ParquetResult<Option<Page>> {
        let Some(mut page) = self.pages.get_next_page()? else {
            return Ok(None);
        };
        let checked = (self.inflate(&mut page)).and_then(|()| self.check_delta_lengths(&page));
        checked.map_err(|error| {
            let (column, cause) = (self.column.path(), error.message());
            ParquetError::General(format!("A page of column {column} is damaged: {cause}"))
        })?;
        Ok(Some(page))
    }

    fn peek_next_page(&mut self) -> ParquetResult<Option<PageMetadata>> {
        self.pages.peek_next_page()
    }

    fn skip_next_page(&mut self) -> ParquetResult<()> {
        self.pages.skip_next_page()
    }

    fn at_record_boundary(&mut self) -> ParquetResult<bool> {
        self.pages.at_record_boundary()
    }
}

impl<R: ChunkReader> Iterator for CheckedPages<R> {
    type Item = ParquetResult<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}
