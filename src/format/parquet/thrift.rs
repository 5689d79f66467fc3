//! Enough of Thrift's compact protocol to read a few integers, and to skip the rest.

pub enum Stop {
    Short,
    Invalid,
}

pub const TRUE: u8 = 1;
pub const FALSE: u8 = 2;
const BYTE: u8 = 3;
pub const I16: u8 = 4;
pub const I64: u8 = 6;
const DOUBLE: u8 = 7;
pub const BINARY: u8 = 8;
pub const LIST: u8 = 9;
const SET: u8 = 10;
const MAP: u8 = 11;
pub const STRUCT: u8 = 12;
const UUID: u8 = 13;
const DEEPEST: usize = 16;

pub struct Reader<'a>(pub &'a [u8]);

impl Reader<'_> {
    fn byte(&mut self) -> Result<u8, Stop> {
        self.0.split_off_first().copied().ok_or(Stop::Short)
    }

    pub fn pass(&mut self, len: u64) -> Result<(), Stop> {
        self.0
            .split_off(..len as usize)
            .map(drop)
            .ok_or(Stop::Short)
    }

    pub fn varint(&mut self) -> Result<u64, Stop> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 127) << shift;
            if byte < 128 {
                return Ok(value);
            }
        }
        Err(Stop::Invalid)
    }

    pub fn signed(&mut self) -> Result<i64, Stop> {
        self.varint()
            .map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    /// The next field's type, with its number left in `field`.
    pub fn next_field(&mut self, field: &mut i64) -> Result<Option<u8>, Stop> {
        let byte = self.byte()?;
        *field = match byte >> 4 {
            _ if byte & 15 == 0 => return Ok(None),
            0 => self.signed()?,
            step => field.saturating_add(step.into()),
        };
        Ok(Some(byte & 15))
    }

    /// Passes a string, and returns its length.
    pub fn binary(&mut self) -> Result<u64, Stop> {
        let len = self.varint()?;
        self.pass(len).map(|()| len)
    }

    /// The start of a list: its elements' type, and their number.
    pub fn list(&mut self) -> Result<(u8, u64), Stop> {
        let byte = self.byte()?;
        match byte >> 4 {
            15 => Ok((byte & 15, self.varint()?)),
            len => Ok((byte & 15, len.into())),
        }
    }

    /// The length of a list that must be one of structs.
    pub fn list_of_structs(&mut self) -> Result<u64, Stop> {
        match self.list()? {
            (STRUCT, len) | (_, len @ 0) => Ok(len),
            _ => Err(Stop::Invalid),
        }
    }

    pub fn skip(&mut self, kind: u8, depth: usize) -> Result<(), Stop> {
        // Only as a field does a boolean travel in its type.
        let element = |kind| {
            if matches!(kind, TRUE | FALSE) {
                BYTE
            } else {
                kind
            }
        };
        match kind {
            _ if depth > DEEPEST => Err(Stop::Invalid),
            TRUE | FALSE => Ok(()),
            BYTE => self.pass(1),
            I16..=I64 => self.varint().map(drop),
            DOUBLE => self.pass(8),
            UUID => self.pass(16),
            BINARY => self.binary().map(drop),
            LIST | SET => {
                let (kind, len) = self.list()?;
                (0..len).try_for_each(|_| self.skip(element(kind), depth + 1))
            }
            MAP => {
                let len = self.varint()?;
                let kinds = if len == 0 { 0 } else { self.byte()? };
                let mut pairs = (0..len).flat_map(|_| [kinds >> 4, kinds & 15]);
                pairs.try_for_each(|kind| self.skip(element(kind), depth + 1))
            }
            STRUCT => {
                while let Some(kind) = self.next_field(&mut 0)? {
                    self.skip(kind, depth + 1)?;
                }
                Ok(())
            }
            _ => Err(Stop::Invalid),
        }
    }
}
