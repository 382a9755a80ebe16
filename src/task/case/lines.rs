//! Parses JSON Lines files, and the request on each line.

use indexmap::IndexMap;
use rayon::prelude::*;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Case, Request};
use crate::util::{Failure, ProblemKind, Result, files};

/// One JSON value in a file, and the line that it starts on.
pub struct Line<'a> {
    pub number: usize,
    pub text: &'a str,
}

impl<'a> Line<'a> {
    pub fn read<T: Deserialize<'a>, U>(&self, convert: impl FnOnce(T) -> Result<U>) -> Result<U> {
        let parsed = if self.text.starts_with('{') {
            files::parse_json(self.text)
        } else {
            Err(Failure::invalid("not a JSON object", "write one object per line (`jq -c .[]` converts an array)"))
        };
        parsed.and_then(convert).map_err(|mut failure| {
            // The parser counts lines from the start of the value.
            failure.message = failure.message.replace(" at line 1 column ", " at column ");
            failure.at(format_args!("line {}", self.number))
        })
    }
}

/// Returns the values up to the first syntax error, and that error if there is one.
pub fn split(text: &str) -> (Vec<Line<'_>>, Option<Failure>) {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let (mut lines, mut number, mut counted) = (Vec::new(), 1, 0);
    loop {
        let start = text.len() - text[values.byte_offset()..].trim_start_matches([' ', '\t', '\r', '\n']).len();
        number += text[counted..start].matches('\n').count();
        counted = start;
        match values.next() {
            None => return (lines, None),
            Some(Ok(value)) => lines.push(Line { number, text: value.get() }),
            Some(Err(error)) => {
                let line = text[start..].lines().next().unwrap_or_default();
                let cause = match () {
                    () if error.is_eof() => "the file is truncated",
                    () if line.contains("NaN") || line.contains("Infinity") => "NaN and Infinity are not valid JSON",
                    () if line.starts_with('\u{feff}') => "a byte order mark is in the middle of the file",
                    () => "not JSON",
                };
                let message = format!("line {number}: {cause} ({error})");
                return (
                    lines,
                    Some(Failure::invalid(message, "correct that line: each line must be one JSON object")),
                );
            }
        }
    }
}

/// The items of a file that is one JSON array.
pub fn items(text: &str) -> Result<Vec<Line<'_>>> {
    let (items, mut number, mut counted): (Vec<&RawValue>, _, _) = (files::parse_json(text)?, 1, 0);
    if items.is_empty() {
        return Err(Failure::invalid("the file contains no cases", "use a different file"));
    }
    let line = |item: &'_ RawValue| {
        let start = item.get().as_ptr().addr() - text.as_ptr().addr();
        number += text[std::mem::replace(&mut counted, start)..start].matches('\n').count();
        Line { number, text: &text[start..start + item.get().len()] }
    };
    Ok(items.into_iter().map(line).collect())
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "an id is a string or a whole number")]
enum Id {
    Text(String),
    Number(i64),
}

#[derive(Deserialize)]
struct Evaluation {
    run_id: Id,
}

/// `{id, request, tags}`, a bare request, or a Decision Index row.
#[derive(Deserialize)]
struct RequestLine<'a> {
    id: Option<Id>,
    tags: Option<Vec<String>>,
    request: Option<Request>,
    #[serde(borrow)]
    questions: Option<&'a RawValue>,
    #[serde(rename = "_evaluation")]
    evaluation: Option<Evaluation>,
}

pub fn read_case(line: &Line) -> Result<Case> {
    line.read(|parsed: RequestLine| {
        let request = match (parsed.request, parsed.questions) {
            (Some(request), _) => request,
            (None, Some(questions)) => {
                let members: IndexMap<String, &RawValue> = files::parse_json(line.text)?;
                Request::compose(members.get("state").copied(), questions)?
            }
            (None, None) => bare_request(line)?,
        };
        let id = match parsed.evaluation.map(|evaluation| evaluation.run_id).or(parsed.id) {
            Some(Id::Text(id)) => id,
            Some(Id::Number(id)) => id.to_string(),
            // The line number is not used as an id, since blank lines would change it.
            None => String::new(),
        };
        Ok(Case { id, tags: parsed.tags.unwrap_or_default(), request })
    })
}

/// A request written directly on the line, such as `{"text": ...}`, without the keys that describe the case.
fn bare_request(line: &Line) -> Result<Request> {
    let mut members: IndexMap<String, &RawValue> = files::parse_json(line.text)?;
    if !["text", "query", "messages", "inputs", "image"].iter().any(|key| members.contains_key(*key)) {
        let shapes = r#"write each line as {"id", "request", "tags"}, {"text"} or {"state", "questions"}"#;
        let message = r#"has none of the keys "request", "questions", "text", "query" or "messages""#;
        return Err(Failure::invalid(message, shapes).of_kind(ProblemKind::NoRequest));
    }
    members.retain(|key, _| !["id", "tags", "expected", "error"].contains(&key.as_str()));
    Request::of(&members)
}

/// Reads the lines in parallel but collects them in order, so that the first bad line is the one reported.
pub fn each_line<T: Send>(lines: &[Line], read: impl Fn(&Line) -> Result<T> + Send + Sync) -> Result<Vec<T>> {
    lines.par_iter().map(read).collect::<Vec<_>>().into_iter().collect()
}
