//! The standard's two profiles, free of I/O: a request becomes rows, and the rows' logits become probabilities.

mod calibration;
mod causal;
mod definition;
mod encoder;
mod lettered;
mod openjevx;
mod plan;
mod reply;
mod standard;
mod typed;
mod wording;

use std::sync::Arc;

pub use calibration::Calibration;
pub use causal::Prompt;
pub use definition::DEFINITION;
pub use encoder::Template;
pub use openjevx::OpenJevXConfig;
pub use plan::RequestLimits;
pub use reply::{has_error_and_answers, read_reply};
pub use standard::Standard;

use crate::task::{Answers, Asking, Plan, Planned, Planner, Request, Tokens, Vocabulary};
use crate::util::{Result, limits};

enum Wording {
    Encoder(encoder::Encoder),
    OpenJevX(encoder::Encoder),
    Causal(causal::Causal),
}

/// Cheap to clone, for a run at other temperatures.
#[derive(Clone)]
pub struct Profile {
    wording: Arc<Wording>,
    pub tokens: Arc<Tokens>,
    pub limits: RequestLimits,
    pub calibration: Calibration,
}

impl Profile {
    fn new(wording: Wording, tokens: Tokens, limits: RequestLimits, calibration: Calibration) -> Self {
        Self { wording: wording.into(), tokens: tokens.into(), limits, calibration }
    }

    pub fn encoder(
        template: Template,
        tokens: Tokens,
        limits: RequestLimits,
        calibration: Calibration,
    ) -> Result<Self> {
        Ok(Self::new(Wording::Encoder(template.bind(&tokens, &limits)?), tokens, limits, calibration))
    }

    pub fn causal(prompt: Prompt, tokens: Tokens, limits: RequestLimits, calibration: Calibration) -> Result<Self> {
        Ok(Self::new(Wording::Causal(prompt.bind(&tokens)?), tokens, limits, calibration))
    }

    pub fn openjevx(config: &OpenJevXConfig, tokens: Tokens, calibration: Calibration) -> Self {
        let (encoder, limits) = config.bind();
        Self::new(Wording::OpenJevX(encoder), tokens, limits, calibration)
    }

    /// The token that pads an encoder's batch.
    pub fn pad_id(&self) -> u32 {
        match &*self.wording {
            Wording::Encoder(encoder) | Wording::OpenJevX(encoder) => encoder.pad_id,
            Wording::Causal(_) => 0,
        }
    }

    /// Every token whose logit a language model's answers read.
    pub fn label_ids(&self) -> Vec<u32> {
        if let Wording::Causal(causal) = &*self.wording { causal.label_ids() } else { Vec::new() }
    }

    pub fn plan(&self, request: &Request) -> Planned<Plan<'_>> {
        let asking = match *self.wording {
            Wording::OpenJevX(_) => openjevx::parse(request)?,
            _ => Asking::parse(&request.json(), Asking::standard_description)?,
        };
        self.limits.admit(&asking.questions)?;
        let mut questions = match &*self.wording {
            Wording::Encoder(encoder) | Wording::OpenJevX(encoder) => encoder.plan(asking, &self.tokens)?,
            Wording::Causal(causal) => causal.plan(asking, &self.tokens, self.limits.max_tokens)?,
        };
        let (mut rows, mut spans) = (Vec::new(), Vec::new());
        for question in &mut questions {
            spans.push(rows.len()..rows.len() + question.rows.len());
            rows.append(&mut question.rows);
        }
        rows.iter().try_for_each(|row| limits::SEQUENCE_TOKENS.admit(row.ids.len()))?;
        Ok(Plan::new(rows, move |rows, logits| {
            let mut answers = Answers::new();
            for (plan, span) in questions.iter().zip(&spans) {
                let answer = plan.answer(&rows[span.clone()], &logits[span.clone()], &self.calibration)?;
                answers.insert(plan.question.id.clone(), answer);
            }
            Ok(answers)
        }))
    }
}

/// A package has its own rules for tokens.
impl Planner for Profile {
    fn plan(&self, request: &Request, _: &dyn Vocabulary) -> Planned<Plan<'_>> {
        Self::plan(self, request)
    }
}
