//! vLLM's OpenAI-compatible server. It returns the top-k log-probabilities for a whole prompt at once, with k capped.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};

use super::dialect::{
    Dialect, Route, ServerAnswer, Truncation, by_index, no_logprobs, token_ids, top_k_cap, truncate_to,
};
use super::hints::{RequestHints, member};
use super::http::{Http, HttpResult, Stop};
use super::openai::{choose_model, for_model};
use crate::run::Caveat;
use crate::task::{Case, Probabilities, Reply, Request, Search, TOP_K, Task, Values, top_lists};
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
        (Task::NextToken, Self::next_token),
        (Task::Embed, Self::embed),
        (Task::Classify, Self::classify),
        (Task::Tag, Self::tag),
        (Task::Rerank, Self::rerank),
    ];

    pub fn start(http: Http<'a>, hints: RequestHints<'a>) -> Result<Self> {
        let model = choose_model(&http, &http.page("/v1/models")?["data"], "id")?;
        Ok(Self { version: http.page("/version")?["version"].take(), http, hints, model, cap: TOP_K.into() })
    }

    fn post(&self, route: &str, body: Value) -> HttpResult<Value> {
        self.http.post(route, &for_model(&self.model["id"], body))
    }

    /// Uses the server's own chat template and tokenizer, so that the verdict covers those too.
    fn tokens(&self, request: &Request) -> HttpResult<(Vec<u32>, Option<Truncation>)> {
        let tokenize = |body| token_ids(&self.http, &self.post("/tokenize", body)?["tokens"]);
        let ids = tokenize(match member(request, "messages") {
            Value::Null => json!({"prompt": member(request, "text"), "add_special_tokens": true}),
            messages => json!({"messages": messages, "add_generation_prompt": true}),
        })?;
        truncate_to(self.hints.max_length(), ids, |text, special| {
            tokenize(json!({"prompt": text, "add_special_tokens": special}))
        })
    }

    fn next_token(&self, case @ Case { request, .. }: &Case) -> HttpResult<ServerAnswer> {
        let ((prompt, truncation), continuation) = (self.tokens(request)?, self.hints.continuation(case));
        let ids = [&prompt[..], &continuation].concat();
        // The server needs room to generate one token, so skip the last position of a text that fills the context.
        let prompt = &ids[..ids.len() - usize::from(self.model["max_model_len"] == ids.len())];
        let mut lists = Vec::new();
        if !prompt.is_empty() {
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

    /// Returns the completion, and the top-k that was requested at each position.
    fn complete(&self, prompt: &[u32]) -> HttpResult<(Value, usize)> {
        let cap = self.cap.load(Relaxed);
        let mut body = json!({"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": cap,
            "prompt_logprobs": cap, "return_tokens_as_token_ids": true, "add_special_tokens": false});
        if !self.http.server.warm {
            body["cache_salt"] = format!("driftgate-{:016x}", RandomState::new().hash_one(prompt)).into();
        }
        match self.post("/v1/completions", body) {
            Err(Stop::Refused(why)) if why.contains("logprobs") && allowed(&why) < cap => {
                self.cap.fetch_min(allowed(&why), Relaxed);
                self.complete(prompt)
            }
            reply => Ok((reply?["choices"][0].take(), cap)),
        }
    }

    /// Runs a pooling model, and returns the `key` of its single result.
    fn pool(&self, route: &str, key: &str, mut body: Value, request: &Request) -> HttpResult<Pooled> {
        let (ids, truncation) = self.tokens(request)?;
        (body["input"], body["add_special_tokens"]) = (json!(ids), false.into());
        let mut reply = self.post(route, body)?;
        if let Some(label) = reply["data"][0]["label"].as_str() {
            self.check_label_order(label, &reply["data"][0]["probs"])?;
        }
        Ok((by_index(&self.http, &reply["data"].take(), key, 1)?.remove(0), ids, truncation))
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
        let body = json!({"query": query, "documents": documents, "use_activation": false,
            "truncate_prompt_tokens": self.hints.max_length()});
        let scores = by_index(&self.http, &self.post("/rerank", body)?["results"], "relevance_score", documents.len())?;
        Ok(ServerAnswer::of(Task::Rerank, request, &json!({"scores": scores}), None))
    }

    fn embed(&self, Case { request, .. }: &Case) -> HttpResult<ServerAnswer> {
        let body = json!({"encoding_format": "float", "use_activation": self.hints.normalizes()});
        let (vector, ids, truncation) = self.pool("/v1/embeddings", "embedding", body, request)?;
        ServerAnswer::embedding(request, &vector, Some(&ids), truncation)
    }

    fn tag(&self, Case { request, .. }: &Case) -> HttpResult<ServerAnswer> {
        let body = json!({"task": "token_classify", "use_activation": false});
        let (logits, ids, truncation) = self.pool("/pooling", "data", body, request)?;
        let named = logits.as_array().into_iter().flatten().map(|token| self.hints.name_logits(token));
        let answer = json!({"probabilities": named.collect::<HttpResult<Vec<_>>>()?, "tokens": ids});
        Ok(ServerAnswer::of(Task::Tag, request, &answer, truncation))
    }

    fn classify(&self, Case { request, .. }: &Case) -> HttpResult<ServerAnswer> {
        // `/classify` does not accept text pairs.
        if member(request, "text_pair").as_str().is_some_and(|pair| !pair.is_empty()) {
            return Ok(Reply::Answers([("label".to_owned(), Values::Unasked.into())].into()).into());
        }
        let (logits, ids, truncation) = self.pool("/classify", "probs", json!({"use_activation": false}), request)?;
        let answer = json!({self.hints.labelling.reply_key(): self.hints.name_logits(&logits)?, "tokens": ids});
        Ok(ServerAnswer::of(Task::Classify, request, &answer, truncation))
    }
}

/// Parses the top-k limit from the server's error message.
fn allowed(refusal: &str) -> usize {
    let digits =
        refusal.split_once("max allowed: ").and_then(|(_, rest)| rest.split(|c: char| !c.is_ascii_digit()).next());
    digits.and_then(|digits| digits.parse().ok()).unwrap_or(USUAL_CAP).max(1)
}

/// vLLM also lists the prompt's actual next token, however unlikely. Drop it, or it would pass for part of the top-k.
fn top_k(listed: &Value, most: usize) -> Option<Probabilities> {
    let entry = |(id, value): (&String, &Value)| {
        let id: u32 = id.trim_start_matches("token_id:").parse().ok()?;
        Some((id.to_string(), value.as_f64().or(value["logprob"].as_f64())?.exp()))
    };
    let mut list: Probabilities =
        listed.as_object().filter(|list| !list.is_empty())?.iter().map(entry).collect::<Option<_>>()?;
    list.sort_by(|_, a, _, b| b.total_cmp(a));
    list.truncate(most);
    Some(list)
}

impl Dialect for Vllm<'_> {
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
