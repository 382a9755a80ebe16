//! Ollama. It takes and gives text and no token ids, and it alone says how much of a model is on the GPU.

use std::time::Duration;

use serde_json::{Value, json};

use super::dialect::{
    DeviceClaim, Dialect, Route, ServerAnswer, no_logprobs, no_token_ids, sample, top_k_cap, uncut_or_cut,
};
use super::hints::{RequestHints, member};
use super::http::{Http, HttpResult, Stop};
use super::openai::{choose_model, find_model};
use super::spelling::TokenTexts;
use crate::run::{Caveat, CaveatKind};
use crate::settings::Device;
use crate::task::{Case, Task, top_lists};
use crate::util::{Failure, ProblemKind, Result};

const MOST_LOGPROBS: usize = 20;
/// It gives no log-probabilities where it samples half a character or the end of the text. They are those from
/// before sampling, so we sample any token at all, and try other seeds.
const SEEDS: u32 = 16;
const FLAT_TEMPERATURE: f64 = 1000.0;

pub struct Ollama<'a> {
    http: Http<'a>,
    hints: RequestHints<'a>,
    version: Value,
    model: Value,
    spelling: Option<TokenTexts<'a>>,
}

/// The likeliest next tokens by their text, and how many tokens the server made of the prompt.
type Listed = (Vec<(String, f64)>, Option<usize>);

impl<'a> Ollama<'a> {
    pub const ROUTES: [Route<Self>; 2] = [(Task::NextToken, Self::next_token), (Task::Embed, Self::embed)];

    pub fn start(http: Http<'a>, hints: RequestHints<'a>, timeout: Duration) -> Result<Self> {
        let model = choose_model(&http, &http.page("/api/tags")?["models"], "name")?;
        if model.is_null() {
            return Err(Failure::usage("Ollama lists no model", "name one with --model"));
        }
        let spelling = (hints.task == Task::NextToken).then(|| TokenTexts::new(&hints, timeout)).transpose()?;
        Ok(Self { version: http.page("/api/version")?["version"].take(), http, hints, model, spelling })
    }

    fn embed(&self, Case { request, .. }: &Case) -> HttpResult<ServerAnswer> {
        let (model, text) = (&self.model["name"], member(request, "text"));
        if !self.hints.normalizes() {
            // Only the older route leaves a vector's length alone.
            let reply = self.http.post("/api/embeddings", &json!({"model": model, "prompt": text}))?;
            return ServerAnswer::embedding(request, &reply["embedding"], None, None);
        }
        let ask =
            |truncate| self.http.post("/api/embed", &json!({"model": model, "input": [text], "truncate": truncate}));
        let (reply, cut) = uncut_or_cut(ask)?;
        match reply["embeddings"].as_array().map(Vec::as_slice) {
            Some([vector]) => ServerAnswer::embedding(request, vector, None, cut),
            _ => Err(self.http.garbled("has not one embedding", &reply)),
        }
    }

    /// Each start of the text is sent as text, and counts only if the server makes as many tokens of it.
    fn next_token(&self, case: &Case) -> HttpResult<ServerAnswer> {
        let spelling = self.spelling.as_ref().expect("it is made for this task");
        let expected = self.hints.expected(case);
        let ids = spelling.tokens(case, expected)?;
        let text = member(&case.request, "text");
        // It needs room for one token more, which a text that fills its context does not leave.
        let askable = ids.len() - usize::from(Some(ids.len()) == self.hints.max_length() && ids.len() > 1);
        let (chosen, mut lists, mut added) = (sample(askable, self.http.server.positions), vec![None; ids.len()], 0);
        for position in (0..askable).filter(|&position| chosen(position)) {
            let Some(prompt) = spelling.text(&ids[added.min(position + 1)..=position], text.as_str()) else { continue };
            let (listed, counted) = self.likeliest(&prompt, position)?;
            match counted.filter(|&counted| counted != position + 1) {
                None => {
                    let expected = expected.and_then(|result| result.answers.values().nth(position));
                    lists[position] = spelling.identify(listed, expected);
                }
                // It puts its own BOS before any prompt.
                Some(2) if position == 0 && text.as_str().is_none_or(|text| !text.starts_with(&prompt)) => added = 1,
                Some(counted) if text == prompt => {
                    let counts = format!("{counted} tokens for the reference's {}", ids.len());
                    return Err(Stop::Fault(format!("the server split the text otherwise, or cut it: {counts}")));
                }
                // A text's start need not split as the whole does.
                Some(_) => {}
            }
        }
        Ok(top_lists(&ids, lists).into())
    }

    fn likeliest(&self, prompt: &str, position: usize) -> HttpResult<Listed> {
        for seed in 1..=SEEDS {
            let options = json!({"num_predict": 1, "seed": seed, "temperature": FLAT_TEMPERATURE, "top_k": 0, "top_p": 1, "min_p": 0});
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
        if self.spelling.is_none() {
            return vec![no_token_ids()];
        }
        let prompt_cache = CaveatKind::PromptCache.because("the server's prompt cache cannot be turned off");
        vec![no_token_ids(), top_k_cap(MOST_LOGPROBS), prompt_cache]
    }

    /// It loads a model when it is first asked, and may move it later.
    fn device_claim(&self, http: &Http, asked: Option<&Device>, has_answered: bool) -> Result<Option<DeviceClaim>> {
        if !has_answered {
            return Ok(None);
        }
        let name = self.model["name"].as_str().unwrap_or_default();
        let loaded = find_model(&http.page("/api/ps")?["models"], "name", name).unwrap_or_default();
        let (device, says) = match loaded["size_vram"].as_u64().zip(loaded["size"].as_u64().filter(|&size| size > 0)) {
            Some((on_gpu, size)) => {
                let device = match on_gpu {
                    0 => "cpu",
                    _ if on_gpu < size => "gpu and cpu",
                    _ => "gpu",
                };
                let percent = 100 * u128::from(on_gpu) / u128::from(size);
                (device, format!("has {percent}% of the model on the GPU (size_vram {on_gpu} of size {size})"))
            }
            None => ("", "does not say how much of the model is on the GPU (no size_vram in /api/ps)".to_owned()),
        };
        let wanted = |asked: &Device| if *asked == Device::Cpu { "cpu" } else { "gpu" };
        let next =
            "read its log for the GPUs that it found; free their memory, or lower num_ctx; `ollama ps` shows the split";
        let mismatch = asked.filter(|&asked| *asked != Device::Auto && device != wanted(asked)).map(|asked| {
            let message = format!("--device {asked} was asked for, and Ollama {says}");
            Failure::not_as_asked(message, next).of_kind(ProblemKind::WrongDevice)
        });
        Ok(Some(DeviceClaim { device: device.to_owned(), mismatch, context_length: loaded["context_length"].as_u64() }))
    }
}
