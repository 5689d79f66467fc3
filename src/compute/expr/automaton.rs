//! Turns a regular expression into a table that a kernel walks once, without backtracking.
//!
//! A state is the threads of the regex crate's NFA that are still alive, in their order of
//! preference. Each thread has marks: where its groups start and end. A transition may have an
//! action, which says whose marks each new thread takes over, and which of them it sets.
//!
//! ```text
//! header │ each byte's class │ a row of transitions for each state │ actions
//! ```

use std::collections::HashMap;

use datafusion::common::{Result, not_impl_datafusion_err, not_impl_err};
use itertools::Itertools;
use regex_automata::nfa::thompson::{Config, NFA, State};
use regex_automata::util::look::Look;
use regex_automata::util::primitives::StateID;

use crate::device::shared;

shared! {
    TABLES = "automaton_tables.cuh";
    /// The header's words: the class that stands for the text's end, the row of a search that starts
    /// past the first byte, and where the actions are.
    const END_CLASS: u32 = 0;
    const LATER_START: u32 = 1;
    const ACTIONS: u32 = 2;
    const CLASSES: u32 = 3;
    const FIRST_START: u32 = CLASSES + 256 / 4;
    /// A transition has the next row's place in these low bits, or 0, and above them its action's.
    const ROW_BITS: u32 = 18;
    const MOST_THREADS: u32 = 16;
    /// A move has a bit for each mark that it sets, and above these the thread that it comes from.
    const MOST_MARKS: u32 = 16;
    pub(super) const NOTHING: u32 = 4294967295;
}

const MOST_NFA_BYTES: usize = 1 << 20;
/// The steps of threads that making a table may take: a few tens of milliseconds.
const MOST_STEPS: usize = 1 << 22;

pub(super) struct Pattern(NFA);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Threads {
    states: Vec<StateID>,
    is_at_start: bool,
}

/// Where some threads get to without taking a byte, each with its move.
#[derive(Default)]
struct Closure {
    waiting: Vec<(StateID, u32)>,
    matched: Option<u32>,
}

struct Builder<'a> {
    nfa: &'a NFA,
    /// Those that have marks. Without any, the first match ends the search.
    groups: &'a [usize],
    states: Vec<Threads>,
    rows: HashMap<Threads, u32>,
    /// For each: the move of a match or `NOTHING`, the number of new threads, and their moves.
    actions: Vec<u32>,
    known_actions: HashMap<Vec<u32>, u32>,
    steps: usize,
}

impl Pattern {
    pub(super) fn try_new(text: &str) -> Result<Self> {
        let config = Config::new().nfa_size_limit(Some(MOST_NFA_BYTES));
        let nfa = NFA::compiler().configure(config).build(text);
        let nfa = nfa.map_err(|_| not_impl_datafusion_err!("the pattern is invalid or large"))?;
        let looks = nfa.look_set_any().remove(Look::Start).remove(Look::End);
        match looks.is_empty() {
            true => Ok(Self(nfa)),
            false => not_impl_err!("a pattern's word and line boundaries are not supported"),
        }
    }

    pub(super) fn has_group(&self, group: usize) -> bool {
        group < self.0.group_info().all_group_len()
    }

    pub(super) fn group_named(&self, name: &str) -> Option<usize> {
        self.0.group_info().to_index(Default::default(), name)
    }

    /// The table that finds the first match, with two marks for each of `groups`.
    pub(super) fn table(&self, groups: &[usize]) -> Result<Vec<u32>> {
        let mut builder = Builder {
            nfa: &self.0,
            groups,
            states: Vec::new(),
            rows: HashMap::new(),
            actions: vec![NOTHING],
            known_actions: HashMap::new(),
            steps: 0,
        };
        let table = builder.table();
        table.ok_or_else(|| not_impl_datafusion_err!("the pattern is too complex"))
    }
}

impl Builder<'_> {
    fn table(&mut self) -> Option<Vec<u32>> {
        (2 * self.groups.len() <= MOST_MARKS as usize).then_some(())?;
        let (classes, start) = (self.nfa.byte_classes(), self.nfa.start_unanchored());
        let mut table = vec![0; CLASSES as usize];
        table[END_CLASS as usize] = classes.eoi().as_usize() as u32;
        self.row_of(vec![start], true)?;
        table[LATER_START as usize] = self.row_of(vec![start], false)?;
        let of_bytes = (0..=u8::MAX).map(|byte| classes.get(byte));
        table.extend((of_bytes.tuples()).map(|(a, b, c, d)| u32::from_le_bytes([a, b, c, d])));

        let mut done = 0;
        while let Some(threads) = self.states.get(done).cloned() {
            let [within, at_end] = [false, true].map(|is| self.closure(&threads, is));
            for class in classes.representatives(..) {
                table.push(match class.as_u8() {
                    Some(byte) => self.transition(self.step(&within, byte), &within)?,
                    None => self.transition(Vec::new(), &at_end)?,
                });
            }
            done += 1;
        }
        table[ACTIONS as usize] = table.len() as u32;
        table.append(&mut self.actions);
        Some(table)
    }

    fn closure(&mut self, threads: &Threads, is_at_end: bool) -> Closure {
        let (mut closure, mut is_seen) = (Closure::default(), vec![false; self.nfa.states().len()]);
        let starts = threads.states.iter().enumerate().rev();
        let mut stack = (starts.map(|(at, id)| (*id, (at as u32) << MOST_MARKS))).collect_vec();
        while let Some((id, moved)) = stack.pop() {
            self.steps += 1;
            if std::mem::replace(&mut is_seen[id], true) {
                continue;
            }
            match self.nfa.state(id) {
                State::Union { alternates } => {
                    stack.extend(alternates.iter().rev().map(|next| (*next, moved)));
                }
                State::BinaryUnion { alt1, alt2 } => stack.extend([(*alt2, moved), (*alt1, moved)]),
                State::Look { look, next } => {
                    let holds = match look {
                        Look::Start => threads.is_at_start,
                        _ => is_at_end,
                    };
                    stack.extend(holds.then_some((*next, moved)));
                }
                State::Capture { next, slot, .. } => {
                    let (group, side) = (slot.as_usize() / 2, slot.as_usize() % 2);
                    let place = self.groups.iter().position(|it| *it == group);
                    stack.push((*next, moved | place.map_or(0, |at| 1 << (2 * at + side))));
                }
                // The threads that are less preferred can no longer win.
                State::Match { .. } => {
                    closure.matched = Some(moved);
                    break;
                }
                _ => closure.waiting.push((id, moved)),
            }
        }
        closure
    }

    fn step(&self, closure: &Closure, byte: u8) -> Vec<(StateID, u32)> {
        let next = closure.waiting.iter().filter_map(|&(id, moved)| {
            let next = match self.nfa.state(id) {
                State::ByteRange { trans } => trans.matches_byte(byte).then_some(trans.next),
                State::Sparse(transitions) => transitions.matches_byte(byte),
                State::Dense(transitions) => transitions.matches_byte(byte),
                _ => None,
            };
            Some((next?, moved))
        });
        next.unique_by(|(id, _)| *id).collect()
    }

    fn transition(&mut self, next: Vec<(StateID, u32)>, from: &Closure) -> Option<u32> {
        self.steps += 1 + from.waiting.len();
        (self.steps <= MOST_STEPS).then_some(())?;
        let (mut states, moves): (Vec<_>, Vec<_>) = next.into_iter().unzip();
        if self.groups.is_empty() {
            states.sort();
            return match from.matched {
                Some(_) => Some(1 << ROW_BITS),
                None => self.row_of(states, false),
            };
        }
        (moves.len() <= MOST_THREADS as usize).then_some(())?;
        let is_idle = (0..).zip(&moves).all(|(at, it)| *it == at << MOST_MARKS);
        let action = match from.matched {
            None if is_idle => 0,
            matched => {
                let head = [matched.unwrap_or(NOTHING), moves.len() as u32];
                self.place_of([&head, &moves[..]].concat())?
            }
        };
        Some(self.row_of(states, false)? | action << ROW_BITS)
    }

    fn row_of(&mut self, states: Vec<StateID>, is_at_start: bool) -> Option<u32> {
        if states.is_empty() {
            return Some(0);
        }
        let threads = Threads {
            states,
            is_at_start,
        };
        let row = *self.rows.entry(threads).or_insert_with_key(|threads| {
            let before = self.states.len() * self.nfa.byte_classes().alphabet_len();
            self.states.push(threads.clone());
            FIRST_START + before as u32
        });
        (row < 1 << ROW_BITS).then_some(row)
    }

    fn place_of(&mut self, action: Vec<u32>) -> Option<u32> {
        let place = *(self.known_actions.entry(action)).or_insert_with_key(|action| {
            self.actions.extend(action);
            (self.actions.len() - action.len()) as u32
        });
        (place < 1 << (u32::BITS - ROW_BITS)).then_some(place)
    }
}
