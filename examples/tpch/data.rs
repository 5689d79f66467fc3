//! Writes the TPC-H tables as Snappy Parquet, and registers them.

#[path = "vortex.rs"]
mod vortex;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion_cuda::GpuTableProvider;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use rayon::prelude::*;
use tpchgen::generators::{
    CustomerGenerator, LineItemGenerator, NationGenerator, OrderGenerator, PartGenerator,
    PartSuppGenerator, RegionGenerator, SupplierGenerator,
};
use tpchgen_arrow::{
    CustomerArrow, LineItemArrow, NationArrow, OrderArrow, PartArrow, PartSuppArrow, RegionArrow,
    SupplierArrow,
};

/// About how many rows go in one file.
const ROWS_PER_FILE: f64 = 1.5e6;

type Rows = Box<dyn arrow::array::RecordBatchReader>;

struct Table {
    name: &'static str,
    /// At scale factor 1; none for a table that does not grow.
    rows: f64,
    /// One of some equal parts, counted from 1, at a scale factor.
    part: fn(f64, i32, i32) -> Rows,
}

macro_rules! table {
    ($name:literal, $rows:literal, $generator:ident, $arrow:ident) => {
        Table {
            name: $name,
            rows: $rows,
            part: |scale, part, parts| Box::new($arrow::new($generator::new(scale, part, parts))),
        }
    };
}

const TABLES: [Table; 8] = [
    table!("lineitem", 6e6, LineItemGenerator, LineItemArrow),
    table!("orders", 1.5e6, OrderGenerator, OrderArrow),
    table!("partsupp", 8e5, PartSuppGenerator, PartSuppArrow),
    table!("part", 2e5, PartGenerator, PartArrow),
    table!("customer", 1.5e5, CustomerGenerator, CustomerArrow),
    table!("supplier", 1e4, SupplierGenerator, SupplierArrow),
    table!("nation", 0.0, NationGenerator, NationArrow),
    table!("region", 0.0, RegionGenerator, RegionArrow),
];

/// Writes to `folder` the tables that it lacks, and returns how many those were.
pub fn generate(folder: &Path, scale: f64) -> Result<usize> {
    fs::create_dir_all(folder)?;
    let missing = TABLES.par_iter().filter(|t| !location(folder, t).exists());
    let written = missing.map(|table| {
        // Under its own name only once whole, so that an interrupted run is not reused.
        let partial = tempfile::tempdir_in(folder)?;
        let parts = (table.rows * scale / ROWS_PER_FILE).ceil().max(1.0) as i32;
        (1..=parts).into_par_iter().try_for_each(|part| {
            let path = partial.path().join(format!("{part:04}.parquet"));
            write(&path, (table.part)(scale, part, parts))
        })?;
        fs::rename(partial.path(), location(folder, table))?;
        Ok(1)
    });
    written.sum()
}

/// The kind of files that queries read.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Parquet,
    Vortex,
}

/// [`register`] in `format`. Vortex tables are made from the Parquet ones when first needed.
pub async fn register_as(ctx: &SessionContext, folder: &Path, format: Format) -> Result<()> {
    if format == Format::Parquet {
        return register(ctx, folder).await;
    }
    for table in &TABLES {
        let path = folder.join(format!("{}-vortex", table.name));
        if !path.exists() {
            vortex::convert(&location(folder, table), &path).await?;
        }
        let files = GpuTableProvider::try_new(&ctx.state(), path.to_string_lossy()).await?;
        ctx.register_table(table.name, Arc::new(files))?;
    }
    Ok(())
}

/// Registers every table of `folder` under its name.
pub async fn register(ctx: &SessionContext, folder: &Path) -> Result<()> {
    for table in &TABLES {
        let path = location(folder, table);
        (ctx.register_parquet(table.name, path.to_string_lossy(), Default::default())).await?;
    }
    Ok(())
}

/// `NAME.parquet` if there is one, as tpchgen-cli writes it, and otherwise the folder `NAME`.
fn location(folder: &Path, table: &Table) -> PathBuf {
    let path = folder.join(table.name);
    let file = path.with_extension("parquet");
    if file.exists() { file } else { path }
}

fn write(path: &Path, rows: Rows) -> Result<()> {
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY);
    let file = File::create(path)?;
    let mut writer = ArrowWriter::try_new(file, rows.schema(), Some(properties.build()))?;
    for batch in rows {
        writer.write(&batch?)?;
    }
    writer.close()?;
    Ok(())
}
