//! Detects misspelled keys. A request with one is still valid, so its text would be dropped silently.

use indexmap::{IndexMap, IndexSet};
use serde_json::value::RawValue;

use crate::task::case::lines::Line;
use crate::task::{Case, Task};
use crate::util::{Failure, Result, private};

type Members<'a> = IndexMap<String, &'a RawValue>;

const REQUEST_KEYS: [&str; 3] = ["state", "questions", "model"];
const LINE_KEYS: [&str; 6] = ["id", "tags", "request", "expected", "error", "_evaluation"];
const QUESTION_KEYS: [&str; 3] = ["type", "instructions", "criteria"];

pub fn members(json: &str) -> Members<'_> {
    serde_json::from_str(json).unwrap_or_default()
}

/// Fails if an expected key is missing and an unknown key appears to have replaced it.
pub fn check_keys(line: &Line) -> Result<()> {
    line.read(|outer: Members| {
        let inner = outer.get("request").map(|request| members(request.get()));
        let request = inner.as_ref().unwrap_or(&outer);
        let of_another_task = ["text", "query", "messages"].into_iter().find(|key| request.contains_key(*key));
        let needs_questions = !request.contains_key("questions") && !outer.contains_key("error");
        if let Some(key) = of_another_task.filter(|_| needs_questions) {
            let message = format!("the request has \"{key}\" but no \"questions\", so it is not for a decision model");
            return Err(Failure::invalid(message, "pass the model that it is for, or --task"));
        }
        // A conformance file is replayed as it was recorded.
        if inner.is_some() && (outer.contains_key("expected") || outer.contains_key("error")) {
            return Ok(());
        }
        let beside = outer.keys().filter(|key| inner.is_some() && *key == "state");
        let unknown =
            request.keys().filter(|key| !REQUEST_KEYS.contains(&key.as_str()) && !LINE_KEYS.contains(&key.as_str()));
        if let Some(key) = beside.chain(unknown).next().filter(|_| !request.contains_key("state")) {
            let place = if key == "state" { " outside the request" } else { "" };
            let key = private(key);
            return Err(misnamed(&format!("the request has no \"state\", and \"{key}\"{place}"), "state"));
        }
        let questions = request.get("questions").map(|questions| members(questions.get())).unwrap_or_default();
        questions.iter().try_for_each(|(id, question)| check_question(id, &members(question.get())))
    })
}

/// The request keys that the task ignores, such as a dataset's `label`. Always empty for a decision model.
pub fn ignored(cases: &[Case], task: Task) -> IndexSet<String> {
    let keys = cases.iter().filter(|_| !task.has_questions()).flat_map(|case| case.request.members().into_keys());
    keys.filter(|key| ![task.definition().keys, task.definition().options].concat().contains(&key.as_str()))
        .map(|key| format!("\"{key}\""))
        .collect()
}

fn check_question(id: &str, question: &Members) -> Result<()> {
    let Some(key) = question.keys().find(|key| !QUESTION_KEYS.contains(&key.as_str())) else { return Ok(()) };
    // Only a `noul` question may omit its criteria, so there only a near miss of that key is suspicious.
    let is_noul = question.get("type").is_some_and(|kind| kind.get() == "\"noul\"");
    let matters = |wanted: &&str| *wanted != "criteria" || !is_noul || key.to_lowercase().starts_with("criteri");
    match QUESTION_KEYS.into_iter().filter(matters).find(|wanted| !question.contains_key(*wanted)) {
        Some(wanted) => {
            Err(misnamed(&format!("question '{id}' has no \"{wanted}\", and \"{}\"", private(key)), wanted))
        }
        None => Ok(()),
    }
}

fn misnamed(problem: &str, wanted: &str) -> Failure {
    Failure::invalid(
        format!("{problem} would be ignored"),
        format!("move that value to \"{wanted}\", or add an empty \"{wanted}\" if that is what you meant"),
    )
}
