//! `--url`: telling a server's API, and asking it. One file for each API.

mod dialect;
mod hints;
mod http;
mod llama_server;
mod ollama;
mod openai;
mod spelling;
mod systemone;
mod tei;
mod vllm;

use std::time::Duration;

use dialect::{Dialect, Route, ServerAnswer, Truncation, as_claims};
use hints::RequestHints;
pub use http::Server;
use http::{Http, HttpResult, Stop};
use llama_server::LlamaServer;
use ollama::Ollama;
use openai::OpenAi;
use rayon::prelude::*;
use systemone::SystemOne;
use tei::Tei;
use vllm::Vllm;

use super::session::{Progress, Session};
use crate::model::Model;
use crate::run::{CaseResult, Observed, Run, Runtime, TargetKind};
use crate::settings::{Api, Device};
use crate::task::{Answer, Case, Reply, Task};
use crate::util::{Failure, Result, some_of};

/// Requests between two updates of the progress bar, for each job.
const STRIDE: usize = 4;

pub struct Client<'a> {
    api: Box<dyn Routed + 'a>,
    device: Option<&'a Device>,
    jobs: rayon::ThreadPool,
    observed: Observed,
}

pub fn requested(server: &Server, task: Task, api: Option<Api>) -> Observed {
    let address = Some(format!("{}{}", server.base, if task.has_questions() { systemone::ROUTE } else { "" }));
    let api = api.filter(|&api| api != Api::Systemone);
    let backend = api.map_or("server".into(), |api| format!("server ({api})"));
    Observed {
        runtime: Runtime { target: TargetKind::Url, api, backend, address, ..Runtime::default() },
        ..Observed::default()
    }
}

/// By a page that only that server has.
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

/// A dialect, with its route for the task at hand.
trait Routed: Sync {
    fn dialect(&self) -> &dyn Dialect;

    fn ask(&self, case: &Case) -> HttpResult<ServerAnswer>;
}

impl<D: Dialect> Routed for (D, Route<D>) {
    fn dialect(&self) -> &dyn Dialect {
        &self.0
    }

    fn ask(&self, case: &Case) -> HttpResult<ServerAnswer> {
        (self.1.1)(&self.0, case)
    }
}

fn connect<'a>(api: Api, http: Http<'a>, hints: RequestHints<'a>, timeout: Duration) -> Result<Box<dyn Routed + 'a>> {
    fn route<'a, D: Dialect + 'a>(
        routes: &[Route<D>],
        (task, api): (Task, String),
        start: impl FnOnce() -> Result<D>,
    ) -> Result<Box<dyn Routed + 'a>> {
        let Some(&route) = routes.iter().find(|(offered, _)| *offered == task) else {
            let offered = some_of(routes.iter().map(|(task, _)| task), 6);
            let message = format!("{api}, which has no task {task}; its tasks are {offered}");
            return Err(Failure::usage(message, "name its API with --api, or ask it through a --command"));
        };
        Ok(Box::new((start()?, route)))
    }
    let how = if http.server.api.is_some() { "--api names" } else { "by its own answers, the server speaks" };
    let wanted = (hints.task, format!("{how} {api}"));
    match api {
        Api::Systemone => route(&SystemOne::ROUTES, wanted, || Ok(SystemOne(http))),
        Api::LlamaServer => route(&LlamaServer::ROUTES, wanted, || LlamaServer::start(http, hints)),
        Api::Ollama => route(&Ollama::ROUTES, wanted, || Ollama::start(http, hints, timeout)),
        Api::Vllm => route(&Vllm::ROUTES, wanted, || Vllm::start(http, hints)),
        Api::Tei => route(&Tei::ROUTES, wanted, || Tei::start(http, hints)),
        Api::Openai => route(&OpenAi::ROUTES, wanted, || OpenAi::start(http)),
    }
}

impl<'a> Client<'a> {
    pub fn open(
        server: &'a Server,
        device: Option<&'a Device>,
        task: Task,
        (reference, model): (Option<&'a Run>, Option<&'a Model>),
        timeout: Duration,
    ) -> Result<Self> {
        let http = Http::new(server, timeout);
        server.wait.map_or(Ok(()), |longest| http.wait_until_ready(longest))?;
        let api = match server.api {
            // Both serve decision models at that route.
            None | Some(Api::LlamaServer | Api::Vllm) if task.has_questions() => Api::Systemone,
            given => given.map_or_else(|| detect(&http), Ok)?,
        };
        let hints = RequestHints::new(task, server, reference, model);
        let mut observed =
            Observed { preprocessing: hints.preprocessing.clone(), ..requested(server, task, Some(api)) };
        let api = connect(api, http, hints, timeout)?;
        observed.runtime.libraries = as_claims(api.dialect().http(), api.dialect().claims());
        let jobs = rayon::ThreadPoolBuilder::new().num_threads(server.jobs).build().map_err(anyhow::Error::from)?;
        Ok(Self { api, device, jobs, observed })
    }

    fn check_device(&mut self, has_answered: bool) -> Result<()> {
        let Some(claim) = self.api.dialect().device_claim(self.device, has_answered)? else { return Ok(()) };
        self.observed.runtime.device = claim.device;
        self.observed
            .runtime
            .libraries
            .extend(claim.context_length.map(|it| ("context length".into(), it.to_string())));
        claim.mismatch.map_or(Ok(()), Err)
    }

    fn ask(&self, case: &Case) -> Result<(CaseResult, Option<Truncation>)> {
        if self.api.dialect().http().server.warm {
            let _ = self.api.ask(case);
        }
        let ServerAnswer { reply, cut } = match self.api.ask(case) {
            Ok(said) => said,
            Err(Stop::Refused(why)) => Reply::Refusal(why).into(),
            Err(Stop::Fault(why)) => Reply::Fault(why).into(),
            Err(Stop::Failed(failure)) => return Err(failure.at(format_args!("case '{}'", case.id))),
        };
        Ok((
            CaseResult { cut_by_server: matches!(cut, Some(Truncation::ByServer)), ..CaseResult::new(case, reply) },
            cut,
        ))
    }
}

impl Session for Client<'_> {
    fn prepare(&mut self) -> Result<()> {
        self.check_device(false)
    }

    fn answer(&mut self, cases: &[Case], results: &mut Vec<CaseResult>, progress: &Progress) -> Result<()> {
        for stride in cases.chunks(self.api.dialect().http().server.jobs * STRIDE) {
            let ask_all = || stride.par_iter().with_max_len(1).map(|case| self.ask(case)).collect::<Result<Vec<_>>>();
            for (result, cut) in self.jobs.install(ask_all)? {
                if let Some(Truncation::ByUs(length)) = cut {
                    self.observed.runtime.server_settings =
                        vec![format!("texts cut to {length} tokens before they are sent, as the reference's were")];
                }
                results.push(result);
            }
            // Until a case is answered, the server may not have loaded the model.
            if results.iter().flat_map(|result| result.answers.values()).any(Answer::is_asked) {
                self.check_device(true)?;
            }
            progress.reach(results.len() as f64);
        }
        Ok(())
    }

    fn observed(self: Box<Self>) -> Observed {
        Observed { caveats: self.api.dialect().caveats(), ..self.observed }
    }
}
