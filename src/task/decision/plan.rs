//! How a request is asked: its rows, or why it has none.

use serde::{Deserialize, Serialize};

use super::calibration::Calibration;
use super::readout::Readout;
use crate::case::{Kind, Question, Refusal};
use crate::failure::Failure;
use crate::files;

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
    pub(super) readout: Readout,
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

pub type Planned<T> = Result<T, Unplanned>;

/// A package's own bounds on a request.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct RequestLimits {
    pub max_tokens: usize,
    pub max_options: usize,
    pub max_levels: Option<usize>,
    pub max_questions: Option<usize>,
}

impl RequestLimits {
    pub(super) fn admit(&self, questions: &[Question]) -> Result<(), Refusal> {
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
