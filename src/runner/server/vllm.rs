//! vLLM's OpenAI-compatible server. It returns the top-k log-probabilities for a whole prompt at once, with k capped.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};

use super::completion::Completion;
use super::dialect::{
    Dialect, Route, ServerAnswer, Truncation, alone, as_logits, by_index, no_logprobs, token_ids, top_k_cap,
    truncate_to,
};
use super::generator::{
    Generator, Prompt, TemplateDate, chat_body, invalid_completion, openai_request, render_undated,
};
use super::hints::{RequestHints, member};
use super::http::{Http, HttpResult, Stop};
use super::openai::{choose_model, for_model, listed_claims};
use crate::run::{Caveat, ServerClaims};
use crate::task::{Case, Request, Search, TOP_K, Task, TopList, top_lists};
use crate::util::{Result, private};

/// The default of `--max-logprobs`.
const USUAL_CAP: usize = 20;

/// A pooling model's output, and the token ids that it was sent.
type Pooled = (Value, Vec<u32>, Option<Truncation>);

pub struct Vllm<'a> {
    http: Http<'a>,
    hints: RequestHints<'a>,
    version: Value,
    model: Value,
    /// The largest top-k that the server allows. It is lowered when the server refuses a request.
    cap: AtomicUsize,
}

impl<'a> Vllm<'a> {
    pub const ROUTES: [Route<Self>; 5] = [
        Route { task: Task::NextToken, one: Self::next_token, list: Some(Self::last_positions) },
        Route { task: Task::Embed, one: |this, case| alone(this, Self::embed, case), list: Some(Self::embed) },
        Route { task: Task::Classify, one: Self::classify_one, list: Some(Self::classify) },
        Route { task: Task::Tag, one: |this, case| alone(this, Self::tag, case), list: Some(Self::tag) },
        Route { task: Task::Rerank, one: Self::rerank, list: None },
    ];

    pub fn start(http: Http<'a>, hints: RequestHints<'a>) -> Result<Self> {
        let model = choose_model(&http, &http.page("/v1/models")?["data"], "id")?;
        Ok(Self { version: http.page("/version")?["version"].take(), http, hints, model, cap: TOP_K.into() })
    }

    fn post(&self, route: &str, body: Value) -> HttpResult<Value> {
        self.http.post(route, &for_model(&self.model["id"], body))
    }

    fn tokenize(&self, body: Value) -> HttpResult<Vec<u32>> {
        token_ids(&self.http, &self.post("/tokenize", body)?["tokens"])
    }

    fn tokenize_text(&self, text: impl Into<Value>, special: bool) -> HttpResult<Vec<u32>> {
        self.tokenize(json!({"prompt": text.into(), "add_special_tokens": special}))
    }

    fn tokenize_chat(&self, messages: &Value, pins_date: bool) -> HttpResult<Vec<u32>> {
        let mut body = chat_body(messages, pins_date);
        body["add_generation_prompt"] = true.into();
        self.tokenize(body)
    }

    /// Uses the server's own chat template and tokenizer, so that the verdict covers those too.
    fn tokens(&self, request: &Request) -> HttpResult<(Vec<u32>, Option<Truncation>)> {
        let ids = match member(request, "messages") {
            Value::Null => self.tokenize_text(member(request, "text"), true)?,
            messages => match render_undated(self, &messages)? {
                Some(rendered) if rendered.date == TemplateDate::Replaced => {
                    self.tokenize_text(rendered.text, false)?
                }
                rendered => {
                    self.tokenize_chat(&messages, rendered.is_some_and(|it| it.date == TemplateDate::Pinned))?
                }
            },
        };
        truncate_to(self.hints.max_length(), ids, |text, special| self.tokenize_text(text, special))
    }

    fn next_token(&self, case @ Case { request, .. }: &Case) -> HttpResult<ServerAnswer> {
        let ((prompt, truncation), continuation) = (self.tokens(request)?, self.hints.continuation(case));
        let ids = [&prompt[..], &continuation].concat();
        // The server needs room to generate one token, so skip the last position of a text that fills the context.
        let prompt = &ids[..ids.len() - usize::from(self.model["max_model_len"] == ids.len())];
        let mut lists = Vec::new();
        if !prompt.is_empty() && !self.hints.is_left_to_long_path(case) {
            let (choice, cap) = self.complete(prompt)?;
            for position in 0..prompt.len() {
                let listed = match position + 1 == prompt.len() {
                    true => &choice["logprobs"]["top_logprobs"][0],
                    false => &choice["prompt_logprobs"][position + 1],
                };
                lists.push(Some(top_k(listed, cap).ok_or_else(|| no_logprobs(position))?));
            }
        }
        lists.resize(ids.len(), None);
        Ok(ServerAnswer { reply: top_lists(request, &ids, continuation.len(), lists), truncation })
    }

    /// Returns the reply, and the top-k that was requested at each position. `request` makes its route and body.
    fn with_logprobs(&self, request: &dyn Fn(usize) -> (&'static str, Value)) -> HttpResult<(Value, usize)> {
        let cap = self.cap.load(Relaxed);
        let (route, mut body) = request(cap);
        body["return_tokens_as_token_ids"] = true.into();
        match self.post(route, body) {
            Err(Stop::Refused(why)) if why.contains("logprobs") && allowed(&why) < cap => {
                self.cap.fetch_min(allowed(&why), Relaxed);
                self.with_logprobs(request)
            }
            reply => Ok((reply?, cap)),
        }
    }

    fn complete(&self, prompt: &[u32]) -> HttpResult<(Value, usize)> {
        let (mut reply, cap) = self.with_logprobs(&|cap| {
            let mut body = json!({"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": cap,
                "prompt_logprobs": cap, "add_special_tokens": false});
            if !self.http.server.warm {
                body["cache_salt"] = format!("driftgate-{:016x}", RandomState::new().hash_one(prompt)).into();
            }
            ("/v1/completions", body)
        })?;
        Ok((reply["choices"][0].take(), cap))
    }

    fn last_positions(&self, cases: &[Case]) -> HttpResult<Vec<ServerAnswer>> {
        let prompts = cases.iter().map(|case| Ok(self.tokens(&case.request)?.0)).collect::<HttpResult<Vec<_>>>()?;
        let body = |cap| json!({"prompt": prompts, "max_tokens": 1, "temperature": 0, "logprobs": cap});
        let (reply, cap) = self.with_logprobs(&|cap| ("/v1/completions", body(cap)))?;
        let answer = |((case, ids), logprobs): ((&Case, &Vec<u32>), Value)| {
            let list = top_k(&logprobs["top_logprobs"][0], cap).ok_or_else(|| no_logprobs(ids.len() - 1))?;
            Ok(ServerAnswer::last_position(case, ids, list))
        };
        let lists = by_index(&self.http, &reply["choices"], "logprobs", cases.len())?;
        cases.iter().zip(&prompts).zip(lists).map(answer).collect()
    }

    /// Runs a pooling model, and returns the `key` of each result.
    fn pool(&self, route: &str, key: &str, mut body: Value, cases: &[Case]) -> HttpResult<Vec<Pooled>> {
        let tokens = cases.iter().map(|case| self.tokens(&case.request)).collect::<HttpResult<Vec<_>>>()?;
        let inputs = Vec::from_iter(tokens.iter().map(|(ids, _)| ids));
        body["input"] = if let [only] = inputs[..] { json!(only) } else { json!(inputs) };
        body["add_special_tokens"] = false.into();
        let reply = self.post(route, body)?;
        for result in reply["data"].as_array().into_iter().flatten() {
            result["label"].as_str().map_or(Ok(()), |label| self.check_label_order(label, &result["probs"]))?;
        }
        let values = by_index(&self.http, &reply["data"], key, cases.len())?;
        Ok(values.into_iter().zip(tokens).map(|(value, (ids, truncation))| (value, ids, truncation)).collect())
    }

    /// vLLM names only the top label. Check that it is at the index where we expect it.
    fn check_label_order(&self, label: &str, logits: &Value) -> HttpResult<()> {
        let top = logits.as_array().into_iter().flatten().filter_map(Value::as_f64).fold(f64::MIN, f64::max);
        let names = &self.hints.labelling.names;
        match names.iter().position(|name| name == label) {
            Some(place) if logits[place].as_f64().is_none_or(|logit| logit == top) => Ok(()),
            None if names.is_empty() => Ok(()),
            _ => Err(Stop::Fault(format!(
                "the server's top label, {}, does not match the model's label order",
                private(label)
            ))),
        }
    }

    fn rerank(&self, Case { request, .. }: &Case) -> HttpResult<ServerAnswer> {
        let Search { query, documents } = Search::of(request)?;
        let mut body = json!({"query": query, "documents": documents});
        // The server refuses any request that names more than its own limit. Without the key, only long ones fail.
        if let Some(most) = self.hints.max_length().filter(|&most| self.context_length().is_none_or(|it| most <= it)) {
            body["truncate_prompt_tokens"] = most.into();
        }
        let scores =
            |body| by_index(&self.http, &self.post("/rerank", body)?["results"], "relevance_score", documents.len());
        let served = scores(body.clone())?;
        body["use_activation"] = false.into();
        Ok(ServerAnswer::of(Task::Rerank, request, &json!({"scores": as_logits(served, scores(body)?)}), None))
    }

    fn embed(&self, cases: &[Case]) -> HttpResult<Vec<ServerAnswer>> {
        let mut body = json!({"encoding_format": "float"});
        if let Some(normalize) = self.hints.normalize() {
            body["use_activation"] = normalize.into();
        }
        let answer = |(case, (vector, ids, truncation)): (&Case, Pooled)| {
            ServerAnswer::embedding(&case.request, &vector, Some(&ids), truncation)
        };
        cases.iter().zip(self.pool("/v1/embeddings", "embedding", body, cases)?).map(answer).collect()
    }

    fn tag(&self, cases: &[Case]) -> HttpResult<Vec<ServerAnswer>> {
        let answer = |(case, (tokens, ids, truncation)): (&Case, Pooled)| {
            let named = tokens.as_array().into_iter().flatten().map(|token| self.hints.name_labels(token));
            let answer = json!({"probabilities": named.collect::<HttpResult<Vec<_>>>()?, "tokens": ids});
            Ok(ServerAnswer::of(Task::Tag, &case.request, &answer, truncation))
        };
        cases.iter().zip(self.pool("/pooling", "data", json!({"task": "token_classify"}), cases)?).map(answer).collect()
    }

    fn classify_one(&self, case: &Case) -> HttpResult<ServerAnswer> {
        // `/classify` does not accept text pairs.
        if member(&case.request, "text_pair").as_str().is_some_and(|pair| !pair.is_empty()) {
            return Ok(ServerAnswer::unasked(Task::Classify));
        }
        alone(self, Self::classify, case)
    }

    fn classify(&self, cases: &[Case]) -> HttpResult<Vec<ServerAnswer>> {
        let body = if self.hints.wants_raw_scores() { json!({"use_activation": false}) } else { json!({}) };
        let answer = |(case, (values, ids, truncation)): (&Case, Pooled)| {
            let answer = json!({self.hints.labelling.reply_key(): self.hints.name_labels(&values)?, "tokens": ids});
            Ok(ServerAnswer::of(Task::Classify, &case.request, &answer, truncation))
        };
        cases.iter().zip(self.pool("/classify", "probs", body, cases)?).map(answer).collect()
    }
}

impl Generator for Vllm<'_> {
    fn generate(&self, prompt: &Prompt, most: usize) -> HttpResult<Option<Completion>> {
        let (reply, _) = self.with_logprobs(&|cap| openai_request(prompt, most, cap))?;
        Completion::of_openai(&reply).map(Some).ok_or_else(invalid_completion)
    }

    fn prompt_ids(&self, request: &Request) -> HttpResult<Option<Vec<u32>>> {
        Ok(Some(self.tokens(request)?.0))
    }

    fn render(&self, messages: &Value, pins_date: bool) -> HttpResult<Option<String>> {
        self.detokenize(&self.tokenize_chat(messages, pins_date)?)
    }

    fn detokenize(&self, ids: &[u32]) -> HttpResult<Option<String>> {
        let reply = self.http.post_if_offered("/detokenize", &for_model(&self.model["id"], json!({"tokens": ids})))?;
        Ok(reply.and_then(|reply| reply["prompt"].as_str().map(str::to_owned)))
    }

    fn context_length(&self) -> Option<usize> {
        listed_claims(&self.model).context
    }
}

/// Parses the top-k limit from the server's error message.
fn allowed(refusal: &str) -> usize {
    let digits =
        refusal.split_once("max allowed: ").and_then(|(_, rest)| rest.split(|c: char| !c.is_ascii_digit()).next());
    digits.and_then(|digits| digits.parse().ok()).unwrap_or(USUAL_CAP).max(1)
}

/// vLLM also lists the prompt's actual next token, however unlikely. Drop it, or it would pass for part of the top-k.
fn top_k(listed: &Value, most: usize) -> Option<TopList> {
    let entry = |(id, value): (&String, &Value)| {
        let id: u32 = id.trim_start_matches("token_id:").parse().ok()?;
        Some((id, value.as_f64().or(value["logprob"].as_f64())?.exp()))
    };
    let list: TopList = listed.as_object().filter(|list| !list.is_empty())?.iter().map(entry).collect::<Option<_>>()?;
    Some(list.most_probable_first().into_iter().take(most).collect())
}

impl Dialect for Vllm<'_> {
    fn generator(&self) -> Option<(&dyn Generator, &RequestHints<'_>)> {
        self.hints.task.is_causal().then_some((self, &self.hints))
    }

    fn judged_claims(&self) -> ServerClaims {
        listed_claims(&self.model)
    }

    fn claims(&self) -> Vec<(&'static str, Value)> {
        vec![
            ("server version", self.version.clone()),
            ("model", self.model["id"].clone()),
            ("model source", self.model["root"].clone()),
            ("context length", self.model["max_model_len"].clone()),
        ]
    }

    fn caveats(&self) -> Vec<Caveat> {
        Some(self.cap.load(Relaxed)).filter(|&cap| cap < TOP_K).map(top_k_cap).into_iter().collect()
    }
}
