//! Exit codes, and errors that tell the user what to do next.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// Ordered by precedence: where several apply, the greatest is reported.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Passed,
    Differs,
    #[default]
    CouldNotRun,
    NotAsAsked,
    Invalid,
    Usage,
}

impl Outcome {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Passed => 0,
            Self::Differs => 1,
            Self::Usage => 2,
            Self::NotAsAsked => 3,
            Self::Invalid => 4,
            Self::CouldNotRun => 5,
        }
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Differs => "the answers differ",
            Self::Usage => "wrong usage",
            Self::NotAsAsked => "it did not run as asked",
            Self::Invalid => "an input is invalid",
            Self::CouldNotRun => "it could not run",
        }
    }

    /// An empty list is `CouldNotRun`, since checking nothing must not pass.
    pub fn worst(outcomes: impl IntoIterator<Item = Self>) -> Self {
        outcomes.into_iter().max().unwrap_or(Self::CouldNotRun)
    }
}

/// A stable error code for programs, independent of the message. The first five only mirror the exit code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ProblemKind {
    AnswersDiffer,
    Usage,
    NotAsAsked,
    InvalidInput,
    CouldNotRun,
    /// The run's placement evidence does not show that all of its work ran on the device.
    Placement,
    /// One of the extra runs of `--invariance` failed, which the run's own evidence does not show.
    InvarianceRun,
    WrongDevice,
    WrongPrecision,
    WrongModel,
    /// A server's setting contradicts the reference.
    ServerWeights,
    ServerContext,
    ServerTemplate,
    ServerSpecialToken,
    ServerSampler,
    NoRoute,
    SelfTest,
    OtherRequests,
    NoRequest,
    ContradictedClaim,
    StaleRun,
    MissingRun,
    Unfinished,
    Timeout,
    Crash,
    /// A kind that was added in a later release.
    #[default]
    #[serde(other)]
    Unknown,
}

impl From<Outcome> for ProblemKind {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Passed | Outcome::Differs => Self::AnswersDiffer,
            Outcome::Usage => Self::Usage,
            Outcome::NotAsAsked => Self::NotAsAsked,
            Outcome::Invalid => Self::InvalidInput,
            Outcome::CouldNotRun => Self::CouldNotRun,
        }
    }
}

/// What happened and where, and what to do next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    pub outcome: Outcome,
    #[serde(default)]
    pub kind: ProblemKind,
    pub message: String,
    pub next: String,
    /// Output from another program. It may quote a request, so `--redact` removes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

impl Failure {
    pub fn new(outcome: Outcome, message: impl Into<String>, next: impl Into<String>) -> Self {
        Self { outcome, kind: outcome.into(), message: message.into(), next: next.into(), detail: None }
    }

    pub fn usage(message: impl Into<String>, next: impl Into<String>) -> Self {
        Self::new(Outcome::Usage, message, next)
    }

    pub fn invalid(message: impl Into<String>, next: impl Into<String>) -> Self {
        Self::new(Outcome::Invalid, message, next)
    }

    pub fn not_as_asked(message: impl Into<String>, next: impl Into<String>) -> Self {
        Self::new(Outcome::NotAsAsked, message, next)
    }

    pub fn could_not_run(message: impl Into<String>, next: impl Into<String>) -> Self {
        Self::new(Outcome::CouldNotRun, message, next)
    }

    pub fn of_kind(self, kind: ProblemKind) -> Self {
        Self { kind, ..self }
    }

    pub fn with_detail(mut self, detail: &str) -> Self {
        self.detail = Some(detail.trim().to_owned()).filter(|detail| !detail.is_empty());
        self
    }

    /// Prefixes the message with a location, such as a path.
    pub fn at(mut self, place: impl fmt::Display) -> Self {
        self.message = format!("{place}: {}", self.message);
        self
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

/// An unexpected error ends as "could not run", never as a pass.
impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        error.downcast().unwrap_or_else(|error| {
            Self::could_not_run(format!("{error:#}"), "run `driftgate doctor` to see what this host can run")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Outcome::{self, *};

    #[test]
    fn precedence_is_4_3_5_1() {
        let mut outcomes = [Differs, Invalid, Passed, CouldNotRun, NotAsAsked];
        outcomes.sort();
        assert_eq!(outcomes.map(Outcome::exit_code), [0, 1, 5, 3, 4]);
        assert_eq!(Outcome::worst([]), CouldNotRun);
    }
}
