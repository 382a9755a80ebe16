//! What lettered and typed prompts share.

use std::num::NonZeroUsize;

use serde::Deserialize;

use super::forms::{Instructions, OptionForms, fill};
use super::state::StateStyle;
use crate::task::Json;
use crate::task::case::{Question, Refusal};
use crate::task::plan::Planned;
use crate::task::sequence::Sequence;
use crate::util::Result;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Context {
    pub template: String,
    pub max_tokens: Option<NonZeroUsize>,
}

pub struct Wording {
    pub context: Context,
    pub state: StateStyle,
    pub options: OptionForms,
    pub instructions: Instructions,
}

impl Wording {
    pub fn context(&self, state: &Json) -> String {
        fill(&self.context.template, &[("state", &self.state.render(state))])
    }
}

/// Rows are encoded one by one, so that an oversized request is refused at its first.
pub type LazyRows<'a> = Box<dyn Iterator<Item = Result<Sequence>> + 'a>;

/// The narrowest layout that holds the question's options.
pub fn layout_for<'a, T>(
    layouts: &'a [T],
    max_options: fn(&T) -> usize,
    question: &Question,
    count: usize,
) -> Planned<&'a T> {
    let fitting = layouts.iter().filter(|layout| count <= max_options(layout)).min_by_key(|layout| max_options(layout));
    Ok(fitting.ok_or_else(|| Refusal::of(&question.id, "has more options than this model lays out"))?)
}
