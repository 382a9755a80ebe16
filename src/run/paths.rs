//! Execution paths: the ways that production runs a model, for each of which a runtime picks other kernels.

use clap::ValueEnum;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Placement;
use super::execution::Execution;
use crate::task::Answers;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema, ValueEnum, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum PathName {
    /// Each request alone. These are the run's own answers.
    #[value(skip)]
    Single,
    /// Requests of different lengths in one batch
    Batch,
    /// The last tokens of a text one at a time, through the KV cache
    Decode,
    /// The built-in prompt of several thousand tokens
    LongContext,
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
}

impl PathRun {
    pub fn named(name: PathName) -> Self {
        Self { name, execution: None, placement: None, not_run: None }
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
