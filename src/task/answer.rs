//! A single answer, and the reply to a whole request.

use borsh::{BorshDeserialize, BorshSerialize};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;

use super::Kind;
use super::arrays::StoredArray;
use super::detection::Detections;
use super::numbers::{sigmoid, softmax};
use super::top_list::TopList;
use crate::util::stays_in_memory;

pub type Probabilities = IndexMap<String, f64>;
/// Keyed by question id, token position, or a fixed name such as `label`.
pub type Answers = IndexMap<String, Answer>;

/// A target's response to one request.
pub enum Reply {
    Answers(Answers),
    Refusal(String),
    Fault(String),
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema, BorshSerialize, BorshDeserialize)]
#[serde(try_from = "SavedAnswer", into = "SavedAnswer")]
pub struct Answer {
    pub values: Values,
    /// The input token, if the task has an answer for each token.
    pub token: Option<u32>,
    pub token_hashes: Vec<String>,
    /// A reranker's scores are the model's predictions of a number, and not logits.
    pub is_regression: bool,
    /// The token is part of the continuation, and not of the request.
    pub is_generated: bool,
}

#[derive(Clone, Debug, BorshSerialize, BorshDeserialize)]
pub enum Values {
    /// Probabilities that sum to 1. The highest is the prediction.
    Distribution(Kind, Probabilities),
    /// Multi-label probabilities. Each label applies if its probability is at least 0.5.
    Independent(Probabilities),
    /// A logit for each document.
    Scores(Vec<f64>),
    /// A regression model's number for each label.
    Numbers(Probabilities),
    Top(TopList),
    /// Boxed, since a `Vec` that grew during parsing can have up to half its capacity unused.
    Vector(Box<[f32]>),
    /// One of a graph's outputs.
    Tensor(Box<StoredArray>),
    /// One detection, or none if it has vanished. The answer `others` has any number.
    Detections(Box<Detections>),
    /// A server could not provide this answer, which adds a caveat to a pass.
    Unasked,
}

// An array's elements are on disk already, and a case has few detections.
stays_in_memory!(StoredArray);
stays_in_memory!(Detections);

impl From<Values> for Answer {
    fn from(values: Values) -> Self {
        Self { values, token: None, token_hashes: Vec::new(), is_regression: false, is_generated: false }
    }
}

impl Answer {
    pub fn distribution(&self) -> Option<(Kind, &Probabilities)> {
        if let Values::Distribution(kind, probabilities) = &self.values { Some((*kind, probabilities)) } else { None }
    }

    pub fn tensor(&self) -> Option<&StoredArray> {
        if let Values::Tensor(array) = &self.values { Some(array) } else { None }
    }

    pub fn detections(&self) -> Option<&Detections> {
        if let Values::Detections(detections) = &self.values { Some(detections) } else { None }
    }

    pub fn tensor_mut(&mut self) -> Option<&mut StoredArray> {
        if let Values::Tensor(array) = &mut self.values { Some(array) } else { None }
    }

    /// Whether the answer is a prediction that can flip, and whether it has numbers that can drift.
    pub fn can_flip_and_drift(&self) -> [bool; 2] {
        self.tensor().map_or([true; 2], |it| [!it.dtype.is_float() || !it.labels.is_empty(), it.dtype.is_float()])
    }

    /// Empty for scores or a vector.
    pub fn probabilities(&self) -> impl Iterator<Item = f64> + Clone {
        let (named, top) = match &self.values {
            Values::Distribution(_, named) | Values::Independent(named) => (Some(named), None),
            Values::Top(list) => (None, Some(list)),
            _ => (None, None),
        };
        named
            .into_iter()
            .flat_map(|named| named.values().copied())
            .chain(top.into_iter().flat_map(TopList::probabilities))
    }

    pub fn is_a_number(&self) -> bool {
        self.is_regression || matches!(self.values, Values::Numbers(_))
    }

    pub fn is_asked(&self) -> bool {
        !matches!(self.values, Values::Unasked)
    }

    /// The ids of the top-k tokens, most probable first.
    pub fn top_ids(&self) -> Vec<u32> {
        self.top_list().into_iter().map(|(id, _)| id).collect()
    }

    pub fn top_list(&self) -> Vec<(u32, f64)> {
        if let Values::Top(list) = &self.values { list.most_probable_first() } else { Vec::new() }
    }

    /// Its values, without their names. Empty for an array, which may be too large to hold.
    pub fn numbers(&self) -> Vec<f64> {
        match &self.values {
            Values::Scores(scores) => scores.clone(),
            Values::Numbers(named) => named.values().copied().collect(),
            Values::Vector(vector) => vector.iter().copied().map(f64::from).collect(),
            _ => self.probabilities().collect(),
        }
    }

    /// An answer of the same kind and with the same names, but with these values.
    pub fn with_numbers(&self, numbers: &[f64]) -> Self {
        let named = |names: &Probabilities| names.keys().cloned().zip(numbers.iter().copied()).collect();
        let values = match &self.values {
            Values::Distribution(kind, names) => Values::Distribution(*kind, named(names)),
            Values::Independent(names) => Values::Independent(named(names)),
            Values::Numbers(names) => Values::Numbers(named(names)),
            Values::Top(list) => {
                Values::Top(list.entries().iter().zip(numbers).map(|(&(id, _), &p)| (id, p)).collect())
            }
            Values::Unasked | Values::Tensor(_) | Values::Detections(_) => Values::Unasked,
            Values::Scores(_) => Values::Scores(numbers.to_vec()),
            Values::Vector(_) => Values::Vector(numbers.iter().map(|&number| number as f32).collect()),
        };
        Self { is_regression: self.is_regression, ..values.into() }
    }
}

/// The first three are for decision models. Classifiers and taggers also use `choice`.
#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum AnswerType {
    #[default]
    Choice,
    Score,
    Noul,
    Labels,
    Ranking,
    Numbers,
    Top,
    Embedding,
    Tensor,
    Detections,
    Unasked,
}

/// One answer. Unless it is `unasked`, it has one of `probabilities`, `scores`, `numbers`, `embedding`, `tensor` and
/// `detections`.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
struct SavedAnswer {
    #[serde(rename = "type")]
    kind: AnswerType,
    /// The id of the input token, if the task has an answer for each token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    token: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    probabilities: Option<Probabilities>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    scores: Option<Vec<f64>>,
    /// The token is part of the continuation, and not of the request.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    generated: bool,
    /// The scores are compared as numbers too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    regression: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    numbers: Option<Probabilities>,
    #[serde(default, skip_serializing_if = "Option::is_none", serialize_with = "on_one_line")]
    embedding: Option<Vec<f32>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    tensor: Option<Box<StoredArray>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    detections: Option<Box<Detections>>,
    /// For each sequence, the first 16 hex digits of the SHA-256 of its token ids as little-endian 32-bit integers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    token_hashes: Vec<String>,
}

/// With one number per line, more than half of a file of embeddings would be indentation.
fn on_one_line<S: Serializer>(vector: &Option<Vec<f32>>, serializer: S) -> Result<S::Ok, S::Error> {
    serde_json::value::to_raw_value(vector).map_err(serde::ser::Error::custom)?.serialize(serializer)
}

impl TryFrom<SavedAnswer> for Answer {
    type Error = &'static str;

    fn try_from(saved: SavedAnswer) -> Result<Self, Self::Error> {
        let probabilities = saved.probabilities.ok_or("missing field `probabilities`");
        let values = match saved.kind {
            AnswerType::Choice => Values::Distribution(Kind::Choice, probabilities?),
            AnswerType::Score => Values::Distribution(Kind::Score, probabilities?),
            AnswerType::Noul => Values::Distribution(Kind::Noul, probabilities?),
            AnswerType::Labels => Values::Independent(probabilities?),
            AnswerType::Top => {
                let entries = probabilities?.into_iter().map(|(id, p)| Some((id.parse().ok()?, p)));
                Values::Top(entries.collect::<Option<_>>().ok_or("a top-k list has a key that is not a token id")?)
            }
            AnswerType::Unasked => Values::Unasked,
            AnswerType::Ranking => Values::Scores(saved.scores.ok_or("missing field `scores`")?),
            AnswerType::Numbers => Values::Numbers(saved.numbers.ok_or("missing field `numbers`")?),
            AnswerType::Embedding => Values::Vector(saved.embedding.ok_or("missing field `embedding`")?.into()),
            AnswerType::Detections => Values::Detections(saved.detections.ok_or("missing field `detections`")?),
            AnswerType::Tensor => Values::Tensor(saved.tensor.ok_or("missing field `tensor`")?),
        };
        Ok(Self {
            values,
            token: saved.token,
            token_hashes: saved.token_hashes,
            is_regression: saved.regression,
            is_generated: saved.generated,
        })
    }
}

impl From<Answer> for SavedAnswer {
    fn from(Answer { values, token, token_hashes, is_regression, is_generated }: Answer) -> Self {
        let saved = |kind| Self {
            kind,
            token,
            token_hashes,
            regression: is_regression,
            generated: is_generated,
            ..Self::default()
        };
        let (kind, probabilities) = match values {
            Values::Distribution(Kind::Choice, named) => (AnswerType::Choice, named),
            Values::Distribution(Kind::Score, named) => (AnswerType::Score, named),
            Values::Distribution(Kind::Noul, named) => (AnswerType::Noul, named),
            Values::Independent(named) => (AnswerType::Labels, named),
            Values::Top(list) => (AnswerType::Top, list.entries().iter().map(|(id, p)| (id.to_string(), *p)).collect()),
            Values::Unasked => return saved(AnswerType::Unasked),
            Values::Scores(scores) => return Self { scores: Some(scores), ..saved(AnswerType::Ranking) },
            Values::Numbers(named) => return Self { numbers: Some(named), ..saved(AnswerType::Numbers) },
            Values::Vector(vector) => return Self { embedding: Some(vector.into()), ..saved(AnswerType::Embedding) },
            Values::Detections(found) => return Self { detections: Some(found), ..saved(AnswerType::Detections) },
            Values::Tensor(array) => return Self { tensor: Some(array), ..saved(AnswerType::Tensor) },
        };
        Self { probabilities: Some(probabilities), ..saved(kind) }
    }
}

#[derive(Clone, Default)]
pub struct Labelling {
    /// In the model's own order.
    pub names: Vec<String>,
    pub activation: Activation,
}

/// What turns a classifier's outputs into its answer.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Activation {
    #[default]
    Softmax,
    Sigmoid,
    /// A regression model's outputs are its answer.
    None,
}

impl Labelling {
    pub fn probabilities(&self, logits: Vec<f64>) -> Vec<f64> {
        match self.activation {
            Activation::None => logits,
            Activation::Softmax if logits.len() > 1 => softmax(logits),
            Activation::Softmax | Activation::Sigmoid => logits.into_iter().map(sigmoid).collect(),
        }
    }

    /// The key of a reply that holds a classifier's values.
    pub fn reply_key(&self) -> &'static str {
        if self.activation == Activation::None { "scores" } else { "probabilities" }
    }

    pub(super) fn named(&self, logits: Vec<f64>) -> Probabilities {
        by_name(self.names.iter().cloned().zip(self.probabilities(logits)))
    }

    /// The labels in the order of another program's answer, which is the model's order unless that program sorted them.
    pub fn order_in(answer: &Value) -> Vec<String> {
        let labels = answer.get("probabilities").unwrap_or(&answer["scores"]);
        labels.as_object().or(labels[0].as_object()).into_iter().flat_map(|it| it.keys().cloned()).collect()
    }
}

pub(super) fn by_name(labelled: impl IntoIterator<Item = (String, f64)>) -> Probabilities {
    let mut labels: Probabilities = labelled.into_iter().collect();
    labels.sort_keys();
    labels
}
