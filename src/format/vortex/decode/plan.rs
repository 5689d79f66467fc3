//! Lays out a round's memory, and lists the work that fills it.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use datafusion::common::{Result, internal_datafusion_err, resources_err};
use itertools::Itertools;

use super::cascade::Cascade;
use super::node::{Buffer, Child, Form, Node, Text};
use super::tables::*;
use crate::device::Arena;

/// Work that reads a table is in a later stage than the work that makes it.
pub type Stage = u32;
/// All strings are made at once, after the integers that describe them.
pub const TEXT_STAGE: Stage = 1 << 16;

/// Some rows of an encoded array.
#[derive(Clone)]
pub struct Slice<'a> {
    pub node: &'a Node,
    pub rows: Range<usize>,
}

impl<'a> Slice<'a> {
    pub fn whole(node: &'a Node) -> Self {
        Self {
            node,
            rows: 0..node.len,
        }
    }

    /// The same rows, as slices that have rows and are not chunked.
    pub fn flatten(slices: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut flat = Vec::new();
        for slice in slices.into_iter().filter(|slice| !slice.rows.is_empty()) {
            let (Form::Chunked(chunks), rows) = (&slice.node.form, &slice.rows) else {
                flat.push(slice);
                continue;
            };
            let first = chunks.partition_point(|(start, chunk)| start + chunk.len <= rows.start);
            let chunks = chunks[first..].iter().take_while(|(at, _)| *at < rows.end);
            flat.extend(Self::flatten(
                chunks
                    .map(|(start, node)| Self {
                        node,
                        rows: rows.start.saturating_sub(*start)..(rows.end - start).min(node.len),
                    })
                    .collect_vec(),
            ));
        }
        flat
    }
}

/// What to make of some slices.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub space: Space,
    /// `None` for their validity alone.
    pub width: Option<usize>,
    pub is_nullable: bool,
}

/// A segment, as errors name it.
#[derive(Clone, Copy)]
pub struct Item {
    pub piece: usize,
    pub column: usize,
    pub segment: u32,
}

#[derive(Default)]
pub struct Plan<'a> {
    pub steps: Vec<Step>,
    pub stages: BTreeMap<Stage, Vec<CascadeTask>>,
    pub texts: Vec<TextTask>,
    pub items: Vec<Item>,
    pub literals: Vec<u8>,
    pub scratch: Arena,
    pub output: Arena,
    pub bitmaps: Arena,
    /// The items of the lists planned so far, and how many they are.
    pub list_items: (Vec<Slice<'a>>, usize),
    /// The piece and column being planned.
    column: (usize, usize),
    /// Where that piece's segments start in the input.
    segments: Option<&'a HashMap<u32, usize>>,
    /// That column's tables by node and width, since its chunks may share a dictionary.
    tables: HashMap<(*const Node, usize), (Table, Stage)>,
}

impl<'a> Plan<'a> {
    pub fn start_column(&mut self, piece: usize, column: usize, segments: &'a HashMap<u32, usize>) {
        self.column = (piece, column);
        self.segments = Some(segments);
        self.tables.clear();
    }

    pub fn in_input(&self, node: &Node, buffer: Buffer) -> Result<Place> {
        let start = self.segments.and_then(|starts| starts.get(&node.segment));
        let start = start.ok_or_else(|| internal_datafusion_err!("a segment was not fetched"))?;
        Ok(Place::new(Space::Input, start + buffer.start))
    }

    pub fn literal(&mut self, bytes: &[u8]) -> Place {
        let start = self.literals.len().next_multiple_of(16);
        self.literals.resize(start, 0);
        self.literals.extend(bytes);
        Place::new(Space::Literals, start)
    }

    /// All of `node` as values of `width` bytes, and the stage after which they are there.
    pub fn table(&mut self, node: &'a Node, width: usize) -> Result<(Table, Stage)> {
        let place = match &node.form {
            Form::Plain {
                buffer,
                width: stored,
                skipped: 0,
            } if *stored == width => Some(self.in_input(node, *buffer)?),
            Form::Literal(bytes) => Some(self.literal(bytes)),
            _ => None,
        };
        if let Some(place) = place {
            return Ok((Table::new(place, node.len, width), 0));
        }
        let key = (std::ptr::from_ref(node), width);
        if let Some(table) = self.tables.get(&key) {
            return Ok(*table);
        }
        let wanted = Wanted {
            space: Space::Scratch,
            width: Some(width),
            is_nullable: true,
        };
        let table = self.decode(&Slice::flatten([Slice::whole(node)]), wanted)?;
        self.tables.insert(key, table);
        Ok(table)
    }

    /// Plans to put flattened `slices` end to end.
    pub fn decode(&mut self, slices: &[Slice<'a>], wanted: Wanted) -> Result<(Table, Stage)> {
        let len: usize = slices.iter().map(|slice| slice.rows.len()).sum();
        if len > i32::MAX as usize {
            return resources_err!("{len} values are too many for one array on the GPU");
        }
        let mut chunks = Vec::new();
        for slices in slices.chunk_by(|a, b| std::ptr::eq(a.node, b.node)) {
            let node = slices[0].node;
            let (cascade, text) = match (&node.form, wanted.width) {
                (Form::Text(text), _) => (
                    Cascade::of_validity(self, text.validity.as_deref())?,
                    Some(self.text(node, text)?),
                ),
                (Form::Nested { validity, .. }, None) => {
                    (Cascade::of_validity(self, validity.as_deref())?, None)
                }
                (_, width) => (Cascade::of(self, node, width.unwrap_or(0))?, None),
            };
            chunks.push((slices, cascade, text));
        }

        let mut to = Table::new(Place::NOWHERE, len, wanted.width.unwrap_or(0));
        to.values = match wanted.width {
            None => Place::NOWHERE,
            Some(0) => self.reserve(Space::Bitmaps, len.div_ceil(8)),
            Some(width) => self.reserve(wanted.space, len * width),
        };
        if wanted.is_nullable && chunks.iter().any(|(_, cascade, _)| cascade.may_be_null) {
            to.validity = self.reserve(Space::Bitmaps, len.div_ceil(8));
        }

        let (mut done, mut last_stage) = (0, 0);
        for (slices, cascade, text) in chunks {
            let (item, stage) = (self.item(slices[0].node), cascade.after + 1);
            let mut task = cascade.into_task(&mut self.steps, to);
            if text.is_some() {
                task.to.values = Place::NOWHERE;
            }
            for Slice { rows, .. } in slices {
                task.rows = Rows {
                    first_worker: 0,
                    first: rows.start as u32,
                    count: rows.len() as u32,
                    first_output: done,
                    item,
                };
                done += task.rows.count;
                if task.to.values.exists() || task.to.validity.exists() {
                    self.stages.entry(stage).or_default().push(task);
                    last_stage = last_stage.max(stage);
                }
                if let Some(mut text) = text {
                    (text.rows, text.views) = (task.rows, to.values);
                    self.texts.push(text);
                    last_stage = last_stage.max(TEXT_STAGE);
                }
            }
        }
        Ok((to, last_stage))
    }

    fn reserve(&mut self, space: Space, bytes: usize) -> Place {
        let arena = match space {
            Space::Bitmaps => &mut self.bitmaps,
            Space::Output => &mut self.output,
            _ => &mut self.scratch,
        };
        Place::new(space, arena.reserve(bytes).start)
    }

    fn item(&mut self, node: &Node) -> u32 {
        let ((piece, column), segment) = (self.column, node.segment);
        self.items.push(Item {
            piece,
            column,
            segment,
        });
        self.items.len() as u32 - 1
    }

    /// A task for `text`, but for its rows and their views.
    fn text(&mut self, node: &'a Node, text: &'a Text) -> Result<TextTask> {
        let (code_width, extent_width) = match text.kind {
            TextKind::Fsst => (1, 1),
            TextKind::OnPair => (2, 4),
            _ => (node.width, 0),
        };
        let mut table = |child: &'a Option<Child>, width| match child {
            Some(child) => self.table(child, width).map(|(table, _)| table),
            None => Ok(Table::NONE),
        };
        let mut task = TextTask {
            rows: Rows::NONE,
            kind: text.kind,
            is_utf8: text.is_utf8,
            views: Place::NOWHERE,
            validity: table(&text.validity, 0)?.values,
            bytes: Table::NONE,
            codes: table(&text.codes, code_width)?,
            offsets: table(&text.offsets, 4)?,
            lengths: table(&text.lengths, 4)?,
            extents: table(&text.extents, extent_width)?,
        };
        let mut extents = Vec::new();
        for buffer in &text.bytes {
            task.bytes = Table::new(self.in_input(node, *buffer)?, buffer.len, 1);
            let extent = [task.bytes.values.offset, task.bytes.count];
            extents.extend(extent.map(u32::to_le_bytes).as_flattened());
        }
        if text.kind == TextKind::Views {
            task.extents = Table::new(self.literal(&extents), text.bytes.len(), 8);
        }
        Ok(task)
    }
}
