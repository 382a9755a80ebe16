//! What a model is asked to do, free of I/O: a request becomes rows, and the rows' numbers become answers.

mod answer;
mod chat;
mod classify;
pub mod decision;
mod definition;
mod embed;
mod labelling;
mod next_token;
mod numbers;
mod pairing;
mod plan;
pub mod prefixes;
mod preprocessing;
mod rerank;
pub mod rounding;
mod row;
mod tag;
mod text_tokenizer;
mod tokens;
mod truncation;
mod vocabulary;

use std::fmt;

pub use answer::{Answer, Answers, Pieces, Probabilities, Reply, Values};
pub use chat::ChatTemplate;
use clap::ValueEnum;
pub use classify::Classifier;
use definition::Definition;
pub use embed::Embedder;
pub use labelling::Labelling;
pub use next_token::{CHATS, LanguageModel, top_lists};
pub use numbers::{Pooling, TOP_TOKENS, UNKNOWN_TOKENS, length, normalised, ranking};
pub use pairing::{Figures, Move, Neighbour, Pairing};
pub use plan::{Plan, Planned, Planner, Unplanned};
pub use preprocessing::{Preprocessing, Source, Sourced, value_of};
pub use rerank::{Reranker, Search};
pub use row::{Read, Row};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub use tag::Tagger;
pub use text_tokenizer::TextTokenizer;
pub use tokens::Tokens;
pub use truncation::{kept_lengths, truncate};
pub use vocabulary::{Encoded, Text, Vocabulary, piece_bytes, piece_text};

use crate::case::Request;
use crate::failure::{Failure, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Task {
    #[default]
    #[value(skip)]
    Decision,
    Classify,
    Tag,
    Rerank,
    Embed,
    NextToken,
}

impl Task {
    pub fn definition(self) -> &'static Definition {
        match self {
            Self::Decision => &decision::DEFINITION,
            Self::Classify => &classify::DEFINITION,
            Self::Tag => &tag::DEFINITION,
            Self::Rerank => &rerank::DEFINITION,
            Self::Embed => &embed::DEFINITION,
            Self::NextToken => &next_token::DEFINITION,
        }
    }

    pub fn is_decision(&self) -> bool {
        *self == Self::Decision
    }

    /// The task that an answer in a file is of, by its shape.
    pub fn of_answer(request: &Request, answer: &Value) -> Self {
        let mut others =
            Self::value_variants().iter().copied().filter(|_| !request.members().contains_key("questions"));
        others.find(|task| task.read_answer(request, answer).is_some()).unwrap_or_default()
    }

    pub fn read_answer(self, request: &Request, reply: &Value) -> Option<Reply> {
        (self.definition().read_answer)(request, reply)
    }

    /// Also refuses a key that only another task reads, since its text would be lost.
    pub fn check_request(self, request: &Request) -> Result<()> {
        if self.is_decision() {
            return Ok(());
        }
        let Definition { keys, check_request, request: shape, .. } = self.definition();
        let of_others = Self::value_variants().iter().chain([&Self::Decision]).flat_map(|task| task.definition().keys);
        let members = request.members();
        let stray = of_others
            .filter(|key| !keys.contains(key))
            .find(|key| members.get(**key).is_some_and(|it| it.get() != "null"));
        let problem = match (check_request(request), stray) {
            (Ok(()), None) => return Ok(()),
            (Ok(()), Some(key)) => format!("its \"{key}\" would not be read"),
            (Err(failure), _) => failure.message,
        };
        Err(Failure::invalid(
            format!("it is no request of the task {self}: {problem}"),
            format!("write each as {shape}"),
        ))
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.definition().name)
    }
}
