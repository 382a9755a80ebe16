//! The probabilities at which a caller acts: for every option, or for one question or label.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use crate::run::{CaseResult, Run, hidden_name};
use crate::task::{Answer, Neighbours};
use crate::util::{Failure, Result, some_of};

#[derive(Clone, Debug, Serialize)]
pub struct Threshold {
    /// A question's id, or an option's or a label's name.
    pub name: Option<String>,
    pub at: f64,
}

/// Identifies one question within a case.
#[derive(Clone, Copy, Default)]
pub struct QuestionRef<'a> {
    pub case: &'a str,
    pub question: &'a str,
    /// A redacted run hashes its option names with this.
    pub request_sha256: &'a str,
}

impl<'a> QuestionRef<'a> {
    pub fn of(result: &'a CaseResult, question: &'a str) -> Self {
        Self { case: &result.id, question, request_sha256: &result.request_sha256 }
    }
}

impl Threshold {
    pub fn holds_for(&self, question_ref: QuestionRef, option: &str) -> bool {
        let is_hidden =
            |name: &str| option.starts_with('#') && option == hidden_name(question_ref.request_sha256, name);
        self.name.as_deref().is_none_or(|name| name == question_ref.question || name == option || is_hidden(name))
    }

    /// Rejects an unknown name, because a misspelt one would check nothing and pass.
    pub fn check_name(&self, reference: &Run) -> Result<()> {
        let all =
            || reference.results.iter().flat_map(|it| it.answers.entries().map(move |(id, answer)| (it, id, answer)));
        let is_named = all().any(|(result, id, answer)| {
            let options = Neighbours::NONE.pair([""; 2], &answer, &answer).unwrap_or_default();
            let mut names = options.gauged().iter().map(|option| &*option.name).chain([""]);
            names.any(|option| self.holds_for(QuestionRef::of(result, &id), option))
        });
        if is_named {
            return Ok(());
        }
        let names = |(_, id, answer): (_, Cow<str>, Cow<Answer>)| match (answer.distribution(), answer.detections()) {
            (Some((_, labels)), _) if !reference.task.has_questions() => labels.keys().cloned().collect(),
            (_, Some(detections)) => detections.found.iter().map(|it| it.label.clone()).collect(),
            _ => vec![id.into_owned()],
        };
        let names: indexmap::IndexSet<String> = all().flat_map(names).collect();
        Err(Failure::usage(
            format!("--threshold {self} matches no question or label in the reference"),
            format!("it has {}", some_of(names, 12)),
        ))
    }
}

impl FromStr for Threshold {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let (name, at) = text.rsplit_once('=').map_or((None, text), |(name, at)| (Some(name.to_owned()), at));
        let at = at.parse().ok().filter(|at| (0.0..=1.0).contains(at) && name.as_deref() != Some(""));
        Ok(Self { name, at: at.ok_or("give a number from 0 to 1, or QUESTION=NUMBER")? })
    }
}

impl fmt::Display for Threshold {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.name.iter().try_for_each(|name| write!(f, "{name}="))?;
        write!(f, "{}", self.at)
    }
}
