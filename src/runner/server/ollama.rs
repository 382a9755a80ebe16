//! Ollama. Its API has text but no token ids. It is the only server that reports how much of a model is on the GPU.

use std::time::Duration;

use serde_json::{Value, json};

use super::dialect::{
    DeviceClaim, Dialect, Route, ServerAnswer, no_logprobs, no_token_ids, top_k_cap, truncate_if_refused,
};
use super::hints::{RequestHints, member};
use super::http::{Http, HttpResult, Stop};
use super::openai::{choose_model, find_model};
use super::token_texts::TokenTexts;
use crate::run::{Caveat, CaveatKind};
use crate::settings::Device;
use crate::task::{Case, Reply, Task, top_lists};
use crate::util::{Failure, ProblemKind, Result};

const MOST_LOGPROBS: usize = 20;
/// Ollama returns no log-probabilities if it samples part of a character or the end-of-text token. They are computed
/// before sampling, so we sample almost uniformly and retry with other seeds.
const SEEDS: u32 = 16;
const FLAT_TEMPERATURE: f64 = 1000.0;

pub struct Ollama<'a> {
    http: Http<'a>,
    hints: RequestHints<'a>,
    version: Value,
    model: Value,
    token_texts: Option<TokenTexts<'a>>,
}

/// The top-k next tokens as text, and the server's token count for the prompt.
type TopK = (Vec<(String, f64)>, Option<usize>);

impl<'a> Ollama<'a> {
    pub const ROUTES: [Route<Self>; 2] = [(Task::NextToken, Self::next_token), (Task::Embed, Self::embed)];

    pub fn start(http: Http<'a>, hints: RequestHints<'a>, timeout: Duration) -> Result<Self> {
        let model = choose_model(&http, &http.page("/api/tags")?["models"], "name")?;
        if model.is_null() {
            return Err(Failure::usage("Ollama has no models", "name one with --model"));
        }
        let token_texts = (hints.task == Task::NextToken).then(|| TokenTexts::new(&hints, timeout)).transpose()?;
        Ok(Self { version: http.page("/api/version")?["version"].take(), http, hints, model, token_texts })
    }

    fn embed(&self, Case { request, .. }: &Case) -> HttpResult<ServerAnswer> {
        let (model, text) = (&self.model["name"], member(request, "text"));
        if !self.hints.normalizes() {
            // Only the older route returns unnormalized vectors.
            let reply = self.http.post("/api/embeddings", &json!({"model": model, "prompt": text}))?;
            return ServerAnswer::embedding(request, &reply["embedding"], None, None);
        }
        let ask =
            |truncate| self.http.post("/api/embed", &json!({"model": model, "input": [text], "truncate": truncate}));
        let (reply, truncation) = truncate_if_refused(ask)?;
        match reply["embeddings"].as_array().map(Vec::as_slice) {
            Some([vector]) => ServerAnswer::embedding(request, vector, None, truncation),
            _ => Err(self.http.malformed("does not have exactly one embedding", &reply)),
        }
    }

    /// Each prefix is sent as text. Its result is used only if the server tokenizes it to the same length.
    fn next_token(&self, case: &Case) -> HttpResult<ServerAnswer> {
        let token_texts = self.token_texts.as_ref().expect("`start` builds it for this task");
        let expected = self.hints.expected(case);
        // The reference has only the last tokens of a long prompt, and this server cannot tell us the others.
        if let Some(long) = expected.filter(|result| result.first_position() > 0) {
            return Ok(Reply::Answers(long.unasked()).into());
        }
        let (ids, generated) = (token_texts.tokens(case, expected)?, self.hints.continuation(case).len());
        let text = member(&case.request, "text");
        // The server needs room to generate one token, so skip the last position of a text that fills the context.
        let usable = ids.len() - usize::from(Some(ids.len()) == self.hints.max_length() && ids.len() > 1);
        let (chosen, mut lists, mut added) = (self.hints.positions(case, usable, generated), vec![None; ids.len()], 0);
        for position in (0..usable).filter(|&position| chosen(position)) {
            let Some(prompt) = token_texts.text(&ids[added.min(position + 1)..=position], text.as_str()) else {
                continue;
            };
            let (listed, counted) = self.top_k(&prompt, position)?;
            match counted.filter(|&counted| counted != position + 1) {
                None => {
                    let expected = expected.and_then(|result| result.answers.values().nth(position));
                    lists[position] = token_texts.identify(listed, expected);
                }
                // Ollama adds its own BOS to every prompt.
                Some(2) if position == 0 && text.as_str().is_none_or(|text| !text.starts_with(&prompt)) => added = 1,
                Some(counted) if text == prompt => {
                    let counts = format!("{counted} tokens, expected {}", ids.len());
                    return Err(Stop::Fault(format!("the server tokenized differently or truncated: {counts}")));
                }
                // A prefix may tokenize differently from the whole text.
                Some(_) => {}
            }
        }
        Ok(top_lists(&case.request, &ids, generated, lists).into())
    }

    fn top_k(&self, prompt: &str, position: usize) -> HttpResult<TopK> {
        for seed in 1..=SEEDS {
            let options = json!({"num_predict": 1, "seed": seed, "temperature": FLAT_TEMPERATURE,
                "top_k": 0, "top_p": 1, "min_p": 0});
            let body = json!({"model": self.model["name"], "prompt": prompt, "raw": true, "stream": false,
                "logprobs": true, "top_logprobs": MOST_LOGPROBS, "options": options});
            let reply = self.http.post("/api/generate", &body)?;
            let entry = |token: &Value| Some((token["token"].as_str()?.to_owned(), token["logprob"].as_f64()?.exp()));
            let listed = reply["logprobs"][0]["top_logprobs"].as_array().filter(|list| !list.is_empty());
            if let Some(listed) = listed.and_then(|list| list.iter().map(entry).collect()) {
                return Ok((listed, reply["prompt_eval_count"].as_u64().map(|count| count as usize)));
            }
        }
        Err(no_logprobs(position))
    }
}

impl Dialect for Ollama<'_> {
    fn claims(&self) -> Vec<(&'static str, Value)> {
        vec![
            ("server version", self.version.clone()),
            ("model", self.model["name"].clone()),
            ("model digest", self.model["digest"].clone()),
            ("model type", self.model["details"]["quantization_level"].clone()),
        ]
    }

    fn caveats(&self) -> Vec<Caveat> {
        if self.token_texts.is_none() {
            return vec![no_token_ids()];
        }
        let prompt_cache = CaveatKind::PromptCache.because("the server's prompt cache cannot be turned off");
        vec![no_token_ids(), top_k_cap(MOST_LOGPROBS), prompt_cache]
    }

    /// Ollama loads a model on its first request, and may move it to another device later.
    fn device_claim(&self, http: &Http, requested: Option<&Device>, has_answered: bool) -> Result<Option<DeviceClaim>> {
        if !has_answered {
            return Ok(None);
        }
        let name = self.model["name"].as_str().unwrap_or_default();
        let loaded = find_model(&http.page("/api/ps")?["models"], "name", name).unwrap_or_default();
        let (device, reported) = match loaded["size_vram"]
            .as_u64()
            .zip(loaded["size"].as_u64().filter(|&size| size > 0))
        {
            Some((on_gpu, size)) => {
                let device = match on_gpu {
                    0 => "cpu",
                    _ if on_gpu < size => "gpu and cpu",
                    _ => "gpu",
                };
                let percent = 100 * u128::from(on_gpu) / u128::from(size);
                (device, format!("has {percent}% of the model on the GPU (size_vram {on_gpu} of size {size})"))
            }
            None => ("", "does not report how much of the model is on the GPU (no size_vram in /api/ps)".to_owned()),
        };
        let wanted = |requested: &Device| if *requested == Device::Cpu { "cpu" } else { "gpu" };
        let next = "check which GPUs its log lists; free their memory, or lower num_ctx; `ollama ps` shows the split";
        let mismatch =
            requested.filter(|&requested| *requested != Device::Auto && device != wanted(requested)).map(|requested| {
                let message = format!("--device {requested} was requested, but Ollama {reported}");
                Failure::not_as_asked(message, next).of_kind(ProblemKind::WrongDevice)
            });
        Ok(Some(DeviceClaim { device: device.to_owned(), mismatch, context_length: loaded["context_length"].as_u64() }))
    }
}
