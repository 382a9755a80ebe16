//! The transformers library's config.json.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::model::detection::Stated;
use crate::task::Task;
use crate::util::{Failure, Result, files};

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

#[derive(Deserialize)]
pub struct Config {
    architectures: Option<Vec<String>>,
    #[serde(default)]
    pub model_type: String,
    pub tokenizer_class: Option<String>,
    id2label: Option<BTreeMap<usize, String>>,
    num_labels: Option<u16>,
    problem_type: Option<String>,
    max_position_embeddings: Option<i64>,
    n_positions: Option<i64>,
    pad_token_id: Option<i64>,
    pub type_vocab_size: Option<u32>,
    pub vocab_size: Option<usize>,
    #[serde(flatten)]
    others: Map<String, Value>,
    #[serde(skip)]
    is_genai: bool,
}

/// onnxruntime-genai writes this file in place of config.json.
pub const GENAI_CONFIG: &str = "genai_config.json";

impl Config {
    pub fn of_genai(file: &Value) -> Result<Self> {
        let (model, decoder) = (&file["model"], &file["model"]["decoder"]);
        let keys = json!({
          "max_position_embeddings": model["context_length"], "vocab_size": model["vocab_size"],
          "pad_token_id": model["pad_token_id"], "eos_token_id": model["eos_token_id"],
          "num_key_value_heads": decoder["num_key_value_heads"], "head_dim": decoder["head_size"],
        });
        let config: Self = files::parse_json(&keys.to_string()).map_err(|failure| failure.at(GENAI_CONFIG))?;
        Ok(Self { is_genai: true, ..config })
    }

    pub fn architecture(&self) -> &str {
        self.architectures.iter().flatten().next().map_or("no architecture", String::as_str)
    }

    pub fn task(&self) -> Option<Stated<Task>> {
        if self.is_genai {
            return Some((Task::NextToken, GENAI_CONFIG.into()));
        }
        let name = self.architecture();
        let is_classifier = name.ends_with("ForSequenceClassification");
        let (task, detail) = match name {
            _ if is_classifier && self.label_count() == 1 => (Task::Rerank, ", with one label"),
            _ if is_classifier => (Task::Classify, ""),
            _ if self.is_regression() => return None,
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

    fn key(&self, name: &str) -> &Value {
        self.others.get(name).unwrap_or(&Value::Null)
    }

    /// A table of learned positions ends. Rotary and relative positions go on, however well the model copes.
    pub fn has_learned_positions(&self) -> bool {
        let is_set = |value: &Value| !value.is_null() && *value != false && value.as_f64() != Some(0.0);
        let is_rotary = self.others.iter().any(|(key, it)| {
            (key.contains("rope_") || key == "rotary_emb_fraction" || key == "rotary_pct" || key == "rotary_dim")
                && is_set(it)
        });
        let is_relative = self.key("position_biased_input") == false || self.key("alibi") == true;
        !is_rotary
            && !is_relative
            && !["rope", "rotary", "alibi"].iter().any(|kind| self.key("position_embedding_type") == kind)
    }

    /// The number of KV heads and their size, for a cache whose graph leaves them symbolic.
    pub fn cache_shape(&self) -> [Option<usize>; 2] {
        let number = |names: &[&str]| names.iter().find_map(|name| self.key(name).as_u64()).map(|it| it as usize);
        let heads = number(&["num_attention_heads", "n_head"]);
        let head_size = || number(&["hidden_size", "n_embd"])?.checked_div(heads?);
        [number(&["num_key_value_heads"]).or(heads), number(&["head_dim"]).or_else(head_size)]
    }

    /// The activation of sentence-transformers' CrossEncoder, in the two places that its earlier versions wrote it.
    pub fn cross_encoder_activation(&self) -> Option<&str> {
        self.key("sentence_transformers")["activation_fn"]
            .as_str()
            .or(self.key("sbert_ce_default_activation_function").as_str())
    }

    pub fn has_own_code(&self) -> bool {
        !self.key("auto_map").is_null()
    }

    pub fn end_tokens(&self) -> Vec<u32> {
        let key = self.key("eos_token_id");
        key.as_array()
            .map_or(std::slice::from_ref(key), Vec::as_slice)
            .iter()
            .filter_map(|id| id.as_u64()?.try_into().ok())
            .collect()
    }

    pub fn is_regression(&self) -> bool {
        self.problem_type.as_deref() == Some("regression")
    }

    pub fn positions(&self) -> Option<Stated<usize>> {
        let stated = usize::try_from(self.max_position_embeddings.max(self.n_positions)?).ok()?;
        let file = if self.is_genai { GENAI_CONFIG } else { "config.json" };
        Some((stated.saturating_sub(self.first_position()), format!("the positions in {file}")))
    }
}
