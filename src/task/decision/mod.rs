//! The standard's two profiles, free of I/O: a request becomes rows, and the rows' logits become probabilities.

mod calibration;
mod causal;
mod encoder;
mod forms;
mod lettered;
mod openjevx;
mod plan;
mod readout;
mod reply;
mod standard;
mod state;
mod typed;
mod wording;

pub use calibration::Calibration;
pub use causal::Prompt;
pub use encoder::Template;
pub use openjevx::OpenJevXConfig;
pub use plan::{Plan, RequestLimits};
pub use reply::{has_error_and_answers, read_reply};
pub use standard::Standard;

use crate::case::{Asking, Request};
use crate::failure::Result;
use crate::limits;
use crate::task::plan::Planned;
use crate::task::tokens::Tokens;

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
