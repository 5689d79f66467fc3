//! The values that a generated kernel takes as arguments.
//!
//! They travel as slots of 16 bytes: the error word, the constants, and the members of sets. The
//! bytes of strings and tables follow.

use std::sync::Arc;

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::{Schema, ToByteSlice};
use datafusion::common::{Result, ScalarValue, exec_err, internal_err};
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::PhysicalExpr;
use itertools::Itertools;

use super::words::Condition;
use crate::array::DeviceBatch;
use crate::device::{DeviceBuffer, Stream};

const SLOT: usize = 16;

pub(super) enum Constant {
    Value(ScalarValue),
    /// The value of a subquery, which is known only once the query runs.
    Subquery(Arc<dyn PhysicalExpr>),
    /// Whether that value is not null.
    HasValue(Arc<dyn PhysicalExpr>),
    /// Ascending values, none of them null.
    Set(Vec<ScalarValue>),
    Answers(Condition),
    Table(Vec<u32>),
}

#[derive(Default)]
pub(super) struct Constants(Vec<Constant>);

impl Constants {
    /// Returns the slot of `constant`.
    pub(super) fn add(&mut self, constant: Constant) -> usize {
        self.0.push(constant);
        self.0.len()
    }

    pub(super) fn upload(&self, stream: &Stream, batch: &DeviceBatch) -> Result<DeviceBuffer> {
        let members = self.0.iter().map(|constant| match constant {
            Constant::Set(members) => members.len(),
            _ => 0,
        });
        let mut next_member = 1 + self.0.len();
        let mut table = Table(vec![0; (next_member + members.sum::<usize>()) * SLOT]);
        for (slot, constant) in (1..).zip(&self.0) {
            match constant {
                Constant::Value(value) => table.set(slot, value)?,
                Constant::Subquery(expr) => table.set(slot, &value_of(expr)?)?,
                Constant::HasValue(expr) => {
                    table.put(slot, &[u8::from(!value_of(expr)?.is_null())])
                }
                Constant::Answers(condition) => table.text(slot, &condition.answers(batch)),
                Constant::Table(words) => {
                    table.0.resize(table.0.len().next_multiple_of(SLOT), 0);
                    table.text(slot, words.to_byte_slice());
                }
                Constant::Set(members) => {
                    table.span(slot, next_member, members.len());
                    for member in members {
                        table.set(next_member, member)?;
                        next_member += 1;
                    }
                }
            }
        }
        if table.0.len() > i32::MAX as usize {
            return exec_err!("The GPU takes at most 2 GiB of literals");
        }
        let buffer = stream.alloc(table.0.len())?;
        stream.write(&buffer, &table.0)?;
        Ok(buffer)
    }
}

fn value_of(subquery: &Arc<dyn PhysicalExpr>) -> Result<ScalarValue> {
    match subquery.evaluate(&RecordBatch::new_empty(Arc::new(Schema::empty())))? {
        ColumnarValue::Scalar(value) => Ok(value),
        ColumnarValue::Array(_) => internal_err!("{subquery} is not a scalar"),
    }
}

struct Table(Vec<u8>);

impl Table {
    fn put(&mut self, slot: usize, bytes: &[u8]) {
        self.0[slot * SLOT..][..bytes.len()].copy_from_slice(bytes);
    }

    fn span(&mut self, slot: usize, start: usize, size: usize) {
        let words = [start, size]
            .into_iter()
            .flat_map(|n| (n as u32).to_le_bytes());
        self.put(slot, &words.collect_vec());
    }

    fn text(&mut self, slot: usize, bytes: &[u8]) {
        self.span(slot, self.0.len(), bytes.len());
        self.0.extend_from_slice(bytes);
    }

    fn set(&mut self, slot: usize, value: &ScalarValue) -> Result<()> {
        use ScalarValue::*;
        match value {
            _ if value.is_null() => {}
            Dictionary(_, value) => self.set(slot, value)?,
            Boolean(Some(bit)) => self.put(slot, &[u8::from(*bit)]),
            Utf8(Some(text)) | LargeUtf8(Some(text)) | Utf8View(Some(text)) => {
                self.text(slot, text.as_bytes());
            }
            Binary(Some(bytes)) | LargeBinary(Some(bytes)) | BinaryView(Some(bytes)) => {
                self.text(slot, bytes);
            }
            _ => match value.data_type().primitive_width() {
                Some(width @ ..=SLOT) => {
                    self.put(slot, &value.to_array()?.to_data().buffers()[0][..width]);
                }
                _ => return internal_err!("{value:?} cannot be a kernel's constant"),
            },
        }
        Ok(())
    }
}
