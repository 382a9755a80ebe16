//! What lettered and typed prompts share, including how a state is rendered (section 3.2 of the NoulXP specification).

use std::num::NonZeroUsize;

use indexmap::IndexMap;
use serde::Deserialize;

use super::standard::{Instructions, OptionForms, fill};
use crate::task::{Json, Planned, Question, Refusal, Sequence};
use crate::util::Result;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Context {
    pub template: String,
    pub max_tokens: Option<NonZeroUsize>,
}

pub struct Wording {
    pub context: Context,
    pub state: StateStyle,
    pub options: OptionForms,
    pub instructions: Instructions,
}

impl Wording {
    pub fn context(&self, state: &Json) -> String {
        fill(&self.context.template, &[("state", &self.state.render(state))])
    }
}

/// Sequences are tokenized lazily, so that an oversized request is refused at the first one that is too long.
pub type LazySequences<'a> = Box<dyn Iterator<Item = Result<Sequence>> + 'a>;

/// The smallest layout that fits `count` options.
pub fn layout_for<'a, T>(
    layouts: &'a [T],
    max_options: fn(&T) -> usize,
    question: &Question,
    count: usize,
) -> Planned<&'a T> {
    let fitting = layouts.iter().filter(|layout| count <= max_options(layout)).min_by_key(|layout| max_options(layout));
    Ok(fitting.ok_or_else(|| Refusal::of(&question.id, "has more options than this model supports"))?)
}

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
        let is_empty = matches!(state, Json::Null) || state.as_str() == Some("");
        if let Some(text) = self.empty.as_deref().filter(|_| is_empty).or(state.as_str()) {
            return text.to_owned();
        }
        if let Some(turns) = self.messages.as_ref().and_then(|_| conversation(state)) {
            return turns.join("\n");
        }
        // The NoulXP reference runtime indexes arrays in compact JSON only.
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
