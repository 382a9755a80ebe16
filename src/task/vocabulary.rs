//! Turning a request's text into tokens, whether a tokenizer.json or a GGUF's own vocabulary does it.

use serde::{Deserialize, Serialize};

use super::definition::NO_TOKENS;
use super::row::{Read, Row};
use crate::case::Refusal;
use crate::failure::Result;

#[derive(Clone, Serialize, Deserialize)]
pub enum Text {
    /// The model's special tokens go around it.
    Single(String),
    Pair(String, String),
    /// A chat template has written the special tokens already.
    Prompt(String),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Encoded {
    pub ids: Vec<u32>,
    /// Which text of a pair each token is of. Empty for a model that is not told.
    pub type_ids: Vec<u32>,
}

pub trait Vocabulary: Sync {
    /// Cut to the model's length.
    fn encode(&self, text: Text) -> Result<Encoded>;
    /// The text of each token, with the space before it.
    fn pieces(&self, ids: &[u32]) -> Result<Vec<String>>;
}

impl Encoded {
    pub(super) fn into_row(self, read: Read) -> std::result::Result<Row, Refusal> {
        let Self { ids, type_ids } = self;
        if ids.is_empty() { Err(Refusal(NO_TOKENS.into())) } else { Ok(Row { ids, type_ids, read }) }
    }
}
