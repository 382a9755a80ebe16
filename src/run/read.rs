//! Reading files of answers: runs, conformance files, and other tools' results.

use std::fs;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::migrate::migrate;
use super::redact::ENCRYPTED_TOKENS_FORMAT;
use super::{CaseResult, ModelInfo, NEWEST_FORMAT, Observed, Run, RunContext, Runtime, TargetKind, imports};
use crate::task::case::lines::{Line, each_line, read_case, split};
use crate::task::{Answers, Labelling, Reply, Task};
use crate::util::{Failure, ProblemKind, Result, files, is_redacting, limits};

/// The keys in a file's first JSON value that identify its format.
#[derive(Deserialize)]
struct Signature {
    format_version: Option<u32>,
    cases_passed: Option<IgnoredAny>,
    run_id: Option<IgnoredAny>,
    status: Option<IgnoredAny>,
    questions: Option<IgnoredAny>,
    request: Option<IgnoredAny>,
}

pub enum Contents<'a> {
    Run(Box<Run>),
    Lines(Vec<Line<'a>>),
}

pub fn parse(text: &str) -> Result<Contents<'_>> {
    // For a file that is not a run, this fails within the first line.
    if let Some(run) = serde_json::from_str::<Run>(text).ok().filter(has_valid_format_version) {
        return Ok(Contents::Run(Box::new(without_verdict(run))));
    }
    let (lines, broken) = split(text);
    let empty = || Failure::invalid("the file contains no cases", "record it again, or use a different file");
    let first = lines.first().ok_or_else(|| broken.clone().unwrap_or_else(empty))?;
    let signature: Signature = first.read(Ok)?;
    let is_request = signature.questions.is_some() || signature.request.is_some();
    let is_index = signature.run_id.is_some() && signature.status.is_some() && !is_request;
    // Decision Index appends results as it runs, and itself ignores an incomplete last line.
    let unfinished =
        || !text.ends_with('\n') && lines.len() + 1 == text.lines().filter(|line| !line.trim().is_empty()).count();
    if let Some(failure) = broken.filter(|_| !(is_index && unfinished())) {
        return Err(failure);
    }
    let run = match signature.format_version {
        Some(version @ 1..=NEWEST_FORMAT) => {
            let task = files::parse_json::<Run>(text)?.task;
            let message = format!("format version {version} is not valid for a run of the {task} task");
            return Err(Failure::invalid(message, "upgrade driftgate, or record the file again if it was edited"));
        }
        Some(version) => {
            let message =
                format!("the run has format version {version}, but this driftgate supports up to {NEWEST_FORMAT}");
            return Err(Failure::invalid(message, "upgrade driftgate"));
        }
        None if signature.cases_passed.is_some() => imports::read_report(text)?,
        None if is_index => imports::read_results(&lines)?,
        None => return Ok(Contents::Lines(lines)),
    };
    Ok(Contents::Run(Box::new(run)))
}

fn has_valid_format_version(run: &Run) -> bool {
    let has_encrypted_tokens = run.format_version == ENCRYPTED_TOKENS_FORMAT && run.redacted && run.task.is_per_token();
    let has_paths = run.format_version == NEWEST_FORMAT && !run.paths.is_empty();
    has_encrypted_tokens || has_paths || run.format_version == run.plain_format()
}

/// A report is a run plus a verdict. This removes the verdict, so that the run can be judged again.
fn without_verdict(run: Run) -> Run {
    let mut run = migrate(run);
    if is_redacting() && !run.redacted {
        run.redact_messages();
    }
    let error = run.error.filter(|error| error.kind != ProblemKind::Placement || run.results.is_empty());
    Run { error, caveats: run.caveats.iter().filter(|it| !it.is_from_verdict()).cloned().collect(), ..run }
}

#[derive(Deserialize)]
struct RecordedError {
    message: String,
}

#[derive(Deserialize)]
struct RecordedLine<Expected> {
    expected: Option<Expected>,
    error: Option<RecordedError>,
}

impl<Expected> RecordedLine<Expected> {
    fn reply(self, read: impl FnOnce(Expected) -> Result<Reply>) -> Result<Reply> {
        match (self.expected, self.error) {
            (Some(expected), None) => read(expected),
            (None, Some(error)) => Ok(Reply::Refusal(error.message)),
            _ => Err(Failure::invalid(
                "the case needs either \"expected\" or \"error\"",
                "to record answers for requests, use `driftgate record --requests`",
            )),
        }
    }
}

/// Detected from the first answer. Unreadable lines are skipped here, and reported when all lines are parsed.
fn task_and_labels(lines: &[Line]) -> (Task, Vec<String>) {
    let task = |line: &Line| {
        let expected = line.read(|recorded: RecordedLine<Value>| Ok(recorded.expected)).ok()??;
        let task = Task::of_answer(&read_case(line).ok()?.request, &expected);
        Some((task, if task.has_questions() { Vec::new() } else { Labelling::order_in(&expected) }))
    };
    lines.iter().find_map(task).unwrap_or_default()
}

fn read_recorded(line: &Line, task: Task) -> Result<CaseResult> {
    let case = read_case(line)?;
    let read = |expected: Value| {
        task.check_request(&case.request)?;
        let shape = format!("write \"expected\" as {}", task.definition().answer);
        match task.read_answer(&case.request, &expected) {
            Some(Reply::Fault(fault)) => Err(Failure::invalid(fault, shape)),
            Some(reply) => Ok(reply),
            None => Err(Failure::invalid(format!("the answer does not match the first line's task, {task}"), shape)),
        }
    };
    let reply = match task.has_questions() {
        true => line.read(|it: RecordedLine<Answers>| it.reply(|answers| Ok(Reply::Answers(answers))))?,
        false => line.read(|it: RecordedLine<Value>| it.reply(read))?,
    };
    Ok(CaseResult::new(&case, reply))
}

fn parse_saved(text: &str) -> Result<Run> {
    match parse(text)? {
        Contents::Run(run) => Ok(*run),
        Contents::Lines(lines) => {
            let (task, labels) = task_and_labels(&lines);
            let results = each_line(&lines, |line| read_recorded(line, task))?;
            let package = ModelInfo { conformance_sha256: Some(files::sha256(text)), ..ModelInfo::default() };
            let runtime = Runtime { target: TargetKind::Imported, ..Runtime::default() };
            let context = RunContext { task, package, ..RunContext::default() };
            let mut run = Run::new(context, Observed { runtime, labels, results, ..Observed::default() });
            run.settle_labels();
            Ok(run)
        }
    }
}

/// Parses a run without loading the file's text into memory. Other files give `None`, usually within their first line.
pub fn stream_run(path: &Path) -> Option<Run> {
    let size = fs::metadata(path).ok().filter(|file| file.is_file() && !files::is_stdio(path))?.len();
    limits::RUN_FILE.admit(size as usize).ok()?;
    let run = serde_json::from_reader(BufReader::with_capacity(1 << 16, File::open(path).ok()?));
    run.ok().filter(has_valid_format_version).map(without_verdict)
}

/// Reads a run, which may contain only a summary.
pub fn read_saved(path: &Path) -> Result<Run> {
    let run = match stream_run(path) {
        Some(run) => Ok(run),
        None => parse_saved(&files::read_text(path, &limits::CASE_FILE)?),
    };
    run.and_then(|run| run.with_arrays_beside(path))
        .and_then(|run| run.check_results().map(|()| run))
        .map_err(|failure| failure.at(path.display()))
}

/// Reads a run, and fails if it contains only a summary.
pub fn read_run(path: &Path) -> Result<Run> {
    let run = read_saved(path)?;
    run.require_answers().map(|()| run).map_err(|failure| failure.at(path.display()))
}
