use serde_json::{Value, json};

use super::examples::{changed, reference, verdict};
use crate::run::{Run, TargetKind};
use crate::verdict::{JudgedRun, Policy, Reference, Verdict};

fn conformance() -> Reference {
    reference(changed(|run| run.package.conformance_sha256 = Some("1".into())))
}

/// A passing report of `noulxp check`, with these members changed.
fn report(changes: Value) -> Run {
    let mut summary = json!({
        "tolerance": {"tie_margin": 0.001}, "passed": true, "cases": 2, "cases_passed": 2, "questions": 3,
        "max_abs_dp": 0.01, "mean_abs_dp": 0.002,
        "argmax_agreement": {"agree": 3, "total": 3}, "errors": {"expected": 1, "matched": 1},
    });
    summary.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let mut run = Run { summary: serde_json::from_value(summary).ok(), ..Run::named("web-1") };
    (run.runtime.target, run.package.conformance_sha256) = (TargetKind::Imported, Some("1".into()));
    run
}

fn judged(changes: Value) -> Verdict {
    verdict(report(changes), &conformance(), &Policy::default())
}

#[test]
fn a_report_keeps_its_totals_and_says_whose_verdict_it_is() {
    let host = JudgedRun::new(report(json!({})), None, &Policy::default());
    let verdict = host.verdict();
    assert_eq!(host.summary(), "cases 2/2 passed, questions 3, max |dp| 1.00e-02, argmax 3/3, errors matched 1/1");
    assert_eq!((verdict.exit_code, verdict.scores.mean_abs_dp), (0, 0.002));
    assert!(verdict.notes[0].contains("own verdict"));
}

#[test]
fn a_report_passes_only_if_every_member_agrees() {
    for (changes, exit_code) in [
        (json!({}), 0),
        (json!({"passed": false}), 1),
        (json!({"cases_passed": 1}), 1),
        (json!({"max_abs_dp": 0.011}), 1),
        (json!({"package_problems": ["a hash"]}), 4),
        (json!({"cases": 1, "cases_passed": 1}), 4),
        (json!({"questions": 0}), 4),
        (json!({"tolerance": {"tie_margin": 0.002}}), 5),
        (json!({"tolerance": {"tie_margin": 0.002}, "passed": false}), 1),
    ] {
        assert_eq!(judged(changes.clone()).exit_code, exit_code, "{changes}");
    }
    let mut other = report(json!({}));
    other.package.conformance_sha256 = Some("2".into());
    assert_eq!(verdict(other, &conformance(), &Policy::default()).exit_code, 4);
    let thresholds = Policy { thresholds: vec![0.5], ..Policy::default() };
    assert_eq!(verdict(report(json!({})), &conformance(), &thresholds).exit_code, 5);
}

#[test]
fn a_reports_failures_keep_their_names() {
    let describe = |failures: Value| {
        let failures = judged(json!({"passed": false, "failures": failures})).scores.failures;
        failures
            .into_iter()
            .map(|case| format!("{} {} {}", case.id, case.max_dp, case.reason.unwrap()))
            .collect::<String>()
    };
    assert_eq!(describe(json!([])), "(not named) 0 it failed its own check");
    assert_eq!(
        describe(json!([{"id": "x", "max_dp": 0.5, "questions": {"q": {"argmax_ok": false}}}])),
        "x 0.5 question 'q': |dp| 5.00e-01, flipped"
    );
}
