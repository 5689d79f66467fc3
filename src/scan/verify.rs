//! `gpu.verify`: holds a batch from the device against the CPU reader's.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::DataType;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::{Result, exec_err};
use datafusion::physical_plan::metrics::Count;
use futures::TryStreamExt;

use crate::array::DeviceBatch;
use crate::format::Format;
use crate::format::selection::Selection;

/// The most characters of a value that an error shows.
const SHOWN_CHARACTERS: usize = 200;

/// Fails unless `batch` is what the CPU reader, reading the file anew, makes of `selection`.
pub async fn verify<F: Format>(
    selection: &Selection<F>,
    batch: &DeviceBatch,
    batch_size: usize,
) -> Result<()> {
    let host = F::decode_on_host(selection.clone(), batch_size, Count::new()).try_collect();
    let device = batch.clone().download(batch_size).try_collect();
    let (host, device): (Vec<_>, Vec<_>) = futures::try_join!(host, device)?;

    let file = &selection.object.location;
    let shape = |batches: &[RecordBatch]| {
        let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
        (rows, batches.first().map_or(0, RecordBatch::num_columns))
    };
    if shape(&device) != shape(&host) {
        let (device, host) = (shape(&device), shape(&host));
        return exec_err!(
            "gpu.verify: in '{file}', the GPU decoded {device:?} rows and columns, the CPU {host:?}"
        );
    }
    for (index, field) in selection.schema().fields().iter().enumerate() {
        let [device, host] = [&device, &host].map(|batches| {
            let pieces = batches.iter().map(|batch| batch.column(index));
            pieces.filter(|piece| !piece.is_empty()).collect::<Vec<_>>()
        });
        if let Some((row, [device_value, host_value])) = first_difference(&device, &host) {
            return exec_err!(
                "gpu.verify: column '{}' of '{file}' first differs in row {} of the file. \
                 GPU: {}. CPU: {}.",
                field.name(),
                selection.row_numbers().nth(row).unwrap_or(row),
                describe(&device, &device_value)?,
                describe(&host, &host_value)?
            );
        }
    }
    Ok(())
}

/// The first row at which two columns differ, and each one's value there. They are equally long,
/// but cut into pieces at different rows.
fn first_difference(a: &[&ArrayRef], b: &[&ArrayRef]) -> Option<(usize, [ArrayRef; 2])> {
    let (mut a_pieces, mut b_pieces) = (a.iter().copied().cloned(), b.iter().copied().cloned());
    let (mut a, mut b) = (a_pieces.next()?, b_pieces.next()?);
    let mut start = 0;
    loop {
        let rows = a.len().min(b.len());
        if !is_same(&a.slice(0, rows), &b.slice(0, rows)) {
            let row = (0..rows).find(|&row| !is_same(&a.slice(row, 1), &b.slice(row, 1)));
            let row = row.unwrap_or(0);
            return Some((start + row, [a.slice(row, 1), b.slice(row, 1)]));
        }
        start += rows;
        let rest =
            |piece: ArrayRef| (piece.len() > rows).then(|| piece.slice(rows, piece.len() - rows));
        a = rest(a).or_else(|| a_pieces.next())?;
        b = rest(b).or_else(|| b_pieces.next())?;
    }
}

/// Arrow's equality, which compares floats bit for bit, but also under a null struct: queries see
/// what lies there.
fn is_same(a: &ArrayRef, b: &ArrayRef) -> bool {
    a == b
        && match a.data_type() {
            DataType::Struct(_) => {
                let mut fields = a.as_struct().columns().iter().zip(b.as_struct().columns());
                fields.all(|(a, b)| is_same(a, b))
            }
            _ => true,
        }
}

fn describe(column: &[&ArrayRef], value: &ArrayRef) -> Result<String> {
    let nulls: usize = column.iter().map(|piece| piece.logical_null_count()).sum();
    let text = ArrayFormatter::try_new(value, &FormatOptions::new().with_null("NULL"))?;
    let text = text.value(0).try_to_string()?;
    let text: String = text.chars().take(SHOWN_CHARACTERS).collect();
    let data_type = value.data_type();
    Ok(format!(
        "value {text}, type {data_type}, {nulls} nulls in the batch"
    ))
}
