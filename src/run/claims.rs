//! What a server says about itself, where that can contradict a reference.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::settings::Assignments;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ServerClaims {
    /// In tokens, for each sequence.
    pub context: Option<usize>,
    /// The size of all tensors, and how many numbers they hold.
    pub weight_bytes: Option<u64>,
    pub parameters: Option<u64>,
    /// The types of the weight matrices.
    pub weight_types: Vec<String>,
    /// The values in its GGUF's header.
    pub attributes: Assignments,
    /// What its chat template makes of one fixed message.
    pub chat_prompt: Option<String>,
}

impl ServerClaims {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
