//! `--command`: one process that exchanges requests and replies as JSON lines.

use std::process::Command;
use std::time::Duration;

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::Value;

use super::child::{Child, Framing};
use super::progress::Progress;
use super::session::{Session, check_claim, parse_reply};
use crate::run::{CaseResult, Observed, Runtime, TargetKind, flatten_provenance};
use crate::settings::Device;
use crate::task::decision::has_error_and_answers;
use crate::task::images::{ImageRequest, is_image};
use crate::task::tensors::whole_request;
use crate::task::{Case, Labelling, Preprocessing, Reply, Task, Values};
use crate::util::{Failure, Result, limits, secrets, shorten};

const PROTOCOL: &str = "write one JSON reply per line to stdout, and send logs to stderr (docs/servers.md)";

pub struct Piped {
    child: Child,
    device: Option<Device>,
    task: Task,
    seen_first_line: bool,
    observed: Observed,
}

pub fn requested(line: &str) -> Observed {
    let (backend, address) = ("command".into(), Some(secrets::without_secrets(line)));
    let runtime = Runtime { target: TargetKind::Command, backend, address, ..Runtime::default() };
    Observed { runtime, ..Observed::default() }
}

impl Piped {
    pub fn open(line: &str, task: Task, device: Option<Device>, timeout: Duration) -> Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.arg("-c").arg(line);
        let framing = Framing::Lines(if task.takes_tensors() { limits::ARRAY_REPLY.most } else { limits::LINE.most });
        let child = Child::spawn("the command", shell, None, timeout, framing).and_then(Child::kill_with_parent);
        let child = child
            .map_err(|error| Failure::could_not_run(format!("cannot start the command: {error}"), "run it by hand"))?;
        Ok(Self { child, device, task, seen_first_line: false, observed: requested(line) })
    }

    fn receive(&mut self) -> Result<Value> {
        let line = self.child.receive()?;
        parse_reply(&line).ok_or_else(|| protocol_error("a line that is not JSON", &line))
    }

    fn ask(&mut self, case: &Case) -> Result<CaseResult> {
        let line = match self.task.takes_tensors() {
            _ if is_image(&case.request) => {
                serde_json::to_string(&ImageRequest::of(&case.request)?.whole()?).expect("it is JSON")
            }
            true => whole_request(&case.request)?,
            // JSON has no raw line breaks inside strings, so replacing them is safe.
            false => case.request.text().replace(['\r', '\n'], " "),
        };
        self.child.send((line + "\n").into());
        let (task, mut reply) = (self.task, self.receive()?);
        if !std::mem::replace(&mut self.seen_first_line, true) {
            let answers = reply.get("answers").is_some() || task.read_answer(&case.request, &reply).is_some();
            let provenance = reply["provenance"].as_object().filter(|_| !answers).map(flatten_provenance);
            let has_provenance = provenance.is_some();
            self.observed.runtime.libraries = provenance.unwrap_or_default();
            self.observed.preprocessing = Preprocessing::claimed(&self.observed.runtime.libraries);
            let claim = self.observed.runtime.libraries.get("device").cloned();
            self.observed.runtime.device = claim.clone().unwrap_or_default();
            check_claim(self.device.as_ref(), claim.as_deref(), "the command")?;
            if has_provenance {
                reply = self.receive()?;
            }
        }
        if self.observed.labels.is_empty() && !task.has_questions() {
            self.observed.labels = Labelling::order_in(&reply);
        }
        let (answer, error) = (task.read_answer(&case.request, &reply), &reply["error"]);
        if has_error_and_answers(&reply) || (!task.has_questions() && !error.is_null() && answer.is_some()) {
            return Err(protocol_error("a reply with both an error and answers", reply.to_string().as_bytes()));
        }
        if error["type"] == "request_refused" {
            return Ok(CaseResult::new(case, Reply::Refusal(error["message"].as_str().unwrap_or_default().to_owned())));
        }
        if !error.is_null() {
            let failure =
                Failure::could_not_run("the command reported an error that is not a refusal", "fix the command");
            return Err(failure.with_detail(&shorten(&error.to_string(), 500)));
        }
        let what = format!("a reply that is not {}", task.definition().answer);
        let answer = answer.ok_or_else(|| protocol_error(&what, reply.to_string().as_bytes()))?;
        let outputs =
            reply.get("outputs").and_then(|outputs| IndexMap::<String, Box<[f32]>>::deserialize(outputs).ok());
        let outputs: IndexMap<_, _> =
            outputs.into_iter().flatten().map(|(name, values)| (name, Values::Vector(values).into())).collect();
        Ok(CaseResult { outputs: outputs.into(), ..CaseResult::new(case, answer) })
    }
}

fn protocol_error(what: &str, line: &[u8]) -> Failure {
    Failure::could_not_run(format!("the command wrote {what}"), PROTOCOL)
        .with_detail(&shorten(&String::from_utf8_lossy(line), 300))
}

impl Session for Piped {
    fn answer(&mut self, cases: &[Case], results: &mut Vec<CaseResult>, progress: &Progress) -> Result<()> {
        for case in cases {
            let result = self.ask(case).map_err(|failure| failure.at(format_args!("case '{}'", case.id)))?;
            results.push(result);
            progress.reach(results.len() as f64);
        }
        Ok(())
    }

    /// If there is an extra line, replies may have been matched with the wrong requests.
    fn finish(&mut self, _: &[CaseResult]) -> Result<()> {
        self.child
            .finish()
            .map_or(Ok(()), |line| Err(protocol_error("more lines than the number of requests", &line)))?;
        let (status, log) = (self.child.exit_status(), self.child.stderr_tail());
        if let Some(status) = status.filter(|status| !status.success()) {
            let message = format!("the command answered, but then failed ({status})");
            return Err(Failure::could_not_run(message, "see its stderr above, and run it by hand").with_detail(&log));
        }
        self.observed.runtime.log = Some(log.trim().to_owned()).filter(|log| !log.is_empty());
        Ok(())
    }

    fn observed(self: Box<Self>) -> Observed {
        self.observed
    }
}
