//! Hugging Face's text-embeddings-inference. It is sent text, because it would detokenize and retokenize token ids.

use serde_json::{Map, Value, json};

use super::dialect::{
    Dialect, Route, ServerAnswer, Truncation, alone, as_logits, by_index, token_ids, truncate_if_refused,
};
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
    pub const ROUTES: [Route<Self>; 3] = [
        Route { task: Task::Embed, one: |this, case| alone(this, Self::embed, case), list: Some(Self::embed) },
        Route { task: Task::Classify, one: |this, case| alone(this, Self::classify, case), list: Some(Self::classify) },
        Route { task: Task::Rerank, one: Self::rerank, list: None },
    ];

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
        for texts in documents.chunks(self.longest_list()) {
            let (served, truncation) = self.post("/rerank", json!({"query": query, "texts": texts}))?;
            let (raw, _) = self.post("/rerank", json!({"query": query, "texts": texts, "raw_scores": true}))?;
            let read = |reply| by_index(&self.http, reply, "score", texts.len());
            scores.extend(as_logits(read(&served)?, read(&raw)?));
            any_truncation = any_truncation.or(truncation);
        }
        Ok(ServerAnswer::of(Task::Rerank, &case.request, &json!({"scores": scores}), any_truncation))
    }

    fn classify(&self, cases: &[Case]) -> HttpResult<Vec<ServerAnswer>> {
        let texts_of = |case: &Case| {
            let pair = Some(member(&case.request, "text_pair")).filter(|pair| !pair.is_null() && *pair != "");
            Vec::from_iter([member(&case.request, "text")].into_iter().chain(pair))
        };
        let texts = Vec::from_iter(cases.iter().map(texts_of));
        // A list of two strings is a pair, so a batch is a list of lists.
        let mut body = match &texts[..] {
            [only] => json!({"inputs": if let [text] = &only[..] { text.clone() } else { json!(only) }}),
            several => json!({"inputs": several}),
        };
        if self.hints.wants_raw_scores() {
            body["raw_scores"] = true.into();
        }
        let (reply, truncation) = self.post("/predict", body)?;
        let replies = self.one_for_each(cases, if cases.len() == 1 { json!([reply]) } else { reply })?;
        let entry = |label: &Value| Some((label["label"].as_str()?.to_owned(), label["score"].clone()));
        let mut answers = Vec::new();
        for ((case, texts), reply) in cases.iter().zip(texts).zip(replies) {
            let listed = reply.as_array().and_then(|labels| labels.iter().map(entry).collect::<Option<Vec<_>>>());
            let listed = listed.ok_or_else(|| self.http.malformed("has no list of labels", &reply))?;
            let labels: Map<String, Value> = listed.iter().cloned().collect();
            if labels.len() < listed.len() {
                return Err(Stop::Fault("the server returned the same label twice".into()));
            }
            let tokens = (texts.len() == 1).then(|| self.tokens(&texts[0], truncation)).flatten();
            let answer = json!({self.hints.labelling.reply_key(): labels, "tokens": tokens});
            answers.push(ServerAnswer::of(Task::Classify, &case.request, &answer, truncation));
        }
        Ok(answers)
    }

    fn one_for_each(&self, cases: &[Case], reply: Value) -> HttpResult<Vec<Value>> {
        match reply {
            Value::Array(all) if all.len() == cases.len() => Ok(all),
            Value::Array(all) => {
                Err(Stop::Fault(format!("the server gave {} answers for {} texts", all.len(), cases.len())))
            }
            other => Err(self.http.malformed("is not a list", &other)),
        }
    }

    fn embed(&self, cases: &[Case]) -> HttpResult<Vec<ServerAnswer>> {
        let texts = Vec::from_iter(cases.iter().map(|case| member(&case.request, "text")));
        let mut body = json!({"inputs": if let [only] = &texts[..] { only.clone() } else { json!(texts) }});
        if let Some(normalize) = self.hints.normalize() {
            body["normalize"] = normalize.into();
        }
        let (reply, truncation) = self.post("/embed", body)?;
        let answer = |((case, text), vector): ((&Case, Value), Value)| {
            ServerAnswer::embedding(&case.request, &vector, self.tokens(&text, truncation).as_deref(), truncation)
        };
        cases.iter().zip(texts).zip(self.one_for_each(cases, reply)?).map(answer).collect()
    }
}

impl Dialect for Tei<'_> {
    fn longest_list(&self) -> usize {
        self.info["max_client_batch_size"].as_u64().unwrap_or(USUAL_BATCH).max(1) as usize
    }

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
