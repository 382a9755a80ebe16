//! What `explain` found: causes, experiments and a cure.

use serde::Serialize;

use crate::util::Failure;

#[derive(Clone, Serialize)]
pub struct Fix {
    /// To add to `check`.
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
    /// Against the run as it was, both warm and on the worst cases. Only a setting that passes is timed.
    pub relative_speed: Option<f64>,
    /// How much slower the third fastest pass was than the fastest.
    pub speed_spread: Option<f64>,
    /// Why some case has no numbers.
    pub problem: Option<String>,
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
    /// Spent between the first check and the confirming one.
    pub experiment_seconds: f64,
    /// From the original's, or else the reference's. Null where neither tells.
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
    Pooling,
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
    /// An experiment changed this alone, and the failure went with it.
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
    /// Its type on each side, or null where that side lacks it.
    pub was: Option<String>,
    pub is: Option<String>,
}

/// One pass, node by node. Each error is ‖difference‖ / ‖reference‖.
#[derive(Clone, Default, Serialize)]
pub struct Layers {
    pub case: String,
    pub against_original: bool,
    pub nodes: Vec<TracedNode>,
    /// Where the error first leaves the noise.
    pub first: Option<TracedNode>,
    /// Whether that error is of the arithmetic or of the weights.
    pub cause: Option<CauseKind>,
    /// The nodes before `first` that hide the drift, and so are in the fusion at fault.
    pub fused: Vec<String>,
    pub noise: f64,
    pub output_error: Option<f64>,
    /// Why it could not be traced.
    pub problem: Option<Failure>,
}

#[derive(Clone, Serialize)]
pub struct TracedNode {
    pub name: String,
    pub op: String,
    pub layer: Option<usize>,
    pub weights: Vec<String>,
    /// From float32: the original's if there is one, else that of the same weights.
    pub error: Option<f64>,
    /// From float32 on the same weights.
    pub arithmetic_error: Option<f64>,
    /// Between these weights and the original's, both at float32.
    pub weights_error: Option<f64>,
    /// Exposing it makes the drift go away.
    pub hides_drift: bool,
}

/// The drift in two parts, as the largest |dp| over the questions that were tried at float32.
#[derive(Clone, Copy, Serialize)]
pub struct Shares {
    /// From the reference to float32 on these weights.
    pub weights: f64,
    /// From there to the run.
    pub kernels: f64,
    pub questions: usize,
}
