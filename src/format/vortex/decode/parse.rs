//! From each of Vortex's encodings to a [`Form`].
//!
//! Every length and type that a kernel relies on is checked here. The values are checked there.

use datafusion::common::{Result, exec_datafusion_err, exec_err, not_impl_err};
use itertools::Itertools;
use vortex::dtype::{DType, Nullability, PType};
use vortex::encodings::alp::ALPFloat;
use vortex::extension::datetime::{TimeUnit, Timestamp};
use vortex::proto::scalar::ScalarValue;
use vortex::proto::scalar::scalar_value::Kind;

use super::metadata::{self, Patches, Single, Types};
use super::node::{Buffer, Child, Form, Text};
use super::segment::{Stored, count, decode, primitive, storage, width};
use super::tables::{BLOCK_VALUES, TextKind};
use crate::array::VIEW_BYTES;

const BLOCK: usize = BLOCK_VALUES as usize;
const ZEROS: Form = Form::Sequence { base: 0, step: 0 };

impl Stored<'_> {
    pub fn parse(&self) -> Result<Child> {
        use DType::*;
        let (dtype, len) = (self.dtype, self.len);
        let is_text = matches!(dtype, Utf8(_) | Binary(_));
        match (self.encoding()?, dtype) {
            ("vortex.null", Null) => Ok(self.node(Form::Null)),
            ("vortex.constant", _) => self.constant(),
            ("vortex.bool", Bool(_)) => self.booleans(),
            ("vortex.primitive", Primitive(..)) => self.masked(self.plain(dtype, 0, len)?, 0),
            ("vortex.decimal", Decimal(..)) => self.decimals(),
            ("vortex.decimal_byte_parts", Decimal(..)) if self.children() == 1 => {
                let narrow = self.integers(0, self.metadata::<Single>()?.value, len)?;
                Ok(self.node(Form::Widened(narrow)))
            }
            ("vortex.sequence", _) if dtype.is_int() => {
                let metadata: metadata::Sequence = self.metadata()?;
                let (base, step) = (bits(&metadata.base)?, bits(&metadata.step)?);
                Ok(self.node(Form::Sequence { base, step }))
            }
            ("fastlanes.bitpacked", _) if dtype.is_int() => self.bit_packed(),
            ("fastlanes.for", _) if dtype.is_int() => {
                let reference = bits(&self.metadata()?)?;
                Ok(self.node(Form::Added(self.child(0, dtype, len)?, reference)))
            }
            ("vortex.zigzag", Primitive(ptype, _)) if ptype.is_int() => {
                let unsigned = self.child(0, &primitive(ptype.to_unsigned()), len)?;
                Ok(self.node(Form::ZigZag(unsigned)))
            }
            ("vortex.alp", Primitive(PType::F32, _)) => {
                self.alp(PType::I32, |float: f32| float.to_bits().into())
            }
            ("vortex.alp", Primitive(PType::F64, _)) => self.alp(PType::I64, f64::to_bits),
            ("vortex.alprd", Primitive(PType::F32, _)) => self.alp_rd(PType::U32),
            ("vortex.alprd", Primitive(PType::F64, _)) => self.alp_rd(PType::U64),
            ("vortex.dict", _) => {
                let metadata: metadata::Dictionary = self.metadata()?;
                Ok(self.node(Form::Dictionary {
                    codes: self.integers(0, metadata.code_type, len)?,
                    values: self.child(1, dtype, count(metadata.values)?)?,
                }))
            }
            ("vortex.runend", _) => {
                let metadata: metadata::RunEnd = self.metadata()?;
                Ok(self.node(Form::RunEnd {
                    ends: self.integers(0, metadata.end_type, count(metadata.runs)?)?,
                    values: self.child(1, dtype, count(metadata.runs)?)?,
                    skipped: count(metadata.offset)?,
                }))
            }
            ("fastlanes.rle", Primitive(..)) => self.rle(),
            ("vortex.sparse", _) => {
                let metadata: metadata::Sparse = self.metadata()?;
                self.patched(self.constant()?, Some(&metadata.patches), 0, dtype, true)
            }
            ("vortex.masked", _) => self.masked(self.child(0, dtype, len)?, 1),
            ("vortex.chunked", _) => self.chunked(),
            ("vortex.ext", Extension(extension)) => self.child(0, extension.storage_dtype(), len),
            ("vortex.datetimeparts", Extension(extension)) => {
                self.date_time_parts(extension.metadata_opt::<Timestamp>().map(|it| it.unit))
            }
            ("vortex.varbin", _) if is_text => self.varbin(),
            ("vortex.varbinview", _) if is_text => self.views(),
            ("vortex.fsst", _) if is_text => self.fsst(),
            ("vortex.onpair", _) if is_text => self.onpair(),
            ("vortex.list", List(item, _)) => self.list(item, false),
            ("vortex.listview", List(item, _)) => self.list(item, true),
            ("vortex.map", Map(map, nullability)) => {
                self.child(0, &List(map.entries_dtype().into(), *nullability), len)
            }
            ("vortex.fixed_size_list", FixedSizeList(item, size, _)) => {
                Ok(self.node(Form::Nested {
                    children: vec![self.child(0, item, len * *size as usize)?],
                    validity: self.validity(1)?,
                }))
            }
            ("vortex.struct", Struct(fields, _)) => {
                let first = usize::from(self.children() > fields.nfields());
                let field = |(index, dtype)| self.child(index, &dtype, len);
                Ok(self.node(Form::Nested {
                    children: (first..).zip(fields.fields()).map(field).try_collect()?,
                    validity: if first == 1 { self.validity(0)? } else { None },
                }))
            }
            (name, _) => not_impl_err!("The GPU does not decode {dtype} from {name}"),
        }
    }

    fn plain(&self, dtype: &DType, buffer: usize, len: usize) -> Result<Child> {
        Ok(self.part(dtype, len, self.plain_form(buffer, len, width(dtype))?))
    }

    fn plain_form(&self, buffer: usize, len: usize, width: usize) -> Result<Form> {
        Ok(Form::Plain {
            buffer: self.values(buffer, len, width)?,
            width,
            skipped: 0,
        })
    }

    /// `values`, under the validity that may follow `children` other children.
    fn masked(&self, values: Child, children: usize) -> Result<Child> {
        Ok(match self.validity(children)? {
            Some(validity) => self.node(Form::Masked { values, validity }),
            None => values,
        })
    }

    /// `base`, with any patches, whose children start at `first`.
    fn patched(
        &self,
        base: Child,
        patches: Option<&Patches>,
        first: usize,
        dtype: &DType,
        replaces_validity: bool,
    ) -> Result<Child> {
        let Some(patches) = patches else {
            return Ok(base);
        };
        let form = Form::Patched {
            base,
            positions: self.integers(first, patches.position_type, count(patches.len)?)?,
            values: self.child(first + 1, dtype, count(patches.len)?)?,
            skipped: count(patches.offset)?,
            replaces_validity,
        };
        Ok(self.part(dtype, self.len, form))
    }

    /// The scalar in the first buffer, in every row.
    fn constant(&self) -> Result<Child> {
        let buffer = self.buffer(0)?;
        let stored = self.read(buffer)?;
        let scalar: ScalarValue = decode(&stored)?;
        let dtype = storage(self.dtype);
        let bytes = match &scalar.kind {
            Some(Kind::StringValue(text)) => Some(text.as_bytes()),
            Some(Kind::BytesValue(bytes)) => Some(&bytes[..]),
            _ => None,
        };
        let single = match (&scalar.kind, bytes, dtype) {
            (Some(Kind::NullValue(_)), ..) => return Ok(self.node(Form::Null)),
            (.., DType::Bool(_) | DType::Primitive(..)) => {
                let base = bits(&scalar)?;
                return Ok(self.node(Form::Sequence { base, step: 0 }));
            }
            (_, Some(bytes @ [.., top]), DType::Decimal(..)) => {
                let mut bytes = bytes.to_vec();
                bytes.resize(width(dtype), (*top as i8 >> 7) as u8);
                Form::Literal(bytes)
            }
            // The device gets the scalar with the rest of its segment.
            (_, Some(bytes), DType::Utf8(_) | DType::Binary(_)) if stored.ends_with(bytes) => {
                let (base, step) = ((buffer.len - bytes.len()) as u64, bytes.len() as u64);
                let offsets = self.part(&primitive(PType::U32), 2, Form::Sequence { base, step });
                Form::Text(Box::new(Text {
                    offsets: Some(offsets),
                    ..self.text(TextKind::Offsets, buffer, None)
                }))
            }
            _ => return not_impl_err!("The GPU does not decode this constant of {dtype}"),
        };
        Ok(self.node(Form::Dictionary {
            codes: self.part(&primitive(PType::U64), self.len, ZEROS),
            values: self.part(dtype, 1, single),
        }))
    }

    fn booleans(&self) -> Result<Child> {
        let skipped = count(self.metadata::<Single>()?.value as u32)?;
        let bits = Form::Plain {
            buffer: self.values(0, (skipped + self.len).div_ceil(8), 1)?,
            width: 0,
            skipped,
        };
        self.masked(self.node(bits), 0)
    }

    fn decimals(&self) -> Result<Child> {
        const NARROW: [PType; 4] = [PType::I8, PType::I16, PType::I32, PType::I64];
        let form = match self.metadata::<Single>()?.value {
            size @ 0..=3 => {
                Form::Widened(self.plain(&primitive(NARROW[size as usize]), 0, self.len)?)
            }
            size @ 4..=5 => self.plain_form(0, self.len, 1 << size)?,
            _ => return exec_err!("its decimals have no known width"),
        };
        self.masked(self.node(form), 0)
    }

    fn bit_packed(&self) -> Result<Child> {
        let metadata: metadata::BitPacked = self.metadata()?;
        let (bits, skipped, width) = (metadata.bits, count(metadata.offset)?, width(self.dtype));
        if bits as usize > width * 8 {
            return exec_err!("it packs {}s into {bits} bits", self.dtype);
        }
        let bytes = (skipped + self.len).div_ceil(BLOCK) * (BLOCK / 8) * bits as usize;
        let packed = self.node(match bits {
            0 => ZEROS,
            _ => Form::Packed {
                buffer: self.values(0, bytes / width, width)?,
                bits,
                skipped,
            },
        });
        let patches = metadata.patches.as_ref();
        let children = patches.map_or(0, |it| 2 + usize::from(it.index_type.is_some()));
        self.masked(
            self.patched(packed, patches, 0, self.dtype, false)?,
            children,
        )
    }

    fn alp<F: ALPFloat>(&self, integer: PType, to_bits: fn(F) -> u64) -> Result<Child> {
        let metadata: metadata::Alp = self.metadata()?;
        let (up, down) = (metadata.up as usize, metadata.down as usize);
        let (Some(up), Some(down)) = (F::F10.get(up), F::IF10.get(down)) else {
            return exec_err!("its ALP exponents are out of range");
        };
        let integers = self.child(0, &primitive(integer), self.len)?;
        let floats = self.node(Form::Alp(integers, [*up, *down].map(to_bits)));
        self.patched(floats, metadata.patches.as_ref(), 1, self.dtype, false)
    }

    /// A float's top bits come from a small dictionary, and the rest are stored as they are.
    fn alp_rd(&self, unsigned: PType) -> Result<Child> {
        // Patched rows may have a code just past the dictionary, which has at most 8 entries.
        const ENTRIES: usize = 16;
        let metadata: metadata::AlpRd = self.metadata()?;
        let Some(factor) = 1u64.checked_shl(metadata.low_bits) else {
            return exec_err!("it has {} low bits in a float", metadata.low_bits);
        };
        let entries = metadata.dictionary.iter().pad_using(ENTRIES, |_| &0);
        let entries = entries.flat_map(|entry| (*entry as u16).to_le_bytes());
        let top = primitive(PType::U16);
        let looked_up = Form::Dictionary {
            codes: self.integers(0, metadata.high_type, self.len)?,
            values: self.part(&top, ENTRIES, Form::Literal(entries.collect())),
        };
        let high = self.part(&top, self.len, looked_up);
        if metadata.high_type != PType::U16 as i32 {
            return not_impl_err!("The GPU decodes ALP-RD only with 16 top bits");
        }
        Ok(self.node(Form::Parts {
            high: self.patched(high, metadata.patches.as_ref(), 2, &top, false)?,
            factor,
            low: self.child(1, &primitive(unsigned), self.len)?,
        }))
    }

    fn rle(&self) -> Result<Child> {
        let metadata: metadata::Rle = self.metadata()?;
        let (codes, starts) = (count(metadata.codes)?, count(metadata.starts)?);
        let skipped = count(metadata.offset)?;
        if codes < skipped + self.len || starts < (skipped + self.len).div_ceil(BLOCK) {
            return exec_err!("its runs do not cover its rows");
        }
        Ok(self.node(Form::BlockDictionary {
            values: self.child(0, self.dtype, count(metadata.values)?)?,
            codes: self.integers(1, metadata.code_type, codes)?,
            starts: self.integers(2, metadata.start_type, starts)?,
            skipped,
        }))
    }

    fn chunked(&self) -> Result<Child> {
        let bounds = self.child(0, &primitive(PType::U64), self.children())?;
        let Form::Plain { buffer, .. } = bounds.form else {
            return not_impl_err!("The GPU does not decode chunks with encoded offsets");
        };
        let bounds = self.read(buffer)?;
        let bounds = bounds.as_chunks().0.iter().take(self.children());
        let bounds = bounds.map(|bound| u64::from_le_bytes(*bound) as usize);
        let bounds = bounds.collect_vec();
        if bounds.first() != Some(&0) || bounds.last() != Some(&self.len) || !bounds.is_sorted() {
            return exec_err!("its chunks do not add up to its rows");
        }
        let chunks = (1..).zip(bounds.iter().tuple_windows());
        let chunks = chunks.map(|(index, (start, end))| {
            Result::<_>::Ok((*start, self.child(index, self.dtype, end - start)?))
        });
        Ok(self.node(Form::Chunked(chunks.try_collect()?)))
    }

    fn date_time_parts(&self, unit: Option<TimeUnit>) -> Result<Child> {
        let per_second = match unit {
            Some(TimeUnit::Seconds) => 1,
            Some(TimeUnit::Milliseconds) => 1_000,
            Some(TimeUnit::Microseconds) => 1_000_000,
            Some(TimeUnit::Nanoseconds) => 1_000_000_000,
            _ => return exec_err!("it splits {} into days and seconds", self.dtype),
        };
        let types: Types = self.metadata()?;
        let seconds = Form::Parts {
            high: self.integers(0, types.first, self.len)?,
            factor: 24 * 60 * 60,
            low: self.integers(1, types.second, self.len)?,
        };
        Ok(self.node(Form::Parts {
            high: self.node(seconds),
            factor: per_second,
            low: self.integers(2, types.third, self.len)?,
        }))
    }

    fn list(&self, item: &DType, has_sizes: bool) -> Result<Child> {
        let metadata: metadata::List = self.metadata()?;
        let sizes = || self.integers(2, metadata.size_type, self.len);
        let list = Form::List {
            items: self.child(0, item, count(metadata.items)?)?,
            offsets: self.integers(1, metadata.offset_type, self.len + usize::from(!has_sizes))?,
            sizes: has_sizes.then(sizes).transpose()?,
        };
        self.masked(self.node(list), 2 + usize::from(has_sizes))
    }

    fn text(&self, kind: TextKind, bytes: Buffer, validity: Option<Child>) -> Text {
        Text {
            kind,
            is_utf8: storage(self.dtype).is_utf8(),
            validity,
            bytes: vec![bytes],
            codes: None,
            offsets: None,
            lengths: None,
            extents: None,
        }
    }

    fn varbin(&self) -> Result<Child> {
        let offset_type = self.metadata::<Single>()?.value;
        Ok(self.node(Form::Text(Box::new(Text {
            offsets: Some(self.integers(0, offset_type, self.len + 1)?),
            ..self.text(TextKind::Offsets, self.buffer(0)?, self.validity(1)?)
        }))))
    }

    fn views(&self) -> Result<Child> {
        let last = self.buffers().saturating_sub(1);
        Ok(self.node(Form::Text(Box::new(Text {
            codes: Some(self.node(self.plain_form(last, self.len, VIEW_BYTES)?)),
            bytes: (0..last).map(|index| self.buffer(index)).try_collect()?,
            ..self.text(TextKind::Views, Buffer::default(), self.validity(0)?)
        }))))
    }

    fn fsst(&self) -> Result<Child> {
        let (types, byte): (Types, _) = (self.metadata()?, primitive(PType::U8));
        // Older files keep the codes as an array of strings, before the lengths.
        let (codes, offsets, validity, lengths) = if self.buffers() == 2 {
            let codes = self.child(0, &DType::Binary(Nullability::Nullable), self.len)?;
            match &codes.form {
                Form::Text(text) if text.kind == TextKind::Offsets => (
                    text.bytes[0],
                    text.offsets.clone(),
                    text.validity.clone(),
                    1,
                ),
                _ => return exec_err!("its FSST codes are not a varbin array"),
            }
        } else {
            let offsets = self.integers(1, types.second, self.len + 1)?;
            (self.buffer(2)?, Some(offsets), self.validity(2)?, 0)
        };
        let plain = Form::Plain {
            buffer: codes,
            width: 1,
            skipped: 0,
        };
        // The last code is the escape.
        let symbols = self.buffer(1)?.len.min(u8::MAX.into());
        Ok(self.node(Form::Text(Box::new(Text {
            codes: Some(self.part(&byte, count(codes.len as u64)?, plain)),
            offsets,
            lengths: Some(self.integers(lengths, types.first, self.len)?),
            extents: Some(self.plain(&byte, 1, symbols)?),
            ..self.text(TextKind::Fsst, self.values(0, symbols, 8)?, validity)
        }))))
    }

    fn onpair(&self) -> Result<Child> {
        let metadata: metadata::OnPair = self.metadata()?;
        Ok(self.node(Form::Text(Box::new(Text {
            extents: Some(self.integers(0, metadata.extent_type, count(metadata.symbols)? + 1)?),
            codes: Some(self.integers(1, metadata.code_type, count(metadata.codes)?)?),
            offsets: Some(self.integers(2, metadata.offset_type, self.len + 1)?),
            lengths: Some(self.integers(3, metadata.length_type, self.len)?),
            ..self.text(TextKind::OnPair, self.buffer(0)?, self.validity(4)?)
        }))))
    }
}

/// The bits of a number or a boolean.
fn bits(scalar: &ScalarValue) -> Result<u64> {
    match scalar.kind {
        Some(Kind::BoolValue(value)) => Ok(value.into()),
        Some(Kind::Int64Value(value)) => Ok(value as u64),
        Some(Kind::Uint64Value(value) | Kind::F16Value(value)) => Ok(value),
        Some(Kind::F32Value(value)) => Ok(value.to_bits().into()),
        Some(Kind::F64Value(value)) => Ok(value.to_bits()),
        _ => Err(exec_datafusion_err!("a scalar is not a number")),
    }
}
