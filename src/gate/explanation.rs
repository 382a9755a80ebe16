//! What `explain` found: causes, experiments and a fix.

use serde::Serialize;

use crate::run::PathName;
use crate::util::Failure;

#[derive(Clone, Serialize)]
pub struct Fix {
    /// The arguments to add to `check`.
    pub args: Vec<String>,
    pub server_settings: Vec<String>,
    pub max_abs_dp: f64,
}

#[derive(Clone, Serialize)]
pub struct Experiment {
    pub args: Vec<String>,
    pub questions: usize,
    pub all_cases: bool,
    pub passed: bool,
    pub max_abs_dp: f64,
    pub flips: usize,
    /// Speed relative to the original settings, both warmed up, on the worst cases. Only passing settings are timed.
    pub relative_speed: Option<f64>,
    /// How much slower the third fastest timing was than the fastest.
    pub speed_spread: Option<f64>,
    /// Why a case produced no output, if that happened.
    pub problem: Option<String>,
    /// For a trial that is run here to reproduce a server: its mean error against the server's answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_against_server: Option<f64>,
}

#[derive(Clone, Default, Serialize)]
pub struct Explanation {
    /// The most important first.
    pub causes: Vec<Cause>,
    pub ruled_out: Vec<RuledOut>,
    #[serde(rename = "cure")]
    pub fix: Option<Fix>,
    pub shares: Option<Shares>,
    pub experiments: Vec<Experiment>,
    /// The time between the first check and the one that confirms the fix.
    pub experiment_seconds: f64,
    /// The tensors that differ from the original model's, or else from the reference's. Null if neither is known.
    pub changed_tensors: Option<Vec<ChangedTensor>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layers: Option<Layers>,
}

#[derive(Clone, Copy, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "kebab-case")]
pub enum CauseKind {
    Loading,
    Tokens,
    Template,
    Context,
    Sampler,
    /// The type of a server's KV cache.
    Cache,
    Rope,
    Pooling,
    Path,
    Calibration,
    Arithmetic,
    Weights,
    Reference,
    Noise,
    Unknown,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Certainty {
    /// An experiment changed only this, and the failure went away, or appeared here as it does on the server.
    Confirmed,
    /// A difference was measured, and no experiment could undo it.
    Likely,
    /// Only the pattern of the failures points to it.
    Suspected,
}

#[derive(Clone, Serialize)]
pub struct Cause {
    pub kind: CauseKind,
    pub certainty: Certainty,
    pub evidence: String,
    pub next: String,
}

impl Cause {
    pub fn new(kind: CauseKind, evidence: String, next: &str) -> Self {
        let certainty = if kind == CauseKind::Unknown { Certainty::Suspected } else { Certainty::Likely };
        Self { kind, certainty, evidence, next: next.to_owned() }
    }

    pub fn confirmed(self) -> Self {
        Self { certainty: Certainty::Confirmed, ..self }
    }

    pub fn suspected(self) -> Self {
        Self { certainty: Certainty::Suspected, ..self }
    }
}

#[derive(Clone, Serialize)]
pub struct RuledOut {
    pub kind: CauseKind,
    pub evidence: String,
}

#[derive(Clone, Serialize)]
pub struct ChangedTensor {
    pub name: String,
    pub layer: Option<usize>,
    /// The tensor's type before and after, or null on the side where it is missing.
    pub was: Option<String>,
    pub is: Option<String>,
}

/// One forward pass, traced node by node. Each error is ‖difference‖ / ‖reference‖.
#[derive(Clone, Default, Serialize)]
pub struct Layers {
    pub case: String,
    /// The execution path that was traced, if the case passes alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<PathName>,
    /// The token position of the decode step that was traced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub position: Option<usize>,
    pub against_original: bool,
    /// The pass is long, so `nodes` has only those that use weights or make an output, and those that feed `first`.
    #[serde(rename = "partial", skip_serializing_if = "std::ops::Not::not")]
    pub is_partial: bool,
    pub nodes: Vec<TracedNode>,
    /// The first node whose error is above the noise.
    pub first: Option<TracedNode>,
    /// Whether that error comes from the arithmetic or from the weights.
    pub cause: Option<CauseKind>,
    /// The nodes before `first` that hide the drift when exposed, and so are part of the faulty fusion.
    pub fused: Vec<String>,
    pub noise: f64,
    pub output_error: Option<f64>,
    /// Why the trace failed.
    pub problem: Option<Failure>,
}

#[derive(Clone, Serialize)]
pub struct TracedNode {
    pub name: String,
    pub op: String,
    pub layer: Option<usize>,
    pub weights: Vec<String>,
    /// The error against float32: on the original's weights if there is an original, or else on the same weights.
    pub error: Option<f64>,
    /// The error against float32 on the same weights.
    pub arithmetic_error: Option<f64>,
    /// The error between these weights and the original's, both at float32.
    pub weights_error: Option<f64>,
    /// Whether exposing this node's output makes the drift go away.
    pub hides_drift: bool,
}

/// The drift split into two parts, each the max drift over the answers that were rerun at float32.
#[derive(Clone, Copy, Serialize)]
pub struct Shares {
    /// The drift from the reference to a float32 run on these weights.
    pub weights: f64,
    /// The drift from that float32 run to the run being explained.
    pub kernels: f64,
    pub questions: usize,
}
