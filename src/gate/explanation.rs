//! What `explain` found: causes, experiments and a cure.

use serde::Serialize;

#[derive(Clone, Serialize)]
pub struct Cure {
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
    /// Against the run as it was, on the same cases.
    pub relative_speed: Option<f64>,
    /// Why some case has no numbers.
    pub problem: Option<String>,
}

#[derive(Clone, Default, Serialize)]
pub struct Explanation {
    /// The most important first.
    pub causes: Vec<Cause>,
    pub cure: Option<Cure>,
    pub shares: Option<Shares>,
    pub experiments: Vec<Experiment>,
    /// Spent between the first check and the confirming one.
    pub experiment_seconds: f64,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CauseKind {
    Tokens,
    Pooling,
    Calibration,
    Arithmetic,
    Weights,
    Reference,
    Noise,
    Unknown,
}

#[derive(Clone, Serialize)]
pub struct Cause {
    pub kind: CauseKind,
    pub evidence: String,
    pub next: String,
}

impl Cause {
    pub fn new(kind: CauseKind, evidence: String, next: &str) -> Self {
        Self { kind, evidence, next: next.to_owned() }
    }

    pub fn name(&self) -> String {
        serde_json::json!(self.kind).as_str().unwrap_or_default().to_owned()
    }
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
