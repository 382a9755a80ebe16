//! OpenAI's API, which most servers offer. It accepts only text, and reports little about the server.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde_json::{Value, json};

use super::completion::{Candidate, Completion};
use super::dialect::{Dialect, Route, ServerAnswer, alone, by_index, no_token_ids, top_k_cap};
use super::generator::{Generator, Prompt, openai_request, post_completion};
use super::hints::{RequestHints, member};
use super::http::{Http, HttpResult, Stop};
use super::token_texts::TokenTexts;
use crate::run::{Caveat, CaveatKind, ServerClaims};
use crate::task::{Answer, Case, NO_TOKENS, Task, TopList};
use crate::util::{Failure, ProblemKind, Result, some_of};

/// The sizes of top-k to try, until the server accepts one.
const TOP_KS: [usize; 3] = [20, 5, 0];

pub struct OpenAi<'a> {
    http: Http<'a>,
    hints: RequestHints<'a>,
    model: Value,
    token_texts: Option<TokenTexts<'a>>,
    /// For the completion route and the chat route, the place in `TOP_KS` of what it accepts.
    accepted: [AtomicUsize; 2],
    completions: Completions,
}

/// What the completion route does.
#[derive(Clone, Copy, PartialEq)]
enum Completions {
    WithLogprobs,
    TextOnly,
    /// It puts the chat template around the text, as Ollama's does.
    Templated,
    Missing,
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

/// What llama-server and vLLM add to a model's entry in `/v1/models`.
pub fn listed_claims(model: &Value) -> ServerClaims {
    let (meta, context) = (&model["meta"], model["max_model_len"].as_u64().or(model["meta"]["n_ctx"].as_u64()));
    ServerClaims {
        context: context.filter(|&tokens| tokens > 0).map(|tokens| tokens as usize),
        weight_bytes: meta["size"].as_u64(),
        parameters: meta["n_params"].as_u64(),
        ..ServerClaims::default()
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
    pub const ROUTES: [Route<Self>; 2] = [
        Route { task: Task::NextToken, one: Self::next_token, list: None },
        Route { task: Task::Embed, one: Self::embed_one, list: Some(Self::embed) },
    ];

    pub fn start(http: Http<'a>, hints: RequestHints<'a>, timeout: Duration) -> Result<Self> {
        let model = choose_model(&http, &http.page("/v1/models")?["data"], "id")?;
        let token_texts = hints.task.is_causal().then(|| TokenTexts::new(&hints, timeout)).transpose()?;
        let mut server = Self {
            http,
            hints,
            model,
            token_texts,
            accepted: Default::default(),
            completions: Completions::WithLogprobs,
        };
        if server.token_texts.is_some() {
            server.completions = server.probe_completions()?;
        }
        Ok(server)
    }

    fn probe_completions(&self) -> Result<Completions> {
        // With a BOS token, and a space that a tokenizer may add.
        const MOST_TOKENS: usize = 3;
        let (mut has_text, mut is_templated) = (false, false);
        // A reply that is part of a character or an end token tells nothing, so there are several tries.
        for letter in ["a", "I", "1", "T", "x", "e", "2", "A"] {
            let completion = match self.generate(&Prompt::Text(letter.into()), 1) {
                Err(Stop::Failed(failure)) if failure.kind != ProblemKind::NoRoute => return Err(failure),
                Err(Stop::Failed(_) | Stop::Refused(_)) => return Ok(Completions::Missing),
                Err(Stop::Fault(_)) | Ok(None) => continue,
                Ok(Some(completion)) => completion,
            };
            if completion.steps.first().is_some_and(|step| !step.top.is_empty()) {
                return Ok(Completions::WithLogprobs);
            }
            is_templated |= completion.prompt_tokens > Some(MOST_TOKENS);
            has_text |= completion.lacks_logprobs();
            if has_text {
                break;
            }
        }
        Ok(match (is_templated, has_text) {
            (true, _) => Completions::Templated,
            (false, true) => Completions::TextOnly,
            (false, false) => Completions::WithLogprobs,
        })
    }

    fn token_texts(&self) -> &TokenTexts<'a> {
        self.token_texts.as_ref().expect("`start` builds it for this task")
    }

    fn next_token(&self, case: &Case) -> HttpResult<ServerAnswer> {
        let ask = |prompt: &str, _| match self.completions {
            Completions::WithLogprobs => self.generate(&Prompt::Text(prompt.into()), 1),
            _ => Ok(None),
        };
        Ok(self.token_texts().prompt_positions(&self.hints, case, ask)?.into())
    }

    fn embed_one(&self, case: &Case) -> HttpResult<ServerAnswer> {
        match alone(self, Self::embed, case) {
            // llama-server reports a text that is too long, or that has no tokens, as its own error.
            Err(Stop::Failed(Failure { detail: Some(said), .. })) if said.contains("too large to process") => {
                Err(Stop::Refused(said))
            }
            Err(Stop::Failed(Failure { detail: Some(_), .. })) if member(&case.request, "text") == "" => {
                Err(Stop::Refused(NO_TOKENS.into()))
            }
            answer => answer,
        }
    }

    fn embed(&self, cases: &[Case]) -> HttpResult<Vec<ServerAnswer>> {
        let texts = Vec::from_iter(cases.iter().map(|case| member(&case.request, "text")));
        let body = json!({"input": texts, "encoding_format": "float"});
        let reply = self.http.post("/v1/embeddings", &for_model(&self.model["id"], body))?;
        let vectors = by_index(&self.http, &reply["data"], "embedding", cases.len())?;
        cases.iter().zip(vectors).map(|(case, it)| ServerAnswer::embedding(&case.request, &it, None, None)).collect()
    }
}

impl Generator for OpenAi<'_> {
    fn generate(&self, prompt: &Prompt, most: usize) -> HttpResult<Option<Completion>> {
        let is_chat = matches!(prompt, Prompt::Chat { .. });
        let accepted = &self.accepted[usize::from(is_chat)];
        let place = accepted.load(Relaxed);
        let (route, body) = openai_request(prompt, most, TOP_KS[place]);
        match post_completion(&self.http, route, &for_model(&self.model["id"], body)) {
            Err(Stop::Refused(why)) if why.to_lowercase().contains("logprobs") && place + 1 < TOP_KS.len() => {
                accepted.fetch_max(place + 1, Relaxed);
                self.generate(prompt, most)
            }
            Err(Stop::Refused(_) | Stop::Failed(Failure { kind: ProblemKind::NoRoute, .. }))
                if !is_chat && self.completions == Completions::Missing =>
            {
                Ok(None)
            }
            completion => completion,
        }
    }

    fn detokenize(&self, ids: &[u32]) -> HttpResult<Option<String>> {
        Ok(self.token_texts().detokenize(ids))
    }

    fn identify(&self, top: &[Candidate], expected: Option<&Answer>) -> Option<TopList> {
        self.token_texts().identify(top, expected)
    }

    fn context_length(&self) -> Option<usize> {
        listed_claims(&self.model).context
    }

    fn takes_raw_text(&self) -> bool {
        matches!(self.completions, Completions::WithLogprobs | Completions::TextOnly)
    }

    fn may_lack_logprobs(&self) -> bool {
        true
    }
}

impl Dialect for OpenAi<'_> {
    fn claims(&self) -> Vec<(&'static str, Value)> {
        vec![("model", self.model["id"].clone())]
    }

    fn judged_claims(&self) -> ServerClaims {
        listed_claims(&self.model)
    }

    fn generator(&self) -> Option<(&dyn Generator, &RequestHints<'_>)> {
        self.token_texts.as_ref().map(|_| (self as _, &self.hints))
    }

    fn caveats(&self) -> Vec<Caveat> {
        if self.token_texts.is_none() {
            return vec![no_token_ids()];
        }
        let cap = self.accepted.iter().map(|place| TOP_KS[place.load(Relaxed)]).filter(|&cap| cap > 0).min();
        let why = match self.completions {
            Completions::WithLogprobs | Completions::TextOnly => None,
            Completions::Templated => Some("the server's completion route applies the chat template"),
            Completions::Missing => Some("the server has no completion route"),
        };
        let only_chats = why.map(|why| CaveatKind::NoRawText.because(format!("{why}, so only chats were compared")));
        [Some(no_token_ids()), cap.map(top_k_cap), only_chats].into_iter().flatten().collect()
    }
}
