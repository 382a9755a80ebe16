//! The result of each case, or the summary of a `noulxp check` report, which has no per-case results.

use std::borrow::Cow;
use std::hash::{DefaultHasher, Hash, Hasher};

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::paths::{PathName, PathResult};
use crate::task::detect::match_detections;
use crate::task::{Answer, Answers, Case, Reply, Request, Values};
use crate::util::Spooled;

/// One case, with exactly one of `answers`, `refusal` and `fault`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct CaseResult {
    pub id: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<Request>,
    /// The hash of the request as Python's `json.dumps` prints it, so whitespace does not matter.
    pub request_sha256: String,
    /// The length of the input text.
    #[serde(default)]
    pub characters: usize,
    #[serde(default, skip_serializing_if = "Spooled::is_empty")]
    #[schemars(with = "Answers")]
    pub answers: Spooled<Answer>,
    /// The values of the graph's other outputs, by name. One that has values for each token is averaged over the tokens.
    #[serde(default, skip_serializing_if = "Spooled::is_empty")]
    #[schemars(with = "Answers")]
    pub outputs: Spooled<Answer>,
    /// The answers on each other execution path that ran this case.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub paths: IndexMap<PathName, PathResult>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
    /// Why the reply is invalid, such as a non-finite logit or a missing answer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
    /// The server truncated the text because it was too long.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cut_by_server: bool,
    /// In a reference of embeddings: the text fills the max length, or was truncated to it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_full: bool,
}

/// An answer recomputed in a padded batch, the way a server would run it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct PaddedAnswer {
    pub case: String,
    pub question: String,
    /// In the order of the options. Empty if a logit was not finite.
    pub probabilities: Vec<f64>,
}

impl CaseResult {
    pub fn new(case: &Case, reply: Reply) -> Self {
        let mut result = Self { id: case.id.clone(), tags: case.tags.clone(), ..Self::default() };
        result.set_request(case.request.clone());
        result.set_reply(reply);
        result
    }

    pub(super) fn set_request(&mut self, request: Request) {
        self.request_sha256 = request.sha256().to_owned();
        self.characters = request.state_text().chars().count();
        self.request = Some(request);
    }

    pub(super) fn set_reply(&mut self, reply: Reply) {
        match reply {
            Reply::Answers(answers) => self.answers = answers.into(),
            Reply::Refusal(reason) => self.refusal = Some(reason),
            Reply::Fault(reason) => self.fault = Some(reason),
        }
    }

    /// A copy if the answers are on disk, so that reading them does not leave them in the run's memory.
    pub fn temporary(&self) -> Cow<'_, Self> {
        if self.answers.held().is_some() { Cow::Borrowed(self) } else { Cow::Owned(self.clone()) }
    }

    /// Whether the answers identify the model's input tokens.
    pub fn shows_tokens(&self) -> bool {
        self.answers.each().next().is_some_and(|answer| answer.token.is_some() || !answer.token_hashes.is_empty())
    }

    pub fn match_detections(&mut self, expected: &Self) {
        let on_paths = self.paths.values_mut().map(|path| &mut path.answers);
        for answers in [&mut *self.answers].into_iter().chain(on_paths).filter(|_| !expected.answers.is_empty()) {
            match_detections(&expected.answers, answers);
        }
    }

    pub fn answers_on_all_paths(&self) -> impl Iterator<Item = Cow<'_, Answer>> {
        self.answers.each().chain(self.paths.values().flat_map(|path| path.answers.values()).map(Cow::Borrowed))
    }

    /// `answers` are this case's in a padded batch.
    pub fn as_padded(&self, answers: &Answers) -> impl Iterator<Item = PaddedAnswer> {
        self.answers.keys().map(|question| PaddedAnswer {
            case: self.id.clone(),
            question: question.clone(),
            probabilities: answers.get(question).map(Answer::numbers).unwrap_or_default(),
        })
    }

    pub fn continuation(&self) -> Vec<u32> {
        self.answers.each().filter(|answer| answer.is_generated).filter_map(|answer| answer.token).collect()
    }

    /// For each position, a hash of the tokens up to and including it. Empty unless they are all known.
    pub fn prefix_hashes(&self) -> Vec<u64> {
        let (mut hasher, is_whole) = (DefaultHasher::new(), self.first_position() == 0);
        let add = |answer: Cow<Answer>| {
            answer.token.hash(&mut hasher);
            hasher.finish()
        };
        self.answers.each().filter(|_| is_whole).map(add).collect()
    }

    /// The position of the first answer, for a task that has one for each token.
    pub fn first_position(&self) -> usize {
        self.answers
            .entries()
            .next()
            .filter(|(_, answer)| answer.token.is_some())
            .and_then(|(id, _)| id.parse().ok())
            .unwrap_or(0)
    }

    /// Whether the case belongs to the long-context path: it has that tag, and only its end is scored.
    pub fn is_long(&self) -> bool {
        self.tags.contains(&PathName::LongContext.to_string()) && self.first_position() > 0
    }

    /// The same positions, with no answers.
    pub fn unasked(&self) -> Answers {
        self.answers
            .peek()
            .iter()
            .map(|(id, answer)| (id.clone(), Answer { values: Values::Unasked, ..answer.clone() }))
            .collect()
    }

    pub fn case(&self) -> Option<Case> {
        Some(Case { id: self.id.clone(), tags: self.tags.clone(), request: self.request.clone()? })
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Agreement {
    pub agree: usize,
    pub total: usize,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Refusals {
    pub expected: usize,
    pub matched: usize,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Summary {
    pub tolerance: Value,
    pub cases: usize,
    pub cases_passed: usize,
    pub questions: usize,
    pub max_abs_dp: f64,
    #[serde(default)]
    pub mean_abs_dp: f64,
    pub argmax_agreement: Agreement,
    pub errors: Refusals,
    pub passed: bool,
    #[serde(default)]
    pub failures: Vec<Value>,
    #[serde(default)]
    pub package_problems: Vec<String>,
}
