//! A run's answers against the reference's, case by case, and their totals.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::HashSet;

use rayon::prelude::*;
use serde::Serialize;

use super::budget::{Budget, distinct_questions};
use super::case::{CaseVerdict, QuestionVerdict, Rules};
use super::drift::Drift;
use super::elements::OutputVerdict;
use super::outputs::judge_outputs;
use super::paths::{PathVerdict, judge_paths};
use super::policy::Policy;
use super::ratio::BaselineVerdict;
use super::reference::Reference;
use super::thresholds::QuestionRef;
use crate::run::{Agreement, CaseResult, PaddedAnswer, PathName, Refusals, Run};
use crate::util::{Failure, count, scientific, some_of};

/// The keys up to `failures` are those of NoulXP's check report.
#[derive(Clone, Default, Serialize)]
pub struct Scores {
    pub cases: usize,
    pub cases_passed: usize,
    pub questions: usize,
    pub max_abs_dp: f64,
    pub mean_abs_dp: f64,
    pub argmax_agreement: Agreement,
    pub errors: Refusals,
    /// Sorted worst first.
    pub failures: Vec<CaseVerdict>,
    pub cases_not_asked: usize,
    pub ties_forgiven: usize,
    pub drift: Option<Drift>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget: Option<Budget>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<BaselineVerdict>,
    pub paths: Vec<PathVerdict>,
    /// The graph's other outputs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub outputs: Vec<OutputVerdict>,
    /// Every case that was run, in the reference's order.
    #[serde(skip)]
    pub judged: Vec<CaseVerdict>,
}

impl Scores {
    /// Empty scores, for a run that cannot be compared.
    pub fn none(reference: &Run) -> Self {
        let expected = reference.results.iter().filter(|result| result.refusal.is_some()).count();
        Self { cases: reference.results.len(), errors: Refusals { expected, matched: 0 }, ..Self::default() }
    }

    pub fn of(run: &Run, reference: &Reference, policy: &Policy) -> Self {
        let (observed, rules, reference) = (run.by_id(), reference.rules(run, policy), &reference.run);
        let judge = |expected: &'_ CaseResult| {
            let observed = *observed.get(expected.id.as_str())?;
            let alone = rules.judge_case(expected, observed);
            // A budget may cover drift in the unpadded run, but must not also cover what padding adds.
            let base = if alone.ok {
                Some(expected)
            } else {
                Some(observed).filter(|_| policy.has_budget() || policy.baseline.is_some())
            };
            let mut padded =
                run.padded_sample().iter().filter(|padded| alone.reason.is_none() && padded.case == expected.id);
            let reason = padded.find_map(|padded| fault_when_padded(base?, observed, padded, &rules));
            Some(if reason.is_some() { CaseVerdict { ok: false, reason, ..alone } } else { alone })
        };
        let mut judged: Vec<CaseVerdict> = reference.results.par_iter().filter_map(judge).collect();
        let mut baseline = BaselineVerdict::new(policy, run);
        if let Some(baseline) = &mut baseline {
            let expected = reference.by_id();
            let (long, short) =
                judged.iter_mut().map(|case| (expected[case.id.as_str()], case)).partition(|(it, _)| it.is_long());
            baseline.cover(PathName::Single, short, policy);
            baseline.cover(PathName::LongContext, long, policy);
        }
        let budget = policy.has_budget().then(|| apply_budget(&mut judged, run, reference, policy));
        let paths = judge_paths(&mut judged, run, reference, &rules, baseline.as_mut());
        let outputs = judge_outputs(&mut judged, run, reference, policy);
        let mut failures: Vec<CaseVerdict> = judged.iter().filter(|case| !case.ok).cloned().collect();
        failures.sort_by_cached_key(|case| Reverse(case.gravity().to_bits()));

        let (mut scores, mut total_drift) = (Self::none(reference), 0.0);
        for question in judged.iter().flat_map(|case| case.questions.each()) {
            scores.count(&question);
            total_drift += question.dp;
        }
        let matched = judged.iter().filter(|case| case.ok && case.questions.len() + case.unasked == 0).count();
        Self {
            cases_passed: judged.len() - failures.len(),
            mean_abs_dp: total_drift / scores.questions.max(1) as f64,
            errors: Refusals { matched, ..scores.errors },
            failures,
            cases_not_asked: scores.cases - judged.len(),

            drift: Drift::of(&judged, run, reference),
            budget,
            baseline,
            paths,
            outputs,
            judged,
            ..scores
        }
    }

    fn count(&mut self, question: &QuestionVerdict) {
        self.questions += 1;
        self.max_abs_dp = self.max_abs_dp.max(question.dp);
        self.argmax_agreement.total += usize::from(question.is_a_prediction());
        self.argmax_agreement.agree += usize::from(question.is_a_prediction() && question.argmax_ok);
        self.ties_forgiven += usize::from(question.tie_forgiven);
    }

    /// The paths that fail, if the single path does not. A long prompt that is wrong is not blamed on decoding it.
    pub fn failing_paths(&self) -> Vec<PathName> {
        let failing = || self.paths.iter().filter_map(|it| Some((it.path.name, &it.first_failure.as_ref()?.case)));
        if failing().any(|(name, _)| name == PathName::Single) {
            return Vec::new();
        }
        let long = failing().find(|(name, _)| *name == PathName::LongContext);
        failing()
            .filter(|&(name, case)| long.is_none_or(|long| name == long.0 || case != long.1))
            .map(|(name, _)| name)
            .collect()
    }

    /// How many answers only another path has, such as the positions that a server generated.
    pub fn path_questions(&self) -> usize {
        self.paths.iter().flat_map(|path| &path.new_questions).collect::<HashSet<_>>().len()
    }

    pub fn matched_tokens(&self) -> usize {
        self.paths.iter().map(|path| path.matched_tokens).sum()
    }

    pub fn questions(&self) -> impl Iterator<Item = Cow<'_, QuestionVerdict>> {
        self.judged.iter().flat_map(|case| case.questions.each())
    }

    /// Whether most vectors are far from the reference yet point the same way, so that only their norm differs.
    pub fn differ_in_length_alone(&self) -> bool {
        // Quantization turns a vector slightly too, but that is then a small part of its distance.
        let is_parallel = |cosine: f64, distance: f64| {
            cosine > 0.9999 || (cosine > 0.99 && 10.0 * (2.0 - 2.0 * cosine).sqrt() < distance)
        };
        let scaled = |it: &Cow<QuestionVerdict>| {
            it.over_tolerance && it.dp > 0.1 && it.figures.cosine.is_some_and(|cosine| is_parallel(cosine, it.dp))
        };
        2 * self.questions().filter(scaled).count() > self.questions
    }
}

fn apply_budget(judged: &mut [CaseVerdict], run: &Run, reference: &Run, policy: &Policy) -> Budget {
    let expected = reference.by_id();
    let measured = judged.iter().map(|case| (expected[case.id.as_str()], &case.questions));
    let mut budget = match run.stopped_early {
        true => Budget::for_all(policy, &reference.results),
        false => Budget::new(policy, distinct_questions(measured)),
    };
    judged.iter().for_each(|case| budget.spend(expected[case.id.as_str()], case));
    judged.iter_mut().for_each(|case| budget.cover(case));
    budget
}

fn fault_when_padded(
    expected: &CaseResult,
    unpadded: &CaseResult,
    padded: &PaddedAnswer,
    rules: &Rules,
) -> Option<String> {
    let wanted = expected.answers.get(&padded.question)?;
    let observed = unpadded.answers.get(&padded.question)?.with_numbers(&padded.probabilities);
    let fault = match rules.judge_question(QuestionRef::of(expected, &padded.question), wanted, &observed) {
        Some(verdict) if verdict.ok => return None,
        Some(verdict) => format!("drifts by {}", scientific(verdict.dp)),
        None => "is not finite".to_owned(),
    };
    Some(format!(
        "in a padded batch, '{}' {fault}: the graph may ignore its attention mask (if you never pad: --set batch=row)",
        padded.question
    ))
}

pub fn different_requests(run: &Run, reference: &Run) -> Option<Failure> {
    if run.task != reference.task && !run.results.is_empty() {
        let message = format!("the run's task is {}, but the reference's is {}", run.task, reference.task);
        return Some(Failure::invalid(message, "compare it with the reference for its own model"));
    }
    let expected = reference.by_id();
    let differing = run.results.iter().filter(|result| {
        expected.get(result.id.as_str()).is_none_or(|known| known.request_sha256 != result.request_sha256)
    });
    let mut ids: Vec<&str> = differing.map(|result| result.id.as_str()).collect();
    if run.error.is_none() && !run.stopped_early {
        let ran: HashSet<&str> = run.results.iter().map(|result| result.id.as_str()).collect();
        ids.extend(reference.results.iter().map(|result| result.id.as_str()).filter(|id| !ran.contains(id)));
    }
    let (cases, some) = (count(ids.len(), "case"), some_of(&ids, 5));
    let message = format!("the run and the reference have different requests in {cases} ({some})");
    (!ids.is_empty())
        .then(|| Failure::invalid(message, "make the run with `driftgate check --reference` and this reference"))
}
