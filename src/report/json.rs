//! The JSON reports. Keys may be added, but never removed or renamed.

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::json;

use super::tables;
use crate::gate::{Comparison, Explanation};
use crate::run::{CaseResult, Caveats, Fact, Run};
use crate::util::{Failure, Outcome};
use crate::verdict;
use crate::verdict::{JudgedEffect, JudgedRun, Verdict};

/// A run file that is also a NoulXP check report.
#[derive(Serialize)]
struct CheckReport<'a> {
    #[serde(flatten)]
    verdict: &'a Verdict,
    #[serde(flatten)]
    explanation: Option<&'a Explanation>,
    /// The run without the two fields below, which `Run` itself omits when they are empty.
    #[serde(flatten)]
    run: Run,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    invariance: &'a [JudgedEffect],
    results: &'a [CaseResult],
}

/// The report's error, caveats, paths and invariance include the verdict's. Loading the file removes those again.
pub fn check<'a>(comparison: &'a Comparison, host: &'a JudgedRun) -> impl Serialize {
    let (run, verdict) = (host.run(), host.verdict());
    let fallback = verdict.problems.iter().find(|problem| problem.outcome == Outcome::NotAsAsked);
    let error = run.error.as_ref().or(fallback).cloned();
    let saved = Run {
        error,
        caveats: verdict.caveats.clone(),
        invariance: Vec::new(),
        paths: Vec::new(),
        ..run.with_results(Vec::new())
    };
    let has_server_problem =
        run.runtime.api.is_some() && verdict.problems.iter().any(|it| it.outcome == Outcome::Differs);
    let fails_in_a_new_way =
        !verdict.scores.failing_paths().is_empty() || (has_server_problem && !verdict.scores.paths.is_empty());
    CheckReport {
        verdict,
        explanation: comparison.explanation.as_ref(),
        run: if fails_in_a_new_way { saved.in_newest_format() } else { saved },
        invariance: &verdict.invariance,
        results: &run.results,
    }
}

#[derive(Serialize)]
struct HostRow<'a> {
    label: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    gate: Option<&'a str>,
    checked_at: &'a str,
    facts: IndexMap<String, Fact>,
    #[serde(flatten)]
    caveats: &'a Caveats,
    invariance: &'a [JudgedEffect],
    #[serde(flatten)]
    verdict: &'a Verdict,
}

#[derive(Serialize)]
struct DiffReport<'a> {
    passed: bool,
    exit_code: u8,
    error: Option<&'a Failure>,
    reference: Option<&'a verdict::Origin>,
    /// For each fact that differs, its value on each of `hosts`.
    differences: IndexMap<String, Vec<String>>,
    pairs: Vec<serde_json::Value>,
    hosts: Vec<HostRow<'a>>,
}

/// With driftgate.toml there is a comparison for each gate and reference, and each host's row names its own.
pub fn diff(comparisons: &[Comparison]) -> impl Serialize {
    let hosts =
        || comparisons.iter().flat_map(|comparison| comparison.hosts.iter().map(move |host| (comparison, host)));
    let rows = hosts().map(|(comparison, host)| HostRow {
        label: &host.run().label,
        gate: host.run().gate.as_deref().or(Some(comparison.title.as_str()).filter(|_| comparisons.len() > 1)),
        checked_at: &host.run().checked_at,
        facts: host.run().facts(),
        caveats: &host.verdict().caveats,
        invariance: &host.verdict().invariance,
        verdict: host.verdict(),
    });
    let outcome = super::wording::outcome(comparisons);
    DiffReport {
        passed: outcome == Outcome::Passed,
        exit_code: outcome.exit_code(),
        error: hosts().flat_map(|(_, host)| &host.verdict().problems).max_by_key(|problem| problem.outcome),
        reference: comparisons[0].reference.as_ref().map(|reference| &reference.origin),
        differences: verdict::differences(&hosts().map(|(_, host)| host.run()).collect::<Vec<_>>()),
        pairs: comparisons.iter().flat_map(pairs).collect(),
        hosts: rows.collect(),
    }
}

fn pairs(comparison: &Comparison) -> Vec<serde_json::Value> {
    let paired = tables::paired(comparison);
    let pairs = paired.iter().enumerate().flat_map(|(index, a)| paired[index + 1..].iter().map(move |b| (a, b)));
    let pair = |(a, b): (&&Run, &&Run)| {
        verdict::distance(a, b, comparison.neighbours())
            .map(|(dp, flips)| json!({"hosts": [a.label, b.label], "max_abs_dp": dp, "flips": flips}))
    };
    pairs.filter_map(pair).collect()
}
