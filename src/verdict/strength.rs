//! How little a reference may be able to tell: one that any answer passes proves nothing.

use std::collections::HashMap;

use super::case::{Rounding, judge_question};
use super::policy::Policy;
use crate::run::Run;
use crate::task::Answer;

/// Whether a model that ignores the request would pass, with one answer for each type and number of options.
pub fn constant_would_pass(reference: &Run, policy: &Policy) -> bool {
    let mut groups: HashMap<_, Vec<&Answer>> = HashMap::new();
    for answer in reference.results.iter().flat_map(|result| result.answers.values()) {
        groups.entry((answer.kind, answer.probabilities.len())).or_default().push(answer);
    }
    // A lone answer can always be matched, which says nothing against it.
    let some_are_compared = groups.values().any(|answers| answers.len() > 1);
    some_are_compared && groups.values().all(|answers| midpoint_passes(answers, policy))
}

/// The middle of each option's range is as near to all of them as one answer can be.
fn midpoint_passes(answers: &[&Answer], policy: &Policy) -> bool {
    let middle = |option: usize| {
        let values = || answers.iter().map(|answer| answer.probabilities[option]);
        f64::midpoint(values().fold(1.0, f64::min), values().fold(0.0, f64::max))
    };
    let constant: Vec<f64> = (0..answers[0].probabilities.len()).map(middle).collect();
    answers.iter().all(|&expected| {
        let probabilities = expected.probabilities.keys().cloned().zip(constant.iter().copied()).collect();
        let given = Answer { kind: expected.kind, probabilities, token_hashes: Vec::new() };
        judge_question(expected, &given, policy, Rounding::default()).is_some_and(|verdict| verdict.ok)
    })
}

pub fn mostly_refusals(reference: &Run) -> Option<String> {
    let (refused, all) =
        (reference.results.iter().filter(|result| result.refusal.is_some()).count(), reference.results.len());
    (2 * refused > all)
        .then(|| format!("{refused} of the reference's {all} requests are refusals, which never reach the model"))
}
