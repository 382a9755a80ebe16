//! What each API's file provides, and what they share.

use serde_json::{Value, json};

use super::http::{Http, HttpResult, Stop};
use crate::run::{Caveat, CaveatKind};
use crate::runner::session::check_claim;
use crate::settings::{Assignments, Device};
use crate::task::{Case, Reply, Request, Task, truncate};
use crate::util::{Failure, Result};

pub trait Dialect: Sync {
    /// What the server says of itself: its version, weights, type and limits.
    fn claims(&self) -> Vec<(&'static str, Value)> {
        Vec::new()
    }

    /// What this API could not show, now that it has been asked.
    fn caveats(&self) -> Vec<Caveat> {
        Vec::new()
    }

    /// Asked before the first case, and again as cases are answered. `None` where it has nothing new to say.
    fn device_claim(&self, http: &Http, asked: Option<&Device>, has_answered: bool) -> Result<Option<DeviceClaim>> {
        if has_answered {
            return Ok(None);
        }
        let claim = http.claimed_device(asked.is_some())?;
        let mismatch = check_claim(asked, claim.as_deref(), "the server").err();
        Ok(Some(DeviceClaim { device: claim.unwrap_or_default(), mismatch, context_length: None }))
    }
}

/// A task that an API offers, and how one case of it is asked.
pub type Route<D> = (Task, fn(&D, &Case) -> HttpResult<ServerAnswer>);

pub struct DeviceClaim {
    pub device: String,
    /// It is not the device that was asked for.
    pub mismatch: Option<Failure>,
    pub context_length: Option<u64>,
}

pub struct ServerAnswer {
    pub reply: Reply,
    /// Where the text was too long, who cut it.
    pub cut: Option<Truncation>,
}

#[derive(Clone, Copy)]
pub enum Truncation {
    /// As the reference did, to this many tokens.
    ByUs(usize),
    ByServer,
}

impl From<Reply> for ServerAnswer {
    fn from(reply: Reply) -> Self {
        Self { reply, cut: None }
    }
}

impl ServerAnswer {
    /// `answer` is in the task's own form, and so is held to the same rules as a command's.
    pub fn of(task: Task, request: &Request, answer: &Value, cut: Option<Truncation>) -> Self {
        let reply = task.read_answer(request, answer).expect("it has the task's own key");
        Self { reply, cut }
    }

    pub fn embedding(
        request: &Request,
        vector: &Value,
        ids: Option<&[u32]>,
        cut: Option<Truncation>,
    ) -> HttpResult<Self> {
        if vector.as_array().is_some_and(|all| !all.is_empty() && all.iter().all(|it| it.as_f64() == Some(0.0))) {
            return Err(Stop::Fault("the server gave a vector of zeros, as some do when an embedding fails".into()));
        }
        Ok(Self::of(Task::Embed, request, &json!({"embedding": vector, "tokens": ids}), cut))
    }
}

/// The `key` of each of `count` results, in the order of their `index`. Servers sort them as they like.
pub fn by_index(http: &Http, results: &Value, key: &str, count: usize) -> HttpResult<Vec<Value>> {
    let results = results.as_array().ok_or_else(|| http.garbled("has no list of results", results))?;
    let mut ordered = vec![None; count];
    for result in results {
        let index = &result["index"];
        let Some(place @ None) = index.as_u64().and_then(|index| ordered.get_mut(index as usize)) else {
            return Err(Stop::Fault(format!("a result's index, {index}, is missing, repeated or of no input")));
        };
        *place = Some(result[key].clone());
    }
    let missing = |index| Stop::Fault(format!("the server gave no result for the input of index {index}"));
    ordered.into_iter().enumerate().map(|(index, result)| result.ok_or_else(|| missing(index))).collect()
}

/// A text that a server would cut in silence is sent uncut first, so that a failure can name the cause.
pub fn uncut_or_cut(ask: impl Fn(bool) -> HttpResult<Value>) -> HttpResult<(Value, Option<Truncation>)> {
    match ask(false) {
        Err(Stop::Refused(_)) => Ok((ask(true)?, Some(Truncation::ByServer))),
        reply => Ok((reply?, None)),
    }
}

pub fn token_ids(http: &Http, list: &Value) -> HttpResult<Vec<u32>> {
    serde_json::from_value(list.clone()).map_err(|_| http.garbled("has no list of token ids", list))
}

/// `tokenize` asks the server, with or without special tokens.
pub fn cut_to(
    max_length: Option<usize>,
    ids: Vec<u32>,
    tokenize: impl Fn(&str, bool) -> HttpResult<Vec<u32>>,
) -> HttpResult<(Vec<u32>, Option<Truncation>)> {
    match max_length.filter(|&max_length| ids.len() > max_length) {
        Some(max_length) => Ok((truncate(ids, max_length, tokenize)?, Some(Truncation::ByUs(max_length)))),
        None => Ok((ids, None)),
    }
}

/// At most `most` of a text's positions, evenly spread, with its first and its last.
pub fn sample(tokens: usize, most: usize) -> impl Fn(usize) -> bool {
    let step = tokens.saturating_sub(1).div_ceil(most.max(2) - 1).max(1);
    move |position| position.is_multiple_of(step) || position + 1 == tokens
}

pub fn top_k_cap(cap: usize) -> Caveat {
    CaveatKind::TopKCap.because(format!("the server lists only the top {cap} tokens at each position"))
}

pub fn no_token_ids() -> Caveat {
    CaveatKind::NoTokenIds.because("the server takes and gives no token ids, so its tokens were not compared")
}

pub fn no_logprobs(position: usize) -> Stop {
    Stop::Fault(format!("the server gave no log-probabilities after token {position}"))
}

pub fn as_claims(http: &Http, claims: Vec<(&'static str, Value)>) -> Assignments {
    let stated = claims.into_iter().filter(|(_, value)| !value.is_null() && *value != "");
    let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    stated.map(|(name, value)| (name.to_owned(), http.without_token(&text(value)))).collect()
}
