//! The input to the runtime, and which of its outputs to return.

use serde::{Deserialize, Serialize};

use super::Pooling;
use super::numbers::top_k;
use crate::util::files;

/// One forward pass.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Sequence {
    pub ids: Vec<u32>,
    /// Empty where all are 0.
    pub type_ids: Vec<u32>,
    pub read: Read,
}

/// Which outputs to return. The worker selects them, so that little data crosses the pipe.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Read {
    /// A decision encoder's logit at each of these positions.
    Markers {
        positions: Vec<u32>,
        question_type: i64,
    },
    /// A language model's logits for these tokens, at the sequence's last position.
    Labels(Vec<u32>),
    /// The model's single output for the sequence: a classifier's logits, or a vector that the model pooled itself.
    Whole,
    /// The output at each token.
    EachToken,
    Pooled(Pooling),
    /// The top-k next tokens at each position from `first` on, as `top_k` returns them. If `stepwise`, the tokens before
    /// that are the prompt, and the rest go through the KV cache one at a time.
    Top {
        first: usize,
        stepwise: bool,
    },
}

impl Read {
    pub const EVERY_TOP: Self = Self::Top { first: 0, stepwise: false };

    /// Selects from an output that has `width` numbers for each token.
    pub fn pick(&self, output: &[f32], width: usize) -> Vec<f32> {
        match self {
            Self::Pooled(pooling) => pooling.apply(output, width),
            Self::Top { first, .. } => output.chunks(width).skip(*first).flat_map(top_k).collect(),
            _ => output.to_vec(),
        }
    }
}

impl Sequence {
    pub fn new(ids: Vec<u32>, read: Read) -> Self {
        Self { ids, type_ids: Vec::new(), read }
    }

    /// The first 64 bits of the SHA-256 of the little-endian ids: enough to tell two inputs apart.
    pub fn token_hash(&self) -> String {
        token_hash(&self.ids)
    }

    /// The position from which the tokens run one at a time, if any do.
    pub fn first_step(&self) -> Option<usize> {
        if let Read::Top { first, stepwise: true } = self.read { Some(first) } else { None }
    }

    pub fn markers(&self) -> &[u32] {
        if let Read::Markers { positions, .. } = &self.read { positions } else { &[] }
    }

    pub fn labels(&self) -> &[u32] {
        if let Read::Labels(labels) = &self.read { labels } else { &[] }
    }
}

pub fn token_hash(ids: &[u32]) -> String {
    let bytes: Vec<u8> = ids.iter().flat_map(|id| id.to_le_bytes()).collect();
    files::sha256(bytes)[..16].to_owned()
}
