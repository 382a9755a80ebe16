//! What a report of `noulxp check` says of itself. It holds no answers, so this is all that can be judged.

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Agreement {
    pub agree: usize,
    pub total: usize,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Refusals {
    pub expected: usize,
    pub matched: usize,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Summary {
    pub tolerance: Value,
    pub cases: usize,
    pub cases_passed: usize,
    pub questions: usize,
    pub max_abs_dp: f64,
    #[serde(default)]
    pub mean_abs_dp: f64,
    pub argmax_agreement: Agreement,
    pub errors: Refusals,
    pub passed: bool,
    #[serde(default)]
    pub failures: Vec<Value>,
    #[serde(default)]
    pub package_problems: Vec<String>,
}
