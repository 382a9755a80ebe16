//! The causal-letters profile, with either a lettered or a typed prompt (section 6 of the NoulXP specification).

use std::collections::HashMap;

use serde::Deserialize;

use super::lettered::{Lettered, QuestionPiece, Score, Span};
use super::plan::QuestionPlan;
use super::standard::{Instructions, OptionForms, Standard, malformed, require};
use super::typed::{Chat, Rotations, TypeSpec, Typed};
use super::wording::{Context, StateStyle, Wording};
use crate::settings::Decode;
use crate::task::{Asking, Kind, Planned, Refusal, Tokens};
use crate::util::{Result, limits};

/// prompt.json
#[derive(Deserialize)]
pub struct Prompt {
    standard: Standard,
    context: Context,
    options: OptionForms,
    slot: Option<String>,
    #[serde(default)]
    instructions: Instructions,
    #[serde(default)]
    state: StateStyle,
    #[serde(default)]
    pub decode: Decode,
    question: Option<QuestionPiece>,
    labels: Option<Vec<String>>,
    layouts: Option<Vec<Span>>,
    score: Option<Score>,
    types: Option<HashMap<Kind, TypeSpec>>,
    chat: Option<Chat>,
    rotations: Option<Rotations>,
}

enum Style {
    Lettered(Lettered),
    Typed(Typed),
}

pub struct Causal {
    wording: Wording,
    style: Style,
}

impl Prompt {
    pub(super) fn bind(self, tokens: &Tokens) -> Result<Causal> {
        require(self.context.template.contains("{state}"), "context.template must contain {state}")?;
        require(self.slot.is_none_or(|slot| slot == "last"), "slot must be \"last\"")?;
        let newer = self.types.is_some() || self.state.needs_0_2();
        let is_supported = !newer || self.standard >= Standard::V02;
        require(is_supported, "types, state.json, state.messages and state.empty need noulxp/0.2")?;
        let style = match (self.types, self.question, self.labels, self.layouts) {
            (Some(types), None, None, None) if self.score.is_none() => {
                require(self.context.max_tokens.is_none(), "a typed prompt cannot have context.max_tokens")?;
                Style::Typed(Typed::new(types, self.chat, self.rotations.unwrap_or_default(), tokens)?)
            }
            (None, Some(piece), Some(labels), Some(spans)) if self.chat.is_none() && self.rotations.is_none() => {
                Style::Lettered(Lettered::new(piece, labels, spans, self.score, tokens)?)
            }
            _ => {
                let message = "a prompt needs either types, chat and rotations, or question, labels, layouts and score";
                return Err(malformed(message));
            }
        };
        let Self { context, state, options, instructions, .. } = self;
        Ok(Causal { wording: Wording { context, state, options, instructions }, style })
    }
}

impl Causal {
    pub(super) fn label_ids(&self) -> Vec<u32> {
        match &self.style {
            Style::Lettered(lettered) => lettered.label_ids.clone(),
            Style::Typed(typed) => typed.label_ids(),
        }
    }

    pub(super) fn plan(&self, asking: Asking, tokens: &Tokens, max_tokens: usize) -> Planned<Vec<QuestionPlan>> {
        let context = self.wording.context(&asking.state);
        // Tokenizing one token past the limit is enough to show that a sequence is too long.
        let too_many = max_tokens.saturating_add(1);
        let kept = self.wording.context.max_tokens.map_or(too_many, |most| most.get().min(too_many));
        let context_ids =
            if let Style::Lettered(_) = self.style { tokens.encode_start(&context, kept)? } else { Vec::new() };
        let (mut plans, mut total) = (Vec::new(), 0);
        for question in asking.questions {
            let (pending, readout) = match &self.style {
                Style::Lettered(lettered) => lettered.plan(&self.wording, &question, &context_ids, tokens)?,
                Style::Typed(typed) => typed.plan(&self.wording, &question, &context, tokens, too_many)?,
            };
            let mut sequences = Vec::new();
            for sequence in pending {
                let sequence = sequence?;
                if !(1..=max_tokens).contains(&sequence.ids.len()) {
                    let reason = format!("gives a sequence that is empty or over the {max_tokens}-token limit");
                    return Err(Refusal::of(&question.id, reason).into());
                }
                total += 1;
                limits::REQUEST_SEQUENCES.admit(total)?;
                sequences.push(sequence);
            }
            plans.push(QuestionPlan { question, sequences, readout });
        }
        Ok(plans)
    }
}
