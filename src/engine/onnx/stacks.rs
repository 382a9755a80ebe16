//! Short rows of one shape, read in one pass with no padding. Alone, each would wait for the weights to come from memory.

use std::collections::{BTreeMap, HashSet};

use indexmap::IndexSet;

use super::tensors::Shape;
use crate::task::Sequence;

/// A small gate has little to gain, and reads every row alone.
const FEWEST_ROWS: usize = 128;
/// Past this many tokens a pass is bound by its arithmetic.
const STACK_TOKENS: usize = 256;
/// Fewer would not pay for their guard.
const LOWEST_STACK: usize = 3;

/// The passes that read some rows between them.
pub struct Stacks {
    pub passes: Vec<Vec<Sequence>>,
    /// Rows of a stack that have a pass of their own too, and must get the same bits from both.
    pub guards: Vec<Sequence>,
}

/// Remembers the shapes that have had a guard.
#[derive(Default)]
pub struct Stacker(HashSet<Shape>);

impl Stacker {
    pub fn has_stacked(&self) -> bool {
        !self.0.is_empty()
    }

    /// `None` where there are too few rows.
    pub fn stack(&mut self, requests: &[Vec<Sequence>]) -> Option<Stacks> {
        let rows: IndexSet<&Sequence> = requests.iter().flatten().collect();
        if rows.len() < FEWEST_ROWS {
            return None;
        }
        let mut by_shape: BTreeMap<Shape, Vec<Sequence>> = BTreeMap::new();
        for row in rows {
            by_shape.entry((row.ids.len(), row.markers().len())).or_default().push(row.clone());
        }
        let mut stacks = Stacks { passes: Vec::new(), guards: Vec::new() };
        for (shape, rows) in by_shape {
            let height = rows.len().min(STACK_TOKENS / shape.0.max(1));
            let height = if height < LOWEST_STACK { 1 } else { height };
            // Not the stack's first, which a graph that mixes up its rows may well get right.
            if height > 1 && self.0.insert(shape) {
                stacks.guards.push(rows[height - 1].clone());
            }
            stacks.passes.extend(rows.chunks(height).map(<[Sequence]>::to_vec));
        }
        Some(stacks)
    }
}
