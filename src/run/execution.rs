//! How the worker really ran the sequences.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::util::{count, is_zero};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Execution {
    /// The largest number of sequences in one batch, not counting `stacked` ones.
    pub largest_batch: usize,
    /// At least one sequence was padded.
    pub padded: bool,
    pub fixed_shapes: bool,
    /// Sequences of equal length shared a forward pass, and a sample was bit-identical when run unbatched.
    pub stacked: bool,
    /// Each sequence was decoded in chunks of this many tokens.
    pub slice_tokens: Option<usize>,
    pub prefixes: PrefixSharing,
    /// How many tokens ran one at a time, through the KV cache.
    #[serde(skip_serializing_if = "is_zero")]
    pub cached_steps: usize,
}

/// Whether a sequence continued from the KV cache of the one before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PrefixSharing {
    /// A sample was bit-identical when run from an empty KV cache.
    Verified,
    Unverified,
    /// Sharing changed a logit, so the run restarted without it.
    Abandoned,
    #[default]
    #[serde(other)]
    Off,
}

impl fmt::Display for Execution {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self { cached_steps: steps @ 1.., .. } => write!(f, "{} through the KV cache", count(steps, "step")),
            Self { largest_batch: size @ 2.., padded, .. } => {
                write!(f, "{}batches of up to {size} sequences", if padded { "padded " } else { "" })
            }
            Self { fixed_shapes: true, .. } => f.write_str("one sequence at a time, padded to a fixed shape"),
            Self { stacked: true, .. } => {
                f.write_str("short sequences batched by length (one per length was bit-identical unbatched)")
            }
            Self { slice_tokens: Some(tokens), .. } => write!(f, "one sequence at a time, in {tokens}-token chunks"),
            Self { prefixes, .. } => f.write_str(match prefixes {
                PrefixSharing::Verified => "shared prefixes (a sample was bit-identical without sharing)",
                PrefixSharing::Unverified => "shared prefixes (not verified)",
                PrefixSharing::Abandoned => "one sequence at a time, since sharing prefixes changed a logit",
                PrefixSharing::Off => "one sequence at a time",
            }),
        }
    }
}
