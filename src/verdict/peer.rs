//! A report of `noulxp check` as a row among our runs. It has a verdict of its own, and no answers to judge again.

use serde::Deserialize;
use serde_json::Value;

use super::{Agreement, CaseVerdict, Host, Policy, Reference, Refusals, Verdict};
use crate::failure::{Failure, Result};
use crate::run::{Machine, PackageInfo, Run, TargetKind};
use crate::text::scientific;

#[derive(Deserialize)]
struct Report {
    standard: String,
    package: PackageInfo,
    runtime: Value,
    #[serde(default)]
    machine: Value,
    tolerance: Value,
    cases: usize,
    cases_passed: usize,
    questions: usize,
    max_abs_dp: f64,
    #[serde(default)]
    mean_abs_dp: f64,
    argmax_agreement: Agreement,
    errors: Refusals,
    passed: bool,
    #[serde(default)]
    failures: Vec<Value>,
    #[serde(default)]
    package_problems: Vec<String>,
    #[serde(default)]
    checked_at: String,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

pub fn peer_host(report: &Value, label: &str, reference: Option<&Reference>, policy: &Policy) -> Result<Host> {
    let report: Report = serde_path_to_error::deserialize(report)
        .map_err(|error| Failure::invalid(format!("not a check report: {error}"), "write the report again"))?;
    let mut run = Run {
        standard: report.standard.clone(),
        package: report.package.clone(),
        checked_at: report.checked_at.clone(),
        narrowed: policy.narrowings(),
        ..Run::named(label)
    };
    let (machine, runtime) = (&report.machine, &mut run.runtime);
    run.machine = Machine {
        platform: text(&machine["platform"]),
        machine: text(&machine["machine"]),
        processor: text(&machine["processor"]),
        ..Machine::default()
    };
    runtime.target = TargetKind::Imported;
    runtime.implementation = text(&report.runtime["implementation"]);
    runtime.backend = text(&report.runtime["backend"]);
    runtime.device = text(&report.runtime["device"]);
    runtime.precision = Deserialize::deserialize(&report.runtime["precision"]).ok();

    let mut verdict = Verdict {
        tolerance: policy.clone(),
        cases: report.cases,
        cases_passed: report.cases_passed,
        questions: report.questions,
        max_abs_dp: report.max_abs_dp,
        mean_abs_dp: report.mean_abs_dp,
        argmax_agreement: report.argmax_agreement,
        errors: report.errors,
        failures: report.failures.iter().map(failure).collect(),
        notes: vec![format!(
            "this is the verdict of {}: its report holds no answers, and no evidence of where the work ran",
            run.runtime.implementation
        )],
        problems: report.problems(reference, policy).into_iter().chain(policy.wrong_package(&run)).collect(),
        ..Verdict::default()
    };
    let whole = report.passed && report.cases_passed == report.cases;
    if verdict.failures.is_empty() && !(whole && report.max_abs_dp <= policy.max_abs_dp) {
        let reason = if whole {
            format!("max |dp| {} is over the tolerance", scientific(report.max_abs_dp))
        } else {
            "it failed its own check".into()
        };
        verdict.failures.push(CaseVerdict { id: "(not named)".into(), reason: Some(reason), ..CaseVerdict::default() });
    }
    verdict.conclude();
    Ok(Host { run, verdict })
}

fn failure(case: &Value) -> CaseVerdict {
    let max_dp = case["max_dp"].as_f64().unwrap_or_default();
    let question = |(id, question): (&String, &Value)| {
        let flip = if question["argmax_ok"] == false { ", flipped" } else { "" };
        format!("question '{id}': |dp| {}{flip}", scientific(question["dp"].as_f64().unwrap_or(max_dp)))
    };
    let questions =
        case["questions"].as_object().map(|questions| questions.iter().map(question).collect::<Vec<_>>().join("; "));
    let reason = questions.unwrap_or_else(|| "a refusal does not match".into());
    CaseVerdict { id: text(&case["id"]), max_dp, reason: Some(reason), ..CaseVerdict::default() }
}

impl Report {
    fn problems(&self, reference: Option<&Reference>, policy: &Policy) -> Vec<Failure> {
        let mut problems: Vec<Failure> = self
            .package_problems
            .iter()
            .map(|problem| Failure::invalid(problem, "mend the package on that host"))
            .collect();
        let other_cases = reference.is_some_and(|reference| {
            let hashes =
                reference.run.package.conformance_sha256.as_ref().zip(self.package.conformance_sha256.as_ref());
            reference.run.results.len() != self.cases || hashes.is_none_or(|(ours, theirs)| ours != theirs)
        });
        if other_cases || self.questions == 0 {
            let message = "the report is of no questions, or of another conformance file than the reference's";
            problems
                .push(Failure::invalid(message, "name that host's package, or its conformance file, as the reference"));
        }
        let finer = !policy.thresholds.is_empty()
            || self.tolerance["tie_margin"].as_f64().is_none_or(|margin| policy.tie_margin < margin);
        if finer && self.passed {
            let message = "the report holds no answers, so --threshold and a finer --tie-margin cannot be judged";
            problems.push(Failure::could_not_run(message, "run `driftgate check --report` on that host"));
        }
        problems
    }
}
