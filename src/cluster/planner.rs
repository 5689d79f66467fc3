//! Cuts a query into stages, and keeps at home one that would not be right on the workers.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::config::ConfigOptions;
use datafusion::common::display::{PlanType, StringifiedPlan};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, not_impl_err};
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::explain::ExplainExec;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{Distribution, ExecutionPlanProperties};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_distributed::{
    DesiredTaskCountEvent, DesiredTaskCountEventResponse, DistributedCodec, DistributedExec,
    DistributedExt, DistributedLeafExec, NetworkBoundaryExt, NetworkShuffleExec,
    SessionStateBuilderExt, display_plan_ascii,
};
use datafusion_proto::bytes::physical_plan_to_bytes_with_extension_codec;
use itertools::izip;

use super::{Plan, scans};
use crate::exec::GpuScanExec;
use crate::options::{GpuMode, GpuOptions};
use crate::plan::{GpuPlanRule, place_scan};

type Planner = Arc<dyn QueryPlanner + Send + Sync>;

pub(super) fn with_cluster_planner(mut session: SessionStateBuilder) -> SessionStateBuilder {
    let stock = || Arc::clone(SessionContext::new().state().query_planner());
    let local = session.query_planner().clone().unwrap_or_else(stock);
    let optimizer = session
        .config()
        .get_or_insert_default()
        .options()
        .optimizer
        .clone();
    let mut session = (session.with_distributed_planner())
        .with_distributed_desired_task_count_handler(keep_lone_partitions_whole);
    // It has made every scalar subquery a join, which is right only for some.
    session
        .config()
        .get_or_insert_default()
        .options_mut()
        .optimizer = optimizer;
    let staging = session.query_planner().take().unwrap_or_else(stock);
    session.with_query_planner(Arc::new(ClusterPlanner { local, staging }))
}

#[derive(Debug)]
struct ClusterPlanner {
    /// The session's own.
    local: Planner,
    /// datafusion-distributed's, over the session's own.
    staging: Planner,
}

#[async_trait]
impl QueryPlanner for ClusterPlanner {
    async fn create_physical_plan(
        &self,
        query: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Plan> {
        let state = session.as_any().downcast_ref::<SessionState>();
        let is_on = GpuOptions::of(session.config_options()).mode != GpuMode::Off;
        let plan = match (state.filter(|_| is_on), query) {
            (None, _) => None,
            (Some(state), LogicalPlan::Explain(explain)) => {
                let plan = self.plan(&explain.plan, state).await.ok().flatten();
                plan.filter(|plan| plan.is::<DistributedExec>())
                    .map(|plan| {
                        let stages = display_plan_ascii(plan.as_ref(), false);
                        let stages =
                            vec![StringifiedPlan::new(PlanType::FinalPhysicalPlan, stages)];
                        let schema = Arc::clone(explain.schema.inner());
                        Arc::new(ExplainExec::new(schema, stages, explain.verbose)) as Plan
                    })
            }
            (Some(state), _) => self.plan(query, state).await?,
        };
        match plan {
            Some(plan) => Ok(plan),
            None => self.local.create_physical_plan(query, session).await,
        }
    }
}

impl ClusterPlanner {
    /// `None` if the query must be planned as if there were no workers.
    async fn plan(&self, query: &LogicalPlan, state: &SessionState) -> Result<Option<Plan>> {
        let staging = staging_session(state);
        let Some(query) = with_subqueries_as_joins(query, &staging)? else {
            log::warn!("The query runs without workers: a scalar subquery may give several rows");
            return Ok(None);
        };
        let plan = self.staging.create_physical_plan(&query, &staging).await?;
        if !plan.exists(|node| Ok(node.is::<DistributedExec>()))? {
            return GpuPlanRule::new()
                .optimize(plan, state.config_options())
                .map(Some);
        }
        if let Err(why) = check_stages(&plan, state.config()) {
            log::warn!("The query runs without workers: {}", why.message());
            return Ok(None);
        }
        with_own_scans(plan, &GpuOptions::of(staging.config_options())).map(Some)
    }
}

/// `state`, but leaving DataFusion's nodes in the plan, and needing no GPU of its own.
fn staging_session(state: &SessionState) -> SessionState {
    #[derive(Debug)]
    struct LeftToWorkers;

    impl PhysicalOptimizerRule for LeftToWorkers {
        fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
            Ok(plan)
        }

        /// Tables leave their scans to a rule of this name.
        fn name(&self) -> &str {
            GpuPlanRule::NAME
        }

        fn schema_check(&self) -> bool {
            false
        }
    }

    let mut rules = state.physical_optimizers().to_vec();
    for rule in rules.iter_mut().filter(|it| it.name() == GpuPlanRule::NAME) {
        *rule = Arc::new(LeftToWorkers);
    }
    let builder = SessionStateBuilder::from(state.clone());
    let mut staging = builder.with_physical_optimizer_rules(rules).build();
    let options = staging.config_mut().options_mut();
    options
        .optimizer
        .enable_physical_uncorrelated_scalar_subquery = false;
    if let Some(gpu) = options.extensions.get_mut::<GpuOptions>() {
        gpu.mode = GpuMode::Auto;
    }
    staging
}

/// A scalar subquery's value does not cross between stages, but a join's rows do. `None` if one may
/// have several rows, for which a join would repeat rows where the query should fail.
fn with_subqueries_as_joins(
    query: &LogicalPlan,
    staging: &SessionState,
) -> Result<Option<LogicalPlan>> {
    let most_rows = |query: &LogicalPlan| {
        let mut most_rows = Vec::new();
        let walked = query.apply_with_subqueries(|node| {
            if let LogicalPlan::Subquery(inner) = node {
                most_rows.push(inner.subquery.max_rows());
            }
            Ok(TreeNodeRecursion::Continue)
        });
        walked.map(|_| most_rows)
    };
    let subqueries = most_rows(query)?;
    if subqueries.is_empty() {
        return Ok(Some(query.clone()));
    }
    if !subqueries.iter().all(|rows| matches!(rows, Some(0 | 1))) {
        return Ok(None);
    }
    let joined = (staging.optimizer()).optimize(query.clone(), staging, |_, _| {})?;
    Ok(most_rows(&joined)?.is_empty().then_some(joined))
}

/// DataFusion puts no exchange between one partition and a node that needs all the rows together,
/// so that partition must not be split between tasks.
fn keep_lone_partitions_whole(
    event: DesiredTaskCountEvent,
) -> Option<Result<DesiredTaskCountEventResponse>> {
    let plan = event.plan;
    let is_lone = |plan: &Plan| plan.output_partitioning().partition_count() == 1;
    let needs = plan.input_distribution_requirements().into_per_child();
    // Such a join's first input is sent whole to every task.
    let is_broadcast = match plan.downcast_ref::<HashJoinExec>() {
        Some(join) => join.mode == PartitionMode::CollectLeft,
        None => matches!(
            needs[..],
            [
                Distribution::SinglePartition,
                Distribution::UnspecifiedDistribution
            ]
        ),
    };
    let needs_all = izip!(plan.children(), &needs).any(|(child, need)| {
        is_lone(child) && !matches!(need, Distribution::UnspecifiedDistribution)
    });
    let is_limited = is_lone(plan) && plan.fetch().is_some();
    (needs_all && !is_broadcast || is_limited)
        .then(|| Ok(DesiredTaskCountEventResponse::maximum(1)))
}

/// Fails unless each stage of `plan` would mean the same on a worker.
fn check_stages(plan: &Plan, config: &SessionConfig) -> Result<()> {
    if plan.exists(|node| Ok(node.is::<RecursiveQueryExec>()))? {
        return not_impl_err!("a stage cannot be run repeatedly");
    }
    if relies_on_shuffled_order(plan, false) {
        return not_impl_err!("a shuffle would not keep the order of its rows");
    }
    let codec = DistributedCodec::new_combined_with_user(config);
    let encode = |node: &Plan| {
        if !node.is_network_boundary() {
            return Ok(TreeNodeRecursion::Continue);
        }
        let stages = Arc::clone(node).transform_up(|node| Ok(Transformed::yes(first_task(node))));
        physical_plan_to_bytes_with_extension_codec(scans::pack(stages.data()?)?, &codec)
            .or_else(|_| not_impl_err!("one of its nodes cannot be sent to them"))?;
        Ok(TreeNodeRecursion::Jump)
    };
    plan.apply(encode).map(drop)
}

fn relies_on_shuffled_order(plan: &Plan, is_order_needed: bool) -> bool {
    let is_order_needed = is_order_needed && plan.output_ordering().is_some();
    if is_order_needed && plan.is::<NetworkShuffleExec>() {
        return true;
    }
    let (required, kept) = (plan.required_input_ordering(), plan.maintains_input_order());
    izip!(plan.children(), required, kept).any(|(child, required, is_kept)| {
        // A sort leaves out the work that its input's order spares it.
        let is_used = required.is_some() || plan.is::<SortExec>();
        let is_passed_on = is_order_needed && (is_kept || plan.is_network_boundary());
        relies_on_shuffled_order(child, is_used || is_passed_on)
    })
}

/// `plan` with our scans in the stage that the coordinator runs itself.
fn with_own_scans(plan: Plan, options: &GpuOptions) -> Result<Plan> {
    let replaced = plan.transform_down(|node| {
        if node.is_network_boundary() {
            return Ok(Transformed::new(node, false, TreeNodeRecursion::Jump));
        }
        let leaf = first_task(Arc::clone(&node));
        let ours = GpuScanExec::try_replace(&leaf, |scan| place_scan(scan, options))?;
        Ok(ours.map_or(Transformed::no(node), |it| {
            Transformed::yes(Arc::new(it) as Plan)
        }))
    });
    replaced.data()
}

/// `node` as the first task of its stage runs it.
fn first_task(node: Plan) -> Plan {
    match node.downcast_ref::<DistributedLeafExec>() {
        Some(leaf) => Arc::clone(&leaf.variants()[0]),
        None => node,
    }
}
