//! `rerank`: each document gets a logit for how well it answers the query.

use serde::Deserialize;
use serde_json::Value;

use super::answer::{Answer, Answers, Reply, Values};
use super::definition::{Definition, not_numbers, read_numbers};
use super::numbers::finite;
use super::plan::{Plan, Planned, Planner};
use super::row::{Read, Row};
use super::vocabulary::{Text, Vocabulary};
use crate::case::Request;
use crate::failure::{Failure, Result};
use crate::limits;

pub const DEFINITION: Definition = Definition {
    name: "rerank",
    keys: &["query", "documents"],
    request: r#"{"query": TEXT, "documents": [TEXT, ...]}"#,
    answer: r#"{"scores": [logit, ...]}"#,
    builtin_requests: &[include_str!("../../fixtures/requests/searches.jsonl")],
    check_request: |request| Search::of(request).map(drop),
    read_answer,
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

pub struct Reranker;

impl Planner for Reranker {
    fn plan(&self, request: &Request, vocabulary: &dyn Vocabulary) -> Planned<Plan<'_>> {
        let Search { query, documents } = Search::of(request)?;
        let row = |document| Ok(vocabulary.encode(Text::Pair(query.clone(), document))?.into_row(Read::Whole)?);
        Ok(Plan::new(documents.into_iter().map(row).collect::<Planned<_>>()?, |rows, numbers| {
            let scores = finite(&numbers.concat())?;
            if scores.len() != rows.len() {
                return Err(format!("the model gave {} logits for one document", numbers[0].len()));
            }
            Ok(answers(scores, rows.iter().map(Row::token_hash).collect()))
        }))
    }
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
