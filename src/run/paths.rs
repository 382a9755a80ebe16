//! Execution paths: the ways that production runs a model, for each of which a runtime picks other kernels.

use clap::ValueEnum;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Placement;
use super::execution::Execution;
use crate::task::{Answers, Reply};
use crate::util::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema, ValueEnum, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum PathName {
    /// Each request alone. These are the run's own answers.
    #[value(skip)]
    Single,
    /// Requests of different lengths in one batch
    Batch,
    /// The last tokens of a text one at a time, through the KV cache; a server generates them
    Decode,
    /// The built-in prompt of several thousand tokens
    LongContext,
    /// Messages sent to a server's chat route, with its own template
    Chat,
    /// A request of arrays, run a second time
    Repeat,
    /// Added in a later release.
    #[value(skip)]
    #[serde(other)]
    Unknown,
}

/// How one path ran, or why it did not.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PathRun {
    pub name: PathName,
    /// As the worker reported it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub execution: Option<Execution>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placement: Option<Placement>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_run: Option<String>,
    /// A server's path was left out by `--skip-path`, so its claims about that path are not judged.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_skipped: bool,
}

/// What one case gave on one path. A language model answers only some of its token positions there.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PathResult {
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub answers: Answers,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub outputs: Answers,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generation: Option<Generation>,
}

/// What a server did while it generated, besides giving lists.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Generation {
    /// How many tokens of the continuation it wrote, where it gave no log-probabilities.
    pub matched: usize,
    /// The first position after which it generated a token that is not the top of its own list.
    pub sampled_at: Option<usize>,
    /// Where it left the continuation without giving a list.
    pub departures: Vec<Departure>,
    /// The kind of the path's `fault`, if that is known.
    pub mismatch: Option<Mismatch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Departure {
    pub position: usize,
    pub kind: DepartureKind,
    /// How much less probable than its top token the reference finds what the server did, or 1 if that is not listed.
    pub gap: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DepartureKind {
    End,
    /// The server failed the request, because it could not parse what the model had generated.
    Unparsed,
    #[serde(other)]
    Token,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mismatch {
    Template,
    Bos,
    /// It goes on after the token at which the model ends its text.
    EndToken,
    Context,
    /// Added in a later release.
    #[serde(other)]
    Unknown,
}

impl PathName {
    pub fn failed(self, failure: Failure) -> Failure {
        let next = format!("{}; if production never takes this path, pass --skip-path {self}", failure.next);
        Failure { next, ..failure.at(format_args!("in the {self} path")) }
    }
}

impl PathResult {
    pub fn is_empty(&self) -> bool {
        let has_events = self.generation.as_ref().is_some_and(|it| *it != Generation::default());
        self.answers.is_empty() && self.fault.is_none() && !has_events
    }
}

impl From<Reply> for PathResult {
    fn from(reply: Reply) -> Self {
        match reply {
            Reply::Answers(answers) => Self { answers, ..Self::default() },
            Reply::Fault(why) | Reply::Refusal(why) => Self { fault: Some(why), ..Self::default() },
        }
    }
}

impl PathRun {
    pub fn named(name: PathName) -> Self {
        Self { name, execution: None, placement: None, not_run: None, is_skipped: false }
    }

    pub fn not_run(name: PathName, why: &str) -> Self {
        Self { not_run: Some(why.to_owned()), ..Self::named(name) }
    }
}

/// The first answer that was wrong on a path. For a language model, `answer` is a token position.
#[derive(Clone, Serialize)]
pub struct FirstFailure {
    pub case: String,
    pub answer: String,
}
