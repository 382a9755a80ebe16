//! How the worker really ran the sequences.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Execution {
    /// The most sequences in one batch. Stacks are not counted.
    pub largest_batch: usize,
    /// Some sequence was padded.
    pub padded: bool,
    pub fixed_shapes: bool,
    /// Sequences of one length shared a pass, and a sample of them got the same bits alone.
    pub stacked: bool,
    /// Each sequence was decoded in slices of this many tokens.
    pub slice_tokens: Option<usize>,
    pub prefixes: PrefixSharing,
}

/// Whether a sequence continued from the KV cache of the one before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PrefixSharing {
    /// A sample got the same bits from an empty cache.
    Verified,
    Unverified,
    /// It changed a logit, so the run started again without it.
    Abandoned,
    #[default]
    #[serde(other)]
    Off,
}

impl fmt::Display for Execution {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self { largest_batch: size @ 2.., padded, .. } => {
                write!(f, "{}batches of up to {size} rows", if padded { "padded " } else { "" })
            }
            Self { fixed_shapes: true, .. } => f.write_str("each row alone, padded to a fixed shape"),
            Self { stacked: true, .. } => {
                f.write_str("short rows of one length together, with the same bits as one of each length read alone")
            }
            Self { slice_tokens: Some(tokens), .. } => write!(f, "each row alone, {tokens} tokens at a time"),
            Self { prefixes, .. } => f.write_str(match prefixes {
                PrefixSharing::Verified => "shared prefixes, with the same bits as a spread of rows read alone",
                PrefixSharing::Unverified => "shared prefixes, unguarded",
                PrefixSharing::Abandoned => "each row alone, since sharing prefixes changed a logit",
                PrefixSharing::Off => "each row alone",
            }),
        }
    }
}
