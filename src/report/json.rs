//! The JSON reports. Their keys only ever grow.

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::json;

use super::{Comparison, tables};
use crate::explain::Explanation;
use crate::failure::Failure;
use crate::run::{Effect, Run};
use crate::verdict::{self, Host, Verdict};

/// A run file, and also a check report of the standard.
#[derive(Serialize)]
struct CheckReport<'a> {
    #[serde(flatten)]
    verdict: &'a Verdict,
    #[serde(flatten)]
    explanation: Option<&'a Explanation>,
    #[serde(flatten)]
    run: &'a Run,
}

pub fn check<'a>(comparison: &'a Comparison, host: &'a Host) -> impl Serialize {
    CheckReport { verdict: &host.verdict, explanation: comparison.explanation.as_ref(), run: &host.run }
}

#[derive(Serialize)]
struct HostRow<'a> {
    label: &'a str,
    checked_at: &'a str,
    facts: IndexMap<String, String>,
    narrowed: &'a [String],
    invariance: &'a [Effect],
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

pub fn diff(comparison: &Comparison) -> impl Serialize {
    let (hosts, paired) = (&comparison.hosts, tables::paired(comparison));
    let pairs = paired.iter().enumerate().flat_map(|(index, a)| paired[index + 1..].iter().map(move |b| (a, b)));
    let pair = |(a, b): (&&Run, &&Run)| {
        verdict::distance(a, b)
            .map(|(dp, flips)| json!({"hosts": [a.label, b.label], "max_abs_dp": dp, "flips": flips}))
    };
    let rows = hosts.iter().map(|Host { run, verdict }| HostRow {
        label: &run.label,
        checked_at: &run.checked_at,
        facts: run.facts(),
        narrowed: &run.narrowed,
        invariance: &run.invariance,
        verdict,
    });
    DiffReport {
        passed: comparison.outcome().exit_code() == 0,
        exit_code: comparison.outcome().exit_code(),
        error: hosts.iter().flat_map(|host| &host.verdict.problems).max_by_key(|problem| problem.outcome),
        reference: comparison.reference.as_ref().map(|reference| &reference.origin),
        differences: verdict::differences(&hosts.iter().map(|host| &host.run).collect::<Vec<_>>()),
        pairs: pairs.filter_map(pair).collect(),
        hosts: rows.collect(),
    }
}
