//! The same tables as Parquet and as Vortex, side by side.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use arrow::array::*;
use arrow::compute::concat;
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::prelude::{DataFrame, SessionContext};
use datafusion_cuda::{WithGpu, recommended_writer_properties};
use rand::prelude::*;
use rayon::prelude::*;
use tokio::runtime::Runtime;

use crate::generate::{lineitem, write};

/// Writes lineitem, its comments alone, and a table of measurements, each in both formats.
pub fn write_tables(folder: &Path, scale: f64) -> Result<()> {
    let lineitem = lineitem(scale)?;
    let comment = lineitem[0].schema().index_of("l_comment")?;
    let comments = lineitem.iter().map(|batch| batch.project(&[comment]));
    let measurements = (0..(scale * 256.0).ceil() as u64)
        .into_par_iter()
        .map(measurements);
    let tables = [
        ("comment", comments.collect::<Result<_, _>>()?),
        ("measurements", measurements.collect::<Result<_>>()?),
        ("lineitem", lineitem),
    ];
    let runtime = Runtime::new()?;
    tables
        .into_par_iter()
        .try_for_each(|(name, batches): (_, Vec<_>)| {
            let path = folder.join(name);
            let as_vortex = || {
                let rows = in_order()?.read_batches(batches.clone())?;
                runtime.block_on(copy(rows, &path.with_extension("vortex")))
            };
            let (vortex, parquet) = rayon::join(as_vortex, || {
                let properties = recommended_writer_properties().into_builder();
                write(
                    &path.with_extension("parquet"),
                    &join(&batches)?,
                    properties,
                )
            });
            vortex.and(parquet)
        })
}

/// Puts the Parquet file `from` in `folder`, in both formats.
pub fn convert(from: &Path, folder: &Path) -> Result<()> {
    let name = from
        .file_name()
        .ok_or_else(|| exec_datafusion_err!("{from:?} is not a file"))?;
    let to = folder.join(name).with_extension("parquet");
    if to.canonicalize().ok() != Some(from.canonicalize()?) {
        std::fs::copy(from, &to)?;
    }
    Runtime::new()?.block_on(async {
        let rows = in_order()?
            .read_parquet(to.to_string_lossy().as_ref(), Default::default())
            .await?;
        copy(rows, &to.with_extension("vortex")).await
    })
}

fn in_order() -> Result<SessionContext> {
    let ctx = crate::stock_session().with_gpu()?;
    let state = ctx.state_ref();
    state
        .write()
        .config_mut()
        .options_mut()
        .execution
        .target_partitions = 1;
    Ok(ctx)
}

async fn copy(rows: DataFrame, to: &Path) -> Result<()> {
    let ctx = in_order()?;
    ctx.register_table("rows", rows.into_view())?;
    let to = to.to_string_lossy().replace('\'', "''");
    ctx.sql(&format!("copy (select * from \"rows\") to '{to}'"))
        .await?
        .collect()
        .await
        .map(drop)
}

fn join(batches: &[RecordBatch]) -> Result<RecordBatch> {
    let columns = (0..batches[0].num_columns()).into_par_iter().map(|index| {
        concat(
            &batches
                .iter()
                .map(|it| it.column(index).as_ref())
                .collect::<Vec<_>>(),
        )
    });
    Ok(RecordBatch::try_new(
        batches[0].schema(),
        columns.collect::<Result<_, _>>()?,
    )?)
}

/// One batch of floats and timestamps, of which a tenth are null.
fn measurements(index: u64) -> Result<RecordBatch> {
    const ROWS: i64 = 8192;
    fn column<A: FromIterator<Option<T>> + Array + 'static, T>(
        rng: &mut SmallRng,
        make: impl Fn(&mut SmallRng, i64) -> T,
    ) -> ArrayRef {
        let values = (0..ROWS).map(|row| rng.random_ratio(9, 10).then(|| make(rng, row)));
        Arc::new(values.collect::<A>())
    }
    let (rng, start) = (
        &mut SmallRng::seed_from_u64(index),
        1_700_000_000 + index as i64 * ROWS,
    );
    let columns = [
        (
            "taken",
            column::<TimestampMicrosecondArray, _>(rng, |rng, row| {
                (start + row + rng.random_range(0..60)) * 1_000_000
            }),
        ),
        (
            "stored",
            column::<TimestampMicrosecondArray, _>(rng, |rng, row| {
                (start + row) * 1_000_000 + rng.random_range(0..1 << 30)
            }),
        ),
        (
            "price",
            column::<Float64Array, _>(rng, |rng, _| {
                f64::from(rng.random_range(0..100_000)) / 100.0
            }),
        ),
        (
            "latitude",
            column::<Float64Array, _>(rng, |rng, _| {
                f64::from(rng.random_range(40_000_000..41_000_000)) / 1e6
            }),
        ),
        (
            "signal",
            column::<Float64Array, _>(rng, |rng, _| rng.random::<f64>()),
        ),
        (
            "celsius",
            column::<Float32Array, _>(rng, |rng, _| rng.random_range(-300..500) as f32 / 10.0),
        ),
    ];
    Ok(RecordBatch::try_from_iter_with_nullable(
        columns.map(|(name, it)| (name, it, true)),
    )?)
}

/// For each table in both formats, prints the sizes, and the `times` of their cases by name.
pub fn print_comparison(tables: &[impl AsRef<Path>], times: &HashMap<String, f64>) -> Result<()> {
    let twins = tables
        .iter()
        .map(AsRef::as_ref)
        .filter(|path| crate::is_vortex(path));
    let twins = twins.map(|vortex| [vortex.with_extension("parquet"), vortex.to_owned()]);
    let mut header =
        Some("\ntable                     file MB    GPU ms  file GB/s    CPU ms  file GB/s");
    for path in twins.filter(|[parquet, _]| parquet.exists()).flatten() {
        let (name, size) = (crate::case_name(&path), path.metadata()?.len() as f64 / 1e6);
        let [gpu, cpu] = ["scan", "cpu"].map(|side| times.get(&format!("{side}/{name}")));
        if gpu.or(cpu).is_some() {
            header.take().inspect(|header| eprintln!("{header}"));
            let [gpu, cpu] = [gpu, cpu].map(|ms| match ms {
                Some(ms) => format!("{ms:>9.1} {:>10.1}", size / ms),
                None => format!("{:>9} {:>10}", "-", "-"),
            });
            eprintln!("{name:<24} {size:>8.0} {gpu} {cpu}");
        }
    }
    Ok(())
}
