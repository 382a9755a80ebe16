//! JUnit XML: a failure is an answer that differs, and an error is a run that could not be trusted.

use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::naming::Names;
use super::{readings, tables};
use crate::gate::Comparison;
use crate::util::{plain, plain_lines, scientific};
use crate::verdict::{CaseVerdict, JudgedEffect, JudgedRun};

/// Each token of a long text may fail.
const MOST_REASONS: usize = 100;

pub fn render(comparisons: &[Comparison]) -> String {
    let mut report = Report::new("driftgate");
    report.add_test_suites(
        comparisons.iter().flat_map(|comparison| comparison.hosts.iter().map(|host| suite(comparison, host))),
    );
    report.to_string().expect("a report in memory is written whole")
}

fn unsuccessful(kind: NonSuccessKind, message: &str, description: &str) -> TestCaseStatus {
    let mut status = TestCaseStatus::non_success(kind);
    status.set_message(plain(message)).set_description(plain_lines(description));
    status
}

fn case_status(case: &CaseVerdict, names: &Names) -> TestCaseStatus {
    let questions = case.failing().map(|(id, q)| match q.figures.cosine {
        Some(cosine) => format!("{id}: {} (cosine {})", names.why(q), readings::cosine(cosine)),
        None => format!("{id}: {} ({} went from {:.4} to {:.4})", names.why(q), names.moved(q), q.expected, q.observed),
    });
    let more = case.failing().count().checked_sub(MOST_REASONS + 1).map(|more| format!("and {} more", more + 1));
    let reasons: Vec<String> = case.reason.iter().cloned().chain(questions.take(MOST_REASONS)).chain(more).collect();
    if case.ok {
        TestCaseStatus::success()
    } else {
        unsuccessful(NonSuccessKind::Failure, &reasons.join("; "), &reasons.join("\n"))
    }
}

fn suite(comparison: &Comparison, host: &JudgedRun) -> TestSuite {
    let (title, names) = (&comparison.title, Names::of(comparison));
    let (run, verdict) = (host.run(), host.verdict());
    let name = plain(&format!("{title} on {}", run.label));
    let problems = verdict.problems.iter().map(|problem| {
        let description = [problem.detail.clone(), Some(format!("Next: {}", problem.next))]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join("\n");
        (
            format!("(the run: {})", problem.outcome.describe()),
            unsuccessful(NonSuccessKind::Error, &problem.message, &description),
        )
    });
    // Another tool's report names only the cases that failed.
    let cases = if verdict.scores.judged.is_empty() { &verdict.scores.failures } else { &verdict.scores.judged };
    let whole = (verdict.passed && cases.is_empty()).then(|| ("(the run)".to_owned(), TestCaseStatus::success()));
    let unasked = run
        .stopped_early
        .then(|| (format!("({} cases not asked)", verdict.scores.cases_not_asked), TestCaseStatus::skipped()));
    let effects = verdict.invariance.iter().map(|JudgedEffect { effect, passed }| {
        let message = format!(
            "max |dp| {}, {} flips; the worst is {}",
            scientific(effect.max_abs_dp),
            effect.flips,
            effect.worst
        );
        (
            format!("(invariance: {})", effect.name),
            match (passed, &effect.not_measured) {
                (true, Some(_)) => TestCaseStatus::skipped(),
                (true, None) => TestCaseStatus::success(),
                (false, _) => unsuccessful(NonSuccessKind::Failure, &message, ""),
            },
        )
    });
    let all = problems
        .chain(whole)
        .chain(cases.iter().map(|case| (case.id.clone(), case_status(case, &names))))
        .chain(effects)
        .chain(unasked);
    let mut suite = TestSuite::new(&name);
    for (id, status) in all {
        let mut case = TestCase::new(plain(&id), status);
        case.set_classname(&name);
        suite.add_test_case(case);
    }
    let narrowed = verdict.caveats.iter().map(|caveat| ("narrowed", caveat.to_string()));
    for (name, value) in
        [("summary", verdict.scores.summary())].into_iter().chain(tables::run_facts(run)).chain(narrowed)
    {
        suite.add_property((name, plain(&value).as_str()));
    }
    suite
}
