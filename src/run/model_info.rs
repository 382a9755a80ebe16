//! What a run says of the model that it ran: its files, and how it was configured.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::settings::Assignments;
use crate::task::arrays::Interface;
use crate::util::Table;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ModelInfo {
    pub name: String,
    pub profile: String,
    /// The folder's name.
    pub path: String,
    /// The model's id on the Hugging Face hub, with its commit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hub: Option<String>,
    /// The hash of the manifest or, if there is none, a combined hash of `files`.
    pub manifest_sha256: Option<String>,
    pub weights_sha256: Option<String>,
    /// The weights are a PyTorch checkpoint.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_checkpoint: bool,
    /// The graph computes a scale for its activations from each batch.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub quantizes_activations: bool,
    pub conformance_sha256: Option<String>,
    /// The SHA-256 of each of the model's files, by its role.
    pub files: Assignments,
    /// The name of each file of a Hugging Face folder or GGUF, by its role.
    #[serde(skip_serializing_if = "Assignments::is_empty")]
    pub file_names: Assignments,
    /// An ONNX graph's outputs, other than its KV cache.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub outputs: IndexMap<String, OutputRole>,
    /// For the task `tensors`, the graph's inputs and outputs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interface: Option<Interface>,
    /// The types of the weight matrices, such as `BF16` or `Q8_0`.
    pub weight_types: Vec<String>,
    /// The size of a GGUF's tensors, if it is a single file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight_bytes: Option<u64>,
    /// The task, pooling, max length and so on, as detected from a Hugging Face folder or GGUF file.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub inferred: IndexMap<String, Inferred>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Inferred {
    pub value: String,
    /// The file or flag that the value came from.
    pub from: String,
    /// What the model's own files say, if a flag contradicts them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overrides: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OutputRole {
    /// The graph's own form of the answer, such as its pooled embedding.
    Answer,
    /// The answers come from this output.
    Main,
    #[serde(other)]
    Other,
}

impl ModelInfo {
    /// Earlier releases did not read these files. They stay out of the digest, so that `--expect-sha256` still holds.
    pub fn is_in_digest(role: &str) -> bool {
        !["special tokens", "added tokens", "older transformer config", "decoder with past"]
            .iter()
            .any(|it| role.starts_with(it))
    }

    pub fn contradictions(&self) -> impl Iterator<Item = String> {
        self.inferred
            .values()
            .filter_map(|it| Some(format!("{} {} overrides {}", it.from, it.value, it.overrides.as_ref()?)))
    }

    pub fn table_of_inferred(&self) -> Table {
        let rows = self.inferred.iter().map(|(name, it)| vec![name.clone(), it.value.clone(), it.from.clone()]);
        Table::new("Detected configuration", &["setting", "value", "source"], rows)
    }
}
