//! The standard's two profiles, free of I/O: a request becomes rows, and the rows' logits become probabilities.

mod calibration;
mod causal;
mod encoder;
mod forms;
mod lettered;
mod openjevx;
pub mod prefixes;
mod readout;
mod state;
mod tokens;
mod typed;

use serde::{Deserialize, Serialize};

pub use calibration::Calibration;
pub use causal::Prompt;
pub use encoder::Template;
pub use openjevx::OpenJevXConfig;
use readout::Readout;
pub use tokens::Tokens;

use crate::case::{Asking, Kind, Question, Refusal, Request};
use crate::failure::{Failure, Result};
use crate::{files, limits};

/// One forward pass.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Row {
    pub ids: Vec<u32>,
    /// Where to read logits: an encoder's marker positions, or a language model's label tokens.
    pub reads: Vec<u32>,
    /// An encoder's `question_type` input.
    pub question_type: i64,
}

impl Row {
    /// The first 64 bits of the SHA-256 of the little-endian ids: enough to tell two inputs apart.
    pub fn token_hash(&self) -> String {
        let bytes: Vec<u8> = self.ids.iter().flat_map(|id| id.to_le_bytes()).collect();
        files::sha256(bytes)[..16].to_owned()
    }
}

/// How one question is asked and answered.
pub struct Plan {
    pub question: Question,
    pub rows: Vec<Row>,
    readout: Readout,
}

impl Plan {
    /// `logits` holds one finite list for each row.
    pub fn probabilities(&self, logits: &[Vec<f32>], calibration: &Calibration) -> Vec<f64> {
        self.readout.probabilities(logits, calibration.temperature(self.question.kind, self.question.options.len()))
    }
}

/// Why a request has no plan. Only `Refused` can match an expected refusal.
pub enum Unplanned {
    Refused(Refusal),
    Failed(Failure),
}

impl From<Refusal> for Unplanned {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Failure> for Unplanned {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

type Planned<T> = std::result::Result<T, Unplanned>;

/// A package's own bounds on a request.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct RequestLimits {
    pub max_tokens: usize,
    pub max_options: usize,
    pub max_levels: Option<usize>,
    pub max_questions: Option<usize>,
}

impl RequestLimits {
    fn admit(&self, questions: &[Question]) -> std::result::Result<(), Refusal> {
        if let Some(most) = self.max_questions.filter(|&most| questions.len() > most) {
            return Err(Refusal(format!("the request has more than {most} questions")));
        }
        for question in questions {
            let levels = self.max_levels.filter(|_| question.kind == Kind::Score);
            let most = levels.map_or(self.max_options, |levels| levels.min(self.max_options));
            if question.options.len() > most {
                return Err(Refusal::of(&question.id, format_args!("has more than {most} options")));
            }
        }
        Ok(())
    }
}

enum Planner {
    Encoder(encoder::Encoder),
    OpenJevX(encoder::Encoder),
    Causal(causal::Causal),
}

pub struct Profile {
    planner: Planner,
    pub tokens: Tokens,
    pub limits: RequestLimits,
}

impl Profile {
    pub fn encoder(template: Template, tokens: Tokens, limits: RequestLimits) -> Result<Self> {
        Ok(Self { planner: Planner::Encoder(template.bind(&tokens, &limits)?), tokens, limits })
    }

    pub fn causal(prompt: Prompt, tokens: Tokens, limits: RequestLimits) -> Result<Self> {
        Ok(Self { planner: Planner::Causal(prompt.bind(&tokens)?), tokens, limits })
    }

    pub fn openjevx(config: &OpenJevXConfig, tokens: Tokens) -> Self {
        let (encoder, limits) = config.bind();
        Self { planner: Planner::OpenJevX(encoder), tokens, limits }
    }

    /// The token that pads an encoder's batch.
    pub fn pad_id(&self) -> u32 {
        match &self.planner {
            Planner::Encoder(encoder) | Planner::OpenJevX(encoder) => encoder.pad_id,
            Planner::Causal(_) => 0,
        }
    }

    /// Every token whose logit a language model's answers read.
    pub fn label_ids(&self) -> Vec<u32> {
        if let Planner::Causal(causal) = &self.planner { causal.label_ids() } else { Vec::new() }
    }

    pub fn plan(&self, request: &Request) -> Planned<Vec<Plan>> {
        let asking = match self.planner {
            Planner::OpenJevX(_) => openjevx::parse(request)?,
            _ => Asking::parse(&request.json(), Asking::standard_description)?,
        };
        self.limits.admit(&asking.questions)?;
        let plans = match &self.planner {
            Planner::Encoder(encoder) | Planner::OpenJevX(encoder) => encoder.plan(asking, &self.tokens)?,
            Planner::Causal(causal) => causal.plan(asking, &self.tokens, self.limits.max_tokens)?,
        };
        plans.iter().flat_map(|plan| &plan.rows).try_for_each(|row| limits::ROW_TOKENS.admit(row.ids.len()))?;
        Ok(plans)
    }
}

/// A file of the package that breaks the standard.
fn malformed(message: impl Into<String>) -> Failure {
    Failure::invalid(message, "export the package again, or correct the file and its sha256 in the manifest")
}

fn require(holds: bool, message: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(malformed(message)) }
}

/// The versions of the standard that we run, under both of its names.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Deserialize)]
pub enum Standard {
    #[serde(rename = "noulxp/0.1", alias = "odxp/0.1")]
    V01,
    #[serde(rename = "noulxp/0.2", alias = "odxp/0.2")]
    V02,
}
