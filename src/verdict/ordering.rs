//! Whether a reranker's scores are right, and only belong to other documents.

use super::policy::Policy;
use super::scores::Scores;
use crate::run::{CaseResult, Run};
use crate::task::Task;

pub fn reordered_scores(run: &Run, reference: &Run, scores: &Scores, policy: &Policy) -> Option<String> {
    if run.task != Task::Rerank || scores.failures.is_empty() {
        return None;
    }
    let sorted = |result: &CaseResult| {
        let mut scores: Vec<f64> = result.answers.values().flat_map(|answer| answer.numbers()).collect();
        scores.sort_by(f64::total_cmp);
        scores
    };
    let (expected, observed) = (reference.by_id(), run.by_id());
    let is_reordered = |id: &str| {
        let (was, now) = (sorted(expected[id]), sorted(observed[id]));
        was.len() > 1
            && was.len() == now.len()
            && was.iter().zip(now).all(|(was, now)| (was - now).abs() <= policy.max_abs_dp)
    };
    scores.failures.iter().all(|case| is_reordered(&case.id)).then(|| {
        "the scores are the reference's in another order: results were sorted, and lost their documents' indexes".into()
    })
}
