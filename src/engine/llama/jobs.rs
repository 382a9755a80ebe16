//! Dividing rows among the lanes.

use std::cmp::Reverse;

use crate::profile::{Row, prefixes};
use crate::settings::Reading;

/// Of one lane's fair share. Long rows cost more for each token, so the first lane is not given all of it.
const LONG_SHARE: f64 = 0.6;

/// One decode.
pub enum Step<'a> {
    /// From empty memory.
    Fresh(Vec<&'a Row>),
    /// From what the lane holds of its start.
    Continued(&'a Row),
    /// A continued row again, from empty memory.
    Guard(&'a Row),
}

/// Steps that one lane takes in order.
#[derive(Default)]
pub struct Job<'a> {
    pub steps: Vec<Step<'a>>,
    pub tokens: usize,
    pub longest: usize,
}

impl<'a> Job<'a> {
    fn new(steps: Vec<Step<'a>>, rows: &[&Row]) -> Self {
        let lengths = rows.iter().map(|row| row.ids.len());
        Self { steps, tokens: lengths.clone().sum(), longest: lengths.max().unwrap_or(0) }
    }

    fn fresh(rows: Vec<&'a Row>) -> Self {
        Self::new(vec![Step::Fresh(rows.clone())], &rows)
    }

    fn chain(rows: &[&'a Row]) -> Self {
        Self { tokens: prefixes::cost(rows), ..Self::new(rows.iter().copied().map(Step::Continued).collect(), rows) }
    }
}

/// Batched or unguarded, a row's numbers depend on its neighbours, so those rows keep their order and their repeats.
pub fn divide(requests: &[Vec<Row>], reading: Reading, batch_rows: usize) -> Vec<Job<'_>> {
    if batch_rows > 1 {
        return requests
            .iter()
            .flat_map(|rows| rows.chunks(batch_rows))
            .map(|rows| Job::fresh(rows.iter().collect()))
            .collect();
    }
    let mut rows: Vec<&Row> = requests.iter().flatten().collect();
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

/// Puts the longest rows together in the first job, so that one lane alone needs the memory for them; then the dearest first.
pub fn arrange(mut jobs: Vec<Job<'_>>, lanes: usize) -> Vec<Job<'_>> {
    let share = LONG_SHARE * jobs.iter().map(|job| job.tokens).sum::<usize>() as f64 / lanes as f64;
    jobs.sort_by_key(|job| job.longest);
    let mut long = Job::default();
    while let Some(job) = jobs.pop_if(|job| long.steps.is_empty() || (long.tokens + job.tokens) as f64 <= share) {
        long.steps.extend(job.steps);
        (long.tokens, long.longest) = (long.tokens + job.tokens, long.longest.max(job.longest));
    }
    jobs.sort_by_key(|job| Reverse(job.tokens));
    jobs.insert(0, long);
    jobs
}
