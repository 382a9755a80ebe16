//! How a question is asked, and a package's limits on requests.

use serde::Deserialize;

use super::calibration::Calibration;
use super::readout::Readout;
use crate::task::Kind;
use crate::task::answer::{Answer, Values};
use crate::task::case::{Question, Refusal};
use crate::task::numbers::first_non_finite;
use crate::task::sequence::Sequence;

/// How one question is asked and answered.
pub struct QuestionPlan {
    pub question: Question,
    pub rows: Vec<Sequence>,
    pub(super) readout: Readout,
}

impl QuestionPlan {
    pub(super) fn answer(
        &self,
        rows: &[Sequence],
        logits: &[Vec<f32>],
        calibration: &Calibration,
    ) -> Result<Answer, String> {
        let Question { id, kind, options, .. } = &self.question;
        if let Some(logit) = first_non_finite(logits) {
            return Err(format!("question '{id}' has a non-finite logit ({logit})"));
        }
        let probabilities = self.readout.probabilities(logits, calibration.temperature(*kind, options.len()));
        if probabilities.iter().any(|p| !p.is_finite()) {
            return Err(format!("question '{id}' has a non-finite probability (NaN)"));
        }
        let named = options.iter().map(|option| option.key.clone()).zip(probabilities).collect();
        let token_hashes = rows.iter().map(Sequence::token_hash).collect();
        Ok(Answer { token_hashes, ..Values::Distribution(*kind, named).into() })
    }
}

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
