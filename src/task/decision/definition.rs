//! `decision`: a state and some questions about it. Each question gets a probability for each of its options.

use super::reply::read_reply;
use crate::task::definition::{Definition, Output, Parts, USUAL, Unit};
use crate::task::words::{Texts, Words};
use crate::task::{Case, Json, Request};
use crate::util::Result;

const COMPANION: &str = "driftgate-companion";

pub const DEFINITION: Definition = Definition {
    name: "decision",
    keys: &["state", "questions"],
    request: r#"{"state": STATE, "questions": {...}}"#,
    answer: r#"{"answers": {...}}"#,
    builtin_requests: &[include_str!("../../../fixtures/requests.jsonl")],
    // A malformed request is one that the model must refuse.
    check_request: |_| Ok(()),
    read_answer: read_reply,
    format_version: 1,
    unit: Unit::Question,
    output: Output::Declared,
    parts: Some(Parts { how: "each question alone", split, join: |parts| parts.into_iter().flatten().collect() }),
    crowd: Some(crowd),
    words: Words {
        unit: "question",
        prediction: "decision",
        drift: "|dp|",
        changes_title: "Decisions that changed",
        option: "option",
        mark: "each option",
        describe_option,
        ..Words::LABELS
    },
    ..USUAL
};

fn split(request: &Request) -> Result<Vec<Request>> {
    request.questions().into_iter().map(|question| request.with_questions(&[question].into())).collect()
}

/// Each request with its questions reversed, behind the longest question of all.
fn crowd(cases: &[Case]) -> Result<Vec<Case>> {
    let longest = cases.iter().flat_map(|case| case.request.questions().into_values()).max_by_key(|it| it.get().len());
    let crowd = |case: &Case| {
        let companion = longest.map(|question| (COMPANION.to_owned(), question));
        let questions = companion.into_iter().chain(case.request.questions().into_iter().rev()).collect();
        Ok(Case { request: case.request.with_questions(&questions)?, ..case.clone() })
    };
    cases.iter().map(crowd).collect()
}

fn describe_option(_: &dyn Texts, request: &Request, question: &str, name: &str) -> Option<String> {
    let json = request.json();
    let criterion = match json.get("questions")?.get(question)?.get("criteria")? {
        Json::Array(levels) => levels.get(name.parse::<usize>().ok()?).filter(|it| it.as_str() != Some(name)),
        named => named.get(name).filter(|criterion| !matches!(criterion, Json::Null)),
    };
    criterion.map(Json::to_text)
}
