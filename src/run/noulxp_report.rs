//! A report of `noulxp check`, as a run that has a summary in place of answers.

use serde::Deserialize;
use serde_json::Value;

use super::{Machine, PackageInfo, Run, TargetKind};
use crate::util::{Result, files};

#[derive(Deserialize)]
struct Header {
    standard: String,
    package: PackageInfo,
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
    run.machine = Machine {
        platform: text(&machine["platform"]),
        machine: text(&machine["machine"]),
        processor: text(&machine["processor"]),
        ..Machine::default()
    };
    run.runtime.target = TargetKind::Imported;
    run.runtime.implementation = text(&runtime["implementation"]);
    run.runtime.backend = text(&runtime["backend"]);
    run.runtime.device = text(&runtime["device"]);
    run.runtime.precision = Deserialize::deserialize(&runtime["precision"]).ok();
    Ok(run)
}
