//! From a tree of encodings to the steps that decode one row.

use datafusion::common::{Result, not_impl_err, resources_err};

use super::node::{Form, Node};
use super::plan::{Plan, Slice, Stage};
use super::tables::{Action, CascadeTask, Rows, Step, Table};

#[derive(Default)]
pub struct Cascade {
    steps: Vec<Step>,
    addressed_width: u32,
    pub may_be_null: bool,
    /// The last stage whose tables it reads.
    pub after: Stage,
}

impl Cascade {
    /// The steps that make values of `width` bytes of `node`.
    pub fn of<'a>(plan: &mut Plan<'a>, node: &'a Node, width: usize) -> Result<Self> {
        let mut builder = Builder::new(plan);
        match node.width < width {
            true => builder.integers(node, 0)?,
            false => builder.values(node, 0)?,
        }
        Ok(builder.cascade)
    }

    /// Steps that only say which rows are null.
    pub fn of_validity<'a>(plan: &mut Plan<'a>, validity: Option<&'a Node>) -> Result<Self> {
        let mut builder = Builder::new(plan);
        validity.map_or(Ok(()), |validity| builder.mask(validity, 0))?;
        Ok(builder.cascade)
    }

    /// Adds the steps to `all`, and returns a task for them that has no rows yet.
    pub fn into_task(self, all: &mut Vec<Step>, to: Table) -> CascadeTask {
        all.extend(&self.steps);
        CascadeTask {
            rows: Rows::NONE,
            first_step: (all.len() - self.steps.len()) as u32,
            steps: self.steps.len() as u32,
            addressed_width: self.addressed_width,
            to,
        }
    }
}

/// Its methods take a node, and the node's row that goes with the cascade's row zero.
struct Builder<'a, 'p> {
    plan: &'p mut Plan<'a>,
    cascade: Cascade,
}

impl<'a, 'p> Builder<'a, 'p> {
    fn new(plan: &'p mut Plan<'a>) -> Self {
        let cascade = Cascade::default();
        Self { plan, cascade }
    }

    fn push(&mut self, action: Action, offset: usize) -> &mut Step {
        let steps = &mut self.cascade.steps;
        steps.push(Step {
            offset: offset as u32,
            ..Step::new(action)
        });
        let last = steps.len() - 1;
        &mut steps[last]
    }

    /// Adds a step that takes its values from `table`.
    fn read(&mut self, action: Action, offset: usize, table: Table) -> &mut Step {
        self.cascade.may_be_null |= table.validity.exists() && action != Action::Patch;
        self.cascade.addressed_width = if table.width > 8 { table.width } else { 0 };
        let step = self.push(action, offset);
        step.table = table;
        step
    }

    fn table(&mut self, node: &'a Node, width: usize) -> Result<Table> {
        let (table, stage) = self.plan.table(node, width)?;
        self.cascade.after = self.cascade.after.max(stage);
        Ok(table)
    }

    fn index(&mut self, node: &'a Node) -> Result<Table> {
        self.table(node, size_of::<u32>())
    }

    fn look_up(&mut self, values: &'a Node) -> Result<()> {
        let table = self.table(values, values.width)?;
        self.read(Action::LookUp, 0, table);
        Ok(())
    }

    fn mask(&mut self, validity: &'a Node, at: usize) -> Result<()> {
        match validity.form {
            Form::Sequence { base: 1, step: 0 } => return Ok(()),
            Form::Sequence { base: 0, step: 0 } => _ = self.push(Action::MakeNull, 0),
            _ => self.push_mask(validity, at)?,
        }
        self.cascade.may_be_null = true;
        Ok(())
    }

    fn push_mask(&mut self, validity: &'a Node, at: usize) -> Result<()> {
        let bits = self.table(validity, 0)?;
        self.push(Action::Mask, at).table = bits;
        Ok(())
    }

    /// [`Builder::values`], with all 64 bits of each right.
    fn integers(&mut self, node: &'a Node, at: usize) -> Result<()> {
        self.values(node, at)?;
        let is_extended = matches!(node.form, Form::Packed { bits, .. }
            if !node.is_signed || (bits as usize) < node.width * 8);
        if node.width < 8 && !is_extended {
            let action = match node.is_signed {
                true => Action::SignExtend,
                false => Action::ZeroExtend,
            };
            self.push(action, 0).bits = 64 - node.width as u32 * 8;
        }
        Ok(())
    }

    fn values(&mut self, node: &'a Node, at: usize) -> Result<()> {
        match &node.form {
            Form::Null => {
                self.push(Action::MakeNull, 0);
                self.cascade.may_be_null = true;
            }
            Form::Plain {
                buffer,
                width,
                skipped,
            } => {
                let table = Table::new(self.plan.in_input(node, *buffer)?, node.len, *width);
                self.read(Action::Load, at + skipped, table);
            }
            Form::Literal(_) | Form::Chunked(_) | Form::Text(_) => {
                let table = self.table(node, node.width)?;
                self.read(Action::Load, at, table);
            }
            Form::Sequence { base, step } => {
                let sequence = self.push(Action::Sequence, at);
                (sequence.a, sequence.b) = (*base, *step);
            }
            Form::Packed {
                buffer,
                bits,
                skipped,
            } => {
                let words = Table::new(self.plan.in_input(node, *buffer)?, 0, node.width);
                self.read(Action::Unpack, at + skipped, words).bits = *bits;
            }
            Form::Widened(narrow) => self.integers(narrow, at)?,
            Form::Added(values, reference) => {
                self.values(values, at)?;
                self.push(Action::Add, 0).a = *reference;
            }
            Form::ZigZag(unsigned) => {
                self.integers(unsigned, at)?;
                self.push(Action::ZigZag, 0);
            }
            Form::Alp(integers, factors) => {
                self.values(integers, at)?;
                let step = match node.width {
                    4 => self.push(Action::Alp32, 0),
                    _ => self.push(Action::Alp64, 0),
                };
                [step.a, step.b] = *factors;
            }
            Form::Parts { high, factor, low } => {
                self.integers(high, at)?;
                self.push(Action::Hold, 0);
                self.integers(low, at)?;
                self.push(Action::AddHeld, 0).a = *factor;
            }
            Form::Dictionary { codes, values } => {
                self.integers(codes, at)?;
                self.look_up(values)?;
            }
            Form::RunEnd {
                ends,
                values,
                skipped,
            } => {
                let ends = self.index(ends)?;
                self.push(Action::FindRun, at + skipped).index = ends;
                self.look_up(values)?;
            }
            Form::BlockDictionary {
                codes,
                starts,
                values,
                skipped,
            } => {
                self.integers(codes, at + skipped)?;
                let starts = self.index(starts)?;
                self.push(Action::AddBlockStart, at + skipped).index = starts;
                self.look_up(values)?;
            }
            Form::Patched {
                base,
                positions,
                values,
                skipped,
                replaces_validity,
            } => {
                self.values(base, at)?;
                let (positions, values) = (self.index(positions)?, self.table(values, node.width)?);
                let action = match replaces_validity {
                    true => Action::Replace,
                    false => Action::Patch,
                };
                self.read(action, at + skipped, values).index = positions;
            }
            Form::Masked { values, validity } => {
                self.values(values, at)?;
                self.mask(validity, at)?;
            }
            Form::List {
                items,
                offsets,
                sizes,
            } => {
                let offsets = self.index(offsets)?;
                let sizes = sizes.as_ref().map(|sizes| self.index(sizes)).transpose()?;
                let (slices, count) = &mut self.plan.list_items;
                slices.push(Slice::whole(items));
                let before = std::mem::replace(count, *count + items.len);
                if *count > i32::MAX as usize {
                    return resources_err!("The lists have too many items for one GPU array");
                }
                let step = self.push(Action::Span, at);
                (step.index, step.table) = (offsets, sizes.unwrap_or(Table::NONE));
                (step.a, step.b) = (items.len as u64, before as u64);
            }
            Form::Nested { .. } => {
                return not_impl_err!("The GPU does not decode structs within other encodings");
            }
        }
        Ok(())
    }
}
