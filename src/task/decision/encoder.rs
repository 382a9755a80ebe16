//! The encoder-markers profile: one sequence per question, with a marker before each option (NoulXP section 5).

use std::collections::HashMap;
use std::num::NonZeroUsize;

use serde::Deserialize;

use super::plan::{QuestionPlan, Readout, RequestLimits};
use super::standard::{Instructions, OptionForms, Standard, fill, malformed, require};
use crate::task::{Asking, Kind, Planned, Question, Read, Refusal, Sequence, Tokens};
use crate::util::Result;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Part {
    Head,
    Options,
    State,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Item<Token> {
    Token(Token),
    Part(Part),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Budgets {
    total: NonZeroUsize,
    head: u32,
    option: NonZeroUsize,
    reserve: Option<u32>,
    option_floor: Option<NonZeroUsize>,
    head_floor: Option<u32>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Truncation {
    Strict,
    TruncateState,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ReservedText {
    #[default]
    Replace,
    Reject,
}

/// template.json
#[derive(Deserialize)]
pub struct Template {
    #[serde(rename = "standard")]
    _standard: Standard,
    special_tokens: HashMap<String, String>,
    question_type_ids: HashMap<Kind, i64>,
    layout: Vec<Item<String>>,
    head: String,
    options: OptionForms,
    budgets: Budgets,
    truncation: Truncation,
    #[serde(default)]
    reserved_text: ReservedText,
    #[serde(default)]
    instructions: Instructions,
}

/// A template with its special tokens looked up.
pub struct Encoder {
    template: Template,
    layout: Vec<Item<u32>>,
    marker_id: u32,
    pub pad_id: u32,
}

impl Template {
    pub(super) fn bind(self, tokens: &Tokens, limits: &RequestLimits) -> Result<Encoder> {
        let fits = self.budgets.total.get() <= limits.max_tokens;
        require(fits, "budgets.total exceeds the manifest's limits.max_tokens")?;
        self.bind_with(|_, token| tokens.id(token))
    }

    /// `id` gives the id of a special token from its role and its text.
    pub(super) fn bind_with(self, id: impl Fn(&str, &str) -> Result<u32>) -> Result<Encoder> {
        require(
            self.question_type_ids.len() == Kind::ALL.len(),
            "question_type_ids must include choice, score and noul",
        )?;
        let once =
            |part| self.layout.iter().filter(|item| matches!(item, Item::Part(found) if *found == part)).count() == 1;
        let is_complete = [Part::Head, Part::Options, Part::State].into_iter().all(once);
        require(is_complete, "layout must contain head, options and state once each")?;
        let special = |role: &str| match self.special_tokens.get(role) {
            Some(token) if !token.is_empty() => id(role, token),
            _ => Err(malformed(format!("special_tokens has no '{role}'"))),
        };
        let layout = self.layout.iter().map(|item| match item {
            Item::Token(role) => special(role).map(Item::Token),
            Item::Part(part) => Ok(Item::Part(*part)),
        });
        let layout = layout.collect::<Result<_>>()?;
        Ok(Encoder { layout, marker_id: special("marker")?, pad_id: special("pad")?, template: self })
    }
}

impl Encoder {
    pub(super) fn plan(&self, asking: Asking, tokens: &Tokens) -> Planned<Vec<QuestionPlan>> {
        let state = self.encode("", &asking.state.to_text(), tokens)?;
        let plan = |question| {
            Ok(QuestionPlan {
                sequences: vec![self.sequence(&question, &state, tokens)?],
                question,
                readout: Readout::Direct,
            })
        };
        asking.questions.into_iter().map(plan).collect()
    }

    fn strict(&self) -> bool {
        self.template.truncation == Truncation::Strict
    }

    /// Keeps a request from smuggling in a marker.
    fn encode(&self, prefix: &str, text: &str, tokens: &Tokens) -> Planned<Vec<u32>> {
        let marker = &self.template.special_tokens["marker"];
        if self.template.reserved_text == ReservedText::Reject && text.contains(marker) {
            return Err(Refusal(format!("the request contains the reserved token {marker}")).into());
        }
        // Tokenizing just past the largest budget is enough to show that a text is too long.
        let Budgets { total, head, option, .. } = &self.template.budgets;
        let most = total.get().max(*head as usize).max(option.get()).saturating_add(2);
        Ok(tokens.encode_start(&format!("{prefix}{}", text.replace(marker, " ")), most)?)
    }

    /// The head and the marked options, fitted to the head budget.
    fn head_and_options(&self, question: &Question, tokens: &Tokens) -> Planned<(Vec<u32>, Vec<Vec<u32>>)> {
        let Template { budgets, options: forms, instructions, head, .. } = &self.template;
        let head = fill(head, &[("type", question.kind.name()), ("instructions", instructions.text(question)?)]);
        let mut head = self.encode("", &head, tokens)?;
        let mut options = Vec::new();
        for text in forms.texts(question)? {
            options.push([vec![self.marker_id], self.encode(&forms.prefix, &text, tokens)?].concat());
        }
        let length = |options: &[Vec<u32>]| options.iter().map(Vec::len).sum::<usize>() as i64;
        let untruncated = length(&options);
        options.iter_mut().for_each(|option| option.truncate(budgets.option.get().saturating_add(1)));
        let (budget, reserve) = (i64::from(budgets.head), i64::from(budgets.reserve.unwrap_or(16)));
        if budget - length(&options) < reserve {
            let share = (budget - reserve).max(0) as usize / options.len();
            let kept = share.max(budgets.option_floor.map_or(4, NonZeroUsize::get));
            options.iter_mut().for_each(|option| option.truncate(kept));
        }
        let room = budget - length(&options);
        if self.strict() && (head.len() as i64 > room || length(&options) < untruncated) {
            return Err(Refusal::of(&question.id, "and its options are too long for this model").into());
        }
        head.truncate(room.max(budgets.head_floor.unwrap_or(8).into()) as usize);
        Ok((head, options))
    }

    fn sequence(&self, question: &Question, state: &[u32], tokens: &Tokens) -> Planned<Sequence> {
        let (head, options) = self.head_and_options(question, tokens)?;
        let total = self.template.budgets.total.get();
        let specials = self.layout.iter().filter(|item| matches!(item, Item::Token(_))).count();
        let room = total.saturating_sub(specials + head.len() + options.iter().map(Vec::len).sum::<usize>());
        if self.strict() && (room == 0 || state.len() > room) {
            return Err(Refusal(format!("the state is too long: the model's limit is {total} tokens")).into());
        }
        let (mut ids, mut markers) = (Vec::new(), Vec::new());
        for item in &self.layout {
            match item {
                Item::Token(id) => ids.push(*id),
                Item::Part(Part::Head) => ids.extend(&head),
                Item::Part(Part::State) => ids.extend(state.iter().take(room)),
                Item::Part(Part::Options) => options.iter().for_each(|option| {
                    markers.push(ids.len() as u32);
                    ids.extend(option);
                }),
            }
        }
        ids.truncate(total);
        if markers.iter().any(|&position| position as usize >= total) {
            return Err(Refusal::of(&question.id, format_args!("has options past the {total}-token limit")).into());
        }
        let question_type = self.template.question_type_ids[&question.kind];
        Ok(Sequence::new(ids, Read::Markers { positions: markers, question_type }))
    }
}
