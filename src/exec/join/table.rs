//! A join's build side, and what each probe batch gives with it.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::{JoinSide, JoinType, Result, internal_datafusion_err};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::joins::utils::ColumnIndex;
use itertools::{Itertools, izip};

use super::{Join, bounds};
use crate::array::{DeviceArray, DeviceBatch, Layout};
use crate::compute::group::Index;
use crate::compute::pairs::{Members, Pairs};
use crate::compute::select::{RowFlags, RowList};
use crate::compute::values::null_array;
use crate::device::Stream;
use crate::exec::operator::Run;
use crate::exec::sieve::Sieve;

pub(super) struct Table {
    join: Arc<Join>,
    rows: DeviceBatch,
    keys: Vec<DeviceArray>,
    index: Arc<Index>,
    /// Present if pairs are made: for the output, or for the residual filter.
    members: Option<Members>,
    /// Present if the output depends on which build rows matched. Without a residual filter a
    /// group's rows match together, so there is a flag for each group.
    matched: Option<RowFlags>,
    probe_has_rows: AtomicBool,
    probe_has_null: AtomicBool,
}

/// A probe batch that has more output to give.
pub(super) struct Probe {
    rows: DeviceBatch,
    pairs: Option<Pairs>,
    pairs_done: usize,
    /// Which rows have a match, once all pairs are done.
    matched: DeviceArray,
    /// The same, if the residual filter has a say.
    passed: Option<RowFlags>,
}

pub(super) struct Probed {
    pub(super) batches: Vec<DeviceBatch>,
    pub(super) rest: Option<Probe>,
}

/// One side's part in some output rows.
#[derive(Clone, Copy)]
enum Part<'a> {
    Rows(&'a DeviceBatch, &'a RowList),
    All(&'a DeviceBatch),
    Nulls,
}

impl Table {
    pub(super) fn try_new(
        join: Arc<Join>,
        run: &Run,
        stream: &Stream,
        rows: DeviceBatch,
        publishes: bool,
    ) -> Result<Self> {
        let count = rows.num_rows();
        let keys = join.build_keys.evaluate(stream, &rows, &run.on_host)?;
        let index = Arc::new(Index::try_new(stream, &keys, count)?);
        let groups = &index.groups;
        if publishes {
            bounds::publish(&join, stream, &keys, &index, count)?;
        }
        let makes_pairs = join.residual.is_some() || join.only_side().is_none();
        let flags = if join.residual.is_some() {
            count
        } else {
            groups.len()
        };
        let is_tracked = join.only_side() == Some(JoinSide::Left)
            || matches!(join.join_type, JoinType::Left | JoinType::Full);
        Ok(Self {
            members: makes_pairs
                .then(|| Members::try_new(stream, groups))
                .transpose()?,
            matched: is_tracked
                .then(|| RowFlags::lowered(stream, flags))
                .transpose()?,
            join,
            rows,
            keys,
            index,
            probe_has_rows: AtomicBool::new(false),
            probe_has_null: AtomicBool::new(false),
        })
    }

    /// Its keys, unless they have no gaps, as those of a table that nothing filtered.
    pub(super) fn sieve(&self) -> Option<Sieve> {
        let id = self.join.dynamic_filter.as_ref()?.expression_id()?;
        let index = Arc::downgrade(&self.index);
        (!self.index.has_every_key()).then_some(Sieve { id, index })
    }

    /// The first output for the probe side's `rows`.
    pub(super) fn probe(&self, run: &Run, stream: &Stream, rows: DeviceBatch) -> Result<Probed> {
        let (join, count) = (&self.join, rows.num_rows());
        let keys = join.probe_keys.evaluate(stream, &rows, &run.on_host)?;
        if join.is_null_aware {
            self.probe_has_rows.store(true, Relaxed);
            self.probe_has_null
                .fetch_or(has_null(stream, &keys[0])?, Relaxed);
        }
        let found = self.index.find(stream, &keys, count, join.nulls_match)?;
        let mut pairs = None;
        if self.members.is_some() || self.matched.is_some() {
            let (matches, groups) = found.matches(stream)?;
            if let (Some(matched), None) = (&self.matched, &join.residual) {
                matched.raise(stream, &groups)?;
            }
            let members = self.members.as_ref();
            pairs = members
                .map(|all| all.pair(stream, matches, groups))
                .transpose()?;
        }
        let is_tracked = join.keeps_lone_probe_rows() || join.join_type == JoinType::RightSemi;
        let passed =
            (is_tracked && join.residual.is_some()).then(|| RowFlags::lowered(stream, count));
        let passed = passed.transpose()?;
        let probe = Probe {
            rows,
            pairs,
            pairs_done: 0,
            matched: passed.as_ref().map_or(Ok(found.mask), RowFlags::as_array)?,
            passed,
        };
        self.resume(run, stream, probe)
    }

    /// The output for a batch's worth of pairs, and after the last of them for the probe's own rows.
    pub(super) fn resume(&self, run: &Run, stream: &Stream, mut probe: Probe) -> Result<Probed> {
        let mut batches = Vec::new();
        if let Some(pairs) = probe.pairs.as_ref().filter(|pairs| pairs.len() > 0) {
            let end = pairs.len().min(probe.pairs_done + run.batch_rows());
            let (build_rows, probe_rows) = pairs.list(stream, probe.pairs_done..end)?;
            batches.extend(self.of_pairs(run, stream, &probe, build_rows, probe_rows)?);
            if end < pairs.len() {
                probe.pairs_done = end;
                let rest = Some(probe);
                return Ok(Probed { batches, rest });
            }
        }
        let wanted = match self.join.join_type {
            JoinType::RightSemi => Some(Some(true)),
            JoinType::Right | JoinType::Full | JoinType::RightAnti => Some(Some(false)),
            JoinType::RightMark => Some(None),
            _ => None,
        };
        if let Some(wanted) = wanted {
            let side = (JoinSide::Right, &probe.rows);
            batches.push(self.of_one_side(run, stream, side, &probe.matched, wanted)?);
        }
        let rest = None;
        Ok(Probed { batches, rest })
    }

    /// The output for the build side's own rows, once every probe batch is done.
    pub(super) fn finish(&self, run: &Run, stream: &Stream) -> Result<Option<DeviceBatch>> {
        let Some(matched) = self
            .matched
            .as_ref()
            .filter(|_| !self.probe_has_null.load(Relaxed))
        else {
            return Ok(None);
        };
        let mut matched = matched.as_array()?;
        if self.join.residual.is_none() {
            matched = self
                .index
                .groups
                .ids
                .take_arrays(stream, &[matched])?
                .remove(0);
        }
        if self.probe_has_rows.load(Relaxed) {
            matched.validity.clone_from(&self.keys[0].validity);
        }
        let wanted = match self.join.join_type {
            JoinType::LeftMark => None,
            join_type => Some(join_type == JoinType::LeftSemi),
        };
        let side = (JoinSide::Left, &self.rows);
        self.of_one_side(run, stream, side, &matched, wanted)
            .map(Some)
    }

    fn of_pairs(
        &self,
        run: &Run,
        stream: &Stream,
        probe: &Probe,
        mut build_rows: RowList,
        mut probe_rows: RowList,
    ) -> Result<Option<DeviceBatch>> {
        let batch = |columns, schema, build_rows: &RowList, probe_rows: &RowList| {
            let parts = [
                Part::Rows(&self.rows, build_rows),
                Part::Rows(&probe.rows, probe_rows),
            ];
            assemble(stream, columns, schema, parts, None, build_rows.len())
        };
        if let Some(residual) = &self.join.residual {
            let candidates = batch(
                &residual.columns,
                &residual.schema,
                &build_rows,
                &probe_rows,
            )?;
            let passing = residual
                .predicate
                .select(stream, &candidates, &run.on_host)?;
            build_rows = passing.take_from(stream, &build_rows)?;
            probe_rows = passing.take_from(stream, &probe_rows)?;
            for (flags, rows) in [(&self.matched, &build_rows), (&probe.passed, &probe_rows)] {
                flags
                    .iter()
                    .try_for_each(|flags| flags.raise(stream, rows))?;
            }
        }
        let is_output = self.join.only_side().is_none();
        is_output
            .then(|| batch(&self.join.columns, &run.schema, &build_rows, &probe_rows))
            .transpose()
    }

    /// The rows of one side for which `matched` is `wanted`, or else all of them with their marks.
    fn of_one_side(
        &self,
        run: &Run,
        stream: &Stream,
        (side, batch): (JoinSide, &DeviceBatch),
        matched: &DeviceArray,
        wanted: Option<bool>,
    ) -> Result<DeviceBatch> {
        let rows = wanted
            .map(|wanted| RowList::select(stream, matched, wanted))
            .transpose()?;
        let (part, count) = match &rows {
            Some(rows) => (Part::Rows(batch, rows), rows.len()),
            None => (Part::All(batch), batch.num_rows()),
        };
        let parts = match side {
            JoinSide::Left => [part, Part::Nulls],
            _ => [Part::Nulls, part],
        };
        assemble(
            stream,
            &self.join.columns,
            &run.schema,
            parts,
            Some(matched),
            count,
        )
    }
}

/// A batch of `columns`, from the left and right `parts` and the marks.
fn assemble(
    stream: &Stream,
    columns: &[ColumnIndex],
    schema: &SchemaRef,
    parts: [Part; 2],
    marks: Option<&DeviceArray>,
    rows: usize,
) -> Result<DeviceBatch> {
    let mut sides = Vec::new();
    for (side, part) in izip!([JoinSide::Left, JoinSide::Right], parts) {
        let wanted = izip!(columns, schema.fields()).filter(|(column, _)| column.side == side);
        let of = |batch: &DeviceBatch| {
            let arrays = wanted
                .clone()
                .map(|(column, _)| batch.columns()[column.index].clone());
            arrays.collect_vec()
        };
        let arrays = match part {
            Part::Rows(batch, rows) => rows.take_arrays(stream, &of(batch))?,
            Part::All(batch) => of(batch),
            Part::Nulls => {
                let nulls = wanted.map(|(_, field)| null_array(stream, field.data_type(), rows));
                nulls.try_collect()?
            }
        };
        sides.push(arrays.into_iter());
    }
    let arrays = columns.iter().map(|column| match column.side {
        JoinSide::Left => sides[0].next(),
        JoinSide::Right => sides[1].next(),
        JoinSide::None => marks.cloned(),
    });
    let arrays = arrays.collect::<Option<_>>();
    let arrays = arrays.ok_or_else(|| internal_datafusion_err!("A join lacks its marks"))?;
    DeviceBatch::try_new(
        Arc::clone(stream.device()),
        Arc::clone(schema),
        arrays,
        rows,
    )
}

fn has_null(stream: &Stream, array: &DeviceArray) -> Result<bool> {
    let Some(validity) = &array.validity else {
        return Ok(false);
    };
    let is_valid = DeviceArray {
        data_type: DataType::Boolean,
        len: array.len,
        validity: None,
        layout: Layout::Bits(validity.clone()),
    };
    Ok(RowList::select(stream, &is_valid, false)?.len() > 0)
}
