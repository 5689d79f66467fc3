//! Finds each node's counterpart on the device, from the leaves up.

use std::sync::Arc;

use datafusion::common::{DataFusionError, JoinSide, JoinType, Result, not_impl_err};
use datafusion::physical_expr::Partitioning;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::union::{InterleaveExec, UnionExec};
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::{
    ExecutionPlan, ExecutionPlanProperties, StatisticsArgs, StatisticsContext,
};
use itertools::Itertools;

use super::lift::{lift, without_dynamic_filters};
use super::node::{Counterpart, Layout, Node, Plan, has_partition_constants, partitions};
use super::placement::Policy;
use crate::array::DeviceArray;
use crate::exec::{
    Aggregate, Filter, Flow, GpuCustomExec, GpuScanExec, Join, Limit, Operator, OperatorExec,
    Placement, Projection, Sort, Union, Unnest, output_device,
};

/// `plan` with the counterparts of all its nodes.
pub(super) fn lower(plan: &Plan, policy: &Policy) -> Result<Node> {
    let children = plan
        .children()
        .into_iter()
        .map(|child| lower(child, policy));
    let mut node = Node::new(Arc::clone(plan), children.try_collect()?);
    node.counterpart = match (Lowering {
        node: &node,
        policy,
    })
    .counterpart()
    {
        Ok(counterpart) => Ok(counterpart),
        Err(DataFusionError::NotImplemented(reason)) => Err(reason),
        Err(error) => Err(error.strip_backtrace()),
    };
    Ok(node)
}

struct Lowering<'a> {
    node: &'a Node,
    policy: &'a Policy<'a>,
}

impl Lowering<'_> {
    fn counterpart(&self) -> Result<Counterpart> {
        let original = &self.node.original;
        let on_device = Placement::Device(self.policy.ordinal());
        if let Some(scan) = GpuScanExec::try_replace(original, |_| Ok(on_device))? {
            return self.scan(scan);
        }
        if original.boundedness().is_unbounded() {
            return not_impl_err!("its input has no end");
        }
        if original.is::<GpuCustomExec>() {
            let (plan, layout, rows) = (Arc::clone(original), Layout::Same, None);
            return Ok(Counterpart { plan, layout, rows });
        }
        if let Some(projection) = original.downcast_ref::<ProjectionExec>() {
            let exprs = projection.projection_expr().clone();
            let ours = Projection::try_new(exprs, &projection.input().schema())?;
            let input = match ours.as_columns() {
                Some(_) => self.on_device()?,
                None => self.inputs(&self.node.children)?.remove(0),
            };
            return Ok(self.streaming(ours, input));
        }
        if let Some(aggregate) = original.downcast_ref::<AggregateExec>() {
            return self.aggregate(aggregate);
        }
        if let Some(sort) = original.downcast_ref::<SortExec>() {
            return self.sort(sort);
        }
        if original.is::<UnionExec>() || original.is::<InterleaveExec>() {
            return self.union();
        }
        if let Some(unnest) = original.downcast_ref::<UnnestExec>() {
            let ours = self.streaming(Unnest::try_new(unnest)?, self.on_device()?);
            return Ok(Counterpart { rows: None, ..ours });
        }
        if let Some(limit) = original.downcast_ref::<GlobalLimitExec>() {
            return self.limit(self.on_device()?, limit.skip(), limit.fetch());
        }
        let unlimited = if let Some(filter) = original.downcast_ref::<FilterExec>() {
            self.filter(filter)?
        } else if let Some(join) = self.as_join()? {
            self.join(join)?
        } else if original.is::<LocalLimitExec>() {
            self.on_device()?
        } else if is_exchange(original) {
            self.without_exchange()?
        } else {
            return not_impl_err!("it has no GPU counterpart");
        };
        match original.fetch() {
            Some(fetch) => self.limit(unlimited, 0, Some(fetch)),
            None => Ok(unlimited),
        }
    }

    fn scan(&self, scan: GpuScanExec) -> Result<Counterpart> {
        if scan.scan().file_columns().is_empty() {
            return not_impl_err!("no column is read");
        }
        if output_device(&scan).is_some() {
            return Ok(Counterpart {
                rows: scan
                    .scan()
                    .config()
                    .statistics()
                    .num_rows
                    .get_value()
                    .copied(),
                plan: Arc::new(scan),
                layout: Layout::Same,
            });
        }
        let (rows, projection) = lift(scan.scan())?;
        let projection = Projection::try_new(projection, &rows.schema())?;
        let rows = lower(&rows, self.policy)?.counterpart;
        Ok(self.streaming(projection, rows.map_err(DataFusionError::NotImplemented)?))
    }

    fn filter(&self, filter: &FilterExec) -> Result<Counterpart> {
        let columns = filter.projection().as_deref();
        let Some(predicate) = without_dynamic_filters(filter.predicate()) else {
            let (input, schema) = (self.on_device()?, filter.input().schema());
            let all = Vec::from_iter(0..schema.fields().len());
            let kept = ProjectionExprs::from_indices(columns.unwrap_or(&all), &schema);
            return Ok(self.streaming(Projection::try_new(kept, &schema)?, input));
        };
        let ours = Filter::try_new(&predicate, columns, &filter.input().schema())?;
        // A device batch goes far past the rows at which the host would have stopped.
        if filter.fetch().is_some() && (ours.can_fail() || !self.policy.is_forced()) {
            return not_impl_err!("the host stops as soon as it has enough rows");
        }
        Ok(self.streaming(ours, self.inputs(&self.node.children)?.remove(0)))
    }

    fn without_exchange(&self) -> Result<Counterpart> {
        let mut input = self.on_device()?;
        let is_merge = self.node.original.is::<SortPreservingMergeExec>();
        if is_merge && (input.layout == Layout::Unordered || partitions(&input.plan) > 1) {
            return not_impl_err!("sorted partitions are merged on the host");
        }
        input.layout = self.settle(input.layout.min(Layout::Ordered), partitions(&input.plan));
        Ok(input)
    }

    fn limit(&self, input: Counterpart, skip: usize, fetch: Option<usize>) -> Result<Counterpart> {
        if input.layout == Layout::Unordered {
            return not_impl_err!("the GPU would not keep the order of its rows");
        }
        let is_global = partitions(&self.node.original) == 1;
        let most = fetch.map(|fetch| fetch.saturating_mul(partitions(&input.plan)));
        let rows = input.rows.into_iter().chain(most).min();
        let ours = Limit {
            skip,
            fetch,
            is_global,
        };
        Ok(Counterpart {
            rows,
            ..self.streaming(ours, input)
        })
    }

    fn aggregate(&self, last: &AggregateExec) -> Result<Counterpart> {
        let mut reader = self.node;
        let first = match last.mode() {
            AggregateMode::Single | AggregateMode::SinglePartitioned => last,
            AggregateMode::Final | AggregateMode::FinalPartitioned => {
                reader = &reader.children[0];
                while only_moves_rows(&reader.original) {
                    reader = &reader.children[0];
                }
                let first = reader.original.downcast_ref::<AggregateExec>();
                match first.filter(|first| is_partial_of(first, last)) {
                    Some(first) => first,
                    None => return not_impl_err!("its partial step is not below it"),
                }
            }
            // The rows leave the device here, so this is where the user will look for a reason.
            _ => {
                self.aggregate_rows(last, reader)?;
                return not_impl_err!("its final step is on the host");
            }
        };
        self.aggregate_rows(first, reader)
    }

    fn aggregate_rows(&self, first: &AggregateExec, reader: &Node) -> Result<Counterpart> {
        let ours = Aggregate::try_new(first)?;
        if first.limit_options().is_some() && !self.policy.is_forced() {
            return not_impl_err!("the host keeps only as many groups as the limit needs");
        }
        let inputs = self.inputs(&reader.children)?;
        let (rows, layout) = match first.group_expr().is_true_no_grouping() {
            true => (Some(1), Layout::Ordered),
            false => (inputs[0].rows, Layout::Unordered),
        };
        Ok(self.counterpart_of(ours, inputs, layout, rows))
    }

    fn sort(&self, sort: &SortExec) -> Result<Counterpart> {
        let ours = Sort::try_new(sort.expr(), sort.fetch(), &sort.schema())?;
        if sort
            .input()
            .equivalence_properties()
            .ordering_satisfy(sort.expr().clone())?
        {
            return not_impl_err!("its input is already in order");
        }
        let inputs = self.inputs(&self.node.children)?;
        let rows = inputs[0].rows.into_iter().chain(sort.fetch()).min();
        Ok(self.counterpart_of(ours, inputs, Layout::Ordered, rows))
    }

    fn union(&self) -> Result<Counterpart> {
        let types = |plan: &Plan| {
            let fields = plan.schema().fields().clone();
            fields.iter().map(|it| it.data_type().clone()).collect_vec()
        };
        let own = types(&self.node.original);
        if (self.node.children.iter()).any(|child| types(&child.original) != own) {
            return not_impl_err!("its inputs differ in their types");
        }
        let inputs = self.inputs(&self.node.children)?;
        let rows = (inputs.iter()).try_fold(0, |sum: usize, input| sum.checked_add(input.rows?));
        let ours = Union {
            inputs: inputs.len(),
        };
        // A parent on the host is better served by each input's own partitions.
        let layout = Layout::Unordered;
        Ok(Counterpart {
            layout,
            ..self.counterpart_of(ours, inputs, layout, rows)
        })
    }

    fn as_join(&self) -> Result<Option<Join>> {
        let original = &self.node.original;
        let schemas = || [0, 1].map(|side| self.node.children[side].original.schema());
        let join = if let Some(join) = original.downcast_ref::<HashJoinExec>() {
            Join::of_hash_join(join)?
        } else if let Some(join) = original.downcast_ref::<NestedLoopJoinExec>() {
            let columns = join.projection().as_deref();
            Join::try_new(&schemas(), *join.join_type(), &[], join.filter(), columns)?
        } else if original.is::<CrossJoinExec>() {
            Join::try_new(&schemas(), JoinType::Inner, &[], None, None)?
        } else {
            return Ok(None);
        };
        Ok(Some(join))
    }

    fn join(&self, ours: Join) -> Result<Counterpart> {
        let inputs = self.inputs(&self.node.children)?;
        let (build, probe) = (&inputs[0], &inputs[1]);
        let both = build.rows.zip(probe.rows);
        let mut ours = ours.with_rows(both);
        let rows = match ours.only_side() {
            Some(JoinSide::Left) => build.rows,
            Some(_) => probe.rows,
            // As if one side's keys were unique.
            None if self.node.original.is::<HashJoinExec>() => both.map(|(b, p)| b.max(p)),
            None => both.map(|(build, probe)| build.saturating_mul(probe)),
        };
        // DataFusion may also promise the build side's order among each probe row's matches.
        let is_build_order_kept =
            ours.only_side().is_some() || build.plan.output_ordering().is_none();
        let is_ordered = ours.keeps_probe_order()
            && probe.layout >= Layout::Ordered
            && partitions(&probe.plan) == 1
            && is_build_order_kept
            && self.node.original.is::<HashJoinExec>();
        ours.is_order_needed = is_ordered && self.node.has_order;
        let layout = if is_ordered {
            Layout::Ordered
        } else {
            Layout::Unordered
        };
        Ok(self.counterpart_of(ours, inputs, layout, rows))
    }

    /// The only child's counterpart, for a node that is not worth an upload.
    fn on_device(&self) -> Result<Counterpart> {
        let input = self.node.children[0].counterpart.clone();
        input.or_else(|_| not_impl_err!("its input is on the host"))
    }

    /// The counterparts of `children`, or themselves if they are to be uploaded.
    fn inputs(&self, children: &[Node]) -> Result<Vec<Counterpart>> {
        let has_columns = |child: &Node| !child.original.schema().fields().is_empty();
        let is_worth_it = children.iter().any(|child| {
            child.counterpart.is_ok() || self.policy.is_forced() && has_columns(child)
        });
        if !is_worth_it {
            return not_impl_err!("its input is on the host");
        }
        let input = |child: &Node| child.counterpart.clone().or_else(|_| self.upload(child));
        children.iter().map(input).collect()
    }

    fn upload(&self, child: &Node) -> Result<Counterpart> {
        let schema = child.original.schema();
        if let Some(field) = schema
            .fields()
            .iter()
            .find(|f| !DeviceArray::supports(f.data_type()))
        {
            return not_impl_err!("a column of type {} is not supported", field.data_type());
        }
        let statistics = StatisticsContext::new();
        let statistics = statistics.compute(child.original.as_ref(), &StatisticsArgs::new());
        let rows = statistics
            .ok()
            .and_then(|all| all.num_rows.get_value().copied());
        self.policy.check_upload(rows)?;
        let plan = child.finish(self.policy)?;
        let layout = Layout::Same;
        Ok(Counterpart { plan, layout, rows })
    }

    /// An operator that leaves its input's rows where they are.
    fn streaming(&self, operator: impl Operator, input: Counterpart) -> Counterpart {
        let (layout, rows) = (input.layout, input.rows);
        self.counterpart_of(operator, vec![input], layout, rows)
    }

    /// What `layout`, in `count` partitions, amounts to for this node.
    fn settle(&self, layout: Layout, count: usize) -> Layout {
        let original = &self.node.original;
        match layout {
            Layout::Same => layout,
            _ if !self.node.has_order => Layout::Ordered,
            _ if has_partition_constants(original) => Layout::Unordered,
            _ if count > 1 && partitions(original) == 1 => Layout::Unordered,
            _ => layout,
        }
    }

    fn counterpart_of(
        &self,
        operator: impl Operator,
        inputs: Vec<Counterpart>,
        layout: Layout,
        rows: Option<usize>,
    ) -> Counterpart {
        let count = match operator.flow() {
            Flow::PerPartition => partitions(&inputs[0].plan),
            Flow::Merging | Flow::Holding => 1,
        };
        let (original, layout) = (Arc::clone(&self.node.original), self.settle(layout, count));
        let mut properties = Arc::clone(original.properties());
        if layout != Layout::Same {
            let mut known = properties.eq_properties.clone();
            if has_partition_constants(&original) {
                known.clear_per_partition_constants();
            }
            if layout == Layout::Unordered {
                known.clear_orderings();
            }
            let properties = Arc::make_mut(&mut properties);
            properties.set_eq_properties(known);
            properties.partitioning = Partitioning::UnknownPartitioning(count);
        }
        let inputs = inputs.into_iter().map(|input| input.plan).collect();
        let ordinal = self.policy.ordinal();
        let plan = OperatorExec::new(Arc::new(operator), inputs, original, properties, ordinal);
        let plan = Arc::new(plan);
        Counterpart { plan, layout, rows }
    }
}

fn is_exchange(plan: &Plan) -> bool {
    plan.is::<RepartitionExec>()
        || plan.is::<CoalescePartitionsExec>()
        || plan.is::<SortPreservingMergeExec>()
}

pub(crate) fn only_moves_rows(plan: &Plan) -> bool {
    (is_exchange(plan) || plan.is::<SortExec>()) && plan.fetch().is_none()
}

fn is_partial_of(first: &AggregateExec, last: &AggregateExec) -> bool {
    *first.mode() == AggregateMode::Partial
        && first.group_expr().as_final().expr() == last.group_expr().expr()
        && first.aggr_expr() == last.aggr_expr()
}
