//! One result, written for a terminal and as JSON, JUnit, Markdown and HTML.

mod charts;
mod experiments;
mod html;
mod json;
mod junit;
mod markdown;
mod outputs;
mod tables;
pub mod terminal;

pub use outputs::{Layout, Outputs};

use crate::explain::Explanation;
use crate::failure::{Failure, Outcome};
use crate::run::Run;
use crate::text::{count, shell_line};
use crate::verdict::{Host, Policy, Reference};

/// The runs of one package, against one reference.
#[derive(Default)]
pub struct Comparison {
    pub title: String,
    pub reference: Option<Reference>,
    pub hosts: Vec<Host>,
    pub explanation: Option<Explanation>,
    /// What follows `driftgate check` to run this again. Empty for saved runs.
    pub arguments: Vec<String>,
}

impl Comparison {
    /// What the reports say until the work is done.
    pub fn unfinished(title: String, blank: &Run, policy: &Policy) -> Self {
        let failure = Failure::could_not_run(
            "driftgate did not finish: it is still running, or it was interrupted",
            "run it again",
        );
        Self { title, hosts: vec![Host::judge(blank.clone().failed(failure), None, policy)], ..Self::default() }
    }

    pub fn outcome(&self) -> Outcome {
        Outcome::worst(self.hosts.iter().map(|host| host.verdict.outcome))
    }

    /// Judges again without the requests' text, so that no verdict quotes it.
    pub fn redact(&mut self) {
        self.reference.iter_mut().for_each(|reference| reference.run.redact());
        self.explanation
            .iter_mut()
            .flat_map(|explanation| &mut explanation.experiments)
            .for_each(|experiment| experiment.problem = None);
        for host in &mut self.hosts {
            host.run.redact();
            host.verdict.problems.iter_mut().for_each(|problem| problem.detail = None);
            if !host.verdict.judged.is_empty() {
                let again = Host::judge(host.run.clone(), self.reference.as_ref(), &host.verdict.tolerance).verdict;
                (host.verdict.judged, host.verdict.failures, host.verdict.drift) =
                    (again.judged, again.failures, again.drift);
            }
        }
    }

    /// The hosts that have numbers: failing ones first, then by their largest move.
    fn hosts_by_drift(&self) -> Vec<&Host> {
        let mut hosts: Vec<&Host> = self.hosts.iter().filter(|host| host.verdict.drift.is_some()).collect();
        hosts.sort_by(|a, b| {
            a.verdict.passed.cmp(&b.verdict.passed).then(b.verdict.max_abs_dp.total_cmp(&a.verdict.max_abs_dp))
        });
        hosts
    }

    fn headline(&self) -> String {
        let (outcome, failed) = (self.outcome(), self.hosts.iter().filter(|host| !host.verdict.passed).count());
        let why = format!("{} (exit {})", outcome.describe(), outcome.exit_code());
        match &self.hosts[..] {
            [host] if failed == 0 && !host.run.narrowed.is_empty() => "passed, within what was narrowed below".into(),
            [_] if failed == 0 => "every recorded question got its recorded answer".into(),
            [_] => why,
            hosts if failed == 0 => format!("all {} passed", count(hosts.len(), "run")),
            hosts => format!("{failed} of {} failed; {why}", count(hosts.len(), "run")),
        }
    }

    fn command(&self, name: &str, more: &[String]) -> String {
        shell_line(["driftgate", name].into_iter().chain(self.arguments.iter().chain(more).map(String::as_str)))
    }

    /// What to do about answers that differ. Every other failure carries its own advice.
    fn next_step(&self) -> Option<String> {
        let host = self.hosts.iter().find(|host| host.verdict.outcome == Outcome::Differs)?;
        match &self.explanation {
            Some(explanation) => explanation.cure.as_ref().map(|cure| self.command("check", &cure.args)),
            None if self.arguments.is_empty() => Some(
                "driftgate explain PACKAGE --reference REFERENCE  # on a host that failed, with its settings".into(),
            ),
            None if host.verdict.failures.is_empty() => {
                Some("serve each question alone, or a model that does not quantize its activations".into())
            }
            None if self.hosts.len() > 1 => {
                Some(self.command("explain", &["--device".into(), host.run.runtime.device.clone()]))
            }
            None => Some(self.command("explain", &[])),
        }
    }
}

pub fn outcome(comparisons: &[Comparison]) -> Outcome {
    Outcome::worst(comparisons.iter().map(Comparison::outcome))
}

fn badge(outcome: Outcome) -> &'static str {
    if outcome == Outcome::Passed { "PASS" } else { "FAIL" }
}
