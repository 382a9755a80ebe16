//! What a server generated, read from the reply of any API.

use serde_json::Value;

/// A token in a reply. Only some APIs give its id.
#[derive(Clone)]
pub struct Candidate {
    pub id: Option<u32>,
    pub bytes: Vec<u8>,
    pub p: f64,
}

pub struct Step {
    pub chosen: Candidate,
    pub top: Vec<Candidate>,
}

#[derive(Default)]
pub struct Completion {
    /// Empty if the server gave no log-probabilities.
    pub steps: Vec<Step>,
    pub text: String,
    pub prompt_tokens: Option<usize>,
    pub generated_tokens: Option<usize>,
    /// It ended by itself, and not at a limit.
    pub has_stopped: bool,
    /// Part of its text went to a separate field, without the tags around it.
    pub has_reasoning: bool,
}

/// The log-probability of a token that cannot occur. A null, which stands for a NaN, is not one.
fn probability(logprob: &Value) -> Option<f64> {
    logprob.as_f64().map(f64::exp)
}

fn count(value: &Value) -> Option<usize> {
    value.as_u64().filter(|&count| count > 0).map(|count| count as usize)
}

impl Candidate {
    /// vLLM can write a token as `token_id:123`.
    fn named(token: &str, p: f64) -> Self {
        Self { id: token.strip_prefix("token_id:").and_then(|id| id.parse().ok()), bytes: token.into(), p }
    }

    fn read(entry: &Value) -> Option<Self> {
        let named = Self::named(entry["token"].as_str()?, probability(&entry["logprob"])?);
        let id = entry["id"].as_u64().map(|id| id as u32).or(named.id);
        Some(Self { id, bytes: serde_json::from_value(entry["bytes"].clone()).unwrap_or(named.bytes), p: named.p })
    }
}

impl Step {
    /// Log-probabilities are rounded, and may tie.
    pub fn is_greedy(&self) -> bool {
        self.top.iter().all(|other| other.p <= self.chosen.p * (1.0 + 1e-4))
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The shape of OpenAI's chat route, which most others copy. `None` if an entry is not valid.
fn steps(entries: &Value) -> Option<Vec<Step>> {
    let step = |entry: &Value| {
        let top = items(&entry["top_logprobs"]).iter().map(Candidate::read).collect::<Option<_>>()?;
        Some(Step { chosen: Candidate::read(entry)?, top })
    };
    items(entries).iter().map(step).collect()
}

/// The older shape of OpenAI's completion route, with a list for each field.
fn legacy_steps(logprobs: &Value) -> Option<Vec<Step>> {
    let step = |(place, token): (usize, &Value)| {
        let listed = logprobs["top_logprobs"][place].as_object().into_iter().flatten();
        let top = listed.map(|(token, it)| Some(Candidate::named(token, probability(it)?))).collect::<Option<_>>()?;
        Some(Step { chosen: Candidate::named(token.as_str()?, probability(&logprobs["token_logprobs"][place])?), top })
    };
    items(&logprobs["tokens"]).iter().enumerate().map(step).collect()
}

fn has_text(value: &Value) -> bool {
    value.as_str().is_some_and(|text| !text.is_empty())
}

impl Completion {
    /// From `/v1/completions` or `/v1/chat/completions`. `None` if the reply is not valid, here and below.
    pub fn of_openai(reply: &Value) -> Option<Self> {
        let (choice, usage) = (reply["choices"].get(0)?, &reply["usage"]);
        let (logprobs, message) = (&choice["logprobs"], &choice["message"]);
        Some(Self {
            steps: if logprobs["content"].is_array() { steps(&logprobs["content"]) } else { legacy_steps(logprobs) }?,
            text: choice["text"].as_str().or(message["content"].as_str()).unwrap_or_default().into(),
            prompt_tokens: count(&usage["prompt_tokens"]),
            generated_tokens: count(&usage["completion_tokens"]),
            has_stopped: choice["finish_reason"] != "length",
            has_reasoning: has_text(&message["reasoning_content"]) || has_text(&message["reasoning"]),
        })
    }

    /// From `/api/generate` or `/api/chat`.
    pub fn of_ollama(reply: &Value) -> Option<Self> {
        Some(Self {
            steps: steps(&reply["logprobs"])?,
            text: reply["response"].as_str().or(reply["message"]["content"].as_str())?.into(),
            prompt_tokens: count(&reply["prompt_eval_count"]),
            generated_tokens: count(&reply["eval_count"]),
            has_stopped: reply["done_reason"] != "length",
            has_reasoning: has_text(&reply["thinking"]) || has_text(&reply["message"]["thinking"]),
        })
    }

    /// Whether there is a step for each generated token, and a list for the first. Servers leave out the steps for
    /// parts of a character, and nothing says which. Ollama also leaves out the end token's.
    pub fn has_every_step(&self) -> bool {
        let lists_end = self.steps.last().is_some_and(|step| step.chosen.bytes.is_empty());
        let missing = self.generated_tokens.map_or(0, |tokens| tokens.saturating_sub(self.steps.len()));
        missing <= usize::from(self.has_stopped && !lists_end)
            && self.steps.first().is_none_or(|step| !step.top.is_empty())
    }

    /// Whether it wrote plain text, and still gave no top-k for it.
    pub fn lacks_logprobs(&self) -> bool {
        let is_plain = self.text.chars().any(|c| c != char::REPLACEMENT_CHARACTER) || self.has_reasoning;
        is_plain && self.steps.iter().all(|step| step.top.is_empty())
    }
}
