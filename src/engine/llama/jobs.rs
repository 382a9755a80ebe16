//! Dividing rows into jobs that lanes can take apart.

use crate::settings::Reading;
use crate::task::{Read, Sequence, prefixes};

/// One decode.
pub enum Step<'a> {
    /// From empty memory.
    Fresh(Vec<&'a Sequence>),
    /// From what the lane holds of its start.
    Continued(&'a Sequence),
    /// A continued row again, from empty memory.
    Guard(&'a Sequence),
}

/// Steps that one lane takes in order.
pub struct Job<'a> {
    pub steps: Vec<Step<'a>>,
    pub tokens: usize,
    pub longest: usize,
    /// Its first row's. All rows of a model are read in the same way.
    pub read: &'a Read,
}

impl<'a> Job<'a> {
    fn new(steps: Vec<Step<'a>>, rows: &[&'a Sequence]) -> Self {
        let lengths = rows.iter().map(|row| row.ids.len());
        Self { steps, tokens: lengths.clone().sum(), longest: lengths.max().unwrap_or(0), read: &rows[0].read }
    }

    fn fresh(rows: Vec<&'a Sequence>) -> Self {
        Self::new(vec![Step::Fresh(rows.clone())], &rows)
    }

    fn chain(rows: &[&'a Sequence]) -> Self {
        Self { tokens: prefixes::cost(rows), ..Self::new(rows.iter().copied().map(Step::Continued).collect(), rows) }
    }
}

/// Batched or unguarded, a row's numbers depend on its neighbours, so those rows keep their order and their repeats.
pub fn divide(batches: &[Vec<Sequence>], reading: Reading, is_batched: bool) -> Vec<Job<'_>> {
    if is_batched {
        return batches.iter().map(|rows| Job::fresh(rows.iter().collect())).collect();
    }
    let mut rows: Vec<&Sequence> = batches.iter().flatten().collect();
    if reading == Reading::Shared {
        return vec![Job::chain(&rows)];
    }
    rows.sort();
    rows.dedup();
    if reading != Reading::Guarded {
        return rows.into_iter().map(|row| Job::fresh(vec![row])).collect();
    }
    let chains = prefixes::chains(&rows);
    let guards = prefixes::guards(&chains).into_iter().map(|row| Job::new(vec![Step::Guard(row)], &[row]));
    guards.chain(chains.iter().map(|chain| Job::chain(chain))).collect()
}
