//! The rule for one case (SPEC.md 9.3), with thresholds and an allowance for rounding.

use indexmap::IndexMap;
use serde::Serialize;

use super::policy::Policy;
use crate::run::{CaseResult, Run};
use crate::task::Answer;
use crate::task::rounding::half_unit;

/// The most that a server's rounding can have moved a probability on each side.
#[derive(Clone, Copy, Default)]
pub struct Rounding {
    pub expected: f64,
    pub observed: f64,
}

impl Rounding {
    pub fn of(reference: &Run, run: &Run) -> Self {
        Self { expected: half_unit(reference.runtime.decimals), observed: half_unit(run.runtime.decimals) }
    }

    pub fn allowance(self) -> f64 {
        self.expected + self.observed
    }
}

#[derive(Clone, Serialize)]
pub struct Crossing {
    pub option: String,
    pub threshold: f64,
}

#[derive(Clone, Serialize)]
pub struct QuestionVerdict {
    pub ok: bool,
    pub dp: f64,
    pub over_tolerance: bool,
    pub argmax_ok: bool,
    pub tie_forgiven: bool,
    pub expected_argmax: String,
    pub observed_argmax: String,
    /// The option that moved most, and its two probabilities.
    pub option: String,
    pub expected: f64,
    pub observed: f64,
    /// The observed decision's lead over the next option.
    pub margin: f64,
    pub crossed: Vec<Crossing>,
    pub tokens_differ: bool,
}

impl QuestionVerdict {
    /// Whether or not it was forgiven as a tie.
    pub fn flipped(&self) -> bool {
        self.expected_argmax != self.observed_argmax
    }

    pub fn why(&self) -> String {
        let flip =
            (!self.argmax_ok).then(|| format!("flipped from {} to {}", self.expected_argmax, self.observed_argmax));
        let crossings =
            self.crossed.iter().map(|crossing| format!("{} crossed {}", crossing.option, crossing.threshold));
        let others = [(self.over_tolerance, "over tolerance"), (self.tokens_differ, "other tokens")];
        let others = others.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.to_owned());
        flip.into_iter().chain(crossings).chain(others).collect::<Vec<_>>().join("; ")
    }

    /// Changed decisions first, then by size.
    pub fn gravity(&self) -> f64 {
        self.dp + f64::from(u8::from(!self.argmax_ok || !self.crossed.is_empty()))
    }
}

#[derive(Clone, Default, Serialize)]
pub struct CaseVerdict {
    pub id: String,
    pub ok: bool,
    pub max_dp: f64,
    /// A failure that has no numbers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    pub questions: IndexMap<String, QuestionVerdict>,
}

impl CaseVerdict {
    pub fn failing(&self) -> impl Iterator<Item = (&String, &QuestionVerdict)> {
        self.questions.iter().filter(|(_, question)| !question.ok)
    }

    pub fn gravity(&self) -> f64 {
        if self.reason.is_some() {
            f64::MAX
        } else {
            self.failing().map(|(_, question)| question.gravity()).fold(0.0, f64::max)
        }
    }
}

pub fn judge_case(expected: &CaseResult, observed: &CaseResult, policy: &Policy, rounding: Rounding) -> CaseVerdict {
    let mut verdict = CaseVerdict { id: expected.id.clone(), ..CaseVerdict::default() };
    verdict.reason = match (&observed.fault, &expected.refusal, &observed.refusal) {
        (Some(fault), ..) => Some(fault.clone()),
        (_, Some(_), None) => Some("the reference refused this request, and this run answered it".into()),
        (_, None, Some(refusal)) => Some(format!("refused, and the reference has an answer: {refusal}")),
        _ => None,
    };
    for (id, wanted) in expected.answers.iter().filter(|_| !observed.answers.is_empty()) {
        match observed.answers.get(id).map(|given| judge_question(wanted, given, policy, rounding)) {
            Some(Some(question)) => _ = verdict.questions.insert(id.clone(), question),
            Some(None) => {
                verdict.reason = Some(format!(
                    "question '{id}' has another type, other options or another order of them than the reference"
                ))
            }
            None => verdict.reason = Some(format!("question '{id}' was not answered")),
        }
    }
    verdict.max_dp = verdict.questions.values().map(|question| question.dp).fold(0.0, f64::max);
    verdict.ok = verdict.reason.is_none()
        && verdict.questions.len() == expected.answers.len()
        && verdict.failing().next().is_none();
    verdict
}

/// `None` where the two do not have the same options.
pub fn judge_question(
    expected: &Answer,
    observed: &Answer,
    policy: &Policy,
    rounding: Rounding,
) -> Option<QuestionVerdict> {
    let dp = expected.distance(observed)?;
    let options = || {
        expected.probabilities.iter().zip(observed.probabilities.values()).map(|((key, &was), &now)| (key, was, now))
    };
    let (option, was, now) = options()
        .reduce(|most, next| if (next.1 - next.2).abs() > (most.1 - most.2).abs() + 1e-12 { next } else { most })?;
    let ((decided, top), (decides, observed_top)) = (expected.decision(), observed.decision());
    // Rounding keeps order, so it can hide a flip only by making two options equal.
    let rounded_to_a_tie = observed.probabilities[decided] == observed_top;
    let tie = policy.tie_margin + 2.0 * if rounded_to_a_tie { rounding.observed } else { 0.0 };
    let forgives = policy.tie_margin > 0.0;
    let tie_forgiven = decides != decided && forgives && expected.probabilities[decides] >= top - tie;
    let crosses = |&threshold: &f64, was: f64, now: f64| {
        let near =
            (forgives && (was - threshold).abs() <= policy.tie_margin) || (was - now).abs() <= rounding.allowance();
        (was >= threshold) != (now >= threshold) && !near
    };
    let crossed = options().flat_map(|(option, was, now)| {
        let thresholds = policy.thresholds.iter().filter(move |threshold| crosses(threshold, was, now));
        thresholds.map(|&threshold| Crossing { option: option.clone(), threshold })
    });
    let crossed: Vec<Crossing> = crossed.collect();
    let (within, argmax_ok) = (dp <= policy.max_abs_dp + rounding.allowance(), decides == decided || tie_forgiven);
    let both_hashed = !expected.token_hashes.is_empty() && !observed.token_hashes.is_empty();
    Some(QuestionVerdict {
        ok: within && argmax_ok && crossed.is_empty(),
        dp,
        over_tolerance: !within,
        argmax_ok,
        tie_forgiven,
        expected_argmax: decided.to_owned(),
        observed_argmax: decides.to_owned(),
        option: option.clone(),
        expected: was,
        observed: now,
        margin: observed.margin(),
        crossed,
        tokens_differ: both_hashed && expected.token_hashes != observed.token_hashes,
    })
}
