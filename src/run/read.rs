//! Reading files of answers: runs, conformance files, and other tools' results.

use std::path::Path;

use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{CaseResult, FORMAT_VERSION, Run, TargetKind, decision_index, noulxp_report};
use crate::case::lines::{Line, each_line, read_case, split};
use crate::failure::{Failure, Outcome, Result};
use crate::task::{Answer, Reply};
use crate::{files, limits};

/// How the messages start with which a report's `error` repeats its verdict on placement.
const FALLBACKS: [&str; 4] =
    ["work fell back from ", "nothing ran on ", "layers were left off ", "there is no evidence of where"];

/// The members by which a file's first value tells its format.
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
    // Most large files are runs, which this reads in one pass. Any other file fails here within its first line.
    if let Some(run) = serde_json::from_str::<Run>(text).ok().filter(|run| run.format_version == FORMAT_VERSION) {
        return Ok(Contents::Run(Box::new(without_verdict(run))));
    }
    let (lines, broken) = split(text);
    let empty = || Failure::invalid("it holds no cases", "record it again, or name another file");
    let first = lines.first().ok_or_else(|| broken.clone().unwrap_or_else(empty))?;
    let signature: Signature = first.read(Ok)?;
    let is_request = signature.questions.is_some() || signature.request.is_some();
    let is_index = signature.run_id.is_some() && signature.status.is_some() && !is_request;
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
        None if signature.cases_passed.is_some() => noulxp_report::read_report(text)?,
        None if is_index => decision_index::read_results(&lines)?,
        None => return Ok(Contents::Lines(lines)),
    };
    Ok(Contents::Run(Box::new(run)))
}

/// A report is a run with a verdict mixed in. This takes the verdict out again, so that the run can be judged afresh.
fn without_verdict(mut run: Run) -> Run {
    let is_fallback = |error: &mut Failure| {
        error.outcome == Outcome::NotAsAsked && FALLBACKS.iter().any(|start| error.message.starts_with(start))
    };
    if !run.results.is_empty() {
        run.error.take_if(is_fallback);
    }
    run.narrowed.retain(|narrowing| !narrowing.is_of_a_verdict());
    run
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

fn parse_saved(text: &str) -> Result<Run> {
    let run = match parse(text)? {
        Contents::Run(run) => *run,
        Contents::Lines(lines) => {
            let mut run = Run { results: each_line(&lines, read_recorded)?, ..Run::named("") };
            run.runtime.target = TargetKind::Imported;
            run.package.conformance_sha256 = Some(files::sha256(text));
            run
        }
    };
    run.check_results().map(|()| run)
}

/// A run, which may hold only a summary.
pub fn read_saved(path: &Path) -> Result<Run> {
    parse_saved(&files::read_text(path, &limits::CASE_FILE)?).map_err(|failure| failure.at(path.display()))
}

/// A run that holds answers.
pub fn read_run(path: &Path) -> Result<Run> {
    let run = read_saved(path)?;
    run.require_answers().map(|()| run).map_err(|failure| failure.at(path.display()))
}
