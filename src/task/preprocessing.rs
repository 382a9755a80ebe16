//! The settings for preprocessing a text and postprocessing the model's output, with the source of each.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Pooling;
use crate::settings::Assignments;

/// Saved in the run, and used by every runner. A field is absent if it does not apply or is not specified anywhere.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Preprocessing {
    /// In tokens. Longer texts are truncated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_length: Option<Sourced<usize>>,
    /// Absent if the graph or the server does the pooling.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pooling: Option<Sourced<Pooling>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub normalize: Option<Sourced<bool>>,
    /// The prefix that sentence-transformers adds to every text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt: Option<Sourced<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lower_case: Option<Sourced<bool>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chat_template_sha256: Option<Sourced<String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Sourced<T> {
    pub value: T,
    pub source: Source,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Flag,
    /// The model's own files.
    Model,
    Reference,
    /// Reported by a command.
    Claim,
    Default,
    /// Written by another release.
    #[serde(other)]
    Unknown,
}

impl Source {
    pub fn gave<T>(self, value: Option<T>) -> Option<Sourced<T>> {
        value.map(|value| Sourced { value, source: self })
    }
}

pub fn value_of<T: Clone>(part: &Option<Sourced<T>>) -> Option<T> {
    part.as_ref().map(|part| part.value.clone())
}

impl Preprocessing {
    /// Reads the settings from the provenance that a command reports.
    pub fn claimed(provenance: &Assignments) -> Self {
        let max_length = provenance.get("max length").and_then(|length| length.parse().ok());
        Self { max_length: Source::Claim.gave(max_length), ..Self::default() }
    }
}
