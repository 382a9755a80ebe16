//! A request, kept as its recorded bytes, because some servers treat its whitespace as part of the prompt.

use std::borrow::Cow;
use std::sync::Arc;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use super::{Asking, Json, Kind, question};
use crate::util::{Failure, Result, files, limits};

/// Always a JSON object within the size limits. A model may still refuse it.
#[derive(Clone, Debug)]
pub struct Request(Arc<Recorded>);

#[derive(Debug)]
struct Recorded {
    raw: Box<RawValue>,
    sha256: String,
}

/// A question's type and option keys, parsed leniently: a server may answer a question that the specification rejects.
pub struct Outline {
    pub kind: Kind,
    pub keys: Vec<String>,
}

impl Request {
    pub fn new(raw: Box<RawValue>) -> Result<Self> {
        limits::LINE.admit(raw.get().len())?;
        let json = Json::parse(&raw)?;
        if json.as_object().is_none() {
            let next = r#"write it as {"text": ...} or {"state": ..., "questions": {...}}"#;
            return Err(Failure::invalid("the request is not an object", next));
        }
        let questions = json.get("questions").and_then(Json::as_object);
        limits::QUESTIONS.admit(questions.map_or(0, IndexMap::len))?;
        for question in questions.into_iter().flat_map(IndexMap::values) {
            limits::OPTIONS.admit(match question.get("criteria") {
                Some(Json::Array(items)) => items.len(),
                Some(Json::Object(members)) => members.len(),
                _ => 0,
            })?;
        }
        Ok(Self(Arc::new(Recorded { sha256: files::sha256(json.dumps()), raw })))
    }

    /// Builds a request from parts of other requests, preserving the bytes of each part.
    pub fn compose(state: Option<&RawValue>, questions: &(impl Serialize + ?Sized)) -> Result<Self> {
        let questions = serde_json::to_string(questions).expect("questions are JSON");
        let state = state.map_or_else(String::new, |state| format!(r#""state": {}, "#, state.get()));
        Self::new(RawValue::from_string(format!(r#"{{{state}"questions": {questions}}}"#)).expect("its parts are JSON"))
    }

    pub fn of(value: &impl Serialize) -> Result<Self> {
        Self::new(serde_json::value::to_raw_value(value).expect("a request is JSON"))
    }

    pub fn text(&self) -> &str {
        self.0.raw.get()
    }

    /// A hash of the content, independent of whitespace and escaping.
    pub fn sha256(&self) -> &str {
        &self.0.sha256
    }

    pub fn json(&self) -> Json {
        Json::parse(&self.0.raw).expect("it parsed when it was made")
    }

    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        files::parse_json(self.text()).map_err(|mut failure| {
            // The position is relative to the request, and would be mistaken for a position in the file.
            failure.message.truncate(failure.message.rfind(" at line ").unwrap_or(failure.message.len()));
            failure
        })
    }

    pub fn members(&self) -> IndexMap<String, &RawValue> {
        serde_json::from_str(self.text()).expect("it is an object")
    }

    pub fn questions(&self) -> IndexMap<String, &RawValue> {
        let questions = self.members().get("questions").copied();
        questions.and_then(|questions| serde_json::from_str(questions.get()).ok()).unwrap_or_default()
    }

    /// A request with the same state and different questions.
    pub fn with_questions(&self, questions: &IndexMap<String, &RawValue>) -> Result<Self> {
        Self::compose(self.members().get("state").copied(), questions)
    }

    /// Every question by id, with `None` for one whose options cannot be parsed.
    pub fn outline(&self) -> IndexMap<String, Option<Outline>> {
        let outline = |spec: &Json| {
            let kind = Kind::of(spec)?;
            let options = question::options(kind, spec.get("criteria").unwrap_or(&Json::Null), |_| None)?;
            Some(Outline { kind, keys: options.into_iter().map(|option| option.key).collect() })
        };
        let json = self.json();
        let questions = json.get("questions").and_then(Json::as_object);
        questions.into_iter().flatten().map(|(id, spec)| (id.clone(), outline(spec))).collect()
    }

    pub fn is_well_formed(&self) -> bool {
        Asking::parse(&self.json(), |_| None).is_ok()
    }

    /// The model's input text: a decision's state, or another task's texts, query or messages.
    pub fn state_text(&self) -> String {
        let json = self.json();
        let keys: &[&str] =
            if json.get("questions").is_some() { &["state"] } else { &["state", "text", "text_pair", "query"] };
        let messages = if let Some(Json::Array(messages)) = json.get("messages") { &messages[..] } else { &[] };
        let texts =
            keys.iter().filter_map(|key| json.get(key)).chain(messages.iter().filter_map(|it| it.get("content")));
        texts.map(Json::to_text).collect::<Vec<_>>().join("\n")
    }
}

impl Serialize for Request {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        self.0.raw.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Request {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        Self::new(Deserialize::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

impl JsonSchema for Request {
    fn schema_name() -> Cow<'static, str> {
        "Request".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"type": "object", "description": "A request, as it was recorded."})
    }
}
