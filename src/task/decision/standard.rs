//! What both NoulXP profiles share: versions, placeholders, option forms and instructions (sections 3.3 to 3.5).

use std::collections::HashMap;

use serde::Deserialize;

use crate::task::{Kind, Planned, Question, Refusal};
use crate::util::{Failure, Result};

/// The supported versions of the specification, under both of its names (NoulXP and OpenDXP).
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Deserialize)]
pub enum Standard {
    #[serde(rename = "noulxp/0.1", alias = "odxp/0.1")]
    V01,
    #[serde(rename = "noulxp/0.2", alias = "odxp/0.2")]
    V02,
}

/// The failure for a package file that violates the NoulXP specification.
pub fn malformed(message: impl Into<String>) -> Failure {
    Failure::invalid(message, "export the package again, or correct the file and its sha256 in the manifest")
}

pub fn require(condition: bool, message: &str) -> Result<()> {
    if condition { Ok(()) } else { Err(malformed(message)) }
}

/// Replaces each given `{name}` in one pass, so text from a request is never expanded.
pub fn fill(template: &str, values: &[(&str, &str)]) -> String {
    let mut pieces = template.split('{');
    let mut filled = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let given =
            values.iter().find_map(|(name, value)| Some([*value, piece.strip_prefix(name)?.strip_prefix('}')?]));
        filled.extend(given.unwrap_or(["{", piece]));
    }
    filled
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Forms {
    pub described: Option<String>,
    pub bare: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NoulForms {
    pub r#false: Forms,
    pub r#true: Forms,
}

#[derive(Deserialize)]
pub struct OptionForms {
    #[serde(default)]
    pub prefix: String,
    pub choice: Forms,
    pub score: Forms,
    pub noul: NoulForms,
}

impl OptionForms {
    pub fn texts(&self, question: &Question) -> Planned<Vec<String>> {
        let texts = question.options.iter().enumerate().map(|(index, option)| {
            let forms = match (question.kind, index) {
                (Kind::Choice, _) => &self.choice,
                (Kind::Score, _) => &self.score,
                (Kind::Noul, 0) => &self.noul.r#false,
                (Kind::Noul, _) => &self.noul.r#true,
            };
            let (form, problem) = match option.description {
                Some(_) => (&forms.described, "takes no description"),
                None => (&forms.bare, "needs a description"),
            };
            let refusal = || Refusal::of(&question.id, format_args!("{problem} for option {index} in this model"));
            let description = option.description.as_deref().unwrap_or_default();
            let values = [("name", option.key.as_str()), ("description", description), ("index", &index.to_string())];
            Ok(fill(form.as_ref().ok_or_else(refusal)?, &values))
        });
        texts.collect()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Instructions {
    fallback: HashMap<Kind, String>,
    required: bool,
}

impl Instructions {
    pub fn text<'a>(&'a self, question: &'a Question) -> Planned<&'a str> {
        let text = match question.instructions.as_str() {
            "" => self.fallback.get(&question.kind).map_or("", String::as_str),
            given => given,
        };
        if text.is_empty() && self.required {
            return Err(Refusal::of(&question.id, "needs instructions").into());
        }
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::fill;

    #[test]
    fn inserted_text_and_unknown_placeholders_are_left_alone() {
        let filled = fill("{{a}} {b} {ab} {c", &[("a", "{b}"), ("b", "x")]);
        assert_eq!(filled, "{{b}} x {ab} {c");
    }
}
