//! A run: a target's unrounded answers, with the host, settings and evidence behind them. References are runs too.

mod answer;
mod arrays;
mod caveat;
mod claims;
mod context;
mod execution;
mod facts;
mod host;
mod imports;
mod migrate;
mod model_info;
mod paths;
pub mod placement;
mod read;
mod redact;
mod serving;
mod validity;

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::str::FromStr;

pub use answer::{Agreement, CaseResult, PaddedAnswer, Refusals, Summary};
pub use arrays::{arrays_file, is_arrays_file};
pub use caveat::{Caveat, CaveatKind, Caveats};
pub use claims::ServerClaims;
pub use context::{Observed, RunContext};
pub use execution::{Execution, PrefixSharing};
pub use facts::{Fact, FactKind, flatten_provenance};
pub use host::Machine;
use indexmap::IndexMap;
pub use model_info::{Inferred, ModelInfo, OutputRole};
pub use paths::{Departure, DepartureKind, FirstFailure, Generation, Mismatch, PathName, PathResult, PathRun};
pub use placement::{
    CPU, Hardware, NodeGroup, NodeRoles, Placement, ProfileEvent, Role, Sighting, buffer_device, is_matmul,
    provider_device,
};
pub use read::{Contents, parse, read_run, read_saved, stream_run};
pub use redact::{align, hidden_name};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use validity::distinct_ids;

use crate::settings::{Api, Assignments, Device, Dtype, Key, Precision};
use crate::task::images::is_image;
use crate::task::{Answer, Case, ChatLayout, Pieces, Preprocessing, Task, Values, Words, length};
use crate::util::{Failure, Outcome};

/// A run is written in the oldest format that can represent it, so that older releases can still read it.
const NEWEST_FORMAT: u32 = 3;
pub const IMPLEMENTATION: &str = concat!("driftgate ", env!("CARGO_PKG_VERSION"));

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Run {
    /// 1 for a decision model, 3 for a redacted run whose answers contain token ids or for answers that format 2 lacks,
    /// and 2 for any other run.
    pub format_version: u32,
    #[serde(default, skip_serializing_if = "Task::has_questions")]
    pub task: Task,
    /// The hostname, or the value of `--label`.
    pub label: String,
    /// The gate in `driftgate.toml` that this run was made for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gate: Option<String>,
    /// The value of `--host`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_class: Option<String>,
    /// The keys that decided what ran, after the gate, its host class and the command line were merged. Paths inside the
    /// config file's folder are relative to it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gate_keys: Option<Assignments>,
    /// RFC 3339, UTC.
    pub checked_at: String,
    /// The version of the NoulXP specification that a decision package declares.
    pub standard: String,
    pub package: ModelInfo,
    #[serde(default)]
    pub preprocessing: Preprocessing,
    pub runtime: Runtime,
    pub machine: Machine,
    /// Where the nodes ran. Local runs only.
    pub placement: Option<Placement>,
    /// The operators that `--allow-cpu-op` allowed in this run. `diff` ignores these and uses its own flags.
    pub allowed_cpu_ops: Vec<String>,
    #[serde(flatten)]
    pub caveats: Caveats,
    pub latency_ms: Latency,
    /// The error that ended the run, if any.
    pub error: Option<Failure>,
    /// `--fail-fast` stopped the run at a failing case.
    pub stopped_early: bool,
    /// The text of the requests was removed.
    pub redacted: bool,
    /// Token ids are, or will be, encrypted with the cipher of format 2.
    #[serde(skip)]
    pub legacy_tokens: bool,
    /// `record --keep` selected the cases from this many, so they are not a random sample.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept_from: Option<usize>,
    /// `approve` saved this run as a baseline for the reference with this id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approved_for: Option<String>,
    /// What `--invariance` measured.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub invariance: Vec<Effect>,
    /// For a graph that computes in float16 and failed, whether a value overflowed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overflow: Option<Overflow>,
    /// The model's other execution paths. Their answers are in `results`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<PathRun>,
    /// A few answers, recomputed in a padded batch. In a run that has a batch path, they repeat its answers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub padded: Vec<PaddedAnswer>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub results: Vec<CaseResult>,
    /// The hash and the size of each array in the file beside a reference, in their order there.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub arrays: IndexMap<String, usize>,
    /// The labels of a classifier or tagger, in the model's order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    /// The text of each token id that appears in the answers.
    #[serde(default, skip_serializing_if = "Pieces::is_empty")]
    #[schemars(with = "std::collections::BTreeMap<u32, String>")]
    pub vocabulary: Pieces,
    /// `record` saves a digest of each tensor, so that `explain` can list the tensors that changed.
    #[serde(default, skip_serializing_if = "Digests::is_empty")]
    pub tensors: Digests,
    /// `record` also saves a GGUF's header values, or the numeric attributes of an ONNX graph's nodes.
    #[serde(default, skip_serializing_if = "Assignments::is_empty")]
    pub attributes: Assignments,
    /// `record` saves the text that the chat template puts around messages.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chat_layout: Option<ChatLayout>,
    /// Replaces `results` for a report from another tool that contains no answers.
    #[serde(skip)]
    pub summary: Option<Summary>,
    /// The outcome of the check that wrote this file, if the file is a report.
    #[serde(default, rename = "outcome", skip_serializing)]
    #[schemars(skip)]
    pub own_outcome: Option<Outcome>,
    /// The largest field that only reports have. It is declared here so that `flatten` does not buffer it in memory.
    #[serde(default, rename = "failures", skip_serializing)]
    #[schemars(skip)]
    pub _failures: serde::de::IgnoredAny,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TargetKind {
    #[default]
    Local,
    Command,
    Url,
    /// Answers read from a file that another tool wrote.
    Imported,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Runtime {
    pub implementation: String,
    pub profile: String,
    pub backend: String,
    pub target: TargetKind,
    /// The server's API. Absent for decision models.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api: Option<Api>,
    /// The runtime library's file, the command or the URL.
    pub address: Option<String>,
    /// For a command or a server, this is self-reported and unverified.
    pub device: String,
    pub device_name: Option<String>,
    /// The kind of hardware behind the device. Local runs only.
    pub hardware: Option<Hardware>,
    /// With `cuda:all`, the number of GPUs on the host, each of which gets its own run.
    pub cards: Option<usize>,
    /// The values of `--provider-option`.
    pub provider_options: Assignments,
    pub precision: Option<Precision>,
    /// What still ran in reduced precision despite `exact` or `float32`.
    pub partly_exact: Option<String>,
    /// The relative error in the float32 matmul self-test, measured on the device before the run.
    pub probe_error: Option<f64>,
    pub threads: Option<usize>,
    /// The versions of the runtime and the driver, or what a command or a server reports about itself.
    pub libraries: Assignments,
    #[serde(skip_serializing_if = "ServerClaims::is_empty")]
    pub claims: ServerClaims,
    /// The effective value of every `--set` key.
    pub settings: Assignments,
    /// The equivalent settings for a server.
    pub server_settings: Vec<String>,
    /// Environment variables that can affect the results, and that the run inherited from the caller.
    pub inherited: Assignments,
    /// How the worker ran the sequences. Local runs only.
    pub execution: Option<Execution>,
    /// `execution` as text.
    pub reading: Option<String>,
    /// Sequences reused the KV cache for the prefixes that they share.
    pub shares_prefixes: bool,
    /// The end of what a command wrote to stderr.
    pub log: Option<String>,
    /// The number of decimal places that the target rounds its probabilities to.
    pub decimals: Option<u8>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Latency {
    pub load: f64,
    /// The time to run every case, after the model has loaded.
    pub replay: f64,
    /// The part of `replay` spent inside the runtime's compute calls.
    pub compute: f64,
}

/// How much the answers changed in one `--invariance` variant, such as a padded batch.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Effect {
    pub name: String,
    pub questions: usize,
    pub max_abs_dp: f64,
    /// For the task `tensors`, the largest drift of each output.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub by_output: IndexMap<String, f64>,
    /// The error that baselines compare, between the two runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mean_error: Option<f64>,
    pub flips: usize,
    /// How many times a threshold was crossed.
    pub crossings: usize,
    pub unanswered: usize,
    /// The case and the answer that drifted most.
    pub worst: String,
    /// Why this variant could not have changed any answer, if that is the case.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_measured: Option<String>,
}

/// What tracing one failing case found.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Overflow {
    pub case: String,
    /// The first node that gave an infinity. Null if none did.
    pub node: Option<String>,
    /// The largest float16 value before that node, or in the whole graph.
    pub largest: f64,
}

impl Runtime {
    /// `None` if a server reports no device, or an unknown one.
    pub fn device(&self) -> Option<Device> {
        self.device.parse().ok()
    }

    /// `None` if the run's engine has no such setting, or the run was not local.
    pub fn setting<T: FromStr>(&self, key: Key) -> Option<T> {
        self.settings.get(key.name())?.parse().ok()
    }
}

impl Run {
    /// A copy of the run with different results. The old results are not cloned.
    pub fn with_results(&self, results: Vec<CaseResult>) -> Self {
        Self {
            label: self.label.clone(),
            gate: self.gate.clone(),
            host_class: self.host_class.clone(),
            gate_keys: self.gate_keys.clone(),
            checked_at: self.checked_at.clone(),
            standard: self.standard.clone(),
            package: self.package.clone(),
            preprocessing: self.preprocessing.clone(),
            runtime: self.runtime.clone(),
            machine: self.machine.clone(),
            placement: self.placement.clone(),
            allowed_cpu_ops: self.allowed_cpu_ops.clone(),
            caveats: self.caveats.clone(),
            latency_ms: self.latency_ms.clone(),
            error: self.error.clone(),
            approved_for: self.approved_for.clone(),
            attributes: self.attributes.clone(),
            chat_layout: self.chat_layout.clone(),
            invariance: self.invariance.clone(),
            overflow: self.overflow.clone(),
            paths: self.paths.clone(),
            padded: self.padded.clone(),
            labels: self.labels.clone(),
            arrays: self.arrays.clone(),
            vocabulary: self.vocabulary.clone(),
            tensors: self.tensors.clone(),
            summary: self.summary.clone(),
            results,
            ..*self
        }
    }

    /// Drops the padded answers and vocabulary entries that no remaining result needs.
    pub fn drop_unused(&mut self) {
        self.padded.retain(|padded| self.results.iter().any(|result| result.id == padded.case));
        self.format_version = if self.redacted { self.format_version } else { self.plain_format() };
        let used: HashSet<u32> = self
            .results
            .iter()
            .flat_map(CaseResult::answers_on_all_paths)
            .flat_map(|it| it.token.into_iter().chain(it.top_ids()))
            .collect();
        self.vocabulary = self.vocabulary.iter().filter(|(id, _)| used.contains(id)).collect();
    }

    /// Tells one recording from another of the same requests, whether or not it is redacted.
    pub fn recording_id(&self) -> String {
        let made = || {
            format!("{} {} {:?} {}", self.checked_at, self.label, self.package.manifest_sha256, self.latency_ms.replay)
        };
        self.package
            .conformance_sha256
            .clone()
            .filter(|_| self.runtime.target == TargetKind::Imported)
            .unwrap_or_else(|| crate::util::files::sha256(made()))
    }

    pub fn by_id(&self) -> HashMap<&str, &CaseResult> {
        self.results.iter().map(|result| (result.id.as_str(), result)).collect()
    }

    pub fn answers(&self) -> impl Iterator<Item = Cow<'_, Answer>> + Clone {
        self.results.iter().flat_map(|result| result.answers.each())
    }

    pub fn probabilities(&self) -> impl Iterator<Item = f64> + Clone {
        self.answers().flat_map(|answer| Vec::from_iter(answer.probabilities()))
    }

    /// Whether all embeddings have unit length, allowing for 16-bit rounding. `None` if there are none.
    pub fn is_normalized(&self) -> Option<bool> {
        let norm = |it: Cow<Answer>| if let Values::Vector(vector) = &it.values { Some(length(vector)) } else { None };
        let lengths = self.answers().filter_map(norm).filter(|&length| length > 0.0);
        lengths.map(|length| (length - 1.0).abs() < 0.005).reduce(|all, next| all && next)
    }

    /// The oldest format that can represent the run, unless it is redacted.
    fn plain_format(&self) -> u32 {
        let is_new = |answer: Cow<Answer>| answer.is_generated || matches!(answer.values, Values::Numbers(_));
        if self.takes_images()
            || self.answers().any(is_new)
            || self.results.iter().any(|result| result.first_position() > 0)
        {
            3
        } else {
            self.task.definition().format_version
        }
    }

    pub fn takes_images(&self) -> bool {
        self.preprocessing.image.is_some()
            || self.results.first().and_then(|it| it.request.as_ref()).is_some_and(is_image)
    }

    pub fn takes_text(&self) -> bool {
        !self.task.takes_tensors() && !self.takes_images()
    }

    pub fn words(&self) -> &'static Words {
        if self.takes_images() { self.task.words_for_images() } else { self.task.words() }
    }

    /// Gives a detector's answers the ids of the reference's detections that they match.
    pub fn with_detections_matched(mut self, reference: &Self) -> Self {
        let expected = if self.task == Task::Detect { reference.by_id() } else { HashMap::new() };
        for result in &mut self.results {
            expected.get(result.id.as_str()).inspect(|expected| result.match_detections(expected));
        }
        self
    }

    pub fn skips(&self, name: PathName) -> bool {
        self.paths.iter().any(|path| path.name == name && path.is_skipped)
    }

    /// The padded answers that no path has.
    pub fn padded_sample(&self) -> &[PaddedAnswer] {
        if self.paths.iter().any(|path| path.name == PathName::Batch) { &[] } else { &self.padded }
    }

    /// For a run that fails on a path. A release that knows nothing of paths would pass it, and must refuse it instead.
    pub fn in_newest_format(self) -> Self {
        Self { format_version: if self.legacy_tokens { self.format_version } else { NEWEST_FORMAT }, ..self }
    }

    /// Whether the weights had fewer than 32 bits: as they are stored, or as a checkpoint was loaded.
    pub fn has_reduced_weights(&self) -> bool {
        let as_stored = || self.package.weight_types.iter().any(|kind| kind != "F32");
        self.runtime.setting(Key::Dtype).map_or_else(as_stored, |dtype: Dtype| dtype != Dtype::F32)
    }

    pub fn is_regression(&self) -> bool {
        self.answers().any(|answer| answer.is_a_number())
    }

    pub fn has_answers(&self) -> bool {
        self.answers().any(|answer| answer.is_asked())
    }

    /// The cases to replay.
    pub fn cases(&self) -> Result<Vec<Case>, Failure> {
        let missing = |id: &str| {
            let message = format!("case '{id}' has no request: the file was redacted, or written with --compact");
            Failure::invalid(message, "pass the same requests that it was recorded from with --requests FILE")
        };
        self.results.iter().map(|result| result.case().ok_or_else(|| missing(&result.id))).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TensorDigest {
    #[serde(rename = "type")]
    pub element: String,
    pub layer: Option<usize>,
    /// A prefix of the SHA-256 of the tensor's values.
    pub sha256: String,
}

/// Keyed by tensor name.
pub type Digests = IndexMap<String, TensorDigest>;
