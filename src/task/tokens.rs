//! The package's tokenizer, with no padding, truncation or special tokens of its own (SPEC.md 5.1).

use std::str::FromStr;

use tokenizers::{Encoding, Tokenizer};

use crate::util::{Failure, Result};

fn malformed(message: String) -> Failure {
    Failure::invalid(message, "use the tokenizer.json that belongs to this model, and keep a manifest's sha256 in step")
}

pub(super) fn failed(error: tokenizers::Error) -> Failure {
    malformed(format!("the tokenizer failed: {error}"))
}

pub struct Tokens(pub(super) Tokenizer);

impl Tokens {
    pub fn parse(json: &str) -> Result<Self> {
        // The library panics on some malformed members.
        let parsed =
            std::panic::catch_unwind(|| Tokenizer::from_str(json)).unwrap_or(Err("a member is corrupt".into()));
        let mut tokenizer = parsed.map_err(|error| malformed(format!("not a tokenizer: {error}")))?;
        // Saved tokenizers often carry both settings, which would silently change every row.
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| malformed(error.to_string()))?;
        Ok(Self(tokenizer))
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.0.encode_fast(text, false).map_err(failed)?.get_ids().to_vec())
    }

    /// The first `most` tokens of `text`.
    pub fn encode_start(&self, text: &str, most: usize) -> Result<Vec<u32>> {
        Ok(self.encode_enough(text, most)?.get_ids().iter().copied().take(most).collect())
    }

    /// A tokenizer takes over 100 bytes of memory for each byte that it reads, so this reads only as far as gives a
    /// wide margin of tokens past the first `most`.
    pub(super) fn encode_enough(&self, text: &str, most: usize) -> Result<Encoding> {
        const MARGIN: usize = 4096;
        let mut bytes = most.saturating_add(MARGIN).saturating_mul(8);
        loop {
            let encoding = self.0.encode_fast(&text[..text.floor_char_boundary(bytes)], false).map_err(failed)?;
            if bytes >= text.len() || encoding.len() > most + MARGIN {
                return Ok(encoding);
            }
            bytes *= 2;
        }
    }

    pub fn token(&self, id: u32) -> Option<String> {
        self.0.id_to_token(id)
    }

    pub(super) fn id(&self, token: &str) -> Result<u32> {
        self.0.token_to_id(token).ok_or_else(|| malformed(format!("the tokenizer has no token '{token}'")))
    }

    /// The one token of each label; no two may share it.
    pub(super) fn label_ids(&self, labels: &[String]) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        for label in labels {
            match self.encode(label)?[..] {
                [id] if !ids.contains(&id) => ids.push(id),
                [_] => return Err(malformed(format!("label '{label}' has the same token as another label"))),
                _ => return Err(malformed(format!("label '{label}' is not one token of the tokenizer"))),
            }
        }
        Ok(ids)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_start_of_a_long_text_has_the_tokens_that_the_whole_has() {
        let tokens = Tokens::parse(include_str!("../../packages/triage-encoder/tokenizer.json")).unwrap();
        for unit in ["I was charged twice. ", "नमस्ते", "a", " "] {
            let text = unit.repeat(200_000 / unit.len());
            assert_eq!(tokens.encode_start(&text, 512).unwrap(), tokens.encode(&text).unwrap()[..512], "{unit}");
        }
    }
}
