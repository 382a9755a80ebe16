//! The questions in a decision request, parsed as in section 3 of the NoulXP specification.

use std::collections::HashSet;
use std::fmt;

use borsh::{BorshDeserialize, BorshSerialize};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Json;

pub const NOUL_KEYS: [&str; 2] = ["false", "true"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[derive(strum::Display, strum::EnumString, strum::IntoStaticStr, BorshSerialize, BorshDeserialize)]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    Choice,
    Score,
    Noul,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Choice, Self::Score, Self::Noul];

    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn of(question: &Json) -> Option<Self> {
        question.get("type")?.as_str()?.parse().ok()
    }
}

/// A legitimate reason not to answer a request. A crash is never a refusal.
#[derive(Debug, PartialEq)]
pub struct Refusal(pub String);

impl Refusal {
    pub fn of(question: &str, reason: impl fmt::Display) -> Self {
        Self(format!("question '{question}' {reason}"))
    }
}

/// One option of a question.
#[derive(Debug)]
pub struct Choice {
    pub key: String,
    pub description: Option<String>,
}

#[derive(Debug)]
pub struct Question {
    pub id: String,
    pub kind: Kind,
    pub instructions: String,
    pub options: Vec<Choice>,
}

/// A well-formed decision request.
pub struct Asking {
    pub state: Json,
    pub questions: Vec<Question>,
}

impl Asking {
    /// `describe` turns a criterion into an option's description, which is the only step where implementations differ.
    pub fn parse(request: &Json, describe: fn(&Json) -> Option<String>) -> Result<Self, Refusal> {
        let questions = request.get("questions").and_then(Json::as_object).filter(|questions| !questions.is_empty());
        let questions = questions.ok_or_else(|| Refusal("\"questions\" must be a non-empty object".into()))?;
        let questions = questions.iter().map(|(id, spec)| Question::parse(id, spec, describe));
        let state = request.get("state").cloned().unwrap_or_else(|| "".into());
        Ok(Self { state, questions: questions.collect::<Result<_, _>>()? })
    }

    pub fn standard_description(criterion: &Json) -> Option<String> {
        Some(criterion).filter(|value| !matches!(value, Json::Null)).map(Json::to_text).filter(|text| !text.is_empty())
    }
}

impl Question {
    fn parse(id: &str, spec: &Json, describe: fn(&Json) -> Option<String>) -> Result<Self, Refusal> {
        let refuse = |reason: &str| Refusal::of(id, reason);
        let kind = Kind::of(spec).ok_or_else(|| refuse("must have the type choice, score or noul"))?;
        let instructions = match spec.get("instructions") {
            None | Some(Json::Null) => String::new(),
            Some(Json::String(text)) => text.clone(),
            Some(_) => return Err(refuse("has instructions that are not text")),
        };
        let criteria = spec.get("criteria").unwrap_or(&Json::Null);
        let options =
            options(kind, criteria, describe).ok_or_else(|| refuse("has criteria that do not fit its type"))?;
        let is_noul_key = |key: &String| NOUL_KEYS.contains(&key.as_str());
        let has_only_noul_keys = criteria.as_object().is_some_and(|members| members.keys().all(is_noul_key));
        if kind == Kind::Noul && !has_only_noul_keys && !matches!(criteria, Json::Null) {
            return Err(refuse("may describe only \"false\" and \"true\""));
        }
        if options.len() < 2 {
            return Err(refuse("needs at least 2 options"));
        }
        let mut seen = HashSet::new();
        if !options.iter().all(|option| !option.key.is_empty() && seen.insert(&option.key)) {
            return Err(refuse("has an empty or repeated option name"));
        }
        Ok(Self { id: id.to_owned(), kind, instructions, options })
    }
}

/// The options in request order, or `None` if the criteria have the wrong shape.
pub(super) fn options(kind: Kind, criteria: &Json, describe: fn(&Json) -> Option<String>) -> Option<Vec<Choice>> {
    let option =
        |key: &str, given: Option<&Json>| Choice { key: key.to_owned(), description: given.and_then(describe) };
    match (kind, criteria) {
        (Kind::Choice, Json::Object(named)) => {
            Some(named.iter().map(|(key, given)| option(key, Some(given))).collect())
        }
        (Kind::Choice, Json::Array(names)) => names.iter().map(|name| Some(option(name.as_str()?, None))).collect(),
        (Kind::Score, Json::Array(levels)) => {
            Some(levels.iter().enumerate().map(|(index, level)| option(&index.to_string(), Some(level))).collect())
        }
        (Kind::Noul, _) => Some(NOUL_KEYS.map(|key| option(key, criteria.get(key))).into()),
        _ => None,
    }
}
