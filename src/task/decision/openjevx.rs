//! How the OpenJevX server builds its model's input: the encoder layout, with Go's JSON and its own tokenizer.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::calibration::Calibration;
use super::encoder::{Encoder, Template};
use super::plan::RequestLimits;
use super::standard::{malformed, require};
use crate::task::{Asking, Json, Kind, NOUL_KEYS, Refusal, Request, Tokens};
use crate::util::{Result, files, limits};

const UNKNOWN_ID: u64 = 50280;

#[derive(Deserialize)]
struct Temperatures {
    choice: f64,
    score: f64,
    noul: f64,
}

/// config.json
#[derive(Deserialize)]
pub struct OpenJevXConfig {
    pub name: Option<String>,
    pub sha256: Option<String>,
    temperature: Temperatures,
    max_len: Option<i32>,
    head_max: Option<i32>,
    special_ids: Option<HashMap<String, Option<u32>>>,
}

impl OpenJevXConfig {
    pub fn calibration(&self) -> Result<Calibration> {
        let Temperatures { choice, score, noul } = self.temperature;
        Calibration::by_kind(Kind::ALL.into_iter().zip([choice, score, noul]).collect())
    }

    pub(super) fn bind(&self) -> (Encoder, RequestLimits) {
        let positive = |given: Option<i32>, default| given.filter(|&value| value > 0).unwrap_or(default);
        let total = positive(self.max_len, 1024);
        let noul =
            |key, default| json!({"described": format!("{key}: {{description}}"), "bare": format!("{key}: {default}")});
        let (no, yes) = (noul("false", "no, the statement does not hold"), noul("true", "yes, the statement holds"));
        let (cls, sep) = (json!({"token": "cls"}), json!({"token": "sep"}));
        let template = json!({
            "standard": "noulxp/0.1",
            "special_tokens": {"cls": "[CLS]", "sep": "[SEP]", "marker": "[MASK]", "pad": "[PAD]"},
            "question_type_ids": {"choice": 0, "score": 1, "noul": 2},
            "layout": [cls, {"part": "head"}, sep, {"part": "options"}, sep, {"part": "state"}, sep],
            "head": "{type} question: {instructions}",
            "options": {
                "prefix": " ",
                "choice": {"described": "{name}: {description}", "bare": "{name}"},
                "score": {"described": "level {index}: {description}", "bare": "level {index}: "},
                "noul": {"false": no, "true": yes},
            },
            "budgets": {"total": total, "head": positive(self.head_max, 256), "option": 48},
            "truncation": "truncate-state",
        });
        let id = |role: &str, _: &str| {
            let (key, default) = match role {
                "cls" => ("cls", 50281),
                "sep" => ("sep", 50282),
                "pad" => ("pad", 50283),
                _ => ("mask", 50284),
            };
            Ok(self.special_ids.as_ref().and_then(|ids| *ids.get(key)?).unwrap_or(default))
        };
        let template: Template = serde_json::from_value(template).expect("the template above is well formed");
        let (max_tokens, max_options) = (total as usize, limits::OPTIONS.most);
        let limits = RequestLimits { max_tokens, max_options, max_levels: None, max_questions: None };
        (template.bind_with(id).expect("the template above is complete"), limits)
    }

    /// The server reads only the vocabulary and the merges: it matches no added tokens, and always applies NFC.
    pub fn tokenizer(json: &str) -> Result<Tokens> {
        let file: Value = files::parse_json(json)?;
        let (vocabulary, merges) = (&file["model"]["vocab"], &file["model"]["merges"]);
        let pairs = merges.as_array().is_some_and(|merges| merges.iter().all(Value::is_array));
        require(pairs, "model.merges must be a list of pairs, the only form that the OpenJevX server reads")?;
        let entries = vocabulary.as_object().ok_or_else(|| malformed("model.vocab must be an object"))?;
        let unknown = entries.iter().find(|(_, id)| id.as_u64() == Some(UNKNOWN_ID)).map(|(token, _)| token);
        let as_served = json!({
            "normalizer": {"type": "NFC"},
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true},
            "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "unk_token": unknown},
        });
        Tokens::parse(&as_served.to_string())
    }
}

pub(super) fn parse(request: &Request) -> std::result::Result<Asking, Refusal> {
    let mut json = request.json();
    if let Json::Object(members) = &mut json {
        // A state that is not a string is read as the bytes that the client sent.
        if let Some(state) = members.get_mut("state").filter(|state| state.as_str().is_none()) {
            *state = request.members()["state"].get().into();
        }
        if let Some(Json::Object(questions)) = members.get_mut("questions") {
            questions.values_mut().for_each(ignore_stray_noul_criteria);
        }
    }
    Asking::parse(&json, |criterion| {
        let text = criterion.as_str().map_or_else(|| go_json(criterion), str::to_owned);
        Some(text).filter(|text| !text.is_empty() && text != "null")
    })
}

fn ignore_stray_noul_criteria(question: &mut Json) {
    if let (Some(Kind::Noul), Json::Object(members)) = (Kind::of(question), question) {
        match members.get_mut("criteria") {
            Some(Json::Object(criteria)) => criteria.retain(|key, _| NOUL_KEYS.contains(&key.as_str())),
            Some(other) => *other = Json::Null,
            None => {}
        }
    }
}

/// Go's `json.Marshal`: compact, keys sorted, numbers through float64, HTML characters escaped.
fn go_json(value: &Json) -> String {
    fn as_go(value: &Json) -> Json {
        match value {
            Json::Number(digits) => match digits.parse::<f64>() {
                Ok(number) if number == 0.0 || (1e-6..1e21).contains(&number.abs()) => Json::Number(number.to_string()),
                Ok(number) if number.abs() < 1.0 => Json::Number(format!("{number:e}")),
                Ok(number) if number.is_finite() => Json::Number(format!("{number:e}").replace('e', "e+")),
                _ => value.clone(),
            },
            Json::Array(items) => Json::Array(items.iter().map(as_go).collect()),
            Json::Object(members) => {
                let mut members: indexmap::IndexMap<_, _> =
                    members.iter().map(|(key, item)| (key.clone(), as_go(item))).collect();
                members.sort_keys();
                Json::Object(members)
            }
            other => other.clone(),
        }
    }
    let escape = |c: char| match c {
        '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => format!("\\u{:04x}", u32::from(c)),
        _ => c.to_string(),
    };
    as_go(value).dumps_compact().chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_read_as_the_go_server_reads_them() {
        let request = r#"{"state": {"b" : 1.0}, "questions": {
            "c": {"type": "choice", "criteria": {"x": {"z": 1.0, "a": ["<&>", 1e21, 1e-7]}, "y": "null"}},
            "n": {"type": "noul", "criteria": {"true": "sure", "maybe": "ignored"}}}}"#;
        let asking = parse(&serde_json::from_str(request).unwrap()).unwrap();
        assert_eq!(asking.state.as_str(), Some(r#"{"b" : 1.0}"#));
        let described: Vec<_> =
            asking.questions.iter().flat_map(|q| &q.options).map(|o| o.description.as_deref()).collect();
        assert_eq!(described, [Some(r#"{"a":["\u003c\u0026\u003e",1e+21,1e-7],"z":1}"#), None, None, Some("sure")]);
    }
}
