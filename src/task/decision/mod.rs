//! Decision models, in both NoulXP profiles: a request becomes sequences, and their logits become probabilities.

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

enum Format {
    Encoder(encoder::Encoder),
    OpenJevX(encoder::Encoder),
    Causal(causal::Causal),
}

/// Cheap to clone, for a run with different temperatures.
#[derive(Clone)]
pub struct Profile {
    format: Arc<Format>,
    pub tokens: Arc<Tokens>,
    pub limits: RequestLimits,
    pub calibration: Calibration,
}

impl Profile {
    fn new(format: Format, tokens: Tokens, limits: RequestLimits, calibration: Calibration) -> Self {
        Self { format: format.into(), tokens: tokens.into(), limits, calibration }
    }

    pub fn encoder(
        template: Template,
        tokens: Tokens,
        limits: RequestLimits,
        calibration: Calibration,
    ) -> Result<Self> {
        Ok(Self::new(Format::Encoder(template.bind(&tokens, &limits)?), tokens, limits, calibration))
    }

    pub fn causal(prompt: Prompt, tokens: Tokens, limits: RequestLimits, calibration: Calibration) -> Result<Self> {
        Ok(Self::new(Format::Causal(prompt.bind(&tokens)?), tokens, limits, calibration))
    }

    pub fn openjevx(config: &OpenJevXConfig, tokens: Tokens, calibration: Calibration) -> Self {
        let (encoder, limits) = config.bind();
        Self::new(Format::OpenJevX(encoder), tokens, limits, calibration)
    }

    /// The token that pads an encoder's batch.
    pub fn pad_id(&self) -> u32 {
        match &*self.format {
            Format::Encoder(encoder) | Format::OpenJevX(encoder) => encoder.pad_id,
            Format::Causal(_) => 0,
        }
    }

    /// Every token whose logit is used in a language model's answers.
    pub fn label_ids(&self) -> Vec<u32> {
        if let Format::Causal(causal) = &*self.format { causal.label_ids() } else { Vec::new() }
    }

    pub fn plan(&self, request: &Request) -> Planned<Plan<'_>> {
        let asking = match *self.format {
            Format::OpenJevX(_) => openjevx::parse(request)?,
            _ => Asking::parse(&request.json(), Asking::standard_description)?,
        };
        self.limits.admit(&asking.questions)?;
        let mut questions = match &*self.format {
            Format::Encoder(encoder) | Format::OpenJevX(encoder) => encoder.plan(asking, &self.tokens)?,
            Format::Causal(causal) => causal.plan(asking, &self.tokens, self.limits.max_tokens)?,
        };
        let (mut sequences, mut spans) = (Vec::new(), Vec::new());
        for question in &mut questions {
            spans.push(sequences.len()..sequences.len() + question.sequences.len());
            sequences.append(&mut question.sequences);
        }
        sequences.iter().try_for_each(|sequence| limits::SEQUENCE_TOKENS.admit(sequence.ids.len()))?;
        Ok(Plan::new(sequences, move |sequences, logits| {
            let mut answers = Answers::new();
            for (plan, span) in questions.iter().zip(&spans) {
                let answer = plan.answer(&sequences[span.clone()], &logits[span.clone()], &self.calibration)?;
                answers.insert(plan.question.id.clone(), answer);
            }
            Ok(answers)
        }))
    }
}

/// A decision package has its own tokenization rules, so `Vocabulary` is not used.
impl Planner for Profile {
    fn plan(&self, request: &Request, _: &dyn Vocabulary) -> Planned<Plan<'_>> {
        Self::plan(self, request)
    }
}
