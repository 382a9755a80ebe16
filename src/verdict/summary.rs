//! Scoring a run that holds only another tool's summary, such as a report from `noulxp check`.

use serde_json::Value;

use super::case::CaseVerdict;
use super::policy::Policy;
use super::scores::Scores;
use crate::run::{Run, Summary};
use crate::util::{Failure, scientific};

pub fn scores(summary: &Summary, policy: &Policy) -> Scores {
    let mut failures: Vec<CaseVerdict> = summary.failures.iter().map(failed_case).collect();
    let reason = if !summary.passed || summary.cases_passed != summary.cases {
        Some("it failed its own check".to_owned())
    } else {
        let over = summary.max_abs_dp > policy.max_abs_dp;
        over.then(|| format!("max |dp| {} is over the tolerance", scientific(summary.max_abs_dp)))
    };
    if failures.is_empty() && reason.is_some() {
        failures.push(CaseVerdict { id: "(not named)".into(), reason, ..CaseVerdict::default() });
    }
    Scores {
        cases: summary.cases,
        cases_passed: summary.cases_passed,
        questions: summary.questions,
        max_abs_dp: summary.max_abs_dp,
        mean_abs_dp: summary.mean_abs_dp,
        argmax_agreement: summary.argmax_agreement,
        errors: summary.errors,
        failures,
        ..Scores::default()
    }
}

fn failed_case(case: &Value) -> CaseVerdict {
    let max_dp = case["max_dp"].as_f64().unwrap_or_default();
    let question = |(id, question): (&String, &Value)| {
        let flip = if question["argmax_ok"] == false { ", flipped" } else { "" };
        format!("question '{id}': |dp| {}{flip}", scientific(question["dp"].as_f64().unwrap_or(max_dp)))
    };
    let questions =
        case["questions"].as_object().map(|questions| questions.iter().map(question).collect::<Vec<_>>().join("; "));
    let reason = questions.unwrap_or_else(|| "a refusal does not match".into());
    let id = case["id"].as_str().unwrap_or_default().to_owned();
    CaseVerdict { id, max_dp, reason: Some(reason), ..CaseVerdict::default() }
}

pub fn problems(run: &Run, summary: &Summary, reference: Option<&Run>, policy: &Policy) -> Vec<Failure> {
    let mut problems: Vec<Failure> = summary
        .package_problems
        .iter()
        .map(|problem| Failure::invalid(problem, "fix the package on that host"))
        .collect();
    let other_cases = reference.is_some_and(|reference| {
        let hashes = reference.package.conformance_sha256.as_ref().zip(run.package.conformance_sha256.as_ref());
        reference.results.len() != summary.cases || hashes.is_none_or(|(ours, theirs)| ours != theirs)
    });
    if other_cases || summary.questions == 0 {
        let message = "the report has no questions, or is for a different conformance file from the reference";
        problems.push(Failure::invalid(message, "name that host's package, or its conformance file, as the reference"));
    }
    let finer = policy.thresholds.len() + policy.named_thresholds.len() > 0
        || summary.tolerance["tie_margin"].as_f64().is_none_or(|margin| policy.tie_margin < margin);
    if finer && summary.passed {
        let message = "the report has no answers, so --threshold and a smaller --tie-margin cannot be checked";
        problems.push(Failure::could_not_run(message, "run `driftgate check --report` on that host"));
    }
    problems
}
