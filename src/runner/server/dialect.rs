//! The trait that each API implements, and the helpers that they share.

use serde_json::{Value, json};

use super::generator::Generator;
use super::hints::RequestHints;
use super::http::{Http, HttpResult, Stop};
use crate::run::{CaseResult, Caveat, CaveatKind, PathRun, ServerClaims};
use crate::runner::session::check_claim;
use crate::settings::{Assignments, Device};
use crate::task::{Case, Reply, Request, Task, TopList, Values, sigmoid, top_lists, truncate};
use crate::util::{Failure, ProblemKind, Result, private};

pub trait Dialect: Sync {
    /// What the server reports about itself: its version, weights, data type and limits.
    fn claims(&self) -> Vec<(&'static str, Value)> {
        Vec::new()
    }

    /// The claims that are judged against the reference.
    fn judged_claims(&self) -> ServerClaims {
        ServerClaims::default()
    }

    /// For a language model.
    fn generator(&self) -> Option<(&dyn Generator, &RequestHints<'_>)> {
        None
    }

    /// For the task `tensors`: runs the other execution paths.
    fn tensor_paths(&self, _results: &mut [CaseResult]) -> Result<Option<Vec<PathRun>>> {
        Ok(None)
    }

    /// The most texts that one request may hold.
    fn longest_list(&self) -> usize {
        usize::MAX
    }

    /// What could not be checked through this API. Called after the cases have run.
    fn caveats(&self) -> Vec<Caveat> {
        Vec::new()
    }

    /// Called before the first case, and again as cases are answered. `None` if there is nothing new to report.
    fn device_claim(&self, http: &Http, requested: Option<&Device>, has_answered: bool) -> Result<Option<DeviceClaim>> {
        if has_answered {
            return Ok(None);
        }
        let claim = http.claimed_device(requested.is_some())?;
        let mismatch = check_claim(requested, claim.as_deref(), "the server").err();
        Ok(Some(DeviceClaim { device: claim.unwrap_or_default(), mismatch }))
    }
}

/// A task that an API supports, and the functions that send one case of it, or several in one request.
pub struct Route<D> {
    pub task: Task,
    pub one: fn(&D, &Case) -> HttpResult<ServerAnswer>,
    pub list: Option<SendList<D>>,
}

type SendList<D> = fn(&D, &[Case]) -> HttpResult<Vec<ServerAnswer>>;

/// Sends one case to a route that takes lists.
pub fn alone<D>(dialect: &D, send: SendList<D>, case: &Case) -> HttpResult<ServerAnswer> {
    Ok(send(dialect, std::slice::from_ref(case))?.remove(0))
}

pub struct DeviceClaim {
    pub device: String,
    /// Set if this is not the requested device.
    pub mismatch: Option<Failure>,
}

impl DeviceClaim {
    /// For a server that says only `cpu` or `gpu`. `reported` is what it said, in words.
    pub fn of_kind(device: &str, requested: Option<&Device>, reported: &str, next: &str) -> Self {
        let wanted = |requested: &Device| if *requested == Device::Cpu { "cpu" } else { "gpu" };
        let mismatch = requested.filter(|&requested| *requested != Device::Auto && device != wanted(requested));
        let mismatch = mismatch.map(|requested| {
            let message = format!("--device {requested} was requested, but {reported}");
            Failure::not_as_asked(message, next).of_kind(ProblemKind::WrongDevice)
        });
        Self { device: device.to_owned(), mismatch }
    }
}

pub struct ServerAnswer {
    pub reply: Reply,
    /// Who truncated the text, if it was too long.
    pub truncation: Option<Truncation>,
}

#[derive(Clone, Copy)]
pub enum Truncation {
    /// To this many tokens, to match the reference.
    ByUs(usize),
    ByServer,
}

impl From<Reply> for ServerAnswer {
    fn from(reply: Reply) -> Self {
        Self { reply, truncation: None }
    }
}

impl ServerAnswer {
    /// `answer` is in the task's own JSON format, so it is validated exactly like a command's reply.
    pub fn of(task: Task, request: &Request, answer: &Value, truncation: Option<Truncation>) -> Self {
        let reply = task.read_answer(request, answer).expect("the answer has the task's key");
        Self { reply, truncation }
    }

    /// For a request that this API cannot be sent.
    pub fn unasked(task: Task) -> Self {
        Reply::Answers([(task.definition().answer_id.to_owned(), Values::Unasked.into())].into()).into()
    }

    pub fn last_position(case: &Case, ids: &[u32], list: TopList) -> Self {
        let lists = std::iter::repeat_n(None, ids.len().saturating_sub(1)).chain([Some(list)]).collect();
        top_lists(&case.request, ids, 0, lists).into()
    }

    pub fn embedding(
        request: &Request,
        vector: &Value,
        ids: Option<&[u32]>,
        truncation: Option<Truncation>,
    ) -> HttpResult<Self> {
        if vector.as_array().is_some_and(|all| !all.is_empty() && all.iter().all(|it| it.as_f64() == Some(0.0))) {
            return Err(Stop::Fault("the server returned an all-zero vector, as some do when embedding fails".into()));
        }
        Ok(Self::of(Task::Embed, request, &json!({"embedding": vector, "tokens": ids}), truncation))
    }
}

/// The `key` of each of `count` results, sorted by `index`, since servers may return them in any order.
pub fn by_index(http: &Http, results: &Value, key: &str, count: usize) -> HttpResult<Vec<Value>> {
    let results = results.as_array().ok_or_else(|| http.malformed("has no list of results", results))?;
    let mut ordered = vec![None; count];
    for result in results {
        let index = &result["index"];
        let Some(place @ None) = index.as_u64().and_then(|index| ordered.get_mut(index as usize)) else {
            return Err(Stop::Fault(format!(
                "a result's index, {}, is missing, repeated or out of range",
                private(index)
            )));
        };
        *place = Some(result[key].clone());
    }
    let missing = |index| Stop::Fault(format!("the server returned no result for input {index}"));
    ordered.into_iter().enumerate().map(|(index, result)| result.ok_or_else(|| missing(index))).collect()
}

/// Tries without truncation first, so that a server cannot truncate silently and a failure can report the cause.
pub fn truncate_if_refused(ask: impl Fn(bool) -> HttpResult<Value>) -> HttpResult<(Value, Option<Truncation>)> {
    match ask(false) {
        Err(Stop::Refused(_)) => Ok((ask(true)?, Some(Truncation::ByServer))),
        reply => Ok((reply?, None)),
    }
}

pub fn token_ids(http: &Http, list: &Value) -> HttpResult<Vec<u32>> {
    serde_json::from_value(list.clone()).map_err(|_| http.malformed("has no list of token ids", list))
}

/// Truncates `ids` to `max_length`. `tokenize` calls the server, with or without special tokens.
pub fn truncate_to(
    max_length: Option<usize>,
    ids: Vec<u32>,
    tokenize: impl Fn(&str, bool) -> HttpResult<Vec<u32>>,
) -> HttpResult<(Vec<u32>, Option<Truncation>)> {
    match max_length.filter(|&max_length| ids.len() > max_length) {
        Some(max_length) => Ok((truncate(ids, max_length, tokenize)?, Some(Truncation::ByUs(max_length)))),
        None => Ok((ids, None)),
    }
}

pub fn top_k_cap(cap: usize) -> Caveat {
    CaveatKind::TopKCap.because(format!("the server returns only the top {cap} tokens at each position"))
}

pub fn no_token_ids() -> Caveat {
    CaveatKind::NoTokenIds.because("the server's API has no token ids, so tokenization was not compared")
}

pub fn no_logprobs(position: usize) -> Stop {
    Stop::Fault(format!("the server returned no log-probabilities after token {position}"))
}

pub fn as_claims(http: &Http, claims: Vec<(&'static str, Value)>) -> Assignments {
    let stated = claims.into_iter().filter(|(_, value)| !value.is_null() && *value != "");
    let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    stated.map(|(name, value)| (name.to_owned(), http.without_token(&text(value)))).collect()
}

/// The logits behind the scores that a default client gets, which may have gone through a sigmoid. `raw` is the same
/// request's without one: it tells which, and stands in where the sigmoid has saturated.
pub fn as_logits(served: Vec<Value>, raw: Vec<Value>) -> Vec<Value> {
    const SATURATED: f64 = 1e-4;
    let pairs = served.iter().zip(&raw).map(|(served, raw)| served.as_f64().zip(raw.as_f64()));
    let Some(pairs) = pairs.collect::<Option<Vec<_>>>() else { return vec![Value::Null; raw.len()] };
    let distance = |convert: fn(f64) -> f64| pairs.iter().map(|&(it, raw)| (it - convert(raw)).abs()).sum::<f64>();
    if distance(|raw| raw) <= distance(sigmoid) {
        return served;
    }
    let logit = |&(p, raw): &(f64, f64)| {
        let is_saturated = !(SATURATED..1.0 - SATURATED).contains(&p) && (p - sigmoid(raw)).abs() < SATURATED;
        json!(if is_saturated { raw } else { (p / (1.0 - p)).ln() })
    };
    pairs.iter().map(logit).collect()
}
