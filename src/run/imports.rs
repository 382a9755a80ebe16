//! Imports other tools' files as runs: the Decision Index kit's `results.jsonl`, and `noulxp check` reports.

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Value, json};

use super::validity::invalid_file;
use super::{CaseResult, ModelInfo, Run, TargetKind};
use crate::task::case::lines::Line;
use crate::task::decision::read_reply;
use crate::task::{Json, Reply, Request};
use crate::util::{Failure, Result, files};

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Unsupported,
    Abstained,
    Error,
}

#[derive(Deserialize)]
struct Row {
    run_id: String,
    status: Status,
    payload: Option<Request>,
    #[serde(default)]
    payload_sha256: String,
    #[serde(default)]
    response: Value,
    #[serde(default)]
    error: Value,
    engine: Option<String>,
    completed_utc: Option<String>,
}

pub(super) fn read_results(lines: &[Line]) -> Result<Run> {
    // A resumed run repeats an id, and the last line wins.
    let mut rows = IndexMap::new();
    for line in lines {
        let row: Row = line.read(Ok)?;
        rows.insert(row.run_id.clone(), row);
    }
    let mut run = Run::named("");
    run.runtime.target = TargetKind::Imported;
    run.runtime.implementation = "Decision Index".into();
    for (id, row) in rows {
        run.runtime.backend = row.engine.unwrap_or_default();
        run.checked_at = run.checked_at.max(row.completed_utc.unwrap_or_default());
        let reason = row.error.as_str().unwrap_or_default();
        let reply = match row.status {
            Status::Ok => {
                let request = row.payload.clone().map_or_else(|| implied_request(&row.response), Ok)?;
                read_reply(&request, &row.response).ok_or_else(|| invalid_file(format!("row '{id}' has no answers")))?
            }
            Status::Unsupported | Status::Abstained => Reply::Refusal(reason.to_owned()),
            Status::Error => {
                let failure =
                    Failure::could_not_run(format!("row '{id}' ended in an error"), "resume the Decision Index run");
                run.error.get_or_insert(failure.with_detail(reason));
                continue;
            }
        };
        let mut result = CaseResult { id, request_sha256: row.payload_sha256, ..CaseResult::default() };
        row.payload.into_iter().for_each(|request| result.set_request(request));
        result.set_reply(reply);
        run.results.push(result);
    }
    Ok(run.with_rounding_settled())
}

/// `--compact` omits the request, but the answers still show each question's type and options.
fn implied_request(response: &Value) -> Result<Request> {
    let question = |(id, answer): (&String, &Value)| {
        let keys: Vec<&String> = answer["probabilities"].as_object().into_iter().flat_map(|map| map.keys()).collect();
        (id.clone(), json!({"type": answer["type"], "criteria": keys}))
    };
    let questions: IndexMap<_, _> = response["answers"].as_object().into_iter().flatten().map(question).collect();
    Request::compose(None, &questions)
}

/// The hash that the Decision Index kit computes for a request.
pub(super) fn payload_sha256(request: &Request) -> String {
    let json = request.json();
    let member = |key: &str| (key.to_owned(), json.get(key).cloned().unwrap_or(Json::Null));
    let payload = [("model".to_owned(), "jev-1.13.0".into()), member("state"), member("questions")];
    files::sha256(Json::Object(payload.into()).dumps_compact())
}

#[derive(Deserialize)]
struct Header {
    standard: String,
    package: ModelInfo,
    runtime: Value,
    #[serde(default)]
    machine: Value,
    #[serde(default)]
    checked_at: String,
}

pub(super) fn read_report(json: &str) -> Result<Run> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let Header { standard, package, runtime, machine, checked_at } = files::parse_json(json)?;
    let mut run = Run { standard, package, checked_at, summary: Some(files::parse_json(json)?), ..Run::named("") };
    run.machine.platform = text(&machine["platform"]);
    run.machine.machine = text(&machine["machine"]);
    run.machine.processor = text(&machine["processor"]);
    run.runtime.target = TargetKind::Imported;
    run.runtime.implementation = text(&runtime["implementation"]);
    run.runtime.backend = text(&runtime["backend"]);
    run.runtime.device = text(&runtime["device"]);
    run.runtime.precision = Deserialize::deserialize(&runtime["precision"]).ok();
    Ok(run)
}
