//! A state as a causal prompt shows it (SPEC.md 3.2).

use std::num::NonZeroUsize;

use indexmap::IndexMap;
use serde::Deserialize;

use crate::task::Json;

#[derive(Clone, Copy, PartialEq, Deserialize)]
enum JsonStyle {
    #[serde(rename = "compact")]
    Compact,
    #[serde(rename = "indent-2")]
    Indented,
}

#[derive(Deserialize)]
enum Messages {
    #[serde(rename = "role-content")]
    RoleContent,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StateStyle {
    index_arrays_from: Option<NonZeroUsize>,
    json: Option<JsonStyle>,
    messages: Option<Messages>,
    empty: Option<String>,
}

impl StateStyle {
    pub fn needs_0_2(&self) -> bool {
        self.json.is_some() || self.messages.is_some() || self.empty.is_some()
    }

    pub fn render(&self, state: &Json) -> String {
        if let (Some(empty), true) = (&self.empty, matches!(state, Json::Null) || state.as_str() == Some("")) {
            return empty.clone();
        }
        if let Some(text) = state.as_str() {
            return text.to_owned();
        }
        if let Some(turns) = self.messages.as_ref().and_then(|_| conversation(state)) {
            return turns.join("\n");
        }
        // The standard's reference runtime indexes arrays in compact JSON only.
        match (self.json, self.index_arrays_from) {
            (Some(JsonStyle::Indented), _) => state.dumps_indented(),
            (_, Some(from)) => indexed(state, from.get()).dumps(),
            (_, None) => state.dumps(),
        }
    }
}

fn conversation(state: &Json) -> Option<Vec<String>> {
    let line = |turn: &Json| Some(format!("{}: {}", turn.get("role")?.as_str()?, turn.get("content")?.as_str()?));
    match state {
        Json::Array(turns) if !turns.is_empty() => turns.iter().map(line).collect(),
        _ => None,
    }
}

fn indexed(value: &Json, from: usize) -> Json {
    let annotate = |(index, item): (usize, &Json)| {
        let mut members = IndexMap::from([("_index".to_owned(), Json::Number(index.to_string()))]);
        match indexed(item, from) {
            Json::Object(own) => members.extend(own),
            other => members.extend([("value".to_owned(), other)]),
        }
        Json::Object(members)
    };
    match value {
        Json::Array(items) if items.len() >= from => Json::Array(items.iter().enumerate().map(annotate).collect()),
        Json::Array(items) => Json::Array(items.iter().map(|item| indexed(item, from)).collect()),
        Json::Object(members) => {
            Json::Object(members.iter().map(|(k, item)| (k.clone(), indexed(item, from))).collect())
        }
        other => other.clone(),
    }
}
