//! What the runtime is asked to compute.

use serde::{Deserialize, Serialize};

use crate::files;

/// One forward pass.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Row {
    pub ids: Vec<u32>,
    /// Where to read logits: an encoder's marker positions, or a language model's label tokens.
    pub reads: Vec<u32>,
    /// An encoder's `question_type` input.
    pub question_type: i64,
}

impl Row {
    /// The first 64 bits of the SHA-256 of the little-endian ids: enough to tell two inputs apart.
    pub fn token_hash(&self) -> String {
        let bytes: Vec<u8> = self.ids.iter().flat_map(|id| id.to_le_bytes()).collect();
        files::sha256(bytes)[..16].to_owned()
    }
}
