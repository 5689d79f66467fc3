//! DataFrames to and from device batches.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::datasource::provider_as_source;
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, TableType, UNNAMED_TABLE};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::{DataFrame, SessionContext};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use crate::array::{DeviceBatch, DeviceBatches};
use crate::exec::{DeviceOperator, GpuCustomExec, execute_all_on_device};
use crate::options::{GpuMode, GpuOptions};
use crate::session::WithGpu;

/// Gives a [`DataFrame`] of any session a way to keep its rows on the GPU `gpu.device`.
///
/// These need the GPU, so `gpu.mode = auto` plans as `force` does. Rows that the host makes are
/// uploaded.
pub trait DeviceDataFrame: Sized {
    /// The rows as a stream of device batches, in order if the query has one.
    fn execute_on_device(self) -> impl Future<Output = Result<DeviceBatches>> + Send;

    /// All the rows in device memory.
    fn collect_on_device(self) -> impl Future<Output = Result<Vec<DeviceBatch>>> + Send;

    /// The output of `operator`, whose input is [`execute_on_device`](Self::execute_on_device)'s.
    /// No filter, projection or limit moves past it.
    fn apply_on_device(self, operator: impl DeviceOperator) -> Result<Self>;
}

impl DeviceDataFrame for DataFrame {
    async fn execute_on_device(self) -> Result<DeviceBatches> {
        let context = Arc::new(self.task_ctx());
        let ordinal = GpuOptions::of(context.session_config().options()).device;
        let plan = on_device(self)?.create_physical_plan().await?;
        execute_all_on_device(plan, context, ordinal)
    }

    async fn collect_on_device(self) -> Result<Vec<DeviceBatch>> {
        self.execute_on_device().await?.try_collect().await
    }

    fn apply_on_device(self, operator: impl DeviceOperator) -> Result<Self> {
        let input = on_device(self)?;
        let (state, _) = input.clone().into_parts();
        let table = OperatorTable {
            schema: operator.output_schema(Arc::clone(input.schema().inner()))?,
            ordinal: GpuOptions::of(state.config_options()).device,
            operator: Arc::new(operator),
            input,
        };
        let plan =
            LogicalPlanBuilder::scan(UNNAMED_TABLE, provider_as_source(Arc::new(table)), None);
        Ok(Self::new(state, plan?.build()?))
    }
}

impl DeviceBatches {
    /// Reads the stream to its end, and gives the batches as a DataFrame of `ctx`. They stay on the
    /// device while it lives, and `into_view` makes it a table for SQL.
    pub async fn into_data_frame(self, ctx: &SessionContext) -> Result<DataFrame> {
        let held = HeldBatches {
            schema: self.schema(),
            batches: self.try_collect().await?,
        };
        ctx.read_empty()?.apply_on_device(held)
    }
}

/// `frame` in a session that puts all it can on the device.
fn on_device(frame: DataFrame) -> Result<DataFrame> {
    let (state, plan) = frame.into_parts();
    let mut state = SessionStateBuilder::from(state).with_gpu()?.build();
    let extensions = &mut state.config_mut().options_mut().extensions;
    if let Some(options) = extensions.get_mut::<GpuOptions>()
        && options.mode == GpuMode::Auto
    {
        options.mode = GpuMode::Force;
    }
    Ok(DataFrame::new(state, plan))
}

/// An operator's output. As a table, it needs no change to the session's query planner.
#[derive(Debug)]
struct OperatorTable {
    operator: Arc<dyn DeviceOperator>,
    input: DataFrame,
    schema: SchemaRef,
    ordinal: usize,
}

#[async_trait]
impl TableProvider for OperatorTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let all = || (0..self.schema.fields().len()).collect();
        Ok(Arc::new(GpuCustomExec::try_new(
            Arc::clone(&self.operator),
            self.input.create_physical_plan().await?,
            self.schema(),
            projection.cloned().unwrap_or_else(all),
            self.ordinal,
        )?))
    }
}

/// The operator that gives these, whatever its input.
struct HeldBatches {
    schema: SchemaRef,
    batches: Vec<DeviceBatch>,
}

impl DeviceOperator for HeldBatches {
    fn output_schema(&self, _: SchemaRef) -> Result<SchemaRef> {
        Ok(Arc::clone(&self.schema))
    }

    fn execute(self: Arc<Self>, _: DeviceBatches) -> BoxStream<'static, Result<DeviceBatch>> {
        stream::iter(self.batches.clone()).map(Ok).boxed()
    }
}

impl fmt::Debug for HeldBatches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows: usize = self.batches.iter().map(DeviceBatch::num_rows).sum();
        write!(f, "{rows} rows in device memory")
    }
}
