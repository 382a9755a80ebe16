//! The two halves that a run is built from: what is known before it starts, and what its runner observed.

use super::paths::PathRun;
use super::{
    CaseResult, Caveat, Caveats, IMPLEMENTATION, Latency, Machine, ModelInfo, PaddedAnswer, Placement, Run, Runtime,
};
use crate::settings::Assignments;
use crate::task::{ChatLayout, Pieces, Preprocessing, Task};
use crate::util::Failure;

#[derive(Clone, Default)]
pub struct RunContext {
    pub label: String,
    pub gate: Option<String>,
    pub host_class: Option<String>,
    pub gate_keys: Option<Assignments>,
    pub checked_at: String,
    pub machine: Machine,
    pub task: Task,
    /// The version of the standard that a manifest declares.
    pub standard: Option<String>,
    pub package: ModelInfo,
    pub allowed_cpu_ops: Vec<String>,
    pub kept_from: Option<usize>,
    /// For `cuda:all`, how many GPUs get a run.
    pub gpus: Option<usize>,
    pub caveats: Caveats,
}

#[derive(Default)]
pub struct Observed {
    pub runtime: Runtime,
    /// Replaces the context's, since a local run knows more about the model after loading it.
    pub package: Option<ModelInfo>,
    pub preprocessing: Preprocessing,
    pub placement: Option<Placement>,
    pub caveats: Vec<Caveat>,
    pub latency_ms: Latency,
    pub labels: Vec<String>,
    pub vocabulary: Pieces,
    pub chat_layout: Option<ChatLayout>,
    pub paths: Vec<PathRun>,
    pub padded: Vec<PaddedAnswer>,
    pub results: Vec<CaseResult>,
    pub stopped_early: bool,
    pub error: Option<Failure>,
}

impl RunContext {
    /// The context of a run that starts now on this host.
    pub fn now(label: Option<&str>) -> Self {
        let (machine, checked_at) = (Machine::this(), format!("{:.0}", jiff::Timestamp::now()));
        Self { label: label.unwrap_or(&machine.host).to_owned(), checked_at, machine, ..Self::default() }
    }

    pub fn named(label: &str) -> Self {
        Self { label: label.to_owned(), ..Self::default() }
    }

    pub fn failed(self, failure: Failure) -> Run {
        Run::new(self, Observed { error: Some(failure), ..Observed::default() })
    }
}

impl Run {
    pub fn new(context: RunContext, observed: Observed) -> Self {
        let implementation = if context.checked_at.is_empty() { "" } else { IMPLEMENTATION }.to_owned();
        let default_standard = if context.task.has_questions() { "noulxp/0.2" } else { "" };
        let profile = context.package.profile.clone();
        let run = Self {
            standard: context.standard.unwrap_or_else(|| default_standard.into()),
            package: observed.package.unwrap_or(context.package),
            runtime: Runtime { implementation, profile, cards: context.gpus, ..observed.runtime },
            caveats: context.caveats.and(observed.caveats),
            stopped_early: observed.stopped_early,
            label: context.label,
            gate: context.gate,
            host_class: context.host_class,
            gate_keys: context.gate_keys,
            checked_at: context.checked_at,
            machine: context.machine,
            task: context.task,
            allowed_cpu_ops: context.allowed_cpu_ops,
            kept_from: context.kept_from,
            preprocessing: observed.preprocessing,
            placement: observed.placement,
            latency_ms: observed.latency_ms,
            labels: observed.labels,
            vocabulary: observed.vocabulary,
            chat_layout: observed.chat_layout,
            paths: observed.paths,
            padded: observed.padded,
            results: observed.results,
            error: observed.error,
            ..Self::default()
        };
        Self { format_version: run.plain_format(), ..run }
    }

    /// An empty run with only a label.
    pub fn named(label: &str) -> Self {
        Self::new(RunContext::named(label), Observed::default())
    }
}
