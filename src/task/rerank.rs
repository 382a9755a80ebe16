//! `rerank`: each document gets a logit for how well it answers the query.

use rayon::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};

use super::answer::{Activation, Answer, Answers, Reply, Values};
use super::definition::{BothAnswers, Definition, Output, Parts, TextModel, USUAL, not_numbers, read_numbers};
use super::numbers::finite;
use super::plan::Plan;
use super::preprocessing::value_of;
use super::sequence::{Read, Sequence};
use super::unplanned::Planned;
use super::vocabulary::{Text, Vocabulary};
use super::words::Words;
use crate::task::Request;
use crate::util::{Failure, Result, Spooled, limits};

pub const DEFINITION: Definition = Definition {
    name: "rerank",
    keys: &["query", "documents"],
    request: r#"{"query": TEXT, "documents": [TEXT, ...]}"#,
    answer: r#"{"scores": [logit, ...]}"#,
    builtin_requests: &[include_str!("../../fixtures/requests/searches.jsonl")],
    check_request: |request| Search::of(request).map(drop),
    read_answer,
    output: Output::OneLogit,
    plan,
    parts: Some(Parts { how: "each document alone", split, join }),
    recognize_fault,
    words: Words {
        unit: "ranking",
        prediction: "top-10 order",
        option: "document",
        mark: "the sigmoid of each document's score",
        changes_title: "Rankings that changed, best document first",
        name_option: |_, name| format!("document {name}"),
        describe_option: |_, request, _, name| Search::of(request).ok()?.documents.into_iter().nth(name.parse().ok()?),
        ..Words::LABELS
    },
    ..USUAL
};

#[derive(Deserialize)]
pub struct Search {
    pub query: String,
    pub documents: Vec<String>,
}

impl Search {
    pub fn of(request: &Request) -> Result<Self> {
        let search: Self = request.parse()?;
        if search.documents.is_empty() {
            return Err(Failure::invalid("\"documents\" is empty", "give it a document"));
        }
        limits::OPTIONS.admit(search.documents.len()).map(|()| search)
    }
}

fn plan<'a>(model: &'a TextModel, request: &Request, vocabulary: &dyn Vocabulary) -> Planned<Plan<'a>> {
    let Search { query, documents } = Search::of(request)?;
    let needed = needed_bytes(&query, vocabulary)?;
    let sequence = |document: String| {
        // Of two texts that are both truncated, the longer may keep one token more, so the query stays the longer.
        let query = query[..query.floor_char_boundary(needed.max(8 * document.len()))].to_owned();
        let pair = match value_of(&model.preprocessing.pair_template) {
            Some(template) => Text::Templated { template, query, document },
            None => Text::Pair(query, document),
        };
        Ok(vocabulary.encode(pair)?.into_sequence(Read::Whole)?)
    };
    let sequences: Vec<Planned<Sequence>> = documents.into_par_iter().map(sequence).collect();
    Ok(Plan::new(sequences.into_iter().collect::<Planned<_>>()?, |rows, numbers| {
        let scores = finite(&numbers.concat())?;
        if scores.len() != rows.len() {
            return Err(format!("the model gave {} logits for one document", numbers[0].len()));
        }
        let mut answers = answers(scores, rows.iter().map(Sequence::token_hash).collect());
        answers[0].is_regression = model.labelling.activation == Activation::None;
        Ok(answers)
    }))
}

/// The query is tokenized again with each document, so a huge one is shortened to twice what survives truncation.
fn needed_bytes(query: &str, vocabulary: &dyn Vocabulary) -> Result<usize> {
    const SHORT_QUERY: usize = 8192;
    if query.len() <= 2 * SHORT_QUERY {
        return Ok(query.len());
    }
    let ids =
        |bytes| vocabulary.encode(Text::Single(query[..query.floor_char_boundary(bytes)].into())).map(|it| it.ids);
    let (whole, mut bytes) = (ids(query.len())?, SHORT_QUERY);
    while bytes < query.len() && ids(bytes)? != whole {
        bytes *= 2;
    }
    Ok(2 * bytes)
}

fn answers(scores: Vec<f64>, token_hashes: Vec<String>) -> Answers {
    [("ranking".to_owned(), Answer { token_hashes, ..Values::Scores(scores).into() })].into()
}

fn read_answer(request: &Request, reply: &Value) -> Option<Reply> {
    let documents = Search::of(request).map_or(0, |search| search.documents.len());
    Some(match read_numbers(reply.get("scores")?) {
        Some(scores) if scores.len() == documents => Reply::Answers(answers(scores, Vec::new())),
        Some(scores) => Reply::Fault(format!("there are {} scores for {documents} documents", scores.len())),
        None => not_numbers("scores"),
    })
}

fn split(request: &Request) -> Result<Vec<Request>> {
    let Search { query, documents } = Search::of(request)?;
    documents.iter().map(|document| Request::of(&json!({"query": query, "documents": [document]}))).collect()
}

/// A document with no answer leaves too few scores, which then fail.
fn join(parts: Vec<Answers>) -> Answers {
    answers(parts.iter().flat_map(Answers::values).flat_map(Answer::numbers).collect(), Vec::new())
}

fn recognize_fault(failing: &[BothAnswers], tolerance: f64) -> Option<&'static str> {
    let sorted = |answers: &Spooled<Answer>| {
        let mut scores: Vec<f64> = answers.peek().values().flat_map(Answer::numbers).collect();
        scores.sort_by(f64::total_cmp);
        scores
    };
    let is_reordered = |[was, now]: [Vec<f64>; 2]| {
        was.len() > 1 && was.len() == now.len() && was.iter().zip(now).all(|(was, now)| (was - now).abs() <= tolerance)
    };
    let fault = "the scores match the reference in a different order: the results were sorted and lost their indexes";
    failing.iter().all(|pair| is_reordered(pair.map(sorted))).then_some(fault)
}
