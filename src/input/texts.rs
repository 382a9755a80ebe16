//! Traffic that holds texts and no whole requests: a table's column, a log's key, an array, or plain lines.

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::keys::{check_keys, members};
use crate::task::case::lines::Line;
use crate::task::{Case, Json, Request, Task};
use crate::util::{Failure, Result, count, files, some_of};

/// As JSON, since a decision's state may be any value. `None` is a wholly empty row.
pub type Texts = Vec<Option<Box<RawValue>>>;

pub fn of_strings(strings: impl IntoIterator<Item = Option<String>>) -> Texts {
    strings.into_iter().map(|text| text.map(|text| to_raw_value(&text).expect("a string is JSON"))).collect()
}

/// A dot in `field` goes into an object, unless a key has it.
fn member<'a>(object: &'a str, field: &str) -> Option<&'a RawValue> {
    let members = members(object);
    let named = |name: &str| {
        let mut alike = members.iter().filter(|(key, _)| key.to_lowercase() == name.to_lowercase());
        members.get(name).or_else(|| alike.next().filter(|_| alike.next().is_none()).map(|(_, value)| value)).copied()
    };
    named(field).or_else(|| field.split_once('.').and_then(|(outer, inner)| member(named(outer)?.get(), inner)))
}

pub fn keys_of(line: &Line) -> String {
    some_of(members(line.text).keys().map(|key| format!("\"{key}\"")), 20)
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
            let lacks = field.map_or("is no text".to_owned(), |field| format!("has no value for \"{field}\""));
            let message = format!("line {}: it {lacks}; its keys are {}", line.number, keys_of(line));
            Failure::invalid(message, "name the text's key with --field, and take out any line of another kind")
        })?;
        // However its characters were escaped, it is the same request.
        let string = serde_json::from_str::<String>(value.get()).ok().map(|text| text.replace("\r\n", "\n"));
        Ok(of_strings([string]).remove(0).or_else(|| Some(value.to_owned())))
    };
    values.iter().map(text).collect()
}

/// A request's `questions`, or a request that has them. It comes back on one line.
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
    if is_whole {
        Ok(questions)
    } else {
        Err(Failure::invalid("it is no object of questions, each with its type", example))
    }
}

/// With a line that says how many rows there were.
pub fn into_cases(texts: Texts, task: Task, questions: Option<&RawValue>) -> Result<(Vec<Case>, String)> {
    let (rows, texts): (usize, Vec<Box<RawValue>>) = (texts.len(), texts.into_iter().flatten().collect());
    let request = |text: &RawValue| match (task.has_questions(), questions) {
        (true, Some(questions)) => Request::compose(Some(text), questions),
        (true, None) => Err(Failure::invalid(
            "it holds texts, and a decision model needs questions to ask of each",
            "give them with --questions FILE; for another kind of model, name it or give --task",
        )),
        (false, _) => {
            let request = Request::of(&json!({"text": text}))?;
            task.check_request(&request).map(|()| request)
        }
    };
    let case = |(index, text): (usize, &RawValue)| {
        let id = format!("request-{}", index + 1);
        Ok(Case { request: request(text).map_err(|failure| failure.at(&id))?, id, tags: Vec::new() })
    };
    let cases = texts.iter().map(|text| &**text).enumerate().map(case).collect::<Result<Vec<_>>>()?;
    if cases.is_empty() {
        return Err(Failure::invalid("it holds no text", "name another file, or another --field"));
    }
    let blank = texts.iter().filter(|text| text.get().trim_matches('"').trim().is_empty()).count();
    let asked = if blank > 0 { format!("; asked {} as an empty text", count(blank, "row")) } else { String::new() };
    Ok((cases, format!("read {}; skipped {}{asked}", count(rows, "row"), count(rows - texts.len(), "empty row"))))
}
