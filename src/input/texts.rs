//! Builds requests from plain texts: a table column, a key in a JSON log, a JSON array, or lines of text.

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::keys::{check_keys, members};
use crate::run::distinct_ids;
use crate::task::case::lines::Line;
use crate::task::{Case, Json, Request, Task};
use crate::util::{Failure, Result, count, files, private, some_of};

/// Kept as JSON, since a decision request's state can be any value. `None` is an empty row.
pub type Texts = Vec<Option<Box<RawValue>>>;

pub fn of_strings(strings: impl IntoIterator<Item = Option<String>>) -> Texts {
    strings.into_iter().map(|text| text.map(|text| to_raw_value(&text).expect("a string is JSON"))).collect()
}

/// A dot in `field` selects a nested key, unless the object has a key with that exact name.
fn member<'a>(object: &'a str, field: &str) -> Option<&'a RawValue> {
    let members = members(object);
    let named = |name: &str| {
        let mut alike = members.iter().filter(|(key, _)| key.to_lowercase() == name.to_lowercase());
        members.get(name).or_else(|| alike.next().filter(|_| alike.next().is_none()).map(|(_, value)| value)).copied()
    };
    named(field).or_else(|| field.split_once('.').and_then(|(outer, inner)| member(named(outer)?.get(), inner)))
}

pub fn keys_of(line: &Line) -> String {
    private(some_of(members(line.text).keys().map(|key| format!("\"{key}\"")), 20))
}

/// Each value is a string, or an object that has `field`.
pub fn of_values(values: &[Line], field: Option<&str>) -> Result<Texts> {
    let text = |line: &Line| {
        let value = match (serde_json::from_str(line.text), field) {
            (Ok(Value::Null), _) => return Ok(None),
            (Ok(Value::Object(members)), _) if members.is_empty() => return Ok(None),
            (Ok(Value::String(text)), _) => {
                return Ok(of_strings([Some(text).filter(|it| !it.trim().is_empty())]).remove(0));
            }
            (_, field) => field.and_then(|field| member(line.text, field)).filter(|value| value.get() != "null"),
        };
        let value = value.ok_or_else(|| {
            let problem = field.map_or("is not a string".to_owned(), |field| format!("has no value for \"{field}\""));
            let message = format!("line {}: the record {problem}; its keys are {}", line.number, keys_of(line));
            Failure::invalid(message, "choose the text's key with --field, and remove any lines without it")
        })?;
        // Re-encode strings, so that different escapes of the same text give the same request.
        let string = serde_json::from_str::<String>(value.get()).ok().map(|text| text.replace("\r\n", "\n"));
        Ok(of_strings([string]).remove(0).or_else(|| Some(value.to_owned())))
    };
    values.iter().map(text).collect()
}

/// Accepts a `questions` object, or a request that contains one. Returns the questions as one line of JSON.
pub fn read_questions(text: &str) -> Result<Box<RawValue>> {
    let given: Request = files::parse_json(text)?;
    let json = given.json();
    let is_request = |inner: &&Json| inner.get("type").is_none_or(|kind| kind.as_str().is_none());
    let questions = json.get("questions").filter(is_request).unwrap_or(&json).dumps();
    let questions = RawValue::from_string(questions).map_err(anyhow::Error::from)?;
    let request = Request::compose(to_raw_value("").ok().as_deref(), &questions)?;
    check_keys(&Line { number: 1, text: request.text() })?;
    let example = r#"write it as {"refund": {"type": "noul", "instructions": "Is a refund asked for?"}}"#;
    let is_whole = !request.outline().is_empty() && request.outline().values().all(Option::is_some);
    if !is_whole {
        return Err(Failure::invalid("expected a JSON object of questions, each with a type", example));
    }
    Ok(questions)
}

/// Also returns a one-line summary of the rows that were read and skipped.
pub fn into_cases(
    texts: Texts,
    ids: Option<Texts>,
    task: Task,
    questions: Option<&RawValue>,
) -> Result<(Vec<Case>, String)> {
    let ids = ids.map(|ids| case_ids(&texts, ids)).transpose()?;
    let (rows, texts): (usize, Vec<Box<RawValue>>) = (texts.len(), texts.into_iter().flatten().collect());
    let request = |text: &RawValue| match (task.has_questions(), questions) {
        (true, Some(questions)) => Request::compose(Some(text), questions),
        (true, None) => Err(Failure::invalid(
            "the file contains only texts, but a decision model also needs questions",
            "pass --questions FILE; for another kind of model, pass the model or --task",
        )),
        (false, _) => {
            let request = Request::of(&json!({"text": text}))?;
            task.check_request(&request).map(|()| request)
        }
    };
    let case = |(index, text): (usize, &RawValue)| {
        let id = ids.as_ref().map_or_else(|| format!("request-{}", index + 1), |ids| ids[index].clone());
        Ok(Case { request: request(text).map_err(|failure| failure.at(&id))?, id, tags: Vec::new() })
    };
    let cases = texts.iter().map(|text| &**text).enumerate().map(case).collect::<Result<Vec<_>>>()?;
    if cases.is_empty() {
        return Err(Failure::invalid("the file contains no text", "use another file, or another --field"));
    }
    let blank = texts.iter().filter(|text| text.get().trim_matches('"').trim().is_empty()).count();
    let kept = if blank > 0 { format!("; kept {} with empty text", count(blank, "row")) } else { String::new() };
    Ok((cases, format!("read {}; skipped {}{kept}", count(rows, "row"), count(rows - texts.len(), "empty row"))))
}

/// The id of each row that is not empty.
fn case_ids(texts: &Texts, ids: Texts) -> Result<Vec<String>> {
    let next = "give every row an id of its own, or leave out --id-field";
    if ids.len() != texts.len() {
        return Err(Failure::invalid("--field and --id-field are not in the same header", next));
    }
    let id = |(row, id): (usize, Option<Box<RawValue>>)| {
        let id = match id.and_then(|id| serde_json::from_str(id.get()).ok()) {
            Some(Value::String(id)) => id.trim().to_owned(),
            Some(Value::Number(id)) => id.to_string(),
            _ => String::new(),
        };
        if id.is_empty() { Err(Failure::invalid(format!("row {} has no id", row + 1), next)) } else { Ok(id) }
    };
    let ids =
        ids.into_iter().enumerate().filter(|(row, _)| texts[*row].is_some()).map(id).collect::<Result<Vec<_>>>()?;
    distinct_ids(ids.iter().map(String::as_str)).map(|()| ids)
}
