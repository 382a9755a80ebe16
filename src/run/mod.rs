//! A run: a target's unrounded answers, with the host, settings and evidence behind them. References are runs too.

mod answer;
mod caveat;
mod context;
mod execution;
mod facts;
mod host;
mod imports;
mod migrate;
pub mod placement;
mod read;
mod redact;
mod validity;

use std::collections::{HashMap, HashSet};
use std::str::FromStr;

pub use answer::{Agreement, CaseResult, PaddedAnswer, Refusals, Summary};
pub use caveat::{Caveat, CaveatKind, Caveats};
pub use context::{Observed, RunContext};
pub use execution::{Execution, PrefixSharing};
pub use facts::{Fact, FactKind, flatten_provenance};
pub use host::Machine;
use indexmap::IndexMap;
pub use placement::{
    CPU, Hardware, NodeGroup, NodeRoles, Placement, ProfileEvent, Role, Sighting, buffer_device, is_matmul,
    provider_device,
};
pub use read::{Contents, parse, read_run, read_saved, stream_run};
pub use redact::hidden_name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use validity::distinct_ids;

use crate::settings::{Api, Assignments, Device, Key, Precision};
use crate::task::{Answer, Case, Pieces, Preprocessing, Task, Values, length};
use crate::util::{Failure, Outcome, Table};

/// A run is written in the oldest format that can hold it, so that an older driftgate still reads it.
const NEWEST_FORMAT: u32 = 3;
pub const IMPLEMENTATION: &str = concat!("driftgate ", env!("CARGO_PKG_VERSION"));

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Run {
    /// 1 for a decision model, 3 for a redacted run whose answers name tokens, and 2 for any other.
    pub format_version: u32,
    #[serde(default, skip_serializing_if = "Task::has_questions")]
    pub task: Task,
    /// The host's name, unless `--label` gave another.
    pub label: String,
    /// The gate of `driftgate.toml` that it was made for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gate: Option<String>,
    /// The `--host` that it was made with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host_class: Option<String>,
    /// RFC 3339, UTC.
    pub checked_at: String,
    /// The version of the standard that the package declares.
    pub standard: String,
    pub package: ModelInfo,
    #[serde(default)]
    pub preprocessing: Preprocessing,
    pub runtime: Runtime,
    pub machine: Machine,
    /// Where the nodes ran. Only a local run has it.
    pub placement: Option<Placement>,
    /// Operators that `--allow-cpu-op` excused when it was made. `diff` goes by its own flags.
    pub allowed_cpu_ops: Vec<String>,
    #[serde(flatten)]
    pub caveats: Caveats,
    pub latency_ms: Latency,
    /// Why the run stopped short, if it did.
    pub error: Option<Failure>,
    /// `--fail-fast` ended it at a failing case.
    pub stopped_early: bool,
    /// The requests' text was left out.
    pub redacted: bool,
    /// Its token ids are hidden, or are to be hidden, as format 2 did it.
    #[serde(skip)]
    pub legacy_tokens: bool,
    /// `record --keep` chose its cases among this many, so they are no random sample.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept_from: Option<usize>,
    /// What `--invariance` measured.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub invariance: Vec<Effect>,
    /// A few questions of an ONNX graph that otherwise read no padding.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub padded: Vec<PaddedAnswer>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub results: Vec<CaseResult>,
    /// A classifier's or a tagger's labels, in its own order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    /// The text of each token that the answers name by its id.
    #[serde(default, skip_serializing_if = "Pieces::is_empty")]
    pub vocabulary: Pieces,
    /// `record` keeps a digest of each tensor, so that `explain` can name those that have changed.
    #[serde(default, skip_serializing_if = "Digests::is_empty")]
    pub tensors: Digests,
    /// In place of results, for another tool's report that holds none.
    #[serde(skip)]
    pub summary: Option<Summary>,
    /// How the check that wrote this file ended, if one did.
    #[serde(default, rename = "outcome", skip_serializing)]
    #[schemars(skip)]
    pub own_outcome: Option<Outcome>,
    /// A report's longest member that no run has. Unless it is named, `flatten` holds it in memory.
    #[serde(default, rename = "failures", skip_serializing)]
    #[schemars(skip)]
    pub _failures: serde::de::IgnoredAny,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ModelInfo {
    pub name: String,
    pub profile: String,
    /// The folder's name.
    pub path: String,
    /// For a model with no manifest, one digest of `files`.
    pub manifest_sha256: Option<String>,
    pub weights_sha256: Option<String>,
    pub conformance_sha256: Option<String>,
    /// The SHA-256 of each of the model's files, by its role.
    pub files: Assignments,
    /// The types of the weight matrices, such as `BF16` or `Q8_0`.
    pub weight_types: Vec<String>,
    /// For a model with no manifest: its task, pooling, length and so on.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub inferred: IndexMap<String, Inferred>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Inferred {
    pub value: String,
    /// The file or the flag that says so.
    pub from: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TargetKind {
    #[default]
    Local,
    Command,
    Url,
    /// Another tool's file of answers.
    Imported,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Runtime {
    pub implementation: String,
    pub profile: String,
    pub backend: String,
    pub target: TargetKind,
    /// For a server of any task but decisions.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api: Option<Api>,
    /// The runtime library's file, the command or the URL.
    pub address: Option<String>,
    /// For a command or a server, only its own claim.
    pub device: String,
    pub device_name: Option<String>,
    /// What is behind the device. Only a local run has it.
    pub hardware: Option<Hardware>,
    /// For `cuda:all`, how many cards the host has a run for.
    pub cards: Option<usize>,
    /// Those of `--provider-option`.
    pub provider_options: Assignments,
    pub precision: Option<Precision>,
    /// What `exact` or `float32` could not reach.
    pub partly_exact: Option<String>,
    /// The relative error of a float32 product, measured on the device before the run.
    pub probe_error: Option<f64>,
    pub threads: Option<usize>,
    /// Versions of the runtime and the driver, or what a command or a server says of itself.
    pub libraries: Assignments,
    /// Every key of `--set`, as it ran.
    pub settings: Assignments,
    /// The same, as a server would set them.
    pub server_settings: Vec<String>,
    /// Variables from the caller's environment that can change the numbers, and that the run kept.
    pub inherited: Assignments,
    /// What the worker ran. Only a local run has it.
    pub execution: Option<Execution>,
    /// The same, as text.
    pub reading: Option<String>,
    /// Rows continued from the prefixes that they share.
    pub shares_prefixes: bool,
    /// The end of what a command wrote to stderr.
    pub log: Option<String>,
    /// The decimals that the target rounds its probabilities to.
    pub decimals: Option<u8>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Latency {
    pub load: f64,
    /// Asking every case, once loaded.
    pub replay: f64,
    /// The part of `replay` spent inside the runtime's compute calls.
    pub compute: f64,
}

/// How far one way of asking moved the answers.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Effect {
    pub name: String,
    pub questions: usize,
    pub max_abs_dp: f64,
    pub flips: usize,
    /// Of a threshold.
    pub crossings: usize,
    pub unanswered: usize,
    /// The case and the question.
    pub worst: String,
    /// Why this way of asking could not have moved anything, if so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_measured: Option<String>,
}

impl ModelInfo {
    pub fn table_of_inferred(&self) -> Table {
        let rows = self.inferred.iter().map(|(name, it)| vec![name.clone(), it.value.clone(), it.from.clone()]);
        Table::new("What was inferred", &["what", "value", "from"], rows)
    }
}

impl Runtime {
    /// `None` where a server claims no device, or one that we do not know.
    pub fn device(&self) -> Option<Device> {
        self.device.parse().ok()
    }

    /// `None` where the run's engine has no such key, or the run was not local.
    pub fn setting<T: FromStr>(&self, key: Key) -> Option<T> {
        self.settings.get(key.name())?.parse().ok()
    }
}

impl Run {
    /// The same run with other results.
    pub fn with_results(&self, results: Vec<CaseResult>) -> Self {
        Self {
            label: self.label.clone(),
            gate: self.gate.clone(),
            host_class: self.host_class.clone(),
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
            invariance: self.invariance.clone(),
            padded: self.padded.clone(),
            labels: self.labels.clone(),
            vocabulary: self.vocabulary.clone(),
            tensors: self.tensors.clone(),
            summary: self.summary.clone(),
            results,
            ..*self
        }
    }

    /// Drops what only results that are gone had a use for.
    pub fn drop_unused(&mut self) {
        self.padded.retain(|padded| self.results.iter().any(|result| result.id == padded.case));
        let used: HashSet<u32> = self.answers().flat_map(|it| it.token.into_iter().chain(it.top_ids())).collect();
        self.vocabulary.retain(|id, _| used.contains(id));
    }

    pub fn by_id(&self) -> HashMap<&str, &CaseResult> {
        self.results.iter().map(|result| (result.id.as_str(), result)).collect()
    }

    fn answers(&self) -> impl Iterator<Item = &Answer> + Clone {
        self.results.iter().flat_map(|result| result.answers.values())
    }

    pub fn probabilities(&self) -> impl Iterator<Item = f64> + Clone {
        self.answers().flat_map(Answer::probabilities)
    }

    /// Whether its vectors have length 1, if it has any. Rounding to 16 bits leaves them this near.
    pub fn is_normalized(&self) -> Option<bool> {
        let vectors =
            self.answers().filter_map(|it| if let Values::Vector(vector) = &it.values { Some(vector) } else { None });
        let lengths = vectors.map(|vector| length(vector)).filter(|&length| length > 0.0);
        lengths.map(|length| (length - 1.0).abs() < 0.005).reduce(|all, next| all && next)
    }

    pub fn has_answers(&self) -> bool {
        self.answers().any(Answer::is_asked)
    }

    /// The requests to ask again.
    pub fn cases(&self) -> Result<Vec<Case>, Failure> {
        let missing = |id: &str| {
            let message = format!("case '{id}' has no request: the file was redacted, or written with --compact");
            Failure::invalid(message, "give the very requests that it was made from with --requests FILE")
        };
        self.results.iter().map(|result| result.case().ok_or_else(|| missing(&result.id))).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TensorDigest {
    #[serde(rename = "type")]
    pub element: String,
    pub layer: Option<usize>,
    /// The start of the SHA-256 of its values.
    pub sha256: String,
}

/// By each tensor's name.
pub type Digests = IndexMap<String, TensorDigest>;
