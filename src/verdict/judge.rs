//! The verdict. One function computes it from a run, a reference and the caller's policy, and it is then immutable.

use std::cmp::Reverse;

use serde::Serialize;

use super::budget::failed_tags;
use super::case::Rounding;
use super::changed_files::{ChangedFile, changed_files};
use super::claims::contradiction;
use super::coverage::Coverage;
use super::notes::{notes, warnings};
use super::outputs::uncompared_outputs;
use super::paths::PathVerdict;
use super::placement::judge_placement;
use super::policy::Policy;
use super::reference::{Origin, Reference, ReferenceKind};
use super::scores::{Scores, different_requests};
use super::server::server_problems;
use super::summary;
use crate::run::{Agreement, CaveatKind, Caveats, Effect, PathName, Refusals, Run, TargetKind};
use crate::task::{Words, value_of};
use crate::util::{Failure, Outcome, ProblemKind, count, scientific};

#[derive(Clone, Serialize)]
pub struct Verdict {
    pub passed: bool,
    pub compatible: bool,
    #[serde(rename = "tolerance")]
    pub policy: Policy,
    #[serde(flatten)]
    pub scores: Scores,
    pub coverage: Coverage,
    pub package_problems: Vec<String>,
    pub outcome: Outcome,
    pub exit_code: u8,
    /// Why the run fails as a whole, most severe first.
    pub problems: Vec<Failure>,
    pub warnings: Vec<String>,
    /// What a reader needs to know to interpret the numbers.
    pub notes: Vec<String>,
    pub reference: Option<Origin>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub changed_files: Vec<ChangedFile>,
    /// The caveats of the run, the reference and the policy.
    #[serde(skip)]
    pub caveats: Caveats,
    #[serde(skip)]
    pub invariance: Vec<JudgedEffect>,
}

#[derive(Clone, Serialize)]
pub struct JudgedEffect {
    #[serde(flatten)]
    pub effect: Effect,
    pub passed: bool,
}

/// A run and its verdict. Both are read-only, so the verdict always matches the run.
#[derive(Clone)]
pub struct JudgedRun {
    run: Run,
    verdict: Verdict,
}

impl JudgedRun {
    pub fn new(run: Run, reference: Option<&Reference>, policy: &Policy) -> Self {
        let run = reference.into_iter().fold(run, |run, reference| run.with_detections_matched(&reference.run));
        Self { verdict: judge(&run, reference, policy), run }
    }

    pub fn run(&self) -> &Run {
        &self.run
    }

    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }

    /// Applies `change` to the run, and judges it again under the same policy.
    pub fn again(mut self, reference: Option<&Reference>, change: impl FnOnce(&mut Run)) -> Self {
        change(&mut self.run);
        Self::new(self.run, reference, &self.verdict.policy)
    }

    /// For a decision model, the line that `noulxp check` prints.
    pub fn summary(&self) -> String {
        let Scores { cases, cases_passed, questions, max_abs_dp, argmax_agreement, errors, .. } = self.verdict.scores;
        let (Agreement { agree, total }, Refusals { expected, matched }) = (argmax_agreement, errors);
        let (Words { unit, drift, .. }, most) = (self.run.words(), scientific(max_abs_dp));
        let (figures, refusals) = match self.run.task.has_questions() {
            true => (format!("questions {questions}, max {drift} {most}, argmax {agree}/{total}"), "errors"),
            false => {
                let (scores, is_causal) = (&self.verdict.scores, self.run.task.is_causal());
                let (generated, matched) = (scores.path_questions(), scores.matched_tokens());
                let figures = [
                    (questions > 0).then(|| format!("{}, max {drift} {most}", count(questions, unit))),
                    (generated > 0 && is_causal)
                        .then(|| format!("{} on other paths", count(generated, &format!("more {unit}")))),
                    (matched > 0).then(|| format!("{} matched", count(matched, "generated token"))),
                ];
                let figures = Vec::from_iter(figures.into_iter().flatten()).join(", ");
                (if figures.is_empty() { "no answers could be compared".to_owned() } else { figures }, "refusals")
            }
        };
        let refusals = if expected > 0 { format!(", {refusals} matched {matched}/{expected}") } else { String::new() };
        format!("cases {cases_passed}/{cases} passed, {figures}{refusals}")
    }
}

/// With neither a reference nor a summary, nothing can pass.
fn judge(run: &Run, reference: Option<&Reference>, policy: &Policy) -> Verdict {
    let (mut scores, unfit) = score(run, reference, policy);
    // A report must keep each path's evidence, even if its answers could not be compared.
    if scores.paths.is_empty() {
        scores.paths = run.paths.iter().map(PathVerdict::unjudged).collect();
    }
    let invariance = judge_effects(run, policy);
    let differs = !scores.failures.is_empty() || invariance.iter().any(|effect| !effect.passed);

    let mut problems = [problems_of_the_run(run, policy), unfit].concat();
    if problems.is_empty()
        && !differs
        && scores.cases_not_asked == 0
        && scores.questions + scores.path_questions() + scores.matched_tokens() == 0
    {
        let next = "check that the server returns log-probabilities or text for these requests, and read the caveats";
        problems.push(Failure::could_not_run("no answer could be compared", next).of_kind(ProblemKind::Unfinished));
    }
    if problems.is_empty() && !differs && scores.cases_not_asked > 0 {
        let message = format!("{} of {} were not run", scores.cases_not_asked, count(scores.cases, "case"));
        problems.push(
            Failure::could_not_run(message, "run the check again, without --fail-fast")
                .of_kind(ProblemKind::Unfinished),
        );
    }
    if problems.is_empty() && !differs {
        problems.extend(policy.own_failure(run));
    }
    problems.sort_by_key(|problem| Reverse(problem.outcome));
    // A saved error never passes, whatever outcome it claims.
    let gravest = problems.first().map(|problem| problem.outcome.max(Outcome::Differs));
    let outcome = gravest.unwrap_or(if differs { Outcome::Differs } else { Outcome::Passed });

    let needs_baseline = invariance.iter().any(|it| it.passed && !is_within_tolerance(&it.effect, run, policy));
    let message = "answers changed under --invariance, and only the baseline accepts that";
    let caveats = caveats(run, reference, policy, &scores);
    let caveats = caveats.and(needs_baseline.then(|| CaveatKind::Baseline.because(message)));
    let passed = outcome == Outcome::Passed;
    let invalid = problems.iter().filter(|problem| problem.outcome == Outcome::Invalid);
    Verdict {
        passed,
        compatible: passed && caveats.is_empty() && reference.is_some_and(|it| shows_conformance(run, it)),
        policy: policy.clone(),
        coverage: reference.map(|reference| reference.coverage.clone()).unwrap_or_default(),
        package_problems: invalid.map(|problem| problem.message.clone()).collect(),
        outcome,
        exit_code: outcome.exit_code(),
        problems,
        warnings: warnings(run, reference),
        notes: notes(run, reference, &scores, policy),
        reference: reference.map(|reference| reference.origin.clone()),
        changed_files: reference.map(|it| changed_files(&it.run.package, &run.package)).unwrap_or_default(),
        caveats,
        invariance,
        scores,
    }
}

/// The scores, and any problems that prevent comparing the run with this reference.
fn score(run: &Run, reference: Option<&Reference>, policy: &Policy) -> (Scores, Vec<Failure>) {
    match (&run.summary, reference) {
        (Some(own), _) => {
            (summary::scores(own, policy), summary::problems(run, own, reference.map(|it| &it.run), policy))
        }
        (None, None) => (Scores::default(), Vec::new()),
        (None, Some(reference)) => match different_requests(run, &reference.run) {
            Some(failure) => (Scores::none(&reference.run), vec![failure.of_kind(ProblemKind::OtherRequests)]),
            None => {
                let problems = other_activation(run, &reference.run).into_iter().chain(server_problems(
                    run,
                    &reference.run,
                    policy,
                ));
                (Scores::of(run, reference, policy), problems.collect())
            }
        },
    }
}

/// The answers are compared before this step, so they cannot show that a client's scores have changed.
fn other_activation(run: &Run, reference: &Run) -> Option<Failure> {
    let (now, before) = (value_of(&run.preprocessing.activation)?, value_of(&reference.preprocessing.activation)?);
    let message =
        format!("the model's files now turn logits into scores with {now}, but the reference's used {before}");
    let next = "restore activation_fn and problem_type, or accept the change with `driftgate renew`";
    (now != before).then(|| Failure::new(Outcome::Differs, message, next))
}

fn is_within_tolerance(effect: &Effect, run: &Run, policy: &Policy) -> bool {
    let is_near = match effect.by_output.is_empty() {
        true => effect.max_abs_dp <= policy.max_abs_dp + Rounding::of(run, run).allowance(),
        false => effect.by_output.iter().all(|(name, drift)| *drift <= policy.tolerance_for(name)),
    };
    is_near && effect.flips == 0
}

fn judge_effects(run: &Run, policy: &Policy) -> Vec<JudgedEffect> {
    // Each of two healthy runs has the baseline's error, so the error between them is up to twice that.
    let most = policy.baseline.as_ref().map(|baseline| baseline.mean_root().powi(2) * 2.0 * policy.max_drift_ratio);
    let is_noise = |effect: &Effect| effect.mean_error.zip(most).is_some_and(|(error, most)| error <= most);
    let judge = |effect: &Effect| JudgedEffect {
        passed: (is_within_tolerance(effect, run, policy) || is_noise(effect))
            && effect.crossings + effect.unanswered == 0,
        effect: effect.clone(),
    };
    run.invariance.iter().map(judge).collect()
}

/// The problems that fail the run regardless of its numbers.
fn problems_of_the_run(run: &Run, policy: &Policy) -> Vec<Failure> {
    let fallback = judge_placement(run, &policy.allowed_cpu_ops);
    let others = match &run.error {
        Some(error) => vec![error.clone()],
        None => policy.unmet_by(run).into_iter().chain(contradiction(run)).collect(),
    };
    others.into_iter().chain(fallback).collect()
}

fn caveats(run: &Run, reference: Option<&Reference>, policy: &Policy, scores: &Scores) -> Caveats {
    let mut all = policy.caveats();
    if let Some(reference) = reference {
        if let Some(decimals) = run.runtime.decimals.into_iter().chain(reference.run.runtime.decimals).min() {
            let allowance = scientific(Rounding::of(&reference.run, run).allowance());
            all.push(CaveatKind::RoundedAnswers.because(format!(
                "answers are rounded to {decimals} decimals, so the tolerance is widened by {allowance}"
            )));
        }
        all.extend(
            scores.baseline.iter().zip(&policy.baseline).flat_map(|(verdict, baseline)| verdict.caveats(baseline)),
        );
        all.extend(failed_tags(&scores.judged, &reference.run));
        all.extend(scores.paths.iter().filter_map(PathVerdict::caveat));
        all.extend(uncompared_outputs(&scores.outputs));
        all.extend(reference.caveats(policy));
    }
    let hidden = scores.questions().map(|question| question.hidden).fold(0.0, f64::max);
    if hidden > policy.max_abs_dp && scores.baseline.as_ref().is_none_or(|it| it.covered == 0) {
        all.push(CaveatKind::UnlistedTokens.because(format!(
            "a token outside the top-k may have drifted {} more than was measured",
            scientific(hidden)
        )));
    }
    if let unasked @ 1.. = scores.judged.iter().map(|case| case.unasked).sum::<usize>() - scores.path_questions() {
        let why = match run.runtime.target {
            TargetKind::Command => "the command did not generate all of the reference's continuation",
            TargetKind::Local
                if run.paths.iter().any(|path| path.name == PathName::LongContext && path.not_run.is_some()) =>
            {
                "the long prompt was left out"
            }
            _ => "--positions or the server's API limits the rest",
        };
        let asked = scores.questions + scores.path_questions();
        let total = asked + unasked;
        all.push(CaveatKind::Unasked.because(format!("only {asked} of {total} answers were checked: {why}")));
    }
    run.caveats.and(all)
}

/// A local run of a package against its own conformance file, with NoulXP's minimum coverage.
fn shows_conformance(run: &Run, reference: &Reference) -> bool {
    reference.origin.kind == ReferenceKind::PackageConformance
        && reference.run.package.manifest_sha256 == run.package.manifest_sha256
        && reference.coverage.ok
        && run.runtime.target == TargetKind::Local
}
