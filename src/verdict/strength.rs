//! How little a reference may be able to tell: one that any answer passes proves nothing.

use std::collections::HashMap;

use super::case::{Rounding, Rules};
use super::neighbours::Neighbours;
use super::policy::Policy;
use super::thresholds::Asked;
use crate::run::{Caveat, CaveatKind, Run};
use crate::task::{Answer, Values};

/// Where a model that ignores the request would pass, with one answer for each type and number of options.
pub fn weakness(reference: &Run, policy: &Policy) -> Option<Caveat> {
    let mut groups: HashMap<_, Vec<&Answer>> = HashMap::new();
    for answer in reference.results.iter().flat_map(|result| result.answers.values()).filter(|it| it.is_asked()) {
        let kind = answer.distribution().map(|(kind, _)| kind);
        groups.entry((kind, answer.numbers().len())).or_default().push(answer);
    }
    // A lone answer can always be matched, which says nothing against it.
    let some_are_compared = groups.values().any(|answers| answers.len() > 1);
    let rules = Rules::new(policy, Rounding::default(), Neighbours::NONE);
    let is_weak = some_are_compared && groups.values().all(|answers| midpoint_passes(answers, &rules));
    is_weak.then(|| {
        CaveatKind::WeakReference.because("a weak reference: an answer that ignores the request would pass it")
    })
}

/// The middle of each option's range is as near to all of them as one answer can be.
fn midpoint_passes(answers: &[&Answer], rules: &Rules) -> bool {
    let mut ranges = vec![(f64::MAX, f64::MIN); answers[0].numbers().len()];
    for answer in answers {
        for ((least, most), number) in ranges.iter_mut().zip(answer.numbers()) {
            (*least, *most) = (least.min(number), most.max(number));
        }
    }
    let middle: Vec<f64> = ranges.into_iter().map(|(least, most)| f64::midpoint(least, most)).collect();
    answers.iter().all(|&expected| {
        // The options of other answers come with the question, and the likeliest tokens do not.
        let names = if matches!(expected.values, Values::Top(_)) { answers[0] } else { expected };
        rules.judge_question(Asked::default(), expected, &names.with_numbers(&middle)).is_some_and(|verdict| verdict.ok)
    })
}

pub fn mostly_refusals(reference: &Run) -> Option<String> {
    let (refused, all) =
        (reference.results.iter().filter(|result| result.refusal.is_some()).count(), reference.results.len());
    (2 * refused > all)
        .then(|| format!("{refused} of the reference's {all} requests are refusals, which never reach the model"))
}
