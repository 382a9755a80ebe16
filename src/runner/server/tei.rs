//! Hugging Face's text-embeddings-inference. It is sent text, because it would detokenize and retokenize token ids.

use serde_json::{Map, Value, json};

use super::dialect::{Dialect, Route, ServerAnswer, Truncation, by_index, token_ids, truncate_if_refused};
use super::hints::{RequestHints, member};
use super::http::{Http, HttpResult, Stop};
use crate::task::{Case, Search, Task};
use crate::util::{Failure, Result};

/// The default of `--max-client-batch-size`.
const USUAL_BATCH: u64 = 32;

pub struct Tei<'a> {
    http: Http<'a>,
    hints: RequestHints<'a>,
    info: Value,
}

impl<'a> Tei<'a> {
    pub const ROUTES: [Route<Self>; 3] =
        [(Task::Embed, Self::embed), (Task::Classify, Self::classify), (Task::Rerank, Self::rerank)];

    pub fn start(http: Http<'a>, hints: RequestHints<'a>) -> Result<Self> {
        let info = http.page("/info")?;
        let serves = info["model_type"].as_object().and_then(|kinds| kinds.keys().next());
        if let Some(kind) = serves.filter(|kind| (*kind == "embedding") != (hints.task == Task::Embed)) {
            let message =
                format!("this TEI server's model type is {kind}, which does not support the task {}", hints.task);
            return Err(Failure::usage(message, "use a server that runs the reference's model"));
        }
        Ok(Self { http, hints, info })
    }

    fn post(&self, route: &str, body: Value) -> HttpResult<(Value, Option<Truncation>)> {
        truncate_if_refused(|truncate| {
            let mut body = body.clone();
            body["truncate"] = truncate.into();
            self.http.post(route, &body)
        })
    }

    /// The token ids that TEI used. `None` if it truncated the text, or is too old to have `/tokenize`.
    fn tokens(&self, text: &Value, truncation: Option<Truncation>) -> Option<Vec<u32>> {
        let reply = truncation
            .is_none()
            .then(|| self.http.post("/tokenize", &json!({"inputs": text, "add_special_tokens": true})))?;
        token_ids(&self.http, &reply.ok()?[0].as_array()?.iter().map(|token| token["id"].clone()).collect()).ok()
    }

    fn rerank(&self, case: &Case) -> HttpResult<ServerAnswer> {
        let (Search { query, documents }, mut scores, mut any_truncation) =
            (Search::of(&case.request)?, Vec::new(), None);
        let batch_size = self.info["max_client_batch_size"].as_u64().unwrap_or(USUAL_BATCH).max(1) as usize;
        for texts in documents.chunks(batch_size) {
            let (reply, truncation) =
                self.post("/rerank", json!({"query": query, "texts": texts, "raw_scores": true}))?;
            scores.extend(by_index(&self.http, &reply, "score", texts.len())?);
            any_truncation = any_truncation.or(truncation);
        }
        Ok(ServerAnswer::of(Task::Rerank, &case.request, &json!({"scores": scores}), any_truncation))
    }

    /// Requests logits, because TEI applies a softmax even to multi-label models.
    fn classify(&self, case: &Case) -> HttpResult<ServerAnswer> {
        let text = &member(&case.request, "text");
        let pair =
            Some(member(&case.request, "text_pair")).filter(|pair| pair.as_str().is_some_and(|it| !it.is_empty()));
        let inputs = pair.as_ref().map_or(text.clone(), |pair| json!([text, pair]));
        let (reply, truncation) = self.post("/predict", json!({"inputs": inputs, "raw_scores": true}))?;
        let entry = |label: &Value| Some((label["label"].as_str()?.to_owned(), label["score"].clone()));
        let listed = reply.as_array().and_then(|labels| labels.iter().map(entry).collect::<Option<Vec<_>>>());
        let listed = listed.ok_or_else(|| self.http.malformed("has no list of labels", &reply))?;
        let logits: Map<String, Value> = listed.iter().cloned().collect();
        if logits.len() < listed.len() {
            return Err(Stop::Fault("the server returned the same label twice".into()));
        }
        let tokens = pair.is_none().then(|| self.tokens(text, truncation)).flatten();
        let answer = json!({self.hints.labelling.reply_key(): self.hints.activate(logits), "tokens": tokens});
        Ok(ServerAnswer::of(Task::Classify, &case.request, &answer, truncation))
    }

    fn embed(&self, case: &Case) -> HttpResult<ServerAnswer> {
        let text = member(&case.request, "text");
        let (reply, truncation) = self.post("/embed", json!({"inputs": text, "normalize": self.hints.normalizes()}))?;
        match reply.as_array().map(Vec::as_slice) {
            Some([vector]) => {
                ServerAnswer::embedding(&case.request, vector, self.tokens(&text, truncation).as_deref(), truncation)
            }
            _ => Err(self.http.malformed("does not have exactly one embedding", &reply)),
        }
    }
}

impl Dialect for Tei<'_> {
    fn claims(&self) -> Vec<(&'static str, Value)> {
        let keys = [
            ("server version", "/version"),
            ("model", "/model_id"),
            ("model digest", "/model_sha"),
            ("model type", "/model_dtype"),
            ("pooling", "/model_type/embedding/pooling"),
            ("context length", "/max_input_length"),
        ];
        keys.map(|(name, key)| (name, self.info.pointer(key).cloned().unwrap_or_default())).into()
    }
}
