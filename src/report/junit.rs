//! JUnit XML: a failure is an answer that differs, and an error is a run that could not be trusted.

use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::facts::Label;
use super::naming::Names;
use super::{facts, metrics};
use crate::gate::Comparison;
use crate::util::{Failure, count, plain, plain_lines, scientific};
use crate::verdict::{CaseVerdict, JudgedEffect, JudgedRun, PathVerdict};

/// Limits the output, since every token of a long text can fail.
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
    if case.ok {
        return TestCaseStatus::success();
    }
    let questions = case.failing().map(|(id, it)| match it.figures.cosine {
        Some(cosine) => format!("{id}: {} (cosine {})", names.why(&it), metrics::cosine(cosine)),
        None => {
            let [was, now] = names.values(&it);
            format!("{id}: {} ({} went from {was} to {now})", names.why(&it), names.moved(&it))
        }
    });
    let more = case.failing().count().checked_sub(MOST_REASONS + 1).map(|more| format!("and {} more", more + 1));
    let reasons: Vec<String> = case.reason.iter().cloned().chain(questions.take(MOST_REASONS)).chain(more).collect();
    unsuccessful(NonSuccessKind::Failure, &reasons.join("; "), &reasons.join("\n"))
}

fn suite(comparison: &Comparison, host: &JudgedRun) -> TestSuite {
    let (title, names) = (&comparison.title, Names::of(comparison));
    let (run, verdict) = (host.run(), host.verdict());
    let name = plain(&format!("{title} on {}", run.label));
    let mut all = Vec::new();
    for Failure { outcome, message, next, detail, .. } in &verdict.problems {
        let description = detail.as_ref().map_or(String::new(), |detail| format!("{detail}\n")) + "Next: " + next;
        all.push((
            format!("(the run: {})", outcome.describe()),
            unsuccessful(NonSuccessKind::Error, message, &description),
        ));
    }
    // Another tool's report names only the cases that failed.
    let cases = if verdict.scores.judged.is_empty() { &verdict.scores.failures } else { &verdict.scores.judged };
    all.extend((verdict.passed && cases.is_empty()).then(|| ("(the run)".to_owned(), TestCaseStatus::success())));
    all.extend(cases.iter().map(|case| (case.id.clone(), case_status(case, &names))));
    for PathVerdict { path, passed, .. } in verdict.scores.paths.iter().filter(|_| verdict.scores.paths.len() > 1) {
        let status = match passed {
            None => TestCaseStatus::skipped(),
            Some(true) => TestCaseStatus::success(),
            Some(false) => {
                unsuccessful(NonSuccessKind::Failure, "answers differ on this path; see the failing cases", "")
            }
        };
        all.push((format!("(path: {})", path.name), status));
    }
    for JudgedEffect { effect, passed } in &verdict.invariance {
        let (drift, most) = (names.task.words().drift, scientific(effect.max_abs_dp));
        let message = format!("max {drift} {most}, {}; the worst is {}", count(effect.flips, "flip"), effect.worst);
        let status = match (passed, &effect.not_measured) {
            (true, Some(_)) => TestCaseStatus::skipped(),
            (true, None) => TestCaseStatus::success(),
            (false, _) => unsuccessful(NonSuccessKind::Failure, &message, ""),
        };
        all.push((format!("(invariance: {})", effect.name), status));
    }
    if run.stopped_early {
        all.push((format!("({} cases not run)", verdict.scores.cases_not_asked), TestCaseStatus::skipped()));
    }
    let mut suite = TestSuite::new(&name);
    for (id, status) in all {
        let mut case = TestCase::new(plain(&id), status);
        case.set_classname(&name);
        suite.add_test_case(case);
    }
    let caveats = verdict.caveats.iter().map(|caveat| (Label::Plain("narrowed"), caveat.to_string()));
    for (name, value) in
        [(Label::Plain("summary"), host.summary())].into_iter().chain(facts::of_run(run)).chain(caveats)
    {
        suite.add_property((name.to_string().as_str(), plain(&value).as_str()));
    }
    suite
}
