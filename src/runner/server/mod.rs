//! `--url`: detects a server's API and sends it the cases. Each API has its own file.

mod completion;
mod dialect;
mod generation;
mod generator;
mod hints;
mod http;
mod kserve;
mod llama_server;
mod ollama;
mod openai;
mod paths;
mod systemone;
mod tei;
mod token_texts;
mod tracked;
mod vllm;

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use dialect::{Dialect, Route, ServerAnswer, Truncation, as_claims};
use hints::{RequestHints, member};
pub use http::Server;
use http::{Http, Stop};
use kserve::Kserve;
use llama_server::LlamaServer;
use ollama::Ollama;
use openai::OpenAi;
use rayon::prelude::*;
use systemone::SystemOne;
use tei::Tei;
pub use tracked::Tracked;
use vllm::Vllm;

use super::progress::Progress;
use super::session::Session;
use crate::model::Model;
use crate::run::{CaseResult, CaveatKind, Observed, Run, Runtime, ServerClaims, TargetKind};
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
    /// The reference's results, by case.
    expected: HashMap<&'a str, &'a CaseResult>,
    /// The cases whose text we or the server truncated.
    truncated: HashSet<String>,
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
    (task, has_images): (Task, bool),
    (reference, model): (Option<&'a Run>, Option<&'a Model>),
    timeout: Duration,
) -> Result<Box<dyn Session + 'a>> {
    let http = Http::new(server, timeout);
    server.wait.map_or(Ok(()), |longest| http.wait_until_ready(longest))?;
    let api = match server.api {
        // Both serve decision models at `/v1/systemone`.
        None | Some(Api::LlamaServer | Api::Vllm) if task.has_questions() => Api::Systemone,
        None | Some(Api::Kserve) if has_images || task.takes_tensors() => Api::Kserve,
        Some(api) if has_images => {
            return Err(Failure::usage(
                format!("--api {api} takes no images"),
                "use a server of the Open Inference Protocol",
            ));
        }
        given => given.map_or_else(|| detect(&http), Ok)?,
    };
    let hints = RequestHints::new(task, server, reference, model);
    let mut observed = Observed { preprocessing: hints.preprocessing.clone(), ..requested(server, task, Some(api)) };
    // TEI has the model's files, and its own option for the prompt.
    if api == Api::Tei {
        (observed.preprocessing.prompt, observed.preprocessing.lower_case) = (None, None);
    }
    let of_clients = Preprocessing { max_length: None, ..observed.preprocessing.clone() }.left_to_clients();
    observed.runtime.server_settings = reference.iter().flat_map(|run| run.serve_with(api)).chain(of_clients).collect();
    let connection = Connection { http, api, task, device, reference, observed };
    match api {
        Api::Systemone => connection.start(SystemOne::ROUTES, |http| Ok(SystemOne(http))),
        Api::LlamaServer => connection.start(LlamaServer::ROUTES, |http| LlamaServer::start(http, hints)),
        Api::Ollama => connection.start(Ollama::ROUTES, |http| Ollama::start(http, hints, timeout)),
        Api::Vllm => connection.start(Vllm::ROUTES, |http| Vllm::start(http, hints)),
        Api::Kserve => {
            let vision = model.and_then(Model::arrays).and_then(|it| it.vision);
            if has_images && vision.is_none() {
                let message = "the server takes arrays, and making them from images needs the model's files";
                return Err(Failure::usage(message, "also pass the model"));
            }
            connection.start(Kserve::routes(task, has_images), |http| Kserve::start(http, vision))
        }
        Api::Tei => connection.start(Tei::ROUTES, |http| Tei::start(http, hints)),
        Api::Openai => connection.start(OpenAi::ROUTES, |http| OpenAi::start(http, hints, timeout)),
    }
}

/// A server whose API is known.
struct Connection<'a> {
    http: Http<'a>,
    api: Api,
    task: Task,
    device: Option<&'a Device>,
    reference: Option<&'a Run>,
    observed: Observed,
}

impl<'a> Connection<'a> {
    fn start<D: Dialect + 'a>(
        self,
        routes: impl IntoIterator<Item = Route<D>>,
        start: impl FnOnce(Http<'a>) -> Result<D>,
    ) -> Result<Box<dyn Session + 'a>> {
        let (Self { http, api, task, device, reference, mut observed }, mut routes) = (self, Vec::from_iter(routes));
        let Some(place) = routes.iter().position(|route| route.task == task) else {
            let how = if http.server.api.is_some() { "--api is" } else { "the server was detected as" };
            let offered = some_of(routes.iter().map(|route| route.task), 6);
            let message = format!("{how} {api}, which does not support the task {task}; it supports {offered}");
            return Err(Failure::usage(message, "set the API with --api, or call the server from a --command"));
        };
        let dialect = start(http.clone())?;
        observed.runtime.libraries = as_claims(&http, dialect.claims());
        let jobs =
            rayon::ThreadPoolBuilder::new().num_threads(http.server.jobs).build().map_err(anyhow::Error::from)?;
        let (route, expected) = (routes.swap_remove(place), reference.map(Run::by_id).unwrap_or_default());
        Ok(Box::new(Client { dialect, route, http, device, jobs, expected, truncated: HashSet::new(), observed }))
    }
}

impl<D: Dialect> Client<'_, D> {
    fn check_device(&mut self, has_answered: bool) -> Result<()> {
        let Some(claim) = self.dialect.device_claim(&self.http, self.device, has_answered)? else { return Ok(()) };
        self.observed.runtime.device = claim.device;
        claim.mismatch.map_or(Ok(()), Err)
    }

    fn check_flags_were_read(&self) -> Result<()> {
        let Server { positions, max_length, normalize, .. } = self.http.server;
        let situation = format!("for the task {} on this {}", self.route.task, self.observed.runtime.backend);
        positions
            .check_was_read(&situation)
            .and(max_length.check_was_read(&situation))
            .and(normalize.check_was_read(&situation))
    }

    fn as_sent(&self, case: &Case) -> Result<Case> {
        Ok(Case { request: self.observed.preprocessing.apply(&case.request)?, ..case.clone() })
    }

    /// Some APIs take no empty text, and an API without token ids cannot be sent a text as the reference truncated it.
    fn is_beyond_the_api(&self, sent: &Case, expected: &CaseResult) -> bool {
        let is_empty = member(&sent.request, "text") == "" && member(&sent.request, "text_pair").is_null();
        let is_too_long = expected.is_full && self.observed.runtime.api == Some(Api::Openai);
        expected.refusal.is_none() && (is_empty || is_too_long)
    }

    fn ask(&self, case: &Case) -> Result<(CaseResult, Option<Truncation>)> {
        let (send, sent, expected) = (self.route.one, &self.as_sent(case)?, self.expected.get(case.id.as_str()));
        if self.http.server.warm {
            let _ = send(&self.dialect, sent);
        }
        let unasked = expected.filter(|it| self.is_beyond_the_api(sent, it)).map(|it| Reply::Answers(it.unasked()));
        let ServerAnswer { reply, truncation } = match send(&self.dialect, sent) {
            Ok(answer) => answer,
            Err(Stop::Refused(why)) => unasked.unwrap_or(Reply::Refusal(why)).into(),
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
                self.truncated.extend(truncation.map(|_| result.id.clone()));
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

    fn run_paths(&mut self, results: &mut [CaseResult]) -> Result<()> {
        match self.dialect.tensor_paths(results)? {
            Some(paths) => self.observed.paths = paths,
            None => self.run_each_path(results)?,
        }
        Ok(())
    }

    fn finish(&mut self, results: &[CaseResult]) -> Result<()> {
        let has_answered = results.iter().any(|it| !it.paths.is_empty() || it.answers.values().any(Answer::is_asked));
        self.check_device(has_answered)?;
        let (runtime, claims) = (&mut self.observed.runtime, self.dialect.judged_claims());
        runtime.libraries.extend(claims.context.map(|tokens| ("context length".into(), tokens.to_string())));
        runtime.claims = ServerClaims { chat_prompt: runtime.claims.chat_prompt.take(), ..claims };
        Ok(())
    }

    fn observed(self: Box<Self>) -> Observed {
        let is_on_gpu = matches!(self.observed.runtime.api, Some(Api::Ollama | Api::Kserve))
            && self.observed.runtime.device == "gpu";
        let claim = "that the model is on a GPU is the server's claim, and cannot be observed";
        let claim = is_on_gpu.then(|| CaveatKind::ClaimedDevice.because(claim));
        let caveats = [self.dialect.caveats(), self.observed.caveats, Vec::from_iter(claim)].concat();
        Observed { caveats, ..self.observed }
    }
}
