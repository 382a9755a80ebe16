//! The transformers library's config.json and tokenizer_config.json.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;
use serde_json::Value;

use crate::model::detection::Stated;
use crate::task::Task;
use crate::util::{Failure, Result};

/// These models start their position ids after the padding token's id, so they fit that many fewer tokens.
const ROBERTA_FAMILY: [&str; 10] = [
    "roberta",
    "xlm-roberta",
    "xlm-roberta-xl",
    "roberta-prelayernorm",
    "camembert",
    "mpnet",
    "longformer",
    "data2vec-text",
    "ibert",
    "luke",
];
/// A tokenizer with no limit has a `model_max_length` of 1e30.
const NO_LIMIT: f64 = 1e9;

#[derive(Deserialize)]
pub struct Config {
    architectures: Option<Vec<String>>,
    #[serde(default)]
    model_type: String,
    id2label: Option<BTreeMap<usize, String>>,
    num_labels: Option<u16>,
    problem_type: Option<String>,
    max_position_embeddings: Option<i64>,
    n_positions: Option<i64>,
    pad_token_id: Option<i64>,
    pub type_vocab_size: Option<u32>,
    pub vocab_size: Option<usize>,
}

impl Config {
    pub fn architecture(&self) -> &str {
        self.architectures.iter().flatten().next().map_or("no architecture", String::as_str)
    }

    pub fn task(&self) -> Option<Stated<Task>> {
        let name = self.architecture();
        let is_classifier = name.ends_with("ForSequenceClassification");
        let (task, detail) = match name {
            _ if is_classifier && self.label_count() == 1 => (Task::Rerank, ", with one label"),
            _ if self.problem_type.as_deref() == Some("regression") => return None,
            _ if is_classifier => (Task::Classify, ""),
            _ if name.ends_with("ForTokenClassification") => (Task::Tag, ""),
            _ if name.ends_with("ForCausalLM") || name.ends_with("LMHeadModel") => (Task::NextToken, ""),
            _ => return None,
        };
        Some((task, format!("config.json: {name}{detail}")))
    }

    /// transformers omits the labels from config.json when they are the default two.
    pub fn label_count(&self) -> usize {
        self.id2label.as_ref().map_or(self.num_labels.unwrap_or(2).into(), BTreeMap::len)
    }

    pub fn labels(&self) -> Result<Vec<String>> {
        let labels: Vec<String> = match &self.id2label {
            Some(names) => (0..names.len()).filter_map(|index| names.get(&index).cloned()).collect(),
            None => (0..self.label_count()).map(|index| format!("LABEL_{index}")).collect(),
        };
        if labels.is_empty() || labels.iter().collect::<HashSet<_>>().len() != self.label_count() {
            let message = "config.json's id2label skips a number or repeats a name";
            return Err(Failure::invalid(message, "number the labels from 0, each with a unique name"));
        }
        Ok(labels)
    }

    /// Whether to apply a sigmoid to each label instead of a softmax, by the same rule as transformers' pipeline.
    pub fn is_multi_label(&self) -> bool {
        self.problem_type.as_deref() == Some("multi_label_classification") || self.label_count() == 1
    }

    pub fn pad_id(&self) -> Option<u32> {
        self.pad_token_id?.try_into().ok()
    }

    pub fn first_position(&self) -> usize {
        if ROBERTA_FAMILY.contains(&self.model_type.as_str()) { self.pad_id().unwrap_or(1) as usize + 1 } else { 0 }
    }

    pub fn positions(&self) -> Option<Stated<usize>> {
        let stated = usize::try_from(self.max_position_embeddings.or(self.n_positions)?).ok()?;
        Some((stated.saturating_sub(self.first_position()), "the positions in config.json".into()))
    }
}

#[derive(Default, Deserialize)]
pub struct TokenizerConfig {
    model_max_length: Option<f64>,
    truncation_side: Option<String>,
    model_input_names: Option<Vec<String>>,
    #[serde(default)]
    chat_template: Value,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

impl TokenizerConfig {
    pub fn max_length(&self) -> Option<Stated<usize>> {
        let length = self.model_max_length.filter(|&length| length < NO_LIMIT)?;
        Some((length as usize, "tokenizer_config.json".into()))
    }

    pub fn truncates_left(&self) -> bool {
        self.truncation_side.as_deref() == Some("left")
    }

    pub fn has_token_type_ids(&self) -> bool {
        self.model_input_names.as_ref().is_none_or(|names| names.iter().any(|name| name == "token_type_ids"))
    }

    /// The field is either one template or a list of named templates.
    pub fn chat_template(&self) -> Option<&str> {
        let default = || self.chat_template.as_array()?.iter().find(|it| it["name"] == "default")?["template"].as_str();
        self.chat_template.as_str().or_else(default)
    }

    /// `bos_token`, `eos_token` and so on. Each is either a string or an object with a `content` field.
    pub fn special_tokens(&self) -> BTreeMap<String, String> {
        let text = |token: &Value| Some(token.as_str().or(token["content"].as_str())?.to_owned());
        let named = self.others.iter().filter(|(name, _)| name.ends_with("_token"));
        named.filter_map(|(name, token)| Some((name.clone(), text(token)?))).collect()
    }
}
