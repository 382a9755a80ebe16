//! Reading files of cases: requests, conformance files, runs, and other tools' results.

use std::path::Path;

use indexmap::IndexMap;
use rayon::prelude::*;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;

use super::soundness::distinct_ids;
use super::{Answer, CaseResult, FORMAT_VERSION, Reply, Run, TargetKind, decision_index};
use crate::case::{Case, Request};
use crate::failure::{Failure, Result};
use crate::{files, limits};

pub enum Saved {
    Run(Box<Run>),
    /// A report of `noulxp check`: a verdict with no answers.
    PeerReport(Value),
}

/// One JSON value of a file, and the line that it starts on.
pub(super) struct Line<'a> {
    pub number: usize,
    pub text: &'a str,
}

impl<'a> Line<'a> {
    pub fn read<T: Deserialize<'a>, U>(&self, convert: impl FnOnce(T) -> Result<U>) -> Result<U> {
        let parsed = if self.text.starts_with('{') {
            files::parse_json(self.text)
        } else {
            Err(Failure::invalid("not a JSON object", "write one object a line; `jq -c .[]` does that to an array"))
        };
        parsed.and_then(convert).map_err(|mut failure| {
            // The parser counts lines from the start of the value.
            failure.message = failure.message.replace(" at line 1 column ", " at column ");
            failure.at(format_args!("line {}", self.number))
        })
    }
}

/// The values before the first that is not JSON, and that failure.
fn split(text: &str) -> (Vec<Line<'_>>, Option<Failure>) {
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
                    () if error.is_eof() => "the file is cut short",
                    () if line.contains("NaN") || line.contains("Infinity") => {
                        "NaN and Infinity are not numbers in JSON"
                    }
                    () if line.starts_with('\u{feff}') => "a byte order mark is in the middle of the file",
                    () => "not JSON",
                };
                let message = format!("line {number}: {cause} ({error})");
                return (lines, Some(Failure::invalid(message, "correct that line: each line is one JSON object")));
            }
        }
    }
}

/// The members by which a file's first value tells its format.
#[derive(Deserialize)]
struct Signature {
    format_version: Option<u32>,
    cases_passed: Option<IgnoredAny>,
    run_id: Option<IgnoredAny>,
    status: Option<IgnoredAny>,
}

enum Contents<'a> {
    Saved(Saved),
    Lines(Vec<Line<'a>>),
}

fn parse(text: &str) -> Result<Contents<'_>> {
    let (lines, broken) = split(text);
    let empty = || Failure::invalid("it holds no cases", "record it again, or name another file");
    let first = lines.first().ok_or_else(|| broken.clone().unwrap_or_else(empty))?;
    let signature: Signature = first.read(Ok)?;
    let is_index = signature.run_id.is_some() && signature.status.is_some();
    // Decision Index appends as it goes, and discards a last line that it did not finish.
    let unfinished =
        || !text.ends_with('\n') && lines.len() + 1 == text.lines().filter(|line| !line.trim().is_empty()).count();
    if let Some(failure) = broken.filter(|_| !(is_index && unfinished())) {
        return Err(failure);
    }
    let run = match signature.format_version {
        Some(FORMAT_VERSION) => files::parse_json(text)?,
        Some(version) => {
            let message =
                format!("it is a run of format version {version}, and this driftgate reads up to {FORMAT_VERSION}");
            return Err(Failure::invalid(message, "upgrade driftgate"));
        }
        None if signature.cases_passed.is_some() => {
            return Ok(Contents::Saved(Saved::PeerReport(files::parse_json(text)?)));
        }
        None if is_index => decision_index::read_results(&lines)?,
        None => return Ok(Contents::Lines(lines)),
    };
    Ok(Contents::Saved(Saved::Run(Box::new(run))))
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

fn read_case(line: &Line) -> Result<Case> {
    line.read(|parsed: RequestLine| {
        let request = match (parsed.request, parsed.questions) {
            (Some(request), _) => request,
            (None, Some(questions)) => {
                let members: IndexMap<String, &RawValue> = files::parse_json(line.text)?;
                Request::compose(members.get("state").copied(), questions)?
            }
            (None, None) => {
                let shapes = r#"write each line as {"state", "questions"} or {"id", "request", "tags"}"#;
                return Err(Failure::invalid("has neither \"request\" nor \"questions\"", shapes));
            }
        };
        let id = match parsed.evaluation.map(|evaluation| evaluation.run_id).or(parsed.id) {
            Some(Id::Text(id)) => id,
            Some(Id::Number(id)) => id.to_string(),
            // Not the line's number, which blank lines would change.
            None => String::new(),
        };
        Ok(Case { id, tags: parsed.tags.unwrap_or_default(), request })
    })
}

/// In order, so that the first bad line is the one named.
fn each_line<T: Send>(lines: &[Line], read: fn(&Line) -> Result<T>) -> Result<Vec<T>> {
    lines.par_iter().map(read).collect::<Vec<_>>().into_iter().collect()
}

fn parse_cases(text: &str) -> Result<Vec<Case>> {
    let mut cases = match parse(text)? {
        Contents::Lines(lines) => each_line(&lines, read_case)?,
        Contents::Saved(Saved::Run(run)) => run.cases()?,
        Contents::Saved(Saved::PeerReport(_)) => return Err(holds_no_answers()),
    };
    for (index, case) in cases.iter_mut().enumerate().filter(|(_, case)| case.id.is_empty()) {
        case.id = format!("request-{}", index + 1);
    }
    distinct_ids(cases.iter().map(|case| case.id.as_str()))?;
    Ok(cases)
}

#[derive(Deserialize)]
struct RecordedError {
    message: String,
}

#[derive(Deserialize)]
struct RecordedLine {
    expected: Option<IndexMap<String, Answer>>,
    error: Option<RecordedError>,
}

fn read_recorded(line: &Line) -> Result<CaseResult> {
    let case = read_case(line)?;
    line.read(|recorded: RecordedLine| match (recorded.expected, recorded.error) {
        (Some(answers), None) => Ok(CaseResult::new(&case, Reply::Answers(answers))),
        (None, Some(error)) => Ok(CaseResult::new(&case, Reply::Refusal(error.message))),
        _ => Err(Failure::invalid(
            "needs either \"expected\" or \"error\"",
            "to give requests their answers, use `driftgate record --requests`",
        )),
    })
}

fn parse_saved(text: &str) -> Result<Saved> {
    let saved = match parse(text)? {
        Contents::Saved(saved) => saved,
        Contents::Lines(lines) => {
            let mut run = Run { results: each_line(&lines, read_recorded)?, ..Run::named("") };
            run.runtime.target = TargetKind::Imported;
            run.package.conformance_sha256 = Some(files::sha256(text));
            Saved::Run(Box::new(run))
        }
    };
    if let Saved::Run(run) = &saved {
        run.check_results()?;
    }
    Ok(saved)
}

fn holds_no_answers() -> Failure {
    Failure::invalid(
        "it is a report of `noulxp check`, which holds no requests or answers",
        "name the package's conformance file instead",
    )
}

fn read_with<T>(path: &Path, parse: fn(&str) -> Result<T>) -> Result<T> {
    parse(&files::read_text(path, &limits::CASE_FILE)?).map_err(|failure| failure.at(path.display()))
}

pub fn read_cases(path: &Path) -> Result<Vec<Case>> {
    read_with(path, parse_cases)
}

pub fn builtin_cases() -> Vec<Case> {
    parse_cases(include_str!("../../fixtures/requests.jsonl")).expect("the built-in requests are well formed")
}

pub fn read_saved(path: &Path) -> Result<Saved> {
    read_with(path, parse_saved)
}

pub fn read_run(path: &Path) -> Result<Run> {
    match read_saved(path)? {
        Saved::Run(run) => Ok(*run),
        Saved::PeerReport(_) => Err(holds_no_answers().at(path.display())),
    }
}
