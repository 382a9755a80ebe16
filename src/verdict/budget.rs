//! `--quantile` and `--max-flip-rate`: how many answers may exceed the tolerance, and how many may flip.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use serde::Serialize;

use super::case::CaseVerdict;
use super::policy::Policy;
use crate::run::{CaseResult, Caveat, CaveatKind, Run};
use crate::task::Answer;
use crate::util::{Spoolable, Spooled};

/// Answers' ids, by their request's hash. Duplicate requests count once, so they neither spend a budget nor grow it.
type Questions = HashMap<String, HashSet<String>>;

#[derive(Clone, Copy, Default, Serialize)]
pub struct Allowance {
    pub spent: usize,
    pub allowed: usize,
}

impl Allowance {
    fn holds(self) -> bool {
        self.spent <= self.allowed
    }
}

#[derive(Clone, Default, Serialize)]
pub struct Budget {
    pub over_tolerance: Allowance,
    /// Includes threshold crossings, and excludes forgiven ties.
    pub flips: Allowance,
    #[serde(skip)]
    counted: [Questions; 2],
}

/// How many answers can flip, and how many can drift.
pub type Counts = [usize; 2];

pub fn counts<'a>(answers: impl Iterator<Item = &'a Answer>) -> Counts {
    answers
        .map(Answer::can_flip_and_drift)
        .fold([0; 2], |[a, b], [flips, drifts]| [a + usize::from(flips), b + usize::from(drifts)])
}

/// Groups the copies of each request.
pub fn by_request<'a, T>(
    cases: impl Iterator<Item = (&'a CaseResult, T)>,
) -> impl Iterator<Item = Vec<(&'a CaseResult, T)>> {
    let mut groups = IndexMap::<_, Vec<_>>::new();
    cases.for_each(|case| groups.entry(&case.0.request_sha256).or_insert_with(|| Vec::with_capacity(1)).push(case));
    groups.into_values()
}

/// Each case comes with a map whose keys are the answers that count.
pub fn distinct_questions<'a, V: Spoolable + 'a>(
    cases: impl Iterator<Item = (&'a CaseResult, &'a Spooled<V>)>,
) -> Counts {
    let of_request = |copies: Vec<(&CaseResult, &Spooled<V>)>| {
        let copies = Vec::from_iter(copies.iter().map(|(expected, counted)| (expected.answers.peek(), counted.peek())));
        let answers = copies.iter().flat_map(|(answers, counted)| counted.keys().map(|id| (id, &answers[id])));
        counts(HashMap::<_, _>::from_iter(answers).into_values())
    };
    by_request(cases).map(of_request).fold([0; 2], |[a, b], [flips, drifts]| [a + flips, b + drifts])
}

impl Budget {
    pub fn new(policy: &Policy, [predictions, numbers]: Counts) -> Self {
        // The epsilon is needed because 1 - 0.9 is slightly less than 0.1 in floating point.
        let allowance =
            |share: f64, questions: usize| Allowance { spent: 0, allowed: (share * questions as f64 + 1e-9) as usize };
        Self {
            over_tolerance: allowance(1.0 - policy.quantile, numbers),
            flips: allowance(policy.max_flip_rate, predictions),
            ..Self::default()
        }
    }

    /// Rounds up, since a small sample would otherwise be allowed nothing.
    pub fn for_sample(policy: &Policy, [predictions, numbers]: Counts) -> Self {
        let allowance = |share: f64, questions: usize| Allowance {
            spent: 0,
            allowed: (share * questions as f64 - 1e-9).ceil() as usize,
        };
        Self {
            over_tolerance: allowance(1.0 - policy.quantile, numbers),
            flips: allowance(policy.max_flip_rate, predictions),
            ..Self::default()
        }
    }

    /// The budget for all of a reference's answers, before any case has run.
    pub fn for_all(policy: &Policy, results: &[CaseResult]) -> Self {
        Self::new(policy, distinct_questions(results.iter().map(|result| (result, &result.answers))))
    }

    pub fn spend(&mut self, expected: &CaseResult, case: &CaseVerdict) {
        let [over_tolerance, flips] = &mut self.counted;
        for (id, question) in case.failing() {
            let is_new = |counted: &mut Questions| {
                counted.entry(expected.request_sha256.clone()).or_default().insert(id.to_string())
            };
            self.over_tolerance.spent += usize::from(question.over_tolerance && is_new(over_tolerance));
            self.flips.spent += usize::from(question.changed_decision() && is_new(flips));
        }
    }

    pub fn is_spent(&self) -> bool {
        !(self.over_tolerance.holds() && self.flips.holds())
    }

    /// A budget never covers a case that failed without numbers, such as on a NaN or a wrong refusal.
    pub fn cover(&self, case: &mut CaseVerdict) {
        case.revise_failing(|_, question| {
            question.within_budget = (!question.over_tolerance || self.over_tolerance.holds())
                && (!question.changed_decision() || self.flips.holds());
            question.ok = question.within_budget;
            None
        });
    }
}

/// A budget is meant for scattered noise, and can be large enough to hide a whole language or product.
pub fn failed_tags(judged: &[CaseVerdict], reference: &Run) -> Vec<Caveat> {
    let (expected, mut tags) = (reference.by_id(), IndexMap::<&String, Vec<bool>>::new());
    for case in judged.iter().filter(|case| !case.questions.is_empty()) {
        let is_covered = case.questions.each().any(|question| question.within_budget);
        expected[case.id.as_str()].tags.iter().for_each(|tag| tags.entry(tag).or_default().push(is_covered));
    }
    tags.retain(|_, covered| covered.len() > 1 && covered.iter().all(|&it| it));
    let message = |(tag, cases): (_, Vec<bool>)| {
        format!("all {} cases tagged {tag} fail, and only the budget covers them", cases.len())
    };
    tags.into_iter().map(|tag| CaveatKind::FailedTag.because(message(tag))).collect()
}
