//! The runs of one model against one reference. This is a command's result, and what the reports print.

use super::explanation::Explanation;
use crate::run::{Run, RunContext};
use crate::task::Neighbours;
use crate::util::{Failure, Outcome, ProblemKind};
use crate::verdict::{JudgedRun, Policy, Reference};

#[derive(Default)]
pub struct Comparison {
    pub title: String,
    /// For `diff --config`, where a gate has a comparison for each of its references.
    pub gate: Option<String>,
    pub reference: Option<Reference>,
    pub hosts: Vec<JudgedRun>,
    pub explanation: Option<Explanation>,
    /// The arguments to `driftgate check` that rerun this. Empty for saved runs.
    pub arguments: Vec<String>,
    /// The arguments to `driftgate record` that record the same requests with the same settings.
    pub record_arguments: Vec<String>,
    /// The flags that select this gate, if it came from `driftgate.toml`.
    pub gate_arguments: Option<Vec<String>>,
    /// For `renew`: whether the new answers are accepted.
    pub renewal: Option<bool>,
}

impl Comparison {
    /// For a failure before there was a reference to compare with.
    pub fn failed(title: String, context: RunContext, failure: Failure, policy: &Policy) -> Self {
        Self { title, hosts: vec![JudgedRun::new(context.failed(failure), None, policy)], ..Self::default() }
    }

    /// The placeholder that the reports hold until the run finishes.
    pub fn unfinished(title: String, context: RunContext, policy: &Policy) -> Self {
        let message = "driftgate did not finish: it is still running, or it was interrupted";
        let failure = Failure::could_not_run(message, "run it again").of_kind(ProblemKind::Unfinished);
        Self::failed(title, context, failure, policy)
    }

    /// The gate's or the model's.
    pub fn name(&self) -> &str {
        self.gate.as_deref().unwrap_or(&self.title)
    }

    pub fn neighbours(&self) -> &Neighbours {
        self.reference.as_ref().map_or(Neighbours::NONE, |reference| &reference.neighbours)
    }

    pub fn outcome(&self) -> Outcome {
        Outcome::worst(self.hosts.iter().map(|host| host.verdict().outcome))
    }

    /// Removes the text of the requests and judges the runs again, so that no verdict quotes it.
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
        let reference = self.reference.as_ref();
        let redact = |run: &mut Run| {
            run.redact_like(legacy_tokens, &[]);
            reference.inspect(|reference| run.redact_labels_unknown_to(&reference.run));
        };
        let hosts = self.hosts.into_iter().map(|host| host.again(reference, redact)).collect();
        Self { hosts, ..self }
    }

    /// Judges the runs again with a failure that came after them, such as a report that could not be written.
    pub fn with_failure(self, failure: &Failure) -> Self {
        let fail = |run: &mut Run| {
            run.error = [failure.clone()].into_iter().chain(run.error.take()).max_by_key(|error| error.outcome);
        };
        let hosts = self.hosts.into_iter().map(|host| host.again(self.reference.as_ref(), fail)).collect();
        Self { hosts, ..self }
    }
}
