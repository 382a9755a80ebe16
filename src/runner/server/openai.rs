//! Plain `POST /v1/embeddings`, which most servers support. It accepts only text, and reports little about the server.

use serde_json::{Value, json};

use super::dialect::{Dialect, Route, ServerAnswer, by_index, no_token_ids};
use super::hints::member;
use super::http::{Http, HttpResult};
use crate::run::Caveat;
use crate::task::{Case, Task};
use crate::util::{Failure, Result, some_of};

pub struct OpenAi<'a> {
    http: Http<'a>,
    model: Value,
}

/// The entry of `list` whose `key` equals `--model`, or else the only entry. Null if there is neither.
pub fn choose_model(http: &Http, list: &Value, key: &str) -> Result<Value> {
    match (&http.server.model, list.as_array().map_or(&[][..], Vec::as_slice)) {
        (Some(name), _) => Ok(find_model(list, key, name).unwrap_or_else(|| json!({key: name}))),
        (None, []) => Ok(Value::Null),
        (None, [only]) => Ok(only.clone()),
        (None, several) => Err(Failure::usage(
            format!("the server has several models: {}", some_of(several.iter().map(|entry| &entry[key]), 10)),
            "choose one with --model",
        )),
    }
}

/// Ollama lists `NAME` as `NAME:latest`.
pub fn find_model(list: &Value, key: &str, name: &str) -> Option<Value> {
    list.as_array()?.iter().find(|entry| entry[key] == name || entry[key] == format!("{name}:latest")).cloned()
}

/// Adds the model's name to `body`, if there is one.
pub fn for_model(model: &Value, mut body: Value) -> Value {
    if !model.is_null() {
        body["model"] = model.clone();
    }
    body
}

impl<'a> OpenAi<'a> {
    pub const ROUTES: [Route<Self>; 1] = [(Task::Embed, Self::embed)];

    pub fn start(http: Http<'a>) -> Result<Self> {
        Ok(Self { model: choose_model(&http, &http.page("/v1/models")?["data"], "id")?, http })
    }

    fn embed(&self, case: &Case) -> HttpResult<ServerAnswer> {
        let body = json!({"input": [member(&case.request, "text")], "encoding_format": "float"});
        let reply = self.http.post("/v1/embeddings", &for_model(&self.model["id"], body))?;
        ServerAnswer::embedding(&case.request, &by_index(&self.http, &reply["data"], "embedding", 1)?[0], None, None)
    }
}

impl Dialect for OpenAi<'_> {
    fn claims(&self) -> Vec<(&'static str, Value)> {
        vec![("model", self.model["id"].clone())]
    }

    fn caveats(&self) -> Vec<Caveat> {
        vec![no_token_ids()]
    }
}
