//! `GpuHashJoinExec`: builds one table of its left input, and streams the right past it. A join
//! without keys is the same, with all left rows in one group.
//!
//! Both inputs start at once, so a chain of joins builds its small tables side by side. Only the
//! scans that a join's bounds may prune wait for them.

mod bounds;
mod table;

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{JoinSide, JoinType, NullEquality, Result, not_impl_err};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::joins::utils::{ColumnIndex, JoinFilter, build_join_schema};
use futures::channel::oneshot::Sender;
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use itertools::Itertools;

use self::table::{Probed, Table};
use super::DeviceBatchStream;
use super::filter::Predicate;
use super::operator::{Flow, Operator, Run, non_empty};
use super::sieve::Sieve;
use super::spill::State;
use crate::array::DeviceBatch;
use crate::compute::concat::{self, concat, detach};
use crate::compute::expr::{Program, as_key};
use crate::compute::values::Kind;
use crate::compute::{group, pairs, reduce, select};
use crate::device::{Module, Stream};

type Expr = Arc<dyn PhysicalExpr>;

/// Reading so many takes about as long as waiting for another scan would.
const SMALL_BUILD_ROWS: usize = 1 << 22;
/// Beside more, that wait is nothing, and a sifted build side may sift them in turn.
const LARGE_PROBE_ROWS: usize = 1 << 27;

pub(crate) struct Join {
    join_type: JoinType,
    on: Vec<(Expr, Expr)>,
    build_keys: Program,
    probe_keys: Program,
    residual: Option<Residual>,
    columns: Vec<ColumnIndex>,
    nulls_match: bool,
    /// Whether it is `NOT IN`, to which a null on either side may be a match.
    is_null_aware: bool,
    /// What the probe side's scans prune by.
    dynamic_filter: Option<Arc<DynamicFilterPhysicalExpr>>,
    /// Whether the build side is too small to wait for the bounds of the joins above.
    has_small_build: bool,
    /// Whether the query relies on the output being in the order of the probe side.
    pub(crate) is_order_needed: bool,
}

/// A condition that pairs with equal keys must also meet.
struct Residual {
    predicate: Predicate,
    columns: Vec<ColumnIndex>,
    schema: SchemaRef,
}

impl Join {
    pub(crate) fn of_hash_join(join: &HashJoinExec) -> Result<Self> {
        let schemas = [join.left().schema(), join.right().schema()];
        let projection = join.projection.as_deref();
        let mut ours = Self::try_new(
            &schemas,
            join.join_type,
            join.on(),
            join.filter(),
            projection,
        )?;
        ours.nulls_match = join.null_equality == NullEquality::NullEqualsNull;
        ours.is_null_aware = join.null_aware;
        // Bounds say nothing of nulls. A filter that is never filled prunes nothing.
        if !(ours.nulls_match || ours.is_null_aware || ours.keeps_lone_probe_rows()) {
            ours.dynamic_filter = bounds::filter_of(join);
        }
        Ok(ours)
    }

    pub(crate) fn try_new(
        [left, right]: &[SchemaRef; 2],
        join_type: JoinType,
        on: &[(Expr, Expr)],
        filter: Option<&JoinFilter>,
        projection: Option<&[usize]>,
    ) -> Result<Self> {
        Kind::check_all(left)?;
        if matches!(join_type, JoinType::Left | JoinType::Full) {
            Kind::check_all(right)?;
        }
        let keys = |keys: Vec<&Expr>, schema: &Schema| {
            let keys = keys.into_iter().map(|key| as_key(key, schema));
            Program::try_new(keys.try_collect()?, schema)
        };
        let build_keys = keys(on.iter().map(|(key, _)| key).collect(), left)?;
        let probe_keys = keys(on.iter().map(|(_, key)| key).collect(), right)?;
        if build_keys.types() != probe_keys.types() {
            return not_impl_err!("keys of different types are not supported");
        }
        let residual = filter.map(|filter| {
            Predicate::try_new(filter.expression(), filter.schema()).map(|predicate| Residual {
                predicate,
                columns: filter.column_indices().to_vec(),
                schema: Arc::clone(filter.schema()),
            })
        });
        let (_, mut columns) = build_join_schema(left, right, &join_type);
        if let Some(projection) = projection {
            columns = projection.iter().map(|&i| columns[i].clone()).collect();
        }
        Ok(Self {
            join_type,
            on: on.to_vec(),
            build_keys,
            probe_keys,
            residual: residual.transpose()?,
            columns,
            nulls_match: false,
            is_null_aware: false,
            dynamic_filter: None,
            has_small_build: false,
            is_order_needed: false,
        })
    }

    /// Tells it about the most rows that its sides have.
    pub(crate) fn with_rows(self, rows: Option<(usize, usize)>) -> Self {
        let is_small = |(build, probe)| build <= SMALL_BUILD_ROWS && probe <= LARGE_PROBE_ROWS;
        let has_small_build = rows.is_some_and(is_small);
        Self {
            has_small_build,
            ..self
        }
    }

    /// Whether the output is in the order of the probe side's rows.
    pub(crate) fn keeps_probe_order(&self) -> bool {
        use JoinType::*;
        matches!(self.join_type, Inner | RightSemi | RightAnti | RightMark)
    }

    /// The side whose rows alone are the output, if that is not pairs.
    pub(crate) fn only_side(&self) -> Option<JoinSide> {
        use JoinType::*;
        match self.join_type {
            Inner | Left | Right | Full => None,
            LeftSemi | LeftAnti | LeftMark => Some(JoinSide::Left),
            RightSemi | RightAnti | RightMark => Some(JoinSide::Right),
        }
    }

    fn keeps_lone_probe_rows(&self) -> bool {
        use JoinType::*;
        matches!(self.join_type, Right | Full | RightAnti | RightMark)
    }

    async fn start(self: Arc<Self>, run: Run) -> Result<DeviceBatchStream> {
        let (mut build_run, mut probe_run) = (run.clone(), run.clone());
        build_run.gate.take_if(|_| self.has_small_build);
        let bounds_unknown = bounds::close(&self, &mut probe_run.gate)?;
        let probe_batches = probe_run.all_partitions(1)?;

        let kept = run.map(build_run.all_partitions(0)?, |_, stream, batch| {
            detach(stream, &batch)
        });
        let held = self.state(&run).hold(kept).await?;
        // One turn's keys say nothing of the others'.
        let mut bounds_unknown = bounds_unknown.filter(|_| held.is_whole());
        let join = move |kept, probe_batches| {
            Arc::clone(&self).join(run.clone(), kept, probe_batches, bounds_unknown.take())
        };
        held.in_turns(Some(probe_batches), join).await
    }

    /// The build side. Both sides can be split by their keys, unless that would change the output.
    fn state(self: &Arc<Self>, run: &Run) -> State {
        let (state, build, probe) = (State::new(run), Arc::clone(self), Arc::clone(self));
        if self.on.is_empty() || self.is_null_aware || self.is_order_needed {
            return state;
        }
        state
            .with_keys(move |run, s, rows| build.build_keys.evaluate(s, &rows, &run.on_host))
            .with_keys(move |run, s, rows| probe.probe_keys.evaluate(s, &rows, &run.on_host))
    }

    /// The output for some keys, or all. The probe side's scans are told of them only if they wait
    /// for `bounds_unknown` to be dropped.
    async fn join(
        self: Arc<Self>,
        run: Run,
        kept: Vec<DeviceBatch>,
        probe_batches: DeviceBatchStream,
        bounds_unknown: Option<Sender<Sieve>>,
    ) -> Result<DeviceBatchStream> {
        let publishes = bounds_unknown.is_some();
        if kept.is_empty() && !self.keeps_lone_probe_rows() {
            return Ok(stream::empty().boxed());
        }
        let build = move |run: &Run, stream: &Stream| {
            let rows = stream.scope(move || concat(stream, &run.input_schema(0), &kept))?;
            Table::try_new(self, run, stream, rows, publishes).map(Arc::new)
        };
        let table = run.clone().job(build).await?;
        // The join's own search is the sieve of a scan that it reads directly.
        if let (Some(scans), Some(sieve), false) = (bounds_unknown, table.sieve(), run.is_scan(1)) {
            scans.send(sieve).ok();
        }

        let probing = Arc::clone(&table);
        let probed = run.map(probe_batches, move |run, stream, batch| {
            probing.probe(run, stream, batch)
        });
        let (probing, rest_run) = (Arc::clone(&table), run.clone());
        let probed = probed.map_ok(move |first| to_the_end(&probing, &rest_run, first));
        let last = run.job(move |run, stream| table.finish(run, stream));
        let last = last.map_ok(|batch| stream::iter(batch.map(Ok)));
        Ok(probed
            .try_flatten()
            .chain(last.try_flatten_stream())
            .boxed())
    }
}

/// All the output for one probe batch. More is made only when the reader asks for it.
fn to_the_end(table: &Arc<Table>, run: &Run, first: Probed) -> DeviceBatchStream {
    let (table, run) = (Arc::clone(table), run.clone());
    let later = stream::try_unfold(first.rest, move |rest| {
        let (table, run) = (Arc::clone(&table), run.clone());
        async move {
            let Some(probe) = rest else { return Ok(None) };
            let next = run
                .job(move |run, stream| table.resume(run, stream, probe))
                .await;
            next.map(|next| Some((stream::iter(next.batches).map(Ok), next.rest)))
        }
    });
    stream::iter(first.batches)
        .map(Ok)
        .chain(later.try_flatten())
        .boxed()
}

impl Operator for Join {
    fn name(&self) -> &'static str {
        "GpuHashJoinExec"
    }

    fn details(&self) -> Vec<(&'static str, String)> {
        let mut on = self
            .on
            .iter()
            .map(|(left, right)| format!("({left}, {right})"));
        let mut details = vec![
            ("join_type", self.join_type.to_string()),
            ("on", format!("[{}]", on.join(", "))),
        ];
        details.extend((self.residual.iter()).map(|r| ("filter", r.predicate.expr.to_string())));
        details.extend(self.is_null_aware.then(|| ("null_aware", "true".into())));
        details
    }

    fn flow(&self) -> Flow {
        Flow::Holding
    }

    fn modules(&self) -> Vec<&'static Module> {
        let mut modules = vec![&concat::MODULE, &pairs::MODULE];
        modules.extend(group::MODULES);
        modules.extend(select::MODULES);
        modules.extend(self.dynamic_filter.as_ref().map(|_| &reduce::MODULE));
        modules.extend(
            self.build_keys
                .module()
                .into_iter()
                .chain(self.probe_keys.module()),
        );
        modules.extend(self.residual.iter().flat_map(|r| r.predicate.modules()));
        modules
    }

    fn execute(self: Arc<Self>, run: Run) -> Result<DeviceBatchStream> {
        Ok(non_empty(self.start(run).try_flatten_stream().boxed()))
    }
}
