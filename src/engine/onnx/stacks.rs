//! Stacks short sequences of the same shape into one unpadded pass. Run alone, each would be memory-bound.

use std::collections::{BTreeMap, HashSet};

use indexmap::IndexSet;

use super::tensors::Shape;
use crate::task::Sequence;

/// With fewer sequences than this there is little to gain, so each runs alone.
const MIN_SEQUENCES: usize = 128;
/// Above this many tokens, a pass is compute-bound.
const STACK_TOKENS: usize = 256;
/// A smaller stack would save less than its guard costs.
const MIN_STACK_HEIGHT: usize = 3;

/// The passes that together cover a set of sequences.
pub struct Stacks {
    pub passes: Vec<Vec<Sequence>>,
    /// Stacked sequences that also run alone, as a check. Both outputs must be bit-identical.
    pub guards: Vec<Sequence>,
}

/// Remembers the shapes that have had a guard.
#[derive(Default)]
pub struct Stacker(HashSet<Shape>);

impl Stacker {
    pub fn has_stacked(&self) -> bool {
        !self.0.is_empty()
    }

    /// Returns `None` if there are too few sequences.
    pub fn stack(&mut self, requests: &[Vec<Sequence>]) -> Option<Stacks> {
        let seqs: IndexSet<&Sequence> = requests.iter().flatten().collect();
        if seqs.len() < MIN_SEQUENCES {
            return None;
        }
        let mut by_shape: BTreeMap<Shape, Vec<Sequence>> = BTreeMap::new();
        for seq in seqs {
            by_shape.entry((seq.ids.len(), seq.markers().len())).or_default().push(seq.clone());
        }
        let mut stacks = Stacks { passes: Vec::new(), guards: Vec::new() };
        for (shape, seqs) in by_shape {
            let height = seqs.len().min(STACK_TOKENS / shape.0.max(1));
            let height = if height < MIN_STACK_HEIGHT { 1 } else { height };
            // Avoid the first sequence, which may be right even in a graph that mixes up its batch.
            if height > 1 && self.0.insert(shape) {
                stacks.guards.push(seqs[height - 1].clone());
            }
            stacks.passes.extend(seqs.chunks(height).map(<[Sequence]>::to_vec));
        }
        Some(stacks)
    }
}
