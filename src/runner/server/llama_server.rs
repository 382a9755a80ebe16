//! llama.cpp's `llama-server`. It returns no log-probabilities for a prompt, so each token position needs a request.

use std::sync::OnceLock;

use serde_json::{Value, json};

use super::dialect::{Dialect, Route, ServerAnswer, Truncation, by_index, no_logprobs, token_ids, truncate_to};
use super::hints::{RequestHints, member};
use super::http::{Http, HttpResult, Stop};
use super::openai::{choose_model, for_model};
use crate::task::{Case, Probabilities, Request, Search, TOP_K, Task, kept_lengths, top_lists};
use crate::util::{Failure, Result};

/// The score that llama-server gives a document when reranking it fails.
const FAILED_SCORE: f64 = -1e6;

pub struct LlamaServer<'a> {
    http: Http<'a>,
    hints: RequestHints<'a>,
    properties: Value,
    model: Value,
    plain_token: OnceLock<u32>,
}

impl<'a> LlamaServer<'a> {
    pub const ROUTES: [Route<Self>; 3] =
        [(Task::NextToken, Self::next_token), (Task::Embed, Self::embed), (Task::Rerank, Self::rerank)];

    pub fn start(http: Http<'a>, hints: RequestHints<'a>) -> Result<Self> {
        let (properties, model) = (http.page("/props")?, choose_model(&http, &http.page("/v1/models")?["data"], "id")?);
        Ok(Self { http, hints, properties, model, plain_token: OnceLock::new() })
    }

    fn post(&self, route: &str, body: Value) -> HttpResult<Value> {
        match self.http.post(route, &for_model(&self.model["id"], body)) {
            // llama-server rejects an overlong text with HTTP 500.
            Err(Stop::Failed(Failure { detail: Some(said), .. })) if said.contains("too large to process") => {
                Err(Stop::Refused(said))
            }
            reply => reply,
        }
    }

    fn context_length(&self) -> Option<usize> {
        Some(self.properties["default_generation_settings"]["n_ctx"].as_u64()? as usize)
    }

    fn tokenize(&self, text: impl Into<Value>, special: bool) -> HttpResult<Vec<u32>> {
        let reply = self.post("/tokenize", json!({"content": text.into(), "add_special": special}))?;
        token_ids(&self.http, &reply["tokens"])
    }

    /// Uses the server's own chat template and tokenizer, so that the verdict covers those too.
    fn tokens(&self, request: &Request) -> HttpResult<(Vec<u32>, Option<Truncation>)> {
        let ids = match member(request, "messages") {
            Value::Null => self.tokenize(member(request, "text"), true)?,
            // The server strips the template's leading BOS if the tokenizer adds one, so special tokens stay on.
            messages => {
                self.tokenize(self.post("/apply-template", json!({"messages": messages}))?["prompt"].take(), true)?
            }
        };
        truncate_to(self.hints.max_length(), ids, |text, special| self.tokenize(text, special))
    }

    fn next_token(&self, case @ Case { request, .. }: &Case) -> HttpResult<ServerAnswer> {
        let ((prompt, truncation), continuation) = (self.tokens(request)?, self.hints.continuation(case));
        let (ids, generated) = ([&prompt[..], &continuation].concat(), continuation.len());
        // The server needs room to generate one token, so skip the last position of a text that fills the context.
        let usable = ids.len() - usize::from(Some(ids.len()) == self.context_length());
        let chosen = self.hints.positions(case, usable, generated);
        let list =
            |position| (position < usable && chosen(position)).then(|| self.top_k(&ids[..=position])).transpose();
        Ok(ServerAnswer {
            reply: top_lists(request, &ids, generated, (0..ids.len()).map(list).collect::<HttpResult<_>>()?),
            truncation,
        })
    }

    fn top_k(&self, prompt: &[u32]) -> HttpResult<Probabilities> {
        // The server returns no log-probabilities if it samples part of a character, so force a plain token. The
        // log-probabilities are computed before the bias is applied.
        if self.plain_token.get().is_none() {
            let _ = self.plain_token.set(self.tokenize("a", false)?.last().copied().unwrap_or(0));
        }
        let body = json!({"prompt": prompt, "n_predict": 1, "n_probs": TOP_K, "post_sampling_probs": false,
            "cache_prompt": self.http.server.warm, "temperature": 0, "logit_bias": [[self.plain_token.get(), 1000]]});
        let reply = self.post("/completion", body)?;
        let entry = |token: &Value| Some((token["id"].as_u64()?.to_string(), token["logprob"].as_f64()?.exp()));
        let listed = reply["completion_probabilities"][0]["top_logprobs"].as_array().filter(|list| !list.is_empty());
        listed.and_then(|list| list.iter().map(entry).collect()).ok_or_else(|| no_logprobs(prompt.len() - 1))
    }

    fn embed(&self, Case { request, .. }: &Case) -> HttpResult<ServerAnswer> {
        let (ids, truncation) = self.tokens(request)?;
        let norm = if self.hints.normalizes() { 2 } else { -1 };
        let reply = self.post("/embedding", json!({"content": ids, "embd_normalize": norm}))?;
        match by_index(&self.http, &reply, "embedding", 1)?[0].as_array().map(Vec::as_slice) {
            Some([vector]) => ServerAnswer::embedding(request, vector, Some(&ids), truncation),
            _ => Err(Stop::Fault("the server did not return a single vector: start it with --pooling".into())),
        }
    }

    fn rerank(&self, Case { request, .. }: &Case) -> HttpResult<ServerAnswer> {
        let Search { query, documents } = Search::of(request)?;
        let mut truncation = None;
        let scores = match (self.scores(&query, &documents), self.hints.max_length()) {
            // This route does not accept token ids, and rejects a pair that is too long.
            (Err(Stop::Refused(_)), Some(most)) => {
                truncation = Some(Truncation::ByUs(most));
                documents
                    .iter()
                    .map(|document| self.score_truncated(&query, document, most))
                    .collect::<HttpResult<_>>()?
            }
            (scores, _) => scores?,
        };
        if scores.iter().any(|score| score.as_f64() == Some(FAILED_SCORE)) {
            return Err(Stop::Fault("the server scored a document -1e6, which signals a failure".into()));
        }
        Ok(ServerAnswer::of(Task::Rerank, request, &json!({"scores": scores}), truncation))
    }

    fn scores(&self, query: &str, documents: &[String]) -> HttpResult<Vec<Value>> {
        let reply = self.post("/rerank", json!({"query": query, "documents": documents, "top_n": documents.len()}))?;
        by_index(&self.http, &reply["results"], "relevance_score", documents.len())
    }

    fn score_truncated(&self, query: &str, document: &str, most: usize) -> HttpResult<Value> {
        let smallest =
            self.post("/rerank", json!({"query": "a", "documents": ["a"]}))?["usage"]["prompt_tokens"].as_u64();
        let special = (smallest.unwrap_or(0) as usize).saturating_sub(2 * self.tokenize("a", false)?.len());
        let whole = [self.tokenize(query, false)?, self.tokenize(document, false)?];
        let [first, second] = kept_lengths(whole.each_ref().map(Vec::len), most.saturating_sub(special));
        let start = |text: &str, ids: &[u32], kept: usize| -> HttpResult<String> {
            if kept == ids.len() {
                return Ok(text.to_owned());
            }
            let reply = self.post("/detokenize", json!({"tokens": ids[..kept]}))?;
            reply["content"].as_str().map(str::to_owned).ok_or_else(|| self.http.malformed("has no text", &reply))
        };
        Ok(self.scores(&start(query, &whole[0], first)?, &[start(document, &whole[1], second)?])?.remove(0))
    }
}

impl Dialect for LlamaServer<'_> {
    fn claims(&self) -> Vec<(&'static str, Value)> {
        let Self { properties, model, .. } = self;
        vec![
            ("server version", properties["build_info"].clone()),
            ("model", properties["model_path"].clone()),
            ("model type", properties["model_ftype"].clone()),
            ("model bytes", model["meta"]["size"].clone()),
            ("context length", json!(self.context_length())),
            ("slots", properties["total_slots"].clone()),
        ]
    }
}
