//! `embed`: a text or an image becomes one vector.

use serde_json::Value;

use super::answer::{Answer, Answers, Reply, Values};
use super::definition::{Definition, Output, TextModel, USUAL, not_numbers, read_numbers, read_tokens, text_of};
use super::numbers::{finite, length};
use super::plan::Plan;
use super::preprocessing::{Preprocessing, Source, Sourced, value_of};
use super::sequence::{Read, token_hash};
use super::unplanned::Planned;
use super::vocabulary::{Text, Vocabulary};
use super::words::Words;
use crate::task::Request;

pub const DEFINITION: Definition = Definition {
    name: "embed",
    answer: r#"{"embedding": [x, ...]}"#,
    answer_id: "embedding",
    read_answer,
    output: Output::Embedding,
    plan,
    words: WORDS,
    ..USUAL
};

pub(super) const WORDS: Words = Words {
    prediction: "nearest neighbour",
    unit: "embedding",
    flipped: "nearest neighbour changed",
    drift: "distance",
    is_relative: true,
    option: "cosine with",
    options_shown: 5,

    changes_title: "Nearest neighbours that changed",
    describe_option: |texts, _, _, case| texts.of_case(case),
    ..Words::LABELS
};

/// PyTorch's epsilon, which leaves a zero vector as it is.
pub(super) const SHORTEST: f64 = 1e-12;

fn plan<'a>(model: &'a TextModel, request: &Request, vocabulary: &dyn Vocabulary) -> Planned<Plan<'a>> {
    let Preprocessing { pooling, normalize, truncate_dim, .. } = &model.preprocessing;
    let encoded = vocabulary.encode(Text::Single(text_of(request)?))?;
    Ok(Plan::new(
        vec![encoded.into_sequence(value_of(pooling).map_or(Read::Whole, Read::Pooled))?],
        move |rows, numbers| {
            let (whole, kept) = (&numbers[0], value_of(truncate_dim).unwrap_or(usize::MAX).min(numbers[0].len()));
            // As in sentence-transformers, its module normalizes before the truncation, and the caller's option after it.
            let scale = match normalize {
                Some(Sourced { value: true, source: Source::Flag }) => length(&whole[..kept]).max(SHORTEST),
                Some(Sourced { value: true, .. }) => length(whole).max(SHORTEST),
                _ => 1.0,
            };
            Ok(answers(finite(whole)?.into_iter().take(kept).map(|number| number / scale), Some(&rows[0].ids)))
        },
    ))
}

pub(super) fn answers(vector: impl IntoIterator<Item = f64>, tokens: Option<&[u32]>) -> Answers {
    let values = Values::Vector(vector.into_iter().map(|number| number as f32).collect());
    let answer = Answer { token_hashes: tokens.map(token_hash).into_iter().collect(), ..values.into() };
    [("embedding".to_owned(), answer)].into()
}

fn read_answer(_: &Request, reply: &Value) -> Option<Reply> {
    Some(match read_numbers(reply.get("embedding")?) {
        Some(vector) => Reply::Answers(answers(vector, read_tokens(reply).as_deref())),
        None => not_numbers("embedding"),
    })
}
