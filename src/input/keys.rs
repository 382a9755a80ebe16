//! A misnamed key loses its text in silence: the request is still valid, and asks about nothing.

use indexmap::{IndexMap, IndexSet};
use serde_json::value::RawValue;

use crate::task::case::lines::Line;
use crate::task::{Case, Task};
use crate::util::{Failure, Result};

type Members<'a> = IndexMap<String, &'a RawValue>;

const REQUEST_KEYS: [&str; 3] = ["state", "questions", "model"];
const LINE_KEYS: [&str; 6] = ["id", "tags", "request", "expected", "error", "_evaluation"];
const QUESTION_KEYS: [&str; 3] = ["type", "instructions", "criteria"];

pub fn members(json: &str) -> Members<'_> {
    serde_json::from_str(json).unwrap_or_default()
}

/// Fails where a key that matters is absent and an unknown one stands in.
pub fn check_keys(line: &Line) -> Result<()> {
    line.read(|outer: Members| {
        let inner = outer.get("request").map(|request| members(request.get()));
        let request = inner.as_ref().unwrap_or(&outer);
        let of_another_task = ["text", "query", "messages"].into_iter().find(|key| request.contains_key(*key));
        let needs_questions = !request.contains_key("questions") && !outer.contains_key("error");
        if let Some(key) = of_another_task.filter(|_| needs_questions) {
            let message = format!("the request has \"{key}\" and no \"questions\", so it is not a decision model's");
            return Err(Failure::invalid(message, "name the model that it is for, or give --task"));
        }
        // A conformance file is replayed as it was recorded.
        if inner.is_some() && (outer.contains_key("expected") || outer.contains_key("error")) {
            return Ok(());
        }
        let beside = outer.keys().filter(|key| inner.is_some() && *key == "state");
        let unknown =
            request.keys().filter(|key| !REQUEST_KEYS.contains(&key.as_str()) && !LINE_KEYS.contains(&key.as_str()));
        if let Some(key) = beside.chain(unknown).next().filter(|_| !request.contains_key("state")) {
            let place = if key == "state" { "beside the request" } else { "in it" };
            return Err(misnamed(&format!("the request has no \"state\", and \"{key}\" {place}"), "state"));
        }
        let questions = request.get("questions").map(|questions| members(questions.get())).unwrap_or_default();
        questions.iter().try_for_each(|(id, question)| check_question(id, &members(question.get())))
    })
}

/// The keys that a model with no manifest passes over, such as a data set's `label`.
pub fn unread(cases: &[Case], task: Task) -> IndexSet<String> {
    let keys = cases.iter().filter(|_| !task.has_questions()).flat_map(|case| case.request.members().into_keys());
    keys.filter(|key| !task.definition().keys.contains(&key.as_str())).map(|key| format!("\"{key}\"")).collect()
}

fn check_question(id: &str, question: &Members) -> Result<()> {
    let Some(key) = question.keys().find(|key| !QUESTION_KEYS.contains(&key.as_str())) else { return Ok(()) };
    // Criteria are optional for a noul question alone, where only a near miss is suspect.
    let is_noul = question.get("type").is_some_and(|kind| kind.get() == "\"noul\"");
    let matters = |wanted: &&str| *wanted != "criteria" || !is_noul || key.to_lowercase().starts_with("criteri");
    match QUESTION_KEYS.into_iter().filter(matters).find(|wanted| !question.contains_key(*wanted)) {
        Some(wanted) => Err(misnamed(&format!("question '{id}' has no \"{wanted}\", and \"{key}\" in it"), wanted)),
        None => Ok(()),
    }
}

fn misnamed(problem: &str, wanted: &str) -> Failure {
    Failure::invalid(
        format!("{problem} would not be read"),
        format!("put that under \"{wanted}\", or give an empty \"{wanted}\" if it is meant to have none"),
    )
}
