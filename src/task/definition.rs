//! What is known of a task with no model at hand: its requests, and how to read an answer to one.

use serde_json::Value;

use super::answer::{Probabilities, Reply};
use crate::case::Request;
use crate::failure::Result;

pub struct Definition {
    pub name: &'static str,
    /// The keys of a request that it reads.
    pub keys: &'static [&'static str],
    /// A request and its answer, as messages show them.
    pub request: &'static str,
    pub answer: &'static str,
    /// JSON Lines.
    pub builtin_requests: &'static [&'static str],
    pub check_request: fn(&Request) -> Result<()>,
    /// Another program's answer. `None` where it has not this task's shape.
    pub read_answer: fn(&Request, &Value) -> Option<Reply>,
}

pub(super) const TEXTS: &str = include_str!("../../fixtures/requests/texts.jsonl");

/// No model can read a text that has no tokens, and all say so alike.
pub(super) const NO_TOKENS: &str = "the text has no tokens";

/// For a reply of the right shape with a null or a string in it. Python's NaN is read as null.
pub(super) fn not_numbers(key: &str) -> Reply {
    Reply::Fault(format!("\"{key}\" holds a value that is not a finite number (NaN)"))
}

pub(super) fn read_numbers(list: &Value) -> Option<Vec<f64>> {
    list.as_array()?.iter().map(Value::as_f64).collect()
}

/// Labels are matched by name, so their order in a file does not matter.
pub(super) fn read_labels(labels: &Value) -> Option<Probabilities> {
    let pairs = labels.as_object()?.iter().map(|(label, p)| Some((label.clone(), p.as_f64()?)));
    pairs.collect::<Option<Vec<_>>>().map(by_name)
}

pub(super) fn by_name(labelled: impl IntoIterator<Item = (String, f64)>) -> Probabilities {
    let mut labels: Probabilities = labelled.into_iter().collect();
    labels.sort_keys();
    labels
}

/// The token ids of a reply that states them.
pub(super) fn read_tokens(reply: &Value) -> Option<Vec<u32>> {
    reply.get("tokens")?.as_array()?.iter().map(|id| id.as_u64()?.try_into().ok()).collect()
}
