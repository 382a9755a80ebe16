//! Loading and using a tokenizer.json.

use std::collections::HashMap;
use std::str::FromStr;

use serde_json::{Value, json};
use tokenizers::normalizers::Lowercase;
use tokenizers::{
    AddedToken, Encoding, ModelWrapper, PaddingDirection, PostProcessor, Tokenizer, TruncationDirection, normalizers,
};

use super::{Encoded, Text, Vocabulary, kept_lengths};
use crate::util::{Failure, Result, private};

fn malformed(message: String) -> Failure {
    Failure::invalid(message, "use this model's own tokenizer.json, and update its sha256 in the manifest, if any")
}

fn failed(error: tokenizers::Error) -> Failure {
    malformed(format!("the tokenizer failed: {}", private(error)))
}

/// Applies no padding, truncation or special tokens (section 5.1 of the NoulXP specification).
pub struct Tokens {
    tokenizer: Tokenizer,
    /// What the file asked for. transformers takes it as its default.
    pub truncates_left: bool,
    pub pads_left: bool,
}

/// The parts of a tokenizer.json that other files may contradict.
pub struct TokenizerShape {
    pub normalizer: Value,
    pub pre_tokenizer: Value,
    /// The special tokens that go before and after a text.
    pub opening: Option<String>,
    pub closing: Option<String>,
    /// WordPiece only.
    pub unknown: Option<String>,
}

impl Tokens {
    pub fn parse(json: &str) -> Result<Self> {
        // The library panics on some malformed fields.
        let parsed = std::panic::catch_unwind(|| Tokenizer::from_str(json)).unwrap_or(Err("a field is corrupt".into()));
        let mut tokenizer = parsed.map_err(|error| malformed(format!("not a valid tokenizer: {error}")))?;
        let truncates_left = tokenizer.get_truncation().is_some_and(|it| it.direction == TruncationDirection::Left);
        let pads_left = tokenizer.get_padding().is_some_and(|it| matches!(it.direction, PaddingDirection::Left));
        // Saved tokenizers often enable padding and truncation, which would silently change every sequence.
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| malformed(error.to_string()))?;
        Ok(Self { tokenizer, truncates_left, pads_left })
    }

    pub fn shape(&self) -> Result<TokenizerShape> {
        let (plain, whole) = (self.encode("a")?, self.tokenizer.encode_fast("a", true).map_err(failed)?);
        let added = |id: Option<&u32>, plain: Option<&u32>| self.token(*id.filter(|_| id != plain)?);
        let unknown = if let ModelWrapper::WordPiece(model) = self.tokenizer.get_model() {
            Some(model.unk_token.clone())
        } else {
            None
        };
        Ok(TokenizerShape {
            normalizer: json!(self.tokenizer.get_normalizer()),
            pre_tokenizer: json!(self.tokenizer.get_pre_tokenizer()),
            opening: added(whole.get_ids().first(), plain.first()),
            closing: added(whole.get_ids().last(), plain.last()),
            unknown,
        })
    }

    /// The tokens that are matched before the text is split, by their text.
    pub fn added(&self) -> HashMap<String, AddedToken> {
        self.tokenizer.get_added_tokens_decoder().into_iter().map(|(_, token)| (token.content.clone(), token)).collect()
    }

    pub fn add(&mut self, tokens: Vec<AddedToken>) -> Result<()> {
        if tokens.is_empty() {
            return Ok(());
        }
        self.tokenizer.add_tokens(tokens).map(drop).map_err(failed)
    }

    /// As sentence-transformers does it, which leaves the special tokens in a text as they are.
    pub fn lower_case(&mut self) -> Result<()> {
        let steps = [Lowercase.into()].into_iter().chain(self.tokenizer.get_normalizer().cloned());
        self.tokenizer.with_normalizer(Some(normalizers::Sequence::new(steps.collect()))).map(drop).map_err(failed)
    }

    /// Whether a special token's text, inside a request, is tokenized like any other text.
    pub fn split_special_tokens(&mut self, split: bool) {
        self.tokenizer.set_encode_special_tokens(split);
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode_fast(text, false).map_err(failed)?.get_ids().to_vec())
    }

    /// The first `most` tokens of `text`.
    pub fn encode_start(&self, text: &str, most: usize) -> Result<Vec<u32>> {
        Ok(self.encode_enough(text, most)?.get_ids().iter().copied().take(most).collect())
    }

    /// Tokenizing takes over 100 bytes of memory per byte of text, so this stops once it is a wide margin past the
    /// first `most` tokens.
    fn encode_enough(&self, text: &str, most: usize) -> Result<Encoding> {
        const MARGIN: usize = 4096;
        let mut bytes = most.saturating_add(MARGIN).saturating_mul(8);
        loop {
            let encoding =
                self.tokenizer.encode_fast(&text[..text.floor_char_boundary(bytes)], false).map_err(failed)?;
            if bytes >= text.len() || encoding.len() > most + MARGIN {
                return Ok(encoding);
            }
            bytes *= 2;
        }
    }

    pub fn token(&self, id: u32) -> Option<String> {
        self.tokenizer.id_to_token(id)
    }

    pub(super) fn id(&self, token: &str) -> Result<u32> {
        self.tokenizer.token_to_id(token).ok_or_else(|| malformed(format!("the tokenizer has no token '{token}'")))
    }

    /// The token id of each label. Each label must be a single, distinct token.
    pub(super) fn label_ids(&self, labels: &[String]) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        for label in labels {
            match self.encode(label)?[..] {
                [id] if !ids.contains(&id) => ids.push(id),
                [_] => return Err(malformed(format!("label '{label}' has the same token as another label"))),
                _ => return Err(malformed(format!("label '{label}' is not a single token"))),
            }
        }
        Ok(ids)
    }
}

/// Adds special tokens and truncates as transformers does.
pub struct TextTokenizer {
    /// Does not truncate, so that it can find how much of a long text is needed.
    tokens: Tokens,
    max_length: usize,
    direction: TruncationDirection,
    has_type_ids: bool,
    pub pads_left: bool,
}

impl TextTokenizer {
    pub fn new(tokens: Tokens, max_length: usize, keeps_end: bool, has_type_ids: bool) -> Result<Self> {
        let direction = if keeps_end { TruncationDirection::Left } else { TruncationDirection::Right };
        let tokenizer = Self { pads_left: tokens.pads_left, tokens, max_length, direction, has_type_ids };
        if max_length < tokenizer.special_tokens(true) + 2 {
            let message = format!("a max length of {max_length} leaves no room for text after the special tokens");
            return Err(Failure::invalid(message, "increase --max-length"));
        }
        Ok(tokenizer)
    }

    fn special_tokens(&self, is_pair: bool) -> usize {
        self.tokens.tokenizer.get_post_processor().map_or(0, |processor| processor.added_tokens(is_pair))
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.tokens.tokenizer.token_to_id(token)
    }

    pub fn size(&self) -> usize {
        self.tokens.tokenizer.get_vocab_size(true)
    }
}

impl Vocabulary for TextTokenizer {
    fn encode(&self, text: Text) -> Result<Encoded> {
        let (first, second, special) = match &text {
            Text::Single(text) => (text, None, true),
            Text::Pair(first, second) => (first, Some(second), true),
            Text::Prompt(text) | Text::ServedPrompt(text) => (text, None, false),
            Text::Templated { .. } => unreachable!("only a GGUF has a rerank template"),
        };
        let tokenize = |text: &str, type_id: u32| {
            let mut encoding = match self.direction {
                TruncationDirection::Right => self.tokens.encode_enough(text, self.max_length)?,
                TruncationDirection::Left => self.tokens.tokenizer.encode_fast(text, false).map_err(failed)?,
            };
            encoding.set_type_ids(vec![type_id; encoding.len()]);
            Ok::<_, Failure>(encoding)
        };
        let room = self.max_length - if special { self.special_tokens(second.is_some()) } else { 0 };
        let (mut first, mut second) = (tokenize(first, 0)?, second.map(|text| tokenize(text, 1)).transpose()?);
        let kept = kept_lengths([first.len(), second.as_ref().map_or(0, Encoding::len)], room);
        for (encoding, kept) in [&mut first].into_iter().chain(&mut second).zip(kept) {
            encoding.truncate(kept, 0, self.direction);
            // The rest is kept as overflow, and a pair would get every combination of it.
            encoding.take_overflowing();
        }
        let encoding = self.tokens.tokenizer.post_process(first, second, special).map_err(failed)?;
        let type_ids = if self.has_type_ids { encoding.get_type_ids().to_vec() } else { Vec::new() };
        Ok(Encoded { ids: encoding.get_ids().to_vec(), type_ids })
    }

    /// Detokenizing drops the space before a text's first token, so each token is decoded after another one.
    fn pieces(&self, ids: &[u32]) -> Result<Vec<String>> {
        let (before, decode) =
            (self.tokens.encode("a")?, |ids: &[u32]| self.tokens.tokenizer.decode(ids, false).map_err(failed));
        let start = decode(&before)?;
        let piece = |&id: &u32| {
            let text = decode(&[&before[..], &[id]].concat())?;
            Ok(text.strip_prefix(&start).unwrap_or(&text).to_owned())
        };
        ids.iter().map(piece).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokenizing_the_start_of_a_long_text_matches_tokenizing_all_of_it() {
        let tokens = Tokens::parse(include_str!("../../packages/triage-encoder/tokenizer.json")).unwrap();
        for unit in ["I was charged twice. ", "नमस्ते", "a", " "] {
            let text = unit.repeat(200_000 / unit.len());
            assert_eq!(tokens.encode_start(&text, 512).unwrap(), tokens.encode(&text).unwrap()[..512], "{unit}");
        }
    }
}
