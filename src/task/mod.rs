//! Tasks turn a request into sequences or arrays, and the model's outputs into answers. Their only I/O is to keep large
//! arrays on disk.

mod answer;
mod array_model;
pub mod arrays;
pub mod case;
mod chat;
mod chat_layout;
mod classify;
pub mod decision;
mod definition;
pub mod detect;
mod detection;
mod embed;
mod error;
pub mod images;
mod matching;
mod metrics;
mod moves;
mod next_token;
mod numbers;
mod pairing;
mod pieces;
mod plan;
pub mod prefixes;
mod preprocessing;
mod rerank;
pub mod rounding;
mod sequence;
mod tag;
pub mod tensors;
mod tokens;
mod top_list;
mod unplanned;
pub mod vision;
mod vocabulary;
mod words;

use std::fmt;

pub use answer::{Activation, Answer, Answers, Labelling, Probabilities, Reply, Values};
pub use array_model::{ArrayModel, BatchKey, RequestForm};
pub use case::{Asking, Case, Json, Kind, NOUL_KEYS, Outline, Question, Refusal, Request};
pub use chat::{ChatTemplate, FIXED_DATE, has_fixed_date, with_fixed_date};
pub use chat_layout::ChatLayout;
use clap::ValueEnum;
pub use definition::{Definition, Output, Parts, TextModel, Unit};
pub use error::AnswerError;
pub use metrics::{Figures, Metrics, logit_drift};
pub use moves::Move;
pub use next_token::{CHATS, Scoring, top_lists};
pub use numbers::{Pooling, TOP_K, UNKNOWN_TOKENS, length, normalised, ranking, sigmoid, top_k};
pub use pairing::{Neighbours, Pairing};
pub use pieces::Pieces;
pub use plan::{Plan, Planner};
pub use preprocessing::{Preprocessing, Source, Sourced, value_of};
pub use rerank::Search;
pub use rounding::{decimals, half_unit, is_part_of_one, reply_sums_to_one, rounded, sum_is_one};
use schemars::JsonSchema;
pub use sequence::{Read, Sequence};
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub use tokens::{TextTokenizer, Tokens};
pub use top_list::TopList;
pub use unplanned::{Planned, Unplanned};
pub use vocabulary::{
    Encoded, NO_TOKENS, Text, Vocabulary, kept_lengths, looks_special, piece_bytes, piece_text, truncate,
};
pub use words::{Texts, Words};

use crate::util::{Failure, Result};

/// Declares `Task`, and maps each variant to the module that defines it.
macro_rules! tasks {
    ($($(#[$attribute:meta])* $task:ident => $module:ident,)+) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, ValueEnum)]
        #[serde(rename_all = "kebab-case")]
        pub enum Task { $($(#[$attribute])* $task),+ }

        impl Task {
            pub fn definition(self) -> &'static Definition {
                match self { $(Self::$task => &$module::DEFINITION),+ }
            }
        }
    };
}

tasks! {
    #[default]
    #[value(skip)]
    Decision => decision,
    Classify => classify,
    Tag => tag,
    Rerank => rerank,
    Embed => embed,
    NextToken => next_token,
    Detect => detect,
    Tensors => tensors,
}

impl Task {
    pub fn words(self) -> &'static Words {
        &self.definition().words
    }

    pub fn is_per_token(self) -> bool {
        self.definition().unit == Unit::Token
    }

    /// Whether the model predicts the next token, and therefore has causal attention and a KV cache.
    pub fn is_causal(self) -> bool {
        self.definition().output == Output::VocabularyLogits
    }

    /// The name of `AnswerError::loss`.
    pub fn loss_name(self) -> &'static str {
        match self.definition().output {
            Output::Embedding | Output::Tensors | Output::Detections => "squared distance",
            _ => "KL divergence",
        }
    }

    pub fn gives_vectors(self) -> bool {
        self.definition().output == Output::Embedding
    }

    /// Whether a request holds arrays, and not text.
    pub fn takes_tensors(self) -> bool {
        self.definition().output == Output::Tensors
    }

    pub fn can_take_images(self) -> bool {
        matches!(self, Self::Classify | Self::Embed | Self::Detect | Self::Tensors)
    }

    pub fn words_for_images(self) -> &'static Words {
        match self {
            Self::Classify => &Words { unit: "image", ..Words::LABELS },
            Self::Embed => &Words { mark: "the cosine similarity of each pair of images", ..embed::WORDS },
            _ => self.words(),
        }
    }

    /// What a report shows of a request.
    pub fn describe_request(self, request: &Request) -> String {
        match images::ImageRequest::of(request) {
            Ok(image) => image.file,
            Err(_) => (self.definition().describe_request)(request),
        }
    }

    /// Whether requests contain their own questions, as they do for a decision model.
    pub fn has_questions(&self) -> bool {
        self.definition().unit == Unit::Question
    }

    /// Detects the task from the shape of a saved answer.
    pub fn of_answer(request: &Request, answer: &Value) -> Self {
        let mut others =
            Self::value_variants().iter().copied().filter(|_| !request.members().contains_key("questions"));
        others.find(|task| task.read_answer(request, answer).is_some()).unwrap_or_default()
    }

    pub fn read_answer(self, request: &Request, reply: &Value) -> Option<Reply> {
        (self.definition().read_answer)(request, reply)
    }

    /// Also rejects a key that belongs to another task, since its text would be silently ignored.
    pub fn check_request(self, request: &Request) -> Result<()> {
        if self.has_questions() {
            return Ok(());
        }
        if self.can_take_images() && images::is_image(request) {
            return images::ImageRequest::of(request).map(drop);
        }
        let Definition { keys, check_request, request: shape, .. } = self.definition();
        let all_keys = Self::value_variants().iter().chain([&Self::Decision]).flat_map(|task| task.definition().keys);
        let members = request.members();
        let stray = all_keys
            .filter(|key| !keys.contains(key))
            .find(|key| members.get(**key).is_some_and(|it| it.get() != "null"));
        let problem = match (check_request(request), stray) {
            (Ok(()), None) => return Ok(()),
            (Ok(()), Some(key)) => format!("\"{key}\" would be ignored"),
            (Err(failure), _) => failure.message,
        };
        let message = format!("not a valid {self} request: {problem}");
        Err(Failure::invalid(message, format!("write each request as {shape}")))
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.definition().name)
    }
}
