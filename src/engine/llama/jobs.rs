//! Divides sequences into jobs that lanes can run independently.

use crate::settings::Reading;
use crate::task::{Read, Sequence, prefixes};

/// One decode.
pub enum Step<'a> {
    /// Runs the sequences from an empty KV cache.
    Fresh(Vec<&'a Sequence>),
    /// Reuses the prefix that is already in the lane's KV cache.
    Continued(&'a Sequence),
    /// Runs a continued sequence again from an empty KV cache, to check that the output is identical.
    Guard(&'a Sequence),
}

/// Steps that one lane runs in order.
pub struct Job<'a> {
    pub steps: Vec<Step<'a>>,
    pub tokens: usize,
    pub longest: usize,
    /// The output that the first sequence needs. It is the same kind for all of a model's sequences.
    pub read: &'a Read,
}

impl<'a> Job<'a> {
    fn new(steps: Vec<Step<'a>>, seqs: &[&'a Sequence]) -> Self {
        let lengths = seqs.iter().map(|seq| seq.ids.len());
        Self { steps, tokens: lengths.clone().sum(), longest: lengths.max().unwrap_or(0), read: &seqs[0].read }
    }

    fn fresh(seqs: Vec<&'a Sequence>) -> Self {
        Self::new(vec![Step::Fresh(seqs.clone())], &seqs)
    }

    fn chain(seqs: &[&'a Sequence]) -> Self {
        Self { tokens: prefixes::cost(seqs), ..Self::new(seqs.iter().copied().map(Step::Continued).collect(), seqs) }
    }
}

/// With batching or unguarded prefix sharing, a sequence's output depends on its neighbours, so the sequences keep
/// their order and their duplicates.
pub fn divide(batches: &[Vec<Sequence>], reading: Reading, is_batched: bool) -> Vec<Job<'_>> {
    if is_batched {
        return batches.iter().map(|seqs| Job::fresh(seqs.iter().collect())).collect();
    }
    let mut seqs: Vec<&Sequence> = batches.iter().flatten().collect();
    if reading == Reading::Shared {
        return vec![Job::chain(&seqs)];
    }
    seqs.sort();
    seqs.dedup();
    if reading != Reading::Guarded {
        return seqs.into_iter().map(|seq| Job::fresh(vec![seq])).collect();
    }
    let chains = prefixes::chains(&seqs);
    let guards = prefixes::guards(&chains).into_iter().map(|seq| Job::new(vec![Step::Guard(seq)], &[seq]));
    guards.chain(chains.iter().map(|chain| Job::chain(chain))).collect()
}
