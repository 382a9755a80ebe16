//! llama.cpp's `llama-server`. It returns no log-probabilities for a prompt, so each token position needs a request.

use std::sync::OnceLock;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::completion::Completion;
use super::dialect::{Dialect, Route, ServerAnswer, Truncation, alone, by_index, no_logprobs, token_ids, truncate_to};
use super::generator::{Generator, Prompt, chat_body, openai_request, post_completion, render_undated};
use super::hints::{RequestHints, member};
use super::http::{Http, HttpResult, Stop};
use super::openai::{choose_model, for_model, listed_claims};
use crate::run::ServerClaims;
use crate::task::{Case, NO_TOKENS, Request, Search, TOP_K, Task, TopList, kept_lengths, top_lists};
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
    pub const ROUTES: [Route<Self>; 3] = [
        Route { task: Task::NextToken, one: Self::next_token, list: Some(Self::last_positions) },
        Route { task: Task::Embed, one: Self::embed_one, list: Some(Self::embed) },
        Route { task: Task::Rerank, one: Self::rerank, list: None },
    ];

    pub fn start(http: Http<'a>, hints: RequestHints<'a>) -> Result<Self> {
        let listed = || choose_model(&http, &http.page("/v1/models")?["data"], "id");
        let (mut properties, mut model) = (http.page("/props")?, listed()?);
        // A router loads a model when it is first asked about it, and only then knows its size.
        if let Some(name) = model["id"].as_str().filter(|_| properties["role"] == "router") {
            properties = http.page(&format!("/props?model={}", utf8_percent_encode(name, NON_ALPHANUMERIC)))?;
            model = listed()?;
        }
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

    fn tokenize(&self, text: impl Into<Value>, special: bool) -> HttpResult<Vec<u32>> {
        let reply = self.post("/tokenize", json!({"content": text.into(), "add_special": special}))?;
        token_ids(&self.http, &reply["tokens"])
    }

    fn text_of(&self, ids: &[u32]) -> HttpResult<String> {
        let reply = self.post("/detokenize", json!({"tokens": ids}))?;
        reply["content"].as_str().map(str::to_owned).ok_or_else(|| self.http.malformed("has no text", &reply))
    }

    /// Uses the server's own chat template and tokenizer, so that the verdict covers those too.
    fn tokens(&self, request: &Request) -> HttpResult<(Vec<u32>, Option<Truncation>)> {
        let ids = match member(request, "messages") {
            Value::Null => self.tokenize(member(request, "text"), true)?,
            // The server strips the template's leading BOS if the tokenizer adds one, so special tokens stay on.
            messages => self.tokenize(render_undated(self, &messages)?.map(|rendered| rendered.text), true)?,
        };
        truncate_to(self.hints.max_length(), ids, |text, special| self.tokenize(text, special))
    }

    fn next_token(&self, case @ Case { request, .. }: &Case) -> HttpResult<ServerAnswer> {
        let ((prompt, truncation), continuation) = (self.tokens(request)?, self.hints.continuation(case));
        let (ids, generated) = ([&prompt[..], &continuation].concat(), continuation.len());
        // The server needs room to generate one token, so skip the last position of a text that fills the context.
        let usable = ids.len() - usize::from(Some(ids.len()) == self.context_length());
        let chosen = self.hints.positions(case, prompt.len(), usable);
        let list = |position| chosen(position).then(|| Ok(self.top_k(&[&ids[..=position]])?.remove(0))).transpose();
        Ok(ServerAnswer {
            reply: top_lists(request, &ids, generated, (0..ids.len()).map(list).collect::<HttpResult<_>>()?),
            truncation,
        })
    }

    /// The last position of each prompt, from one request, which the server spreads over its slots.
    fn last_positions(&self, cases: &[Case]) -> HttpResult<Vec<ServerAnswer>> {
        let prompts = cases.iter().map(|case| Ok(self.tokens(&case.request)?.0)).collect::<HttpResult<Vec<_>>>()?;
        let lists = self.top_k(&Vec::from_iter(prompts.iter().map(Vec::as_slice)))?;
        let answer = |((case, ids), list): ((&Case, &Vec<u32>), _)| ServerAnswer::last_position(case, ids, list);
        Ok(cases.iter().zip(&prompts).zip(lists).map(answer).collect())
    }

    fn top_k(&self, prompts: &[&[u32]]) -> HttpResult<Vec<TopList>> {
        // The server returns no log-probabilities if it samples part of a character, so force a plain token. The
        // log-probabilities are computed before the bias is applied.
        if self.plain_token.get().is_none() {
            let _ = self.plain_token.set(self.tokenize("a", false)?.last().copied().unwrap_or(0));
        }
        let prompt = if let [only] = prompts { json!(only) } else { json!(prompts) };
        let body = json!({"prompt": prompt, "n_predict": 1, "n_probs": TOP_K, "post_sampling_probs": false,
            "cache_prompt": self.http.server.warm, "temperature": 0, "logit_bias": [[self.plain_token.get(), 1000]]});
        let mut reply = self.post("/completion", body)?;
        let lists = match prompts.len() {
            1 => vec![reply["completion_probabilities"].take()],
            count => by_index(&self.http, &reply, "completion_probabilities", count)?,
        };
        let entry = |token: &Value| Some((token["id"].as_u64()?.try_into().ok()?, token["logprob"].as_f64()?.exp()));
        let read = |(steps, prompt): (Value, &&[u32])| {
            let listed = steps[0]["top_logprobs"].as_array().filter(|list| !list.is_empty());
            listed.and_then(|list| list.iter().map(entry).collect()).ok_or_else(|| no_logprobs(prompt.len() - 1))
        };
        lists.into_iter().zip(prompts).map(read).collect()
    }

    fn embed_one(&self, case: &Case) -> HttpResult<ServerAnswer> {
        let (ids, truncation) = self.tokens(&case.request)?;
        if ids.is_empty() {
            return Err(Stop::Refused(NO_TOKENS.into()));
        }
        let fills_context = Some(ids.len()) == self.context_length() && Some(ids.len()) == self.hints.max_length();
        match alone(self, Self::embed, case) {
            // For a decoder, the server keeps room for a token that it will not generate.
            Err(Stop::Refused(_)) if fills_context => {
                Ok(ServerAnswer { truncation, ..ServerAnswer::unasked(Task::Embed) })
            }
            answer => answer,
        }
    }

    fn embed(&self, cases: &[Case]) -> HttpResult<Vec<ServerAnswer>> {
        let tokens = cases.iter().map(|case| self.tokens(&case.request)).collect::<HttpResult<Vec<_>>>()?;
        let input = |(case, (ids, truncation)): (&Case, &(_, Option<_>))| match member(&case.request, "text") {
            text if truncation.is_none() && text != "" => text,
            _ => json!(ids),
        };
        let mut body = json!({"input": Vec::from_iter(cases.iter().zip(&tokens).map(input))});
        if let Some(normalize) = self.hints.normalize() {
            body["embd_normalize"] = json!(if normalize { 2 } else { -1 });
        }
        let vectors = by_index(&self.http, &self.post("/v1/embeddings", body)?["data"], "embedding", cases.len())?;
        let answer = |((case, (ids, truncation)), vector): ((&Case, (Vec<u32>, _)), Value)| {
            ServerAnswer::embedding(&case.request, &vector, Some(&ids), truncation)
        };
        cases.iter().zip(tokens).zip(vectors).map(answer).collect()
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
            self.text_of(&ids[..kept])
        };
        Ok(self.scores(&start(query, &whole[0], first)?, &[start(document, &whole[1], second)?])?.remove(0))
    }
}

impl Generator for LlamaServer<'_> {
    fn generate(&self, prompt: &Prompt, most: usize) -> HttpResult<Option<Completion>> {
        let (route, body) = openai_request(prompt, most, TOP_K);
        post_completion(&self.http, route, &for_model(&self.model["id"], body))
    }

    fn prompt_ids(&self, request: &Request) -> HttpResult<Option<Vec<u32>>> {
        Ok(Some(self.tokens(request)?.0))
    }

    fn render(&self, messages: &Value, pins_date: bool) -> HttpResult<Option<String>> {
        let reply = self.post("/apply-template", chat_body(messages, pins_date))?;
        reply["prompt"]
            .as_str()
            .map(|it| Some(it.to_owned()))
            .ok_or_else(|| self.http.malformed("has no prompt", &reply))
    }

    fn detokenize(&self, ids: &[u32]) -> HttpResult<Option<String>> {
        self.text_of(ids).map(Some)
    }

    fn context_length(&self) -> Option<usize> {
        Some(self.properties["default_generation_settings"]["n_ctx"].as_u64().filter(|&size| size > 0)? as usize)
    }
}

impl Dialect for LlamaServer<'_> {
    fn generator(&self) -> Option<(&dyn Generator, &RequestHints<'_>)> {
        self.hints.task.is_causal().then_some((self, &self.hints))
    }

    fn judged_claims(&self) -> ServerClaims {
        ServerClaims { context: self.context_length(), ..listed_claims(&self.model) }
    }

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
