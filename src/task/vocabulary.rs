//! Tokenization, by either a tokenizer.json or a GGUF vocabulary, and truncation that matches transformers.

use serde::{Deserialize, Serialize};

use super::{Read, Refusal, Sequence};
use crate::util::Result;

#[derive(Clone, Serialize, Deserialize)]
pub enum Text {
    /// The model's special tokens go around it.
    Single(String),
    Pair(String, String),
    /// A pair inside a GGUF's rerank template, which has the special tokens.
    Templated {
        template: String,
        query: String,
        document: String,
    },
    /// A chat template has written the special tokens already.
    Prompt(String),
    /// The same, but llama-server adds the BOS token if the template left it out.
    ServedPrompt(String),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Encoded {
    pub ids: Vec<u32>,
    /// Which text of a pair each token belongs to. Empty if the model takes no token type ids.
    pub type_ids: Vec<u32>,
}

pub trait Vocabulary: Sync {
    /// Tokenizes the text and truncates it to the model's max length.
    fn encode(&self, text: Text) -> Result<Encoded>;
    /// The text of each token, including its leading space.
    fn pieces(&self, ids: &[u32]) -> Result<Vec<String>>;
}

impl Encoded {
    pub(super) fn into_sequence(self, read: Read) -> std::result::Result<Sequence, Refusal> {
        let Self { ids, type_ids } = self;
        if ids.is_empty() { Err(Refusal(NO_TOKENS.into())) } else { Ok(Sequence { ids, type_ids, read }) }
    }
}

/// A token's bytes as text. A byte of an incomplete character is written as `<0xE4>`.
pub fn piece_text(bytes: &[u8]) -> String {
    let stray = |byte: &u8| format!("<0x{byte:02X}>");
    let chunks = bytes.utf8_chunks();
    chunks.map(|chunk| chunk.valid().to_owned() + &String::from_iter(chunk.invalid().iter().map(stray))).collect()
}

pub fn piece_bytes(piece: &str) -> Vec<u8> {
    let mut parts = piece.split("<0x");
    let mut bytes = parts.next().unwrap_or_default().as_bytes().to_vec();
    for part in parts {
        match part.split_once('>').and_then(|(digits, rest)| Some((u8::from_str_radix(digits, 16).ok()?, rest))) {
            Some((byte, rest)) => bytes.extend([byte].into_iter().chain(rest.bytes())),
            None => bytes.extend(format!("<0x{part}").bytes()),
        }
    }
    bytes
}

/// Whether a token's text is like that of a special token, such as `</s>`, `<|im_end|>` or `[EOS]`.
pub fn looks_special(piece: &str) -> bool {
    piece.len() > 2 && piece.starts_with(['<', '[']) && piece.ends_with(['>', ']'])
}

/// No model can run on zero tokens. All runners give this same refusal.
pub const NO_TOKENS: &str = "the text has no tokens";

/// How many tokens of each text of a pair fit in `room`. The longer text is truncated first.
pub fn kept_lengths([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    let (shorter, longer) = (first.min(second), first.max(second));
    let shorter = shorter.min((room / 2).max(room.saturating_sub(longer)));
    let longer = longer.min(room - shorter);
    if first > second { [longer, shorter] } else { [shorter, longer] }
}

/// Truncates ids that already include special tokens, keeping a closing token such as `[SEP]`. To find out whether the
/// vocabulary has one, `tokenize` is called with and without special tokens.
pub fn truncate<E>(
    mut ids: Vec<u32>,
    max_length: usize,
    tokenize: impl Fn(&str, bool) -> std::result::Result<Vec<u32>, E>,
) -> std::result::Result<Vec<u32>, E> {
    if ids.len() > max_length {
        let (with_special, plain) = (tokenize("a", true)?.pop(), tokenize("a", false)?.pop());
        let closing = with_special.filter(|last| Some(*last) != plain && ids.last() == Some(last));
        ids.truncate(max_length.saturating_sub(closing.iter().len()));
        ids.extend(closing);
    }
    Ok(ids)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_of_a_character_join_again() {
        let (start, end) = " <0x 天".as_bytes().split_at(7);
        assert_eq!([start, end].map(piece_text), [" <0x <0xE5><0xA4>", "<0xA9>"]);
        assert_eq!([start, end].map(|part| piece_bytes(&piece_text(part))), [start, end]);
    }

    use tokenizers::{Encoding, Token, TruncationParams};

    #[test]
    fn pairs_are_truncated_as_the_tokenizers_library_truncates_them() {
        let encoding = |length| Encoding::from_tokens(vec![Token::new(0, String::new(), (0, 0)); length], 0);
        for (first, second, room) in (0..1000).map(|it| (it / 100, it / 10 % 10, it % 10 + 2)) {
            let limit = TruncationParams { max_length: room, ..Default::default() };
            let kept = tokenizers::truncate_encodings(encoding(first), Some(encoding(second)), &limit).unwrap();
            assert_eq!(kept_lengths([first, second], room), [kept.0.len(), kept.1.unwrap().len()]);
        }
    }

    #[test]
    fn a_closing_token_stays_only_where_the_vocabulary_adds_one() {
        for (with_special, kept) in [(vec![1, 5, 2], [1, 7, 2]), (vec![1, 5], [1, 7, 8])] {
            let tokenize = |_: &str, special| Ok::<_, ()>(if special { with_special.clone() } else { vec![5] });
            assert_eq!(truncate(vec![1, 7, 8, 9, 2], 3, tokenize).unwrap(), kept);
        }
    }
}
