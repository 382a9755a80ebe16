//! A folder's tokenizer.json, adding special tokens and cutting text as transformers does.

use tokenizers::{EncodeInput, Encoding, PostProcessor, Tokenizer, TruncationDirection};

use super::tokens::{Tokens, failed};
use super::truncation::kept_lengths;
use super::vocabulary::{Encoded, Text, Vocabulary};
use crate::util::{Failure, Result};

pub struct TextTokenizer {
    /// It cuts nothing, so that it can tell how much of a long text matters.
    whole: Tokens,
    max_length: usize,
    direction: TruncationDirection,
    gives_types: bool,
}

impl TextTokenizer {
    pub fn new(whole: Tokens, max_length: usize, keeps_end: bool, gives_types: bool) -> Result<Self> {
        let direction = if keeps_end { TruncationDirection::Left } else { TruncationDirection::Right };
        let tokenizer = Self { whole, max_length, direction, gives_types };
        if max_length < tokenizer.special_tokens(true) + 2 {
            let message = format!("a length of {max_length} leaves no room for text beside the special tokens");
            return Err(Failure::invalid(message, "give a greater --max-length"));
        }
        Ok(tokenizer)
    }

    fn inner(&self) -> &Tokenizer {
        &self.whole.0
    }

    fn special_tokens(&self, of_pair: bool) -> usize {
        self.inner().get_post_processor().map_or(0, |processor| processor.added_tokens(of_pair))
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.inner().token_to_id(token)
    }

    pub fn size(&self) -> usize {
        self.inner().get_vocab_size(true)
    }
}

impl Vocabulary for TextTokenizer {
    fn encode(&self, text: Text) -> Result<Encoded> {
        let (first, second, special) = match &text {
            Text::Single(text) => (text, None, true),
            Text::Pair(first, second) => (first, Some(second), true),
            Text::Prompt(text) => (text, None, false),
        };
        let split = |text: &str, type_id: u32| {
            let mut encoding = match self.direction {
                TruncationDirection::Right => self.whole.encode_enough(text, self.max_length)?,
                TruncationDirection::Left => {
                    self.inner().encode_fast(EncodeInput::from(text), false).map_err(failed)?
                }
            };
            encoding.set_type_ids(vec![type_id; encoding.len()]);
            Ok::<_, Failure>(encoding)
        };
        let room = self.max_length - if special { self.special_tokens(second.is_some()) } else { 0 };
        let (mut first, mut second) = (split(first, 0)?, second.map(|text| split(text, 1)).transpose()?);
        let kept = kept_lengths([first.len(), second.as_ref().map_or(0, Encoding::len)], room);
        for (encoding, kept) in [&mut first].into_iter().chain(&mut second).zip(kept) {
            encoding.truncate(kept, 0, self.direction);
            // The rest is kept as overflow, and a pair would get every combination of it.
            encoding.take_overflowing();
        }
        let encoding = self.inner().post_process(first, second, special).map_err(failed)?;
        let type_ids = if self.gives_types { encoding.get_type_ids().to_vec() } else { Vec::new() };
        Ok(Encoded { ids: encoding.get_ids().to_vec(), type_ids })
    }

    /// A decoder drops the space before a text's first token, so each is decoded behind another.
    fn pieces(&self, ids: &[u32]) -> Result<Vec<String>> {
        let (before, decode) = (self.whole.encode("a")?, |ids: &[u32]| self.inner().decode(ids, false).map_err(failed));
        let start = decode(&before)?;
        let piece = |&id: &u32| {
            let text = decode(&[&before[..], &[id]].concat())?;
            Ok(text.strip_prefix(&start).unwrap_or(&text).to_owned())
        };
        ids.iter().map(piece).collect()
    }
}
