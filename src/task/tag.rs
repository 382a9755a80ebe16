//! `tag`: each token of a text, special ones too, gets a probability for each label.

use serde_json::Value;

use super::answer::{Answer, Probabilities, Reply, Values};
use super::definition::{Definition, Output, TextModel, USUAL, Unit, not_numbers, read_labels, read_tokens, text_of};
use super::numbers::finite;
use super::plan::Plan;
use super::sequence::Read;
use super::unplanned::Planned;
use super::vocabulary::{NO_TOKENS, Text, Vocabulary};
use super::words::Words;
use crate::task::{Kind, Request};

pub const DEFINITION: Definition = Definition {
    name: "tag",
    answer: r#"{"probabilities": [{LABEL: p}, ...]}"#,
    read_answer,
    unit: Unit::Token,
    output: Output::LabelLogitsPerToken,
    plan,
    words: Words { unit: "token", ..Words::LABELS },
    ..USUAL
};

fn plan<'a>(model: &'a TextModel, request: &Request, vocabulary: &dyn Vocabulary) -> Planned<Plan<'a>> {
    let text = text_of(request)?;
    Ok(Plan::new(vec![vocabulary.encode(Text::Single(text))?.into_sequence(Read::EachToken)?], |rows, numbers| {
        let (logits, ids, labels) = (finite(&numbers[0])?, &rows[0].ids, &model.labelling.names);
        if logits.len() != ids.len() * labels.len() {
            return Err(format!(
                "the model gave {} logits per token for {} labels",
                logits.len() / ids.len(),
                labels.len()
            ));
        }
        let named = logits.chunks(labels.len()).map(|it| model.labelling.named(it.to_vec()));
        Ok(named.enumerate().map(|(place, labels)| answer(place, labels, Some(ids[place]))).collect())
    }))
}

fn answer(place: usize, labels: Probabilities, token: Option<u32>) -> (String, Answer) {
    (place.to_string(), Answer { token, ..Values::Distribution(Kind::Choice, labels).into() })
}

fn read_answer(_: &Request, reply: &Value) -> Option<Reply> {
    let by_token: Option<Vec<_>> = reply.get("probabilities")?.as_array()?.iter().map(read_labels).collect();
    let tokens = read_tokens(reply);
    Some(match by_token {
        None => not_numbers("probabilities"),
        Some(all) if all.is_empty() => Reply::Refusal(NO_TOKENS.into()),
        Some(all) if tokens.as_ref().is_some_and(|tokens| tokens.len() != all.len()) => {
            Reply::Fault("\"tokens\" and \"probabilities\" differ in length".into())
        }
        Some(all) => {
            let token = |place: usize| tokens.as_ref().map(|tokens| tokens[place]);
            Reply::Answers(all.into_iter().enumerate().map(|(place, it)| answer(place, it, token(place))).collect())
        }
    })
}
