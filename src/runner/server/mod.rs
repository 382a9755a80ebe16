//! `--url`: detects a server's API and sends it the cases. Each API has its own file.

mod dialect;
mod hints;
mod http;
mod llama_server;
mod ollama;
mod openai;
mod systemone;
mod tei;
mod token_texts;
mod tracked;
mod vllm;

use std::time::Duration;

use dialect::{Dialect, Route, ServerAnswer, Truncation, as_claims};
use hints::RequestHints;
pub use http::Server;
use http::{Http, Stop};
use llama_server::LlamaServer;
use ollama::Ollama;
use openai::OpenAi;
use rayon::prelude::*;
use systemone::SystemOne;
use tei::Tei;
pub use tracked::Tracked;
use vllm::Vllm;

use super::session::{Progress, Session};
use crate::model::Model;
use crate::run::{CaseResult, Observed, Run, Runtime, TargetKind};
use crate::settings::{Api, Device};
use crate::task::{Answer, Case, Preprocessing, Reply, Task};
use crate::util::{Failure, Result, some_of};

/// The number of requests per job between updates of the progress bar.
const STRIDE: usize = 4;

struct Client<'a, D> {
    dialect: D,
    route: Route<D>,
    http: Http<'a>,
    device: Option<&'a Device>,
    jobs: rayon::ThreadPool,
    observed: Observed,
}

pub fn requested(server: &Server, task: Task, api: Option<Api>) -> Observed {
    let address = Some(format!("{}{}", server.base, if task.has_questions() { systemone::ROUTE } else { "" }));
    let api = api.filter(|&api| api != Api::Systemone);
    let backend = api.map_or("server".into(), |api| format!("server ({api})"));
    let runtime = Runtime { target: TargetKind::Url, api, backend, address, ..Runtime::default() };
    Observed { runtime, ..Observed::default() }
}

/// Detects the API by endpoints that only one kind of server has.
fn detect(http: &Http) -> Result<Api> {
    let has = |route: &str, key: &str| http.page(route).map(|page| page.pointer(key).is_some());
    if has("/props", "/default_generation_settings")? || has("/props", "/build_info")? {
        return Ok(Api::LlamaServer);
    }
    if has("/api/version", "/version")? {
        return Ok(Api::Ollama);
    }
    if has("/info", "/model_id")? {
        return Ok(Api::Tei);
    }
    let is_vllm = http.page("/v1/models")?["data"][0]["owned_by"] == "vllm";
    Ok(if is_vllm { Api::Vllm } else { Api::Openai })
}

pub fn open<'a>(
    server: &'a Server,
    device: Option<&'a Device>,
    task: Task,
    (reference, model): (Option<&'a Run>, Option<&'a Model>),
    timeout: Duration,
) -> Result<Box<dyn Session + 'a>> {
    let http = Http::new(server, timeout);
    server.wait.map_or(Ok(()), |longest| http.wait_until_ready(longest))?;
    let api = match server.api {
        // Both serve decision models at `/v1/systemone`.
        None | Some(Api::LlamaServer | Api::Vllm) if task.has_questions() => Api::Systemone,
        given => given.map_or_else(|| detect(&http), Ok)?,
    };
    let hints = RequestHints::new(task, server, reference, model);
    let mut observed = Observed { preprocessing: hints.preprocessing.clone(), ..requested(server, task, Some(api)) };
    // TEI has the model's files, and its own option for the prompt.
    if api == Api::Tei {
        (observed.preprocessing.prompt, observed.preprocessing.lower_case) = (None, None);
    }
    observed.runtime.server_settings =
        Preprocessing { max_length: None, ..observed.preprocessing.clone() }.left_to_clients().collect();
    let connection = Connection { http, api, task, device, observed };
    match api {
        Api::Systemone => connection.start(&SystemOne::ROUTES, |http| Ok(SystemOne(http))),
        Api::LlamaServer => connection.start(&LlamaServer::ROUTES, |http| LlamaServer::start(http, hints)),
        Api::Ollama => connection.start(&Ollama::ROUTES, |http| Ollama::start(http, hints, timeout)),
        Api::Vllm => connection.start(&Vllm::ROUTES, |http| Vllm::start(http, hints)),
        Api::Tei => connection.start(&Tei::ROUTES, |http| Tei::start(http, hints)),
        Api::Openai => connection.start(&OpenAi::ROUTES, OpenAi::start),
    }
}

/// A server whose API is known.
struct Connection<'a> {
    http: Http<'a>,
    api: Api,
    task: Task,
    device: Option<&'a Device>,
    observed: Observed,
}

impl<'a> Connection<'a> {
    fn start<D: Dialect + 'a>(
        self,
        routes: &[Route<D>],
        start: impl FnOnce(Http<'a>) -> Result<D>,
    ) -> Result<Box<dyn Session + 'a>> {
        let Self { http, api, task, device, mut observed } = self;
        let Some(&route) = routes.iter().find(|(offered, _)| *offered == task) else {
            let how = if http.server.api.is_some() { "--api is" } else { "the server was detected as" };
            let offered = some_of(routes.iter().map(|(task, _)| task), 6);
            let message = format!("{how} {api}, which does not support the task {task}; it supports {offered}");
            return Err(Failure::usage(message, "set the API with --api, or call the server from a --command"));
        };
        let dialect = start(http.clone())?;
        observed.runtime.libraries = as_claims(&http, dialect.claims());
        let jobs =
            rayon::ThreadPoolBuilder::new().num_threads(http.server.jobs).build().map_err(anyhow::Error::from)?;
        Ok(Box::new(Client { dialect, route, http, device, jobs, observed }))
    }
}

impl<D: Dialect> Client<'_, D> {
    fn check_device(&mut self, has_answered: bool) -> Result<()> {
        let Some(claim) = self.dialect.device_claim(&self.http, self.device, has_answered)? else { return Ok(()) };
        let runtime = &mut self.observed.runtime;
        runtime.device = claim.device;
        runtime.libraries.extend(claim.context_length.map(|it| ("context length".into(), it.to_string())));
        claim.mismatch.map_or(Ok(()), Err)
    }

    fn check_flags_were_read(&self) -> Result<()> {
        let Server { positions, max_length, normalize, .. } = self.http.server;
        let situation = format!("for the task {} on this {}", self.route.0, self.observed.runtime.backend);
        positions
            .check_was_read(&situation)
            .and(max_length.check_was_read(&situation))
            .and(normalize.check_was_read(&situation))
    }

    fn ask(&self, case: &Case) -> Result<(CaseResult, Option<Truncation>)> {
        let (_, send) = self.route;
        let sent = &Case { request: self.observed.preprocessing.apply(&case.request)?, ..case.clone() };
        if self.http.server.warm {
            let _ = send(&self.dialect, sent);
        }
        let ServerAnswer { reply, truncation } = match send(&self.dialect, sent) {
            Ok(answer) => answer,
            Err(Stop::Refused(why)) => Reply::Refusal(why).into(),
            Err(Stop::Fault(why)) => Reply::Fault(why).into(),
            Err(Stop::Failed(failure)) => return Err(failure.at(format_args!("case '{}'", case.id))),
        };
        let cut_by_server = matches!(truncation, Some(Truncation::ByServer));
        Ok((CaseResult { cut_by_server, ..CaseResult::new(case, reply) }, truncation))
    }
}

impl<D: Dialect> Session for Client<'_, D> {
    fn prepare(&mut self, _: &[Case]) -> Result<()> {
        self.check_device(false)
    }

    fn answer(&mut self, cases: &[Case], results: &mut Vec<CaseResult>, progress: &Progress) -> Result<()> {
        for stride in cases.chunks(self.http.server.jobs * STRIDE) {
            let ask_all = || stride.par_iter().with_max_len(1).map(|case| self.ask(case)).collect::<Result<Vec<_>>>();
            for (result, truncation) in self.jobs.install(ask_all)? {
                if let Some(Truncation::ByUs(length)) = truncation {
                    let (lines, line) = (
                        &mut self.observed.runtime.server_settings,
                        format!("texts truncated to {length} tokens before sending, as in the reference"),
                    );
                    lines.extend(Some(line).filter(|line| !lines.contains(line)));
                }
                results.push(result);
            }
            // Until a case is answered, the server may not have loaded the model.
            if results.iter().flat_map(|result| result.answers.values()).any(Answer::is_asked) {
                self.check_device(true)?;
                self.check_flags_were_read()?;
            }
            progress.reach(results.len() as f64);
        }
        Ok(())
    }

    fn observed(self: Box<Self>) -> Observed {
        Observed { caveats: self.dialect.caveats(), ..self.observed }
    }
}
