//! Truncating tokens as transformers does, for every tokenizer and server.

/// How many tokens of each text of a pair fit in `room`. The longer text is truncated first.
pub fn kept_lengths([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    let (shorter, longer) = (first.min(second), first.max(second));
    let shorter = shorter.min((room / 2).max(room.saturating_sub(longer)));
    let longer = longer.min(room - shorter);
    if first > second { [longer, shorter] } else { [shorter, longer] }
}

/// Truncates ids that already have their special tokens, and keeps a closing one such as `[SEP]`.
/// `tokenize` adds the special tokens to a text or not, which shows whether the vocabulary has a closing one.
pub fn truncate<E>(
    mut ids: Vec<u32>,
    max_length: usize,
    tokenize: impl Fn(&str, bool) -> Result<Vec<u32>, E>,
) -> Result<Vec<u32>, E> {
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
    use tokenizers::{Encoding, Token, TruncationParams};

    use super::*;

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
