//! How every format words a result: its badge, its headline and its next step.

use std::cmp::Reverse;

use crate::gate::{CauseKind, Comparison, Explanation};
use crate::run::Run;
use crate::task::Task;
use crate::util::{Outcome, count, shell_line};
use crate::verdict::{JudgedRun, Reference, ReferenceKind};

const APPROVED: &str = "approved.json";

impl Comparison {
    /// The hosts that have drift statistics: failing ones first, then by max drift.
    pub(super) fn hosts_by_drift(&self) -> Vec<&JudgedRun> {
        let mut hosts: Vec<&JudgedRun> =
            self.hosts.iter().filter(|host| host.verdict().scores.drift.is_some()).collect();
        hosts.sort_by_key(|host| (host.verdict().passed, Reverse(host.verdict().scores.max_abs_dp.to_bits())));
        hosts
    }

    /// A new version is meant to answer differently, so for `renew` that is not a failure.
    fn is_new_version(&self) -> bool {
        self.renewal.is_some() && self.outcome() == Outcome::Differs
    }

    pub(super) fn badge(&self) -> &'static str {
        if self.is_new_version() { "CHANGED" } else { badge(self.outcome()) }
    }

    pub(super) fn headline(&self) -> String {
        let (outcome, failed) = (self.outcome(), self.hosts.iter().filter(|host| !host.verdict().passed).count());
        let why = format!("{} (exit {})", outcome.describe(), outcome.exit_code());
        match &self.hosts[..] {
            _ if self.is_new_version() => "the new version answers differently".into(),
            [host] if failed == 0 && !host.verdict().caveats.is_empty() => "passed with caveats".into(),
            [_] if failed == 0 => "the answers match the reference".into(),
            [_] => why,
            hosts if failed == 0 => format!("all {} passed", count(hosts.len(), "run")),
            hosts => format!("{failed} of {} failed; {why}", count(hosts.len(), "run")),
        }
    }

    pub(super) fn command(&self, name: &str, more: &[String]) -> String {
        shell_line(["driftgate", name].into_iter().chain(self.arguments.iter().chain(more).map(String::as_str)))
    }

    /// Different weights only pass against their own reference, recorded at the precision of the check.
    fn approval(&self, host: &JudgedRun, explanation: &Explanation) -> Option<String> {
        let has_other_weights = explanation.causes.iter().any(|cause| cause.kind == CauseKind::Weights);
        let is_valid = host.run().results.iter().all(|result| result.fault.is_none());
        let precision = host.run().runtime.precision.filter(|_| has_other_weights && is_valid)?.to_string();
        let is_a_run = |it: &Reference| matches!(it.origin.kind, ReferenceKind::Float32Run | ReferenceKind::Run);
        if let Some(gate) = self.gate_arguments.as_ref().filter(|_| self.reference.as_ref().is_some_and(is_a_run)) {
            let target = ["--device", &host.run().runtime.device, "--precision", &precision];
            return Some(shell_line(
                ["driftgate", "renew"].into_iter().chain(gate.iter().map(String::as_str)).chain(target),
            ));
        }
        let given = self.record_arguments.iter().map(String::as_str);
        let record =
            ["driftgate", "record"].into_iter().chain(given).chain(["--precision", &precision, "-o", APPROVED]);
        let mut check: Vec<&str> =
            ["driftgate", "check"].into_iter().chain(self.arguments.iter().map(String::as_str)).collect();
        match check.iter().position(|&word| word == "--reference") {
            Some(flag) => check[flag + 1] = APPROVED,
            None => check.extend(["--reference", APPROVED]),
        }
        Some(format!("{} && {}", shell_line(record), shell_line(check)))
    }

    /// What to do about answers that differ. Every other failure carries its own advice.
    pub(super) fn next_step(&self) -> Option<String> {
        if let Some(fix) = self.explanation.as_ref().and_then(|explanation| explanation.fix.as_ref()) {
            return Some(self.command("check", &fix.args));
        }
        let host = self.hosts.iter().find(|host| host.verdict().outcome == Outcome::Differs)?;
        self.next_step_on(host)
    }

    pub(super) fn next_step_on(&self, host: &JudgedRun) -> Option<String> {
        match &self.explanation {
            None if host.run().runtime.api.is_some()
                && !host.verdict().problems.is_empty()
                && self.renewal.is_none() =>
            {
                None
            }
            _ if self.renewal.is_some() => {
                (self.renewal == Some(false)).then(|| self.command("renew", &["--accept".into()]))
            }
            Some(explanation) => self.approval(host, explanation),
            None if self.arguments.is_empty() => Some(explain_elsewhere(host.run())),
            None if host.verdict().scores.failures.is_empty() && host.run().runtime.api.is_some() => Some(
                "serve one request at a time with no prompt cache, or use a float32 KV cache and larger weight types"
                    .into(),
            ),
            None if host.verdict().scores.failures.is_empty() => {
                Some("serve without batching, or use a model that does not quantize its activations".into())
            }
            None if self.hosts.len() > 1 => {
                Some(self.command("explain", &["--device".into(), host.run().runtime.device.clone()]))
            }
            None => Some(self.command("explain", &[])),
        }
    }

    pub(super) fn task(&self) -> Task {
        let runs = self.reference.iter().map(|reference| &reference.run).chain(self.hosts.iter().map(JudgedRun::run));
        runs.map(|run| run.task).next().unwrap_or_default()
    }
}

/// The `explain` command for a saved run, which does not record its model's path.
fn explain_elsewhere(run: &Run) -> String {
    let Some(gate) = &run.gate else {
        return "driftgate explain MODEL --reference REFERENCE  # on a host that failed, with its settings".into();
    };
    let class = run.host_class.iter().flat_map(|class| ["--host", class]);
    let words = ["driftgate", "explain", "--gate", gate].into_iter().chain(class);
    format!("{}  # on {}", shell_line(words), shell_line([&run.label]))
}

pub fn outcome(comparisons: &[Comparison]) -> Outcome {
    Outcome::worst(comparisons.iter().map(Comparison::outcome))
}

pub fn badge(outcome: Outcome) -> &'static str {
    if outcome == Outcome::Passed { "PASS" } else { "FAIL" }
}
