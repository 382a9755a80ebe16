//! `classify`: a text, a pair of texts or an image gets a probability for each label.

use serde::Deserialize;
use serde_json::Value;

use super::answer::{Activation, Answer, Answers, Labelling, Reply, Values, by_name};
use super::definition::{Definition, TEXTS, TextModel, USUAL, not_numbers, read_labels, read_tokens};
use super::numbers::finite;
use super::plan::Plan;
use super::rounding::{decimals, reply_sums_to_one};
use super::sequence::{Read, token_hash};
use super::unplanned::Planned;
use super::vocabulary::{Text, Vocabulary};
use crate::task::{Kind, Request};

pub const DEFINITION: Definition = Definition {
    name: "classify",
    keys: &["text", "text_pair"],
    request: r#"{"text": TEXT}, with "text_pair" or not"#,
    answer: r#"{"probabilities": {LABEL: p}}"#,
    builtin_requests: &[TEXTS, include_str!("../../fixtures/requests/pairs.jsonl")],
    check_request: |request| request.parse::<Asked>().map(drop),
    read_answer,
    plan,
    ..USUAL
};

#[derive(Deserialize)]
struct Asked {
    text: String,
    text_pair: Option<String>,
}

fn plan<'a>(model: &'a TextModel, request: &Request, vocabulary: &dyn Vocabulary) -> Planned<Plan<'a>> {
    let text = match request.parse()? {
        // Like transformers, treat an empty second text as absent.
        Asked { text, text_pair: Some(pair) } if !pair.is_empty() => Text::Pair(text, pair),
        Asked { text, .. } => Text::Single(text),
    };
    Ok(Plan::new(vec![vocabulary.encode(text)?.into_sequence(Read::Whole)?], |rows, numbers| {
        of_logits(&model.labelling, finite(&numbers[0])?, Some(&rows[0].ids))
    }))
}

pub(super) fn of_logits(labelling: &Labelling, logits: Vec<f64>, tokens: Option<&[u32]>) -> Result<Answers, String> {
    of_values(labelling, labelling.probabilities(logits), tokens)
}

/// `values` have been through the activation.
pub(super) fn of_values(labelling: &Labelling, values: Vec<f64>, tokens: Option<&[u32]>) -> Result<Answers, String> {
    if values.len() != labelling.names.len() {
        return Err(format!("the model gave {} logits for {} labels", values.len(), labelling.names.len()));
    }
    let named = by_name(labelling.names.iter().cloned().zip(values));
    let values = match labelling.activation {
        Activation::Softmax => Values::Distribution(Kind::Choice, named),
        Activation::Sigmoid => Values::Independent(named),
        Activation::None => Values::Numbers(named),
    };
    Ok(answers(values, tokens))
}

fn answers(values: Values, tokens: Option<&[u32]>) -> Answers {
    [("label".to_owned(), Answer { token_hashes: tokens.map(token_hash).into_iter().collect(), ..values.into() })]
        .into()
}

/// A reply does not say whether it is multi-label, so that is inferred from the sum.
fn read_answer(_: &Request, reply: &Value) -> Option<Reply> {
    if let (Some(scores @ Value::Object(_)), None) = (reply.get("scores"), reply.get("probabilities")) {
        let answers = |named| Reply::Answers(answers(Values::Numbers(named), read_tokens(reply).as_deref()));
        return Some(read_labels(scores).map_or_else(|| not_numbers("scores"), answers));
    }
    let Some(labels) = read_labels(reply.get("probabilities").filter(|labels| labels.is_object())?) else {
        return Some(not_numbers("probabilities"));
    };
    let shares = labels.values().copied();
    let values = match labels.len() > 1 && reply_sums_to_one(shares.clone(), decimals(shares)) {
        true => Values::Distribution(Kind::Choice, labels),
        false => Values::Independent(labels),
    };
    Some(Reply::Answers(answers(values, read_tokens(reply).as_deref())))
}
