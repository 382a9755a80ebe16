//! Ollama. Its API has text but no token ids. It is the only server that reports how much of a model is on the GPU.

use std::time::Duration;

use serde_json::{Value, json};

use super::completion::{Candidate, Completion};
use super::dialect::{
    DeviceClaim, Dialect, Route, ServerAnswer, alone, no_logprobs, no_token_ids, top_k_cap, truncate_if_refused,
};
use super::generator::{Generator, Prompt, invalid_completion};
use super::hints::{RequestHints, member};
use super::http::{Http, HttpResult, Stop};
use super::openai::{choose_model, find_model};
use super::token_texts::TokenTexts;
use crate::model::weights::{Tensor, matrix_types};
use crate::run::{Caveat, CaveatKind, ServerClaims};
use crate::settings::Device;
use crate::task::{Answer, Case, Task, TopList};
use crate::util::{Failure, Result};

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
    /// The model's files, from `/api/show`.
    details: Value,
    token_texts: Option<TokenTexts<'a>>,
}

impl<'a> Ollama<'a> {
    pub const ROUTES: [Route<Self>; 2] = [
        Route { task: Task::NextToken, one: Self::next_token, list: None },
        Route { task: Task::Embed, one: |this, case| alone(this, Self::embed, case), list: Some(Self::embed) },
    ];

    pub fn start(http: Http<'a>, hints: RequestHints<'a>, timeout: Duration) -> Result<Self> {
        let model = choose_model(&http, &http.page("/api/tags")?["models"], "name")?;
        if model.is_null() {
            return Err(Failure::usage("Ollama has no models", "name one with --model"));
        }
        let token_texts = (hints.task == Task::NextToken).then(|| TokenTexts::new(&hints, timeout)).transpose()?;
        let details = match http.post_if_offered("/api/show", &json!({"model": model["name"]})) {
            Err(Stop::Failed(failure)) => return Err(failure),
            details => details.ok().flatten().unwrap_or_default(),
        };
        Ok(Self { version: http.page("/api/version")?["version"].take(), http, hints, model, details, token_texts })
    }

    fn embed(&self, cases: &[Case]) -> HttpResult<Vec<ServerAnswer>> {
        let (model, texts) = (&self.model["name"], Vec::from_iter(cases.iter().map(|it| member(&it.request, "text"))));
        if self.hints.normalize() == Some(false) {
            // Only the older route can return unnormalized vectors, and it takes one text.
            let ask = |(case, text): (&Case, Value)| {
                let reply = self.http.post("/api/embeddings", &json!({"model": model, "prompt": text}))?;
                ServerAnswer::embedding(&case.request, &reply["embedding"], None, None)
            };
            return cases.iter().zip(texts).map(ask).collect();
        }
        let ask =
            |truncate| self.http.post("/api/embed", &json!({"model": model, "input": texts, "truncate": truncate}));
        let (reply, truncation) = truncate_if_refused(ask)?;
        let vectors = reply["embeddings"].as_array().ok_or_else(|| self.http.malformed("has no embeddings", &reply))?;
        if vectors.len() != cases.len() {
            return Err(Stop::Fault(format!(
                "the server returned {} vectors for {} texts",
                vectors.len(),
                cases.len()
            )));
        }
        cases
            .iter()
            .zip(vectors)
            .map(|(case, it)| ServerAnswer::embedding(&case.request, it, None, truncation))
            .collect()
    }

    fn token_texts(&self) -> &TokenTexts<'a> {
        self.token_texts.as_ref().expect("`start` builds it for this task")
    }

    fn next_token(&self, case: &Case) -> HttpResult<ServerAnswer> {
        Ok(self
            .token_texts()
            .prompt_positions(&self.hints, case, |prompt, position| self.top_k(prompt, position))?
            .into())
    }

    fn complete(&self, prompt: &Prompt, options: Value) -> HttpResult<Completion> {
        let mut body = json!({"model": self.model["name"], "stream": false, "logprobs": true,
            "top_logprobs": MOST_LOGPROBS, "options": options});
        let route = match prompt {
            Prompt::Chat { messages, .. } => {
                body["messages"] = messages.clone();
                "/api/chat"
            }
            Prompt::Text(text) => {
                (body["prompt"], body["raw"]) = (text.as_str().into(), true.into());
                "/api/generate"
            }
            Prompt::Ids(_) => unreachable!("`prompt_ids` gives none"),
        };
        Completion::of_ollama(&self.http.post(route, &body)?).ok_or_else(invalid_completion)
    }

    fn top_k(&self, prompt: &str, position: usize) -> HttpResult<Option<Completion>> {
        let mut has_written = false;
        for seed in 1..=SEEDS {
            let options = json!({"num_predict": 1, "seed": seed, "temperature": FLAT_TEMPERATURE,
                "top_k": 0, "top_p": 1, "min_p": 0});
            let completion = self.complete(&Prompt::Text(prompt.into()), options)?;
            if completion.steps.first().is_some_and(|step| !step.top.is_empty()) {
                return Ok(Some(completion));
            }
            has_written |= completion.lacks_logprobs();
        }
        if has_written {
            let version = self.version.as_str().unwrap_or_default();
            let message = format!("Ollama {version} is too old: it returns no log-probabilities");
            return Err(
                Failure::could_not_run(message, "upgrade it, or pass --api openai to compare only its text").into()
            );
        }
        Err(no_logprobs(position))
    }

    /// The model's entry in `/api/ps`. Two names for one model share an entry, under either name.
    fn loaded(&self) -> Result<Value> {
        let (all, digest) = (self.http.page("/api/ps")?["models"].take(), &self.model["digest"]);
        let same = || all.as_array()?.iter().find(|it| !digest.is_null() && it["digest"] == *digest).cloned();
        Ok(find_model(&all, "name", self.model["name"].as_str().unwrap_or_default()).or_else(same).unwrap_or_default())
    }

    /// When Ollama could not read its runner's buffer sizes, it reports the file's size as all on the GPU.
    fn is_size_of_file(&self, size: u64) -> bool {
        const CONFIG_BYTES: usize = 1024;
        let texts = ["license", "template", "system"].map(|key| self.details[key].as_str().unwrap_or_default().len());
        let others = self.model["size"].as_u64().and_then(|all_files| all_files.checked_sub(size));
        others.is_some_and(|bytes| bytes <= (texts.iter().sum::<usize>() + CONFIG_BYTES) as u64)
    }
}

impl Generator for Ollama<'_> {
    fn generate(&self, prompt: &Prompt, most: usize) -> HttpResult<Option<Completion>> {
        self.complete(prompt, json!({"num_predict": most, "temperature": 0})).map(Some)
    }

    fn render(&self, messages: &Value, _: bool) -> HttpResult<Option<String>> {
        // A version that does not know this key would generate without end.
        let body = json!({"model": self.model["name"], "messages": messages, "stream": false,
            "_debug_render_only": true, "options": {"num_predict": 1}});
        Ok(self.http.post("/api/chat", &body)?["_debug_info"]["rendered_template"].as_str().map(str::to_owned))
    }

    fn detokenize(&self, ids: &[u32]) -> HttpResult<Option<String>> {
        Ok(self.token_texts().detokenize(ids))
    }

    fn identify(&self, top: &[Candidate], expected: Option<&Answer>) -> Option<TopList> {
        self.token_texts().identify(top, expected)
    }

    fn context_length(&self) -> Option<usize> {
        Some(self.loaded().ok()?["context_length"].as_u64()? as usize)
    }
}

impl Dialect for Ollama<'_> {
    fn generator(&self) -> Option<(&dyn Generator, &RequestHints<'_>)> {
        self.token_texts.as_ref().map(|_| (self as _, &self.hints))
    }

    fn judged_claims(&self) -> ServerClaims {
        let tensor = |it: &Value| {
            let (element, dimensions) =
                (it["type"].as_str()?.into(), serde_json::from_value(it["shape"].clone()).ok()?);
            Some(Tensor { name: String::new(), element, dimensions })
        };
        let tensors = Vec::from_iter(self.details["tensors"].as_array().into_iter().flatten().filter_map(tensor));
        let header = self.details["model_info"].as_object().into_iter().flatten();
        let numbers =
            header.filter(|(key, it)| it.is_number() && !key.starts_with("general.") && !key.starts_with("tokenizer."));
        ServerClaims {
            context: self.context_length(),
            weight_types: if tensors.is_empty() { Vec::new() } else { matrix_types(&tensors) },
            attributes: numbers.map(|(key, number)| (key.clone(), number.to_string())).collect(),
            ..ServerClaims::default()
        }
    }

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
    fn device_claim(&self, _: &Http, requested: Option<&Device>, has_answered: bool) -> Result<Option<DeviceClaim>> {
        if !has_answered {
            return Ok(None);
        }
        let loaded = self.loaded()?;
        let (device, reported) = match loaded["size_vram"]
            .as_u64()
            .zip(loaded["size"].as_u64().filter(|&size| size > 0))
        {
            Some((on_gpu, size)) if on_gpu == size && self.is_size_of_file(size) => {
                ("", "did not measure where the model is (its size_vram is just the size of the file)".to_owned())
            }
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
        let next = "check which GPUs its log lists; free their memory, or lower num_ctx; `ollama ps` shows the split";
        Ok(Some(DeviceClaim::of_kind(device, requested, &format!("Ollama {reported}"), next)))
    }
}
