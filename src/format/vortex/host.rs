//! Decodes a selection on the host, with the vortex crates.
//!
//! This serves machines without a GPU, scans too small for one and the encodings that it lacks, and
//! is what `gpu.verify` holds the device against.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Field, SchemaRef};
use datafusion::common::{Result, exec_err};
use datafusion::physical_plan::metrics::Count;
use futures::future::{self, BoxFuture};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use vortex::array::VortexSessionExecute;
use vortex::array::buffer::BufferHandle;
use vortex::arrow::ArrowSessionExt;
use vortex::buffer::ByteBuffer;
use vortex::dtype::Nullability;
use vortex::error::{VortexResult, vortex_err};
use vortex::expr::{get_item, pack, root};
use vortex::layout::LayoutRef;
use vortex::layout::scan::scan_builder::ScanBuilder;
use vortex::layout::segments::{SegmentFuture, SegmentId, SegmentSource};

use super::selection::VortexSelection;
use super::{SESSION, from_vortex};
use crate::format::HostBatches;
use crate::format::errors::{catch_damage, catch_damage_async};
use crate::format::nulls::push_down_struct_nulls;
use crate::format::source::Source;

/// Reads the selected segments, which are added to `pages`, and returns their rows.
pub async fn read_for_host(
    selection: VortexSelection,
    batch_size: usize,
    pages: Count,
) -> Result<HostBatches> {
    let segments = Segments::fetch(selection.clone(), pages).await?;
    let groups = stream::iter(selection.row_groups.clone()).map(move |group| {
        let (layout, rows) = (
            selection.metadata.footer.stored.layout(),
            selection.ranges_in(&group),
        );
        read_table(layout, segments.clone(), selection.schema(), rows)
    });
    let batches = groups.flatten().map_ok(move |batch| {
        let (rows, most) = (batch.num_rows(), batch_size.max(1));
        let starts = (0..rows).step_by(most);
        stream::iter(starts.map(move |start| batch.slice(start, most.min(rows - start))))
            .map(Result::<_>::Ok)
    });
    Ok(batches.try_flatten().boxed())
}

/// The columns of `schema` in the table that `layout` describes.
pub fn read_table(
    layout: &LayoutRef,
    segments: Segments,
    schema: SchemaRef,
    ranges: Vec<Range<usize>>,
) -> HostBatches {
    if schema.fields().is_empty() {
        let batches = ranges
            .into_iter()
            .map(move |it| batch(&schema, Vec::new(), it.len()));
        return stream::iter(batches).boxed();
    }
    let splits = catch_damage(|| splits(layout, segments, &schema, ranges).map_err(from_vortex));
    let splits =
        stream::once(future::ready(splits)).map_ok(|it| stream::iter(it).map(Result::<_>::Ok));
    let batches = splits.try_flatten().try_filter_map(move |split| {
        let schema = Arc::clone(&schema);
        catch_damage_async(async move {
            let array = split.await.map_err(from_vortex)?;
            array.map(|array| to_arrow(array, &schema)).transpose()
        })
    });
    batches.boxed()
}

type Split = BoxFuture<'static, VortexResult<Option<vortex::array::ArrayRef>>>;

fn splits(
    layout: &LayoutRef,
    segments: Segments,
    schema: &SchemaRef,
    ranges: Vec<Range<usize>>,
) -> VortexResult<Vec<Split>> {
    let reader = layout.new_reader("".into(), Arc::new(segments), &SESSION, &Default::default())?;
    let names = schema.fields().iter().map(|field| field.name().as_str());
    let columns = names.map(|name| (name, get_item(name, root())));
    let projection = pack(columns, Nullability::NonNullable).bind(layout.dtype())?;
    let projection = projection.optimize_recursive()?;
    let of_range = |rows: Range<usize>| {
        ScanBuilder::new(SESSION.clone(), Arc::clone(&reader))
            .with_projection(projection.clone())
            .with_row_range(rows.start as u64..rows.end as u64)
            .build()
    };
    ranges.into_iter().map(of_range).flatten_ok().collect()
}

fn to_arrow(array: vortex::array::ArrayRef, schema: &SchemaRef) -> Result<RecordBatch> {
    let target = Field::new_struct("", schema.fields().clone(), false);
    let mut context = SESSION.create_execution_ctx();
    let table = SESSION
        .arrow()
        .execute_arrow(array, Some(&target), &mut context);
    let table = table.map_err(from_vortex)?;
    // Vortex's decoders trust the file, and pass on text that is not UTF-8.
    if let Err(error) = table.to_data().validate_full() {
        return exec_err!("the file is damaged: {error}");
    }
    let columns = table.as_struct().columns().iter();
    let columns = columns.map(push_down_struct_nulls).try_collect()?;
    batch(schema, columns, table.len())
}

fn batch(schema: &SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(
        Arc::clone(schema),
        columns,
        &options,
    )?)
}

/// Serves the vortex crates' reads from one version of a file.
#[derive(Clone)]
pub struct Segments {
    file: Arc<VortexSelection>,
    fetched: Option<Arc<Source>>,
    pages: Count,
}

impl Segments {
    /// Reads each segment when it is asked for.
    pub fn on_demand(file: VortexSelection, pages: Count) -> Self {
        Self {
            file: Arc::new(file),
            fetched: None,
            pages,
        }
    }

    /// The same, but first reads those that `selection` is known to need, in few requests.
    async fn fetch(selection: VortexSelection, pages: Count) -> Result<Self> {
        let sets = selection.segment_bytes()?;
        pages.add(sets.len());
        let source = selection.store.read(&selection.object, sets).await?;
        Ok(Self {
            fetched: Some(Arc::new(source)),
            ..Self::on_demand(selection, pages)
        })
    }
}

impl SegmentSource for Segments {
    fn request(&self, id: SegmentId) -> SegmentFuture {
        let (file, pages) = (Arc::clone(&self.file), self.pages.clone());
        let fetched = self.fetched.clone();
        let read = async move {
            let segment = file.metadata.footer.stored.segment_map().get(*id as usize);
            let segment = segment.ok_or_else(|| vortex_err!("it has no segment {id}"))?;
            let bytes = match fetched.and_then(|it| it.bytes(&segment.byte_range()).ok()) {
                Some(bytes) => bytes,
                None => {
                    pages.add(1);
                    let read = file.store.get(&file.object, segment.byte_range());
                    read.await.map_err(|error| vortex_err!("{error}"))?
                }
            };
            let buffer = ByteBuffer::from(bytes).aligned(segment.alignment);
            Ok(BufferHandle::new_host(buffer))
        };
        read.boxed()
    }
}
