//! The settings for preprocessing a request and postprocessing the model's output, with the source of each.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Pooling;
use super::case::Request;
use crate::settings::Assignments;
use crate::util::Result;

/// Saved in the run, and used by every runner. A field is absent if it does not apply or is not specified anywhere.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Preprocessing {
    /// In tokens. Longer texts are truncated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_length: Option<Sourced<usize>>,
    /// Absent if the graph or the server does the pooling.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pooling: Option<Sourced<Pooling>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub normalize: Option<Sourced<bool>>,
    /// The prefix that sentence-transformers adds to every text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt: Option<Sourced<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lower_case: Option<Sourced<bool>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chat_template_sha256: Option<Sourced<String>>,
    /// A GGUF's chats are rendered as llama-server does: with a BOS token if the tokenizer adds one, and thinking on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub served_chats: Option<Sourced<bool>>,
    /// A GGUF reranker's prompt, with `{query}` and `{document}` in it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pair_template: Option<Sourced<String>>,
    /// An embedding keeps only this many of its first values.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub truncate_dim: Option<Sourced<usize>>,
    /// What a client's library applies to the logits. It is compared with the reference's by name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub activation: Option<Sourced<String>>,
    /// The transform of the requests' images, as the keys of `--image`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<Sourced<Assignments>>,
    /// A detector's cut-off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_score: Option<Sourced<f64>>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Sourced<T> {
    pub value: T,
    pub source: Source,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Flag,
    /// The model's own files.
    Model,
    Reference,
    /// Reported by a command.
    Claim,
    Default,
    /// Written by another release.
    #[serde(other)]
    Unknown,
}

impl Source {
    pub fn gave<T>(self, value: Option<T>) -> Option<Sourced<T>> {
        value.map(|value| Sourced { value, source: self })
    }
}

pub fn value_of<T: Clone>(part: &Option<Sourced<T>>) -> Option<T> {
    part.as_ref().map(|part| part.value.clone())
}

impl Preprocessing {
    /// The request with the prompt before its first text, and in lower case if that is asked for.
    pub fn apply(&self, request: &Request) -> Result<Request> {
        if self.prompt.is_none() && self.lower_case.is_none() {
            return Ok(request.clone());
        }
        let mut members: Map<String, Value> = request.parse()?;
        for (key, value) in &mut members {
            let prompt = value_of(&self.prompt).filter(|_| key == "text" || key == "query").unwrap_or_default();
            let texts = if let Value::Array(texts) = value { &mut texts[..] } else { std::slice::from_mut(value) };
            for text in texts {
                if let Value::String(text) = text {
                    text.insert_str(0, &prompt);
                    if self.lower_case.is_some() {
                        *text = text.to_lowercase();
                    }
                }
            }
        }
        Request::of(&members)
    }

    /// The steps that were taken from the reference, for "serve with". No file makes the server take them.
    pub fn left_to_clients(&self) -> impl Iterator<Item = String> + use<> {
        fn inherited<T>(part: &Option<Sourced<T>>) -> Option<&T> {
            part.as_ref().filter(|part| part.source == Source::Reference).map(|part| &part.value)
        }
        let steps = [
            inherited(&self.prompt).map(|prompt| format!("clients put {prompt:?} before each text")),
            inherited(&self.lower_case).map(|_| "clients send texts in lower case".to_owned()),
            inherited(&self.max_length).map(|length| format!("clients truncate texts to {length} tokens")),
            inherited(&self.truncate_dim)
                .map(|length| format!("clients keep the first {length} values of each embedding")),
        ];
        steps.into_iter().flatten()
    }

    /// Reads the settings from the provenance that a command reports.
    pub fn claimed(provenance: &Assignments) -> Self {
        let max_length = provenance.get("max length").and_then(|length| length.parse().ok());
        Self { max_length: Source::Claim.gave(max_length), ..Self::default() }
    }
}
