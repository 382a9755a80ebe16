//! The answer to one question, and the reply to one request.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::case::Kind;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Answer {
    #[serde(rename = "type")]
    pub kind: Kind,
    pub probabilities: IndexMap<String, f64>,
    /// For each row, the first 16 hex digits of the SHA-256 of its token ids as little-endian 32-bit integers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub token_hashes: Vec<String>,
}

impl Answer {
    /// The first of the most probable options.
    pub fn decision(&self) -> (&str, f64) {
        let options = self.probabilities.iter().map(|(key, &p)| (key.as_str(), p));
        options.reduce(|best, next| if next.1 > best.1 { next } else { best }).unwrap_or(("", f64::NAN))
    }

    /// The decision's lead over the next option.
    pub fn margin(&self) -> f64 {
        let (decision, top) = self.decision();
        top - self.probabilities.iter().filter(|(key, _)| *key != decision).map(|(_, &p)| p).fold(0.0, f64::max)
    }

    /// The largest |dp|, where both have the same options in the same order.
    pub fn distance(&self, other: &Self) -> Option<f64> {
        let same = self.kind == other.kind && self.probabilities.keys().eq(other.probabilities.keys());
        let moves = self.probabilities.values().zip(other.probabilities.values()).map(|(a, b)| (a - b).abs());
        same.then(|| moves.max_by(f64::total_cmp))?
    }
}

/// What a target made of one request.
pub enum Reply {
    Answers(IndexMap<String, Answer>),
    Refusal(String),
    Fault(String),
}
