//! The one comparison: a run against a reference, under a policy. Free of I/O.

mod between;
mod case;
mod coverage;
mod drift;
mod peer;
mod placement;
mod policy;
mod reference;

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

pub use between::{differences, distance};
pub use case::{CaseVerdict, QuestionVerdict, Rounding, judge_case, judge_question};
pub use coverage::Coverage;
pub use drift::{Drift, Group};
pub use peer::peer_host;
pub use placement::{describe_placement, judge_placement};
pub use policy::{Policy, STANDARD_TIE_MARGIN, STANDARD_TOLERANCE};
pub use reference::{Origin, Reference, ReferenceKind};

use crate::failure::{Failure, Outcome};
use crate::run::{CaseResult, Run, TargetKind};
use crate::text::{count, scientific, some_of};

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Agreement {
    pub agree: usize,
    pub total: usize,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Refusals {
    pub expected: usize,
    pub matched: usize,
}

/// The keys up to `failures` are those of the standard's check report.
#[derive(Clone, Default, Serialize)]
pub struct Verdict {
    pub passed: bool,
    pub compatible: bool,
    pub tolerance: Policy,
    pub cases: usize,
    pub cases_passed: usize,
    pub questions: usize,
    pub max_abs_dp: f64,
    pub mean_abs_dp: f64,
    pub argmax_agreement: Agreement,
    pub errors: Refusals,
    pub coverage: Coverage,
    pub package_problems: Vec<String>,
    pub failures: Vec<CaseVerdict>,
    pub outcome: Outcome,
    pub exit_code: u8,
    pub cases_not_asked: usize,
    pub ties_forgiven: usize,
    /// Why the run fails as a whole, the gravest first.
    pub problems: Vec<Failure>,
    pub warnings: Vec<String>,
    /// What a reader must know to weigh the numbers.
    pub notes: Vec<String>,
    pub reference: Option<Origin>,
    pub drift: Option<Drift>,
    /// Some way of asking moved the answers too far.
    #[serde(skip)]
    pub varies: bool,
    /// Every case that was asked, in the reference's order.
    #[serde(skip)]
    pub judged: Vec<CaseVerdict>,
}

/// A run and its verdict.
#[derive(Clone)]
pub struct Host {
    pub run: Run,
    pub verdict: Verdict,
}

impl Host {
    /// Without a reference, nothing can pass.
    pub fn judge(mut run: Run, reference: Option<&Reference>, policy: &Policy) -> Self {
        let mut verdict =
            Verdict { tolerance: policy.clone(), problems: run.error.iter().cloned().collect(), ..Verdict::default() };
        for narrowing in policy.narrowings() {
            if !run.narrowed.contains(&narrowing) {
                run.narrowed.push(narrowing);
            }
        }
        let allowed = policy.max_abs_dp + Rounding::of(&run, &run).allowance();
        for effect in &mut run.invariance {
            effect.passed = effect.max_abs_dp <= allowed && effect.flips + effect.crossings + effect.unanswered == 0;
            verdict.varies |= !effect.passed;
        }
        if run.error.is_none() {
            verdict.problems.extend(policy.wrong_package(&run));
            verdict.problems.extend(judge_placement(&run, &policy.allowed_cpu_ops));
        }
        if let Some(reference) = reference {
            verdict.compare(&run, reference);
        }
        verdict.conclude();
        let own = reference.is_some_and(|reference| {
            reference.origin.kind == ReferenceKind::PackageConformance
                && reference.run.package.manifest_sha256 == run.package.manifest_sha256
        });
        verdict.compatible = verdict.passed
            && own
            && verdict.coverage.ok
            && run.narrowed.is_empty()
            && run.runtime.target == TargetKind::Local;
        Self { run, verdict }
    }
}

impl Verdict {
    fn compare(&mut self, run: &Run, reference: &Reference) {
        let expected = &reference.run.results;
        self.cases = expected.len();
        self.errors.expected = expected.iter().filter(|result| result.refusal.is_some()).count();
        self.coverage = reference.coverage.clone();
        self.reference = Some(reference.origin.clone());
        if let Some(failure) = different_requests(run, &reference.run) {
            return self.problems.push(failure);
        }
        let (observed, rounding) = (run.by_id(), Rounding::of(&reference.run, run));
        let judge = |expected: &CaseResult| {
            Some(judge_case(expected, observed.get(expected.id.as_str())?, &self.tolerance, rounding))
        };
        self.judged = expected.iter().filter_map(judge).collect();
        self.failures = self.judged.iter().filter(|case| !case.ok).cloned().collect();
        self.failures.sort_by(|a, b| b.gravity().total_cmp(&a.gravity()));
        self.cases_passed = self.judged.len() - self.failures.len();
        self.cases_not_asked = self.cases - self.judged.len();
        self.errors.matched = self.judged.iter().filter(|case| case.ok && case.questions.is_empty()).count();

        let questions: Vec<&QuestionVerdict> = self.judged.iter().flat_map(|case| case.questions.values()).collect();
        self.questions = questions.len();
        self.max_abs_dp = questions.iter().map(|question| question.dp).fold(0.0, f64::max);
        self.mean_abs_dp =
            questions.iter().fold(0.0, |sum, question| sum + question.dp) / questions.len().max(1) as f64;
        self.argmax_agreement =
            Agreement { agree: questions.iter().filter(|question| question.argmax_ok).count(), total: questions.len() };
        self.ties_forgiven = questions.iter().filter(|question| question.tie_forgiven).count();
        let asked_differently = questions.iter().filter(|question| question.tokens_differ).count();
        self.drift = Drift::of(&self.judged, &reference.run);
        self.notes = notes(run, reference, rounding, asked_differently);
        if reference.origin.kind == ReferenceKind::PackageConformance && !reference.coverage.ok {
            self.warnings
                .push(format!("coverage is under the standard's minimum: {}", reference.coverage.shortfalls()));
        }
    }

    pub fn conclude(&mut self) {
        let differs = !self.failures.is_empty() || self.varies;
        if self.problems.is_empty() && !differs && (self.cases_not_asked > 0 || self.questions == 0) {
            let message = format!("{} of {} were not asked", self.cases_not_asked, count(self.cases, "case"));
            self.problems.push(Failure::could_not_run(message, "run the check again, without --fail-fast"));
        }
        self.problems.sort_by_key(|problem| std::cmp::Reverse(problem.outcome));
        let numbers = if differs { Outcome::Differs } else { Outcome::Passed };
        self.settle(Outcome::worst(
            self.problems.iter().map(|problem| problem.outcome.max(Outcome::Differs)).chain([numbers]),
        ));
        self.package_problems = self
            .problems
            .iter()
            .filter(|problem| problem.outcome == Outcome::Invalid)
            .map(|problem| problem.message.clone())
            .collect();
    }

    fn settle(&mut self, outcome: Outcome) {
        (self.outcome, self.exit_code, self.passed) = (outcome, outcome.exit_code(), outcome == Outcome::Passed);
        self.compatible &= self.passed;
    }

    /// The line that `noulxp check` prints.
    pub fn summary(&self) -> String {
        let Self {
            cases,
            cases_passed,
            questions,
            argmax_agreement: Agreement { agree, total },
            errors: Refusals { expected, matched },
            ..
        } = self;
        let dp = scientific(self.max_abs_dp);
        format!(
            "cases {cases_passed}/{cases} passed, questions {questions}, max |dp| {dp}, argmax {agree}/{total}, errors matched {matched}/{expected}"
        )
    }
}

fn different_requests(run: &Run, reference: &Run) -> Option<Failure> {
    let expected = reference.by_id();
    let differing = run.results.iter().filter(|result| {
        expected.get(result.id.as_str()).is_none_or(|known| known.request_sha256 != result.request_sha256)
    });
    let mut ids: Vec<&str> = differing.map(|result| result.id.as_str()).collect();
    if run.error.is_none() && !run.stopped_early {
        let asked: HashSet<&str> = run.results.iter().map(|result| result.id.as_str()).collect();
        ids.extend(reference.results.iter().map(|result| result.id.as_str()).filter(|id| !asked.contains(id)));
    }
    let message = format!(
        "the run and the reference are of different requests, in {} ({})",
        count(ids.len(), "case"),
        some_of(&ids, 5)
    );
    (!ids.is_empty())
        .then(|| Failure::invalid(message, "make the run with `driftgate check --reference` and this reference"))
}

fn notes(run: &Run, reference: &Reference, rounding: Rounding, asked_differently: usize) -> Vec<String> {
    let mut notes = Vec::new();
    if rounding.allowance() > 0.0 {
        let decimals = run.runtime.decimals.into_iter().chain(reference.run.runtime.decimals).min().unwrap_or_default();
        notes.push(format!(
            "answers were rounded to {decimals} decimals, so {} is allowed on top of the tolerance",
            scientific(rounding.allowance())
        ));
    }
    if reference.has_other_weights(run) {
        notes.push("the weights are not those that the reference was recorded from".into());
    }
    if asked_differently > 0 {
        notes.push(format!(
            "{} had other token ids than in the reference: asked differently, not only computed differently",
            count(asked_differently, "question")
        ));
    }
    notes
}
