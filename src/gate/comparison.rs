//! The runs of one package against one reference: what a command learned, and what reports print.

use super::explanation::Explanation;
use crate::run::{Run, RunContext};
use crate::task::Neighbours;
use crate::util::{Failure, Outcome, ProblemKind};
use crate::verdict::{JudgedRun, Policy, Reference};

#[derive(Default)]
pub struct Comparison {
    pub title: String,
    pub reference: Option<Reference>,
    pub hosts: Vec<JudgedRun>,
    pub explanation: Option<Explanation>,
    /// What follows `driftgate check` to run this again. Empty for saved runs.
    pub arguments: Vec<String>,
    /// What follows `driftgate record` to record the same requests at the same settings.
    pub record_arguments: Vec<String>,
    /// The flags that choose its gate in `driftgate.toml`, if it is one.
    pub gate_arguments: Option<Vec<String>>,
    /// For `renew`: whether the new answers are accepted.
    pub renewal: Option<bool>,
}

impl Comparison {
    /// For a failure before there was a reference to compare with.
    pub fn failed(title: String, context: RunContext, failure: Failure, policy: &Policy) -> Self {
        Self { title, hosts: vec![JudgedRun::new(context.failed(failure), None, policy)], ..Self::default() }
    }

    /// What the reports say until the work is done.
    pub fn unfinished(title: String, context: RunContext, policy: &Policy) -> Self {
        let message = "driftgate did not finish: it is still running, or it was interrupted";
        let failure = Failure::could_not_run(message, "run it again").of_kind(ProblemKind::Unfinished);
        Self::failed(title, context, failure, policy)
    }

    pub fn neighbours(&self) -> &Neighbours {
        self.reference.as_ref().map_or(Neighbours::NONE, |reference| &reference.neighbours)
    }

    pub fn outcome(&self) -> Outcome {
        Outcome::worst(self.hosts.iter().map(|host| host.verdict().outcome))
    }

    /// Judged again without the requests' text, so that no verdict quotes it.
    pub fn redacted(mut self) -> Self {
        if let Some(reference) = &mut self.reference {
            reference.run.redact();
        }
        for experiment in self.explanation.iter_mut().flat_map(|explanation| &mut explanation.experiments) {
            experiment.problem = None;
        }
        let traces = self.explanation.iter_mut().flat_map(|explanation| &mut explanation.layers);
        traces.flat_map(|layers| &mut layers.problem).for_each(|problem| problem.detail = None);
        let legacy_tokens = self.reference.as_ref().is_some_and(|reference| reference.run.legacy_tokens);
        self.judged_again(|run| _ = run.redact_like(legacy_tokens, &[]))
    }

    /// Judged again, with a failure that came after the runs, such as a report that could not be written.
    pub fn with_failure(self, failure: &Failure) -> Self {
        self.judged_again(|run| {
            run.error = [failure.clone()].into_iter().chain(run.error.take()).max_by_key(|error| error.outcome);
        })
    }

    fn judged_again(self, change: impl Fn(&mut Run)) -> Self {
        let hosts = self.hosts.into_iter().map(|host| host.again(self.reference.as_ref(), &change)).collect();
        Self { hosts, ..self }
    }
}
