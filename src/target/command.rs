//! `--command`: one process, with a request and a reply on each line.

use std::process::Command;
use std::time::Duration;

use serde_json::Value;

use super::answering::{Answering, check_claim, parse_reply};
use super::child::Child;
use super::progress::Progress;
use crate::case::Case;
use crate::failure::{Failure, Result};
use crate::model::flatten_provenance;
use crate::run::{CaseResult, Run, TargetKind};
use crate::settings::Device;
use crate::task::decision::has_error_and_answers;
use crate::task::{Labelling, Preprocessing, Reply, Task};
use crate::text::shorten;
use crate::{limits, secrets};

const PROTOCOL: &str = "write one JSON reply a line, and logs to stderr (docs/servers.md)";

pub struct Piped {
    child: Child,
    device: Option<Device>,
    greeted: bool,
}

impl Piped {
    pub fn start(line: &str, device: Option<Device>, timeout: Duration, run: &mut Run) -> Result<Self> {
        run.runtime.target = TargetKind::Command;
        run.runtime.backend = "command".into();
        run.runtime.address = Some(secrets::without_secrets(line));
        let mut shell = Command::new("/bin/sh");
        shell.arg("-c").arg(line);
        let child =
            Child::spawn("the command", shell, None, timeout, limits::LINE.most).and_then(Child::end_with_the_gate);
        let child = child
            .map_err(|error| Failure::could_not_run(format!("cannot start the command: {error}"), "run it by hand"))?;
        Ok(Self { child, device, greeted: false })
    }

    fn receive(&mut self) -> Result<Value> {
        let line = self.child.receive()?;
        parse_reply(&line).ok_or_else(|| garbage("a line that is not JSON", &line))
    }

    fn ask(&mut self, case: &Case, run: &mut Run) -> Result<Reply> {
        // A line break in JSON is never inside a string.
        self.child.send(case.request.text().replace(['\r', '\n'], " "));
        let (task, mut reply) = (run.task, self.receive()?);
        if !std::mem::replace(&mut self.greeted, true) {
            let answers = reply.get("answers").is_some() || task.read_answer(&case.request, &reply).is_some();
            let provenance = reply["provenance"].as_object().filter(|_| !answers).map(flatten_provenance);
            let stated = provenance.is_some();
            run.runtime.libraries = provenance.unwrap_or_default();
            run.preprocessing = Preprocessing::claimed(&run.runtime.libraries);
            let claim = run.runtime.libraries.get("device").cloned();
            run.runtime.device = claim.clone().unwrap_or_default();
            check_claim(self.device.as_ref(), claim.as_deref(), "the command")?;
            if stated {
                reply = self.receive()?;
            }
        }
        if run.labels.is_empty() && !task.is_decision() {
            run.labels = Labelling::order_in(&reply);
        }
        let answer = task.read_answer(&case.request, &reply);
        if has_error_and_answers(&reply) || (!task.is_decision() && !reply["error"].is_null() && answer.is_some()) {
            return Err(garbage("a reply with both an error and answers", reply.to_string().as_bytes()));
        }
        match reply.get("error").filter(|error| !error.is_null()) {
            Some(error) if error["type"] == "request_refused" => {
                Ok(Reply::Refusal(error["message"].as_str().unwrap_or_default().to_owned()))
            }
            Some(error) => {
                Err(Failure::could_not_run("the command reported an error that is no refusal", "mend the command")
                    .with_detail(&shorten(&error.to_string(), 500)))
            }
            None => answer.ok_or_else(|| {
                let what = match task {
                    Task::Decision => "a reply with no \"answers\"".to_owned(),
                    _ => format!("a reply that is not {}", task.definition().answer),
                };
                garbage(&what, reply.to_string().as_bytes())
            }),
        }
    }
}

fn garbage(what: &str, line: &[u8]) -> Failure {
    Failure::could_not_run(format!("the command wrote {what}"), PROTOCOL)
        .with_detail(&shorten(&String::from_utf8_lossy(line), 300))
}

impl Answering for Piped {
    fn answer(&mut self, cases: &[Case], run: &mut Run, progress: &Progress) -> Result<()> {
        for case in cases {
            let reply = self.ask(case, run).map_err(|failure| failure.at(format_args!("case '{}'", case.id)))?;
            run.results.push(CaseResult::new(case, reply));
            progress.reach(run.results.len() as f64);
        }
        Ok(())
    }

    /// With a line too many, the replies may not belong to the requests that they were matched with.
    fn finish(&mut self, run: &mut Run) -> Result<()> {
        self.child.finish().map_or(Ok(()), |line| Err(garbage("more lines than it was sent requests", &line)))?;
        let (status, log) = (self.child.exit_status(), self.child.last_words());
        if let Some(status) = status.filter(|status| !status.success()) {
            let message = format!("the command answered, and then failed ({status})");
            return Err(Failure::could_not_run(message, "read its last words, and run it by hand").with_detail(&log));
        }
        run.runtime.log = Some(log.trim().to_owned()).filter(|log| !log.is_empty());
        Ok(())
    }
}
